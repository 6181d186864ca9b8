"""An unsharded group: its weights stand in the modules, tied to the autograd nodes that take their gradients."""

from collections.abc import Callable, Container, Sequence
from typing import Any, Protocol

import torch
from torch.distributed.tensor import DTensor

from twinshard._torch import gradient_references, run_when_ready, version_of
from twinshard.engine.params.extension import inner_tensors, is_wrapper
from twinshard.engine.params.group import Bucket, ParamGroup, ShardedParam
from twinshard.engine.params.shards import Binding
from twinshard.engine.runtime.buffers import BufferView

Grads = Sequence[torch.Tensor | None]


class GradientSink(Protocol):
    """What the autograd nodes need of the running `BackwardPass`."""

    def slot(self, unsharded: "UnshardedGroup", param: ShardedParam, dtype: torch.dtype) -> torch.Tensor | None: ...

    def receive(
        self,
        unsharded: "UnshardedGroup",
        bucket: Bucket,
        grads: Grads,
        leaves: Sequence[Any],
        references: Sequence[Any],
    ) -> Grads: ...


class UnshardedGroup:
    """One unshard of a group. Its weights are valid from its construction until `reshard`.

    The autograd graph keeps it alive for longer, so after `reshard` it holds no weights: they would pin their buffer.
    """

    def __init__(
        self, group: ParamGroup, view: BufferView | None, buckets: Sequence[Bucket], sink: Callable[[], GradientSink]
    ) -> None:
        """Without a `view`, the shards of a lone rank are the weights. `buckets` are those of the gradients."""
        self.group, self.view, self.buckets, self.sink = group, view, buckets, sink
        self.num_users = 0
        self.uses_shards = view is None
        if view is None:
            self.weights = {param: param.shard.detach() for param in group.params}
        else:
            # `.data` gives each weight a version counter of its own, which all-gathers into the buffer do not bump.
            self.weights = {param: tensor.data for param, tensor in zip(group.params, view.tensors, strict=True)}
        # The memory of each weight that an all-gather extension has made, within the buffer or outside it.
        self.inner_storages: dict[ShardedParam, list[torch.UntypedStorage]] = {}
        for param in group.params if group.has_extensions else ():
            if param.extension:
                weight = param.extension.post_all_gather(param.shard, self.weights[param], param.dtype)
                self.weights[param] = weight.data
                self.inner_storages[param] = [
                    each.untyped_storage() for each in inner_tensors(weight) if not is_wrapper(each)
                ]
        self._installed: list[torch.Tensor] = []
        with torch.enable_grad():  # A model may switch gradients back on inside its forward.
            token = None
            for bucket in buckets:
                token, *outputs = _Unshard.apply(self, bucket, token, *[param.parameter for param in bucket.params])
                self.weights.update(zip(bucket.params, outputs, strict=True))
                # Autograd runs the newest ready node first, so this early one would wait for the rest of its block, or
                # of the model. With priority, its reduce-scatter starts as soon as its gradients exist.
                if bucket.index or group.kind == "head":
                    run_when_ready(token.grad_fn)
            for param, weight in self.weights.items():
                if param.tensor_parallel:
                    shape, stride = param.parameter.shape, param.parameter.stride()
                    weight = DTensor.from_local(weight, *param.tensor_parallel, shape=shape, stride=stride)
                self._installed.append(weight)
        for param, weight in zip(group.params, self._installed, strict=True):
            for table, key in param.bindings:
                table[key] = weight

    def moved(self) -> dict[ShardedParam, tuple[torch.Tensor, torch.Tensor]]:
        """The weights that were pointed at other memory, by `.data =` or by cuDNN's RNNs, each with its original."""
        originals = self.view.tensors if self.view else ()
        pairs = zip(self.weights.items(), originals, strict=False)
        return {
            param: (now, before)
            for (param, now), before in pairs
            if not param.extension and now.data_ptr() != before.data_ptr()
        }

    def reshard(self, moved: Container[ShardedParam], repair: Callable[[Binding, object], bool]) -> ShardedParam | None:
        """Put the shards back. Return a parameter whose copy torch saw written or replaced, since that is now lost.

        `repair` is shown each binding that no longer has its weight, and says whether that was harmless.
        """
        edited = None
        for (param, weight), installed in zip(self.weights.items(), self._installed, strict=True):
            is_written = not self.uses_shards and version_of(weight) > 0 and param not in moved
            for table, key in param.bindings:
                if table.get(key) is not installed:
                    is_written = not repair((table, key), installed)
                table[key] = param.parameter
            edited = param if is_written else edited
        self.weights, self._installed, self.inner_storages, self.view = {}, [], {}, None
        return edited


class _Unshard(torch.autograd.Function):
    """From the shards of one bucket to its unsharded weights. Its backward runs once all their gradients are there.

    That takes the place of FSDP's post-backward hook. It usually returns None for every shard, because the pass sets
    `.grad` itself when it ends. An empty token ties each bucket to the one before it, so that all ranks reduce-scatter
    them in the same order.
    """

    @staticmethod
    def forward(
        ctx: Any, unsharded: UnshardedGroup, bucket: Bucket, token: object, *parameters: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.unsharded, ctx.bucket = unsharded, bucket
        ctx.set_materialize_grads(False)
        weights = [unsharded.weights[param] for param in bucket.params]
        return torch.empty(0, dtype=weights[0].dtype, device=weights[0].device), *weights

    @staticmethod
    def backward(ctx: Any, token: None, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        references = gradient_references(grads) if ctx.unsharded.uses_shards else ()
        leaves = [node for node, _ in ctx.next_functions[-len(grads) :]]
        return None, None, None, *ctx.unsharded.sink().receive(ctx.unsharded, ctx.bucket, grads, leaves, references)
