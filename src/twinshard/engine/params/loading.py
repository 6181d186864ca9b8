"""Lets `load_state_dict` take tensors in any layout, and keeps tied weights tied."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from twinshard.engine.params import shards
from twinshard.options import Options


def prepare_state_dict(
    module: nn.Module, state_dict: dict[str, Any], prefix: str, options: Options, *, assign: bool
) -> None:
    """Shard the values for a module's parameters as those are sharded. `state_dict` is torch's own copy."""
    names: dict[Any, list[str]] = {}
    for name, parameter in module.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    bindings = shards.bindings_of(module) if assign else {}
    for parameter, aliases in names.items():
        if not shards.is_sharded(parameter, options.mesh):
            continue
        # Torch itself reports whatever is missing or has the wrong shape.
        given = [
            name
            for name in aliases
            if isinstance(state_dict.get(name), torch.Tensor) and state_dict[name].shape == parameter.shape
        ]
        for name in given:
            value = state_dict[name]
            layout = (value.device_mesh, value.placements) if isinstance(value, DTensor) else None
            if layout != (parameter.device_mesh, parameter.placements):
                value = shards.shard_like(value.detach(), parameter)
                state_dict[name] = value.cpu() if options.offload else value
        # An enclosing module, which sees more of the ties, may have done this already.
        if assign and given and len(aliases) > 1 and state_dict[given[0]] is not parameter:
            # Torch would make a new parameter for each name, but it assigns an `nn.Parameter` as it is.
            tied = nn.Parameter(state_dict[given[0]].detach(), parameter.requires_grad)
            state_dict.update(dict.fromkeys(given, tied))
            for table, key in bindings[parameter]:
                table[key] = tied
