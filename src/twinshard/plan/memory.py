"""The memory that a plan needs: what it holds all the time, and what comes and goes within a step."""

from collections.abc import Iterator
from typing import NamedTuple

from twinshard.plan.choices import Plan
from twinshard.plan.schedule import NUM_BUFFERS
from twinshard.plan.workload import UnitKind, Workload


class Moment(NamedTuple):
    """The most that is live during one piece of work."""

    work: str  # "forward", "backward" or "optimizer"
    block: int | None  # None for the head, or for the optimizer
    activation_bytes: int
    gradient_bytes: int
    temporary_bytes: int


def static_bytes(workload: Workload, plan: Plan) -> dict[str, int]:
    blocks = list(zip(workload.blocks, plan.blocks, strict=True))
    outer = [unit for unit in workload.units if unit.kind != "block"]
    pooled = [block.weight_bytes for block, choice in blocks if choice.weights != "resident"]
    return {
        **workload.fixed_bytes,
        "gather buffers": min(len(pooled), NUM_BUFFERS) * max(pooled, default=0),
        "resident weights": sum(unit.weight_bytes for unit in outer)
        + sum(block.weight_bytes for block, choice in blocks if choice.weights == "resident"),
        "host-local copies": sum(block.weight_bytes for block, choice in blocks if choice.weights == "host-local")
        // workload.ranks_per_host,
        "reduce buffers": _reduce_buffer_bytes(workload, frugal=plan.frugal),
        "held gradients": sum(unit.sum_bytes for unit in outer if unit.kind == "norms")
        + sum(block.sum_bytes for block, choice in blocks if choice.reduce == "once"),
    }


def _reduce_buffer_bytes(workload: Workload, *, frugal: bool) -> int:
    blocks = workload.blocks
    if frugal:
        return NUM_BUFFERS * max((block.part_bytes for block in blocks), default=0)
    reduced = max((block.gradient_bytes * (1 if block.num_parts > 1 else NUM_BUFFERS) for block in blocks), default=0)
    num_lanes = max((block.num_parts for block in blocks), default=0)
    large = max(_gradient_bytes(workload, "head"), _gradient_bytes(workload, "root"))
    return reduced + max(num_lanes - NUM_BUFFERS, 0) * workload.lane_bytes + large


def _gradient_bytes(workload: Workload, kind: UnitKind) -> int:
    return sum(unit.gradient_bytes for unit in workload.units if unit.kind == kind)


def moments(workload: Workload, plan: Plan) -> Iterator[Moment]:
    """In the order of the last micro-batch of a step."""
    blocks, choices = workload.blocks, plan.blocks
    stored = [
        {"nothing": block.activation_bytes, "cheap": block.cheap_bytes, "all": block.input_bytes}[choice.recompute]
        for block, choice in zip(blocks, choices, strict=True)
    ]
    all_gradients = sum(unit.gradient_shard_bytes for unit in workload.units)
    kept = workload.keeps_gradients or workload.num_micro_batches > 1
    gradients, activations = all_gradients * kept, 0
    for number, block in enumerate(blocks):
        activations += stored[number]
        yield Moment("forward", number, activations, gradients, block.transient_bytes)
    at_head = activations + workload.head_activation_bytes + workload.lingering_bytes
    yield Moment("forward", None, at_head, gradients, workload.head_transient_bytes)
    gradients += sum(unit.gradient_shard_bytes for unit in workload.units if unit.kind == "head" and not kept)
    in_flight = _gradient_bytes(workload, "head") * plan.frugal  # until the next block waits for its own gradients
    yield Moment("backward", None, at_head, gradients, workload.head_transient_bytes + in_flight)
    for number, block in reversed(list(enumerate(blocks))):
        activations -= stored[number]
        taped = stored[number] - block.input_bytes if choices[number].recompute == "cheap" else 0
        live = activations + block.activation_bytes + taped + workload.lingering_bytes
        yield Moment("backward", number, live, gradients, block.transient_bytes + in_flight)
        in_flight = 0
        gradients += block.gradient_shard_bytes * (not kept)
    embedding = _gradient_bytes(workload, "root") * (1 + plan.frugal)
    temporary = max(workload.optimizer_transient_bytes, embedding)
    yield Moment("optimizer", None, workload.lingering_bytes, all_gradients, temporary)


def peak_by_kind(workload: Workload, plan: Plan) -> dict[str, int]:
    peak = max(moments(workload, plan), key=lambda moment: moment[2] + moment[3] + moment[4])
    return static_bytes(workload, plan) | {
        "gradients": peak.gradient_bytes,
        "activations": peak.activation_bytes,
        "temporaries": peak.temporary_bytes,
    }
