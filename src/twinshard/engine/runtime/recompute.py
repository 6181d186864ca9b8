"""Runs a block so that backward recomputes its activations, with the same result as if they had been kept."""

import copy
from collections import deque
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from twinshard._torch import (
    current_compiler,
    tree_leaves,
    uncompiled,
    with_compiler,
)
from twinshard.engine.runtime.block_state import BlockState
from twinshard.engine.runtime.linear import SavedMatmuls


@uncompiled(callees=False)
def recomputed(
    block: nn.Module,
    run: Callable[[Any, Any, SavedMatmuls | None], Any],
    args: Any,
    kwargs: Any,
    matmuls: SavedMatmuls | None,
) -> Any:
    """`run(args, kwargs, matmuls)` calls the block. `matmuls` keeps the outputs of its linear layers."""
    # A second run must not append to a key-value cache again, or move running statistics twice.
    arguments, state = _snapshot((args, kwargs), {}), BlockState(block)
    first: list[Any] = [(args, kwargs)]
    compiler = current_compiler()

    def call(*tensors: torch.Tensor) -> Any:
        if first:
            return with_compiler(compiler, run, *first.pop(), matmuls)
        if matmuls is not None:
            matmuls.replaying = deque(matmuls.outputs)
        with state.restored():
            return with_compiler(compiler, run, *_snapshot(arguments, {}), matmuls)

    # The tensors tell the checkpoint which device's random state to keep, and are checked for in-place edits.
    output = with_compiler(None, partial(checkpoint, use_reentrant=False), call, *_tensors((args, kwargs)))
    state.drop_needless_copies()
    return output


@uncompiled(callees=True)
def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and not leaf.is_inference()]


def tensors_in(value: object) -> list[torch.Tensor]:
    """Including those inside plain objects, such as a key-value cache."""
    seen: dict[int, Any] = {}
    _snapshot(value, seen)
    return [item for item in seen.values() if isinstance(item, torch.Tensor)]


@uncompiled(callees=True)
def _snapshot(value: Any, seen: dict[int, Any]) -> Any:
    """Copy the containers and plain objects in `value`, and share the tensors."""
    if isinstance(value, torch.Tensor | nn.Module | type | FunctionType | ModuleType):
        return seen.setdefault(id(value), value)
    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, MethodType):  # One that is bound to a copied object must read the copy.
        return MethodType(value.__func__, seen.get(id(value.__self__), value.__self__))
    if type(value) is tuple:
        return tuple([_snapshot(item, seen) for item in value])
    if not isinstance(value, list | dict) and not hasattr(value, "__dict__"):
        return value
    try:
        twin = seen[id(value)] = copy.copy(value)
    except TypeError:  # a handle to something outside Python, such as a process group
        return value
    if twin is not value:
        if isinstance(value, list | dict):
            for key, item in enumerate(value) if isinstance(value, list) else value.items():
                twin[key] = _snapshot(item, seen)
        else:
            vars(twin).update({key: _snapshot(item, seen) for key, item in vars(value).items()})
    return twin
