"""Which dimension of a parameter is sharded, and where each rank's chunk then lies in the unsharded tensor."""

from collections.abc import Container, Sequence
from math import prod
from typing import NamedTuple

# Rows are all-gathered in place, which is worth this much padding, as a share of the tensor.
_TOLERATED_PADDING = 1 / 8


def choose_shard_dim(shape: Sequence[int], num_ranks: int, excluded: Container[int] = ()) -> int:
    """The rows if they divide well among the ranks, and otherwise the first dimension that needs the least padding.

    An `excluded` dimension is chosen only if there is no other.
    """
    padding = {dim: -size % num_ranks / max(size, 1) for dim, size in enumerate(shape) if dim not in excluded}
    if 0 in padding and padding[0] <= _TOLERATED_PADDING:
        return 0
    return min(padding, key=padding.__getitem__, default=0)


class Chunking(NamedTuple):
    """A contiguous tensor seen as a matrix, of whose columns each rank holds the next `width`, or what is left.

    The dimensions before the sharded one make the lines of that matrix. So `Shard(0)` gives a single line, in which
    the ranks' chunks lie end to end. With more lines they are interleaved, and must be reordered to travel.
    """

    num_lines: int
    line_size: int
    width: int

    @classmethod
    def of(cls, shape: Sequence[int], dim: int, num_ranks: int) -> "Chunking":
        """Count in elements. Every rank holds a scalar whole, so that travels as a vector with an entry for each."""
        shape = shape or (num_ranks,)
        return cls(prod(shape[:dim]), prod(shape[dim:]), -(-shape[dim] // num_ranks) * prod(shape[dim + 1 :]))

    @property
    def chunk_size(self) -> int:
        """A chunk is a flattened shard, padded at its end to the same size on all ranks."""
        return self.num_lines * self.width

    @property
    def is_interleaved(self) -> bool:
        return self.num_lines > 1 and 0 < self.width < self.line_size

    def in_bytes(self, itemsize: int) -> "Chunking":
        return Chunking(self.num_lines, self.line_size * itemsize, self.width * itemsize)
