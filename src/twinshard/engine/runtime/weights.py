"""Unshards and reshards parameter groups, for any number of callers at once."""

import weakref
from collections.abc import Callable

import torch
from torch import nn

from twinshard._torch import buffer_table, parameter_table, profiler_range, uncompiled
from twinshard.engine.params.group import ShardedParam
from twinshard.engine.params.shards import Binding
from twinshard.engine.params.structure import Structure
from twinshard.engine.runtime.checks import WRITTEN_IN_FORWARD, Checker
from twinshard.engine.runtime.executor import Executor
from twinshard.engine.runtime.lockstep import Lockstep
from twinshard.engine.runtime.unsharded import GradientSink, UnshardedGroup
from twinshard.errors import TwinshardError
from twinshard.plan.order import BlockOrder
from twinshard.plan.schedule import GroupSet, Unshard
from twinshard.plan.script import Step


class Weights:
    """Owns the groups that are unsharded now. One stays so until each `unshard` of it has had its `reshard`."""

    def __init__(
        self,
        structure: Structure,
        executor: Executor,
        checker: Checker,
        reduce_dtype: torch.dtype | None,
        *,
        uses_shards: bool,
    ) -> None:
        self._groups, self._executor, self._checker = structure.groups, executor, checker
        self._reduce_dtype = reduce_dtype
        self._modules = {id(table := parameter_table(module)): (module, list(table)) for module in structure.names}
        self.uses_shards = uses_shards  # On one rank the shards can be the weights, and nothing is gathered.
        self.unsharded: dict[int, UnshardedGroup] = {}
        self.in_use: GroupSet = frozenset()  # The keys of `unsharded`, for quick comparison.
        self.by_user: GroupSet = frozenset()  # The groups that the user has unsharded with `module.unshard()`.
        self._by_module: dict[nn.Module, GroupSet] = {}  # The same, for each module that holds them.
        self.order = BlockOrder([group.number for group in self._groups if group.kind == "block"])
        self.latest_graph: Callable[[], object] = lambda: None  # It gives None once the last forward's graph is gone.

    @uncompiled(callees=True)
    def unshard(
        self, numbers: GroupSet, sink: Callable[[], GradientSink], lockstep: Lockstep, *, prefetch: bool
    ) -> None:
        """All-gather the groups that no buffer holds, and put their weights in the modules."""
        new = tuple(sorted(numbers - self.in_use))
        if new and not self.uses_shards:
            lockstep.reach(step := Step("all-gather", new, tuple(sorted(self.in_use)), prefetch))
            self.all_gather(step, backward=lockstep.is_backward)
        self._install(numbers, sink)

    @uncompiled(callees=True)
    def hold_for_user(self, module: nn.Module, numbers: GroupSet, sink: Callable[[], GradientSink]) -> None:
        """Keep groups unsharded outside any pass, until `reshard_user_groups`. Buffers must hold them already."""
        if module not in self._by_module:
            self._install(numbers, sink)
            self._by_module[module] = numbers
            self.by_user |= numbers

    def _install(self, numbers: GroupSet, sink: Callable[[], GradientSink]) -> None:
        for number in sorted(numbers - self.in_use):
            group = self._groups[number]
            buckets = group.grad_buckets(self._reduce_dtype, split=not self.uses_shards)
            buckets = () if torch.is_inference_mode_enabled() else buckets
            view = None if self.uses_shards else self._executor.weights_of(group)
            self.unsharded[number] = UnshardedGroup(group, view, buckets, sink)
            if buckets:
                self.latest_graph = weakref.ref(self.unsharded[number])
        self.in_use = frozenset(self.unsharded)
        for number in numbers:
            self.unsharded[number].num_users += 1

    def all_gather(self, step: Step, *, backward: bool = False) -> None:
        """Bring a step's groups into buffers, and prefetch the next blocks. All ranks do so, needed here or not.

        The step may evict a group that only this rank is using. Its weights then keep their memory, as any alias does.
        """
        pinned = frozenset(step.pinned)
        if not self._checker.unverified.isdisjoint(
            step.groups
        ):  # The call that began this pass reaches outside itself.
            self._checker.before_forward(pinned, None)
        for number in step.groups:
            if self._groups[number].kind == "block":
                self.order.visit(number, backward=backward)
        upcoming = self.order.upcoming(backward=backward) if step.prefetch else ()
        with profiler_range("wait for", self._groups[step.groups[-1]].name):
            self._executor.run(Unshard(step.groups, upcoming, pinned))

    @uncompiled(callees=True)
    def reshard(self, numbers: GroupSet, *, check: bool = False) -> None:
        """Put the shards back. The buffers keep their contents. With `check`, a write to them is an error."""
        edited: ShardedParam | None = None
        for number in sorted(numbers):
            unsharded = self.unsharded[number]
            unsharded.num_users -= 1
            if unsharded.num_users:
                continue
            view, moved = unsharded.view, unsharded.moved()
            edited = self.unsharded.pop(number).reshard(moved, self._undo_parametrization) or edited
            self.in_use = frozenset(self.unsharded)
            if view is not None:
                view.was_aliased |= view.is_aliased()
                if check and edited is None:
                    self._checker.expect_unwritten(view, moved)
        if check and edited is not None:
            self._checker.drop_all(self.in_use)
            raise TwinshardError(WRITTEN_IN_FORWARD.format(edited.name))

    def reshard_user_groups(self, only: nn.Module | None = None) -> None:
        """Undo `hold_for_user`, for one module or for all."""
        for module in [module for module in self._by_module if only is None or module is only]:
            numbers = self._by_module.pop(module)
            self.by_user = frozenset().union(*self._by_module.values())
            self.reshard(numbers, check=True)

    def reset(self) -> None:
        """Put all shards back, whatever state an interrupted `unshard` or `reshard` has left."""
        self.unsharded.clear()
        self._by_module.clear()
        self.in_use = self.by_user = frozenset()
        for group in self._groups:
            for param in group.params:
                for table, key in param.bindings:
                    if not isinstance(table.get(key), nn.Parameter | None):
                        table[key] = param.parameter

    def _undo_parametrization(self, binding: Binding, weight: object) -> bool:
        """PEFT parametrizes a weight for one call. Torch takes it for a buffer, and puts it back as one afterwards."""
        table, key = binding
        module, order = self._modules[id(table)]
        if buffer_table(module).get(key) is not weight:
            return False
        table[key] = buffer_table(module).pop(key)
        for name in filter(table.__contains__, order):
            table[name] = table.pop(name)
        return True
