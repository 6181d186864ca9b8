"""Where each member of a parameter group lies in a buffer, and in the messages that fill or drain it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from twinshard.plan.placement import Chunking

# Matrix kernels and NCCL are fastest on these boundaries.
SLOT_ALIGNMENT_BYTES = 256
CHUNK_ALIGNMENT_BYTES = 16
MAX_BUCKETS = 4


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Slot:
    """One parameter: the whole tensor, with room for an equal chunk for each rank. As a rule they lie end to end."""

    offset_bytes: int
    chunk_bytes: int
    shard_offset_bytes: int  # where the chunk lies among one rank's chunks
    packed: bool  # travels in the group's one shared message rather than in its own
    interleaved: Chunking | None = None  # in bytes, if the chunks do not lie end to end


@dataclass(frozen=True)
class Layout:
    """The slots of some parameters in one buffer. It holds sizes only, and is the same on all ranks."""

    slots: tuple[Slot, ...]
    size_bytes: int
    shard_bytes: int  # one rank's chunks, the packed ones first
    pack_bytes: int  # one rank's packed chunks

    def spans(self) -> list[tuple[int, int]]:
        """The start and size of each message among one rank's chunks: the large parameters', and then the pack."""
        large = [(slot.shard_offset_bytes, slot.chunk_bytes) for slot in self.slots if not slot.packed]
        return [(start, size) for start, size in (*large, (0, self.pack_bytes)) if size]

    def rows(self, num_hosts: int = 1) -> tuple[int, ...]:
        """One rank's bytes in each segment. Within a host, a large parameter has a segment for each host's chunks."""
        large = [slot.chunk_bytes for slot in self.slots if not slot.packed for _ in range(num_hosts)]
        return tuple(filter(None, (*large, num_hosts * self.pack_bytes)))


def lay_out(chunks: Sequence[int | Chunking], num_ranks: int, *, pack_below_bytes: float) -> Layout:
    """Place parameters, given the bytes of their chunks. A chunk under `pack_below_bytes` is packed.

    So is an interleaved one of any size. A collective moves contiguous chunks only, and packing is what reorders them.
    """
    chunks_bytes = [each if isinstance(each, int) else each.chunk_size for each in chunks]
    interleaved = [each if isinstance(each, Chunking) and each.is_interleaved else None for each in chunks]
    packed = [size < pack_below_bytes or bool(each) for size, each in zip(chunks_bytes, interleaved, strict=True)]
    if sum(packed) == 1 and pack_below_bytes != float("inf") and not any(interleaved):
        packed = [False] * len(packed)  # packing a lone parameter saves no message

    shard_offsets, shard_bytes, pack_bytes = {}, 0, 0
    for index in sorted(range(len(packed)), key=lambda index: not packed[index]):
        shard_offsets[index] = shard_bytes
        shard_bytes += round_up(chunks_bytes[index], CHUNK_ALIGNMENT_BYTES)
        if packed[index]:
            pack_bytes = shard_bytes

    slots, size_bytes = [], 0
    for index, size in enumerate(chunks_bytes):
        slots.append(Slot(size_bytes, size, shard_offsets[index], packed[index], interleaved[index]))
        size_bytes += round_up(size * num_ranks, SLOT_ALIGNMENT_BYTES)
    return Layout(tuple(slots), size_bytes, shard_bytes, pack_bytes)


def split_into_buckets(chunks_bytes: Sequence[int], *, pack_below_bytes: float) -> list[range]:
    """Divide a block's gradients into consecutive buckets. Each is reduce-scattered as soon as it is complete.

    The link then starts early in a block's backward, and the reduce buffers together need to hold only one block.
    Every bucket has a parameter that would travel in its own message anyway, so splitting adds little latency.
    """
    least = max(sum(chunks_bytes) / (MAX_BUCKETS + 1), 1)
    ends: list[int] = []
    start = 0
    for end in range(1, len(chunks_bytes) + 1):
        bucket = chunks_bytes[start:end]
        if sum(bucket) >= least and max(bucket) >= pack_below_bytes and len(ends) < MAX_BUCKETS:
            ends.append(start := end)
    return [range(start, end) for start, end in pairwise([0, *ends[:-1], len(chunks_bytes)])]
