"""The buffer policy: which static buffer a gradient is written to before it is reduce-scattered."""

from collections.abc import Mapping
from typing import Literal

from twinshard.plan.layout import MAX_BUCKETS
from twinshard.plan.operations import Lane, Resource
from twinshard.plan.partition import GroupKind

# The blocks take this many gather buffers in turn. Blocks with a single bucket do the same with the reduce buffers.
NUM_BUFFERS = 2

# "next": the reduce buffer whose turn it is. "bucket": the one for this bucket's position within any block.
# "outer": the one for the vocabulary, which would outgrow the blocks'. "sum": the group's own, to accumulate in.
ReduceTarget = Literal["next", "bucket", "outer", "sum"]


def reduce_target(kind: GroupKind, num_buckets: int, *, frugal: bool, accumulates: bool = False) -> ReduceTarget:
    """A gradient `accumulates` if this rank sums it over micro-batches. The norms' are always summed locally first."""
    if accumulates or kind == "norms":
        return "sum"
    if kind != "block":
        return "outer"
    return "bucket" if num_buckets > 1 and not frugal else "next"


def is_temporary(target: str, *, frugal: bool) -> bool:
    """Whether the buffer is freed after each reduce-scatter, rather than kept for the next step."""
    return frugal and target == "outer"


def partial_sums(target: str) -> range:
    """Which of the two buffers for a host's partial sums a gradient may take. Only one must fit the vocabulary."""
    return range(1 if target == "outer" else NUM_BUFFERS)


def split_scratch(sizes: Mapping[tuple[str, Lane], int]) -> tuple[int, int]:
    """Return the scratch bytes that every plan needs, and those that each reduce buffer beyond two brings with it."""
    buffers = [Resource("reduce", number) for number in range(MAX_BUCKETS)]
    lanes = [sum(size for (_, lane), size in sizes.items() if lane == buffer) for buffer in buffers]
    return sum(sizes.values()) - sum(lanes[NUM_BUFFERS:]), max(lanes)
