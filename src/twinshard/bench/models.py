"""Models without weights, and the weights that every contender then gives them."""

import zlib
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from twinshard.engine.params.shards import own_part

_BOUND = 0.035  # This gives a standard deviation of 0.02, as in transformers.


def causal_model(shape: Any) -> nn.Module:
    return AutoModelForCausalLM.from_config(shape, dtype=torch.float32, trust_remote_code=False)


def weights(name: str, shape: torch.Size, device: torch.device) -> torch.Tensor:
    """A parameter's whole value, which depends on its name alone."""
    if len(shape) < 2:
        return torch.full(shape, float("bias" not in name), device=device)
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape, device=device).uniform_(-_BOUND, _BOUND, generator=generator)


def fill_whole(parameter: nn.Parameter, value: torch.Tensor) -> None:
    """The parameter stays the same object, and so stays tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))


@torch.no_grad()
def fill_shards(model: nn.Module, device: torch.device) -> None:
    """Give a sharded blank model its weights, one whole parameter at a time."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        buffer.copy_(buffers[name])
    for name, parameter in model.named_parameters():
        assert isinstance(parameter, DTensor)
        whole = weights(name, parameter.shape, device)
        parameter.to_local().copy_(own_part(whole, parameter.device_mesh, parameter.placements))
