"""FSDP2's `fully_shard`, over twinshard's engine."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import Shard

from twinshard.comm.groups import default_mesh
from twinshard.engine.params import shards
from twinshard.engine.runtime.build import ShardConfig
from twinshard.engine.runtime.hooks import ModuleHook
from twinshard.errors import TwinshardError
from twinshard.module import configure, make_root, refuse_stock_fsdp
from twinshard.options import Options


def fully_shard(
    module: Any,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008, it is frozen
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: set[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
) -> Any:
    """Shard a module, or a list of modules, as `torch.distributed.fsdp.fully_shard` does. Call it bottom-up.

    As in FSDP2, each rank keeps a shard of its own weights, shards keep their dtype, and meta parameters stay meta.
    """
    modules = module if isinstance(module, list) else [module]
    if dp_mesh_dims is not None:
        raise TwinshardError("dp_mesh_dims is not supported. Pass the data-parallel submesh as `mesh` instead.")
    options = Options(
        mesh=mesh if mesh is not None else default_mesh(),
        param_dtype=mp_policy.param_dtype,
        reduce_dtype=mp_policy.reduce_dtype,
        output_dtype=mp_policy.output_dtype,
        cast_inputs=mp_policy.cast_forward_inputs,
        offload=isinstance(offload_policy, CPUOffloadPolicy),
        reshard_after_forward=reshard_after_forward,
    )
    ignored = set(ignored_params or ())
    # All parameters are checked before any is replaced, so that an error leaves the model as it was.
    fresh: dict[nn.Parameter, list[shards.Binding]] = {}
    dims: dict[nn.Parameter, int] = {}
    for each in modules:
        if isinstance(each, nn.ModuleList | nn.ModuleDict) and type(each).forward is nn.Module.forward:
            raise TwinshardError(f"A {type(each).__name__} is never called. Pass its modules to fully_shard instead.")
        refuse_stock_fsdp(each)
        skipped = ignored.union(*(inner.parameters() for inner in _sharded_below(each)))
        bindings = shards.bindings_of(each)
        for name, parameter in each.named_parameters():
            if parameter in skipped or shards.is_sharded(parameter, options.mesh):
                continue
            placement = shard_placement_fn(parameter) if shard_placement_fn else None
            dims[parameter] = _dim_of(placement, name, parameter, options.mesh)
            shards.check_shardable(name, parameter, options.mesh, dims[parameter])
            fresh.setdefault(parameter, []).extend(bindings[parameter])

    for parameter, places in fresh.items():
        shard = shards.successor(parameter, options.mesh)
        if shard is None:
            shard = shards.make_shard(parameter, options, master=False, dim=dims[parameter])
        shards.replace(parameter, shard, places)
    # Each call makes its module a root. A later call on a parent takes that over, and the first pass builds the engine.
    for each in modules:
        shards.place_buffers(each, options.mesh, from_first=False)
        others = {
            inner: config for inner, config in _sharded_below(each).items() if config.options.mesh != options.mesh
        }
        for config in others.values():
            if config.options.reshard_after_forward is None:  # To FSDP2 it is not a root, so it reshards by default.
                config.options = replace(config.options, reshard_after_forward=True)
        other_meshes = {inner: config.options for inner, config in others.items()}
        make_root(configure(each, ShardConfig(options, is_block=None, ignored=ignored, other_meshes=other_meshes)))
    return module


def _sharded_below(module: nn.Module) -> dict[nn.Module, ShardConfig]:
    hooks = filter(None, map(ModuleHook.of, module.modules()))
    return {hook.module: hook.config for hook in hooks if hook.config and hook.module is not module}


def _dim_of(placement: Any, name: str, parameter: nn.Parameter, mesh: DeviceMesh) -> int:
    """The dimension that a result of `shard_placement_fn` asks for. As in FSDP2, the default is the rows."""
    if hasattr(placement, "mesh_info"):  # Newer versions of torch can name a mesh for each parameter.
        if placement.mesh_info.mesh != mesh:
            raise TwinshardError(
                f"shard_placement_fn puts {name} on a mesh of its own. Call fully_shard on its module with that mesh."
            )
        placement = placement.placement
    if placement is None:
        return 0
    ndim = max(parameter.ndim, 1)
    if type(placement) is not Shard or not -ndim <= placement.dim < ndim:
        raise TwinshardError(
            f"shard_placement_fn returned {placement!r} for {name}, which has the shape {tuple(parameter.shape)}. "
            "Return Shard(dim) with one of its dimensions, or None for the rows."
        )
    return placement.dim % ndim
