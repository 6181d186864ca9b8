"""Measures one training step: the bytes that each block saves, and the time that compute and transfers take."""

import statistics
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from twinshard._torch import graph_task_id, has_storage
from twinshard.engine.engine import Engine, Observer
from twinshard.engine.linear import Tape, is_large
from twinshard.engine.recompute import tensors_in
from twinshard.engine.units import Unit
from twinshard.plan.workload import UnitCost, Workload
from twinshard.transport.stopwatch import Stopwatch

# No plan that is measured has host-local copies, so this is assumed: links within a host are several times faster.
_REGATHER_SHARE = 0.2


class Meter(Observer):
    """Sizes are the most that any one backward pass had to undo. Times are averages over the backward passes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._blocks = set(engine.structure.blocks)
        self._stopwatch = engine.transport.stopwatch = Stopwatch(engine.transport.stream)
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._seen.update(
            member.parameter._local_tensor.untyped_storage() for member in engine.structure.members.values()
        )
        self._current: Counter[tuple[Any, str]] = Counter()  # by (block or None, what)
        self._sizes: Counter[tuple[Any, str]] = Counter()
        self._outputs: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._scopes: list[tuple[nn.Module | None, Hashable]] = []
        self.num_passes = 0

    def stop(self) -> None:
        self._stopwatch.switch(None)
        self._engine.transport.stopwatch = None

    def forget_dropped_graphs(self) -> None:
        self._current.clear()

    def call_enters(self, module: nn.Module, arguments: object) -> Tape | None:
        if module not in self._blocks or graph_task_id() != -1 or not torch.is_grad_enabled():
            return None
        for tensor in tensors_in(arguments):
            self._count(module, "input", tensor)
        return _Gauge(self._stopwatch, self._current, module)

    def call_begins(self, module: nn.Module) -> Callable[[torch.Tensor], object] | None:
        block = module if module in self._blocks else self._scopes[-1][0] if self._scopes else None
        work = "replay" if graph_task_id() != -1 else "forward" if torch.is_grad_enabled() else None
        self._scopes.append((block, self._stopwatch.switch((block, work))))
        return partial(self._count, block, "saved") if work == "forward" else None

    def call_ends(self, module: nn.Module, output: object) -> None:
        _, label = self._scopes.pop()
        if not self._scopes and graph_task_id() == -1 and torch.is_grad_enabled():
            for tensor in tensors_in(output):
                if self._count(None, "output", tensor):
                    self._outputs.add(tensor.untyped_storage())
        self._stopwatch.switch(label)

    def block_resumes(self, unit: Unit | None) -> None:
        self._stopwatch.switch((unit and unit.module, "backward"))
        if unit is not None and self._outputs:  # a loop that keeps only the loss has let go of the logits by now
            kept = sum(storage.nbytes() for storage in self._outputs)
            self._current[None, "kept output"] = max(self._current[None, "kept output"], kept)

    def backward_ends(self) -> None:
        self._stopwatch.switch(None)
        self._sizes |= self._current
        self._current.clear()
        self.num_passes += 1

    def workload(self) -> Workload:
        """Without what lies outside the passes: fixed memory, the optimizer, and the shape of the loop."""
        engine, sizes = self._engine, self._sizes
        seconds = defaultdict(
            float, {key: total / self.num_passes for key, total in self._stopwatch.compute_seconds().items()}
        )
        transfers = self._stopwatch.transfer_seconds()
        units = [self._traffic(unit, transfers) for unit in engine.units if unit.kind != "block"]
        for block, choice in engine.choices.items():
            unit = engine.structure.unit_of.get(block)
            inputs, linear = sizes[block, "input"], seconds[block, "linear"]
            forward = seconds[block, "forward"] + linear
            units.append(
                replace(
                    self._traffic(unit, transfers) if unit else UnitCost(),
                    forward_seconds=forward,
                    backward_seconds=seconds[block, "backward"],
                    replay_seconds=(seconds[block, "replay"] if choice.recompute == "all" else 0) or forward,
                    cheap_replay_seconds=forward - linear if linear else forward,
                    input_bytes=inputs,
                    cheap_bytes=inputs + sizes[block, "linear"],
                    activation_bytes=inputs + sizes[block, "saved"],
                    transient_bytes=2 * sizes[block, "largest saved"]
                    + (self._copied_gradient_bytes(unit) if unit else 0),
                )
            )
        # A loss's backward holds two more tensors of the logits' size. One outside the model saves its own, in fp32.
        saved, output = sizes[None, "largest saved"], sizes[None, "largest output"]
        tied = [
            member
            for unit in engine.units
            if unit.kind == "root"
            for member in unit.trained()
            if len(member.bindings) > 1
        ]
        return Workload(
            units=_smoothed(units),
            head_forward_seconds=seconds[None, "forward"],
            head_backward_seconds=seconds[None, "backward"],
            head_activation_bytes=sizes[None, "saved"],
            head_transient_bytes=2 * saved if saved >= output else 3 * sizes[None, "largest output in fp32"],
            lingering_bytes=sizes[None, "kept output"]
            + sum(member.shape.numel() * member.dtype.itemsize for member in tied),
            ranks_per_host=engine.transport.route.ranks_per_host,
        )

    def _count(self, block: nn.Module | None, what: str, tensor: torch.Tensor) -> bool:
        """Return whether the tensor's memory is on the device, and new to the meter."""
        if not has_storage(tensor) or tensor.device.type != self._engine.transport.device.type:
            return False
        storage, sizes = tensor.untyped_storage(), self._current
        if storage in self._seen:
            return False
        self._seen.add(storage)
        sizes[block, what] += storage.nbytes()
        for name, size in ((f"largest {what}", storage.nbytes()), (f"largest {what} in fp32", 4 * tensor.numel())):
            sizes[block, name] = max(sizes[block, name], size)
        return True

    def _traffic(self, unit: Unit, transfers: dict[Hashable, list[float]]) -> UnitCost:
        engine, trained = self._engine, unit.trained()
        cost = UnitCost(name=unit.name, kind=unit.kind)
        if trained and not engine.options.offload:
            cost = replace(cost, gradient_shard_bytes=sum(member.shard.nbytes for member in trained))
        if engine.in_place:
            return cost
        gather = statistics.median(transfers["gather", unit.name] or [0.0])
        cost = replace(cost, weight_bytes=unit.weights.layout.size_bytes, gather_seconds=gather)
        forms = unit.gradients(engine.options.reduce_dtype)
        cost = replace(
            cost,
            num_parts=len(forms) or 1,
            part_bytes=max((form.layout.size_bytes for form in forms), default=0),
            gradient_bytes=sum(form.layout.size_bytes for form in forms),
            sum_bytes=sum(form.summed.layout.size_bytes for form in forms),
            reduce_seconds=sum((statistics.median(transfers["reduce", form.name] or [0.0]) for form in forms), 0.0),
            average_seconds=sum((statistics.median(transfers["average", form.name] or [0.0]) for form in forms), 0.0),
        )
        return replace(cost, regather_seconds=gather * _REGATHER_SHARE)

    def _copied_gradient_bytes(self, unit: Unit) -> int:
        """Of the gradients that autograd allocates, rather than writes into a reduce buffer."""
        assert unit.module is not None
        layers = [
            layer.weight for layer in unit.module.modules() if type(layer) is nn.Linear and is_large(layer.weight.shape)
        ]
        direct = set(layers) if self._sizes[unit.module, "linear"] else set()
        return sum(m.shape.numel() * m.dtype.itemsize for m in unit.trained() if m.parameter not in direct)


class _Gauge(Tape):
    """Measures what a tape would hold and spare, and holds nothing."""

    def __init__(self, stopwatch: Stopwatch, sizes: Counter[tuple[Any, str]], block: nn.Module) -> None:
        super().__init__()
        self._stopwatch, self._sizes, self._block = stopwatch, sizes, block

    def record(self, output: torch.Tensor, multiply: Callable[[], object]) -> None:
        label = self._stopwatch.switch((self._block, "linear"))
        multiply()
        self._stopwatch.switch(label)
        self._sizes[self._block, "linear"] += output.nbytes


def _smoothed(units: list[UnitCost]) -> tuple[UnitCost, ...]:
    """Blocks of equal size get their median times, so that the planner does not chase noise."""
    alike = defaultdict(list)
    for unit in units:
        alike[_sizes_of(unit)].append(unit)
    times = [name for name in vars(UnitCost()) if name.endswith("_seconds")]
    medians = {
        key: {name: statistics.median(getattr(unit, name) for unit in group) for name in times}
        for key, group in alike.items()
    }
    return tuple(replace(unit, **medians[_sizes_of(unit)]) for unit in units)


def _sizes_of(unit: UnitCost) -> Hashable:
    return (
        unit.kind,
        unit.weight_bytes,
        unit.gradient_shard_bytes,
        unit.cheap_bytes - unit.input_bytes,
        bool(unit.backward_seconds),
    )
