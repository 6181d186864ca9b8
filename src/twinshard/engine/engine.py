"""The engine of one model: keeps units gathered while they are in use, and brackets each forward and backward pass."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING

import torch
from torch import nn

from twinshard._torch import call_after_backward, graph_task_id, profiler_range, uncompiled
from twinshard.engine.executor import Executor
from twinshard.engine.gradients import Gradients, Switches
from twinshard.engine.linear import Tape
from twinshard.engine.structure import Structure
from twinshard.engine.units import Form, Member, Unit
from twinshard.engine.uses import Use
from twinshard.errors import RankMismatchError, TwinshardError
from twinshard.options import Options
from twinshard.plan.choices import Plan
from twinshard.plan.order import Order
from twinshard.plan.schedule import Drop, Finish, Need, Units
from twinshard.transport.transport import Transport

if TYPE_CHECKING:
    from twinshard.engine.budget import Budgeter

engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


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
    def __init__(self, structure: Structure, transport: Transport, options: Options, switches: Switches) -> None:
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
        self._unsharded: Units = frozenset()
        self._in_backward = False
        self._unchecked = {unit.number for unit in self.units if unit.kind != "block" or not options.gather_dtype}
        # On one rank the shards are the weights, unless they need a cast or a move.
        uncast = all(member.dtype == member.shard.dtype for member in structure.members.values())
        self.in_place = options.mesh.size() == 1 and uncast and not options.offload and options.route == "auto"
        engines.add(self)

    @property
    def is_idle(self) -> bool:
        return not self._num_calls and not self._in_backward and not self._unsharded

    def adopt(self, plan: Plan) -> None:
        """Every rank must adopt the same plan at the same point, while no unit is in use."""
        self.plan, self.next_plan = plan, None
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

    @uncompiled(callees=True)
    def begin_call(self, arguments: object) -> None:
        """The outermost call outside backward is a forward pass."""
        if graph_task_id() != -1:
            self._begin_backward()
        elif not self._num_calls:
            if self._in_backward:  # it failed, and autograd has not let go of it yet
                self._end_backward(failed=True)
            if self.is_idle:
                if self.budgeter is not None and arguments is not None:
                    self.budgeter.forward_begins(arguments)
                if self.next_plan is not None:
                    self.adopt(self.next_plan)
            self._drop_stale_copies("forward")
        self._num_calls += 1

    @uncompiled(callees=True)
    def end_call(self, *, failed: bool) -> None:
        self._num_calls -= 1
        if self.is_idle:
            if not failed:
                self._order.visit(None, backward=False)
            self.executor.run(Finish())
            self.executor.end_spill()
            # With gradients, the vote at the start of backward comes soon enough.
            if not failed and not torch.is_grad_enabled() and not self.transport.is_confirmed:
                self.transport.vote("end forward")()
            if not self.structure.blocks and (self.options.reshard_after_forward or not torch.is_grad_enabled()):
                self.free_memory()

    @uncompiled(callees=True)
    def hold(self, units: Iterable[int], *, prefetch: bool) -> None:
        """Put the whole weights of `units` in their modules, until as many calls of `release`."""
        new = tuple(sorted(set(units) - self.held))
        if new and not self.in_place:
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
        """With `check`, raise if the weights were written to."""
        edited: Member | None = None
        for number in sorted(units):
            use = self.uses[number]
            use.num_holders -= 1
            if not use.num_holders:
                try:
                    if check and number in self._unchecked and not self.in_place:
                        edited = self._first_difference(use) or edited
                finally:
                    edited = self.uses.pop(number).end() or edited
                    self.held = frozenset(self.uses)
        if edited is not None and check:
            self.executor.run(Drop(frozenset(range(len(self.units))) - self.held))
            raise TwinshardError(
                f"{edited.name} was changed during forward, where it is a gathered copy, so the change would be lost. "
                "Change it between steps, or make it a module buffer."
            )

    @uncompiled(callees=True)
    def resume(self, units: Units) -> None:
        """Backward is about to run a node that was made while `units` were in use."""
        if units <= self.held or graph_task_id() == -1:
            return
        self._begin_backward()
        self._let_go(self._resumed - units)
        blocks = [self.units[number] for number in units if self.units[number].kind == "block"]
        self.hold(units - self._resumed, prefetch=bool(blocks))
        self._resumed = units
        self.observer.block_resumes(max(blocks, key=lambda unit: unit.number, default=None))

    def unshard(self, units: Units) -> None:
        """Hold units outside any pass, until `reshard`."""
        self.begin_call(None)
        try:
            self.hold(units - self._unsharded, prefetch=False)
            self._unsharded |= units
        finally:
            self.end_call(failed=False)
        self.executor.run(Finish())

    def reshard(self) -> None:
        if self._unsharded:
            units, self._unsharded = self._unsharded, frozenset()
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
        use = Use(unit, lease, forms, self.gradients, self._gradients_arrive)
        if forms:
            self.latest_graph = weakref.ref(use)
        return use

    def _first_difference(self, use: Use) -> Member | None:
        """Only a comparison sees a `.data` edit, which is too slow for more than a unit's first use."""
        self._unchecked.discard(use.unit.number)
        differences = use.differences(self.options.mesh.get_local_rank(self.options.mesh.ndim - 1))
        anywhere = self.transport.vote(f"check {use.unit.name}", differences)()
        return next((member for member, differs in zip(use.unit.members, anywhere, strict=True) if differs), None)

    def _drop_stale_copies(self, direction: str) -> None:
        """A shard that changed on one rank makes the copies of its unit stale on all."""
        changed = [unit.number not in self.held and unit.look_for_changes() for unit in self.units]
        result = self.transport.vote(f"begin {direction}", changed)
        state = self.executor.state
        kept = {*state.gathered, *state.copied, *(holder for _, holder in state.pool if holder is not None)}
        if not all(changed[number] for number in kept):  # after an optimizer's step there is nothing to wait for
            changed = list(result())
        if any(changed):
            self.executor.run(Drop(frozenset(number for number, flag in enumerate(changed) if flag)))

    def _gradients_arrive(self, form: Form) -> None:
        self._begin_backward()
        unit = form.unit
        if unit.kind == "block" and form.part == 0 and unit.number in self._resumed:
            self._let_go(frozenset({unit.number}))
            self.observer.block_resumes(None)

    def _let_go(self, units: Units) -> None:
        self._resumed -= units
        self.release(units)

    def _begin_backward(self) -> None:
        """Under reentrant checkpointing the first, outermost backward makes the pass, and nested ones join it."""
        if not self._in_backward:
            self.reshard()
            self.gradients.begin()
            self._in_backward = True
            self.observer.block_resumes(None)
            self._ending = _Ending(self)
            call_after_backward(self._ending.callback())
            if not self.in_place:
                self._drop_stale_copies("backward")

    def _end_backward(self, *, failed: bool) -> None:
        self._ending.cancel()
        try:
            self._let_go(self._resumed)
            self.observer.block_resumes(None)
            with profiler_range("end", "backward"):
                self.gradients.end(failed=failed)
        finally:
            self._in_backward = False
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
