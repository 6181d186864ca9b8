"""The buffer policy: which static buffer a gradient is written to before it is reduce-scattered."""

from typing import Literal

from twinshard.plan.partition import GroupKind

# The blocks take this many gather buffers in turn, and as many reduce buffers where they take those in turn.
NUM_BUFFERS = 2

# "next": the reduce buffer whose turn it is. "bucket": the one for this bucket's position within any block.
# "outer": the one for the vocabulary, which would outgrow the blocks'. "sum": the group's own, to accumulate in.
ReduceTarget = Literal["next", "bucket", "outer", "sum"]


def reduce_target(kind: GroupKind, num_buckets: int, *, frugal: bool, accumulates: bool = False) -> ReduceTarget:
    """A gradient `accumulates` if it is summed on this rank over micro-batches. The norms' is, over each pass."""
    if accumulates or kind == "norms":
        return "sum"
    if kind != "block":
        return "outer"
    return "bucket" if num_buckets > 1 and not frugal else "next"


def is_temporary(target: str, *, frugal: bool) -> bool:
    """Whether the buffer is freed after each reduce-scatter, rather than kept for the next step."""
    return frugal and target == "outer"
