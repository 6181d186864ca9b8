"""Parameter groups: the parameters that are all-gathered together, and the buckets in which their gradients leave."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from twinshard._torch import local_tensor, version_of
from twinshard.engine.params.shards import Binding, own_part, placements_along, tensor_parallel_layout, wrapper_storages
from twinshard.errors import TwinshardError
from twinshard.options import Options
from twinshard.plan.layout import Layout, lay_out, split_into_buckets
from twinshard.plan.partition import GroupKind
from twinshard.plan.placement import Chunking
from twinshard.plan.routes import Route


class ShardedParam:
    """One DTensor parameter, the places where modules register it, and its shape and dtype once it is unsharded.

    It is valid until the model gains, loses or casts a parameter, after which the engine is built anew.
    """

    def __init__(
        self, name: str, parameter: nn.Parameter, bindings: list[Binding], options: Options, dtype: torch.dtype
    ) -> None:
        self.name, self.parameter, self.bindings = name, cast(DTensor, parameter), bindings
        self.tensor_parallel = tensor_parallel_layout(self.parameter, options.mesh)
        full = torch.empty(parameter.shape, device="meta")
        self.shape = (own_part(full, *self.tensor_parallel) if self.tensor_parallel else full).shape
        self.dtype = dtype
        self._mesh, self.shard = options.mesh, local_tensor(self.parameter)
        *replicas, placement = self.parameter.placements[: options.mesh.ndim]
        if not all(each.is_replicate() for each in replicas) or (self.shape and not hasattr(placement, "dim")):
            raise TwinshardError(
                f"{name} is a DTensor with the placements {self.parameter.placements}, but must be sharded over the "
                "last dimension of the mesh alone. Put an ordinary parameter in its place, and shard the model again."
            )
        self.dim: int = getattr(placement, "dim", 0)  # The dimension that is sharded.
        self.chunking = Chunking.of(self.shape, self.dim, options.mesh.shape[-1])
        self.shard_strides = torch.empty(self.shard.shape, device="meta").stride()
        self._wrapper_storage = wrapper_storages.setdefault(self.shard, self.parameter.untyped_storage())
        self._seen_version = -1

    def own_part(self, unsharded: torch.Tensor) -> torch.Tensor:
        """The view of an unsharded tensor that corresponds to this rank's shard."""
        return own_part(unsharded, self._mesh, placements_along(self.dim, unsharded, self._mesh))

    def refresh(self) -> bool:
        """Pick up a shard that has been replaced, as by `to_empty`, and return whether torch knows of any change.

        False proves nothing, because many writes bump no version counter. `runtime/checks.py` compares the values.
        """
        shard, storage = local_tensor(self.parameter), self.parameter.untyped_storage()
        if shard is not self.shard or storage is not self._wrapper_storage:
            is_assigned, self.shard, self._seen_version = shard is self.shard, shard, -1
            self._wrapper_storage = wrapper_storages[shard] = storage
            if is_assigned:
                raise TwinshardError(
                    f"`.data = ...` was assigned to {self.name}, which has no effect on a DTensor. "
                    "Use `.data.copy_(...)`."
                )
        if shard.is_meta:
            raise TwinshardError(
                f"{self.name} is still on the meta device. Load weights, or call to_empty() and initialise them."
            )
        before = self._seen_version
        self._seen_version = 0 if self.parameter.is_inference() else version_of(self.parameter)
        return self._seen_version != before


@dataclass(frozen=True, eq=False)
class Bucket:
    """Tensors that share one buffer and one collective: all the weights of a group, or some of its gradients."""

    group: "ParamGroup"
    name: str
    params: tuple[ShardedParam, ...]
    dtypes: tuple[torch.dtype, ...]
    layout: Layout
    index: int = 0  # Its position among the group's gradient buckets.
    num_buckets: int = 1
    is_gradient: bool = False

    @cached_property
    def widened(self) -> "Bucket":
        """The same gradients, in the dtype in which they are accumulated."""
        dtypes = (sum_dtype(reduce(torch.promote_types, (param.dtype for param in self.params))),) * len(self.params)
        return replace(self, dtypes=dtypes, layout=self.group.lay_out(self.params, dtypes))

    def shapes(self) -> list[Sequence[int]]:
        """A scalar's gradient is repeated for each rank, so that the reduce-scatter gives all of them the sum."""
        return [param.shape or (self.group.route.num_ranks,) * self.is_gradient for param in self.params]


class ParamGroup:
    """The parameters of one all-gather, like FSDP2's `FSDPParamGroup`. It owns their layouts, and no memory."""

    def __init__(
        self,
        number: int,
        name: str,
        kind: GroupKind,
        params: Sequence[ShardedParam],
        route: Route,
        block: nn.Module | None,
    ) -> None:
        self.number, self.name, self.kind, self.params = number, name, kind, tuple(params)
        self.route, self.block = route, block
        dtypes = tuple(param.dtype for param in params)
        self.weights = Bucket(self, name, self.params, dtypes, self.lay_out(params, dtypes))
        self._grad_buckets: dict[tuple[ShardedParam, ...], tuple[Bucket, ...]] = {(): ()}

    def refresh(self) -> bool:
        return any([param.refresh() for param in self.params])  # noqa: C419, because none may be skipped.

    def trained(self) -> tuple[ShardedParam, ...]:
        return tuple([param for param in self.params if param.parameter.requires_grad])

    def grad_buckets(self, reduce_dtype: torch.dtype | None, *, split: bool = True) -> tuple[Bucket, ...]:
        """The buckets of the parameters that are trained now. Gradients travel in the dtype they are computed in."""
        trained = self.trained()
        if trained not in self._grad_buckets:
            dtype = reduce(torch.promote_types, (param.dtype for param in trained))
            dtype = torch.bfloat16 if (dtype, reduce_dtype) == (torch.float32, torch.bfloat16) else dtype
            name = self.name
            if len(trained) < len(self.params):
                # Ranks compare collectives by name, and must notice if they froze different parameters of equal size.
                digest = zlib.crc32(" ".join(param.name for param in trained).encode())
                name += f" ({len(trained)} trained parameters, {digest:08x})"
            below = self.route.pack_below_bytes if self.kind == "block" and split else float("inf")
            spans = split_into_buckets(
                [param.chunking.chunk_size * dtype.itemsize for param in trained], pack_below_bytes=below
            )
            buckets = []
            for index, span in enumerate(spans):
                params, dtypes = trained[span.start : span.stop], (dtype,) * len(span)
                label = f"{name} bucket {index}" if len(spans) > 1 else name
                layout = self.lay_out(params, dtypes)
                buckets.append(Bucket(self, label, params, dtypes, layout, index, len(spans), is_gradient=True))
            self._grad_buckets[trained] = tuple(buckets)
        return self._grad_buckets[trained]

    def lay_out(self, params: Sequence[ShardedParam], dtypes: Sequence[torch.dtype]) -> Layout:
        chunks = [param.chunking.in_bytes(dtype.itemsize) for param, dtype in zip(params, dtypes, strict=True)]
        below = float("inf") if self.kind == "norms" else self.route.pack_below_bytes
        return lay_out(chunks, self.route.num_ranks, pack_below_bytes=below)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Gradients are never summed in less than fp32."""
    return torch.promote_types(dtype, torch.float32)
