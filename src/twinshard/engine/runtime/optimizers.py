"""Hooks on every optimizer's step. They stop one that would train nothing or apply half a gradient."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from twinshard.engine.params.group import ShardedParam
from twinshard.engine.params.shards import replacements
from twinshard.engine.runtime.engine import Engine, engines
from twinshard.errors import TwinshardError


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if replacements and any(parameter in replacements for parameter in _parameters(optimizer)):
        raise TwinshardError(
            "This optimizer was built before the model was sharded, and holds parameters that the model "
            "no longer uses. Build it after sharding."
        )
    for engine, params in _stepped(optimizer):
        if optimizer not in engine.optimizers:
            _check_supported(optimizer, params, engine.transport.route.num_ranks)
            engine.optimizers.add(optimizer)
        if (incomplete := engine.accumulation.incomplete()) and set(incomplete) & {each.parameter for each in params}:
            raise TwinshardError(
                "The last backward ran with gradient sync off, so the gradients are incomplete. "
                "Run the last micro-batch of each step outside no_sync()."
            )
        engine.observer.optimizer_steps()


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    """What an optimizer has updated is gathered again with no comparison, for which the host would have to wait."""
    for engine, params in _stepped(optimizer):
        group_of = engine.structure.group_of
        engine.checker.updated |= {group_of[param].number for param in params if param.parameter.requires_grad}


def _parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _stepped(optimizer: Optimizer) -> Iterator[tuple[Engine, list[ShardedParam]]]:
    parameters = _parameters(optimizer)
    for engine in list(engines):
        if params := list(filter(None, map(engine.structure.params.get, parameters))):
            yield engine, params


def _check_supported(optimizer: Optimizer, params: list[ShardedParam], num_ranks: int) -> None:
    """These fail deep inside DTensor, with errors that name neither the optimizer nor the parameter."""
    kinds = {kind.__name__ for kind in type(optimizer).__mro__}
    for param in params:
        if "Adafactor" in kinds and param.parameter.ndim > 1:
            raise TwinshardError(
                f"Adafactor's row and column statistics do not work on the shards of {param.name}. "
                "Use AdamW, or torchao's AdamW8bit to save memory."
            )
        if isinstance(optimizer, torch.optim.Muon) and param.parameter.shape[param.dim] < num_ranks:
            raise TwinshardError(
                f"Muon cannot update {param.name}, of which some ranks hold nothing. Give it to AdamW."
            )
