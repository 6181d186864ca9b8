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
from twinshard.tuning.batches import BatchSize
from twinshard.tuning.envelope import Envelope, Envelopes, Sample, after, merge


class StepProfiler(Observer):
    """Owns the measurements of one step, and the transport's stopwatch, until `finish` returns them.

    Sizes are taken for each batch. Times are averages over the backward passes. It may start late: at any block of a
    forward pass, or while the graphs of forward passes that it has not seen wait for backward.
    """

    def __init__(self, engine: Engine, batch: BatchSize, unseen: Workload | None) -> None:
        """`unseen` bounds the workload of those forward passes."""
        self._engine, self._batch, self._unseen = engine, batch, unseen
        self._is_partial = engine.call_depth > 0
        self._blocks = set(engine.structure.blocks)
        self._stopwatch = engine.transport.stopwatch = Stopwatch(next(iter(engine.transport.streams.values())))
        shards = [local_tensor(parameter) for parameter in engine.structure.params]
        self._counter = ActivationCounter(shards, engine.transport.device.type)  # Since the last backward pass.
        # A saved tensor in the shape of a weight, such as autocast's copy of it, does not grow with the batch.
        self._constants = ActivationCounter(shards, engine.transport.device.type)
        shapes = [tuple(param.shape) for param in engine.structure.params.values()]
        self._weight_shapes = {each for shape in shapes for each in (shape, shape[::-1])}
        self._outputs: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        # For each call that is running: its block, and the stopwatch's label before it.
        self._scopes: list[tuple[nn.Module | None, Hashable]] = [(None, None)] * (engine.call_depth - 1)
        self._envelopes: Envelopes = {}
        self._is_complete = False  # Whether the forward passes of the batch have all returned.
        self._num_passes = 0

    def batch_begins(self, batch: BatchSize, *, adds_to_last: bool) -> None:
        """A forward pass `adds_to_last` if an earlier one still waits for backward. `batch` then includes that."""
        self._batch, self._is_complete = batch, False
        if not adds_to_last:
            self._forget_sizes()

    def call_enters(self, module: nn.Module, arguments: object) -> SavedMatmuls | None:
        if module not in self._blocks or not builds_graph():
            return None
        for tensor in tensors_in(arguments):
            self._counter.count(module, "input", tensor)
        self._counter.raise_to(module, "input", 1)  # No input bytes at all mean that a block has not run.
        return _MatmulTimer(self._stopwatch, self._counter.sizes, module)

    def call_begins(self, module: nn.Module) -> Callable[[torch.Tensor], object] | None:
        block = module if module in self._blocks else self._scopes[-1][0] if self._scopes else None
        work = "replay" if graph_task_id() != -1 else "forward" if torch.is_grad_enabled() else None
        self._scopes.append((block, self._stopwatch.switch((block, work))))
        return partial(self._count_saved, block) if work == "forward" else None

    def call_ends(self, module: nn.Module, output: object) -> None:
        _, label = self._scopes.pop()
        self._stopwatch.switch(label)
        if not self._scopes and builds_graph() and output is not None:  # A call that raises has no output.
            for tensor in tensors_in(output):
                if self._counter.is_new(tensor):
                    self._outputs.add(tensor.untyped_storage())
                    self._counter.count(None, "output", tensor)
            self._is_complete = True
            self._record()

    def backward_reaches(self, block: nn.Module | None) -> None:
        self._stopwatch.switch((block, "backward"))
        if block is not None:  # A loop that keeps only the loss has let go of the logits by now.
            self._counter.raise_to(None, "kept output", sum(storage.nbytes() for storage in self._outputs))

    def backward_ends(self, *, syncing: bool) -> None:
        self._stopwatch.switch(None)
        if self._is_complete and self._counter.sizes[None, "kept output"]:
            self._record()
        self._forget_sizes()
        self._num_passes += 1

    def finish(self) -> Envelopes:
        """The workloads lack what lies outside the passes: the fixed memory, the optimizer, and the loop's shape."""
        self._stopwatch.switch(None)
        self._engine.transport.stopwatch = None
        totals, transfers = self._stopwatch.compute_seconds(), self._stopwatch.transfer_seconds()
        seconds = defaultdict(float, {key: total / max(self._num_passes, 1) for key, total in totals.items()})
        return {
            kind: envelope._replace(workload=self._with_times(envelope.workload, seconds, transfers))
            for kind, envelope in self._envelopes.items()
        }

    def _count_saved(self, block: nn.Module | None, tensor: torch.Tensor) -> None:
        self._counter.count(block, "saved", tensor)
        if not tensor.is_nested and tensor.shape in self._weight_shapes:
            self._constants.count(block, "saved", tensor)

    def _forget_sizes(self) -> None:
        self._counter.sizes.clear()
        self._constants.sizes.clear()
        self._unseen, self._is_partial, self._is_complete = None, False, False

    def _record(self) -> None:
        """The sizes are read now, because the user may freeze or unfreeze parameters before the step is over."""
        batch, workload = self._batch, self._sizes(self._counter.sizes)
        sample = None
        if self._unseen is not None:
            workload = after(self._unseen, workload)
        elif not self._is_partial:
            sample = Sample(batch, workload, self._sizes(self._constants.sizes))
        covered = () if self._is_partial else (batch,)
        self._envelopes = merge(self._envelopes, {batch.kind: Envelope(covered, workload, sample)})

    def _members(self) -> list[tuple[ParamGroup | None, nn.Module | None]]:
        """The group and the block behind each of a workload's groups. A block may have no parameters of its own."""
        structure = self._engine.structure
        outer = [(group, None) for group in structure.groups if group.kind != "block"]
        return [*outer, *((structure.group_of_block.get(block), block) for block in structure.blocks)]

    def _sizes(self, sizes: Counter[tuple[Any, str]]) -> Workload:
        engine, costs = self._engine, []
        for group, block in self._members():
            fields: dict[str, Any] = self._buffer_sizes(group) if group else {}
            if block is not None:
                copied = self._copied_gradient_bytes(group) if group else 0
                fields |= stored_bytes(sizes, block) | {"transient_bytes": 2 * sizes[block, "largest saved"] + copied}
            costs.append(GroupCost(**fields))
        # A loss's backward holds two more tensors of the logits' size. One outside the model saves its own, in fp32.
        saved, output = sizes[None, "largest saved"], sizes[None, "largest output"]
        tied = [p for group in engine.groups if group.kind == "root" for p in group.trained() if len(p.bindings) > 1]
        return Workload(
            groups=tuple(costs),
            head_activation_bytes=sizes[None, "saved"],
            head_transient_bytes=2 * saved if saved >= output else 3 * sizes[None, "largest output in fp32"],
            lingering_bytes=sizes[None, "kept output"] + sum(p.shape.numel() * p.dtype.itemsize for p in tied),
            ranks_per_host=engine.transport.route.ranks_per_host,
            topology=engine.transport.route.topology,
        )

    def _buffer_sizes(self, group: ParamGroup) -> dict[str, Any]:
        engine = self._engine
        shard_bytes = 0 if engine.options.offload else sum(param.shard.nbytes for param in group.trained())
        fields = {"name": group.name, "kind": group.kind, "gradient_shard_bytes": shard_bytes}
        if engine.weights.uses_shards:
            return fields
        buckets = group.grad_buckets(engine.options.reduce_dtype)
        return fields | {
            "weight_bytes": group.weights.layout.size_bytes,
            "num_buckets": buckets[0].num_buckets if buckets else 1,
            "bucket_bytes": max((bucket.layout.size_bytes for bucket in buckets), default=0),
            "gradient_bytes": sum(bucket.layout.size_bytes for bucket in buckets),
            "sum_bytes": sum(bucket.widened.layout.size_bytes for bucket in buckets),
        }

    def _copied_gradient_bytes(self, group: ParamGroup) -> int:
        """The bytes of the gradients that autograd allocates, and that are then copied to a reduce buffer."""
        assert group.block is not None
        if not self._counter.sizes[group.block, "input"]:
            return 0
        direct = set(large_linear_weights(group.block)) if self._counter.sizes[group.block, "linear"] else set()
        return sum(p.shape.numel() * p.dtype.itemsize for p in group.trained() if p.parameter not in direct)

    def _with_times(
        self, workload: Workload, seconds: dict[Hashable, float], transfers: dict[Hashable, list[float]]
    ) -> Workload:
        def link_seconds(kind: str, *payloads: Any) -> float:
            return sum((statistics.median(transfers[kind, each.name] or [0.0]) for each in payloads), 0.0)

        engine, costs = self._engine, []
        for cost, (group, block) in zip(workload.groups, self._members(), strict=True):
            if group is not None and not engine.weights.uses_shards:
                buckets = group.grad_buckets(engine.options.reduce_dtype)
                cost = replace(
                    cost,
                    gather_seconds=link_seconds("gather", group),
                    regather_seconds=link_seconds("regather", group),
                    local_reduce_seconds=link_seconds("local_reduce", *buckets),
                    reduce_seconds=link_seconds("reduce", *buckets),
                    average_seconds=link_seconds("average", *buckets),
                )
            if block is not None:
                forward = seconds[block, "forward"] + seconds[block, "linear"]
                replay = seconds[block, "replay"] if engine.choices[block].recompute == "all" else 0
                cost = replace(
                    cost,
                    forward_seconds=forward,
                    backward_seconds=seconds[block, "backward"],
                    replay_seconds=replay or forward,
                    cheap_replay_seconds=seconds[block, "forward"],
                )
            costs.append(cost)
        forward, backward = seconds[None, "forward"], seconds[None, "backward"]
        return replace(workload, groups=_smoothed(costs), head_forward_seconds=forward, head_backward_seconds=backward)


def builds_graph() -> bool:
    """Whether this is a forward pass with gradients, and not a recomputation within backward."""
    return graph_task_id() == -1 and torch.is_grad_enabled()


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
