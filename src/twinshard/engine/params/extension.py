"""FSDP2's all-gather extensions, with which a tensor subclass, such as torchao's float8 weight, chooses what travels.

A shard's `fsdp_pre_all_gather` gives the tensors to send, and its `fsdp_post_all_gather` makes the unsharded weight
from those of all ranks. To the transport they are one chunk of bytes, so they take any route and are prefetched.
"""

import inspect
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from twinshard.comm import groups
from twinshard.errors import TwinshardError
from twinshard.options import Options
from twinshard.plan.layout import CHUNK_ALIGNMENT_BYTES, round_up

_METHODS = ("fsdp_pre_all_gather", "fsdp_post_all_gather")


def has_extension(name: str, local: torch.Tensor) -> bool:
    """Whether a local tensor has the two methods. Without them, only a plain tensor can be all-gathered."""
    found = [hasattr(local, method) for method in _METHODS]
    if not all(found) and (any(found) or is_wrapper(local)):
        raise TwinshardError(
            f"{name} is a {type(local).__name__}, which cannot be gathered as plain memory. Give it both "
            f"{' and '.join(_METHODS)}, or shard the model with dense, unquantised parameters."
        )
    return all(found)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a tensor's class implements the operators itself, as a rule on other tensors that it holds."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """The tensors that hold a subclass's memory, as far as it tells, or else the tensor itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [inner for name in tensor.__tensor_flatten__()[0] for inner in inner_tensors(getattr(tensor, name))]


class Extension:
    """Calls one parameter's two methods, and owns the metadata of its latest all-gather.

    The first method may run a collective, as float8 does for its scale. So all ranks construct this together, and
    call `pre_all_gather` at the same points.
    """

    def __init__(
        self, name: str, shard: torch.Tensor, shape: torch.Size, dim: int, module: nn.Module, options: Options
    ) -> None:
        """`shape` is that of the unsharded weight, which is sharded along `dim`."""
        group, self._device = options.mesh.get_group(options.mesh.ndim - 1), groups.device_of(options.mesh)
        self._name, self._shape, self._dim, self.num_ranks = name, shape, dim, group.size()
        self._strides = torch.empty(shape, device="meta").stride()
        mesh = options.mesh if options.mesh.ndim == 1 else DeviceMesh.from_group(group, self._device.type)
        policy = MixedPrecisionPolicy(
            options.param_dtype, options.reduce_dtype, options.output_dtype, options.cast_inputs
        )
        self._arguments = (mesh, shape, self._strides, module, policy)
        self._metadata: object = None
        is_uneven = bool(shape) and shape[dim] % self.num_ranks > 0
        if is_uneven and dim:
            raise TwinshardError(
                f"{name} has its own fsdp_pre_all_gather, so its dimension {dim} must divide among {self.num_ranks} "
                "ranks. Shard it by rows, or pad it."
            )
        # The static buffers are laid out before any all-gather, so a trial call has to show the sizes.
        inputs = self._inputs(torch.empty_like(shard, device=self._device) if shard.is_meta else shard)
        shapes = [each.shape for each in inputs]
        if is_uneven:  # The method need not pad what it returns, and the first rank has the largest shard.
            shapes = groups.collect(shapes, group)[0]
        self._kinds = [(size, each.dtype) for size, each in zip(shapes, inputs, strict=True)]
        sizes = [size.numel() * dtype.itemsize for size, dtype in self._kinds]
        alignment = CHUNK_ALIGNMENT_BYTES if len(sizes) > 1 else 1
        *starts, self.chunk_bytes = accumulate((round_up(size, alignment) for size in sizes), initial=0)
        self._spans = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]

    @torch.no_grad()
    def pre_all_gather(self, shard: torch.Tensor) -> torch.Tensor:
        """Return this rank's chunk. It is computed on the current stream."""
        inputs = self._inputs(shard)
        fits = len(inputs) == len(self._kinds) and all(
            each.dtype == dtype and each.numel() <= size.numel()
            for each, (size, dtype) in zip(inputs, self._kinds, strict=True)
        )
        if not fits:
            raise TwinshardError(
                f"fsdp_pre_all_gather of {self._name} returned other shapes or dtypes than in its first call. "
                "They must stay the same."
            )
        chunk = torch.zeros(self.chunk_bytes, dtype=torch.uint8, device=self._device)
        for each, span in zip(inputs, self._spans, strict=True):
            chunk[span].view(each.dtype)[: each.numel()].view(each.shape).copy_(each)
        return chunk

    @torch.no_grad()
    def post_all_gather(self, shard: Any, chunks: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Make the unsharded weight from a matrix of all ranks' chunks. It may alias them.

        FSDP2 keeps one weight, frees its memory and has it refilled through `out`. We ask for a new one each time, so
        that a weight which the model has kept stays valid.
        """
        outputs = []
        for (size, kind), span in zip(self._kinds, self._spans, strict=True):
            parts = chunks[:, span].view(kind).view(self.num_ranks, *(size or (1,)))
            if len(self._kinds) == 1 and not self._dim:
                outputs.append(parts.flatten(0, 1))
            else:
                outputs.append(torch.cat(parts.unbind(), self._dim if len(size) == len(self._shape) else 0))
        weight, _ = shard.fsdp_post_all_gather(tuple(outputs), self._metadata, dtype)
        if weight.shape != self._shape:  # It ends in padding, or is flat.
            weight = weight.as_strided(self._shape, self._strides)
        return weight

    @torch.no_grad()
    def _inputs(self, shard: Any) -> tuple[torch.Tensor, ...]:
        method = shard.to(self._device, non_blocking=True).fsdp_pre_all_gather
        # The first version of the interface takes the mesh alone.
        is_short = len(inspect.signature(method).parameters) == 1
        inputs, self._metadata = method(*self._arguments[: 1 if is_short else None])
        return (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs)
