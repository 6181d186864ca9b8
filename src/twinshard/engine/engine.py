"""The engine of one model: keeps units gathered while they are in use, and brackets each forward and backward pass."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import compress
from threading import get_ident
from typing import TYPE_CHECKING

import torch
from torch import nn

from twinshard._torch import (
    call_after_backward,
    graph_task_id,
    profiler_range,
    uncompiled,
    unshared_gradient_references,
)
from twinshard.engine.checks import WRITTEN_BEFORE_BACKWARD, WRITTEN_IN_FORWARD, PendingChecks, compare_with_shards
from twinshard.engine.executor import Executor
from twinshard.engine.gradients import Gradients, Switches
from twinshard.engine.guard import Guard, refuse_second_thread
from twinshard.engine.linear import Tape
from twinshard.engine.structure import Structure
from twinshard.engine.units import Form, Member, Unit
from twinshard.engine.uses import Use
from twinshard.errors import RankMismatchError, TwinshardError
from twinshard.options import Options
from twinshard.plan.choices import Plan
from twinshard.plan.order import Order
from twinshard.plan.schedule import Drop, Finish, Need, Units, Verify
from twinshard.transport.transport import Transport

if TYPE_CHECKING:
    from twinshard.engine.budget import Budgeter

engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()

# The host waits for the checks of this many passes in each direction. A program that writes where it should not
# mostly does so from the start, and so learns of it before any update.
_NUM_AWAITED_PASSES = 3


class Observer:
    """Hears what the engine does within its passes, in order to measure it."""

    def call_enters(self, module: nn.Module, arguments: object) -> Tape | None:
        """The returned tape is shown the call's linear layers."""

    def call_begins(self, module: nn.Module) -> Callable[[torch.Tensor], object] | None:
        """The module's weights are there. The returned function is shown each activation that it saves."""

    def call_ends(self, module: nn.Module, output: object) -> None:
        pass

    def block_resumes(self, unit: Unit | None) -> None:
        """Backward moves to a block, or with None out of one."""

    def backward_ends(self) -> None:
        pass


class Engine:
    def __init__(
        self, structure: Structure, transport: Transport, options: Options, switches: Switches, guard: Guard
    ) -> None:
        self.structure, self.transport, self.options = structure, transport, options
        self.units = structure.units
        self.executor = Executor(self.units, transport, fp8=options.gather_dtype is not None)
        self.gradients = Gradients(self.executor, transport, options, switches)
        self.observer = Observer()
        self.budgeter: Budgeter | None = None
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.next_plan: Plan | None = None  # adopted when the next forward pass begins
        self.uses: dict[int, Use] = {}  # the units in use
        self.held: Units = frozenset()  # the same, for quick comparison
        self.latest_graph: Callable[[], object] = lambda: None  # None once the last forward's graph is dropped
        self.tape: Tape | None = None
        self._order = Order([unit.number for unit in self.units if unit.kind == "block"])
        self._num_calls = 0
        self._resumed: Units = frozenset()
        self.unsharded: Units = frozenset()
        self._in_backward = False
        self.guard, self.checks = guard, PendingChecks()
        self.updated: set[int] = set()  # the units that an optimizer has written since the last pass began
        self._unverified: Units = frozenset()  # the copies from earlier passes that this pass has not compared yet
        self._num_forwards = self._num_backwards = 0
        self._edits_before_backward = False  # The program has done so once, so every backward waits to find out.
        self._backward_task = -1
        self.thread = -1  # of the running forward pass, or of the one that the running backward pass belongs to
        # On one rank the shards are the weights, unless they need a cast or a move.
        uncast = all(member.dtype == member.shard.dtype for member in structure.members.values())
        self.in_place = options.mesh.size() == 1 and uncast and not options.offload and options.route == "auto"
        if self.in_place:
            unshared_gradient_references(transport.device)  # This runs a backward, which must not start in another.
        engines.add(self)

    @property
    def is_idle(self) -> bool:
        return not self._num_calls and not self._in_backward and not self.unsharded

    def adopt(self, plan: Plan) -> None:
        """Every rank must adopt the same plan at the same point, while no unit is in use."""
        self.plan = plan
        self.gradients.free_unused_sums()
        if plan.frugal != self.gradients.frugal:
            self.gradients.frugal = plan.frugal
            self.free_memory()
        self.choices = dict(zip(self.structure.blocks, plan.blocks, strict=True))
        units = self.structure.unit_of
        chosen = {units[block].number: choice for block, choice in self.choices.items() if block in units}
        outer = {unit.number for unit in self.units if unit.kind != "block"}
        two_levels = self.transport.route.ranks_per_host > 1
        self.executor.arrange(
            frozenset(outer | {number for number, choice in chosen.items() if choice.weights == "resident"}),
            frozenset(number for number, choice in chosen.items() if choice.weights == "host-local" and two_levels),
        )
        self.gradients.deferred = frozenset(number for number, choice in chosen.items() if choice.reduce == "once")
        self.next_plan = None

    @uncompiled(callees=True)
    def begin_call(self, arguments: object, expected: Units | None) -> None:
        """The outermost call outside backward is a forward pass. It probably needs `expected`, or if None all units."""
        if graph_task_id() != -1:
            self._begin_backward(None)
        elif not self._num_calls:
            self.thread = get_ident()
            if self.is_idle:
                if self.budgeter is not None and arguments is not None:
                    self.budgeter.forward_begins(arguments)
                if self.next_plan is not None:
                    self.adopt(self.next_plan)
            self._drop_stale_copies("begin forward", expected)
        self._num_calls += 1

    @uncompiled(callees=True)
    def end_call(self, *, failed: bool) -> None:
        self._num_calls -= 1
        if self.is_idle:
            if not failed:
                self._order.visit(None, backward=False)
            self.executor.run(Finish())
            self.executor.end_spill()
            if not self.structure.blocks and (self.options.reshard_after_forward or not torch.is_grad_enabled()):
                self.free_memory()
            if not failed:
                self._num_forwards += 1
                # With gradients, the vote at the start of backward comes soon enough.
                if (wait := self._num_forwards <= _NUM_AWAITED_PASSES) or not torch.is_grad_enabled():
                    self.confirm("end forward", wait=wait)
        if self.options.offload and not self._num_calls and not self._in_backward:
            self.transport.stream.drain()  # Queued copies still read the pinned shards, which the user may now write.

    def confirm(self, label: str, flags: Sequence[bool] = (), *, wait: bool) -> Sequence[bool]:
        """Vote on `flags`, and raise on all ranks if a check has failed on any."""
        failed, *anywhere = self.transport.vote(label, [self.checks.has_failed(wait=wait), *flags])()
        if failed:
            self.gradients.discard_held()
            self._drop_all_copies()
            raise TwinshardError(self.checks.take_failure(self.transport.collect))
        return anywhere

    @uncompiled(callees=True)
    def recover(self, *, always: bool = False) -> None:
        """Undo what an interrupted pass has left. Ctrl-C can stop any of our own clean-up halfway."""
        if self._in_backward:  # It failed, and autograd has not let go of it yet.
            self._end_backward(failed=True)
        if always or self._num_calls or self.uses.keys() != self.unsharded:
            self.uses.clear()
            self.held = self._resumed = self.unsharded = frozenset()
            for member in self.structure.members.values():
                for table, key in member.bindings:
                    if not isinstance(table.get(key), nn.Parameter | None):
                        table[key] = member.parameter
            self._num_calls, self.tape = 0, None
            with suppress(RankMismatchError):
                self.executor.run(Finish())

    @uncompiled(callees=True)
    def hold(self, units: Iterable[int], *, prefetch: bool) -> None:
        """Put the whole weights of `units` in their modules, until as many calls of `release`."""
        new = tuple(sorted(set(units) - self.held))
        if new and not self.in_place:
            if not self._unverified.isdisjoint(new):  # The call that began this pass has reached outside its module.
                self._drop_stale_copies("reach further", None)
            for number in new:
                if self.units[number].kind == "block":
                    self._order.visit(number, backward=self._in_backward)
            upcoming = self._order.upcoming(backward=self._in_backward) if prefetch else ()
            with profiler_range("wait for", self.units[new[-1]].name):
                self.executor.run(Need(new, upcoming, self.held))
        for number in new:
            self.uses[number] = self._use(self.units[number])
        self.held = frozenset(self.uses)
        for number in units:
            self.uses[number].num_holders += 1

    @uncompiled(callees=True)
    def release(self, units: Iterable[int], *, check: bool = False) -> None:
        """With `check`, make sure that the weights were not written to."""
        edited: Member | None = None
        for number in sorted(units):
            use = self.uses[number]
            use.num_holders -= 1
            if use.num_holders:
                continue
            lease, edited = use.lease, self.uses.pop(number).end() or edited
            self.held = frozenset(self.uses)
            if lease is not None:
                lease.was_aliased |= lease.is_aliased()
                if check and edited is None and not self._in_backward and number not in self.updated:
                    compared = compare_with_shards([use.unit], self.executor, self.transport.device)
                    self.checks.expect_equal(compared, use.unit.members, WRITTEN_IN_FORWARD)
        if edited is not None and check:
            self._drop_all_copies()
            raise TwinshardError(WRITTEN_IN_FORWARD.format(edited.name))

    @uncompiled(callees=True)
    def resume(self, thread: int, units: Units) -> None:
        """Backward is about to run a node that a forward on `thread` made while `units` were in use."""
        if graph_task_id() == -1 or (units <= self.held and thread == self.thread):
            return
        self._begin_backward(thread)
        if units <= self.held:
            return
        self._let_go(self._resumed - units)
        blocks = [self.units[number] for number in units if self.units[number].kind == "block"]
        self.hold(units - self._resumed, prefetch=bool(blocks))
        self._resumed = units
        self.observer.block_resumes(max(blocks, key=lambda unit: unit.number, default=None))

    def unshard(self, units: Units) -> None:
        """Hold units outside any pass, until `reshard`."""
        self.begin_call(None, units)
        try:
            self.hold(units - self.unsharded, prefetch=False)
            self.unsharded |= units
        finally:
            self.end_call(failed=False)
        self.executor.run(Finish())

    def reshard(self) -> None:
        if self.unsharded:
            units, self.unsharded = self.unsharded, frozenset()
            self.release(units, check=True)

    def free_memory(self) -> None:
        """Give back the buffers, until the next pass. A held gradient keeps its own."""
        if self.is_idle:
            self.executor.release(lambda resource: resource.kind != "sum")
            self.transport.release_scratch()

    def _use(self, unit: Unit) -> Use:
        forms = unit.gradients(self.options.reduce_dtype, in_parts=not self.in_place)
        forms = () if torch.is_inference_mode_enabled() else forms
        lease = None if self.in_place else self.executor.weights_of(unit)
        use = Use(unit, lease, forms, self.gradients, partial(self._gradients_arrive, self.thread))
        if forms:
            self.latest_graph = weakref.ref(use)
        return use

    def _drop_stale_copies(self, label: str, expected: Units | None) -> None:
        """A shard that changed on one rank makes the copies of its unit stale on all."""
        stale = [
            unit.number not in self.held and (unit.look_for_changes() or unit.number in self.updated)
            for unit in self.units
        ]
        self.updated &= self.held
        kept = self.executor.kept() - self.held
        due = kept if expected is None else kept & expected
        self._unverified = kept - due
        # Backward reuses the copies of its forward, and a training step must not wait for the device to confirm them.
        wait = not self._in_backward or self._num_backwards <= _NUM_AWAITED_PASSES or self._edits_before_backward
        if due:
            self.executor.run(Verify(due))
        if doubtful := [self.units[number] for number in sorted(due) if not stale[number]]:
            compared = compare_with_shards(doubtful, self.executor, self.transport.device)
            if wait or compared.is_ready():
                owners = [unit.number for unit in doubtful for _ in unit.members]
                for number in compress(owners, compared.differences()):
                    stale[number] = True
                    self._edits_before_backward |= self._in_backward
            else:
                members = [member for unit in doubtful for member in unit.members]
                self.checks.expect_equal(compared, members, WRITTEN_BEFORE_BACKWARD)
        if self._in_backward:
            stale = list(self.confirm(label, stale, wait=wait))
        else:
            result = self.transport.vote(label, stale)
            if not all(stale[number] for number in kept):  # After an optimizer's step there is nothing to wait for.
                stale = list(result())
        if any(stale):
            dropped = frozenset(compress(range(len(stale)), stale))
            self.executor.run(Drop(dropped))
            self._unverified -= dropped

    def _drop_all_copies(self) -> None:
        self.executor.run(Drop(frozenset(range(len(self.units))) - self.held))

    def _gradients_arrive(self, thread: int, form: Form) -> None:
        self._begin_backward(thread)
        unit = form.unit
        if unit.kind == "block" and form.part == 0 and unit.number in self._resumed:
            self._let_go(frozenset({unit.number}))
            self.observer.block_resumes(None)

    def _let_go(self, units: Units) -> None:
        self._resumed -= units
        self.release(units)

    def _begin_backward(self, thread: int | None) -> None:
        """Under reentrant checkpointing the first, outermost backward makes the pass, and nested ones join it.

        `thread` ran the forward whose graph this backward has reached.
        """
        if self._in_backward:
            if thread not in (None, self.thread) and graph_task_id() != self._backward_task:
                refuse_second_thread()
            return
        self.guard.begin_backward()
        self._ending = _Ending(self)
        call_after_backward(self._ending.callback())
        self.reshard()
        self.gradients.begin(self.checks)
        self._backward_task, self.thread = graph_task_id(), self.thread if thread is None else thread
        self._num_backwards += 1
        self._in_backward = True
        self.observer.block_resumes(None)
        if not self.in_place:
            self._drop_stale_copies("begin backward", None)

    def _end_backward(self, *, failed: bool) -> None:
        self._ending.cancel()
        try:
            self._let_go(self._resumed & self.uses.keys())
            self.observer.block_resumes(None)
            with profiler_range("end", "backward"):
                self.gradients.end(failed=failed)
        except BaseException:
            failed = True
            raise
        finally:
            self._in_backward = False
            try:
                if failed and self.guard.forward_thread is None:
                    self.recover(always=True)
            finally:
                self.guard.backward_thread = None
        self._order.visit(None, backward=True)
        if self.is_idle:
            self.executor.end_spill()
            if not self.structure.blocks:  # its buffers are the whole model, which is not ours to keep
                self.free_memory()
        self.observer.backward_ends()
        if self.budgeter is not None:
            self.budgeter.backward_ends(syncing=self.gradients.switches.syncing)


class _Ending:
    """Ends a backward pass once: when autograd calls back, or when it drops the callback because the pass failed."""

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine

    def callback(self) -> Callable[[], None]:
        def succeed() -> None:
            self._end(failed=False)

        weakref.finalize(succeed, self._end, failed=True).atexit = False
        return succeed

    def cancel(self) -> None:
        self._engine = None

    @uncompiled(callees=True)
    def _end(self, *, failed: bool) -> None:
        if self._engine is None:
            return
        # A failed pass is already raising its own error.
        with suppress(RankMismatchError) if failed else nullcontext():
            self._engine._end_backward(failed=failed)
