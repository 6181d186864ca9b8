"""Which part of a whole tensor a rank or a record holds."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Box:
    """A rectangular part of a tensor, which `torch.distributed.checkpoint` calls a chunk."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @staticmethod
    def whole(shape: tuple[int, ...]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @staticmethod
    def of_chunk(chunk: Any) -> "Box":
        """Convert a chunk of `torch.distributed.checkpoint`."""
        return Box(tuple(chunk.offsets), tuple(chunk.sizes))

    @staticmethod
    def held(tensor: torch.Tensor) -> "Box":
        """Return the part of `tensor` that is on this rank."""
        if isinstance(tensor, DTensor):
            (chunk,) = tensor.__create_chunk_list__()
            return Box.of_chunk(chunk)
        return Box.whole(tensor.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.sizes, strict=True))

    def row_share(self, rank: int, num_ranks: int) -> "Box":
        """Return one rank's even share of this box's rows."""
        if not self.sizes:
            return self
        start, stop = (self.sizes[0] * number // num_ranks for number in (rank, rank + 1))
        return Box((self.offsets[0] + start, *self.offsets[1:]), (stop - start, *self.sizes[1:]))

    def within(self, outer: "Box") -> "Box":
        """Return this box relative to the corner of `outer`."""
        return Box(tuple(ours - theirs for ours, theirs in zip(self.offsets, outer.offsets, strict=True)), self.sizes)

    def __and__(self, other: "Box") -> "Box":
        spans = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(self.slices, other.slices, strict=True)]
        return Box(tuple(start for start, _ in spans), tuple(max(stop - start, 0) for start, stop in spans))


def covers_once(shape: Sequence[int], boxes: Sequence[Box]) -> bool:
    """Tell whether each element of a tensor is in exactly one box, in time linear in the boxes.

    A box's indicator function is a signed sum of orthants, one at each of its corners, and no orthant is a sum of
    others. So the boxes add up to the tensor exactly if their signed corners cancel all but the tensor's own.
    """
    corners: Counter[tuple[int, ...]] = Counter()
    whole = Box.whole(tuple(shape))
    if any(len(box.sizes) != len(shape) for box in boxes):
        return False
    # A dimension that no box cuts would only double the corners.
    cut = [
        dim for dim, size in enumerate(shape) if any((box.offsets[dim], box.sizes[dim]) != (0, size) for box in boxes)
    ]
    signs = [math.prod(choice) for choice in product((1, -1), repeat=len(cut))]
    for weight, box in ((-1, whole), *((1, box) for box in boxes)):
        ends = [(box.offsets[dim], box.offsets[dim] + box.sizes[dim]) for dim in cut]
        for sign, corner in zip(signs, product(*ends), strict=True):
            corners[corner] += weight * sign
    return not any(corners.values())


def is_first_holder(value: object, rank: int) -> bool:
    """Tell whether this rank is the first of the replicas that hold its part of `value`. Only that one saves it."""
    if not isinstance(value, DTensor):
        return rank == 0
    coordinate = value.device_mesh.get_coordinate()
    if coordinate is None:
        return False
    return all(index == 0 for index, place in zip(coordinate, value.placements, strict=True) if place.is_replicate())
