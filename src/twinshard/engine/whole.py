"""Whole weights on every rank, for generation and surgery."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from twinshard._torch import foreach_copy_, uncompiled
from twinshard.engine import shards
from twinshard.engine.engine import Engine
from twinshard.engine.entries import Entry, Method
from twinshard.engine.units import Member
from twinshard.errors import TwinshardError
from twinshard.transport import groups
from twinshard.transport.comparison import compare


class _Whole:
    """The parameters have the dtype of their shards, so that nothing is lost. Calls see `param_dtype` copies."""

    def __init__(self, members: list[Member]) -> None:
        self.parameters: dict[Member, nn.Parameter] = {}
        self.before = {member: member.parameter._local_tensor.detach().clone() for member in members}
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

    @uncompiled(callees=False)
    def call(self, method: Method, args: Any, kwargs: Any) -> Any:
        if self._calling:
            return method(*args, **kwargs)
        self._refresh_casts()
        try:
            self._calling = True
            for member in self.to_cast:
                _exchange(member, self.parameters[member], self._casts[member])
            return method(*args, **kwargs)
        finally:
            self._calling = False
            for member in self.to_cast:
                _exchange(member, self._casts[member], self.parameters[member])

    @uncompiled(callees=True)
    def _refresh_casts(self) -> None:
        """Casting anew costs no more than finding out whether the user has edited a parameter since the last call."""
        with torch.inference_mode(False), torch.enable_grad():
            if not self._casts:
                self._casts = {member: self.parameters[member].to(member.dtype) for member in self.to_cast}
                return
            for dtypes in {(member.dtype, member.parameter.dtype) for member in self.to_cast}:
                alike = [member for member in self.to_cast if (member.dtype, member.parameter.dtype) == dtypes]
                foreach_copy_(
                    [_local(self._casts[member]).data for member in alike],
                    [_local(self.parameters[member]).data for member in alike],
                )


@contextmanager
def whole_weights(root: Entry) -> Iterator[None]:
    if root.override is not None:
        yield
        return
    engine = root.ready_site().engine
    if not engine.is_idle:
        raise TwinshardError("gathered() cannot start inside a forward or backward pass. Enter it between passes.")
    engine.confirm("enter gathered()", wait=True)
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
    _write_back(whole, engine)


def _write_back(whole: _Whole, engine: Engine) -> None:
    """Every rank takes its rows of the first rank's parameters, where they differ from what it had on entering."""
    mesh, transport = engine.options.mesh, engine.transport
    reshaped = [_local(parameter).shape != member.shape for member, parameter in whole.parameters.items()]
    anywhere = transport.vote_among_replicas("leave gathered()", transport.vote("leave gathered()", reshaped)())
    for (member, parameter), is_reshaped in zip(whole.parameters.items(), anywhere, strict=True):
        if not is_reshaped:
            before = whole.before.pop(member)
            value = shards.from_first_rank(_local(parameter).detach().to(before.dtype), mesh)
            rows = shards.own_part(value, mesh, shards.row_placements(value, mesh)).to(before.device)
            if compare([(rows.reshape(-1), before.view(-1))], before.device).differences()[0]:
                member.parameter._local_tensor.detach().copy_(rows)
    if any(anywhere):
        name = list(whole.parameters)[anywhere.index(True)].name
        raise TwinshardError(
            f"{name} changed shape through `.data` inside gathered(). Assign a new nn.Parameter instead."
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
