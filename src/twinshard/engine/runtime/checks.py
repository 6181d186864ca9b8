"""Checks by content. No flag of torch's sees every write to a tensor, so twinshard compares the values themselves.

Version counters miss `.data`, fused optimizers, replayed CUDA graphs and raw pointers. A rank therefore compares
its own rows of a gathered copy with its shard, which is one pass over its share of the group. If the rows of all
ranks match, the copy is current.

A GPU answers only once it has caught up with the host. Where the answer decides what is gathered next, the host
waits for it. Where it can only be an error, the host goes on, and all ranks raise it at a later agreement.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress

import torch

from twinshard.comm import comparison, fp8
from twinshard.comm.transport import Transport
from twinshard.engine.params.group import ParamGroup, ShardedParam
from twinshard.engine.runtime.buffers import BufferView
from twinshard.engine.runtime.executor import Executor
from twinshard.errors import TwinshardError
from twinshard.plan.schedule import Drop, GroupSet, Verify

# The host waits for the checks of this many passes in each direction. A program that writes where it should not
# mostly does so from the start, and so learns of it before any update.
_NUM_AWAITED_PASSES = 3

WRITTEN_IN_FORWARD = (
    "{} was changed during forward, where it is a gathered copy, so the change would be lost. "
    "Change it between steps, or make it a module buffer."
)
_WRITTEN_BEFORE_BACKWARD = (
    "{} was changed between a forward pass and its backward, which used the earlier values. "
    "Change parameters after backward."
)


class Checker:
    """Decides which gathered copies may be reused, and owns the comparisons whose answer the host has not read yet."""

    def __init__(self, groups: Sequence[ParamGroup], executor: Executor, transport: Transport) -> None:
        self._groups, self._executor, self._transport = groups, executor, transport
        self.updated: set[int] = set()  # The groups that an optimizer has written since the last pass began.
        self.unverified: GroupSet = frozenset()  # The copies from earlier passes that this pass has not compared.
        self._pending: deque[tuple[comparison.Comparison, Sequence[ShardedParam], str]] = deque()
        self._failure: str | None = None
        self._num_forwards = self._num_backwards = 0
        self._edits_before_backward = False  # Once the program has done so, every backward waits to find out.

    def before_forward(self, in_use: GroupSet, expected: GroupSet | None) -> None:
        """Drop the stale copies among `expected`, or among all. A shard that changed on any rank makes one stale."""
        # Only `fsdp_pre_all_gather` knows what an extension would send now, and it may run a collective.
        self.updated |= {each.number for each in self._groups if each.has_extensions and each.number not in in_use}
        stale = self._find_stale(in_use, expected, wait=True)
        anywhere = self._transport.agree("begin forward", stale)
        # After an optimizer's step every copy is stale already, so the other ranks' answer cannot matter.
        self._drop(stale if all(stale[number] for number in self._executor.kept() - in_use) else anywhere())

    def after_forward(self, agree: Callable[[bool], bool]) -> None:
        """`agree` says whether any rank has passed it True."""
        self._num_forwards += 1
        self._raise_if(agree(self._has_failed(wait=self._num_forwards <= _NUM_AWAITED_PASSES)))

    def before_backward(self, in_use: GroupSet) -> None:
        """Backward reuses the copies of its forward, and a training step must not wait for the device to say so."""
        self._num_backwards += 1
        wait = self._num_backwards <= _NUM_AWAITED_PASSES or self._edits_before_backward
        stale = self.confirm("begin backward", self._find_stale(in_use, None, wait=wait), wait=wait)
        self._edits_before_backward |= any(stale)
        self._drop(stale)

    def expect_unwritten(
        self, view: BufferView, moved: Mapping[ShardedParam, tuple[torch.Tensor, torch.Tensor]]
    ) -> None:
        """Queue the check that a forward has left its gathered weights as they were."""
        if (group := view.bucket.group).number not in self.updated:
            compared = self._compare_with_shards({group: view.own_rows(self._transport.rank)})
            self.expect_equal(compared, group.params, WRITTEN_IN_FORWARD)
        for param, (now, before) in moved.items():
            if (now.shape, now.dtype, now.device) != (before.shape, before.dtype, before.device):
                self._failure = self._failure or WRITTEN_IN_FORWARD.format(param.name)
            else:
                pair = (now.detach().reshape(-1), before.view(-1))
                self.expect_equal(comparison.compare([pair], now.device), [param], WRITTEN_IN_FORWARD)

    def expect_equal(self, compared: comparison.Comparison, params: Sequence[ShardedParam], message: str) -> None:
        """`message` is formatted with the name of the first parameter that differs."""
        self._pending.append((compared, params, message))

    def confirm(self, label: str, flags: Sequence[bool] = (), *, wait: bool) -> Sequence[bool]:
        """Return which `flags` any rank has set, or raise on all ranks if a check has failed on any."""
        failed, *anywhere = self._transport.agree(label, [self._has_failed(wait=wait), *flags])()
        self._raise_if(failed)
        return anywhere

    def confirm_alone(self) -> None:
        """Wait for this rank's checks, and raise if one has failed. It sends nothing."""
        if self._has_failed(wait=True):
            raise TwinshardError(self._take_failure())

    def drop_all(self, in_use: GroupSet) -> None:
        self._drop([group.number not in in_use for group in self._groups])

    def _raise_if(self, failed_anywhere: bool) -> None:
        if failed_anywhere:
            raise TwinshardError(next(filter(None, self._transport.collect(self._take_failure()))))

    def _find_stale(self, in_use: GroupSet, expected: GroupSet | None, *, wait: bool) -> list[bool]:
        """For each group, whether this rank knows its copies to be stale."""
        stale = [each.number not in in_use and (each.refresh() or each.number in self.updated) for each in self._groups]
        self.updated &= in_use
        kept = self._executor.kept() - in_use
        due = kept if expected is None else kept & expected
        self.unverified = kept - due
        if due:
            self._executor.run(Verify())
        if doubtful := [self._groups[number] for number in sorted(due) if not stale[number]]:
            compared = self._compare_with_shards({group: self._executor.own_rows(group) for group in doubtful})
            if wait or compared.is_ready():
                for number in compress([each.number for each in doubtful for _ in each.params], compared.differences()):
                    stale[number] = True
            else:
                params = [param for group in doubtful for param in group.params]
                self.expect_equal(compared, params, _WRITTEN_BEFORE_BACKWARD)
        return stale

    def _drop(self, stale: Sequence[bool]) -> None:
        if dropped := frozenset(compress(range(len(stale)), stale)):
            self._executor.run(Drop(dropped))
            self.unverified -= dropped

    def _compare_with_shards(self, copies: Mapping[ParamGroup, Iterable[torch.Tensor]]) -> comparison.Comparison:
        """Compare this rank's rows of some groups with what an all-gather would bring now, parameter by parameter."""
        executor, device = self._executor, self._transport.device

        def pairs() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
            for group, own_rows in copies.items():
                for param, rows, lossy in zip(group.params, own_rows, executor.lossy(group), strict=True):
                    shard = rows if param.extension else param.shard.detach().reshape(-1).to(device, non_blocking=True)
                    yield rows, (fp8.rounded(shard) if lossy else shard).to(rows.dtype)

        return comparison.compare(pairs(), device)

    def _has_failed(self, *, wait: bool) -> bool:
        """Without `wait`, only the checks that the device has finished count."""
        while self._pending and (wait or self._pending[0][0].is_ready()):
            compared, params, message = self._pending[0]
            differences = compared.differences()
            if self._failure is None and any(differences):
                self._failure = message.format(params[differences.index(True)].name)
            self._pending.popleft()
        return self._failure is not None

    def _take_failure(self) -> str | None:
        """Later checks may only repeat it, so they are dropped."""
        failure, self._failure = self._failure, None
        self._pending.clear()
        return failure
