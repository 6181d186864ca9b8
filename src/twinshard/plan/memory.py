"""The memory that a plan needs: what it holds all the time, and what comes and goes within a step."""

from collections.abc import Iterator
from typing import NamedTuple

from twinshard.plan.buffers import NUM_BUFFERS, is_temporary, reduce_target
from twinshard.plan.choices import Plan
from twinshard.plan.partition import GroupKind
from twinshard.plan.workload import Workload


class LiveBytes(NamedTuple):
    """The most memory that is live, beyond the static part, while one block or the optimizer runs."""

    work: str  # "forward", "backward" or "optimizer"
    block: int | None  # It is None for the head, and for the optimizer.
    activation_bytes: int
    gradient_bytes: int
    temporary_bytes: int


def static_bytes(workload: Workload, plan: Plan) -> dict[str, int]:
    blocks = list(zip(workload.blocks, plan.blocks, strict=True))
    outer = [group for group in workload.groups if group.kind != "block"]
    pooled = [block.weight_bytes for block, choice in blocks if choice.weights != "resident"]
    return {
        **workload.fixed_bytes,
        "gather buffers": min(len(pooled), NUM_BUFFERS) * max(pooled, default=0),
        "resident weights": sum(group.weight_bytes for group in outer)
        + sum(block.weight_bytes for block, choice in blocks if choice.weights == "resident"),
        "host-local copies": sum(block.weight_bytes for block, choice in blocks if choice.weights == "host-local")
        // workload.ranks_per_host,
        "reduce buffers": _reduce_buffer_bytes(workload, frugal=plan.frugal),
        "held gradients": sum(group.sum_bytes for group in outer if group.kind == "norms")
        + sum(block.sum_bytes for block, choice in blocks if choice.reduce == "once"),
    }


def _reduce_buffer_bytes(workload: Workload, *, frugal: bool) -> int:
    size_bytes, num_lanes = 0, NUM_BUFFERS
    for block in workload.blocks:
        if reduce_target("block", block.num_buckets, frugal=frugal) == "bucket":
            size_bytes, num_lanes = max(size_bytes, block.gradient_bytes), max(num_lanes, block.num_buckets)
        else:
            size_bytes = max(
                size_bytes, NUM_BUFFERS * (block.bucket_bytes if block.num_buckets > 1 else block.gradient_bytes)
            )
    if not is_temporary("outer", frugal=frugal):
        size_bytes += max(_gradient_bytes(workload, "head"), _gradient_bytes(workload, "root"))
    return size_bytes + (num_lanes - NUM_BUFFERS) * workload.lane_bytes


def _gradient_bytes(workload: Workload, kind: GroupKind) -> int:
    return sum(group.gradient_bytes for group in workload.groups if group.kind == kind)


def live_bytes(workload: Workload, plan: Plan) -> Iterator[LiveBytes]:
    """In the order of the last micro-batch of a step."""
    blocks, choices = workload.blocks, plan.blocks
    stored = [
        {"nothing": block.activation_bytes, "cheap": block.cheap_bytes, "all": block.input_bytes}[choice.recompute]
        for block, choice in zip(blocks, choices, strict=True)
    ]
    temporary_outer = is_temporary("outer", frugal=plan.frugal)
    all_gradients = sum(group.gradient_shard_bytes for group in workload.groups)
    kept = workload.keeps_gradients or workload.num_micro_batches > 1
    gradients, activations = all_gradients * kept, 0
    for number, block in enumerate(blocks):
        activations += stored[number]
        yield LiveBytes("forward", number, activations, gradients, block.transient_bytes)
    at_head = activations + workload.head_activation_bytes + workload.lingering_bytes
    yield LiveBytes("forward", None, at_head, gradients, workload.head_transient_bytes)
    gradients += sum(group.gradient_shard_bytes for group in workload.groups if group.kind == "head" and not kept)
    in_flight = _gradient_bytes(workload, "head") * temporary_outer  # Until the next block waits for its gradients.
    yield LiveBytes("backward", None, at_head, gradients, workload.head_transient_bytes + in_flight)
    for number, block in reversed(list(enumerate(blocks))):
        activations -= stored[number]
        matmuls = stored[number] - block.input_bytes if choices[number].recompute == "cheap" else 0
        live = activations + block.activation_bytes + matmuls + workload.lingering_bytes
        yield LiveBytes("backward", number, live, gradients, block.transient_bytes + in_flight)
        in_flight = 0
        gradients += block.gradient_shard_bytes * (not kept)
    embedding = _gradient_bytes(workload, "root") * (1 + temporary_outer)
    temporary = max(workload.optimizer_transient_bytes, embedding)
    yield LiveBytes("optimizer", None, workload.lingering_bytes, all_gradients, temporary)


def peak_by_kind(workload: Workload, plan: Plan) -> dict[str, int]:
    peak = max(live_bytes(workload, plan), key=lambda live: live[2] + live[3] + live[4])
    return static_bytes(workload, plan) | {
        "gradients": peak.gradient_bytes,
        "activations": peak.activation_bytes,
        "temporaries": peak.temporary_bytes,
    }
