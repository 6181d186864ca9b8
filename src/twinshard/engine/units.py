"""Units: the groups of parameters that are gathered together, and whose gradients are reduced together."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import count
from typing import cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from twinshard._torch import is_sealed, seal
from twinshard.engine.shards import Binding, own_part, tensor_parallel_layout
from twinshard.errors import TwinshardError
from twinshard.options import Options
from twinshard.plan.layout import Layout, lay_out
from twinshard.plan.routes import Route
from twinshard.plan.workload import UnitKind

_revisions = count()


class Member:
    """One parameter of a unit."""

    def __init__(self, name: str, parameter: nn.Parameter, bindings: list[Binding], options: Options) -> None:
        self.name, self.parameter, self.bindings = name, cast(DTensor, parameter), bindings
        self.tensor_parallel = tensor_parallel_layout(self.parameter, options.mesh)
        whole = torch.empty(parameter.shape, device="meta")
        self.shape = (own_part(whole, *self.tensor_parallel) if self.tensor_parallel else whole).shape  # once gathered
        self.strides = torch.empty(self.shape, device="meta").stride()
        self.dtype = options.param_dtype if options.param_dtype and parameter.is_floating_point() else parameter.dtype
        # Every rank holds a scalar whole, so it travels as a vector with one equal entry for each rank.
        self.chunk_numel = -(-self.shape[0] // options.mesh.shape[-1]) * self.shape[1:].numel() if self.shape else 1
        self.shard = self.parameter._local_tensor
        self._revision = -1

    def look_for_changes(self) -> bool:
        """Whether the shard may have been written since the last look."""
        shard = self.shard = self.parameter._local_tensor
        # The revision lives on the shard, because another model that shares it may have sealed it again.
        revision = getattr(shard, "_twinshard_revision", None)
        if revision is None or not is_sealed(shard):
            if shard.is_meta:
                raise TwinshardError(
                    f"{self.name} is still on the meta device. Load weights, or call to_empty() and initialise them."
                )
            seal(shard)
            revision = vars(shard)["_twinshard_revision"] = next(_revisions)
        changed, self._revision = revision != self._revision, revision
        return changed


@dataclass(frozen=True, eq=False)
class Form:
    """Some of a unit's members, as they lie in a buffer: its weights, or the gradients of those that are trained."""

    unit: "Unit"
    name: str
    members: tuple[Member, ...]
    dtypes: tuple[torch.dtype, ...]
    shapes: tuple[Sequence[int], ...]
    layout: Layout


class Unit:
    def __init__(
        self, number: int, name: str, kind: UnitKind, members: Sequence[Member], route: Route, module: nn.Module | None
    ) -> None:
        self.module = module  # of a block
        self.number, self.name, self.kind, self.members, self._route = number, name, kind, tuple(members), route
        self.weights = self._form(name, self.members, [member.dtype for member in members], scalar_shape=())
        self._gradients: dict[object, Form] = {}

    def look_for_changes(self) -> bool:
        return any([member.look_for_changes() for member in self.members])  # noqa: C419, every member must look

    def trained(self) -> tuple[Member, ...]:
        return tuple([member for member in self.members if member.parameter.requires_grad])

    def gradients(self, members: tuple[Member, ...], reduce_dtype: torch.dtype | None, *, summed: bool = False) -> Form:
        """Gradients travel in the dtype that they were computed in, unless they are already `summed` in a wider one."""
        key = (members, summed)
        if key not in self._gradients:
            dtype = reduce(torch.promote_types, (member.dtype for member in members))
            if summed:
                dtype = sum_dtype(dtype)
            elif reduce_dtype == torch.bfloat16 and dtype == torch.float32:
                dtype = reduce_dtype
            name = self.name
            if len(members) < len(self.members):  # ranks that froze different parameters must not agree by size
                digest = zlib.crc32(" ".join(member.name for member in members).encode())
                name += f" ({len(members)} trained parameters, {digest:08x})"
            self._gradients[key] = self._form(name, members, [dtype] * len(members), (self._route.num_ranks,))
        return self._gradients[key]

    def _form(
        self, name: str, members: tuple[Member, ...], dtypes: list[torch.dtype], scalar_shape: Sequence[int]
    ) -> Form:
        sizes = [member.chunk_numel * dtype.itemsize for member, dtype in zip(members, dtypes, strict=True)]
        below = float("inf") if self.kind == "norms" else self._route.pack_below_bytes
        layout = lay_out(sizes, self._route.num_ranks, pack_below_bytes=below)
        return Form(
            self, name, members, tuple(dtypes), tuple(member.shape or scalar_shape for member in members), layout
        )


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
