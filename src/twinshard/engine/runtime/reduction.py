"""A gradient's way from autograd, through a reduce buffer and a reduce-scatter, to `.grad`."""

from dataclasses import dataclass
from functools import partial

import torch

from twinshard._torch import foreach_add_, foreach_copy_, foreach_div_, graph_task_id, has_gradient_hooks
from twinshard.engine.params.group import Bucket, ShardedParam, sum_dtype
from twinshard.engine.runtime.accumulation import LocalSum
from twinshard.engine.runtime.buffers import BufferView
from twinshard.engine.runtime.engine import Engine
from twinshard.engine.runtime.grad_shards import GradShards
from twinshard.engine.runtime.unsharded import Grads, UnshardedGroup
from twinshard.errors import TwinshardError
from twinshard.plan.buffers import ReduceTarget, is_temporary, reduce_target
from twinshard.plan.operations import Resource
from twinshard.plan.schedule import AllReduce, Finish, ReduceScatter, WriteGrads


@dataclass
class _OpenBuffer:
    """A reduce buffer that one bucket's gradients are being written to."""

    owner: tuple[UnshardedGroup | None, Bucket, int]  # The last is the graph task, since reentrant backwards nest.
    resource: Resource
    view: BufferView
    written: set[int]


class Reduction:
    """Owns the gradients of one backward pass until `end` has made them `.grad`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._executor, self._transport = engine, engine.executor, engine.transport
        self._sync, self._offload = engine.grad_sync, engine.options.offload
        self._local_sums, self._not_all_reduced = engine.accumulation.local_sums, engine.accumulation.not_all_reduced
        self._open: dict[Resource, _OpenBuffer] = {}
        self._shards: list[GradShards] = []
        self._shards_of: dict[tuple[ShardedParam, ...], GradShards] = {}

    @property
    def divisor(self) -> float:
        return self._sync.divisor(self._transport.route.num_ranks, self._transport.num_replicas)

    def slot(self, unsharded: UnshardedGroup, bucket: Bucket, index: int) -> torch.Tensor | None:
        """Where one gradient may be computed in place, which saves copying it, unless something is there already."""
        # The root's gradient is complete only when backward ends. Opening its buffer early would block the head's.
        if self._target(bucket) == "sum" or bucket.kind == "root":
            return None
        buffer = self._open_buffer(unsharded, bucket)
        if index in buffer.written:
            return None
        buffer.written.add(index)
        return buffer.view.tensors[index].data

    def add(self, unsharded: UnshardedGroup | None, bucket: Bucket, grads: Grads) -> None:
        """Start reduce-scattering a bucket's gradients, or add them to this rank's sum for later."""
        if self._target(bucket) != "sum":
            buffer = self._fill(unsharded, bucket, grads)
            self._reduce_scatter(buffer.resource, buffer.view, self._shards_for(bucket), _present(grads))
            return
        resource = _sum_buffer(bucket)
        if resource in self._local_sums and self._local_sums[resource].view.bucket is not bucket.widened:
            self._flush(resource)  # Other parameters are trained now than when that sum began.
        self._executor.run(WriteGrads(bucket.group.number, "sum", bucket.index))
        if resource not in self._local_sums:
            view = self._engine.pool.take(resource, bucket.widened)
            view.memory.zero_()
            self._local_sums[resource] = LocalSum(view, [False] * len(grads))
        total = self._local_sums[resource]
        if present := {index: grad for index, grad in enumerate(grads) if grad is not None}:
            foreach_add_([total.view.tensors[index] for index in present], list(present.values()))
        for index in present:
            total.used[index] = True
        if self._sync.reduce_scatter and bucket.group.kind != "norms":  # The norms wait for the end of the pass.
            self._flush(resource)

    def reduce_now(self, unsharded: UnshardedGroup | None, bucket: Bucket, grads: Grads, *, is_returned: bool) -> Grads:
        """Return finished gradient shards, for autograd to pass to hooks or to the caller of `autograd.grad`."""
        buffer = self._fill(unsharded, bucket, grads)
        shards = GradShards(bucket, self._transport.device, adopt=False, offload=self._offload)
        self._reduce_scatter(buffer.resource, buffer.view, shards, _present(grads), all_reduce=True)
        self._finish([shards], agree=True)
        # A rank that only stands in has no caller to hand its shards to, and no graph to order its hooks by.
        if any(shards.used):
            label, transport = "return gradients", self._transport
            roles = [unsharded is None, unsharded is not None]
            if all(transport.agree_among_replicas(label, transport.agree(label, roles)())):
                action = "torch.autograd.grad cannot return" if is_returned else "A gradient hook cannot be given"
                raise TwinshardError(
                    f"{action} the gradient of {bucket.group.name}, which some ranks ran and others skipped or "
                    "ran in another order. Read or change `.grad` after backward() instead."
                )
        return shards.results()

    def end(self, *, failed: bool) -> None:
        """Send what is still due, wait for all of it, divide, and set `.grad`. A failed pass sends nothing more."""
        reduced = {param for shards in self._shards for param in shards.bucket.params}
        summed = [param for total in self._local_sums.values() for param in total.view.bucket.params]
        placeholders = {param for param in summed if param.parameter.grad is None and param not in reduced}
        for resource, total in list(self._local_sums.items()):
            is_norms = total.view.bucket.group.kind == "norms"
            if failed and is_norms:
                del self._local_sums[resource]
            elif not failed and (self._sync.reduce_scatter or is_norms):
                self._flush(resource)
            else:  # The user needs a `.grad` to clear, or we could not tell when to discard the sum.
                self._shards_for(total.view.bucket, zeroed=True).note_used(total.used)
        if self._all_reduces and not failed:
            for bucket in list(self._not_all_reduced.values()):
                self._all_reduce(self._shards_for(bucket, zeroed=True))
        self._finish(self._shards, agree=not failed)
        for shards in self._shards:
            shards.publish()
        self._engine.accumulation.remember_grads(placeholders)

    @property
    def _all_reduces(self) -> bool:
        return self._sync.reduce_scatter and self._sync.all_reduce

    def _target(self, bucket: Bucket) -> ReduceTarget:
        engine, group = self._engine, bucket.group
        begins_sum = not self._sync.reduce_scatter and group.number in engine.accumulating
        accumulates = begins_sum or _sum_buffer(bucket) in self._local_sums
        return reduce_target(bucket.kind, bucket.num_buckets, frugal=engine.plan.frugal, accumulates=accumulates)

    def _open_buffer(self, unsharded: UnshardedGroup | None, bucket: Bucket) -> _OpenBuffer:
        owner = (unsharded, bucket, graph_task_id())
        for buffer in self._open.values():
            if buffer.owner == owner:
                return buffer
        # `reduce_now` cannot use a local sum, which is the norms' only buffer, so they borrow the root's.
        kind = "root" if bucket.kind == "norms" else bucket.kind
        target = reduce_target(kind, bucket.num_buckets, frugal=self._engine.plan.frugal)
        (operation,) = self._executor.run(WriteGrads(bucket.group.number, target, bucket.buffer_number))
        resource = operation.buffer
        assert resource is not None
        # If another bucket had this buffer open, its gradients now alias the old memory, and so keep it.
        self._open[resource] = _OpenBuffer(owner, resource, self._engine.pool.take(resource, bucket), set())
        return self._open[resource]

    def _fill(self, unsharded: UnshardedGroup | None, bucket: Bucket, grads: Grads) -> _OpenBuffer:
        """Copy in the gradients that were not computed in place."""
        buffer = self._open.pop(self._open_buffer(unsharded, bucket).resource)
        slots, sources = [], []
        for slot, grad in zip(buffer.view.tensors, grads, strict=True):
            if grad is None:
                slot.zero_()  # It still holds another group's gradient.
            elif not grad.is_set_to(slot):
                slots.append(slot)
                sources.append(grad if grad.ndim else grad.expand_as(slot))
        foreach_copy_(slots, sources)
        return buffer

    def _shards_for(self, bucket: Bucket, *, zeroed: bool = False) -> GradShards:
        """The communication stream cannot add into host memory, so with offload each reduce-scatter gets its own."""
        if self._offload or bucket.params not in self._shards_of:
            # A hook must find the whole `.grad` in place, also after a stand-in for a step from before it was added.
            adopt = zeroed or not has_gradient_hooks(param.parameter for param in bucket.params)
            shards = GradShards(bucket, self._transport.device, adopt=adopt, offload=self._offload, zeroed=zeroed)
            self._shards_of[bucket.params] = shards
            self._shards.append(shards)
        return self._shards_of[bucket.params]

    def _flush(self, resource: Resource) -> None:
        total = self._local_sums.pop(resource)
        self._reduce_scatter(resource, total.view, self._shards_for(total.view.bucket), total.used)

    def _reduce_scatter(
        self, resource: Resource, view: BufferView, shards: GradShards, used: list[bool], *, all_reduce: bool = False
    ) -> None:
        bucket, transport = view.bucket, self._transport
        dtype = sum_dtype(bucket.dtypes[0])
        total, then = shards.destination(bucket, partial(transport.scratch, lane=resource.lane), self.divisor)
        # fp16 would overflow in a host's partial sum, and wider gradients would lose bits.
        narrow = self._engine.options.reduce_dtype == torch.bfloat16 and dtype == torch.float32
        message = view.message(transport, resource)
        start = partial(
            transport.reduce_scatter,
            bucket.name,
            message,
            total,
            partial_dtype=torch.bfloat16 if narrow else dtype,
            then=then,
        )
        self._executor.run(ReduceScatter(bucket.group.number, resource), start)
        shards.note_used(used)
        if is_temporary(resource.kind, frugal=self._engine.plan.frugal):
            self._engine.pool.free(resource.__eq__)
        if transport.num_replicas > 1:
            self._not_all_reduced[bucket.params] = bucket
            if self._all_reduces or all_reduce or self._offload:
                self._all_reduce(shards)

    def _all_reduce(self, shards: GradShards) -> None:
        """Average over HSDP's replicas. Earlier passes' averages in `.grad` are equal on all, and so do not change."""
        bucket = shards.bucket
        del self._not_all_reduced[bucket.params]
        start = partial(self._transport.all_reduce, bucket.name, shards.shards, sum_dtype(bucket.dtypes[0]))
        self._executor.run(AllReduce(bucket.group.number), start)

    def _finish(self, all_shards: list[GradShards], *, agree: bool) -> None:
        """Wait for the collectives, learn which gradients any rank has, and divide.

        Replicas agree under `no_sync()` too. One without a `.grad` would later all-reduce a sum that is not divided
        yet with the others' divided ones.
        """
        flags = [used for shards in all_shards for used in shards.used]
        result = self._transport.agree("end backward", flags) if agree else None
        self._executor.run(Finish())
        if self._offload:
            self._transport.drain()  # The host is about to read gradients that are still on their way to it.
        if undivided := [shards.undivided for shards in all_shards if shards.undivided is not None]:
            foreach_div_(undivided, self.divisor)
        if result is not None:
            anywhere = iter(self._transport.agree_among_replicas("end backward", result()))
            for shards in all_shards:
                shards.used = [next(anywhere) or self._sync.zero_unused for _ in shards.used]


def _present(grads: Grads) -> list[bool]:
    return [grad is not None for grad in grads]


def _sum_buffer(bucket: Bucket) -> Resource:
    return Resource("sum", bucket.group.number, bucket.index)
