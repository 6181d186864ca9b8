"""Builds a model's engine from what `shard` or `fully_shard` was told about each module."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import nn

from twinshard.comm import groups
from twinshard.comm.transport import Transport
from twinshard.engine.params.blocks import is_composite, is_norm
from twinshard.engine.params.group import sum_dtype
from twinshard.engine.params.shards import check_agreement
from twinshard.engine.params.structure import Structure
from twinshard.engine.runtime.accumulation import GradSync
from twinshard.engine.runtime.engine import Engine
from twinshard.engine.runtime.forward import ModuleInfo
from twinshard.engine.runtime.guard import Guard
from twinshard.engine.runtime.observer import Observer
from twinshard.engine.runtime.optimizers import watch_optimizers
from twinshard.errors import TwinshardError
from twinshard.options import Options
from twinshard.plan.choices import BlockPlan, Plan


@dataclass
class ShardConfig:
    """The arguments that one module was sharded with. The root has one, and so does each block."""

    options: Options
    is_block: bool | None  # `fully_shard` does not say, so there it is None, and the model's shape decides.
    ignored: set[nn.Parameter] = field(default_factory=set)
    other_meshes: dict[nn.Module, Options] = field(default_factory=dict)  # Such submodules are models of their own.
    divide_factor: float | None = None
    make_observer: Callable[[Engine], Observer] | None = None

    @property
    def is_drop_in(self) -> bool:
        return self.is_block is None


Configs = Mapping[nn.Module, ShardConfig]


def build_engine(root: nn.Module, configs: Configs, grad_sync: GradSync, guard: Guard) -> dict[nn.Module, ModuleInfo]:
    """Return what the new engine knows of each module. All ranks must call this together."""
    options = _model_options(root, configs)
    transport = Transport(
        options.mesh, route=options.route, ranks_per_host=options.ranks_per_host, register=options.register_buffers
    )
    ignored = {parameter for config in configs.values() for parameter in config.ignored}
    own_options = {module: config.options for module, config in configs.items()}
    own_options |= {module: each for config in configs.values() for module, each in config.other_meshes.items()}
    structure = Structure(root, _blocks(root, configs), own_options, ignored, transport.route)
    facts = [
        f"{param.name} {tuple(param.parameter.shape)} {param.dtype} in {group.name}, sharded along {param.dim}"
        for group in structure.groups
        for param in group.params
    ]
    check_agreement(options.describe() + facts, options.mesh)

    engine = Engine(structure, transport, options, grad_sync, guard)
    if not engine.weights.uses_shards:
        _warm_up_links(engine)
    if configs[root].is_drop_in:
        follow_reshard_options(engine, configs)
    if make_observer := configs[root].make_observer:
        engine.observer = make_observer(engine)
    watch_optimizers()
    return {
        module: ModuleInfo(
            engine,
            module,
            name or type(root).__name__,
            structure.needs[module],
            structure.has_blocks[module],
            structure.params.get(cast(nn.Parameter, module.weight)) if type(module) is nn.Linear else None,
        )
        for module, name in structure.names.items()
    }


def follow_reshard_options(engine: Engine, configs: Configs) -> None:
    """Do what `reshard_after_forward` asks for. As in FSDP2, blocks accumulate while gradient sync is off."""
    choices = []
    for block in engine.structure.blocks:
        reshard = configs[block].options.reshard_after_forward
        weights: Any = "regather" if reshard is None or reshard is True else "host-local" if reshard else "resident"
        choices.append(BlockPlan(weights=weights, reduce="once"))
    engine.next_plan = Plan(tuple(choices))
    engine.stay_unsharded = {
        module: engine.structure.needs[module]
        for module, config in configs.items()
        if config.options.reshard_after_forward is False
    }


def _warm_up_links(engine: Engine) -> None:
    """Have NCCL connect, and so allocate, all that the model's collectives will use."""
    options = engine.options
    dtypes = {bucket.dtypes[0] for group in engine.groups for bucket in group.grad_buckets(options.reduce_dtype)}
    # Agree on the answer. Ranks that froze different parameters would otherwise warm up different collectives, and
    # hang before the first pass can report the mismatch.
    (narrow,) = groups.maximum([any(dtype != sum_dtype(dtype) for dtype in dtypes)], options.mesh)
    engine.transport.warm_up(
        narrow_gradients=bool(narrow), narrow_partial_sums=bool(narrow) and options.reduce_dtype == torch.bfloat16
    )


def _model_options(root: nn.Module, configs: Configs) -> Options:
    """`fully_shard` takes options for each module, some of which an engine has only once."""
    options = [config.options for config in configs.values()]
    if len({each.offload for each in options}) > 1:
        raise TwinshardError("offload_policy differs between the modules of one model. Pass the same one to all.")
    widths = {each.reshard_after_forward for each in options if type(each.reshard_after_forward) is int}
    return replace(
        configs[root].options,
        reduce_dtype=options[0].reduce_dtype if len({each.reduce_dtype for each in options}) == 1 else None,
        ranks_per_host=max(widths) if widths else configs[root].options.ranks_per_host,
    )


def _blocks(root: nn.Module, configs: Configs) -> set[nn.Module]:
    """Choose the modules that share the two gather buffers.

    An embedding, a head or a backbone that was given to `fully_shard` is left to the root, because it would make those
    buffers as large as itself.
    """
    unsure = [module for module, config in configs.items() if config.is_drop_in and module is not root]
    layers = [module for module in unsure if is_composite(module)]
    layers = layers or [module for module in unsure if not is_norm(module) and not isinstance(module, nn.Embedding)]
    kinds = Counter(map(type, layers))
    repeated = {module for module in layers if kinds[type(module)] > 1}
    innermost = (module for module in layers if sum(inner in layers for inner in module.modules()) == 1)
    named = {module for module, config in configs.items() if config.is_block and module is not root}
    return named | (repeated or set(innermost))
