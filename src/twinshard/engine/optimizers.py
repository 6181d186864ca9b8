"""Looks at every optimizer's step, to stop one that would train nothing or apply half a gradient."""

from functools import cache

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from twinshard.engine.engine import Engine, engines
from twinshard.engine.shards import retired
from twinshard.errors import TwinshardError


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _after_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    """What an optimizer has updated is gathered again with no comparison, for which the host would have to wait."""
    for engine in list(engines):
        if optimizer in engine.optimizers:
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            members, unit_of = engine.structure.members, engine.structure.unit_of
            engine.updated |= {unit_of[members[p]].number for p in parameters if p.requires_grad and p in members}


def _before_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if retired and any(parameter in retired for parameter in parameters):
        raise TwinshardError(
            "This optimizer was built before the model was sharded, and holds parameters that the model "
            "no longer uses. Build it after sharding."
        )
    for engine in list(engines):
        members = engine.structure.members
        if not any(parameter in members for parameter in parameters):
            continue
        if optimizer not in engine.optimizers:
            _check_supported(optimizer, [parameter for parameter in parameters if parameter in members], engine)
            engine.optimizers.add(optimizer)
        if (incomplete := engine.gradients.incomplete()) and set(incomplete) & set(parameters):
            raise TwinshardError(
                "The last backward ran with gradient sync off, so the gradients are incomplete. "
                "Run the last micro-batch of each step outside no_sync()."
            )
        if engine.budgeter is not None:
            engine.budgeter.optimizer_steps()


def _check_supported(optimizer: torch.optim.Optimizer, parameters: list[torch.nn.Parameter], engine: Engine) -> None:
    """These fail deep inside DTensor, with errors that name neither the optimizer nor the parameter."""
    kinds = {kind.__name__ for kind in type(optimizer).__mro__}
    num_ranks = engine.transport.route.num_ranks
    for parameter in parameters:
        name = engine.structure.members[parameter].name
        if "Adafactor" in kinds and parameter.ndim > 1:
            raise TwinshardError(
                f"Adafactor's row and column statistics do not work on the shards of {name}. "
                "Use AdamW, or torchao's AdamW8bit to save memory."
            )
        if isinstance(optimizer, torch.optim.Muon) and parameter.shape[0] < num_ranks:
            raise TwinshardError(f"Muon cannot update {name}, which has fewer rows than ranks. Give it to AdamW.")
