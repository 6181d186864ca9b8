"""One backward pass. Autograd drives it: it asks for weights when it reads a saved tensor, and hands over gradients."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from threading import get_ident
from typing import Any, Self, cast

import torch
from torch.distributed.tensor import DTensor

from twinshard._torch import (
    backward_has_inputs,
    call_after_backward,
    graph_task_id,
    has_gradient_hooks,
    make_dtensor,
    profiler_range,
    spec_of,
    uncompiled,
    unshared_gradient_references,
    will_accumulate,
)
from twinshard.engine.params.group import Bucket, ShardedParam
from twinshard.engine.runtime.engine import Engine
from twinshard.engine.runtime.guard import refuse_second_thread
from twinshard.engine.runtime.reduction import Reduction
from twinshard.engine.runtime.unsharded import GradientSink, Grads, UnshardedGroup
from twinshard.errors import RankMismatchError, TwinshardError
from twinshard.plan.schedule import GroupSet
from twinshard.plan.script import Step, StepKind


def gradient_sink(engine: Engine) -> Callable[[], GradientSink]:
    """How the autograd nodes that are made now will find their backward pass."""
    return partial(BackwardPass.running, engine, engine.thread)


@uncompiled(callees=True)
def unshard_for_backward(engine: Engine, thread: int, groups: GroupSet) -> None:
    """Backward is about to run a node that a forward on `thread` made while `groups` were unsharded."""
    if graph_task_id() != -1 and not (groups <= engine.weights.in_use and thread == engine.thread):
        BackwardPass.running(engine, thread).unshard(groups)


class BackwardPass:
    """Owns the groups that backward has unsharded, and the pass's gradients.

    It lives from the first node that reaches the model until autograd's final callback. Under reentrant checkpointing
    the outermost backward makes the pass, and the nested ones join it.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._reduction, self.task = engine, Reduction(engine), graph_task_id()
        self._unsharded: GroupSet = frozenset()
        # Passes that differ in these ways take different steps, and would otherwise stand in for each other's.
        kind = f"backward{' to chosen inputs' * backward_has_inputs()} ({engine.forward_checksum:08x})"
        self.lockstep = engine.backward_scripts.begin(kind, partial(_stand_in, engine, self._reduction))
        self._last_reduced: dict[tuple[UnshardedGroup, int], int] = {}  # A bucket's index, for each graph task.

    @classmethod
    def running(cls, engine: Engine, thread: int | None) -> Self:
        """The engine's backward pass, which begins now if there is none. `thread` made the node that asks."""
        if engine.backward is None:
            cls(engine).begin(engine.thread if thread is None else thread)
        running = cast(Self, engine.backward)
        if thread not in (None, engine.thread) and graph_task_id() != running.task:
            refuse_second_thread()
        return running

    def unshard(self, groups: GroupSet) -> None:
        """Reshard what the last node needed and this one does not, and unshard the rest of `groups`."""
        engine = self._engine
        if not groups <= engine.weights.in_use:
            self._reshard(self._unsharded - groups)
            block = engine.groups[max(groups)].block  # Blocks come last among the groups, and inner after outer.
            engine.weights.unshard(
                groups - self._unsharded, gradient_sink(engine), self.lockstep, prefetch=block is not None
            )
            self._unsharded = groups
            engine.observer.backward_reaches(block)

    def slot(self, unsharded: UnshardedGroup, param: ShardedParam, dtype: torch.dtype) -> torch.Tensor | None:
        """The place in a reduce buffer where a parameter's gradient can be computed, if there is one."""
        bucket = next(bucket for bucket in unsharded.buckets if param in bucket.params)
        if unsharded.uses_shards or bucket.dtypes[0] != dtype or torch.is_grad_enabled():
            return None
        return self._reduction.slot(unsharded, bucket, bucket.params.index(param))

    def receive(
        self, unsharded: UnshardedGroup, bucket: Bucket, grads: Grads, leaves: Sequence[Any], references: Sequence[Any]
    ) -> Grads:
        """Take a bucket's unsharded gradients. Return the shards that autograd must accumulate itself, if any.

        `leaves` are the parameters' AccumulateGrad nodes. On a lone rank, `references` count each gradient's holders.
        """
        group, grads = (
            bucket.group,
            [grad.to_dense() if grad is not None and grad.is_sparse else grad for grad in grads],
        )
        if torch.is_grad_enabled():
            raise TwinshardError(
                f"The gradients of {group.name} cannot be differentiated again, because they are summed over "
                "ranks. Use create_graph=True only for gradients of inputs, through torch.autograd.grad."
            )
        if unsharded.uses_shards:
            return self._as_shards(bucket, grads, references)
        if group.kind == "block" and bucket.index == 0 and group.number in self._unsharded:  # The block is done.
            self._reshard(frozenset({group.number}))
            self._engine.observer.backward_reaches(None)
        # Buckets go from last to first on every rank, also on one whose graph does not reach the last.
        key = (unsharded, graph_task_id())
        for skipped in reversed(unsharded.buckets[bucket.index + 1 : self._last_reduced.get(key)]):
            self.lockstep.reach(Step("reduce-scatter", (group.number,), bucket=skipped.index))
            self._reduction.add(unsharded, skipped, [None] * len(skipped.params))
        self._last_reduced[key] = bucket.index

        wanted = [will_accumulate(leaf) for leaf in leaves]
        grads = [None if wants is False else grad for grad, wants in zip(grads, wanted, strict=True)]
        # `autograd.grad` and gradient hooks need the finished shards now. Otherwise nothing waits until `end`.
        kind: StepKind = "reduce-scatter"
        if None in wanted or has_gradient_hooks(param.parameter for param in bucket.params):
            kind = "reduce-scatter for the caller" if None in wanted else "reduce-scatter for hooks"
        self.lockstep.reach(Step(kind, (group.number,), bucket=bucket.index))
        if kind != "reduce-scatter":
            return self._reduction.reduce_now(unsharded, bucket, grads, is_returned=None in wanted)
        self._reduction.add(unsharded, bucket, grads)
        return [None] * len(grads)

    @uncompiled(callees=True)
    def end(self, *, failed: bool, late: bool = False) -> None:
        """Reshard, set `.grad`, and leave the engine idle. Only the first call does anything.

        A pass ends `late` if its caller may have seen the error already. A `zero_grad()` since then has missed the
        gradients that the pass holds, so all of them are discarded.
        """
        engine = self._engine
        if engine.backward is not self:
            return
        try:
            self._reshard(self._unsharded & frozenset(engine.weights.unsharded))
            engine.observer.backward_reaches(None)
            # A failed pass is already raising its own error.
            with profiler_range("end", "backward"), suppress(RankMismatchError) if failed else nullcontext():
                if not failed:
                    self.lockstep.end()
                self._reduction.end(failed=failed)
        except BaseException:
            failed = True
            raise
        finally:
            engine.backward = None
            try:
                if late:
                    self._discard_gradients()
                if failed and engine.guard.forward_thread is None:
                    engine.reset()
            finally:
                engine.guard.backward_thread = None
        engine.weights.order.visit(None, backward=True)
        if engine.is_idle:
            engine.executor.shrink_to_two_buffers()
            if not engine.structure.blocks:  # Its buffers hold the whole model, which is not ours to keep.
                engine.free_memory()
        engine.observer.backward_ends(syncing=engine.grad_sync.reduce_scatter)

    def begin(self, thread: int) -> None:
        engine = self._engine
        engine.guard.begin_backward()
        self._end_with_autograd(thread)
        engine.backward, engine.thread, engine.forward_checksum = self, thread, 0
        engine.weights.reshard_user_groups()
        engine.accumulation.discard_cleared_sums(engine.checker)
        engine.observer.backward_reaches(None)
        if not engine.weights.uses_shards:
            try:
                engine.checker.before_backward(engine.weights.in_use)
            except TwinshardError:
                engine.accumulation.local_sums.clear()  # They may belong to gradients that the user has edited.
                raise

    def _end_with_autograd(self, caller: int) -> None:
        """Autograd calls us back after a backward that succeeds, and drops the callback after one that fails.

        The caller's thread drops it before it raises. A device's thread may outlast that, if only rarely.
        """
        succeed = partial(self.end, failed=False)
        weakref.finalize(succeed, lambda: self.end(failed=True, late=get_ident() != caller)).atexit = False
        call_after_backward(succeed)

    def _discard_gradients(self) -> None:
        self._engine.accumulation.local_sums.clear()
        self._engine.accumulation.not_all_reduced.clear()
        for param in self._engine.structure.params.values():
            param.parameter.grad = None

    def _reshard(self, groups: GroupSet) -> None:
        self._unsharded -= groups
        self._engine.weights.reshard(groups)

    def _as_shards(self, bucket: Bucket, grads: Grads, references: Sequence[Any]) -> Grads:
        """A lone rank's gradients become `.grad` as they are, unless something else holds their memory too."""
        divisor, unshared = self._reduction.divisor, unshared_gradient_references(bucket.params[0].shard.device)
        shards: list[DTensor | None] = []
        for param, grad, counts in zip(bucket.params, grads, references, strict=True):
            if grad is not None and (divisor != 1 or counts not in unshared):
                grad = grad / divisor
            shards.append(None if grad is None else make_dtensor(grad.contiguous(), spec_of(param.parameter)))
        return shards


def _stand_in(engine: Engine, reduction: Reduction, step: Step) -> None:
    """Take part in the collectives of a step that this rank's graph does not have."""
    if step.kind == "all-gather":
        return engine.weights.all_gather(step, backward=True)
    buckets = engine.groups[step.groups[0]].grad_buckets(engine.options.reduce_dtype)
    if step.bucket >= len(buckets):  # Its parameters have been frozen since the script was learned.
        return None
    bucket = buckets[step.bucket]
    if step.kind == "reduce-scatter":
        return reduction.add(None, bucket, [None] * len(bucket.params))
    is_returned = step.kind == "reduce-scatter for the caller"
    reduction.reduce_now(None, bucket, [None] * len(bucket.params), is_returned=is_returned)
