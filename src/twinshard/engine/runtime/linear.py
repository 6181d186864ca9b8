"""An `nn.Linear` that computes its weight's gradient in the reduce buffer, and can skip its recomputation."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from twinshard._torch import version_of
from twinshard.engine.params.group import ShardedParam
from twinshard.engine.runtime.unsharded import UnshardedGroup

# Below this size, a Python autograd function costs more than the copy that it saves.
DIRECT_FROM_NUMEL = 2**17


class SavedMatmuls:
    """The outputs of one block call's linear layers, as in selective activation checkpointing.

    A `cheap` recomputation reads them back, in order, instead of multiplying again. They live as long as the graph.
    """

    def __init__(self) -> None:
        self.outputs: list[tuple[torch.Tensor, int]] = []  # Each with its version.
        self.replaying: deque[tuple[torch.Tensor, int]] | None = None

    def record(self, output: torch.Tensor, multiply: Callable[[], object]) -> None:
        multiply()
        self.outputs.append((output.detach(), version_of(output)))

    def next_output(self) -> torch.Tensor | None:
        """None in the first run, and for an output that the block went on to change in place."""
        if not self.replaying:
            return None
        output, version = self.replaying.popleft()
        return output if version_of(output) == version else None


def is_large(shape: torch.Size) -> bool:
    return shape.numel() >= DIRECT_FROM_NUMEL


def takes(x: object, weight: torch.Tensor) -> bool:
    """Whether `linear` would do exactly what `F.linear` does."""
    if type(x) is not torch.Tensor or type(weight) is not torch.Tensor or x.is_nested or x.layout != torch.strided:
        return False
    kind = x.device.type
    if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != x.dtype:
        return False
    return x.dtype == weight.dtype and x.is_floating_point() and x.shape[-1:] == weight.shape[1:] and x.numel() > 0


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    unsharded: UnshardedGroup,
    param: ShardedParam,
    matmuls: SavedMatmuls | None,
) -> torch.Tensor:
    known = matmuls.next_output() if matmuls else None
    # The node saves its inputs before anything is multiplied, so a checkpoint that needs no more can stop there.
    output = _Linear.apply(x, weight, bias, unsharded, param, [known])
    if matmuls is not None and matmuls.replaying is None:
        matmuls.record(output, partial(_multiply, x, weight, bias, output))
    elif known is None:
        _multiply(x, weight, bias, output)
    return output


def _multiply(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, output: torch.Tensor) -> None:
    rows, result = x.detach().reshape(-1, x.shape[-1]), output.data.view(-1, len(weight))
    if bias is None:
        torch.mm(rows, weight.detach().t(), out=result)
    else:
        torch.addmm(bias.detach(), rows, weight.detach().t(), out=result)


class _Linear(torch.autograd.Function):
    """Its forward only makes the output's memory, which `linear` fills. A list hides the known output from autograd."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: object, unsharded: object, param: object, known: Any
    ) -> Any:
        ctx.unsharded, ctx.param, ctx.input_shape = unsharded, param, x.shape
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)
        return x.new_empty(*x.shape[:-1], len(weight)) if known[0] is None else known[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        grad_x = grad_weight = None
        if weight is not None:
            grad_x = rows.mm(weight).view(ctx.input_shape)
        if x is not None:
            slot = ctx.unsharded.sink().slot(ctx.unsharded, ctx.param, x.dtype)
            grad_weight = torch.mm(rows.t(), x.reshape(-1, x.shape[-1]), out=slot)
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None, None, None, None
