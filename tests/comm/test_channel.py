"""Host-side talk: right values for any number of ranks, few sockets, and failures that reach every rank."""

import operator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from twinshard.comm.channel import Channel
from twinshard.comm.rendezvous import meet
from twinshard.comm.streams import finish

MINUTE = timedelta(minutes=1)
TAG = 2**30


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def _on_threads(function, values):
    with ThreadPoolExecutor(len(values)) as threads:
        return list(threads.map(function, values))


def _connect(size, store=None, timeout=lambda: MINUTE):
    store = store or dist.HashStore()
    return _on_threads(lambda rank: Channel(meet(store, "test", rank, size, MINUTE), rank, size, timeout), range(size))


def _use_in_every_way(channel):
    rank, size, taken = channel.rank, channel.size, []
    flags = bytearray(other == rank and other % 2 for other in range(size))
    finish(channel.spread(flags, TAG))
    assert list(flags) == [other % 2 for other in range(size)]
    assert channel.broadcast(channel.reduce(f"{rank},", operator.add)) == "".join(f"{each}," for each in range(size))
    assert channel.gather({rank}) == ([] if rank else [{other} for other in range(size)])
    channel.stream(torch.full((rank % 3,), rank, dtype=torch.uint8), lambda *part: taken.append(part))
    expected = [] if rank else [(other, [other] * (other % 3)) for other in range(size)]
    assert [(other, data.tolist()) for other, data in taken] == expected


@pytest.mark.parametrize("size", [2, 3, 6, 13])
def test_values(size):
    _on_threads(_use_in_every_way, _connect(size))


def test_sockets_grow_with_the_logarithm_of_the_ranks():
    channels = _connect(32)
    _on_threads(_use_in_every_way, channels)
    sockets = psutil.Process().net_connections("tcp")
    del channels
    closed = set(sockets) - set(psutil.Process().net_connections("tcp"))
    assert sum(each.status == psutil.CONN_ESTABLISHED for each in closed) == 32 * (2 * 5 - 1)


def test_what_an_earlier_attempt_left_in_the_store_is_ignored():
    store = dist.HashStore()
    _connect(3, store)
    _on_threads(_use_in_every_way, _connect(3, store))


def test_every_rank_hears_of_a_death_and_not_only_the_neighbours():
    channels = _connect(12, timeout=lambda: timedelta(days=1))
    del channels[11]

    def talk(channel):
        for _ in range(2):
            with pytest.raises(RuntimeError):
                channel.broadcast(channel.gather(None))

    _on_threads(talk, channels)


def test_an_agreement_waits_for_the_timeout_that_holds_when_it_starts():
    timeouts = [timedelta(days=1)]
    channels = _connect(2, timeout=lambda: timeouts[-1])
    timeouts.append(timedelta(milliseconds=50))
    with pytest.raises(RuntimeError, match="Timed out"):
        finish(channels[0].spread(bytearray(1), TAG))
