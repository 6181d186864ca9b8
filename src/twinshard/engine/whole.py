"""Whole weights on every rank, for generation and surgery."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from twinshard._torch import is_sealed, seal, uncompiled
from twinshard.engine import shards
from twinshard.engine.entries import Entry, Method
from twinshard.engine.units import Member
from twinshard.errors import TwinshardError
from twinshard.transport import groups


class _Whole:
    """The parameters have the dtype of their shards, so that nothing is lost. Calls see `param_dtype` copies."""

    def __init__(self, members: list[Member]) -> None:
        self.parameters: dict[Member, nn.Parameter] = {}
        self.edited: set[Member] = set()
        self._casts: dict[Member, torch.Tensor] = {}
        self._calling = False
        self.to_cast = [member for member in members if member.dtype != member.parameter.dtype]
        with torch.inference_mode(False), torch.no_grad():
            for member in members:
                shard = member.parameter.detach()
                whole = shard.to(groups.device_of(shard.device_mesh)).full_tensor().clone()  # type: ignore[attr-defined]
                if member.tensor_parallel:
                    whole = torch.distributed.tensor.distribute_tensor(
                        whole, *member.tensor_parallel, src_data_rank=None
                    )
                self.parameters[member] = parameter = nn.Parameter(whole, member.parameter.requires_grad)
                if parameter.requires_grad:
                    parameter.register_hook(_refuse_gradient)
                seal(_local(parameter))

    def look_for_edits(self) -> None:
        for member, parameter in self.parameters.items():
            if not is_sealed(_local(parameter)):
                seal(_local(parameter))
                self.edited.add(member)
                self._casts.pop(member, None)

    @uncompiled(callees=False)
    def call(self, method: Method, args: Any, kwargs: Any) -> Any:
        if self._calling:
            return method(*args, **kwargs)
        self.look_for_edits()
        for member in self.to_cast:
            if member not in self._casts:
                with torch.inference_mode(False), torch.enable_grad():
                    self._casts[member] = self.parameters[member].to(member.dtype)
            _exchange(member, self.parameters[member], self._casts[member])
        self._calling = True
        try:
            return method(*args, **kwargs)
        finally:
            self._calling = False
            for member in self.to_cast:
                _exchange(member, self._casts[member], self.parameters[member])


@contextmanager
def whole_weights(root: Entry) -> Iterator[None]:
    if root.override is not None:
        yield
        return
    engine = root.ready_site().engine
    if not engine.is_idle:
        raise TwinshardError("gathered() cannot start inside a forward or backward pass. Enter it between passes.")
    engine.transport.vote("enter gathered()")()
    members = list(engine.structure.members.values())
    whole = _Whole(members)
    # Without entries and this flag, the model runs as if unsharded: `generate` need not keep the ranks in step.
    idle = [
        entry
        for entry in dict.fromkeys(root.below())
        if entry is not root and not (whole.to_cast and entry.site and entry.site.has_blocks)
    ]
    flagged = [module for module in root.module.modules() if vars(module).pop("_is_fsdp_managed_module", False)]
    for entry in idle:
        del vars(entry.module)["_call_impl"]
    for member, parameter in whole.parameters.items():
        _exchange(member, member.parameter, parameter)
    root.override = whole.call
    try:
        yield
    finally:
        root.override = None
        for entry in idle:
            vars(entry.module)["_call_impl"] = entry
        for module in flagged:
            vars(module)["_is_fsdp_managed_module"] = True
        for member, parameter in whole.parameters.items():
            _exchange(member, parameter, member.parameter)
            member.parameter.requires_grad_(parameter.requires_grad)
    whole.look_for_edits()
    mesh = engine.options.mesh
    edited = engine.transport.vote("leave gathered()", [member in whole.edited for member in members])()
    for member, is_edited in zip(
        members, engine.transport.vote_among_replicas("leave gathered()", edited), strict=True
    ):
        if is_edited:
            value = shards.from_first_rank(whole.parameters[member], mesh)
            if value.shape != member.shape:
                raise TwinshardError(
                    f"{member.name} changed shape through `.data` inside gathered(). Assign a new nn.Parameter instead."
                )
            member.parameter._local_tensor.detach().copy_(
                shards.own_part(value, mesh, shards.row_placements(value, mesh))
            )


def _exchange(member: Member, old: torch.Tensor, new: torch.Tensor) -> None:
    """A binding that the user has pointed elsewhere stays as it is."""
    for table, key in member.bindings:
        if table.get(key) is old:
            table[key] = new


def _local(parameter: torch.Tensor) -> torch.Tensor:
    return getattr(parameter, "_local_tensor", parameter)


def _refuse_gradient(grad: torch.Tensor) -> NoReturn:
    raise TwinshardError("Gradients of gathered() weights would not reach the shards. Train outside gathered().")
