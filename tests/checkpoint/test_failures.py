"""Whatever stops a save, the folder holds the old checkpoint or the new one."""

import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch.distributed as dist

import twinshard
from tests.checkpoint.common import Net, adamw, contents, train, trained
from tests.pool import Pool, run
from twinshard.checkpoint import is_checkpoint, writer


@contextmanager
def _before_each_operation(action):
    """Call `action` before every change that a save makes on disk."""

    def announced(operation):
        return lambda *args, **kwargs: (action(), operation(*args, **kwargs))[1]

    with ExitStack() as stack:
        for owner, name in [(os, "fsync"), (os, "replace"), (os, "unlink"), (writer._ChecksummedFile, "write_record")]:
            stack.enter_context(mock.patch.object(owner, name, announced(getattr(owner, name))))
        yield


def _which(path):
    """Load a checkpoint, check that it is whole, and return the seed that it was saved with."""
    seed = twinshard.load(path, model := Net(9, depth=1))
    assert contents(model) == contents(Net(seed, depth=1))
    return seed


def _save(path, seed, how="twinshard", **options):
    model = Net(seed, depth=1)
    return twinshard.save(path, twinshard.shard(model) if how == "twinshard" else model, extra=seed, **options)


def test_the_folder_is_whole_at_every_moment(tmp_path):
    _save(tmp_path / "live", 0, "plain")
    moments = []
    with _before_each_operation(
        lambda: moments.append(shutil.copytree(tmp_path / "live", tmp_path / str(len(moments))))
    ):
        _save(tmp_path / "live", 1, "plain")
    seeds = [_which(moment) for moment in moments]
    assert seeds == sorted(seeds) and set(seeds) == {0, 1} and len(seeds) > 10


def test_another_job_saves_at_any_moment(tmp_path):
    """A save in this process, from inside an operation of the first save, stands for the other job."""
    outcomes = set()
    for moment in itertools.count():
        _save(tmp_path, 0, "plain")
        counter = itertools.count()

        def interrupt(counter=counter, moment=moment):
            if next(counter) == moment:
                _save(tmp_path, 2, "plain")

        try:
            with _before_each_operation(interrupt):
                _save(tmp_path, 1, "plain")
        except twinshard.TwinshardError as error:
            assert "another job" in str(error) and _which(tmp_path) == 2
        outcomes.add(_which(tmp_path))
        if next(counter) <= moment:
            break
    assert outcomes == {1, 2}


def _fail_at_each_operation(path, failing_rank):
    outcomes = []
    for moment in itertools.count():
        _save(path, 0)
        counter = itertools.count()

        def fail(counter=counter, moment=moment):
            if dist.get_rank() == failing_rank and next(counter) == moment:
                raise OSError(errno.ENOSPC, "No space left on device")

        try:
            with _before_each_operation(fail):
                _save(path, 1)
            outcomes.append(1)
        except twinshard.TwinshardError as error:
            assert f"(rank {failing_rank})" in str(error) and "No space left" in str(error)
            outcomes.append(0)
            dist.barrier()
            assert len(os.listdir(path)) == 3  # nothing is left of the failed save
        assert _which(path) == outcomes[-1]
        finished = [next(counter) <= moment]
        dist.broadcast_object_list(finished, src=failing_rank)
        if finished[0]:
            return outcomes


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_one_rank_fails_at_any_moment(tmp_path, failing_rank):
    first, second = run(2, _fail_at_each_operation, tmp_path, failing_rank)
    assert first == second and first.count(0) > 5 and first[-1] == 1


@contextmanager
def _disk_full_after(size_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def _full_disk(path):
    _save(path, 0)
    large = twinshard.shard(Net(1, width=3000))
    with _disk_full_after(30_000), pytest.raises(twinshard.TwinshardError, match="File too large"):
        twinshard.save(path, large)
    assert _which(path) == 0


def test_the_disk_fills_inside_a_tensor(tmp_path):
    run(2, _full_disk, tmp_path)


def _killed(path, victim, moment):
    _save(path, 0)
    owner, name = {"writing": (writer, "sync"), "committing": (os, "replace"), "cleaning": (os, "unlink")}[moment]
    if dist.get_rank() == victim:
        setattr(owner, name, lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(twinshard.TwinshardError, match="has died"):
        _save(path, 1)
    return "told"


@pytest.mark.parametrize(("victim", "moment", "seed"), [(1, "writing", 0), (0, "committing", 0), (0, "cleaning", 1)])
def test_a_kill_during_an_overwrite(tmp_path, victim, moment, seed):
    with Pool(3) as pool:
        results = pool.run(_killed, tmp_path, victim, moment, may_die=True, seconds=40)
    assert results == [None if rank == victim else "told" for rank in range(3)]
    assert _which(tmp_path) == seed
    _save(tmp_path, 2, "plain")
    assert len(os.listdir(tmp_path)) == 2  # the next save clears up


def _train_during_a_save(path):
    model, optimizer = trained()
    saved, extra, gate = contents(model, optimizer), {"steps": [2]}, threading.Event()
    with _before_each_operation(gate.wait):
        handle = twinshard.save(path, model, optimizer, extra=extra, wait=False)
        train(model, optimizer, range(2, 4))
        extra["steps"].append(4)
        assert not handle.done() and not is_checkpoint(path)
        dist.barrier()
        gate.set()
        train(model, optimizer, range(4, 8))
        optimizer = adamw(model)
        assert twinshard.load(path, model, optimizer) == {"steps": [2]}  # waits for the save by itself
    assert handle.done() and contents(model, optimizer) == saved


def test_a_background_save_is_a_snapshot_and_does_not_block(tmp_path):
    run(3, _train_during_a_save, tmp_path)


def _late_failures(path):
    def fail_in_background():
        with _disk_full_after(1000 if dist.get_rank() else 10**9):
            handle = _save(path, 1, wait=False)
            while not handle.done():
                threading.Event().wait(0.01)
        return handle

    _save(path, 0)
    with pytest.raises(twinshard.TwinshardError, match=r"rank 1.*File too large"):
        fail_in_background().wait()
    assert _which(path) == 0  # reported once
    fail_in_background()
    with pytest.raises(twinshard.TwinshardError, match="background save has failed"):
        _which(path)
    fail_in_background()
    with pytest.raises(twinshard.TwinshardError, match="the one before it failed"):
        _save(path, 2, wait=False)
    assert _which(path) == 2


def test_a_late_failure_is_reported(tmp_path):
    run(2, _late_failures, tmp_path)


def test_a_failure_that_nobody_waited_for_sets_the_exit_status(tmp_path):
    program = (
        "import resource, sys, torch, twinshard; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)); "
        "twinshard.save(sys.argv[1], torch.nn.Linear(99, 99), wait=False)"
    )
    result = subprocess.run([sys.executable, "-B", "-c", program, tmp_path], capture_output=True, text=True)
    assert result.returncode == 1 and "exiting with status 1" in result.stderr and "File too large" in result.stderr


def _shut_down_during_a_save(path):
    gate = threading.Event()
    with _before_each_operation(gate.wait):
        handle = _save(path, 1, wait=False)
        dist.destroy_process_group()
        gate.set()
        handle.wait()


def test_a_background_save_outlives_the_process_group(tmp_path):
    with Pool(2) as pool:
        pool.run(_shut_down_during_a_save, tmp_path)
    assert _which(tmp_path) == 1
