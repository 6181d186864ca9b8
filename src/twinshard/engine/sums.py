"""One unit's gradient shards, from the first reduction of a backward pass to its end."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.distributed.tensor import DTensor

from twinshard._torch import foreach_add_, make_dtensor
from twinshard.engine.units import Form, Member, sum_dtype


class Sums:
    """Either new memory that a reduction lands in, `undivided` until the pass ends, or shards that it is added to."""

    def __init__(self, form: Form, device: torch.device, *, adopt: bool, offload: bool, zeroed: bool = False) -> None:
        self.form = form
        self._staged = offload and not zeroed
        # The communication stream adds to an existing `.grad`, so take it out of autograd's reach until the end.
        self._adopted = [_take_grad(member) if adopt and not offload else None for member in form.members]
        self.used = [grad is not None for grad in self._adopted]
        dtype = sum_dtype(form.dtypes[0])
        self.undivided: torch.Tensor | None = None
        if self._staged or not (
            zeroed or any(self.used) or any(member.shard.dtype != dtype for member in form.members)
        ):
            place = torch.device("cpu") if offload else device
            pinned = offload and device.type == "cuda"
            self.undivided = torch.empty(_numel(form), dtype=dtype, device=place, pin_memory=pinned)
            self.shards = _split(self.undivided, form)
        else:
            self.shards = [
                torch.zeros_like(member.shard) if grad is None else grad._local_tensor
                for member, grad in zip(form.members, self._adopted, strict=True)
            ]
        self._empty = self.undivided is not None

    def receive(
        self, form: Form, scratch: Callable[[str, int], torch.Tensor], divisor: float
    ) -> tuple[torch.Tensor, Callable[[], object] | None]:
        """Where the next reduction should land, and what the communication stream should then do with it."""
        empty, self._empty = self._empty, False
        if empty and not self._staged:
            assert self.undivided is not None
            return self.undivided, None
        dtype = sum_dtype(form.dtypes[0])
        total = scratch("total", _numel(form) * dtype.itemsize).view(dtype)
        if empty:
            assert self.undivided is not None
            return total, partial(self.undivided.copy_, total, non_blocking=True)
        # Each contribution is divided exactly once: here, if it joins a gradient that already has been.
        scale = 1 / divisor if self.undivided is None else 1
        return total, partial(foreach_add_, self.shards, _split(total, form), alpha=scale)

    def note(self, used: Sequence[bool]) -> None:
        self.used = [before or now for before, now in zip(self.used, used, strict=True)]

    def results(self) -> list[DTensor | None]:
        """A gradient that no rank has stays None."""
        return [
            grad if grad is not None or not used else make_dtensor(shard.to(member.shard.dtype), member.parameter._spec)
            for member, shard, grad, used in zip(self.form.members, self.shards, self._adopted, self.used, strict=True)
        ]

    def publish(self) -> None:
        for member, grad in zip(self.form.members, self.results(), strict=True):
            if grad is not None:
                # Autograd may have put one there meanwhile, for a loss term computed from the shards.
                other = member.parameter.grad
                member.parameter.grad = grad if other is None else grad.add_(other)


def _take_grad(member: Member) -> DTensor | None:
    grad = member.parameter.grad
    if not isinstance(grad, DTensor) or grad.placements != member.parameter.placements:
        return None
    member.parameter.grad = None
    return grad


def _numel(form: Form) -> int:
    return form.layout.shard_bytes // form.dtypes[0].itemsize


def _split(flat: torch.Tensor, form: Form) -> list[torch.Tensor]:
    itemsize = form.dtypes[0].itemsize
    return [
        flat.as_strided(member.shard.shape, member.strides, slot.shard_offset_bytes // itemsize)
        for member, slot in zip(form.members, form.layout.slots, strict=True)
    ]
