"""`shard` and `gathered`."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from twinshard._torch import local_tensor, make_dtensor, make_spec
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
_OPTION_NAMES = {field.name for field in fields(Options)}
_NOT_GIVEN: Any = ...  # Unlike the default of an option, which may be passed in order to undo an earlier call.


def shard(
    model: _Model,
    *,
    mesh: DeviceMesh | None = _NOT_GIVEN,
    blocks: Blocks | None = _NOT_GIVEN,
    param_dtype: torch.dtype | None = _NOT_GIVEN,
    reduce_dtype: torch.dtype | None = _NOT_GIVEN,
    memory_budget: Budget | None = _NOT_GIVEN,
    recompute: BlockChoice = _NOT_GIVEN,
    resident: BlockChoice = _NOT_GIVEN,
    plan: Plan | str | os.PathLike[str] | None = _NOT_GIVEN,
    route: RouteName = _NOT_GIVEN,
    ranks_per_host: int | None = _NOT_GIVEN,
    gather_dtype: torch.dtype | None = _NOT_GIVEN,
    offload: bool = _NOT_GIVEN,
    register_buffers: bool = _NOT_GIVEN,
    initialize: bool = True,
) -> _Model:
    """Shard a model's parameters, and so its gradients and optimizer state, in place. Call it on every rank.

    All ranks end up with the first rank's weights. Calling it again shards the parameters that were added since,
    and keeps the options that are not given anew. At first those are None, False, or for `route` "auto".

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
    given = {name: value for name, value in locals().items() if value is not _NOT_GIVEN and name in _OPTION_NAMES}
    if not isinstance(model, nn.Module):
        raise TwinshardError(f"shard takes an nn.Module, not a {type(model).__name__}. Pass the model.")
    refuse_stock_fsdp(model)
    hooks = [hook for module in model.modules() if (hook := ModuleHook.of(module))]
    earlier = next((config.options for hook in hooks if (config := hook.model.root.config)), None)
    if mesh is None or (mesh is _NOT_GIVEN and earlier is None):
        given["mesh"] = default_mesh()
    if not isinstance(given.get("plan"), Plan | None):
        given["plan"] = Plan.load(given["plan"])
    options = earlier.updated(given) if earlier else Options(**given)
    states = dict.fromkeys(hook.model for hook in hooks)
    for state in states:
        if state.full_params is not None:
            raise TwinshardError("shard cannot run inside gathered(), which shards new parameters itself when it ends.")
        if state.engine and state.engine.accumulation.incomplete():
            raise TwinshardError("shard would lose the gradients that no_sync() holds back. Call it between steps.")
        state.reshard()
    found = [hook.module for hook in hooks if hook.config and hook.config.is_block and hook.module is not model]
    if blocks is not _NOT_GIVEN or not found:
        found = find_blocks(model, None if blocks is _NOT_GIVEN else blocks)
    shards.check_agreement(options.describe() + _describe(model), options.mesh)
    options.plan_for(len(found))
    if earlier:
        _check_changes(model, earlier, options)
    for engine in filter(None, (state.engine for state in states)):
        engine.free_memory()  # The old engine may not be collected before the new one has made its own buffers.
    mark_fp32(model, options.param_dtype)
    _shard_new_parameters(model, found, options, initialize=initialize)
    if earlier and earlier.param_dtype is None:
        _add_master_weights(model, options)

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


def _check_changes(model: nn.Module, earlier: Options, options: Options) -> None:
    """Refuse the changes of options that the shards which exist cannot follow."""
    sharded = [parameter for parameter in model.parameters() if shards.is_sharded(parameter, options.mesh)]
    if sharded and options.offload != earlier.offload:
        raise TwinshardError(
            "offload cannot change once a model is sharded, because an optimizer's state would stay behind. "
            f"Pass offload={options.offload} to the first call of shard, or to from_pretrained."
        )
    dtypes = {parameter.dtype for parameter in sharded if parameter.is_floating_point()}
    if earlier.param_dtype and not options.param_dtype and len(dtypes) > 1:
        raise TwinshardError(
            "param_dtype cannot go back to None: the trained parameters now have fp32 master shards, and the frozen "
            "ones have another dtype. Pass the dtype to compute in, such as torch.float32."
        )


def _add_master_weights(model: nn.Module, options: Options) -> None:
    """Widen the trained shards that were made without mixed precision, or small updates would be rounded away."""
    for parameter, bindings in shards.bindings_of(model).items():
        old: Any = parameter
        if shards.is_sharded(old, options.mesh) and shards.needs_master(old, options) and old.dtype.itemsize < 4:
            rows = local_tensor(old).detach()
            local = torch.empty_like(rows, dtype=torch.float32, pin_memory=rows.is_pinned()).copy_(rows)
            spec = make_spec(old.device_mesh, old.placements, old.shape, torch.float32)
            shards.replace(old, nn.Parameter(make_dtensor(local, spec)), bindings)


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
