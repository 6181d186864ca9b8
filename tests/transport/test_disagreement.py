"""Ranks that disagree get a prompt error that says where each one was, before any update."""

import gc
import os
import signal
import socket
import subprocess
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import twinshard
from tests.parity import Case, Net, sharded, tokens, whole
from tests.pool import DEVICE, Pool, run
from twinshard.errors import RankMismatchError
from twinshard.transport import pulse, watchdog
from twinshard.transport.groups import collect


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
    watchdog.TICK_SECONDS, watchdog.DEADLOCK_SECONDS = 0.05, 0.5
    with pytest.raises(RankMismatchError) as caught:
        program()
    return str(caught.value)


def _different_blocks():
    class Skipping(Case):
        def body(self, net, x, step):
            for number in [0, 1, 3, 4] if dist.get_rank() else [0, 2, 3, 4]:
                x = net.blocks[number](x)
            return x

    sharded(Skipping())(tokens()).backward()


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
        (_different_blocks, ["rank 0: 'gather blocks.", "rank 1, 2: '", "test_disagreement.py:"]),
        (_different_frozen_layers, ["reduce blocks.2 (2 trained parameters"]),
        (_different_models_called, ["of model 1", "of model 2"]),
    ],
)
def test_different_work(program, words):
    with Pool(3) as pool:
        for message in pool.run(_failure_of, program, seconds=60):
            assert all(word in message for word in words), message


def _one_more_batch():
    model = sharded()
    for _ in range(3 - dist.get_rank()):
        model(tokens()).backward()
    dist.barrier()


def _uneven_batches():
    if dist.get_rank():
        watchdog.TICK_SECONDS = 0.05
        with pytest.raises(RuntimeError):  # its barrier breaks when rank 0 has given up
            _one_more_batch()
        return None
    message = _failure_of(_one_more_batch)
    assert "rank 1: in torch.distributed.barrier" in message and "after 'begin forward" in message
    os._exit(0)


@pytest.mark.skipif(DEVICE != "cpu", reason="an NCCL barrier blocks outside torch.distributed")
def test_a_rank_with_one_more_batch():
    with Pool(2) as pool:
        assert pool.run(_uneven_batches, may_die=True, seconds=60) == [None, None]


def _dying():
    model = sharded()
    model(tokens()).backward()
    if dist.get_rank() == 1:
        model.blocks[2].register_forward_hook(lambda *_: os._exit(1))
    model(tokens()).backward()


def test_a_dead_rank():
    with Pool(3) as pool:
        first, dead, last = pool.run(_failure_of, _dying, may_die=True, seconds=60)
    assert dead is None and "probably died" in first and "probably died" in last


def _quicken_pulse():
    pulse.BEAT_SECONDS, pulse.SILENCE_SECONDS = 0.1, 1.5
    gc.freeze()  # a walk over every imported package would hold the interpreter's lock


def _falling_silent(in_own_collective):
    _quicken_pulse()
    model = sharded()
    model(tokens()).backward()
    time.sleep(0.5)
    pids = collect(os.getpid(), dist.group.WORLD)
    if dist.get_rank() == 1:
        os.kill(pids[1], signal.SIGSTOP)  # its sockets stay open, as behind a cut link
    subprocess.Popen(["sh", "-c", f"sleep 5; kill -9 {pids[1]}"])
    if in_own_collective:
        dist.all_reduce(torch.ones(1))
    return _failure_of(lambda: model(tokens()).backward())


def test_a_rank_that_falls_silent():
    with Pool(2) as pool:
        message, _ = pool.run(_falling_silent, False, may_die=True, seconds=60)
    assert "heard nothing from rank 1" in message


@pytest.mark.skipif(DEVICE != "cpu", reason="an NCCL collective does not block the host")
def test_a_rank_that_no_exception_can_reach_exits():
    with Pool(2) as pool:
        pool.run(_falling_silent, True, may_die=True, seconds=60)
        pool.workers[0].join(5)
        assert pool.workers[0].exitcode == 1


def _outliving_a_model():
    _quicken_pulse()
    model = sharded()
    model(tokens()).backward()
    if dist.get_rank():
        del model
        gc.collect()
        time.sleep(2.5)
    dist.all_reduce(total := torch.ones(1, device=DEVICE))
    return total.item()


def test_a_rank_that_has_dropped_its_model_is_not_silent():
    with Pool(2) as pool:
        assert pool.run(_outliving_a_model) == [2, 2]


def _beats_during_a_wait():
    pulse.BEAT_SECONDS = 0.02
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    other, stopped = store.clone(), threading.Event()
    threading.Thread(target=pulse.Pulse(dist.PrefixStore("p", store), stopped, list, print).beat).start()

    def answer():
        while other.add("p/pulse/0", 0) < 10:
            time.sleep(0.02)
        other.set("late", "here")

    threading.Thread(target=answer, daemon=True).start()
    return store.get("late")


def test_the_pulse_goes_on_while_the_main_thread_waits_in_the_store():
    with Pool(1) as pool:
        assert pool.run(_beats_during_a_wait, seconds=20) == [b"here"]


def _slow():
    watchdog.TICK_SECONDS, watchdog.DEADLOCK_SECONDS = 0.05, 0.2
    _quicken_pulse()
    model = sharded()
    time.sleep(2.5 * dist.get_rank())
    model(tokens()).backward()
    return whole(model.head.weight.grad).sum().item()


def test_a_slow_rank_is_not_at_fault():
    with Pool(2) as pool:
        first, second = pool.run(_slow)
    assert first == second
