"""Parameter groups: the parameters that are all-gathered together, and the buckets in which their gradients leave."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from twinshard._torch import local_tensor, version_of, without_torch_function
from twinshard.engine.params.extension import Extension, has_extension
from twinshard.engine.params.shards import Binding, own_part, placements_along, tensor_parallel_layout, wrapper_storages
from twinshard.engine.params.tensor import adopt_parameter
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
        self,
        name: str,
        parameter: nn.Parameter,
        module: nn.Module,
        bindings: list[Binding],
        options: Options,
        dtype: torch.dtype,
    ) -> None:
        self.name, self.parameter, self.bindings = name, cast(DTensor, parameter), bindings
        adopt_parameter(parameter)  # `load_state_dict(assign=True)` may have brought a stock DTensor.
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
        extended = has_extension(name, self.shard)
        self.extension = Extension(name, self.shard, self.shape, self.dim, module, options) if extended else None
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
    kind: GroupKind  # Whose reduce buffers it uses.
    index: int = 0  # Its position among the group's gradient buckets.
    buffer_number: int = 0  # Its position among those that use the group's own kind of buffer.
    num_buckets: int = 1  # Of those.
    is_gradient: bool = False

    @cached_property
    def widened(self) -> "Bucket":
        """The same gradients, in the dtype in which they are accumulated."""
        dtypes = (sum_dtype(reduce(torch.promote_types, (param.dtype for param in self.params))),) * len(self.params)
        return replace(self, dtypes=dtypes, layout=self.group.lay_out(self.params, dtypes))

    def shapes(self) -> list[Sequence[int]]:
        """A scalar's gradient is repeated for each rank, so that the reduce-scatter gives all of them the sum."""
        num_ranks = self.group.route.num_ranks
        if self.is_gradient:
            return [param.shape or (num_ranks,) for param in self.params]
        return [(num_ranks, each.extension.chunk_bytes) if each.extension else each.shape for each in self.params]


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
        self.has_extensions = any(param.extension for param in params)
        dtypes = tuple(torch.uint8 if param.extension else param.dtype for param in params)
        self.weights = Bucket(self, name, self.params, dtypes, self.lay_out(params, dtypes, is_gradient=False), kind)
        self._grad_buckets: dict[tuple[ShardedParam, ...], tuple[Bucket, ...]] = {(): ()}

    def refresh(self) -> bool:
        with without_torch_function():  # It would cost a Python call for each attribute that is read.
            return any([param.refresh() for param in self.params])  # noqa: C419, because none may be skipped.

    def trained(self) -> tuple[ShardedParam, ...]:
        with without_torch_function():
            return tuple([param for param in self.params if param.parameter.requires_grad])

    def grad_buckets(self, reduce_dtype: torch.dtype | None, *, split: bool = True) -> tuple[Bucket, ...]:
        """The buckets of the parameters that are trained now. Gradients travel in the dtype they are computed in."""
        trained = self.trained()
        if trained not in self._grad_buckets:
            self._grad_buckets[trained] = self._make_grad_buckets(trained, reduce_dtype, split=split)
        return self._grad_buckets[trained]

    def _make_grad_buckets(
        self, trained: tuple[ShardedParam, ...], reduce_dtype: torch.dtype | None, *, split: bool
    ) -> tuple[Bucket, ...]:
        def travels_in(params: Iterable[ShardedParam]) -> torch.dtype:
            dtype = reduce(torch.promote_types, (param.dtype for param in params))
            return torch.bfloat16 if (dtype, reduce_dtype) == (torch.float32, torch.bfloat16) else dtype

        name = self.name
        if len(trained) < len(self.params):
            # Ranks compare collectives by name, and must notice if they froze different parameters of equal size.
            digest = zlib.crc32(" ".join(param.name for param in trained).encode())
            name += f" ({len(trained)} trained parameters, {digest:08x})"
        # A router that is kept in fp32 must not widen its whole block's gradients, so it gets a bucket of its own.
        largest = max(trained, key=lambda param: param.shape.numel())
        sets_apart = split and self.kind != "norms"
        wide = tuple(each for each in trained if sets_apart and travels_in([each, largest]) != travels_in([largest]))
        rest = tuple(param for param in trained if param not in wide)
        below = self.route.pack_below_bytes if self.kind == "block" and split else float("inf")
        itemsize = travels_in(rest).itemsize
        spans = split_into_buckets([param.chunking.chunk_size * itemsize for param in rest], pack_below_bytes=below)
        # That one leaves through the root's reduce buffer, so that the others take the blocks' in their usual turns.
        parts: list[tuple[tuple[ShardedParam, ...], GroupKind, int]] = [(wide, "root", 0)] if wide else []
        parts += [(rest[span.start : span.stop], self.kind, number) for number, span in enumerate(spans)]
        buckets = []
        for index, (params, kind, number) in enumerate(parts):
            dtypes = (travels_in(wide if params is wide else rest),) * len(params)
            label, layout = f"{name} bucket {index}" if len(parts) > 1 else name, self.lay_out(params, dtypes)
            buckets.append(Bucket(self, label, params, dtypes, layout, kind, index, number, len(spans), True))
        return tuple(buckets)

    def lay_out(
        self, params: Sequence[ShardedParam], dtypes: Sequence[torch.dtype], *, is_gradient: bool = True
    ) -> Layout:
        chunks = [
            param.extension.chunk_bytes
            if param.extension and not is_gradient
            else param.chunking.in_bytes(dtype.itemsize)
            for param, dtype in zip(params, dtypes, strict=True)
        ]
        below = float("inf") if self.kind == "norms" else self.route.pack_below_bytes
        return lay_out(chunks, self.route.num_ranks, pack_below_bytes=below)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Gradients are never summed in less than fp32."""
    return torch.promote_types(dtype, torch.float32)
