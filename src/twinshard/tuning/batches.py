"""The size of a batch, and how much more memory it can need than the batches that were measured.

A model's activations are taken to be a sum of products of its inputs' dimensions, in which no dimension appears more
than twice, as the length does in attention. Two bounds follow, whatever the terms are. A batch that is `x` times as
large needs at most `x**2` times the memory. A batch that lies between two others on a logarithmic scale, as 48 x 170
lies between 64 x 128 and 32 x 256, needs no more than the larger of them, because such a sum is log-convex.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from itertools import combinations, islice
from types import ModuleType
from typing import Any, NamedTuple, Self

import torch
from torch import nn

Input = tuple[str, tuple[int, ...]]  # Where a tensor is among the arguments, and its shape.
_Logs = dict[str, list[float]]

# An argument may be any object, even a whole trainer, so the search for tensors in it is bounded.
_MOST_DEPTH, _MOST_VISITS = 8, 2000


class BatchSize(NamedTuple):
    """The inputs of all the forward passes that wait for one backward. Only batches of one `kind` can be compared."""

    kind: Hashable
    # For each name: how many tensors have it, all their elements, and the largest size in each dimension.
    sizes: tuple[tuple[str, tuple[int, ...]], ...]

    @classmethod
    def of(cls, inputs: Iterable[Input], context: Hashable = None) -> Self:
        """`context` is whatever else decides the memory, such as which parameters are trained."""
        sizes: dict[str, tuple[int, ...]] = {}
        for name, shape in inputs:
            count, numel, *largest = sizes.get(name) or (0, 0, *shape)
            sizes[name] = (count + 1, numel + math.prod(shape), *map(max, largest, shape))
        return cls((context, frozenset(sizes)), tuple(sorted(sizes.items())))

    def growth(self, measured: Sequence["BatchSize"], *, enough: float = 1.0) -> float:
        """At most how many times the memory of the `measured` batches this one needs, judged by the inputs they share.

        The search stops at a bound that is `enough`.
        """
        least, own = math.inf, _logs(self)
        for logs in _candidates(own, [_logs(batch) for batch in measured]):
            excesses = [
                [max(a - b, 0) for a, b in zip(own[name], logs[name], strict=True)] for name in own.keys() & logs
            ]
            if excesses or not own:
                excess = max((max(count, numel, sum(dims)) for count, numel, *dims in excesses), default=0)
                least = min(least, round(math.exp(2 * excess), 9))
            if least <= enough:
                break
        return least

    def least_growth(self, other: "BatchSize") -> float:
        """The least factor by which an input has more elements than in `other`. Vectors, such as labels, come last."""
        pairs = zip(self.sizes, other.sizes, strict=True)
        return min(((len(own) < 4, own[1] / theirs[1]) for (_, own), (_, theirs) in pairs), default=(False, 1.0))[1]


def inputs_of(arguments: Any) -> list[Input]:
    """The tensors and arrays in a call's `(args, kwargs)`, also inside containers and plain objects."""
    args, kwargs = arguments
    found: list[Input] = []
    for name, value in (*enumerate(args), *kwargs.items()):
        if value is True:  # A switch such as `output_attentions` changes what is kept.
            found.append((f"{name}=True", ()))
        _find(value, str(name), found, set())
    return found


def _find(value: Any, name: str, found: list[Input], seen: set[int]) -> None:
    if isinstance(shape := _shape_of(value), tuple):
        if shape and all(shape):
            found.append((f"{name} {len(shape)}d {getattr(value, 'dtype', '')}", tuple(shape)))
    elif len(seen) < _MOST_VISITS and id(value) not in seen and not isinstance(value, nn.Module | type | ModuleType):
        seen.add(id(value))
        for key, item in islice(_children(value), _MOST_VISITS - len(seen) if name.count(".") < _MOST_DEPTH else 0):
            _find(item, f"{name}.{key}", found, seen)


def _shape_of(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return (value.numel(),) if value.is_nested else value.shape
    if isinstance(value, list) and value and isinstance(value[0], int | float | str):
        return (len(value),)
    return getattr(value, "shape", None) if hasattr(type(value), "__array_interface__") else None


def _children(value: Any) -> Iterable[tuple[object, object]]:
    if isinstance(value, list):  # Its items share a name, so that their number is a size and not another kind.
        return (("", item) for item in value)
    if isinstance(value, tuple):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if is_dataclass(value):
        return ((field.name, getattr(value, field.name, None)) for field in fields(value))
    return getattr(value, "__dict__", {}).items()


def _logs(batch: BatchSize) -> _Logs:
    return {name: list(map(math.log, size)) for name, size in batch.sizes}


def _candidates(own: _Logs, measured: list[_Logs]) -> Iterator[_Logs]:
    """The measured batches, and then the points between two of them that equal `own` in one dimension."""
    yield from measured
    for first, second in combinations(measured, 2):
        rows = (row for name in own.keys() & first for row in zip(own[name], first[name], second[name], strict=True))
        for share in {(size - a) / (b - a) for size, a, b in rows if min(a, b) < size < max(a, b)}:
            yield {
                name: [a + share * (b - a) for a, b in zip(first[name], second[name], strict=True)] for name in first
            }
