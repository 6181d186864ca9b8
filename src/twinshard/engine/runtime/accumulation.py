"""What backward passes leave for later ones under `no_sync()`, and the user's settings that decide it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from twinshard._torch import local_part
from twinshard.comm import comparison
from twinshard.engine.params.group import Bucket, ShardedParam
from twinshard.engine.runtime.buffers import BufferView
from twinshard.engine.runtime.checks import Checker
from twinshard.errors import TwinshardError
from twinshard.plan.operations import Resource

_EDITED = (
    "The gradients of {} and its block were changed while no_sync() held part of them back. "
    "Change them after a backward outside no_sync(), or discard them with zero_grad(set_to_none=True)."
)


@dataclass
class GradSync:
    """What the user sets between passes, through `no_sync()` and FSDP2's setters. It outlives a model's engines."""

    reduce_scatter: bool = True  # It is False under `no_sync()`.
    all_reduce: bool = True  # Over the replicas of HSDP.
    zero_unused: bool = False  # A parameter that no rank used gets zeros rather than None.
    divide_factors: frozenset[float | None] = frozenset({None})  # None stands for the number of ranks.

    def divisor(self, num_ranks: int, num_replicas: int) -> float:
        """What the sum over one replica's ranks is divided by."""
        factor, *others = self.divide_factors
        if others:
            raise TwinshardError(
                "set_gradient_divide_factor gave the modules of one model different factors. Call it on every "
                "module that was passed to fully_shard, with the same factor."
            )
        return num_ranks if factor is None else factor / num_replicas


@dataclass
class LocalSum:
    """One bucket's unsharded gradients, summed on this rank until they are reduce-scattered."""

    view: BufferView
    used: list[bool]  # Which parameters have had a gradient on this rank.
    # What the last pass left in each `.grad`, to show what the user has done since: a copy of the gradient that was
    # there already, or the value that fills a placeholder. It is None during a pass.
    left: dict[ShardedParam, torch.Tensor | float] | None = None


class Accumulation:
    """Owns the gradients that still lack a collective. They stay valid for as long as the `.grad` they belong to."""

    def __init__(self) -> None:
        self.local_sums: dict[Resource, LocalSum] = {}
        # The buckets whose `.grad` has been reduce-scattered, but not yet all-reduced over the replicas.
        self.not_all_reduced: dict[tuple[ShardedParam, ...], Bucket] = {}

    def incomplete(self) -> list[DTensor]:
        """The parameters whose `.grad` lacks contributions that were made under `no_sync()`."""
        buckets = [*(total.view.bucket for total in self.local_sums.values()), *self.not_all_reduced.values()]
        return [param.parameter for bucket in buckets for param in bucket.params if param.parameter.grad is not None]

    def discard_cleared_sums(self, checker: Checker) -> None:
        """Discard the sums whose `.grad` the user has cleared, and check that the others are as we left them."""
        watched: dict[ShardedParam, tuple[torch.Tensor, torch.Tensor | float]] = {}
        for buffer, total in list(self.local_sums.items()):
            params, left, total.left = total.view.bucket.params, total.left, None
            if left is None or all(param.parameter.grad is None for param in params):  # None: a pass was interrupted.
                del self.local_sums[buffer]
                continue
            for index, param in enumerate(params):
                grad: Any = param.parameter.grad
                if param in left and grad is None:
                    total.view.tensors[index].zero_()
                    total.used[index] = False
                elif param in left:
                    watched[param] = (local_part(grad).reshape(-1), left[param])
                    if isinstance(left[param], float):
                        param.parameter.grad = None
        if watched:
            pairs = (
                (now, torch.full_like(now, left) if isinstance(left, float) else left) for now, left in watched.values()
            )
            checker.expect_equal(comparison.compare(pairs, next(iter(watched)).shard.device), list(watched), _EDITED)

    def remember_grads(self, placeholders: set[ShardedParam]) -> None:
        """Note what each `.grad` holds as a pass ends. Those of `placeholders` exist only for the user to clear."""
        for total in self.local_sums.values():
            total.left = {}
            for param in total.view.bucket.params:
                if param.parameter.grad is None:
                    continue
                local = local_part(param.parameter.grad)
                if param in placeholders:
                    # With a tiny value rather than zero, the next pass can tell if the user has scaled or zeroed it.
                    total.left[param] = torch.finfo(local.dtype).tiny
                    local.fill_(total.left[param])
                else:
                    total.left[param] = local.flatten().clone()
