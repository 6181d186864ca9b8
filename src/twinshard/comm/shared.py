"""A link for CPU ranks on one host, which read each other's buffers directly.

Through Gloo's sockets the kernel copies every byte twice, on cores that compute needs, and Gloo's thread spins
while a preempted sender holds its lock. Here an exchange is two short notes through a pipe, "my rows are at these
places" and "I have read yours". Both carry the collective log's tag, so ranks that disagree read nothing.
"""

import marshal
import math
import os
import secrets
import select
import threading
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from twinshard._torch import foreach_copy_
from twinshard.comm.arena import Extent, map_extent, own_arena
from twinshard.comm.groups import collect, timeout_of
from twinshard.comm.links import PairedLink, Segments, add_rows
from twinshard.comm.streams import Job

_POLL_MILLISECONDS = 250
_pipes: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def allocated_bytes() -> int:
    """The shared memory that this process has made, and still holds."""
    return sum(size for _, size in list(own_arena().extents.values())) if hasattr(os, "memfd_create") else 0


def can_share(group: dist.ProcessGroup) -> bool:
    """Whether every rank can read the next one's memory. Containers on one host often cannot."""
    token = secrets.token_bytes(16)
    descriptor = os.memfd_create("twinshard") if hasattr(os, "memfd_create") else None
    if descriptor is not None:
        os.write(descriptor, token)
    offers = collect((f"/proc/{os.getpid()}/fd/{descriptor}", token), group)
    path, expected = offers[(group.rank() + 1) % group.size()]
    try:
        reachable = os.readlink(path).startswith("/memfd:twinshard") and Path(path).read_bytes() == expected
    except OSError:
        reachable = False
    answers = collect(reachable, group)
    if descriptor is not None:
        os.close(descriptor)
    return all(answers)


def _close_pipes() -> None:
    """A forked child, such as a data loader's worker, would keep them open after its parent has died."""
    for pipe in _pipes:
        pipe.close()


os.register_at_fork(after_in_child=_close_pipes)


class _Peer:
    """Another rank: the pipes to and from it, and its memory. A pipe closes when its process dies."""

    def __init__(self, process: int, arena: int, incoming: int, outgoing: int, timeout_seconds: float) -> None:
        self._process, self._timeout_seconds = process, timeout_seconds
        self._incoming = Connection(incoming, writable=False)
        self._outgoing = Connection(os.open(f"/proc/{process}/fd/{outgoing}", os.O_WRONLY), readable=False)
        _pipes.update((self._incoming, self._outgoing))
        self._poll = select.poll()
        self._poll.register(incoming, select.POLLIN)
        self._telling = threading.Lock()  # the host and the stream's thread both write
        self._early: dict[int, Any] = {}
        self._arena = os.open(f"/proc/{process}/fd/{arena}", os.O_RDWR)
        weakref.finalize(self, os.close, self._arena)
        self._maps: dict[Extent, torch.Tensor] = {}

    def tell(self, topic: int, news: Any = None) -> None:
        with self._telling:
            self._outgoing.send_bytes(marshal.dumps((topic, news)))

    def hear(self, topic: int) -> Any:
        while topic not in self._early:
            self._await_note()
            heard, news = marshal.loads(self._incoming.recv_bytes())
            self._early[heard] = news
        return self._early.pop(topic)

    def _await_note(self) -> None:
        """It counts short waits rather than reading a clock, so that a pause of the whole job does not count."""
        for _ in range(math.ceil(self._timeout_seconds * 1000 / _POLL_MILLISECONDS)):
            if self._poll.poll(_POLL_MILLISECONDS):
                return
        raise TimeoutError(f"Timed out after {self._timeout_seconds:g} s of waiting for process {self._process}")

    def row(self, like: torch.Tensor, number: int, extent: Extent, offset: int) -> torch.Tensor:
        """One row of its segment."""
        if extent not in self._maps:
            self._maps[extent] = map_extent(self._arena, extent)
        width = like.shape[1]
        return self._maps[extent].view(like.dtype).as_strided((width,), (1,), offset + number * width)


class SharedLink(PairedLink):
    """Owns a pipe to each other rank. Every segment must lie in memory from its `allocate`."""

    def _connect(self, group: dist.ProcessGroup, members: Sequence[int]) -> None:
        super()._connect(group, members)
        self._arena = own_arena()
        pipes = {other: os.pipe() for other in self._others}
        offers = collect((os.getpid(), self._arena.descriptor, pipes), group)
        seconds = timeout_of(group).total_seconds()
        self._peers = {
            other: _Peer(*offers[other][:2], pipes[other][0], offers[other][2][self.place][1], seconds)
            for other in self._others
        }
        collect(None, group)
        for _, writing_end in pipes.values():
            os.close(writing_end)

    def allocate(self, size_bytes: int) -> torch.Tensor | None:
        return self._arena.allocate(size_bytes) if size_bytes else None

    def all_gather(self, segments: Segments, tag: int) -> Job:
        def read(places: dict[int, Any]) -> None:
            for other, peer in self._peers.items():
                rows = [peer.row(segment, other, *at) for segment, at in zip(segments, places[other], strict=True)]
                foreach_copy_([segment[other] for segment in segments], rows)

        return self._exchange(segments, read, tag)

    def reduce_scatter(self, segments: Segments, sums: Segments, inbox: torch.Tensor, tag: int) -> Job:
        def read(places: dict[int, Any]) -> None:
            for number, (segment, total) in enumerate(zip(segments, sums, strict=True)):
                rows = [peer.row(segment, self.place, *places[other][number]) for other, peer in self._peers.items()]
                add_rows([*rows, segment[self.place]], total)

        return self._exchange(segments, read, tag)

    def _exchange(self, segments: Segments, read: Callable[[dict[int, Any]], None], tag: int) -> Job:
        ours = [(self._arena.extents[each.untyped_storage().data_ptr()], each.storage_offset()) for each in segments]
        for peer in self._peers.values():
            peer.tell(tag, ours)
        yield
        read({other: peer.hear(tag) for other, peer in self._peers.items()})
        for peer in self._peers.values():
            peer.tell(-tag)
        for peer in self._peers.values():
            peer.hear(-tag)
