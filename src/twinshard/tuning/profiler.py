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

from twinshard._torch import graph_task_id, has_storage, local_tensor
from twinshard.comm.stopwatch import Stopwatch
from twinshard.engine.params.group import ParamGroup
from twinshard.engine.runtime.engine import Engine
from twinshard.engine.runtime.linear import SavedMatmuls, is_large
from twinshard.engine.runtime.observer import Observer
from twinshard.engine.runtime.recompute import tensors_in
from twinshard.plan.workload import GroupCost, Workload

# No plan that is measured has host-local copies, so this is assumed: links within a host are several times faster.
_REGATHER_SHARE = 0.2


class StepProfiler(Observer):
    """Sizes are the most that any one backward pass had to undo. Times are averages over the backward passes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._blocks = set(engine.structure.blocks)
        self._stopwatch = engine.transport.stopwatch = Stopwatch(engine.transport.stream)
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._seen.update(local_tensor(param.parameter).untyped_storage() for param in engine.structure.params.values())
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

    def call_enters(self, module: nn.Module, arguments: object) -> SavedMatmuls | None:
        if module not in self._blocks or graph_task_id() != -1 or not torch.is_grad_enabled():
            return None
        for tensor in tensors_in(arguments):
            self._count(module, "input", tensor)
        return _MatmulTimer(self._stopwatch, self._current, module)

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

    def backward_reaches(self, block: nn.Module | None) -> None:
        self._stopwatch.switch((block, "backward"))
        if block is not None and self._outputs:  # a loop that keeps only the loss has let go of the logits by now
            kept = sum(storage.nbytes() for storage in self._outputs)
            self._current[None, "kept output"] = max(self._current[None, "kept output"], kept)

    def backward_ends(self, *, syncing: bool) -> None:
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
        groups = [self._traffic(group, transfers) for group in engine.groups if group.kind != "block"]
        for block, choice in engine.choices.items():
            group = engine.structure.group_of_block.get(block)
            inputs, linear = sizes[block, "input"], seconds[block, "linear"]
            forward = seconds[block, "forward"] + linear
            groups.append(
                replace(
                    self._traffic(group, transfers) if group else GroupCost(),
                    forward_seconds=forward,
                    backward_seconds=seconds[block, "backward"],
                    replay_seconds=(seconds[block, "replay"] if choice.recompute == "all" else 0) or forward,
                    cheap_replay_seconds=forward - linear if linear else forward,
                    input_bytes=inputs,
                    cheap_bytes=inputs + sizes[block, "linear"],
                    activation_bytes=inputs + sizes[block, "saved"],
                    transient_bytes=2 * sizes[block, "largest saved"]
                    + (self._copied_gradient_bytes(group) if group else 0),
                )
            )
        # A loss's backward holds two more tensors of the logits' size. One outside the model saves its own, in fp32.
        saved, output = sizes[None, "largest saved"], sizes[None, "largest output"]
        tied = [
            param
            for group in engine.groups
            if group.kind == "root"
            for param in group.trained()
            if len(param.bindings) > 1
        ]
        return Workload(
            groups=_smoothed(groups),
            head_forward_seconds=seconds[None, "forward"],
            head_backward_seconds=seconds[None, "backward"],
            head_activation_bytes=sizes[None, "saved"],
            head_transient_bytes=2 * saved if saved >= output else 3 * sizes[None, "largest output in fp32"],
            lingering_bytes=sizes[None, "kept output"]
            + sum(param.shape.numel() * param.dtype.itemsize for param in tied),
            ranks_per_host=engine.transport.route.ranks_per_host,
        )

    def _count(self, block: nn.Module | None, what: str, tensor: torch.Tensor) -> bool:
        """Return whether the tensor's memory is on the device, and new to the profiler."""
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

    def _traffic(self, group: ParamGroup, transfers: dict[Hashable, list[float]]) -> GroupCost:
        engine, trained = self._engine, group.trained()
        cost = GroupCost(name=group.name, kind=group.kind)
        if trained and not engine.options.offload:
            cost = replace(cost, gradient_shard_bytes=sum(param.shard.nbytes for param in trained))
        if engine.weights.uses_shards:
            return cost
        gather = statistics.median(transfers["gather", group.name] or [0.0])
        cost = replace(cost, weight_bytes=group.weights.layout.size_bytes, gather_seconds=gather)
        buckets = group.grad_buckets(engine.options.reduce_dtype)
        cost = replace(
            cost,
            num_buckets=len(buckets) or 1,
            bucket_bytes=max((bucket.layout.size_bytes for bucket in buckets), default=0),
            gradient_bytes=sum(bucket.layout.size_bytes for bucket in buckets),
            sum_bytes=sum(bucket.widened.layout.size_bytes for bucket in buckets),
            reduce_seconds=sum(
                (statistics.median(transfers["reduce", bucket.name] or [0.0]) for bucket in buckets), 0.0
            ),
            average_seconds=sum(
                (statistics.median(transfers["average", bucket.name] or [0.0]) for bucket in buckets), 0.0
            ),
        )
        return replace(cost, regather_seconds=gather * _REGATHER_SHARE)

    def _copied_gradient_bytes(self, group: ParamGroup) -> int:
        """Of the gradients that autograd allocates, rather than writes into a reduce buffer."""
        assert group.block is not None
        layers = [
            layer.weight for layer in group.block.modules() if type(layer) is nn.Linear and is_large(layer.weight.shape)
        ]
        direct = set(layers) if self._sizes[group.block, "linear"] else set()
        return sum(m.shape.numel() * m.dtype.itemsize for m in group.trained() if m.parameter not in direct)


class _MatmulTimer(SavedMatmuls):
    """Measures what saved products would hold and spare, and holds nothing."""

    def __init__(self, stopwatch: Stopwatch, sizes: Counter[tuple[Any, str]], block: nn.Module) -> None:
        super().__init__()
        self._stopwatch, self._sizes, self._block = stopwatch, sizes, block

    def record(self, output: torch.Tensor, multiply: Callable[[], object]) -> None:
        label = self._stopwatch.switch((self._block, "linear"))
        multiply()
        self._stopwatch.switch(label)
        self._sizes[self._block, "linear"] += output.nbytes


def _smoothed(groups: list[GroupCost]) -> tuple[GroupCost, ...]:
    """Blocks of equal size get their median times, so that the planner does not chase noise."""
    alike = defaultdict(list)
    for group in groups:
        alike[_sizes_of(group)].append(group)
    times = [name for name in vars(GroupCost()) if name.endswith("_seconds")]
    medians = {
        key: {name: statistics.median(getattr(group, name) for group in group) for name in times}
        for key, group in alike.items()
    }
    return tuple(replace(group, **medians[_sizes_of(group)]) for group in groups)


def _sizes_of(group: GroupCost) -> Hashable:
    return (
        group.kind,
        group.weight_bytes,
        group.gradient_shard_bytes,
        group.cheap_bytes - group.input_bytes,
        bool(group.backward_seconds),
    )
