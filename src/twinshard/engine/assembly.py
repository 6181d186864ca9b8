"""Builds the engine for a root module, from the marks that `shard` or `fully_shard` left on it and below it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

from torch import nn

from twinshard.engine.blocks import is_composite, is_norm
from twinshard.engine.budget import Budgeter
from twinshard.engine.calls import Site
from twinshard.engine.engine import Engine
from twinshard.engine.gradients import Switches
from twinshard.engine.guard import Guard
from twinshard.engine.memory import warm_up_links
from twinshard.engine.optimizers import watch_optimizers
from twinshard.engine.shards import check_agreement
from twinshard.engine.structure import Structure
from twinshard.errors import TwinshardError
from twinshard.options import Options
from twinshard.plan.choices import BlockPlan, Plan
from twinshard.transport.transport import Transport


@dataclass
class Mark:
    options: Options
    is_block: bool | None  # `fully_shard` does not say, so the model's shape decides
    ignored: set[nn.Parameter] = field(default_factory=set)
    divide_factor: float | None = None


def assemble(
    root: nn.Module, marks: Mapping[nn.Module, Mark], switches: Switches, guard: Guard
) -> dict[nn.Module, Site]:
    options = _model_options(root, marks)
    transport = Transport(
        options.mesh, route=options.route, ranks_per_host=options.ranks_per_host, register=options.register_buffers
    )
    ignored = {parameter for mark in marks.values() for parameter in mark.ignored}
    own_options = {module: mark.options for module, mark in marks.items()}
    structure = Structure(root, _blocks(root, marks), own_options, ignored, transport.route)
    facts = [
        f"{member.name} {tuple(member.parameter.shape)} {member.dtype} in {unit.name}"
        for unit in structure.units
        for member in unit.members
    ]
    check_agreement(options.describe() + facts, options.mesh)

    engine = Engine(structure, transport, options, switches, guard)
    warm_up_links(engine)
    engine.adopt(options.plan_for(len(structure.blocks)))
    if marks[root].is_block is None:
        follow_marks(engine, marks)
    if options.memory_budget is not None:
        engine.budgeter = Budgeter(engine, options.memory_budget)
    watch_optimizers()
    return {
        module: Site(
            engine,
            module,
            name or type(root).__name__,
            structure.needs[module],
            structure.has_blocks[module],
            structure.members.get(cast(nn.Parameter, module.weight)) if type(module) is nn.Linear else None,
        )
        for module, name in structure.names.items()
    }


def follow_marks(engine: Engine, marks: Mapping[nn.Module, Mark]) -> None:
    """Take the plan and the divisor from FSDP2's settings, where turning gradient sync off asks to hold gradients."""
    choices = []
    for block in engine.structure.blocks:
        reshard = marks[block].options.reshard_after_forward
        weights: Any = "regather" if reshard is None or reshard is True else "host-local" if reshard else "resident"
        choices.append(BlockPlan(weights=weights, reduce="once"))
    engine.next_plan = Plan(tuple(choices))


def _model_options(root: nn.Module, marks: Mapping[nn.Module, Mark]) -> Options:
    options = [mark.options for mark in marks.values()]
    if len({each.offload for each in options}) > 1:
        raise TwinshardError("offload_policy differs between the modules of one model. Pass the same one to all.")
    widths = {each.reshard_after_forward for each in options if type(each.reshard_after_forward) is int}
    return replace(
        marks[root].options,
        reduce_dtype=options[0].reduce_dtype if len({each.reduce_dtype for each in options}) == 1 else None,
        ranks_per_host=max(widths) if widths else marks[root].options.ranks_per_host,
    )


def _blocks(root: nn.Module, marks: Mapping[nn.Module, Mark]) -> set[nn.Module]:
    """Of the modules given to `fully_shard`, an embedding, a head or a backbone must not size the two buffers."""
    unsure = [module for module, mark in marks.items() if mark.is_block is None and module is not root]
    layers = [module for module in unsure if is_composite(module)]
    layers = layers or [module for module in unsure if not is_norm(module) and not isinstance(module, nn.Embedding)]
    kinds = Counter(map(type, layers))
    repeated = {module for module in layers if kinds[type(module)] > 1}
    innermost = (module for module in layers if sum(inner in layers for inner in module.modules()) == 1)
    return {module for module, mark in marks.items() if mark.is_block and module is not root} | (
        repeated or set(innermost)
    )
