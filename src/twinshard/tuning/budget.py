"""Keeps a model within its memory budget on every step.

The first two steps run under the leanest plan and are measured: the first gives sizes, and the second, once kernels
and links are warm, times too. After that the plan is the fastest that fits everything measured so far, on any rank.
A batch that the measurements do not cover runs under a plan that fits its upper bound, and is measured in turn.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter
from typing import TypeVar

import torch
from torch import nn

from twinshard._torch import uncompiled
from twinshard.comm import groups
from twinshard.engine.runtime.engine import Engine
from twinshard.engine.runtime.linear import SavedMatmuls
from twinshard.engine.runtime.observer import Observer
from twinshard.engine.runtime.reduction import Reduction
from twinshard.errors import BudgetError
from twinshard.plan.choices import Plan
from twinshard.plan.memory import peak_by_kind, static_bytes
from twinshard.plan.planner import choose_plan, leanest_plan
from twinshard.plan.simulator import Prediction, simulate
from twinshard.plan.sizes import Budget
from twinshard.plan.workload import Workload
from twinshard.tuning.batches import BatchSize, inputs_of
from twinshard.tuning.device import DeviceMemory
from twinshard.tuning.envelope import Envelopes, merge, with_unmeasured_blocks, worst_of
from twinshard.tuning.loop import Habits, TrainingLoop
from twinshard.tuning.memory import FixedCosts, FixedMemory
from twinshard.tuning.profiler import StepProfiler, builds_graph

_Value = TypeVar("_Value")

_NUM_FIRST_STEPS = 2
# Each time that batches outgrow the plan again, the next plan leaves more room for activations. Batches that keep
# growing are then measured a logarithmic number of times, and those that do not lose no memory to a margin.
_MARGIN_STEP, _MOST_MARGIN = 0.04, 1.2


class BudgetTuner(Observer):
    """Owns the measurements of one engine, and chooses its plans. It is valid for as long as that engine is.

    Every rank must reach the same plan at the same pass, so each decision rests only on values that the ranks have
    agreed on. While a step is being measured, the engine's events are passed on to its profiler.
    """

    def __init__(self, engine: Engine, budget: Budget) -> None:
        self._engine, self._budget = engine, budget
        self._device = DeviceMemory(engine.transport, engine.options.mesh)
        self._loop, self._fixed = TrainingLoop(engine), FixedMemory(engine, self._device)
        self._profiler: StepProfiler | None = None
        self._batch = BatchSize.of([])
        self._habits = Habits()  # As they were when the plan was made.
        self._peak_bytes = self._record_bytes = (
            0  # The allocator's peak as last read, and one that a measured step set.
        )
        self._is_evaluating = False
        self._growth = lru_cache(1024)(self._find_growth)

        # The rest is the same on all ranks.
        self._plan = self._fastest = self._leanest = leanest_plan(len(engine.structure.blocks))
        self.workload: Workload | None = None
        self.prediction: Prediction | None = None
        self._envelopes: Envelopes = {}
        self._num_measured_steps = self._unexplained_bytes = 0
        self._unmeasured: set[nn.Module] = set()  # The blocks that no rank has run with gradients.
        self._fixed_costs = FixedCosts()
        self._margin = self._evaluation_margin = 1.0  # By how much a batch may outgrow the measured ones.
        self._read_budget()
        engine.adopt(self._leanest)

    def forward_begins(self, arguments: object) -> None:
        if self._profiler:
            self._read_peak()
        self._is_evaluating = not torch.is_grad_enabled()
        if self._is_evaluating:
            return self._before_evaluation(BatchSize.of(inputs_of(arguments)))
        loop, plan = self._loop, self._plan
        batch = loop.forward_begins(arguments)
        # A steady step has this one agreement, and does nothing more.
        flags = [loop.is_between_steps, bool(self._profiler), loop.habits != self._habits, self._is_outgrown(batch)]
        between_steps, is_measuring, has_changed, is_outgrown = self._anywhere(flags)
        try:
            if between_steps and is_measuring:
                self._finish_measuring()
            if (between_steps and is_measuring) or (has_changed and self._envelopes):
                # Within a step that is being measured, an earlier batch may still need its leaner plan.
                self._replan(between_steps=between_steps, may_adopt=between_steps or not is_measuring)
                (is_outgrown,) = self._anywhere([self._is_outgrown(batch)])
            if is_outgrown:
                self._make_room(batch)
        except BudgetError:  # The caller may skip this batch and go on.
            loop.forward_refused()
            raise
        finally:
            if self._plan is not plan and self._engine.accumulation.local_sums:
                _flush_local_sums(self._engine)
        if self._plan is not self._engine.plan:
            self._engine.next_plan = self._plan
        earlier, self._batch = self._envelopes.get(self._batch.kind), batch
        if self._profiler:
            self._profiler.batch_begins(batch, adds_to_last=loop.has_waiting_graphs)
        elif is_outgrown or self._num_measured_steps < _NUM_FIRST_STEPS:
            self._start_measuring(earlier.workload if earlier and loop.has_waiting_graphs else None)

    @uncompiled(callees=True)  # The engine lets `torch.compile` into what a module's call runs.
    def call_enters(self, module: nn.Module, arguments: object) -> SavedMatmuls | None:
        if self._profiler is None and module in self._unmeasured and builds_graph():
            self._start_measuring(None)  # The next step may not run this block, so do not wait for it.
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
        self._loop.backward_ends(syncing=syncing)

    def optimizer_steps(self) -> None:
        """A new optimizer is about to make state of unknown size, so give it the memory that the plan holds."""
        if self._loop.optimizer_steps() and self._engine.plan != self._leanest and self._engine.is_idle:
            self._give_memory_back()

    def _is_outgrown(self, batch: BatchSize) -> bool:
        return self._growth(batch, self._margin) > self._margin

    def _find_growth(self, batch: BatchSize, enough: float, any_kind: bool = False) -> float:
        envelopes = [envelope for kind, envelope in self._envelopes.items() if any_kind or kind == batch.kind]
        return min((batch.growth(envelope.batches, enough=enough) for envelope in envelopes), default=math.inf)

    def _before_evaluation(self, batch: BatchSize) -> None:
        """Replicas need not evaluate together, so only one replica's ranks agree. Training restores the plan."""
        engine, margin = self._engine, self._evaluation_margin
        if engine.plan != self._leanest:
            (is_large,) = engine.transport.agree("plan evaluation", [self._growth(batch, margin, True) > margin])()
            if is_large:
                self._give_memory_back()

    def _give_memory_back(self) -> None:
        self._engine.adopt(self._leanest)
        self._engine.free_memory()

    def _make_room(self, batch: BatchSize) -> None:
        """Refuse a batch if the least that it needs is too much. Keep the plan only if the most that it needs fits."""
        envelope = self._envelopes.get(batch.kind)
        least = (
            self._fixed_costs.added_to(envelope.largest.extrapolate(batch)) if envelope and envelope.largest else None
        )
        own = (_peak(least, self._leanest) if least else 0, least)
        _, least = self._combined(own, lambda ours, theirs: max(ours, theirs, key=itemgetter(0)))
        if least is not None:
            self._require_fit(least)
        growth = self._combined(self._growth(batch, self._margin), max)
        most = self.workload.scaled(time=1, memory=growth) if self.workload and growth < math.inf else None
        if most is None or _peak(most, self._plan) > self.budget_bytes:
            self._plan = self._leanest

    def _start_measuring(self, unseen: Workload | None) -> None:
        self._profiler = StepProfiler(self._engine, self._batch, unseen)
        self._peak_bytes, self._record_bytes = self._device.peak_bytes(), 0

    def _read_peak(self) -> None:
        """The allocator's peak is not ours to reset, so it tells of a step only if that step set a record."""
        before, self._peak_bytes = self._peak_bytes, self._device.peak_bytes()
        if self._peak_bytes > before and not self._is_evaluating and self._num_measured_steps:
            self._record_bytes = self._peak_bytes

    def _finish_measuring(self) -> None:
        own, self._profiler = self._profiler.finish() if self._profiler else {}, None
        self._envelopes = merge(self._envelopes, self._combined(own, merge), is_later=True)
        self._num_measured_steps += 1

    def _replan(self, *, between_steps: bool, may_adopt: bool) -> None:
        self._read_budget()
        self._habits = self._loop.habits
        self._growth.cache_clear()
        self._read_fixed_costs(between_steps=between_steps)
        if not may_adopt:
            self._plan = self._leanest
        try:
            for sample in filter(None, (envelope.largest for envelope in self._envelopes.values())):
                self._require_fit(self._fixed_costs.added_to(sample.workload))
        except BudgetError:  # Start afresh, so that the caller can go on with smaller batches.
            self._plan, self._envelopes = self._leanest, {}
            raise
        if not self._envelopes:
            return
        # From here on the sizes are bounds and guesses. If they do not fit, the leanest plan is the answer.
        measured = worst_of(self._envelopes.values())
        workload = self._fixed_costs.added_to(with_unmeasured_blocks(measured))
        if to_come := self._fixed_costs.optimizer_state_to_come:
            workload = replace(workload, fixed_bytes={**workload.fixed_bytes, "optimizer state to come": to_come})
        self.workload = workload
        if self._num_measured_steps >= _NUM_FIRST_STEPS and may_adopt:
            has_run = [bool(block.input_bytes) for block in measured.blocks]
            self._unmeasured = {block for block, ran in zip(self._engine.choices, has_run, strict=True) if not ran}
            self._adopt(workload, has_run)

    def _adopt(self, workload: Workload, has_run: list[bool]) -> None:
        wanted = min(1 + _MARGIN_STEP * max(self._num_measured_steps - _NUM_FIRST_STEPS - 1, 0), _MOST_MARGIN)
        plan, self._margin = self._leanest, 1.0
        for margin in (wanted, (1 + wanted) / 2, 1.0):
            if _peak(roomy := workload.scaled(time=1, memory=margin), self._leanest) <= self.budget_bytes:
                plan, self._margin = choose_plan(roomy, self.budget_bytes), margin
                break
        choices = (
            each if ran else each._replace(recompute="all") for each, ran in zip(plan.blocks, has_run, strict=True)
        )
        plan = Plan(tuple(choices), plan.frugal)
        self._plan = self._fastest = self._plan if plan == self._plan else plan
        self.prediction = simulate(workload, plan)
        # A pass without gradients needs no more than one that recomputes everything.
        plan = Plan(tuple(each._replace(recompute="all") for each in plan.blocks), plan.frugal)
        held = sum(static_bytes(workload, plan).values())
        self._evaluation_margin = max((self.budget_bytes - held) / max(_peak(workload, plan) - held, 1), self._margin)

    def _read_fixed_costs(self, *, between_steps: bool) -> None:
        habits = self._loop.habits
        own = self._fixed.read(between_steps=between_steps)._replace(
            overhead=self._overhead_bytes,
            num_micro_batches=self._loop.num_micro_batches,
            keeps_gradients=habits.keeps_gradients,
            starts_with_gradients=habits.starts_with_gradients,
            uses_no_sync=habits.uses_no_sync,
        )
        record_bytes, *agreed = map(int, groups.maximum([self._record_bytes, *own], self._engine.options.mesh))
        costs, self._record_bytes = FixedCosts(*agreed), 0
        if self._envelopes:  # A record shows what saved tensors do not, such as the kernels' workspaces.
            explained = _peak(costs.added_to(worst_of(self._envelopes.values())), self._fastest) - costs.overhead
            self._unexplained_bytes = max(self._unexplained_bytes, record_bytes - explained)
        self._fixed_costs = costs._replace(other=costs.other + self._unexplained_bytes)

    def _require_fit(self, workload: Workload) -> None:
        if _peak(workload, self._leanest) > self.budget_bytes:
            choose_plan(workload, self.budget_bytes)  # This raises, and names the remedy.

    def _read_budget(self) -> None:
        """Read the GPU's free memory again, because kernels that load late, and other processes, take more of it."""
        budget_bytes, self._overhead_bytes = self._device.budget_and_overhead(self._budget)
        self.budget_bytes = self._combined(budget_bytes, min)

    def _anywhere(self, flags: list[bool]) -> list[bool]:
        transport = self._engine.transport
        return list(transport.agree_among_replicas("plan", transport.agree("plan", flags)()))

    def _combined(self, value: _Value, combine: Callable[[_Value, _Value], _Value]) -> _Value:
        """One rank combines the values of all, so the result is the same everywhere."""
        for group in self._engine.options.mesh.get_all_groups():
            if (channel := groups.channel_of(group)) is not None:
                value = channel.broadcast(channel.reduce(value, combine))
        return value


def _peak(workload: Workload, plan: Plan) -> int:
    return sum(peak_by_kind(workload, plan).values())


def _flush_local_sums(engine: Engine) -> None:
    """Reduce-scatter what `no_sync()` has held back, so that the next plan can free the buffers that it is in."""
    sync = engine.grad_sync
    settings, sync.reduce_scatter, sync.all_reduce = (sync.reduce_scatter, sync.all_reduce), True, False
    try:
        engine.accumulation.discard_cleared_sums(engine.checker)
        Reduction(engine).end(failed=False)
    finally:
        sync.reduce_scatter, sync.all_reduce = settings
