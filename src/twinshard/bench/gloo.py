"""Transfers for FSDP2's public hooks that spare it Gloo's waste, so that a race on CPUs is a fair one."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

_GATHER_TAG, _REDUCE_TAG = 1, 2


class _Pending(dist.Work):
    """The sends and receives of one collective, as one handle."""

    def __init__(self, works: list[dist.Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: object = None) -> bool:
        while self._works:
            self._works.pop().wait()
        return True


class _Transfer:
    """The allocation that FSDP2 asks of every custom collective."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class InPlaceGather(_Transfer):
    """Gloo's all-gather copies through a temporary, and blocks. This sends into place, while compute goes on."""

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> dist.Work:
        rows = output_tensor.view(group.size(), -1)  # FSDP2 has already written this rank's row.
        works = [group.recv([rows[other]], other, _GATHER_TAG) for other in _others(group)]
        return _Pending(works + [group.send([input_tensor], other, _GATHER_TAG) for other in _others(group)])


class InPlaceReduce(_Transfer):
    """Gloo's reduce-scatter is an all-reduce. This sends half the bytes. FSDP2 needs the sum when the call returns."""

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        rows, others = input_tensor.view(group.size(), -1), _others(group)
        inboxes = [output_tensor, *(torch.empty_like(output_tensor) for _ in others[1:])]
        works = [group.recv([inbox], other, _REDUCE_TAG) for inbox, other in zip(inboxes, others, strict=True)]
        _Pending(works + [group.send([rows[other]], other, _REDUCE_TAG) for other in others]).wait()
        for row in (*inboxes[1:], rows[group.rank()]):
            output_tensor.add_(row)
        if op == dist.ReduceOp.AVG:
            output_tensor.div_(group.size())


def _others(group: dist.ProcessGroup) -> list[int]:
    return [(group.rank() + distance) % group.size() for distance in range(1, group.size())]
