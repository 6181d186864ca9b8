"""Turns whole parameters into shards: `Shard(0)` DTensors, split as FSDP2 splits them."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import Any, NoReturn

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
from twinshard.errors import RankMismatchError, TwinshardError
from twinshard.options import Options

Binding = tuple[dict[str, Any], str]  # a module's parameter table, and a key in it

# The shards that took the place of parameters which something still holds, such as an optimizer that was built early.
replacements: WeakIdKeyDictionary = WeakIdKeyDictionary()
# For each local shard, the empty storage that its DTensor had. Assigning `.data` swaps that, and drops the values.
wrapper_storages: WeakIdKeyDictionary = WeakIdKeyDictionary()
# For a mesh of data-parallel and then tensor-parallel dimensions, its two halves.
_halves: dict[DeviceMesh, tuple[DeviceMesh, DeviceMesh]] = {}


def bindings_of(model: nn.Module) -> dict[nn.Parameter, list[Binding]]:
    bindings = defaultdict(list)
    for module in model.modules():
        for key, parameter in parameter_table(module).items():
            if parameter is not None:
                bindings[parameter].append((parameter_table(module), key))
    return bindings


def is_sharded(parameter: torch.Tensor, mesh: DeviceMesh) -> bool:
    if not isinstance(parameter, DTensor):
        return False
    return parameter.device_mesh == mesh or _halves.get(parameter.device_mesh, [None])[0] == mesh


def tensor_parallel_layout(parameter: DTensor, mesh: DeviceMesh) -> tuple[DeviceMesh, Sequence[Placement]] | None:
    """How a sharded parameter is still split once it has been gathered over `mesh`."""
    if parameter.device_mesh == mesh:
        return None
    return _halves[parameter.device_mesh][1], parameter.placements[mesh.ndim :]


def own_part(whole: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> torch.Tensor:
    """The view of `whole` that this rank holds. Chunks are rounded up, so the last ranks may hold less, or nothing."""
    for mesh_dim, placement in enumerate(placements):
        if not placement.is_replicate():
            dim = placement.dim  # type: ignore[attr-defined]
            size = whole.shape[dim]
            chunk = -(-size // mesh.size(mesh_dim))
            start = min(chunk * mesh.get_local_rank(mesh_dim), size)
            whole = whole.narrow(dim, start, min(chunk, size - start))
    return whole


def row_placements(tensor: torch.Tensor, mesh: DeviceMesh) -> list[Placement]:
    return [*[Replicate()] * (mesh.ndim - 1), Shard(0) if tensor.ndim else Replicate()]


def shard_like(whole: torch.Tensor, parameter: DTensor, mesh: DeviceMesh) -> DTensor:
    """This rank's shard of a tensor that every rank has whole."""
    if layout := tensor_parallel_layout(parameter, mesh):
        whole = own_part(whole, *layout)
    local = own_part(whole, mesh, row_placements(whole, mesh)).to(
        local_tensor(parameter).device, parameter.dtype, copy=True
    )
    return make_dtensor(local.contiguous(), spec_of(parameter))


def check_shardable(name: str, parameter: nn.Parameter, mesh: DeviceMesh) -> None:
    if nn.parameter.is_lazy(parameter):
        raise TwinshardError(
            f"{name} has no shape yet. Run one forward pass before sharding a model with lazy modules."
        )
    if type(parameter) not in (nn.Parameter, DTensor) or parameter.layout != torch.strided:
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
        factor = _row_split_factor(parameter)
        if factor > 1 and parameter.shape[0] % (factor * mesh.shape[-1]):
            raise TwinshardError(
                f"{name} has {parameter.shape[0]} rows, which tensor parallelism and sharding cannot both split "
                f"evenly. Pad it to a multiple of {factor * mesh.shape[-1]}."
            )


def make_shard(
    whole: torch.Tensor, options: Options, *, master: bool, source: torch.Tensor | None = None
) -> nn.Parameter:
    """Shard `whole`, taking the values from `source` if given. A `master` copy is at least fp32."""
    mesh = options.mesh
    placements = row_placements(whole, mesh)
    if source is None:
        source = local_tensor(whole) if isinstance(whole, DTensor) else whole
    rows = own_part(source.detach(), mesh, placements)
    if isinstance(whole, DTensor):
        if (factor := _row_split_factor(whole)) > 1:
            placements[-1] = strided_shard(factor)
        mesh = join_meshes(options.mesh, whole.device_mesh)
        _halves[mesh] = (options.mesh, whole.device_mesh)
        placements += whole.placements
    dtype = torch.promote_types(whole.dtype, torch.float32) if master else whole.dtype
    device = groups.device_of(mesh)
    place = rows.device if rows.is_meta else "cpu" if options.offload else device
    pinned = options.offload and device.type == "cuda" and not rows.is_meta
    local = torch.empty(rows.shape, dtype=dtype, device=place, pin_memory=pinned).copy_(rows)
    shard: Any = nn.Parameter(make_dtensor(local, make_spec(mesh, placements, whole.shape, dtype)), whole.requires_grad)
    wrapper_storages[local_tensor(shard)] = shard.untyped_storage()
    return shard


def _row_split_factor(parameter: DTensor) -> int:
    sizes = [parameter.device_mesh.size(dim) for dim, kind in enumerate(parameter.placements) if kind.is_shard(0)]
    return torch.Size(sizes).numel()


def replace(parameter: nn.Parameter, shard: nn.Parameter, bindings: list[Binding]) -> None:
    """Put the shard in the parameter's place, with its attributes and hooks, and make later use of the old one loud."""
    if parameter not in replacements:
        vars(shard).update(vars(parameter))
        move_gradient_hooks(parameter, shard)
        replacements[parameter] = shard
        if parameter.requires_grad:
            parameter.register_hook(_refuse_gradient)
    for table, key in bindings:
        table[key] = shard


def successor(parameter: nn.Parameter, mesh: DeviceMesh) -> nn.Parameter | None:
    """The shard of a parameter that another module shares, and that was sharded there first."""
    shard = replacements.get(parameter)
    return shard if shard is not None and is_sharded(shard, mesh) else None


def _refuse_gradient(grad: torch.Tensor) -> NoReturn:
    raise TwinshardError(
        f"A parameter of shape {tuple(grad.shape)} was used through a reference from before sharding, so it would "
        "never be trained. Read parameters from their modules, rather than keeping them in a list or a closure."
    )


def needs_master(parameter: torch.Tensor, options: Options) -> bool:
    return options.param_dtype is not None and parameter.requires_grad and parameter.is_floating_point()


def from_first_rank(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """The first rank's value of a tensor, on the device. The other ranks' may be on the meta device."""
    local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor.detach()
    device = groups.device_of(mesh)
    if local.is_meta or any(mesh.get_coordinate() or ()):
        value = torch.empty(local.shape, dtype=local.dtype, device=device)
    else:
        value = local.to(device).resolve_conj().contiguous()
    groups.broadcast_(value, mesh)
    return value


def on_meta_at_first_rank(model: nn.Module, mesh: DeviceMesh) -> set[torch.Tensor]:
    tensors = [*model.parameters(), *model.buffers()]
    flags = from_first_rank(torch.tensor([tensor.is_meta for tensor in tensors], device="cpu"), mesh).tolist()
    return {tensor for tensor, is_meta in zip(tensors, flags, strict=True) if is_meta}


def place_buffers(
    model: nn.Module, mesh: DeviceMesh, *, from_first: bool, skipped: Collection[torch.Tensor] = frozenset()
) -> None:
    """Move module buffers to the device. They stay whole and keep their dtype."""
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
                unchanged = buffer.device == device and torch.equal(buffer, value)
                moved[buffer] = buffer if unchanged else value
            buffer_table(module)[key] = moved[buffer]


def check_agreement(facts: list[str], mesh: DeviceMesh) -> None:
    """Raise on every rank, with the first difference, unless all ranks state the same facts."""
    digest = hashlib.sha256("\n".join(facts).encode()).digest()
    for group in mesh.get_all_groups():
        if len(set(groups.collect(digest, group))) > 1:
            stated = zip_longest(*groups.collect(facts, group), fillvalue="nothing more")
            first, *others = next(row for row in stated if len(set(row)) > 1)
            place, other = next((place, other) for place, other in enumerate(others, 1) if other != first)
            ranks = dist.get_process_group_ranks(group)
            raise RankMismatchError(
                f"The ranks disagree: rank {ranks[0]} has {first}, where rank {ranks[place]} has {other}. "
                "Build the same model, and pass the same options, on every rank."
            )
