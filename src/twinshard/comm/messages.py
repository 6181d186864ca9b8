"""Messages: the views of one buffer that a transfer needs. Making views is slow, so they are made once."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from twinshard._torch import foreach_copy_
from twinshard.plan.layout import CHUNK_ALIGNMENT_BYTES, Layout, lay_out, round_up

FP8_BLOCK_NUMEL = 128
_FP8 = torch.float8_e4m3fn
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Grid(NamedTuple):
    """The ranks as hosts by ranks within a host. A route with one level treats every rank as a host."""

    num_hosts: int
    ranks_per_host: int
    host: int
    local_rank: int


class Message:
    """Large parameters travel from and to their own slots. The others go through `stage`, packed by rank."""

    def __init__(
        self, layout: Layout, dtypes: Sequence[torch.dtype], memory: torch.Tensor, stage: torch.Tensor, grid: Grid
    ):
        num_hosts, ranks_per_host, host, local_rank = self.grid = grid
        self.layout, self.memory = layout, memory
        # Ranks of equal local rank are adjacent, so that each level of a route exchanges one contiguous segment.
        self.stage = stage[: num_hosts * ranks_per_host * layout.pack_bytes].view(
            ranks_per_host, num_hosts, layout.pack_bytes
        )
        self.direct: list[torch.Tensor] = []  # bytes, a row for each rank
        self.own: list[torch.Tensor] = []  # where this rank's chunk of each parameter starts its journey
        self._packed: list[torch.Tensor] = []  # bytes, with the ranks in the order of the stage
        for slot, dtype in zip(layout.slots, dtypes, strict=True):
            size = slot.chunk_bytes
            chunks = memory[slot.offset_bytes :][: num_hosts * ranks_per_host * size].view(
                num_hosts, ranks_per_host, size
            )
            if not size:
                self.own.append(memory.new_empty(0, dtype=dtype))
                continue
            if slot.packed:
                self._packed.append(chunks.transpose(0, 1))
                chunks = self.stage[:, :, slot.shard_offset_bytes :][:, :, :size].transpose(0, 1)
            else:
                self.direct.append(chunks.flatten(0, 1))
            self.own.append(chunks[host, local_rank].view(dtype))
        self.between_hosts = [*self.direct, self.stage[local_rank]] if layout.pack_bytes else self.direct
        # Where each of those segments starts among one rank's chunks, in elements.
        self.starts = [
            slot.shard_offset_bytes // dtypes[0].itemsize
            for slot in layout.slots
            if slot.chunk_bytes and not slot.packed
        ] + [0] * bool(layout.pack_bytes)
        self._shaped: list[torch.Tensor] | None = None
        self._typed: list[torch.Tensor] | None = None

    def typed_segments(self) -> list[torch.Tensor]:
        """`between_hosts` as numbers, for gradients, which share one dtype."""
        if self._typed is None:
            self._typed = [segment.view(self.own[0].dtype) for segment in self.between_hosts]
        return self._typed

    def fill(self, shards: Sequence[torch.Tensor]) -> None:
        """Cast this rank's shards into place."""
        if self._shaped is None:
            self._shaped = [own[: shard.numel()].view(shard.shape) for own, shard in zip(self.own, shards, strict=True)]
        foreach_copy_(self._shaped, shards)

    def pack(self) -> None:
        """Copy the packed slots into the stage. On CUDA that is one kernel."""
        if self._packed:
            stage, columns, _ = self._columns
            torch.cat(columns, 2, out=stage)

    def unpack(self) -> None:
        """Copy the stage into the packed slots. On CUDA that is one kernel, unless the ranks must change order."""
        if self._packed:
            stage, columns, widths = self._columns
            if self.grid.ranks_per_host == 1:
                torch.split_with_sizes_copy(stage, widths, 2, out=columns)
            else:  # CUDA's kernel for a split would ignore that the columns are transposed
                foreach_copy_(columns, stage.split(widths, 2))

    @cached_property
    def _columns(self) -> tuple[torch.Tensor, list[torch.Tensor], list[int]]:
        """The stage, the packed slots and gaps that lie side by side in it, and their widths.

        A strided kernel moves one element at a time, so they are viewed as the widest words that fit.
        Only jobs read this, so the gaps are allocated on the stream that uses them.
        """
        word = _WORDS[math.gcd(max(_WORDS), *(slot.shape[2] for slot in self._packed))]
        columns = []
        for slot in self._packed:
            columns.append(slot.view(word))
            if gap_bytes := -slot.shape[2] % CHUNK_ALIGNMENT_BYTES:
                columns.append(slot.new_zeros(*slot.shape[:2], gap_bytes).view(word))
        return self.stage.view(word), columns, [column.shape[2] for column in columns]


def fp8_wire(layout: Layout, dtypes: Sequence[torch.dtype], lossy: Sequence[bool], num_ranks: int) -> Layout:
    """The layout of a unit on the wire: each lossy chunk is one byte per element, then an fp32 scale per block."""
    sizes = [
        _encoded_bytes(slot.chunk_bytes // dtype.itemsize) if is_lossy else slot.chunk_bytes
        for slot, dtype, is_lossy in zip(layout.slots, dtypes, lossy, strict=True)
    ]
    return lay_out(sizes, num_ranks, pack_below_bytes=float("inf"))


class Fp8Message(Message):
    """Every rank, the sender too, computes with the decoded weights, so all ranks see the same model."""

    def __init__(
        self,
        layout: Layout,
        dtypes: Sequence[torch.dtype],
        memory: torch.Tensor,
        stage: torch.Tensor,
        grid: Grid,
        lossy: Sequence[bool],
    ):
        num_hosts, ranks_per_host, _, local_rank = self.grid = grid
        self.layout = wire = fp8_wire(layout, dtypes, lossy, num_hosts * ranks_per_host)
        self.stage = stage[: num_hosts * ranks_per_host * wire.pack_bytes].view(
            ranks_per_host, num_hosts, wire.pack_bytes
        )
        self.memory = memory
        self.direct, self.between_hosts = [], [self.stage[local_rank]]
        self._parts = [
            (
                memory[slot.offset_bytes :][: num_hosts * ranks_per_host * slot.chunk_bytes]
                .view(dtype)
                .view(*grid[:2], -1),
                self.stage[:, :, sent.shard_offset_bytes :][:, :, : sent.chunk_bytes].transpose(0, 1),
                is_lossy,
            )
            for slot, sent, dtype, is_lossy in zip(layout.slots, wire.slots, dtypes, lossy, strict=True)
        ]

    def fill(self, shards: Sequence[torch.Tensor]) -> None:
        for (slot, staged, lossy), shard in zip(self._parts, shards, strict=True):
            own = staged[self.grid.host, self.grid.local_rank]
            if not lossy:
                own.view(slot.dtype)[: shard.numel()].copy_(shard.view(-1))
                continue
            _encode(shard, own)

    def unpack(self) -> None:
        for slot, staged, lossy in self._parts:
            if lossy:
                slot.copy_(_decode(staged)[..., : slot.shape[-1]])
            else:
                slot.copy_(staged.view(slot.dtype))


def packed_chunks(
    pack: torch.Tensor, layout: Layout, dtypes: Sequence[torch.dtype], lossy: Sequence[bool]
) -> Iterator[torch.Tensor]:
    """The values of each parameter in one rank's pack, as a gather would unpack them."""
    wire = fp8_wire(layout, dtypes, lossy, 1) if any(lossy) else layout
    for slot, dtype, is_lossy in zip(wire.slots, dtypes, lossy, strict=True):
        chunk = pack[slot.shard_offset_bytes :][: slot.chunk_bytes]
        yield _decode(chunk).to(dtype) if is_lossy else chunk.view(dtype)


def rounded_to_fp8(shard: torch.Tensor) -> torch.Tensor:
    """The flat values that an fp8 gather makes of a shard."""
    encoded = torch.empty(_encoded_bytes(shard.numel()), dtype=torch.uint8, device=shard.device)
    _encode(shard, encoded)
    return _decode(encoded)[: shard.numel()]


def _encoded_bytes(numel: int) -> int:
    return round_up(numel, FP8_BLOCK_NUMEL) // FP8_BLOCK_NUMEL * (FP8_BLOCK_NUMEL + 4)


def _encode(shard: torch.Tensor, encoded: torch.Tensor) -> None:
    codes, scales = _split(encoded)
    blocks = torch.zeros(codes.shape, dtype=torch.float32, device=codes.device)
    blocks.view(-1)[: shard.numel()].copy_(shard.view(-1), non_blocking=True)
    scales.copy_(blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / torch.finfo(_FP8).max)
    codes.copy_(blocks / scales)


def _decode(encoded: torch.Tensor) -> torch.Tensor:
    codes, scales = _split(encoded)
    return codes.float().mul_(scales).flatten(-2)


def _split(encoded: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    num_blocks = encoded.shape[-1] // (FP8_BLOCK_NUMEL + 4)
    codes, scales = encoded.split([num_blocks * FP8_BLOCK_NUMEL, num_blocks * 4], -1)
    return codes.view(_FP8).unflatten(-1, (num_blocks, FP8_BLOCK_NUMEL)), scales.view(torch.float32).unsqueeze(-1)
