"""Messages: the views of one buffer that a transfer needs. Making views is slow, so they are made once."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from twinshard._torch import foreach_copy_
from twinshard.comm import fp8
from twinshard.comm.comparison import widest_word
from twinshard.plan.layout import CHUNK_ALIGNMENT_BYTES, Layout, Slot
from twinshard.plan.steps import Place, Transfer

Places = dict[Place, Sequence[torch.Tensor]]


class Grid(NamedTuple):
    """The ranks as hosts by ranks within a host. A route with one level treats every rank as a host."""

    num_hosts: int
    ranks_per_host: int
    host: int
    local_rank: int


class Message:
    """Large parameters travel from and to their own slots. The others go through `stage`, packed by rank.

    A parameter that is not sharded by rows goes through the stage too, and is reordered on its way in and out.
    It owns views only. They are valid until the transport replaces its scratch memory, of which `stage` is a part.
    """

    def __init__(
        self, layout: Layout, dtypes: Sequence[torch.dtype], memory: torch.Tensor, stage: torch.Tensor, grid: Grid
    ):
        num_hosts, ranks_per_host, host, local_rank = self.grid = grid
        self.layout, self.memory = layout, memory
        self.transfers: dict[object, Transfer] = {}  # The transport keeps the route's steps for this layout here.
        # Ranks of equal local rank are adjacent, so that the ranks of a host exchange one contiguous segment.
        self.stage = stage.view(ranks_per_host, num_hosts, layout.pack_bytes)
        self._direct: list[torch.Tensor] = []  # bytes, by host and local rank
        self.own: list[torch.Tensor] = []  # where this rank's chunk of each parameter starts its journey
        self._packed: list[torch.Tensor] = []  # bytes, with the ranks in the order of the stage
        for slot, dtype in zip(layout.slots, dtypes, strict=True):
            chunks = _chunks(memory, slot, grid)
            if not slot.chunk_bytes:
                self.own.append(memory.new_empty(0, dtype=dtype))
                continue
            if slot.packed:
                self._packed.append(chunks.transpose(0, 1))
                chunks = _staged(self.stage, slot)
            else:
                self._direct.append(chunks)
            self.own.append(chunks[host, local_rank].view(dtype))
        # Where each message lies among one rank's chunks, in elements.
        itemsize = dtypes[0].itemsize
        self.spans = [slice(start // itemsize, (start + size) // itemsize) for start, size in layout.spans()]
        self._sums: dict[int, Places] = {}
        self._shaped: list[torch.Tensor] | None = None
        self._reorders = any(slot.interleaved for slot in layout.slots)

    @cached_property
    def places(self) -> Places:
        """What the steps of an all-gather name, as bytes, since weights may differ in dtype."""
        grid, has_pack = self.grid, bool(self.layout.pack_bytes)
        if grid.ranks_per_host == 1:
            return {"segments": [chunks.flatten(0, 1) for chunks in self._direct] + [self.stage[0]] * has_pack}
        columns = [chunks[:, grid.local_rank] for chunks in self._direct] + [self.stage[grid.local_rank]] * has_pack
        return {
            "segments": [of_host for chunks in self._direct for of_host in chunks] + [self.stage.flatten(1)] * has_pack,
            "own columns": [column.view(widest_word(column.shape[1])) for column in columns],
        }

    @cached_property
    def typed_segments(self) -> list[torch.Tensor]:
        """The segments as numbers. Gradients share one dtype."""
        return [segment.view(self.own[0].dtype) for segment in self.places["segments"]]

    def places_in(self, partial: torch.Tensor, pack_sums: torch.Tensor | None) -> Places:
        """Where the sums of the segments within a host belong. `partial` has a row for each host."""
        if partial.data_ptr() not in self._sums:
            columns = [partial[:, span] for span in self.spans]
            places: Places = {"sums": [row for column in columns[: len(self._direct)] for row in column]}
            if self.layout.pack_bytes:
                sums = partial.view(-1) if pack_sums is None else pack_sums.view(partial.dtype)
                places = {
                    "sums": [*places["sums"], sums],
                    "pack sums": [sums.view(len(partial), -1)],
                    "pack columns": columns[-1:],
                }
            self._sums[partial.data_ptr()] = places
        return self._sums[partial.data_ptr()]

    def fill(self, shards: Sequence[torch.Tensor]) -> None:
        """Cast this rank's shards into place."""
        if self._shaped is None:
            self._shaped = [own[: shard.numel()].view(shard.shape) for own, shard in zip(self.own, shards, strict=True)]
        foreach_copy_(self._shaped, shards)

    def pack(self) -> None:
        """Copy the packed slots into the stage. On CUDA that is one kernel, unless some are reordered."""
        if self._reorders:
            foreach_copy_(*reversed(self._pairs))
        elif self._packed:
            stage, columns, _ = self._columns
            torch.cat(columns, 2, out=stage)

    def unpack(self) -> None:
        """Copy the stage into the packed slots. On CUDA that is one kernel, unless anything changes order."""
        if self._reorders:
            foreach_copy_(*self._pairs)
        elif self._packed:
            stage, columns, widths = self._columns
            if self.grid.ranks_per_host == 1:
                torch.split_with_sizes_copy(stage, widths, 2, out=columns)
            else:  # CUDA's kernel for a split would ignore that the columns are transposed
                foreach_copy_(columns, stage.split(widths, 2))

    @cached_property
    def _pairs(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Views of the packed slots, and the matching views of the stage, as the widest words that fit."""
        in_slots, in_stage = [], []
        for slot in self.layout.slots:
            if slot.packed and slot.chunk_bytes:
                word = widest_word(*(slot.interleaved[1:] if slot.interleaved else [slot.chunk_bytes]))
                for own, staged in _matching(self.memory, slot, _staged(self.stage, slot).view(word)):
                    in_slots.append(own)
                    in_stage.append(staged)
        return in_slots, in_stage

    @cached_property
    def _columns(self) -> tuple[torch.Tensor, list[torch.Tensor], list[int]]:
        """The stage, the packed slots and gaps that lie side by side in it, and their widths.

        A strided kernel moves one element at a time, so they are viewed as the widest words that fit.
        Only jobs read this, so the gaps are allocated on the stream that uses them.
        """
        word = widest_word(*(slot.shape[2] for slot in self._packed))
        columns = []
        for slot in self._packed:
            columns.append(slot.view(word))
            if gap_bytes := -slot.shape[2] % CHUNK_ALIGNMENT_BYTES:
                columns.append(slot.new_zeros(*slot.shape[:2], gap_bytes).view(word))
        return self.stage.view(word), columns, [column.shape[2] for column in columns]


def _chunks(memory: torch.Tensor, slot: Slot, grid: Grid) -> torch.Tensor:
    """A parameter's bytes in its slot, by host and local rank."""
    return memory[slot.offset_bytes :][: math.prod(grid[:2]) * slot.chunk_bytes].view(*grid[:2], slot.chunk_bytes)


def _staged(stage: torch.Tensor, slot: Slot) -> torch.Tensor:
    """The same in the stage."""
    return stage[:, :, slot.shard_offset_bytes :][:, :, : slot.chunk_bytes].transpose(0, 1)


def _matching(
    memory: torch.Tensor, slot: Slot, chunks: torch.Tensor, dtype: torch.dtype | None = None
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Pair views of a slot, as `dtype` or the dtype of `chunks`, with the views of `chunks` that have the same values.

    `chunks` has a flat chunk for each host and local rank. There is one pair, unless the last ranks hold less.
    """
    dtype, (num_hosts, ranks_per_host, _) = dtype or chunks.dtype, chunks.shape
    num_lines, line_bytes, width_bytes = slot.interleaved or (
        1,
        num_hosts * ranks_per_host * slot.chunk_bytes,
        slot.chunk_bytes,
    )
    lines = memory[slot.offset_bytes :][: num_lines * line_bytes].view(dtype).view(num_lines, -1)
    width = width_bytes // dtype.itemsize
    host, rest = divmod(lines.shape[1], ranks_per_host * width)
    rank, last_width = divmod(rest, width)
    # The hosts whose chunks are all full, the full chunks of the next host, and the one chunk that is narrower.
    parts = (chunks[:host], width), (chunks[host : host + 1, :rank], width)
    for part, size in (*parts, (chunks[host : host + 1, rank : rank + 1], last_width)):
        shape = (*part.shape[:2], size)
        if numel := math.prod(shape):
            own, lines = lines[:, :numel].unflatten(1, shape).permute(1, 2, 0, 3), lines[:, numel:]
            yield own, part[:, :, : num_lines * size].unflatten(2, (num_lines, size))


class Fp8Message(Message):
    """An all-gather in fp8. Every rank, the sender too, computes with the decoded weights, so all see one model."""

    def __init__(
        self,
        layout: Layout,
        dtypes: Sequence[torch.dtype],
        memory: torch.Tensor,
        stage: torch.Tensor,
        grid: Grid,
        lossy: Sequence[bool],
    ):
        num_hosts, ranks_per_host, *_ = self.grid = grid
        self.layout = wire = fp8.wire_layout(layout, dtypes, lossy, num_hosts * ranks_per_host)
        self.stage = stage.view(ranks_per_host, num_hosts, wire.pack_bytes)
        self.memory, self.transfers, self._direct = memory, {}, []
        self._parts = [
            (slot, dtype, _staged(self.stage, sent), is_lossy)
            for slot, sent, dtype, is_lossy in zip(layout.slots, wire.slots, dtypes, lossy, strict=True)
        ]

    def fill(self, shards: Sequence[torch.Tensor]) -> None:
        for (_, dtype, staged, lossy), shard in zip(self._parts, shards, strict=True):
            own = staged[self.grid.host, self.grid.local_rank]
            if lossy:
                fp8.encode(shard, own)
            else:
                own.view(dtype)[: shard.numel()].copy_(shard.reshape(-1))

    def unpack(self) -> None:
        for slot, dtype, staged, lossy in self._parts:
            if slot.chunk_bytes:
                for own, values in _matching(
                    self.memory, slot, fp8.decode(staged) if lossy else staged.view(dtype), dtype
                ):
                    own.copy_(values)
