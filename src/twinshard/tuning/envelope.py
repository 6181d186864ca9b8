"""Combines the workloads of different batches, steps and ranks into one that needs as much memory as any of them."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from twinshard.plan.operations import TRANSFERS
from twinshard.plan.workload import GroupCost, Workload
from twinshard.tuning.batches import BatchSize

_BLOCK_SIZES = ("input_bytes", "cheap_bytes", "activation_bytes", "transient_bytes")
_BATCH_SIZES = (*_BLOCK_SIZES, "head_activation_bytes", "head_transient_bytes", "lingering_bytes")
_STORED_SIZES = ("input_bytes", "cheap_bytes", "activation_bytes", "head_activation_bytes")
_LINK_TIMES = tuple(f"{kind}_seconds" for kind in TRANSFERS)


class Sample(NamedTuple):
    """One batch as it was measured. `constant` is the share of its `workload` that does not grow with the batch."""

    batch: BatchSize
    workload: Workload
    constant: Workload

    @property
    def activation_bytes(self) -> int:
        return self.workload.head_activation_bytes + sum(block.activation_bytes for block in self.workload.blocks)

    def extrapolate(self, batch: BatchSize) -> Workload:
        """The least that a larger batch of the same kind is expected to need."""
        more = max(batch.least_growth(self.batch) - 1, 0)

        def grow(name: str, size: Any, constant: Any) -> Any:
            return size + int(more * max(size - constant, 0)) if name in _BATCH_SIZES else size

        return _combine(self.workload, self.constant, grow)


class Envelope(NamedTuple):
    """What is known of one kind of batch: each of `batches` needs at most `workload`. It is immutable."""

    batches: tuple[BatchSize, ...]
    workload: Workload
    largest: Sample | None  # It is None until a batch has been measured from its start.


Envelopes = dict[Hashable, Envelope]  # By the kind of batch.


def merge(first: Envelopes, second: Envelopes, *, is_later: bool = False) -> Envelopes:
    """If `second` `is_later`, its compute times replace those of `first`, which may include warming up."""
    merged = first | second
    for kind in first.keys() & second.keys():
        one, other = first[kind], second[kind]
        batches = list(dict.fromkeys((*one.batches, *other.batches)))
        for batch in batches.copy():  # One that the others cover adds nothing, and would slow every comparison.
            if batch.growth([each for each in batches if each != batch]) <= 1:
                batches.remove(batch)
        workloads = _with_skipped(one.workload, other.workload), _with_skipped(other.workload, one.workload)
        largest = max(filter(None, (one.largest, other.largest)), key=lambda each: each.activation_bytes, default=None)
        merged[kind] = Envelope(tuple(batches), _worst(*workloads, is_later=is_later), largest)
    return merged


def worst_of(envelopes: Iterable[Envelope]) -> Workload:
    return reduce(_worst, (envelope.workload for envelope in envelopes))


def after(earlier: Workload, workload: Workload) -> Workload:
    """The workload of a forward pass while the activations of an `earlier` one still wait for backward."""
    return _combine(
        workload,
        earlier,
        lambda name, own, other: own + other if name in _STORED_SIZES else own,
    )


def with_unmeasured_blocks(workload: Workload) -> Workload:
    """Give each block that has never run the sizes of the largest that has, or more if it has more weights."""
    largest = max(workload.blocks, key=lambda block: block.activation_bytes, default=GroupCost())

    def guess(block: GroupCost) -> GroupCost:
        return _resized(block, largest, block.weight_bytes / max(largest.weight_bytes, 1))

    groups = (guess(group) if group.kind == "block" and not group.input_bytes else group for group in workload.groups)
    return replace(workload, groups=tuple(groups))


def _with_skipped(own: Workload, other: Workload) -> Workload:
    """A block that only `own` ran, as under layer drop, is scaled to the batch of `other` if that was larger."""
    pairs = list(zip(own.groups, other.groups, strict=True))
    common = [(a.activation_bytes, b.activation_bytes) for a, b in pairs if a.input_bytes and b.input_bytes]
    factor = sum(theirs for _, theirs in common) / max(sum(ours for ours, _ in common), 1)
    return replace(own, groups=tuple(a if b.input_bytes else _resized(a, a, factor) for a, b in pairs))


def _resized(block: GroupCost, like: GroupCost, factor: float) -> GroupCost:
    sizes: dict[str, Any] = {name: int(getattr(like, name) * max(factor, 1)) for name in _BLOCK_SIZES}
    return replace(block, **sizes)


def _worst(first: Workload, second: Workload, *, is_later: bool = False) -> Workload:
    def choose(name: str, a: Any, b: Any) -> Any:
        if name in _LINK_TIMES and a and b:  # The longer one includes waiting for other ranks.
            return min(a, b)
        return (b or a) if is_later and name.endswith("_seconds") else max(a, b)

    return _combine(first, second, choose)


def _combine(first: Workload, second: Workload, choose: Callable[[str, Any, Any], Any]) -> Workload:
    """Choose each number of a workload, and of its groups, from its name and its two values."""

    def numbers(a: object, b: object) -> dict[str, Any]:
        return {name: choose(name, x, vars(b)[name]) for name, x in vars(a).items() if isinstance(x, int | float)}

    groups = tuple(replace(a, **numbers(a, b)) for a, b in zip(first.groups, second.groups, strict=True))
    return replace(first, groups=groups, **numbers(first, second))
