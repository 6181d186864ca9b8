"""Turns full parameters into sharded ones: `Shard(dim)` DTensors, chunked as FSDP2 chunks them."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import zip_longest
from math import prod
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.utils.weak import WeakIdKeyDictionary

from twinshard._torch import (
    buffer_table,
    join_meshes,
    local_tensor,
    make_dtensor,
    make_spec,
    move_gradient_hooks,
    parameter_table,
    spec_of,
    strided_shard,
)
from twinshard.comm import groups
from twinshard.engine.params.extension import has_extension, inner_tensors, is_wrapper
from twinshard.engine.params.tensor import WholeTensor, adopt_parameter
from twinshard.engine.params.whole import own_part
from twinshard.errors import RankMismatchError, TwinshardError
from twinshard.options import Options
from twinshard.plan.placement import choose_shard_dim

Binding = tuple[dict[str, Any], str]  # A place where a module registers a tensor: one of its tables, and the key.

# Maps an original parameter to its sharded one, for as long as something, such as an early optimizer, holds on to it.
replacements: WeakIdKeyDictionary = WeakIdKeyDictionary()
# Maps a local shard to the empty storage of the DTensor around it. `parameter.data = value` replaces only that storage
# and silently drops the value, so comparing storages is how we notice such an assignment.
wrapper_storages: WeakIdKeyDictionary = WeakIdKeyDictionary()
# Maps the joint mesh of a tensor-parallel parameter to its data-parallel and its tensor-parallel submesh.
_submeshes: dict[DeviceMesh, tuple[DeviceMesh, DeviceMesh]] = {}


def bindings_of(model: nn.Module) -> dict[nn.Parameter, list[Binding]]:
    """Every place where each parameter is registered. A tied parameter has several."""
    bindings = defaultdict(list)
    for module in model.modules():
        for key, parameter in parameter_table(module).items():
            if parameter is not None:
                bindings[parameter].append((parameter_table(module), key))
    return bindings


def is_sharded(parameter: torch.Tensor, mesh: DeviceMesh) -> bool:
    """Whether a parameter is sharded over the data-parallel `mesh`, with or without tensor parallelism."""
    if not isinstance(parameter, DTensor):
        return False
    return parameter.device_mesh == mesh or _submeshes.get(parameter.device_mesh, [None])[0] == mesh


def tensor_parallel_layout(parameter: DTensor, mesh: DeviceMesh) -> tuple[DeviceMesh, Sequence[Placement]] | None:
    """How a sharded parameter is still split once it has been all-gathered over `mesh`."""
    if parameter.device_mesh == mesh:
        return None
    return _submeshes[parameter.device_mesh][1], parameter.placements[mesh.ndim :]


def placements_along(dim: int, tensor: torch.Tensor, mesh: DeviceMesh) -> list[Placement]:
    """HSDP replicates over all mesh dimensions but the last. A scalar cannot be split, so every rank holds it."""
    return [*[Replicate()] * (mesh.ndim - 1), Shard(dim) if tensor.ndim else Replicate()]


def shard_like(value: torch.Tensor, parameter: DTensor) -> DTensor:
    """Shard a tensor as `parameter` is sharded. For a full tensor, which every rank must have, nothing is sent."""
    if isinstance(value, DTensor):
        value = cast(DTensor, value.to(groups.device_of(value.device_mesh))).full_tensor()
    part = own_part(value, parameter.device_mesh, parameter.placements)
    if parameter.is_meta and not part.is_meta:
        part = part.to(groups.device_of(parameter.device_mesh))
    return make_dtensor(_copy_like(local_tensor(parameter), part), spec_of(parameter))


def choose_dim(parameter: torch.Tensor, mesh: DeviceMesh) -> int:
    """The dimension that `shard` splits. Only the global shape decides, so that all ranks choose the same."""
    if is_wrapper(_local(parameter)):  # Subclasses are written for FSDP2's default.
        return 0
    factors = [_split_factor(parameter, dim) for dim in range(parameter.ndim)]
    shape = [-(-size // factor) for size, factor in zip(parameter.shape, factors, strict=True)]
    uneven = [dim for dim in range(parameter.ndim) if not _can_split(parameter, dim, mesh)]
    return choose_shard_dim(shape, mesh.shape[-1], uneven)


def check_shardable(name: str, parameter: nn.Parameter, mesh: DeviceMesh, dim: int | None = None) -> None:
    """Raise if `make_shard` cannot take a parameter. Check all parameters first, so that an error changes nothing."""
    if nn.parameter.is_lazy(parameter):
        raise TwinshardError(
            f"{name} has no shape yet. Run one forward pass before sharding a model with lazy modules."
        )
    if dim is None:  # With `fully_shard`, a subclass may get its all-gather methods until the first forward.
        has_extension(name, _local(parameter))
    if (
        not (type(parameter) in (nn.Parameter, WholeTensor) or is_wrapper(parameter))
        or parameter.layout != torch.strided
    ):
        raise TwinshardError(
            f"{name} is a {type(parameter).__name__} ({parameter.layout}), which cannot be gathered as plain memory. "
            "Shard the model with dense, unquantised parameters."
        )
    if type(parameter) is nn.Parameter and parameter.numel() and not parameter.is_meta and not parameter.data_ptr():
        raise TwinshardError(
            f"{name} has no values, because a shard was assigned to its `.data`. "
            "Compute it before sharding the model, or inside twinshard.gathered()."
        )
    if isinstance(parameter, DTensor) and not is_sharded(parameter, mesh):
        ours, theirs = mesh.mesh_dim_names, parameter.device_mesh.mesh_dim_names
        if not ours or not theirs or set(ours) & set(theirs):
            raise TwinshardError(
                f"{name} is already a DTensor on another mesh. For tensor parallelism, take both meshes from one "
                "mesh with named dimensions, and pass the data-parallel one as `mesh`."
            )
        dim = choose_dim(parameter, mesh) if dim is None else dim
        if not _can_split(parameter, dim, mesh):
            raise TwinshardError(
                f"{name} has {parameter.shape[dim]} entries in dimension {dim}, which tensor parallelism and sharding "
                f"cannot both split evenly. Pad it to a multiple of {_split_factor(parameter, dim) * mesh.shape[-1]}."
            )


def make_shard(
    whole: torch.Tensor, options: Options, *, master: bool, source: torch.Tensor | None = None, dim: int | None = None
) -> nn.Parameter:
    """Shard `whole` along `dim`, or the best one, with the values of `source` if given. A `master` is at least fp32."""
    mesh = options.mesh
    dim = choose_dim(whole, mesh) if dim is None else dim
    placements = placements_along(dim, whole, mesh)
    own = _own_chunk(_local(whole).detach(), dim, mesh)
    part = own if source is None else _own_chunk(source.detach(), dim, mesh)
    if isinstance(whole, DTensor):
        # Tensor parallelism has split `dim` already, but its mesh dimension comes last. A strided shard tells
        # DTensor that the two splits happened in the other order.
        if (factor := _split_factor(whole, dim)) > 1:
            placements[-1] = strided_shard(factor, dim)
        mesh = join_meshes(options.mesh, whole.device_mesh)
        _submeshes[mesh] = (options.mesh, whole.device_mesh)
        placements += whole.placements
    dtype = torch.promote_types(whole.dtype, torch.float32) if master else whole.dtype
    device = groups.device_of(mesh)
    place = part.device if part.is_meta else "cpu" if options.offload else device
    pinned = options.offload and device.type == "cuda" and not part.is_meta
    if is_wrapper(own):
        local = _copy_like(own, part).to(place, dtype)
        local = local.pin_memory() if pinned else local
    else:
        local = torch.empty(part.shape, dtype=dtype, device=place, pin_memory=pinned).copy_(part)
    shard: Any = nn.Parameter(make_dtensor(local, make_spec(mesh, placements, whole.shape, dtype)), whole.requires_grad)
    wrapper_storages[local_tensor(shard)] = shard.untyped_storage()
    return shard


def _own_chunk(tensor: torch.Tensor, dim: int, mesh: DeviceMesh) -> torch.Tensor:
    """A subclass is split as FSDP2 splits it, because a quantised one may support no slicing."""
    chunks = tensor.chunk(mesh.shape[-1], dim) if is_wrapper(tensor) and tensor.ndim else ()
    rank = mesh.get_local_rank(mesh.ndim - 1)
    return chunks[rank] if rank < len(chunks) else own_part(tensor, mesh, placements_along(dim, tensor, mesh))


def _copy_like(like: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Copy `values` into new memory of the class, dtype and device of `like`, unless that device is the meta device."""
    copy = like.new_zeros(like.shape)  # FSDP2 calls this, so a subclass keeps its class under it.
    if like.is_meta and not values.is_meta:
        copy = torch.empty_like(copy, device=values.device)
    copy.copy_(values)
    return copy


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


def _split_factor(parameter: torch.Tensor, dim: int) -> int:
    """The number of parts into which tensor parallelism splits a dimension."""
    if not isinstance(parameter, DTensor):
        return 1
    sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return prod(size for size, placement in sizes if placement.is_shard(dim))


def _can_split(parameter: torch.Tensor, dim: int, mesh: DeviceMesh) -> bool:
    """A dimension that tensor parallelism splits too must divide exactly, or DTensor would disagree on the chunks."""
    factor = _split_factor(parameter, dim)
    return factor == 1 or parameter.shape[dim] % (factor * mesh.shape[-1]) == 0


def replace(parameter: nn.Parameter, shard: nn.Parameter, bindings: list[Binding]) -> None:
    """Register the shard in the parameter's place, with its attributes and gradient hooks.

    A model that kept a reference to the original would go on computing with weights that nothing trains, so a
    gradient that reaches the original raises.
    """
    if parameter not in replacements:
        # A subclass keeps its full weight in attributes, of which the shard's local tensor has its own.
        own = vars(_local(shard)) if is_wrapper(_local(shard)) else ()
        vars(shard).update({key: value for key, value in vars(parameter).items() if key not in own})
        move_gradient_hooks(parameter, shard)
        replacements[parameter] = shard
        if parameter.requires_grad:
            parameter.register_hook(_refuse_gradient)
    adopt_parameter(shard)
    for table, key in bindings:
        table[key] = shard


def successor(parameter: nn.Parameter, mesh: DeviceMesh) -> nn.Parameter | None:
    """The shard that a tied parameter already has, if another module that registers it was sharded first."""
    shard = replacements.get(parameter)
    return shard if shard is not None and is_sharded(shard, mesh) else None


def _refuse_gradient(grad: torch.Tensor) -> NoReturn:
    raise TwinshardError(
        f"A parameter of shape {tuple(grad.shape)} was used through a reference from before sharding, so it would "
        "never be trained. Read parameters from their modules, rather than keeping them in a list or a closure."
    )


def needs_master(parameter: torch.Tensor, options: Options) -> bool:
    """Under mixed precision, the optimizer updates fp32 master weights. Frozen parameters need none."""
    return options.param_dtype is not None and parameter.requires_grad and parameter.is_floating_point()


def from_first_rank(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """Broadcast the first rank's tensor to the device. The other ranks may pass one on the meta device."""
    local, device = _local(tensor).detach(), groups.device_of(mesh)
    if local.is_meta or any(mesh.get_coordinate() or ()):
        value = torch.empty_like(local, device=device, memory_format=torch.contiguous_format)
    else:
        value = local.to(device).resolve_conj().contiguous()
    for inner in inner_tensors(value):
        groups.broadcast_(inner, mesh)
    return value


def on_meta_at_first_rank(model: nn.Module, mesh: DeviceMesh) -> set[torch.Tensor]:
    """The tensors for which the first rank has no values to broadcast. All ranks must call this together."""
    tensors = [*model.parameters(), *model.buffers()]
    flags = from_first_rank(torch.tensor([tensor.is_meta for tensor in tensors], device="cpu"), mesh).tolist()
    return {tensor for tensor, is_meta in zip(tensors, flags, strict=True) if is_meta}


def place_buffers(
    model: nn.Module, mesh: DeviceMesh, *, from_first: bool, skipped: Collection[torch.Tensor] = frozenset()
) -> None:
    """Move module buffers to the device, or broadcast them `from_first`. They are neither sharded nor cast."""
    device, moved = groups.device_of(mesh), {}
    for module in model.modules():
        for key, buffer in buffer_table(module).items():
            if (
                buffer is None
                or isinstance(buffer, DTensor)
                or buffer in skipped
                or (buffer.is_meta and not from_first)
            ):
                continue
            if buffer not in moved:
                value = from_first_rank(buffer, mesh) if from_first else buffer.to(device)
                # A buffer that is right already stays the same object, because the model may hold references to it.
                unchanged = buffer.device == device and torch.equal(buffer, value)
                moved[buffer] = buffer if unchanged else value
            buffer_table(module)[key] = moved[buffer]


def check_agreement(facts: list[str], mesh: DeviceMesh) -> None:
    """Raise on every rank, with the first difference, unless all ranks state the same facts."""
    digest = hashlib.sha256("\n".join(facts).encode()).digest()
    for group in mesh.get_all_groups():
        # The facts are long, so they are exchanged only to word the error.
        if len(set(groups.collect(digest, group))) > 1:
            stated = zip_longest(*groups.collect(facts, group), fillvalue="nothing more")
            first, *others = next(row for row in stated if len(set(row)) > 1)
            place, other = next((place, other) for place, other in enumerate(others, 1) if other != first)
            ranks = dist.get_process_group_ranks(group)
            raise RankMismatchError(
                f"The ranks disagree: rank {ranks[0]} has {first}, where rank {ranks[place]} has {other}. "
                "Build the same model, and pass the same options, on every rank."
            )
