"""Mixed precision: the dtype that each parameter is all-gathered and computed in.

Under `shard`, that is the dtype that the model's own library would load it in. `fully_shard` casts all, as FSDP2 does.
"""

import copy
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from twinshard._torch import buffer_table, parameter_table
from twinshard.options import Options

# A module's attribute for the names of its own parameters and buffers that the model wants in fp32. Unlike the
# tensors, the module survives `to_empty`, loading with `assign=True` and being wrapped by PEFT.
_KEPT = "_twinshard_fp32"
# What PEFT, torch.compile and checkpoint wrappers insert into a parameter's name.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+|_orig_mod|_checkpoint_wrapped_module)\b")
_HALF = (torch.bfloat16, torch.float16)
# In a half-precision model, more fp32 than this share is the trained part, upcast for the optimizer's sake.
_MOST_KEPT_SHARE = 0.05


def mark_fp32(model: nn.Module, param_dtype: torch.dtype | None) -> None:
    """Find what the model keeps in fp32 when it runs in `param_dtype`. Call it before the parameters are sharded."""
    if param_dtype not in _HALF:
        return
    kept = {*kept_by_transformers(model, param_dtype), *_kept_by_example(model)}
    for module in model.modules():
        tensors = (*parameter_table(module).items(), *buffer_table(module).items())
        if names := {name for name, tensor in tensors if tensor in kept}:
            vars(module)[_KEPT] = kept_in_fp32(module) | names


def kept_in_fp32(module: nn.Module) -> frozenset[str]:
    return vars(module).get(_KEPT, frozenset())


class Precision:
    """The dtypes of one model's unsharded weights. It is valid for as long as the model's structure is."""

    def __init__(self, root: nn.Module) -> None:
        self._kept = {parameter_table(module).get(name) for module in root.modules() for name in kept_in_fp32(module)}

    def dtype_of(self, parameter: nn.Parameter, options: Options) -> torch.dtype:
        if options.param_dtype is None or not parameter.is_floating_point():
            return parameter.dtype
        return torch.float32 if options.param_dtype in _HALF and parameter in self._kept else options.param_dtype


def kept_by_transformers(model: nn.Module, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Transformers has a list of patterns, and also keeps whatever a model's constructor makes in fp32."""
    if not hasattr(type(model), "_get_dtype_plan"):
        for child in model.children():
            yield from kept_by_transformers(child, dtype)
        return
    pretrained: Any = model
    patterns = [pattern.replace("*", ".*") for pattern in pretrained._get_dtype_plan(dtype)]  # noqa: SLF001
    built: dict[str, torch.Tensor] = {}
    # Only transformers' own constructors are known to have no side effects. Some need more than a config.
    if type(model).__module__.startswith("transformers."):
        with suppress(Exception), torch.device("meta"), torch.random.fork_rng([]):
            twin = pretrained._from_config(copy.deepcopy(pretrained.config), dtype=dtype)  # noqa: SLF001
            built = dict((*twin.named_parameters(), *twin.named_buffers()))
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        name = _WRAPPERS.sub("", name)
        if any(re.search(pattern, name) for pattern in patterns) or (
            name in built and built[name].dtype == torch.float32
        ):
            yield tensor


def _kept_by_example(model: nn.Module) -> list[nn.Parameter]:
    """A model that comes in half precision shows by its dtypes what it keeps in fp32. Adapters do not count."""
    parameters = [parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)]
    if hasattr(model, "peft_config") or any(isinstance(parameter, DTensor) for parameter in parameters):
        return []
    wide = [parameter for parameter in parameters if parameter.dtype == torch.float32]
    half_numel = sum(parameter.numel() for parameter in parameters if parameter.dtype in _HALF)
    return wide if sum(parameter.numel() for parameter in wide) <= _MOST_KEPT_SHARE * half_numel else []
