"""Runs one call of a torch function as it would run on whole tensors: on the shards if that is right, else gathered.

Everything here runs with `__torch_function__` off, so operations on DTensors have their stock meaning.
A plain tensor may differ between the ranks, as activations do. It is split like a shard only where it is written into
one, or meets a gradient in a hook.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from math import inf, prod
from typing import Any, ClassVar

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

from twinshard._torch import (
    graph_task_id,
    is_fake,
    is_in_function_forward,
    local_tensor,
    mesh_of,
    spec_of,
    tree_map_only,
)
from twinshard.engine.params import whole
from twinshard.engine.params.op_kinds import Kind, Op
from twinshard.errors import TwinshardError

SOURCE = "_twinshard_source"  # The attribute under which a view keeps its `Source`.
UNHANDLED: Any = object()  # What a way of running a call returns if it does not apply.
_OFFSET_DRAWS = {"normal_", "uniform_", "kaiming_uniform_", "bernoulli_", "rand_like", "randn_like", "randint_like"}


class Source:
    """Owns the gathered copy behind views such as `weight[0]`, and keeps it in step with the shard, both ways."""

    num_writes: ClassVar[int] = 0  # To any shard, because `.data` and fused optimizers bump no version counter.

    def __init__(self, shard: DTensor, copy: torch.Tensor) -> None:
        self.shard, self.copy, self._seen = shard, copy, Source.num_writes

    def refresh(self, name: str, *, before_write: bool) -> None:
        if self._seen != Source.num_writes:
            whole.expect_all_ranks(self.shard, name)
            self.copy.data.copy_(whole.gather(self.shard).detach())
            self._seen = Source.num_writes
        elif before_write:  # A write that was not counted, as by compiled code, must not be undone.
            whole.part_for(self.shard, self.copy.data).copy_(local_tensor(self.shard))

    def write_back(self, name: str) -> None:
        if self.copy.shape != self.shard.shape:
            raise TwinshardError(f"`{name}` cannot reshape a sharded tensor. Assign a new nn.Parameter instead.")
        self.shard.copy_(whole.scatter(self.copy, self.shard))
        self._seen = Source.num_writes = Source.num_writes + 1


class Call:
    """A function and its arguments, with the tensors among them."""

    def __init__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.tensors = list(tensors_in((*args, *kwargs.values())))
        self.shards = [tensor for tensor in self.tensors if isinstance(tensor, DTensor)]
        self.others = [tensor for tensor in self.tensors if not isinstance(tensor, DTensor)]
        self.target: Any = self.tensors[0] if op.writes else kwargs.get("out")
        self.needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)

    def run(self, convert: Callable[[Any], Any] | None = None) -> Any:
        arguments = (self.args, self.kwargs)
        args, kwargs = tree_map_only(torch.Tensor, convert, arguments) if convert else arguments
        return self.op.func(*args, **kwargs)


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], float):
            yield from tensors_in(value)


def is_alike(tensor: torch.Tensor, shard: DTensor) -> bool:
    """Whether the two are split in the same way, so that their local elements correspond."""
    if not isinstance(tensor, DTensor):
        return False
    ours, theirs = spec_of(shard), spec_of(tensor)
    return ours is theirs or (ours.shape, ours.placements, ours.mesh) == (theirs.shape, theirs.placements, theirs.mesh)


def on_one_mesh(shards: Sequence[DTensor]) -> bool:
    """Tensor parallelism puts some parameters on another. Hashing a mesh is slow, so identity comes first."""
    return len(set(map(id, map(mesh_of, shards)))) == 1 or len(set(map(mesh_of, shards))) == 1


def run(call: Call) -> Any:
    """Results that are views of a gathered copy get its `Source`."""
    sources = {id(each): source for each in call.others if (source := vars(each).get(SOURCE))}
    for key, source in sources.items():
        source.refresh(call.op.name, before_write=key == id(call.target))
    result = _on_shards(call) if call.shards else call.run()
    if result is UNHANDLED:
        result = _on_copies(call, sources)
    if id(call.target) in sources:
        with torch.set_grad_enabled(call.needs_grad):
            sources[id(call.target)].write_back(call.op.name)
        return call.target if result is sources[id(call.target)].copy else result
    Source.num_writes += isinstance(call.target, DTensor)
    for source in sources.values():
        for tensor in tensors_in([result]):
            if type(tensor) is torch.Tensor and _shares_memory(tensor, source.copy):
                vars(tensor)[SOURCE] = source
    if sources and call.op.name in ("numpy", "__array__"):
        result.flags.writeable = False  # A write to it would be lost.
    return result


def _on_shards(call: Call) -> Any:
    kind, first = call.op.kind, call.shards[0]
    if kind is Kind.SAME_LAYOUT or is_fake(local_tensor(first)):
        return call.run()
    # Torch 2.11 cannot gather a strided shard once it has been transposed.
    if kind is Kind.TRANSPOSE and not any(hasattr(each, "split_factor") for each in first.placements):
        return call.run()
    only_shards = not any(each.ndim or each.requires_grad for each in call.others)
    # Only clipping and optimizers leave results partial. One stacks many norms and adds them up in one collective,
    # and Muon's products would take every rank as long as they take all together.
    is_partial = any(map(whole.is_partial, call.shards))
    if only_shards and not call.needs_grad:
        if is_partial and kind is Kind.STACK and on_one_mesh(call.shards):
            return call.run()
        if (kind is Kind.MATMUL or (is_partial and kind is Kind.POINTWISE)) and whole.is_called_from(whole.OPTIMIZERS):
            return call.run()
    if is_partial:
        return UNHANDLED
    if kind is Kind.POINTWISE and not (call.op.name == "where" and len(call.args) + len(call.kwargs) == 1):
        return _pointwise(call, only_shards=only_shards)
    if kind is Kind.REDUCTION and len(call.tensors) == 1 and first.numel() and not first.is_meta:
        return _reduction(call, first)
    if kind is Kind.RESHAPE and len(call.tensors) == 1 and not call.needs_grad:
        return _reshape(call, first)
    # Only on an accelerator does DTensor give each shard its own random numbers. A CPU would repeat them.
    if kind is Kind.RANDOM and only_shards and not first.is_cpu and call.op.name in _OFFSET_DRAWS:
        return call.run()
    return UNHANDLED


def _pointwise(call: Call, *, only_shards: bool) -> Any:
    like = call.shards[0] if call.target is None else call.target
    if not isinstance(like, DTensor):
        return UNHANDLED
    all_alike = all(is_alike(each, like) for each in call.shards)
    if only_shards and all_alike and (call.target is None or call.needs_grad):
        with suppress(NotImplementedError):  # DTensor has no rule for this function.
            return call.run()
    in_hook = graph_task_id() != -1 and torch.broadcast_shapes(*(each.shape for each in call.tensors)) == like.shape
    if call.needs_grad or not (call.target is not None or in_hook):
        return UNHANDLED
    if not all_alike:
        whole.expect_all_ranks(next(each for each in call.shards if not is_alike(each, like)), call.op.name)

    def part(tensor: torch.Tensor) -> torch.Tensor:
        if is_alike(tensor, like):
            return local_tensor(tensor)
        tensor = whole.gather(tensor) if isinstance(tensor, DTensor) else tensor
        return whole.part_for(like, tensor).to(like.device) if tensor.ndim else tensor

    result = call.run(part)
    if call.target is None:
        return tree_map_only(torch.Tensor, lambda each: whole.wrap(each, spec_of(like)), result)
    torch.autograd.graph.increment_version(like)
    return like


def _reduction(call: Call, shard: DTensor) -> Any:
    """A reduction over all elements, as the reduction of each rank's result. Only scalars travel."""
    name, (_, *others), kwargs = call.op.name, call.args or (None,), call.kwargs
    is_norm = name.endswith("norm")
    order: Any = next(iter(others), kwargs.get("p", kwargs.get("ord"))) if is_norm else None
    if (
        not call.args
        or any(each is not None for each in (*others[is_norm:], kwargs.get("dim"), kwargs.get("axis")))
        or kwargs.get("keepdim")
        or (order is not None and name == "linalg_norm")  # These are norms of a matrix.
        or (order not in (None, "fro") and (isinstance(order, str) or order == 0))
    ):
        return UNHANDLED

    def reduce(tensor: torch.Tensor) -> torch.Tensor:
        return call.op.func(tensor.reshape(-1), *others, **kwargs)

    if name == "linalg_vector_norm" and whole.is_called_from(whole.CLIPPING) and order > 0:
        return call.run() if order < inf else partial_max_norm(shard)
    whole.expect_all_ranks(shard, name)
    if name == "mean":
        dtype = kwargs.get("dtype") or shard.dtype
        sums = whole.reduce_each(shard, lambda local: local.sum(dtype=torch.promote_types(dtype, torch.float32)))
        return (sums.sum() / shard.numel()).to(dtype)
    results = whole.reduce_each(shard, reduce)
    return results.sum() if name == "count_nonzero" else reduce(results)


def partial_max_norm(shard: DTensor) -> DTensor:
    """The infinity norm, before its collective. Torch's own fails on a rank that has no elements."""
    local = local_tensor(shard)
    norm = torch.linalg.vector_norm(local if local.numel() else local.new_zeros(1), inf)
    placements = [Replicate() if each.is_replicate() else Partial("max") for each in shard.placements]
    return whole.wrap(norm, spec_of(shard), placements, ())


def _reshape(call: Call, shard: DTensor) -> Any:
    """It stays sharded if each rank's part of the result is a view of its part of `shard`."""
    result = call.run(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    mesh, local = shard.device_mesh, local_tensor(shard)
    dims = [each.dim for each in shard.placements if not each.is_replicate()]  # type: ignore[attr-defined]
    num_parts = prod(size for size, each in zip(mesh.shape, shard.placements, strict=True) if not each.is_replicate())
    is_even_flattening = result.ndim == 1 and dims == [0] and shard.shape[0] % num_parts == 0
    keeps_split_dims = all(result.shape[: dim + 1] == shard.shape[: dim + 1] for dim in dims)
    if not (is_even_flattening or keeps_split_dims) or result.dtype != shard.dtype or not local.is_contiguous():
        return UNHANDLED
    part = whole.own_part(result, mesh, shard.placements)
    return whole.wrap(local.view(part.shape), spec_of(shard), shape=result.shape)


def _on_copies(call: Call, sources: dict[int, Source]) -> Any:
    """Run the call on whole copies of its shards, and add their sources to `sources`."""
    first = call.tensors[0]
    if is_in_function_forward() and any(each.ndim for each in call.others):
        raise TwinshardError(
            f"An autograd.Function, such as a fused loss, was given a sharded tensor of shape "
            f"{tuple(call.shards[0].shape)}. Pass it `weight.full_tensor()`, which also averages the gradient."
        )
    is_written_locally = call.op.kind in (Kind.INDEXED_WRITE, Kind.RANDOM) and not call.needs_grad
    for shard in call.shards:
        if id(shard) in sources:
            continue
        if is_written_locally and shard is first and sum(each is first for each in call.tensors) == 1:
            sources[id(shard)] = Source(shard, whole.in_place_of(shard))
        else:
            whole.expect_all_ranks(shard, call.op.name)
            sources[id(shard)] = Source(shard, whole.gather(shard))
    result = call.run(lambda tensor: sources[id(tensor)].copy if isinstance(tensor, DTensor) else tensor)
    if call.op.kind is Kind.RANDOM and call.target is None:
        return whole.scatter(result, call.shards[0])
    return result


def _shares_memory(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.untyped_storage() is other.untyped_storage()
