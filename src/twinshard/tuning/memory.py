"""Counts the memory that a sharded model holds, and the share of it that no plan can change."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from twinshard._torch import buffer_table, local_part, tree_leaves
from twinshard.engine.runtime.engine import Engine
from twinshard.plan.sizes import OVERHEAD
from twinshard.plan.workload import Workload
from twinshard.tuning.device import DeviceMemory

_BUFFER_KINDS = {
    "gather": "gather buffers",
    "resident": "resident weights",
    "reduce": "reduce buffers",
    "outer": "reduce buffers",
    "sum": "held gradients",
}
_ADAM_STATES = 2  # An optimizer that has not stepped yet is assumed to keep this many copies of its shards.


def local_bytes(tensors: Iterable[object]) -> int:
    return sum(local_part(tensor).nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))


def optimizer_bytes(engine: Engine) -> int:
    states = [
        optimizer.state.get(parameter) for optimizer in engine.optimizers for parameter in engine.structure.params
    ]
    return local_bytes(tree_leaves(states))


def memory_by_kind(engine: Engine) -> dict[str, int]:
    parameters = engine.structure.params
    sizes = {
        "shards": local_bytes(parameters),
        "gradients": local_bytes(parameter.grad for parameter in parameters),
        "optimizer state": optimizer_bytes(engine),
    } | dict.fromkeys(_BUFFER_KINDS.values(), 0)
    for resource, buffer in engine.pool.buffers.items():
        sizes[_BUFFER_KINDS[resource.kind]] += buffer.memory.nbytes
    return sizes | {
        "host-local copies": local_bytes(engine.pool.host_copies.values()),
        "transfer scratch": engine.transport.scratch_bytes,
    }


class FixedCosts(NamedTuple):
    """What a step holds whatever its batch and its plan, and the shape of the loop. The sizes are in bytes."""

    shards: int = 0
    optimizer_state: int = 0
    optimizer_state_to_come: int = 0  # It is only expected, so `added_to` leaves it out.
    optimizer_transient: int = 0
    scratch: int = 0
    lane: int = 0
    other: int = 0
    overhead: int = 0
    num_micro_batches: int = 1
    keeps_gradients: int = False
    starts_with_gradients: int = False
    uses_no_sync: int = False

    def added_to(self, workload: Workload) -> Workload:
        # Under `no_sync()`, the engine copies the gradients that a step began with, in order to notice edits.
        copies = self.starts_with_gradients * self.uses_no_sync * sum(b.gradient_shard_bytes for b in workload.blocks)
        on_device = {"shards": self.shards, "optimizer state": self.optimizer_state} if self.shards else {}
        others = {"transfer scratch": self.scratch, "other": self.other + copies, OVERHEAD: self.overhead}
        return replace(
            workload,
            fixed_bytes=on_device | others,
            lane_bytes=self.lane,
            optimizer_transient_bytes=self.optimizer_transient,
            num_micro_batches=self.num_micro_batches,
            keeps_gradients=bool(self.keeps_gradients),
            uses_no_sync=bool(self.uses_no_sync),
        )


class FixedMemory:
    """Owns one rank's record of what it holds whatever the plan. It is valid for as long as its engine is."""

    def __init__(self, engine: Engine, device: DeviceMemory) -> None:
        self._engine, self._device = engine, device
        # Scratch that was released, or optimizer state that was cleared, comes back, so these never shrink.
        self._most: Counter[str] = Counter()
        self._other_bytes = 0

    def read(self, *, between_steps: bool) -> FixedCosts:
        """The allocator is asked only `between_steps`, when it holds no activations."""
        engine, held = self._engine, memory_by_kind(self._engine)
        if between_steps:
            tables = map(buffer_table, engine.structure.names)
            self._other_bytes = local_bytes(buffer for table in tables for buffer in table.values())
            if (allocated_bytes := self._device.allocated_bytes()) is not None:  # It includes other models and data.
                on_host = held["shards"] + held["gradients"] + held["optimizer state"] if engine.options.offload else 0
                self._other_bytes = max(allocated_bytes - sum(held.values()) + on_host, 0)
        scratch_bytes, lane_bytes = engine.transport.split_scratch()
        self._most |= {"scratch": scratch_bytes, "lane": lane_bytes, "state": held["optimizer state"]}
        costs = FixedCosts(scratch=self._most["scratch"], lane=self._most["lane"], other=self._other_bytes)
        if engine.options.offload:
            return costs
        to_come = held["optimizer state"] + _optimizer_bytes_to_come(engine) - self._most["state"]
        return costs._replace(
            shards=held["shards"],
            optimizer_state=self._most["state"],
            optimizer_state_to_come=max(to_come, 0),
            optimizer_transient=_optimizer_transient_bytes(engine),
        )


def _optimizer_bytes_to_come(engine: Engine) -> int:
    """The state of trained parameters that have none yet. It may be loaded or made at any time, with no warning."""
    trained = {parameter for parameter in engine.structure.params if parameter.requires_grad}
    unclaimed, size_bytes = set(trained), 0
    for optimizer in engine.optimizers:
        own = {parameter for group in optimizer.param_groups for parameter in group["params"]} & trained
        started = [parameter for parameter in own if optimizer.state.get(parameter)]
        state_bytes = local_bytes(tree_leaves([optimizer.state[parameter] for parameter in started]))
        size_bytes += state_bytes * (local_bytes(own) - local_bytes(started)) // max(local_bytes(started), 1)
        unclaimed -= own
    return size_bytes + _ADAM_STATES * local_bytes(unclaimed)


def _optimizer_transient_bytes(engine: Engine) -> int:
    """Stock optimizers need a copy of the shards with `foreach`, a few of one shard without, and nothing when fused."""
    sizes = [local_bytes([parameter]) for parameter in engine.structure.params if parameter.requires_grad] or [0]
    needs = [0]
    for optimizer in engine.optimizers:
        foreach = optimizer.defaults.get("foreach")
        foreach = engine.transport.device.type == "cuda" if foreach is None else foreach
        needs.append(0 if optimizer.defaults.get("fused") else sum(sizes) if foreach else 3 * max(sizes))
    return max(needs)
