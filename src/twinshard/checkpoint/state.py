"""What a checkpoint holds: the state of a model and of its optimizers by parameter name, and `extra`."""

import copy
import io
import pickle
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from twinshard._torch import compiled_inner
from twinshard.engine.runtime.hooks import ModelState, ModuleHook
from twinshard.errors import TwinshardError

Optimizers = Optimizer | Sequence[Optimizer] | None

_WRAPPER_NAMES = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside `torch.compile` and DDP."""
    if not isinstance(model, nn.Module):
        raise TwinshardError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return model if (inner := compiled_inner(model)) is None else unwrapped(inner)


def running_state(model: nn.Module) -> ModelState | None:
    """Return the state of a sharded model, or None inside `gathered`, which takes the hooks off its submodules."""
    state = next((hook.model for module in model.modules() if (hook := ModuleHook.of(module))), None)
    return state if state is not None and state.full_params is None else None


def clean_name(name: str) -> str:
    """Drop what compiling or recomputing a block adds to a name."""
    return _WRAPPER_NAMES.sub("", name)


def some(names: Iterable[object]) -> str:
    """Spell a few of many names for a message."""
    names = list(names)
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def model_state(model: nn.Module, *, may_be_meta: bool = False) -> dict[str, Any]:
    """Return the model's state dict, which shares its memory, under clean names."""
    state = {clean_name(name): value for name, value in model.state_dict().items()}
    empty = [name for name, value in state.items() if isinstance(value, torch.Tensor) and value.is_meta]
    if empty and not may_be_meta:
        raise TwinshardError(
            f"{some(empty)} of the model are on the meta device. Let twinshard.shard initialise the model first."
        )
    return state


def tied_names(model: nn.Module) -> list[list[str]]:
    """Return the names of each parameter. A tied weight has several."""
    names: dict[int, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(param), []).append(clean_name(name))
    return list(names.values())


def missing_names(model: nn.Module, needed: Iterable[str], saved: Container[str]) -> list[str]:
    """Return the names in `needed` that are not saved. Of a tied weight's names, one is enough."""
    covered = {name for names in tied_names(model) if any(other in saved for other in names) for name in names}
    return [name for name in needed if name not in saved and name not in covered]


def as_list(optimizers: Optimizers) -> list[Optimizer]:
    if optimizers is None:
        return []
    return list(optimizers) if isinstance(optimizers, Sequence) else [optimizers]


def group_names(model: nn.Module, optimizer: Optimizer) -> list[list[str]]:
    """Name the parameters of each of the optimizer's groups."""
    names = {id(param): clean_name(name) for name, param in model.named_parameters()}
    try:
        return [[names[id(param)] for param in group["params"]] for group in optimizer.param_groups]
    except KeyError:
        raise TwinshardError(
            "the optimizer holds a parameter that is not in the model. Create the optimizer after sharding, "
            "and pass the module that contains all of its parameters."
        ) from None


def optimizer_state(model: nn.Module, optimizers: list[Optimizer]) -> dict[str, Any]:
    """Return what torch's `get_optimizer_state_dict` does, without the step that it takes on a fresh optimizer."""
    state: dict[str, Any] = {}
    groups = []
    for optimizer in optimizers:
        packed = optimizer.state_dict()
        for group, names in zip(packed["param_groups"], group_names(model, optimizer), strict=True):
            groups.append({**group, "params": names})
            for number, name in zip(group["params"], names, strict=True):
                if number in packed["state"]:
                    state[name] = packed["state"][number]
    return {"state": state, "param_groups": groups}


def serialize(value: object) -> bytes:
    """Return `value` as `torch.save` writes it."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def as_data(value: Any, where: str) -> Any:
    """Return `value` in a form that loads without running code, or raise now rather than at resume."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return type(value)(as_data(item, f"{where}[{position}]") for position, item in enumerate(value))
    if isinstance(value, dict):
        result = copy.copy(value)
        result.clear()
        if type(result) is not dict and not _loads_as_data(result):
            result = {}
        for key, item in value.items():
            result[as_data(key, f"a key of {where}")] = as_data(item, f"{where}[{key!r}]")
        return result
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return as_data(value.item(), where)  # Schedulers and metrics often hold NumPy scalars.
    if isinstance(value, DTensor):
        raise TwinshardError(
            f"{where} is a sharded tensor, which would not load on another number of ranks. "
            "Pass its full_tensor(), or save the module that owns it as a checkpoint of its own."
        )
    if type(value) in (torch.Tensor, nn.Parameter):
        return value.detach().to("cpu", copy=True)  # Saving a view would save its whole storage.
    if not _loads_as_data(value):
        raise TwinshardError(
            f"{where} is a {type(value).__name__}, which cannot be loaded without running code. Use numbers, strings, "
            "bytes, tensors, lists, tuples and dicts: for example, its state_dict() or tolist()."
        )
    return value


def _loads_as_data(value: object) -> bool:
    try:
        torch.load(io.BytesIO(serialize(value)), map_location="cpu", weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True
