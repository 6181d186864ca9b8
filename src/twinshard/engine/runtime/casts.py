"""Casts activations for mixed precision under `shard`: only where an operation cannot take them as they are.

FSDP2 casts every floating-point input of a module, which rounds labels, timesteps and fp32 residual streams. Here an
fp32 tensor stays fp32 until it meets a half-precision one in an operation that needs equal dtypes, and is then
treated as autocast would treat it. Operations whose dtypes agree are left alone, so a model that manages its own
precision computes exactly what it would if it had been loaded in `param_dtype`.

A torch function mode costs Python time for every operation, so it is on only in calls that can meet such a tensor.
"""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from twinshard._torch import buffer_table, innermost_function_mode, tree_leaves, tree_map_only, uncompiled
from twinshard.engine.params.precision import kept_in_fp32

_PRODUCTS = """linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot inner addmm addmv addbmm baddbmm einsum
    tensordot conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d prelu embedding_bag grouped_mm
    _grouped_mm scaled_dot_product_attention multi_head_attention_forward lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell"""
_WIDENED = """mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits nll_loss
    cross_entropy kl_div grid_sample cdist cross lerp"""
_WRITES = "__setitem__ index_put index_add index_copy scatter scatter_add scatter_reduce masked_scatter"
_RULES = (
    dict.fromkeys(_PRODUCTS.split(), "narrow")
    | dict.fromkeys(_WIDENED.split(), "widen")
    | dict.fromkeys(["layer_norm", "group_norm", "batch_norm", "instance_norm"], "normalise")
    | dict.fromkeys([name + suffix for name in _WRITES.split() for suffix in ("", "_")], "write")
)


class CastOnMismatch(TorchFunctionMode):
    """Gives the floating-point arguments of an operation one dtype, if it needs that and they have several."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, rule = kwargs or {}, _RULES.get(getattr(function, "__name__", ""))
        floats = [leaf for leaf in tree_leaves((args, kwargs)) if _is_float(leaf)] if rule else []
        if all(tensor.dtype == floats[0].dtype for tensor in floats):
            return function(*args, **kwargs)
        narrowest, *_, widest = sorted([tensor.dtype for tensor in floats], key=lambda dtype: dtype.itemsize)
        dtype = narrowest if rule == "narrow" else floats[0].dtype if rule == "write" else widest
        # fp32 running statistics are not copied by this, so the norm still updates them.
        args, kwargs = cast_floats((args, kwargs), dtype)
        output = function(*args, **kwargs)
        return output.to(narrowest) if rule == "normalise" else output


def cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree)


@uncompiled(callees=True)
def has_other_floats(values: Iterable[object], dtype: torch.dtype) -> bool:
    """Whether a floating-point tensor among a call's arguments has another dtype."""
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.dtype is not dtype and value.is_floating_point():
                return True
        elif isinstance(value, tuple | list | dict):
            if has_other_floats(value.values() if isinstance(value, dict) else value, dtype):
                return True
        elif hasattr(value, "__dataclass_fields__") and has_other_floats([getattr(value, "__dict__", {})], dtype):
            return True
    return False


def has_other_buffers(module: nn.Module, dtype: torch.dtype, blocks: Container[nn.Module]) -> bool:
    """Whether a module, short of its blocks, has buffers in a dtype that its code does not expect beside `dtype`."""
    buffers = [buffer for name, buffer in buffer_table(module).items() if name not in kept_in_fp32(module)]
    if type(module).__module__.startswith("torch.nn.") and kept_in_fp32(module):  # Its caller may not cast for it.
        return True
    children = (child for child in module.children() if child not in blocks)
    return has_other_floats(buffers, dtype) or any(has_other_buffers(child, dtype, blocks) for child in children)


@uncompiled(callees=True)
def switch_casts(on: bool) -> bool:
    """Turn the casts on or off for this thread, and return whether they were on."""
    mode = innermost_function_mode()
    if (was_on := isinstance(mode, CastOnMismatch)) and not on:
        mode.__exit__(None, None, None)
    elif on and not was_on:
        CastOnMismatch().__enter__()
    return was_on


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
