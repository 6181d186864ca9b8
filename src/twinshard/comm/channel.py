"""The channel: how hosts talk to each other without waiting for a GPU, over about 2 log2(ranks) sockets each.

A rank is connected to those that are a power of two away from it, in both directions around the ring of ranks.
Agreements use all of these connections. Everything else travels along a binomial tree that is made of some of them:
rank 0 is its root, and a rank's parent is that rank without its lowest bit.
"""

import contextlib
import operator
import os
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch

from twinshard._torch import lazy_gloo
from twinshard.comm import calls
from twinshard.comm.rendezvous import Meeting
from twinshard.comm.streams import Job, finish

_Value = TypeVar("_Value")
_NUM_TAGS = 2**30 - 1  # Nobody sends with the next tag, and the collective log's tags lie above that.
_INSTANT = timedelta(milliseconds=1)  # Gloo takes 0 to mean its default


class Channel:
    """Owns its sockets, and needs neither the store nor the process group once it is made.

    All ranks make the same calls in the same order. Only `spread` may run beside another call. A call raises Gloo's
    RuntimeError if a rank has died or `timeout()` has passed, and every later call then does so too.
    """

    def __init__(
        self,
        meeting: Meeting,
        rank: int,
        size: int,
        timeout: Callable[[], timedelta],
        name: str = "",
        ranks: Sequence[int] = (),
    ) -> None:
        """The watchdog knows the channel by its `name`, and the members by their `ranks` in the whole job."""
        self.rank, self.size, self._timeout = rank, size, timeout
        self._name, self._ranks, self._num_calls = name, ranks or range(size), 1
        self._distances = [2**power for power in range((size - 1).bit_length())]
        self._parent = rank & (rank - 1)
        self._children = [rank + step for step in self._distances if rank % (2 * step) == 0 and rank + step < size]
        self._is_connected = False
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        self._gloo = lazy_gloo(meeting.store, rank, size, timeout(), interface=interface, address=meeting.address)
        # Gloo connects two ranks at their first message, and blocks until both have got there. Do that now.
        finish(self.spread(bytearray(1), self._new_tag()))
        self._is_connected = True

    def spread(self, flags: bytearray, tag: int) -> Job:
        """Or all ranks' flags together, in log2(ranks) rounds. Only ranks that give the same tag hear each other."""
        combined, deadline = torch.frombuffer(flags, dtype=torch.uint8), _deadline(self._timeout())
        received = torch.empty_like(combined)
        with self._failing_together():
            for distance in self._distances:
                works = [
                    self._gloo.recv([received], (self.rank - distance) % self.size, tag),
                    self._gloo.send([combined], (self.rank + distance) % self.size, tag),
                ]
                yield
                for work in works:
                    _wait(work, deadline)
                combined |= received

    def reduce(self, value: _Value, combine: Callable[[_Value, _Value], _Value]) -> _Value:
        """Combine the ranks' values in the order of the ranks. Only rank 0's result covers them all."""
        tag = self._new_tag()
        for child in self._children:
            value = combine(value, _load(self._receive(child, tag)))
        if self.rank:
            self._send(_dump(value), self._parent, tag)
        return value

    def broadcast(self, value: _Value, *, timeout: timedelta | None = None) -> _Value:
        """Return rank 0's value."""
        tag = self._new_tag()
        data = self._receive(self._parent, tag, timeout) if self.rank else _dump(value)
        for child in reversed(self._children):  # the last has the most descendants
            self._send(data, child, tag)
        return _load(data) if self.rank else value

    def gather(self, value: _Value) -> list[_Value]:
        """Return every rank's value on rank 0, and an empty list elsewhere."""
        pickles = self.reduce([pickle.dumps(value)], operator.add)
        return [] if self.rank else [pickle.loads(each) for each in pickles]

    def stream(self, data: torch.Tensor, take: Callable[[int, torch.Tensor], object]) -> None:
        """Call `take(rank, data)` on rank 0 with each rank's bytes. The ranks between hold one message at a time."""
        tag = self._new_tag()

        def pass_on(rank: int, message: torch.Tensor) -> None:
            if self.rank:
                self._send(message, self._parent, tag)
            else:
                take(rank, message)

        pass_on(self.rank, data)
        for child in self._children:
            for descendant in range(child, min(2 * child - self.rank, self.size)):
                pass_on(descendant, self._receive(child, tag))

    def _new_tag(self) -> int:
        """Each exchange has its own, so that none can read what an interrupted one has left behind."""
        calls.num_begun[self._name] = self._num_calls = self._num_calls + 1
        return self._num_calls % _NUM_TAGS

    def _send(self, data: torch.Tensor, rank: int, tag: int) -> None:
        deadline = _deadline(self._timeout())
        with self._waiting_for(rank), self._failing_together():
            _wait(self._gloo.send([torch.tensor([len(data)], device="cpu")], rank, tag), deadline)
            if len(data):
                _wait(self._gloo.send([data], rank, tag), deadline)

    def _receive(self, rank: int, tag: int, timeout: timedelta | None = None) -> torch.Tensor:
        deadline, length = _deadline(timeout or self._timeout()), torch.tensor([0], device="cpu")
        with self._waiting_for(rank), self._failing_together():
            _wait(self._gloo.recv([length], rank, tag), deadline)
            data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
            if len(data):
                _wait(self._gloo.recv([data], rank, tag), deadline)
        return data

    def _waiting_for(self, rank: int) -> contextlib.AbstractContextManager[None]:
        return calls.waiting(calls.Call(self._name, self._num_calls, self._ranks[rank]), self._hang_up)

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Only its neighbours see a rank die. They hang up on theirs, so that nobody is left waiting."""
        try:
            yield
        except RuntimeError:
            if self._is_connected:  # or else hanging up would first wait to connect
                self._hang_up()
            raise

    def _hang_up(self) -> None:
        offsets = (*self._distances, *map(operator.neg, self._distances))
        hang_up(self._gloo, [(self.rank + offset) % self.size for offset in offsets])


def hang_up(gloo: Any, peers: Iterable[int]) -> None:
    """Close a Gloo group's sockets, which makes every wait on them raise, here and at their other ends.

    Gloo has no call for this, but it closes all of its sockets when a wait on any of them times out.
    """
    for peer in peers:
        with contextlib.suppress(RuntimeError):
            gloo.recv([torch.empty(1, device="cpu")], peer, _NUM_TAGS).wait(_INSTANT)


def _deadline(timeout: timedelta) -> float:
    return time.monotonic() + timeout.total_seconds()


def _wait(work: Any, deadline: float) -> None:
    work.wait(max(timedelta(seconds=deadline - time.monotonic()), _INSTANT))


def _dump(value: object) -> torch.Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def _load(data: torch.Tensor) -> Any:
    buffer = bytearray(len(data))  # a tensor offers its bytes only through NumPy, which is optional
    torch.frombuffer(buffer, dtype=torch.uint8).copy_(data)
    return pickle.loads(buffer)
