"""One bucket's gradient shards, from its first reduce-scatter in a backward pass to the end of that pass."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.distributed.tensor import DTensor

from twinshard._torch import foreach_add_, local_tensor, make_dtensor, spec_of
from twinshard.engine.params.group import Bucket, ShardedParam, sum_dtype


class GradShards:
    """Owns the memory that a bucket's reduce-scatters land in. Compute may read it only once they have ended.

    On a step's first backward they land in one new flat tensor, `undivided`, which is divided when the pass ends.
    If `.grad` exists already, each reduce-scatter is divided and added to it.
    """

    def __init__(
        self, bucket: Bucket, device: torch.device, *, adopt: bool, offload: bool, zeroed: bool = False
    ) -> None:
        """With `adopt`, an existing `.grad` is accumulated into. `zeroed` shards are valid with no reduce-scatter."""
        self.bucket = bucket
        self._on_host = offload and not zeroed
        # The communication stream adds to an existing `.grad`, so take it out of autograd's reach until the end.
        self._adopted = [_take_grad(param) if adopt and not offload else None for param in bucket.params]
        self.used = [grad is not None for grad in self._adopted]
        dtype = sum_dtype(bucket.dtypes[0])
        self.undivided: torch.Tensor | None = None
        adds_in_place = zeroed or any(self.used) or any(param.shard.dtype != dtype for param in bucket.params)
        if self._on_host or not adds_in_place:
            place = torch.device("cpu") if offload else device
            pinned = offload and device.type == "cuda"
            self.undivided = torch.empty(_numel(bucket), dtype=dtype, device=place, pin_memory=pinned)
            self.shards = _split(self.undivided, bucket)
        else:
            self.shards = [
                _zeros(param.shard) if grad is None else local_tensor(grad)
                for param, grad in zip(bucket.params, self._adopted, strict=True)
            ]
        self._is_empty = self.undivided is not None

    def destination(
        self, bucket: Bucket, scratch: Callable[[str, int], torch.Tensor], divisor: float
    ) -> tuple[torch.Tensor, Callable[[], object] | None]:
        """Where the next reduce-scatter should land, and what the communication stream should then do with it."""
        is_first, self._is_empty = self._is_empty, False
        if is_first and not self._on_host:
            assert self.undivided is not None
            return self.undivided, None
        dtype = sum_dtype(bucket.dtypes[0])
        total = scratch("total", _numel(bucket) * dtype.itemsize).view(dtype)
        if is_first:
            assert self.undivided is not None
            return total, partial(self.undivided.copy_, total, non_blocking=True)
        # Each contribution is divided exactly once: here, if it joins a gradient that already has been.
        scale = 1 / divisor if self.undivided is None else 1
        return total, partial(foreach_add_, self.shards, _split(total, bucket), alpha=scale)

    def note_used(self, used: Sequence[bool]) -> None:
        self.used = [before or now for before, now in zip(self.used, used, strict=True)]

    def results(self) -> list[DTensor | None]:
        """A gradient that no rank has stays None."""
        return [
            grad
            if grad is not None or not used
            else make_dtensor(shard.to(param.shard.dtype), spec_of(param.parameter))
            for param, shard, grad, used in zip(self.bucket.params, self.shards, self._adopted, self.used, strict=True)
        ]

    def publish(self) -> None:
        """Set `.grad`."""
        for param, grad in zip(self.bucket.params, self.results(), strict=True):
            if grad is not None:
                # Autograd may have put one there meanwhile, for a loss term computed from the shards.
                other = param.parameter.grad
                param.parameter.grad = grad if other is None else grad.add_(other)


def _take_grad(param: ShardedParam) -> DTensor | None:
    grad = param.parameter.grad
    if not isinstance(grad, DTensor) or grad.placements != param.parameter.placements:
        return None
    param.parameter.grad = None
    return grad


def _zeros(shard: torch.Tensor) -> torch.Tensor:
    """A gradient is a plain contiguous tensor, whatever the shard is."""
    return torch.zeros(shard.shape, dtype=shard.dtype, device=shard.device)


def _numel(bucket: Bucket) -> int:
    return bucket.layout.shard_bytes // bucket.dtypes[0].itemsize


def _split(flat: torch.Tensor, bucket: Bucket) -> list[torch.Tensor]:
    itemsize = bucket.dtypes[0].itemsize
    return [
        flat.as_strided(param.shard.shape, param.shard_strides, slot.shard_offset_bytes // itemsize)
        for param, slot in zip(bucket.params, bucket.layout.slots, strict=True)
    ]
