"""Full parameters on every rank, as inside `twinshard.gathered`. FSDP1 calls this `summon_full_params`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import distribute_tensor

from twinshard._torch import foreach_copy_, local_part, local_tensor, uncompiled
from twinshard.comm import groups
from twinshard.comm.comparison import compare
from twinshard.comm.transport import Transport
from twinshard.engine.params import shards
from twinshard.engine.params.group import ShardedParam
from twinshard.errors import TwinshardError


class FullParams:
    """Owns a full copy of each parameter, in the dtype of its shard so that writing it back loses nothing.

    With a `param_dtype`, it also owns the casts that take their place during a call.
    """

    def __init__(self, params: Iterable[ShardedParam]) -> None:
        self._full: dict[ShardedParam, nn.Parameter] = {}
        self._shards_before: dict[ShardedParam, torch.Tensor] = {}
        self._casts: dict[ShardedParam, torch.Tensor] = {}
        self._is_calling = False
        with torch.inference_mode(False), torch.no_grad():
            for param in params:
                shard: Any = param.parameter.detach()
                self._shards_before[param] = local_tensor(shard).clone()
                full = shard.to(groups.device_of(shard.device_mesh)).full_tensor().clone()
                if param.tensor_parallel:
                    full = distribute_tensor(full, *param.tensor_parallel, src_data_rank=None)
                self._full[param] = parameter = nn.Parameter(full, param.parameter.requires_grad)
                if parameter.requires_grad:
                    parameter.register_hook(_refuse_gradient)
        self.to_cast = [param for param in self._full if param.dtype != param.parameter.dtype]

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Register the full parameters in their modules, in place of the shards."""
        try:
            for param, full in self._full.items():
                _exchange(param, param.parameter, full)
            yield
        finally:
            for param, full in self._full.items():
                _exchange(param, full, param.parameter)
                param.parameter.requires_grad_(full.requires_grad)

    @uncompiled(callees=False)
    def call(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a module's call on the casts."""
        if self._is_calling:
            return method(*args, **kwargs)
        self._refresh_casts()
        try:
            self._is_calling = True
            for param in self.to_cast:
                _exchange(param, self._full[param], self._casts[param])
            return method(*args, **kwargs)
        finally:
            self._is_calling = False
            for param in self.to_cast:
                _exchange(param, self._casts[param], self._full[param])

    def write_back(self, mesh: DeviceMesh, transport: Transport) -> None:
        """Each rank takes its part of the first rank's parameters, where they differ from its shards on entering."""
        reshaped = [local_part(full).shape != param.shape for param, full in self._full.items()]
        anywhere = transport.agree_among_replicas("leave gathered()", transport.agree("leave gathered()", reshaped)())
        for (param, full), is_reshaped in zip(self._full.items(), anywhere, strict=True):
            if not is_reshaped:
                before = self._shards_before.pop(param)
                value = shards.from_first_rank(local_part(full).to(before.dtype), mesh)
                part = param.own_part(value).to(before.device).contiguous()
                if compare([(part.view(-1), before.reshape(-1))], before.device).differences()[0]:
                    local_part(param.parameter).copy_(part)
        if any(anywhere):
            name = list(self._full)[anywhere.index(True)].name
            raise TwinshardError(
                f"{name} changed shape through `.data` inside gathered(). Assign a new nn.Parameter instead."
            )

    @uncompiled(callees=True)
    def _refresh_casts(self) -> None:
        """Casting anew costs no more than finding out whether the user has edited a parameter since the last call."""
        with torch.inference_mode(False), torch.enable_grad():
            if not self._casts:
                self._casts = {param: self._full[param].to(param.dtype) for param in self.to_cast}
                return
            for dtypes in {(param.dtype, param.parameter.dtype) for param in self.to_cast}:
                alike = [param for param in self.to_cast if (param.dtype, param.parameter.dtype) == dtypes]
                foreach_copy_(
                    *([local_part(each[param]).data for param in alike] for each in (self._casts, self._full))
                )


def _exchange(param: ShardedParam, old: torch.Tensor, new: torch.Tensor) -> None:
    """A binding that the user has pointed elsewhere stays as it is."""
    for table, key in param.bindings:
        if table.get(key) is old:
            table[key] = new


def _refuse_gradient(grad: torch.Tensor) -> NoReturn:
    raise TwinshardError("Gradients of gathered() weights would not reach the shards. Train outside gathered().")
