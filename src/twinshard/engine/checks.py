"""Checks by content. No flag of torch's sees every write to a tensor, so twinshard compares the values themselves.

Version counters miss `.data`, fused optimizers, replayed CUDA graphs and raw pointers. A rank therefore compares
its own rows of a gathered copy with its shard, which is one pass over its share of the unit. If the rows of all
ranks match, the copy is current.

A GPU answers only once it has caught up with the host. Where the answer decides what is gathered next, the host
waits for it. Where it can only be an error, the host goes on, and raises it on all ranks at a later vote.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch

from twinshard.engine.executor import Executor
from twinshard.engine.units import Member, Unit
from twinshard.transport import comparison
from twinshard.transport.messages import rounded_to_fp8

# What to say about the first parameter that differs.
WRITTEN_IN_FORWARD = (
    "{} was changed during forward, where it is a gathered copy, so the change would be lost. "
    "Change it between steps, or make it a module buffer."
)
WRITTEN_BEFORE_BACKWARD = (
    "{} was changed between a forward pass and its backward, which used the earlier values. "
    "Change parameters after backward."
)
HELD_GRADIENT_EDITED = (
    "The gradients of {} and its block were changed while no_sync() held part of them back. "
    "Change them after a backward outside no_sync(), or discard them with zero_grad(set_to_none=True)."
)


def compare_with_shards(units: Sequence[Unit], executor: Executor, device: torch.device) -> comparison.Comparison:
    """Compare the gathered copies of `units` with what a gather would bring now, member by member."""

    def pairs() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for unit in units:
            for member, rows, lossy in zip(unit.members, executor.own_rows(unit), executor.lossy(unit), strict=True):
                shard = member.shard.detach().reshape(-1).to(device, non_blocking=True)
                yield rows, (rounded_to_fp8(shard) if lossy else shard).to(rows.dtype)

    return comparison.compare(pairs(), device)


class PendingChecks:
    """The comparisons that must find no difference, from when they are queued until their answer is read."""

    def __init__(self) -> None:
        self._queue: deque[tuple[comparison.Comparison, Sequence[Member], str]] = deque()
        self._failure: str | None = None

    def expect_equal(self, compared: comparison.Comparison, members: Sequence[Member], message: str) -> None:
        self._queue.append((compared, members, message))

    def has_failed(self, *, wait: bool) -> bool:
        """Whether a check has failed on this rank. Without `wait`, only those that the device has finished count."""
        while self._queue and (wait or self._queue[0][0].is_ready()):
            compared, members, message = self._queue[0]
            differences = compared.differences()
            if self._failure is None and any(differences):
                self._failure = message.format(members[differences.index(True)].name)
            self._queue.popleft()
        return self._failure is not None

    def take_failure(self, collect: Callable[[str | None], Sequence[str | None]]) -> str:
        """The message of the first rank that has one. Later checks may only repeat it, so they are dropped."""
        own, self._failure = self._failure, None
        self._queue.clear()
        return next(filter(None, collect(own)))
