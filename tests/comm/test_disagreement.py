"""Ranks that disagree get a prompt error that says where each one was, before any update."""

import logging
import os
import signal
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import twinshard
from tests.parity import Net, sharded, tokens
from tests.pool import DEVICE, Pool, run
from twinshard.comm.groups import collect
from twinshard.comm.health import watchdog
from twinshard.errors import RankMismatchError


def _different_set_up():
    model = Net()
    if dist.get_rank() == 2:
        model.blocks[3].up = nn.Linear(10, 20)
    with pytest.raises(RankMismatchError, match=r"rank 0 has blocks.3.up.weight \(19, 10\).*rank 2 has .*\(20, 10\)"):
        twinshard.shard(model)
    with pytest.raises(RankMismatchError, match="rank 0 has recompute=0, where rank 1 has recompute=1"):
        twinshard.shard(Net(), recompute=dist.get_rank())


def test_different_models_or_options():
    run(3, _different_set_up)


def _failure_of(program):
    watchdog.TICK_SECONDS = 0.03
    with pytest.raises(RankMismatchError) as caught:
        program()
    return str(caught.value)


def _different_submodules():
    sharded().blocks[1 if dist.get_rank() else 2](torch.ones(10, device=DEVICE))


def _different_frozen_layers():
    model = sharded()
    model.blocks[2].get_parameter("up.weight" if dist.get_rank() else "down.weight").requires_grad_(False)
    model(tokens()).backward()


def _different_models_called():
    teacher, student = sharded(), sharded()
    with torch.no_grad():
        (teacher if dist.get_rank() else student)(tokens())


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (_different_submodules, ["rank 0: 'end forward of blocks.2", "rank 1, 2: '", "test_disagreement.py:"]),
        (_different_frozen_layers, ["reduce-scatter blocks.2 (2 trained parameters"]),
        (_different_models_called, ["of model 1", "of model 2"]),
    ],
)
def test_different_work(program, words):
    with Pool(3) as pool:
        for message in pool.run(_failure_of, program, seconds=60):
            assert all(word in message for word in words), message


ENDINGS = {
    "barrier": lambda model: dist.barrier(),
    "all_reduce": lambda model: dist.all_reduce(torch.ones(1)),
    "full_tensor": lambda model: model.head.weight.full_tensor(),
    "clip_grad_norm_": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
}


def _one_more_batch(ending):
    watchdog.TICK_SECONDS = 0.03
    model = sharded()
    for _ in range(2):
        model(tokens()).backward()
    if dist.get_rank():
        with pytest.raises(RuntimeError):  # its collective breaks when rank 0 has given up
            ENDINGS[ending](model)
        return
    message = _failure_of(lambda: model(tokens()).backward())
    assert "waiting for each other" in message and "rank 1: 'end backward" in message, message
    assert f'"{ending}": lambda' in message and "model(tokens())" in message, message
    os._exit(0)


@pytest.mark.skipif(DEVICE != "cpu", reason="an NCCL collective does not block the host, so it proves nothing")
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_rank_with_one_more_batch(ending):
    with Pool(2) as pool:
        assert pool.run(_one_more_batch, ending, may_die=True, seconds=30) == [None, None]


def _saving_alone(folder, saver, saved_before, others):
    watchdog.TICK_SECONDS = 0.03
    model = sharded()
    if saved_before:
        twinshard.save(folder, model)
    if dist.get_rank() == saver:
        _failure_of(lambda: twinshard.save(folder, model))
        proof = _failure_of(lambda: model(tokens()))
        assert "not only rank 0" in proof and "twinshard.save(" in proof, proof
        os._exit(0)
    with pytest.raises((RuntimeError, RankMismatchError)):
        dist.barrier() if others == "barrier" else model(tokens()).backward()
    return "raised"


@pytest.mark.parametrize(
    ("saver", "saved_before", "others"), [(0, False, "barrier"), (0, True, "training"), (1, False, "training")]
)
def test_a_save_on_one_rank_alone(tmp_path, saver, saved_before, others):
    if DEVICE != "cpu" and others == "barrier":
        pytest.skip("an NCCL barrier proves nothing")
    with Pool(2) as pool:
        results = pool.run(_saving_alone, tmp_path, saver, saved_before, others, may_die=True, seconds=30)
    assert results[saver] is None and results[1 - saver] == "raised"


def _gathering_alone(folder):
    watchdog.TICK_SECONDS = 0.03
    logging.getLogger("twinshard").addHandler(logging.FileHandler(folder / "log"))
    model = sharded()
    with pytest.raises(RuntimeError):
        dist.barrier() if dist.get_rank() else model.head.weight.full_tensor().sum()


@pytest.mark.skipif(DEVICE != "cpu", reason="an NCCL collective does not block the host, so it proves nothing")
def test_full_tensor_on_the_first_rank_alone(tmp_path):
    with Pool(2) as pool:
        pool.run(_gathering_alone, tmp_path, seconds=30)
    assert "in different collectives" in (tmp_path / "log").read_text()


def _impatient_model():
    return sharded(mesh=DeviceMesh.from_group(dist.new_group(timeout=timedelta(seconds=4)), DEVICE))


def _one_more_batch_without_proof(folder):
    watchdog.TICK_SECONDS = 0.03
    logging.getLogger("twinshard").addHandler(logging.FileHandler(folder / "log"))
    process = collect(os.getpid(), dist.group.WORLD)[1]
    model = _impatient_model()
    model(tokens()).backward()
    if dist.get_rank():
        signal.pause()
    message = _failure_of(lambda: model(tokens()).backward())
    os.kill(process, signal.SIGKILL)
    return message


def test_a_stall_without_proof_is_logged_once_and_raised_at_the_timeout(tmp_path):
    with Pool(2) as pool:
        message, _ = pool.run(_one_more_batch_without_proof, tmp_path, may_die=True, seconds=30)
    log = (tmp_path / "log").read_text()
    assert "timeout" in message and log.count("waiting for others") == 1, log
    for text in (message, log):
        assert "signal.pause()" in text and "model(tokens())" in text, text


def _dying(how):
    # A stopped rank's sockets and pipes stay open, as behind a cut link.
    model = _impatient_model() if how == signal.SIGSTOP else sharded()
    model(tokens()).backward()
    if dist.get_rank() == 1:
        model.blocks[2].register_forward_hook(lambda *_: os.kill(os.getpid(), how))
    model(tokens()).backward()


def test_a_dead_rank():
    with Pool(3) as pool:
        first, dead, last = pool.run(_failure_of, partial(_dying, signal.SIGKILL), may_die=True, seconds=30)
    assert dead is None and "probably died" in first and "probably died" in last


def _outlasting_a_stopped_rank():
    process = collect(os.getpid(), dist.group.WORLD)[1]
    message = _failure_of(partial(_dying, signal.SIGSTOP))
    os.kill(process, signal.SIGKILL)
    return message


def test_a_rank_that_stays_stopped_is_named_at_the_timeout():
    with Pool(2) as pool:
        message, _ = pool.run(_outlasting_a_stopped_rank, may_die=True, seconds=30)
    assert "timeout" in message and "rank 1: no report" in message, message
