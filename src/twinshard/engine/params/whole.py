"""From a shard to the whole tensor and back, outside the engine's schedule, and under autograd.

The gradient of a whole tensor is that of one rank's loss. On its way back to the shards it is averaged over the ranks,
as every other gradient is.
"""

import inspect
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from twinshard._torch import DTensorSpec, graph_task_id, local_tensor, make_dtensor, make_spec, placements_of, spec_of
from twinshard.comm import groups
from twinshard.comm.agreement import Agreements
from twinshard.errors import RankMismatchError

CLIPPING, OPTIMIZERS = "torch.nn.utils.clip_grad", "torch.optim"


def own_part(whole: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> torch.Tensor:
    """The view of `whole` that this rank holds. Chunks are rounded up, so the last ranks may hold less, or nothing."""
    # A strided shard divides what tensor parallelism has left, although its mesh dimension comes first.
    for mesh_dim, placement in sorted(enumerate(placements), key=lambda each: type(each[1]) is not Shard):
        if not placement.is_replicate():
            dim = placement.dim  # type: ignore[attr-defined]
            size = whole.shape[dim]
            chunk = -(-size // mesh.size(mesh_dim))
            start = min(chunk * mesh.get_local_rank(mesh_dim), size)
            whole = whole.narrow(dim, start, min(chunk, size - start))
    return whole


def part_for(shard: DTensor, whole: torch.Tensor) -> torch.Tensor:
    """The view of `whole`, broadcast to the shape of `shard`, that goes with this rank's elements."""
    return own_part(whole.expand(shard.shape), shard.device_mesh, shard.placements)


def is_partial(tensor: DTensor) -> bool:
    return any(map(methodcaller("is_partial"), placements_of(tensor)))


def gather(shard: DTensor) -> torch.Tensor:
    """The whole tensor, on the device of the shard. It is a collective."""
    return _Gather.apply(_ToLocal.apply(shard), spec_of(shard))


def scatter(whole: torch.Tensor, like: DTensor) -> DTensor:
    """A copy of this rank's part of a tensor that all ranks have, laid out as `like`. Only its backward sends."""
    return _Scatter.apply(whole, spec_of(like), local_tensor(like).device)


def in_place_of(shard: DTensor) -> torch.Tensor:
    """A tensor of the whole shape with no collective. Only this rank's elements are valid."""
    local = local_tensor(shard)
    whole = torch.empty(shard.shape, dtype=local.dtype, device=local.device)
    part_for(shard, whole).copy_(local)
    return whole


def reduce_each(shard: DTensor, reduce: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A vector of the scalar that `reduce` makes of each part of the tensor. Empty parts are left out."""
    mesh, local = shard.device_mesh, _ToLocal.apply(shard)
    counts = [1] * mesh.ndim
    placements: list[Placement] = [Replicate()] * mesh.ndim
    for mesh_dim, placement in enumerate(shard.placements):
        if not placement.is_replicate():
            size = shard.shape[placement.dim]  # type: ignore[attr-defined]
            counts[mesh_dim], placements[mesh_dim] = -(-size // -(-size // mesh.size(mesh_dim))), Shard(mesh_dim)
    # A rank with no elements still joins the collective, and its backward.
    result = reduce(local) if local.numel() else local.to(reduce(local.new_ones(1)).dtype)
    result = result.reshape(own_part(torch.empty(counts, device="meta"), mesh, placements).shape)
    return _Gather.apply(result, make_spec(mesh, placements, torch.Size(counts), result.dtype)).flatten()


def expect_all_ranks(shard: DTensor, name: str) -> None:
    """Raise unless the other ranks are here too. A collective that one rank starts alone would pair with any other.

    The hosts wait for each other, but not for a device. Backward, clipping and optimizers need no such check.
    """
    if graph_task_id() != -1 or local_tensor(shard).is_meta or is_called_from(CLIPPING, OPTIMIZERS):
        return
    for group, placement in zip(shard.device_mesh.get_all_groups(), shard.placements, strict=True):
        if group.size() > 1 and not placement.is_replicate():
            try:
                Agreements(group).agree(f"{name} of a sharded tensor of shape {tuple(shard.shape)}")()
            except RankMismatchError as error:
                raise RankMismatchError(
                    f"`{name}` of a sharded parameter or gradient needs every rank. Compute it on all ranks, and "
                    f"then print or log the result on one.\n{error}"
                ) from None


def is_called_from(*modules: str) -> bool:
    """Whether one of the nearest callers is in these modules or packages. No value may depend on it."""
    frame = inspect.currentframe()
    for _ in range(14):
        if frame is None or frame.f_globals.get("__name__", "").startswith(modules):
            return frame is not None
        frame = frame.f_back
    return False


def wrap(
    local: torch.Tensor, like: DTensorSpec, placements: Sequence[Placement] = (), shape: Sequence[int] | None = None
) -> DTensor:
    """A contiguous DTensor of the dtype of `local`. What is not given is as in `like`."""
    shape = like.shape if shape is None else shape
    spec = make_spec(like.mesh, placements or like.placements, torch.Size(shape), local.dtype)
    return make_dtensor(local.detach().contiguous(), spec)


def _redistribute(
    local: torch.Tensor, like: DTensorSpec, before: Sequence[Placement], after: Sequence[Placement]
) -> torch.Tensor:
    """An offloaded shard visits the device, because the process group may have no backend for the host."""
    source = wrap(local.to(groups.device_of(like.mesh)), like, before)
    return local_tensor(source.redistribute(placements=after)).to(local.device).contiguous().detach()


class _ToLocal(torch.autograd.Function):
    """Like `to_local()`, whose backward would move the gradient of an offloaded shard to the device."""

    @staticmethod
    def forward(ctx: Any, shard: DTensor) -> torch.Tensor:
        ctx.spec = spec_of(shard)
        return local_tensor(shard).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> DTensor:
        return wrap(grad, ctx.spec)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, spec: DTensorSpec) -> torch.Tensor:
        ctx.spec = spec
        if local.is_meta:
            return local.new_empty(spec.shape)
        return _redistribute(local, spec, spec.placements, [Replicate()] * spec.mesh.ndim)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        mesh = ctx.spec.mesh
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        total = _redistribute(wide, ctx.spec, [Partial()] * mesh.ndim, ctx.spec.placements)
        return (total / mesh.size()).to(grad.dtype), None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, spec: DTensorSpec, device: torch.device) -> DTensor:
        ctx.device = whole.device
        part = own_part(whole, spec.mesh, spec.placements)
        pinned = device.type == "cpu" and spec.mesh.device_type == "cuda"  # As every offloaded shard is.
        return wrap(torch.empty(part.shape, dtype=part.dtype, device=device, pin_memory=pinned).copy_(part), spec)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: DTensor) -> tuple[torch.Tensor, None, None]:
        return gather(grad).to(ctx.device), None, None
