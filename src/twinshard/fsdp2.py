"""FSDP2's `fully_shard`, over twinshard's engine."""

from collections.abc import Callable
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

    As in FSDP2, each rank keeps its rows of its own weights, shards keep their dtype, and meta parameters stay meta.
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
    for each in modules:
        if isinstance(each, nn.ModuleList | nn.ModuleDict) and type(each).forward is nn.Module.forward:
            raise TwinshardError(f"A {type(each).__name__} is never called. Pass its modules to fully_shard instead.")
        refuse_stock_fsdp(each)
        sharded = [
            inner for inner in each.modules() if (hook := ModuleHook.of(inner)) and hook.config and inner is not each
        ]
        skipped = ignored.union(*(inner.parameters() for inner in sharded))
        bindings = shards.bindings_of(each)
        for name, parameter in each.named_parameters():
            if parameter in skipped or shards.is_sharded(parameter, options.mesh):
                continue
            shards.check_shardable(name, parameter, options.mesh)
            if shard_placement_fn is not None and (placement := shard_placement_fn(parameter)) not in (None, Shard(0)):
                raise TwinshardError(
                    f"shard_placement_fn puts {name} in {placement}, but twinshard shards by rows. Remove the function."
                )
            fresh.setdefault(parameter, []).extend(bindings[parameter])

    for parameter, places in fresh.items():
        shard = shards.successor(parameter, options.mesh)
        shards.replace(
            parameter, shards.make_shard(parameter, options, master=False) if shard is None else shard, places
        )
    # Each call makes its module a root. A later call on a parent takes that over, and the first pass builds the engine.
    for each in modules:
        shards.place_buffers(each, options.mesh, from_first=False)
        make_root(configure(each, ShardConfig(options, is_block=None, ignored=ignored)))
    return module
