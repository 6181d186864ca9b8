"""A healthy job is never killed, and leaves the store alone."""

import gc
import multiprocessing
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import twinshard
from tests.parity import sharded, tokens, whole
from tests.pool import DEVICE, Pool
from twinshard.checkpoint.writer import RankWriter
from twinshard.comm.health import stalls, watchdog
from twinshard.comm.log import CollectiveLog
from twinshard.errors import RankMismatchError

STALL_SECONDS = 0.6  # 60 of the ticks below


def _gradient(model):
    model.zero_grad()
    model(tokens()).backward()
    return whole(model.head.weight.grad)


def _healthy_stalls(folder):
    watchdog.TICK_SECONDS, tempfile.tempdir = 0.01, "/no/such/folder"
    model, rank, one = sharded(), dist.get_rank(), torch.ones(1)
    everyone, pair = dist.new_group(backend="gloo"), dist.new_group([1, 2], backend="gloo")
    expected = _gradient(model)

    def slow():
        time.sleep(STALL_SECONDS * (rank == 2))

    def stopped():
        if rank == 1:
            script = f"kill -{signal.SIGSTOP:d} {os.getpid()}; sleep {STALL_SECONDS}; kill -CONT {os.getpid()}"
            subprocess.run(["sh", "-c", script], check=True)

    def waiting_for_a_slow_rank():
        slow()
        if rank:
            dist.all_reduce(one, group=pair)

    for stall in (slow, stopped, waiting_for_a_slow_rank):
        stall()
        assert torch.equal(_gradient(model), expected)

    # One rank is slow to come to a save. Then another's save goes on in the background while it is in a barrier.
    slow()
    twinshard.save(folder, model)
    write = RankWriter.write

    def slow_write(*args):
        time.sleep(STALL_SECONDS * (rank == 1))
        return write(*args)

    with mock.patch.object(RankWriter, "write", slow_write):
        saving = twinshard.save(folder, model, wait=rank != 1)
        dist.barrier(everyone)
        saving.wait()

    # Ranks 1 and 2 have issued a collective that rank 0 has not, but it is not what holds them up.
    work = dist.all_reduce(torch.ones(1), group=everyone, async_op=True) if rank else None
    waiting_for_a_slow_rank()
    assert torch.equal(_gradient(model), expected)
    (work or dist.all_reduce(torch.ones(1), group=everyone, async_op=True)).wait()


def test_slow_stopped_and_otherwise_busy_ranks_are_not_at_fault(tmp_path):
    with Pool(3) as pool:
        pool.run(_healthy_stalls, tmp_path)


@pytest.mark.parametrize(
    ("num_entries", "awaited", "is_proof"),
    [
        (4, [("a", 2)], True),
        (5, [("a", 2)], False),  # it has joined the agreement already
        (4, [], False),  # nothing blocks its host, as over NCCL
        (4, [("a", 1)], False),  # the other rank has issued this one
        (4, [("a", 2), ("b", 1)], False),  # it may be waiting for a group that the other rank is not in
    ],
)
def test_only_a_cycle_is_proof(num_entries, awaited, is_proof):
    awaited = [(*each, "barrier") for each in awaited]
    agreeing = stalls.Report("here", 6, [], 5, {"a": 1}, [])
    other = stalls.Report("there", num_entries, [], 0, {}, awaited)
    assert bool(stalls.find_proof([(agreeing, [0]), (other, [1]), (None, [2])])) == is_proof


@pytest.mark.parametrize(
    ("changes", "is_proof"),
    [
        ({"awaited_collectives": [("a", 2, "barrier")]}, True),
        ({"awaited_entry": 7}, True),
        ({"awaited_entry": 7, "calls": {}}, True),  # it has never connected that channel
        ({}, False),  # it is only slow
        ({"awaited_entry": 6}, False),  # the saving rank has made that entry
        ({"awaited_collectives": [("a", 1, "barrier")]}, False),
        ({"awaited_entry": 7, "calls": {"files": 4}}, False),  # it has done its part of the call
        ({"awaited_entry": 7, "calls": None}, False),  # its background save may yet make the call
    ],
)
def test_a_wait_in_a_channel_is_proof_only_if_its_peer_waits_for_it(changes, is_proof):
    saving = stalls.Report("save", 6, [], 0, {"a": 1}, [], ("files", 4, 1))
    other = stalls.Report("there", 6, [], 0, {}, [], None, {"files": 3})._replace(**changes)
    assert bool(stalls.find_proof([(saving, [0]), (other, [1])])) == is_proof
    assert not stalls.find_proof([(saving, [0]), (None, [1]), (other, [2])])


def _patrol(store, num_ranks=2):
    log = CollectiveLog(dist.group.WORLD, 0)
    log.ranks, log.store_prefix = tuple(range(num_ranks)), "p"
    keys = [f"p/{key}" for key in ("proof", "account", *log.ranks)]
    store.multi_set(keys, [""] * len(keys))
    with mock.patch.object(watchdog, "default_store", lambda: store):
        return watchdog._Patrol(log, 0), log


def _num_requests(num_ticks, each_tick):
    """Of one rank among 4,096. Another rank always posts later, and so does the judging."""
    store = dist.HashStore()
    patrol, log = _patrol(store, 4096)
    counted = patrol._store = mock.Mock(wraps=patrol._store)
    ticks = iter(range(num_ticks))

    def tick(seconds):
        store.add("p/tickets", 1)
        each_tick(log)
        return next(ticks, None) is None

    patrol.stopped = SimpleNamespace(wait=tick, is_set=lambda: not ticks.__length_hint__())
    with mock.patch.object(watchdog.stacks, "main_thread_frames", list):
        patrol.run()
    return len(counted.mock_calls)


def _count_requests():
    def wait(log):
        log.awaited = lambda: {threading.main_thread().ident: 1}

    programs = (lambda log: log.record("step"), lambda log: None, wait)
    return [_num_requests(600, program) for program in programs]


def _with_a_busy_or_lost_store():
    watchdog.STORE_SECONDS = 0.5
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    server = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    patrol, log = _patrol(client := server.clone())
    server.set("p/proof", "seen")
    holder = threading.Thread(target=client.get, args=("late",))  # as a `new_group` that waits holds the connection
    holder.start()
    time.sleep(0.1)
    while patrol.explain() != ("seen", ""):
        pass
    server.set("late", "here")
    holder.join()
    del server
    patrol.run()  # it ends by itself
    log.check(None)


def test_the_store():
    with Pool(1) as pool:
        ((training, idle, waiting),) = pool.run(_count_requests)
        assert (training, idle) == (0, 3) and 3 < waiting <= 13  # in ten minutes
        pool.run(_with_a_busy_or_lost_store, seconds=30)


def _forking():
    models = [sharded()]
    expected = _gradient(models[0])

    def child():
        with pytest.raises(RankMismatchError, match="forked child"):
            models[0](tokens())
        models.clear()
        gc.collect()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0 and torch.equal(_gradient(models[0]), expected)


@pytest.mark.skipif(DEVICE != "cpu", reason="CUDA does not survive a fork")
def test_a_forked_child_changes_nothing_for_its_parent():
    with Pool(2) as pool:
        pool.run(_forking)
