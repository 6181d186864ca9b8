"""Builds a model without weights, and counts its arithmetic."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


def blank(build: Callable[[], nn.Module], device: torch.device) -> nn.Module:
    """Build a model with its parameters on the meta device. Its buffers, such as rotary frequencies, are real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        model = build()
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    return model.train()


def flops_per_token(model: Any, seq_len: int) -> float:
    """Six for each trained weight, four for a frozen one, and attention. Recomputation does not count."""
    shape = model.config.get_text_config()
    lookups = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    lookups -= {id(model.get_output_embeddings().weight)}
    flops = 0.0
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and id(weight) not in lookups:
            is_experts = weight.dim() == 3 and "expert" in name
            share = getattr(shape, "num_experts_per_tok", len(weight)) / len(weight) if is_experts else 1
            flops += (6 if weight.requires_grad else 4) * weight.numel() * share
    num_heads = getattr(shape, "num_attention_heads", 0)
    width = num_heads and num_heads * (getattr(shape, "head_dim", None) or shape.hidden_size // num_heads)
    return flops + 12 * shape.num_hidden_layers * width * seq_len
