"""Keeps a model within its memory budget: measures the first steps under the leanest plan, then adopts the fastest.

The first step gives the sizes, and the second, once kernels and links are warm, the times.
A larger batch, or a loop that keeps more alive, brings a leaner plan before it runs and is then measured in turn.
"""

from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, fields, replace
from typing import Any

import torch
from torch import nn

from twinshard._torch import buffer_table, tree_leaves
from twinshard.comm import groups
from twinshard.engine.runtime.engine import Engine
from twinshard.engine.runtime.linear import SavedMatmuls
from twinshard.engine.runtime.observer import Observer
from twinshard.errors import BudgetError
from twinshard.plan.memory import peak_by_kind
from twinshard.plan.planner import choose_plan, leanest_plan
from twinshard.plan.simulator import Prediction, simulate
from twinshard.plan.sizes import OVERHEAD, Budget
from twinshard.plan.workload import Workload
from twinshard.tuning.device import DeviceMemory
from twinshard.tuning.memory import local_bytes, memory_by_kind
from twinshard.tuning.profiler import StepProfiler

_NUM_MEASURED_STEPS = 2
_LINK_TIMES = ("gather_seconds", "regather_seconds", "reduce_seconds", "average_seconds")


@dataclass
class _StepSize:
    """What a step asks of memory, as far as that can be told before it runs."""

    numel: float = 0  # The input elements of the forward passes that wait for one backward.
    length: float = 0
    trained_numel: float = 0
    keeps_gradients: float = False
    num_passes: float = 0
    uses_no_sync: float = False

    def __iter__(self) -> Iterator[float]:
        return iter(astuple(self))

    def add_forward(self, numel: int, tensors: list[torch.Tensor], has_gradients: bool, trained_numel: int) -> None:
        self.numel = max(self.numel, numel)
        self.length = max([self.length, *(tensor.shape[1] for tensor in tensors if tensor.ndim > 1)])
        self.trained_numel, self.keeps_gradients = trained_numel, self.keeps_gradients or has_gradients

    def add_backward(self, syncing: bool) -> None:
        self.num_passes += 1
        self.uses_no_sync = self.uses_no_sync or not syncing

    def exceeds(self, other: "_StepSize") -> bool:
        names = ("numel", "length", "trained_numel", "keeps_gradients")
        return any(getattr(self, name) > getattr(other, name) for name in names)

    def covering(self, other: "_StepSize") -> "_StepSize":
        return _StepSize(*map(max, self, other))


class BudgetTuner(Observer):
    """Owns the measurements of one engine, and chooses its plans. It is valid for as long as that engine is.

    Every rank must reach the same plan at the same pass, so each decision rests only on values that the ranks have
    agreed on. While a step is being measured, the engine's events are passed on to its profiler.
    """

    def __init__(self, engine: Engine, budget: Budget) -> None:
        self._engine, self._budget = engine, budget
        self._device = DeviceMemory(engine.transport, engine.options.mesh)
        self._read_budget()
        self.workload: Workload | None = None  # It is the same on all ranks.
        self.prediction: Prediction | None = None
        self._profiler: StepProfiler | None = None
        self._num_measured_steps = 0
        self._planned_for = _StepSize()  # The most that any rank's step has asked for.
        self._step = _StepSize()
        self._stepped = False
        self._graphs: list[tuple[Callable[[], object], int]] = []  # Those that wait for backward, with their sizes.
        self._latest_numel = 0
        self._peak_before_bytes = self._device.peak_bytes()
        engine.adopt(leanest_plan(len(engine.structure.blocks)))

    def forward_begins(self, arguments: object) -> None:
        if not torch.is_grad_enabled():
            return
        engine, step = self._engine, self._step
        has_gradients = any(parameter.grad is not None for parameter in engine.structure.params)
        new_step = step.num_passes > 0 and (self._stepped or not has_gradients)
        if new_step:
            step = self._step = _StepSize()
        self._stepped = False
        graphs = [*self._graphs, (engine.weights.latest_graph, self._latest_numel)]
        self._graphs = [(graph, numel) for graph, numel in graphs if numel and graph() is not None]
        if self._profiler is not None and not self._graphs:
            self._profiler.forget_dropped_graphs()
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        self._latest_numel = sum(tensor.numel() for tensor in tensors)
        trained_numel = sum(parameter.numel() for parameter in engine.structure.params if parameter.requires_grad)
        step.add_forward(
            self._latest_numel + sum(numel for _, numel in self._graphs), tensors, has_gradients, trained_numel
        )
        outgrown = self.prediction is not None and step.exceeds(self._planned_for)
        new_step, outgrown = self._anywhere([new_step, outgrown])
        before, self._planned_for = self._planned_for, self._planned_for.covering(step)
        if new_step and self._profiler is not None and self._profiler.num_passes:
            self._measured(self._profiler, before)
            outgrown = self.prediction is not None and self._anywhere([step.exceeds(before)])[0]
        if outgrown:
            self._make_room(_StepSize(*self._maximum(list(before))))
        if self._profiler is None and (outgrown or self.prediction is None):
            self._profiler = StepProfiler(engine)

    def call_enters(self, module: nn.Module, arguments: object) -> SavedMatmuls | None:
        return self._profiler.call_enters(module, arguments) if self._profiler else None

    def call_begins(self, module: nn.Module) -> Callable[[torch.Tensor], object] | None:
        return self._profiler.call_begins(module) if self._profiler else None

    def call_ends(self, module: nn.Module, output: object) -> None:
        if self._profiler:
            self._profiler.call_ends(module, output)

    def backward_reaches(self, block: nn.Module | None) -> None:
        if self._profiler:
            self._profiler.backward_reaches(block)

    def backward_ends(self, *, syncing: bool) -> None:
        if self._profiler:
            self._profiler.backward_ends(syncing=syncing)
        self._graphs, self._latest_numel = [], 0
        self._step.add_backward(syncing)
        self._planned_for = self._planned_for.covering(self._step)

    def optimizer_steps(self) -> None:
        self._stepped = True

    def _measured(self, profiler: StepProfiler, size: _StepSize) -> None:
        engine = self._engine
        profiler.stop()
        self._profiler = None
        self._num_measured_steps += 1
        self._read_budget()
        self.workload = self._agree(self._complete(profiler.workload(), size))
        if self._num_measured_steps >= _NUM_MEASURED_STEPS:
            self._adopt(self.workload)
        elif sum(peak_by_kind(self.workload, engine.plan).values()) > self.budget_bytes:
            choose_plan(self.workload, self.budget_bytes)  # This raises, and names the remedy.

    def _read_budget(self) -> None:
        """Read the GPU's free memory again, because kernels that load late, and other processes, take more of it."""
        budget_bytes, self._overhead_bytes = self._device.budget_and_overhead(self._budget)
        self.budget_bytes = -int(self._maximum([-budget_bytes])[0])

    def _make_room(self, before: _StepSize) -> None:
        """Attention may store a square of the length, so assume that until the larger step has been measured."""
        assert self.workload is not None
        size = self._planned_for = _StepSize(*self._maximum(list(self._planned_for)))
        more, longer = size.numel / max(before.numel, 1), size.length / max(before.length, 1)
        workload = replace(self.workload, keeps_gradients=bool(size.keeps_gradients))
        if size.trained_numel > before.trained_numel:  # The new gradients and state have not been measured.
            self._engine.next_plan = leanest_plan(len(workload.blocks))
            return
        try:
            self._adopt(workload.scaled(time=more, memory=more * longer))
        except BudgetError:
            self._engine.next_plan = leanest_plan(len(workload.blocks))
            try:
                choose_plan(workload.scaled(time=more, memory=more), self.budget_bytes)
            except BudgetError:
                # The caller may skip this batch and go on.
                self._planned_for, self._step, self._latest_numel = before, _StepSize(), 0
                self._engine.next_plan = None
                raise

    def _adopt(self, workload: Workload) -> None:
        plan = self._engine.next_plan = choose_plan(workload, self.budget_bytes)
        self.prediction = simulate(workload, plan)

    def _complete(self, workload: Workload, size: _StepSize) -> Workload:
        """Add what is held outside the passes."""
        engine = self._engine
        held = memory_by_kind(engine)
        on_device = (
            ("transfer scratch",) if engine.options.offload else ("shards", "optimizer state", "transfer scratch")
        )
        fixed = {kind: held[kind] for kind in on_device}
        fixed["transfer scratch"], lane_bytes = engine.transport.split_scratch()
        buffers = local_bytes(buffer for module in engine.structure.names for buffer in buffer_table(module).values())
        fixed["other"] = buffers
        if (allocated_bytes := self._device.allocated_bytes()) is not None:  # It includes other models and data.
            elsewhere = held["shards"] + held["gradients"] + held["optimizer state"] if engine.options.offload else 0
            fixed["other"] = max(allocated_bytes - sum(held.values()) + elsewhere, 0)
        workload = replace(
            workload,
            fixed_bytes=fixed,
            lane_bytes=lane_bytes,
            optimizer_transient_bytes=0 if engine.options.offload else _optimizer_transient_bytes(engine),
            num_micro_batches=int(size.num_passes),
            keeps_gradients=bool(size.keeps_gradients),
            uses_no_sync=bool(size.uses_no_sync),
        )
        # A new record of the allocator's belongs to this step, and shows what saved tensors do not, such as workspaces.
        peak_bytes, before = self._device.peak_bytes(), self._peak_before_bytes
        self._peak_before_bytes = peak_bytes
        if peak_bytes > before:
            fixed["other"] += max(peak_bytes - sum(peak_by_kind(workload, engine.plan).values()), 0)
        return replace(workload, fixed_bytes=fixed | {OVERHEAD: self._overhead_bytes})

    def _agree(self, workload: Workload) -> Workload:
        """The worst over all ranks, but the shortest transfers: a longer one includes waiting for the others."""
        records: list[Any] = [*workload.groups, workload]
        places = [(record, field.name) for record in records for field in fields(record)]
        places = [(record, name) for record, name in places if isinstance(getattr(record, name), int | float)]
        signs = [-1 if name in _LINK_TIMES else 1 for _, name in places]
        values = [sign * getattr(record, name) for sign, (record, name) in zip(signs, places, strict=True)]
        agreed = self._maximum([*values, *workload.fixed_bytes.values()])
        changes: dict[int, dict[str, Any]] = {id(record): {} for record in records}
        for (record, name), sign, value in zip(places, signs, agreed, strict=False):
            changes[id(record)][name] = type(getattr(record, name))(sign * value)
        return replace(
            workload,
            groups=tuple(replace(group, **changes[id(group)]) for group in workload.groups),
            fixed_bytes=dict(zip(workload.fixed_bytes, map(int, agreed[len(places) :]), strict=True)),
            **changes[id(workload)],
        )

    def _anywhere(self, flags: list[bool]) -> list[bool]:
        transport = self._engine.transport
        return list(transport.agree_among_replicas("plan", transport.agree("plan", flags)()))

    def _maximum(self, values: list[float]) -> list[float]:
        return groups.maximum(values, self._engine.options.mesh)


def _optimizer_transient_bytes(engine: Engine) -> int:
    """Stock optimizers need a copy of the shards with `foreach`, a few of one shard without, and nothing when fused."""
    sizes = [local_bytes([parameter]) for parameter in engine.structure.params if parameter.requires_grad] or [0]
    needs = [0]
    for optimizer in engine.optimizers:
        foreach = optimizer.defaults.get("foreach")
        foreach = engine.transport.device.type == "cuda" if foreach is None else foreach
        needs.append(0 if optimizer.defaults.get("fused") else sum(sizes) if foreach else 3 * max(sizes))
    return max(needs)
