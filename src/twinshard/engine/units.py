"""Units: the groups of parameters that are gathered together, and whose gradients are reduced together."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from twinshard.engine.shards import Binding, own_part, tensor_parallel_layout, wrappers
from twinshard.errors import TwinshardError
from twinshard.options import Options
from twinshard.plan.layout import Layout, lay_out, split_into_parts
from twinshard.plan.routes import Route
from twinshard.plan.workload import UnitKind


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
        self._wrapper = wrappers.setdefault(self.shard, self.parameter.untyped_storage())
        self._version = -1

    def look_for_changes(self) -> bool:
        """Whether torch knows of a write to the shard since the last look. False proves nothing: see `checks`."""
        shard, wrapper = self.parameter._local_tensor, self.parameter.untyped_storage()
        if shard is not self.shard or wrapper is not self._wrapper:
            is_assigned, self.shard, self._version = shard is self.shard, shard, -1
            self._wrapper = wrappers[shard] = wrapper
            if is_assigned:
                raise TwinshardError(
                    f"`.data = ...` was assigned to {self.name}, which has no effect on a DTensor. "
                    "Use `.data.copy_(...)`."
                )
        if shard.is_meta:
            raise TwinshardError(
                f"{self.name} is still on the meta device. Load weights, or call to_empty() and initialise them."
            )
        before, self._version = self._version, 0 if self.parameter.is_inference() else self.parameter._version
        return self._version != before


@dataclass(frozen=True, eq=False)
class Form:
    """Some of a unit's members as they lie in a buffer: all its weights, or one part of its gradient."""

    unit: "Unit"
    name: str
    members: tuple[Member, ...]
    dtypes: tuple[torch.dtype, ...]
    layout: Layout
    part: int | None = None
    num_parts: int = 1

    @cached_property
    def summed(self) -> "Form":
        """The same gradients, in the dtype in which they are added up."""
        dtypes = (sum_dtype(reduce(torch.promote_types, (member.dtype for member in self.members))),) * len(
            self.members
        )
        return replace(self, dtypes=dtypes, layout=self.unit.lay_out(self.members, dtypes))

    def shapes(self) -> list[Sequence[int]]:
        return [member.shape or (() if self.part is None else (self.unit.route.num_ranks,)) for member in self.members]


class Unit:
    def __init__(
        self, number: int, name: str, kind: UnitKind, members: Sequence[Member], route: Route, module: nn.Module | None
    ) -> None:
        self.number, self.name, self.kind, self.members, self.route = number, name, kind, tuple(members), route
        self.module = module  # of a block
        dtypes = tuple(member.dtype for member in members)
        self.weights = Form(self, name, self.members, dtypes, self.lay_out(members, dtypes))
        self._gradients: dict[tuple[Member, ...], tuple[Form, ...]] = {(): ()}

    def look_for_changes(self) -> bool:
        return any([member.look_for_changes() for member in self.members])  # noqa: C419, every member must look

    def trained(self) -> tuple[Member, ...]:
        return tuple([member for member in self.members if member.parameter.requires_grad])

    def gradients(self, reduce_dtype: torch.dtype | None, *, in_parts: bool = True) -> tuple[Form, ...]:
        """The parts of the gradient of what is trained now. They travel in the dtype that they are computed in."""
        trained = self.trained()
        if trained not in self._gradients:
            dtype = reduce(torch.promote_types, (member.dtype for member in trained))
            dtype = torch.bfloat16 if (dtype, reduce_dtype) == (torch.float32, torch.bfloat16) else dtype
            name = self.name
            if len(trained) < len(self.members):  # ranks that froze different parameters must not agree by size
                digest = zlib.crc32(" ".join(member.name for member in trained).encode())
                name += f" ({len(trained)} trained parameters, {digest:08x})"
            below = self.route.pack_below_bytes if self.kind == "block" and in_parts else float("inf")
            spans = split_into_parts(
                [member.chunk_numel * dtype.itemsize for member in trained], pack_below_bytes=below
            )
            forms = []
            for part, span in enumerate(spans):
                members, dtypes = trained[span.start : span.stop], (dtype,) * len(span)
                label = f"{name} part {part}" if len(spans) > 1 else name
                forms.append(Form(self, label, members, dtypes, self.lay_out(members, dtypes), part, len(spans)))
            self._gradients[trained] = tuple(forms)
        return self._gradients[trained]

    def lay_out(self, members: Sequence[Member], dtypes: Sequence[torch.dtype]) -> Layout:
        sizes = [member.chunk_numel * dtype.itemsize for member, dtype in zip(members, dtypes, strict=True)]
        below = float("inf") if self.kind == "norms" else self.route.pack_below_bytes
        return lay_out(sizes, self.route.num_ranks, pack_below_bytes=below)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
