"""Models without weights, and the weights that every contender then gives them."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, LlamaConfig

from twinshard.engine.params.shards import own_part
from twinshard.errors import TwinshardError
from twinshard.plan.shapes import SHAPES, llama

# The defaults: 57 million parameters for two CPU cores, and 1.1 billion for GPUs.
NAMED_SHAPES = {
    "small": llama(layers=8, hidden=768, intermediate=2048, heads=12, key_value_heads=4, vocab=4096),
    "medium": llama(layers=22, hidden=2048, intermediate=5632, heads=32, key_value_heads=4, vocab=32000),
    **SHAPES,
}
_BOUND = 0.035  # a standard deviation of 0.02, as in transformers


def find_shape(name: str) -> Any:
    """The transformers config of a causal language model, from a built-in name, a file, a folder or the hub."""
    path = Path(name).expanduser()
    try:
        if name in NAMED_SHAPES:
            shape: Any = LlamaConfig(**NAMED_SHAPES[name])
        elif path.exists():
            content = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
            if "model_type" not in content:
                raise ValueError("the config has no 'model_type'")
            shape = AutoConfig.for_model(**content)
        else:
            shape = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # transformers reports a bad name or file with many types of exception
        raise TwinshardError(
            f"cannot read the model {name}: {error}\nPass a transformers config, or one of {', '.join(NAMED_SHAPES)}."
        ) from None
    if type(shape) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise TwinshardError(f"{name} is a {shape.model_type} model. Pass a causal language model.")
    shape.get_text_config().use_cache = False
    return shape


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
