"""`shard` and `gathered`."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from twinshard.comm.groups import default_mesh, start_ranks
from twinshard.engine.params import initialize as meta
from twinshard.engine.params import shards
from twinshard.engine.params.blocks import Blocks, find_blocks
from twinshard.engine.params.precision import mark_fp32
from twinshard.engine.runtime.build import ShardConfig
from twinshard.engine.runtime.hooks import ModuleHook, state_of
from twinshard.errors import TwinshardError
from twinshard.module import configure, make_root, refuse_stock_fsdp
from twinshard.options import BlockChoice, Options
from twinshard.plan.choices import Plan
from twinshard.plan.routes import RouteName
from twinshard.plan.sizes import Budget
from twinshard.tuning.budget import BudgetTuner

__all__ = ["gathered", "shard", "start_ranks"]

_Model = TypeVar("_Model", bound=nn.Module)


def shard(
    model: _Model,
    *,
    mesh: DeviceMesh | None = None,
    blocks: Blocks | None = None,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    memory_budget: Budget | None = None,
    recompute: BlockChoice = None,
    resident: BlockChoice = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    route: RouteName = "auto",
    ranks_per_host: int | None = None,
    gather_dtype: torch.dtype | None = None,
    offload: bool = False,
    register_buffers: bool = False,
    initialize: bool = True,
) -> _Model:
    """Shard a model's parameters, and so its gradients and optimizer state, in place. Call it on every rank.

    All ranks end up with the first rank's weights. Calling it again shards the parameters that were added since,
    and keeps the options that are not given anew.

    Args:
        mesh: The data-parallel ranks, in one dimension or as (replicate, shard) for HSDP. By default all ranks.
        blocks: The modules that are all-gathered one at a time, like FSDP's units:
            modules, classes, class names or a predicate. By default the model's repeated layers.
        param_dtype: The dtype of the computation. Trained parameters then keep fp32 master shards.
        reduce_dtype: `torch.bfloat16` lets fp32 values be rounded to it for the wire. Sums are always fp32.
        memory_budget: Bytes, a size such as "70GiB", a fraction of the device, or "auto".
            The fastest plan that fits is then chosen from measurements.
        recompute: The blocks whose activations are recomputed: a count, their numbers, or True for all.
        resident: The blocks that are not resharded after forward, given in the same way.
        plan: A plan from `report(model).plan`, or the file that it was saved to.
        route: Pins how the bytes travel: "grouped", "flat" or "two-level".
        ranks_per_host: Overrides what torchrun and the host names say.
        gather_dtype: `torch.float8_e4m3fn` gathers the blocks' matrices in fp8 with block scales. That is lossy.
        offload: Keep shards, gradients and optimizer state in pinned host memory.
        register_buffers: Take the static buffers from NCCL's registered memory, where torch offers it.
        initialize: Whether parameters on the meta device are initialised, or left for a loader to fill.
    """
    if not isinstance(model, nn.Module):
        raise TwinshardError(f"shard takes an nn.Module, not a {type(model).__name__}. Pass the model.")
    refuse_stock_fsdp(model)
    hooks = [hook for module in model.modules() if (hook := ModuleHook.of(module))]
    earlier = next((config.options for hook in hooks if (config := hook.model.root.config)), None)
    options = Options(
        mesh=mesh if mesh is not None else earlier.mesh if earlier else default_mesh(),
        param_dtype=param_dtype,
        reduce_dtype=reduce_dtype,
        gather_dtype=gather_dtype,
        memory_budget=memory_budget,
        recompute=recompute,
        resident=resident,
        plan=plan if plan is None or isinstance(plan, Plan) else Plan.load(plan),
        route=route,
        ranks_per_host=ranks_per_host,
        offload=offload,
        register_buffers=register_buffers,
    ).completed_by(earlier)
    for state in dict.fromkeys(hook.model for hook in hooks):
        if state.full_params is not None:
            raise TwinshardError("shard cannot run inside gathered(), which shards new parameters itself when it ends.")
        state.reshard()
    found = [hook.module for hook in hooks if hook.config and hook.config.is_block and hook.module is not model]
    found = found if found and blocks is None else find_blocks(model, blocks)
    shards.check_agreement(options.describe() + _describe(model), options.mesh)
    options.plan_for(len(found))
    mark_fp32(model, options.param_dtype)
    _shard_new_parameters(model, found, options, initialize=initialize)

    for hook in hooks:
        hook.config = None
    for block in found:
        configure(block, ShardConfig(options, is_block=True))
    tuner = None if options.memory_budget is None else partial(BudgetTuner, budget=options.memory_budget)
    root = configure(model, ShardConfig(options, is_block=False, make_observer=tuner))
    make_root(root)
    root.ready_info()
    return model


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Hold the whole weights on every rank, as ordinary parameters, for generation and surgery.

    All ranks enter and leave together, and need not stay in step inside. On leaving, the first rank's edits
    are written to the shards, and parameters that were added or replaced are sharded.
    """
    state = state_of(model)
    if state.full_params is not None:
        yield
        return
    with state.gathered():
        yield
    module, engine = state.root.module, state.engine
    if engine is not None and engine.structure.is_outdated():
        shards.check_agreement(_describe(module), engine.options.mesh)
        ignored = {parameter for config in state.configs().values() for parameter in config.ignored}
        _shard_new_parameters(module, engine.structure.blocks, engine.options, ignored=ignored)


def _describe(model: nn.Module) -> list[str]:
    tensors = (*model.named_parameters(), *model.named_buffers())
    return [
        f"{name} {'lazy' if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)} {tensor.dtype}"
        + " (trained)" * tensor.requires_grad
        for name, tensor in tensors
    ]


def _shard_new_parameters(
    model: nn.Module,
    blocks: Collection[nn.Module],
    options: Options,
    *,
    initialize: bool = True,
    ignored: Collection[nn.Parameter] = frozenset(),
) -> None:
    def unsharded() -> dict[str, nn.Parameter]:
        named = model.named_parameters()
        return {name: p for name, p in named if p not in ignored and not shards.is_sharded(p, options.mesh)}

    for name, parameter in unsharded().items():
        shards.check_shardable(name, parameter, options.mesh)
    # The other ranks may have built on the meta device what the first one has loaded.
    on_meta = shards.on_meta_at_first_rank(model, options.mesh)
    if initialize and any(parameter in on_meta for parameter in unsharded().values()):
        meta.initialize(model, blocks, on_meta, options)
    bindings = shards.bindings_of(model)
    for parameter in unsharded().values():
        shard = shards.successor(parameter, options.mesh)
        if shard is None:
            source = None if parameter in on_meta else shards.from_first_rank(parameter, options.mesh)
            shard = shards.make_shard(parameter, options, master=shards.needs_master(parameter, options), source=source)
        shards.replace(parameter, shard, bindings[parameter])
    shards.place_buffers(model, options.mesh, from_first=True, skipped=on_meta)
