"""A link for CPU ranks on one host, which read each other's buffers directly.

Through Gloo's sockets the kernel copies every byte twice, on cores that compute needs. Here Gloo carries only
two short messages for each exchange, "my rows are at these places" and "I have read yours", with the ledger's tag.
"""

import os
import secrets
import weakref
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist

from twinshard.transport.groups import collect
from twinshard.transport.links import PairedLink, Segments, add_rows
from twinshard.transport.streams import Job

_Place = tuple[int, int, int]  # of a whole allocation: its serial number, its file descriptor and its size
_serials = count()
_places: dict[int, _Place] = {}  # by address


def _allocate(size_bytes: int) -> torch.Tensor:
    """Anonymous shared memory: it ignores the size of /dev/shm, and no crash can leave it behind."""
    descriptor = os.memfd_create("twinshard")
    memory = _map(os.getpid(), descriptor, size_bytes)
    _places[memory.data_ptr()] = (next(_serials), descriptor, size_bytes)
    weakref.finalize(memory.untyped_storage(), _free, memory.data_ptr(), descriptor).atexit = False
    return memory


def _free(address: int, descriptor: int) -> None:
    del _places[address]
    os.ftruncate(descriptor, 0)  # the other ranks may still have it mapped
    os.close(descriptor)


def _map(process: int, descriptor: int, size_bytes: int) -> torch.Tensor:
    return torch.from_file(f"/proc/{process}/fd/{descriptor}", shared=True, size=size_bytes, dtype=torch.uint8)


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


class SharedLink(PairedLink):
    def _connect(self, group: dist.ProcessGroup, members: Sequence[int]) -> None:
        super()._connect(group, members)
        self._maps: dict[tuple[int, int], tuple[int, torch.Tensor]] = {}  # by member and descriptor

    def allocate(self, size_bytes: int) -> torch.Tensor | None:
        return _allocate(size_bytes) if size_bytes else None

    def all_gather(self, segments: Segments, tag: int) -> Job:
        def read(number: int, theirs: dict[int, torch.Tensor]) -> None:
            for other, segment in theirs.items():
                segments[number][other].copy_(segment[other])

        return self._exchange(segments, read, tag)

    def inbox_numel(self, row_numels: Sequence[int], widens: bool) -> int:
        return 0

    def reduce_scatter(self, segments: Segments, sums: Segments, inbox: torch.Tensor, tag: int) -> Job:
        def read(number: int, theirs: dict[int, torch.Tensor]) -> None:
            add_rows([segment[self.place] for segment in (*theirs.values(), segments[number])], sums[number])

        return self._exchange(segments, read, tag)

    def _exchange(self, segments: Segments, read: Callable[[int, dict[int, torch.Tensor]], None], tag: int) -> Job:
        ours = torch.tensor(
            [(os.getpid(), *_places[each.untyped_storage().data_ptr()], each.storage_offset()) for each in segments],
            device="cpu",
        )
        places = {other: torch.empty_like(ours) for other in self._others}
        arrivals = [self._receive(places[other], other, tag) for other in self._others]
        ends = [self._receive(ours.new_empty(1), other, tag) for other in self._others]
        ends += [self._send(ours, other, tag) for other in self._others]
        yield
        for work in arrivals:
            work.wait()
        rows = {other: places[other].tolist() for other in self._others}
        for number, segment in enumerate(segments):
            read(number, {other: self._view(other, segment, *rows[other][number]) for other in self._others})
        ends += [self._send(ours[0, :1], other, tag) for other in self._others]
        for work in ends:
            work.wait()

    def _view(
        self, other: int, like: torch.Tensor, process: int, serial: int, descriptor: int, size_bytes: int, offset: int
    ) -> torch.Tensor:
        if self._maps.get((other, descriptor), (None,))[0] != serial:
            self._maps[other, descriptor] = (serial, _map(process, descriptor, size_bytes))
        return self._maps[other, descriptor][1].view(like.dtype).as_strided(like.shape, like.stride(), offset)
