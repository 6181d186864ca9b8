"""Links: the collectives that every route is made of, among a fixed set of ranks.

A segment is a contiguous matrix with one row for each member of the link. All members make the same calls in the same
order. `tag` names the transfer to links that match messages by tag.
"""

import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist

from twinshard._torch import all_gather_grouped, reduce_scatter_grouped
from twinshard.comm.groups import subgroup
from twinshard.comm.streams import Job, finish
from twinshard.plan.layout import CHUNK_ALIGNMENT_BYTES, round_up
from twinshard.plan.steps import Collective

Segments = Sequence[torch.Tensor]

# NCCL chooses its algorithm by the size of a message, and connects each when it first uses it.
_WARM_UP_BYTES = {"cuda": (0, 2**25), "cpu": (0, 2**12)}
_warm: weakref.WeakKeyDictionary[dist.ProcessGroup, set[Collective]] = weakref.WeakKeyDictionary()


class Link:
    """The backend's own collectives, on the current stream. This is the link for NCCL.

    It owns no memory, and is valid for as long as the process group is.
    """

    def __init__(self, group: dist.ProcessGroup, members: Sequence[int]) -> None:
        self.size, self.place = len(members), members.index(group.rank())
        self._connect(group, members)

    def _connect(self, group: dist.ProcessGroup, members: Sequence[int]) -> None:
        self._group = subgroup(group, members)

    def warm_up(self, collective: Collective, device: torch.device) -> None:
        """Run a collective on dummy data, unless the process group has done so before. All members must call it."""
        done = _warm.setdefault(self._group, set())
        if collective in done:
            return
        dtype = torch.bfloat16 if collective == "all-to-all" else torch.float32
        for size_bytes in _WARM_UP_BYTES[device.type]:
            row_numel = round_up(size_bytes // (self.size * dtype.itemsize) + 1, CHUNK_ALIGNMENT_BYTES)
            segment = torch.zeros(self.size, row_numel, dtype=dtype, device=device)
            if collective == "all-gather":
                finish(self.all_gather([segment.view(torch.uint8)], 0))
            elif collective == "all-reduce":
                finish(self.all_reduce(segment))
            else:
                inbox = segment.new_empty(segment.numel() * (collective == "all-to-all"))
                finish(self.reduce_scatter([segment], [segment.new_empty(row_numel, dtype=torch.float32)], inbox, 0))
        done.add(collective)

    def allocate(self, size_bytes: int) -> torch.Tensor | None:
        """Memory for segments, if the link needs a special kind."""
        return None

    def all_gather(self, segments: Segments, tag: int) -> Job:
        """Fill in the other members' rows. The segments share one dtype."""
        yield
        if self.size > 1:
            wholes = [segment.view(-1) for segment in segments]
            all_gather_grouped(self._group, wholes, [segment[self.place] for segment in segments])

    def reduce_scatter(self, segments: Segments, sums: Segments, inbox: torch.Tensor, tag: int) -> Job:
        """Sum this member's row of every member's segments, in the dtype of `sums`. The route sizes `inbox`."""
        yield
        if segments[0].dtype == sums[0].dtype:
            reduce_scatter_grouped(self._group, sums, [segment.view(-1) for segment in segments])
            return
        # A ring would round at every hop. The rows travel as they are and are summed where they arrive.
        for segment, total in zip(segments, sums, strict=True):
            rows = inbox[: segment.numel()].view_as(segment)
            # By position: on an error, torch would look a `group=` up in its tables, which lack our subgroups.
            dist.all_to_all_single(rows, segment, None, None, self._group)
            torch.sum(rows, 0, dtype=total.dtype, out=total)

    def all_reduce(self, tensor: torch.Tensor) -> Job:
        yield
        dist.all_reduce(tensor, group=self._group)


class PairedLink(Link):
    """Sends and receives straight into place. Gloo's collectives copy through temporaries and send twice the bytes."""

    def _connect(self, group: dist.ProcessGroup, members: Sequence[int]) -> None:
        self._group, self._members = group, members
        self._others = [(self.place + distance) % self.size for distance in range(1, self.size)]

    def warm_up(self, collective: Collective, device: torch.device) -> None:
        """Its connections take no memory worth counting."""

    def all_gather(self, segments: Segments, tag: int) -> Job:
        # Receives come first: Gloo sends only once the receiver has announced itself, and that queues behind bulk data.
        works = [self._receive(row[other], other, tag) for row in segments for other in self._others]
        works += [self._send(row[self.place], other, tag) for row in segments for other in self._others]
        yield
        for work in works:
            work.wait()

    def reduce_scatter(self, segments: Segments, sums: Segments, inbox: torch.Tensor, tag: int) -> Job:
        arrivals, used = [], 0
        for segment, total in zip(segments, sums, strict=True):
            # The first row to arrive lands in the sum itself, if the dtypes allow.
            targets = [total] if segment.dtype == total.dtype and self._others else []
            while len(targets) < len(self._others):
                targets.append(inbox[used : (used := used + total.numel())])
            arrivals.append(
                [(row, self._receive(row, other, tag)) for row, other in zip(targets, self._others, strict=True)]
            )
        sends = [self._send(segment[other], other, tag) for segment in segments for other in self._others]
        yield
        for segment, total, arrival in zip(segments, sums, arrivals, strict=True):
            for _, work in arrival:
                work.wait()
            add_rows([*(row for row, _ in arrival), segment[self.place]], total)
        for work in sends:
            work.wait()

    def _send(self, row: torch.Tensor, other: int, tag: int) -> dist.Work:
        return self._group.send([row], self._members[other], tag)

    def _receive(self, row: torch.Tensor, other: int, tag: int) -> dist.Work:
        return self._group.recv([row], self._members[other], tag)


def add_rows(rows: Segments, total: torch.Tensor) -> None:
    """Sum in the dtype of `total`, which may be the first row."""
    first, *rest = rows
    if rest and first.dtype == total.dtype:
        torch.add(first, rest.pop(0), out=total)
    else:
        total.copy_(first)
    for row in rest:
        total.add_(row)
