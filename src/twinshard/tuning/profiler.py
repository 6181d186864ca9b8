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

from twinshard._torch import graph_task_id, local_tensor
from twinshard.comm.stopwatch import Stopwatch
from twinshard.engine.params.group import ParamGroup
from twinshard.engine.runtime.engine import Engine
from twinshard.engine.runtime.linear import SavedMatmuls
from twinshard.engine.runtime.observer import Observer
from twinshard.engine.runtime.recompute import tensors_in
from twinshard.plan.workload import GroupCost, Workload
from twinshard.tuning.activations import ActivationCounter, large_linear_weights, stored_bytes

# The time of an all-gather within the host, as a share of a whole one. It is assumed, because the plan that is
# measured keeps no host-local copies.
_REGATHER_SHARE = 0.2


class StepProfiler(Observer):
    """Owns the measurements of one step, and the transport's stopwatch until `stop`. `workload` is valid after that.

    A size is the most that waited for any one backward pass. A time is the average over the backward passes.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._blocks = set(engine.structure.blocks)
        self._stopwatch = engine.transport.stopwatch = Stopwatch(engine.transport.stream)
        shards = [local_tensor(parameter) for parameter in engine.structure.params]
        self._counter = ActivationCounter(shards, engine.transport.device.type)  # Since the last backward pass.
        self._sizes: Counter[tuple[nn.Module | None, str]] = Counter()
        self._outputs: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._scopes: list[tuple[nn.Module | None, Hashable]] = []  # Each running call's block, and the label before.
        self.num_passes = 0

    def stop(self) -> None:
        self._stopwatch.switch(None)
        self._engine.transport.stopwatch = None

    def forget_dropped_graphs(self) -> None:
        self._counter.sizes.clear()

    def call_enters(self, module: nn.Module, arguments: object) -> SavedMatmuls | None:
        if module not in self._blocks or graph_task_id() != -1 or not torch.is_grad_enabled():
            return None
        for tensor in tensors_in(arguments):
            self._counter.count(module, "input", tensor)
        return _MatmulTimer(self._stopwatch, self._counter.sizes, module)

    def call_begins(self, module: nn.Module) -> Callable[[torch.Tensor], object] | None:
        block = module if module in self._blocks else self._scopes[-1][0] if self._scopes else None
        work = "replay" if graph_task_id() != -1 else "forward" if torch.is_grad_enabled() else None
        self._scopes.append((block, self._stopwatch.switch((block, work))))
        return partial(self._counter.count, block, "saved") if work == "forward" else None

    def call_ends(self, module: nn.Module, output: object) -> None:
        _, label = self._scopes.pop()
        if not self._scopes and graph_task_id() == -1 and torch.is_grad_enabled():
            for tensor in tensors_in(output):
                if self._counter.is_new(tensor):
                    self._outputs.add(tensor.untyped_storage())
                    self._counter.count(None, "output", tensor)
        self._stopwatch.switch(label)

    def backward_reaches(self, block: nn.Module | None) -> None:
        self._stopwatch.switch((block, "backward"))
        if block is not None:  # A loop that keeps only the loss has let go of the logits by now.
            self._counter.raise_to(None, "kept output", sum(storage.nbytes() for storage in self._outputs))

    def backward_ends(self, *, syncing: bool) -> None:
        self._stopwatch.switch(None)
        self._sizes |= self._counter.sizes
        self._counter.sizes.clear()
        self.num_passes += 1

    def workload(self) -> Workload:
        """It lacks what lies outside the passes: the fixed memory, the optimizer, and the shape of the loop."""
        engine, sizes = self._engine, self._sizes
        seconds = defaultdict(
            float, {key: total / self.num_passes for key, total in self._stopwatch.compute_seconds().items()}
        )
        transfers = self._stopwatch.transfer_seconds()
        groups = [self._traffic(group, transfers) for group in engine.groups if group.kind != "block"]
        for block, choice in engine.choices.items():
            group = engine.structure.group_of_block.get(block)
            linear = seconds[block, "linear"]
            forward = seconds[block, "forward"] + linear
            groups.append(
                replace(
                    self._traffic(group, transfers) if group else GroupCost(),
                    forward_seconds=forward,
                    backward_seconds=seconds[block, "backward"],
                    replay_seconds=(seconds[block, "replay"] if choice.recompute == "all" else 0) or forward,
                    cheap_replay_seconds=forward - linear if linear else forward,
                    transient_bytes=2 * sizes[block, "largest saved"]
                    + (self._copied_gradient_bytes(group) if group else 0),
                    **stored_bytes(sizes, block),  # type: ignore[arg-type]
                )
            )
        # A loss's backward holds two more tensors of the logits' size. One outside the model saves its own, in fp32.
        saved, output = sizes[None, "largest saved"], sizes[None, "largest output"]
        tied = [p for group in engine.groups if group.kind == "root" for p in group.trained() if len(p.bindings) > 1]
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

    def _traffic(self, group: ParamGroup, transfers: dict[Hashable, list[float]]) -> GroupCost:
        engine, trained = self._engine, group.trained()
        cost = GroupCost(name=group.name, kind=group.kind)
        if trained and not engine.options.offload:
            cost = replace(cost, gradient_shard_bytes=sum(param.shard.nbytes for param in trained))
        if engine.weights.uses_shards:
            return cost

        def seconds(kind: str, *payloads: Any) -> float:
            return sum((statistics.median(transfers[kind, each.name] or [0.0]) for each in payloads), 0.0)

        buckets = group.grad_buckets(engine.options.reduce_dtype)
        return replace(
            cost,
            weight_bytes=group.weights.layout.size_bytes,
            num_buckets=len(buckets) or 1,
            bucket_bytes=max((bucket.layout.size_bytes for bucket in buckets), default=0),
            gradient_bytes=sum(bucket.layout.size_bytes for bucket in buckets),
            sum_bytes=sum(bucket.widened.layout.size_bytes for bucket in buckets),
            gather_seconds=seconds("gather", group),
            regather_seconds=seconds("gather", group) * _REGATHER_SHARE,
            reduce_seconds=seconds("reduce", *buckets),
            average_seconds=seconds("average", *buckets),
        )

    def _copied_gradient_bytes(self, group: ParamGroup) -> int:
        """The bytes of the gradients that autograd allocates, and that are then copied to a reduce buffer."""
        assert group.block is not None
        direct = set(large_linear_weights(group.block)) if self._sizes[group.block, "linear"] else set()
        return sum(p.shape.numel() * p.dtype.itemsize for p in group.trained() if p.parameter not in direct)


class _MatmulTimer(SavedMatmuls):
    """Measures what saving the matmul outputs of a block would cost in memory, and spare in time. It saves none."""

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
        key: {name: statistics.median(getattr(group, name) for group in same) for name in times}
        for key, same in alike.items()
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
