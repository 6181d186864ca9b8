"""A gradient's way from autograd, through a reduce buffer, to `.grad`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from twinshard._torch import foreach_add_, foreach_copy_, foreach_div_, graph_task_id
from twinshard.engine.buffers import Lease
from twinshard.engine.checks import HELD_GRADIENT_EDITED, PendingChecks
from twinshard.engine.executor import Executor
from twinshard.engine.sums import Sums
from twinshard.engine.units import Form, Member, sum_dtype
from twinshard.errors import TwinshardError
from twinshard.options import Options
from twinshard.plan.operations import Resource
from twinshard.plan.schedule import Average, Fill, Finish, Reduce
from twinshard.transport import comparison
from twinshard.transport.transport import Transport

Grads = Sequence[torch.Tensor | None]


@dataclass
class Switches:
    """What the user sets between passes."""

    syncing: bool = True  # False under `no_sync()`
    averaging: bool = True  # over replicas
    zero_unused: bool = False  # a parameter that no rank used gets zeros rather than None
    divide_factors: frozenset[float | None] = frozenset({None})  # None is the number of ranks


@dataclass
class _Claim:
    """A reduce buffer that one use of a unit is filling."""

    owner: tuple[object, Form, int]  # the use, the part, and the backward pass
    buffer: Resource
    lease: Lease
    written: set[int]


@dataclass
class _Held:
    """A whole gradient, summed on this rank until it is reduced."""

    lease: Lease
    used: list[bool]
    # What the last pass left in each member's `.grad`, to show what the user has done since: a copy of the gradient
    # that was there already, or the value of a placeholder's elements.
    left: dict[Member, torch.Tensor | float] | None = None


class Gradients:
    def __init__(self, executor: Executor, transport: Transport, options: Options, switches: Switches) -> None:
        self._executor, self._transport, self._options = executor, transport, options
        self.switches = switches
        self.deferred: frozenset[int] = frozenset()  # the units that hold their gradient while not syncing
        self.frugal = False
        self._claims: dict[Resource, _Claim] = {}
        self._held: dict[Resource, _Held] = {}
        self._sums: list[Sums] = []
        self._open_sums: dict[tuple[object, ...], Sums] = {}
        self._unaveraged: dict[tuple[object, ...], Form] = {}

    @property
    def divisor(self) -> float:
        """Of the sum over one replica's ranks."""
        factor, *others = self.switches.divide_factors
        if others:
            raise TwinshardError(
                "set_gradient_divide_factor gave the modules of one model different factors. Call it on every "
                "module that was passed to fully_shard, with the same factor."
            )
        return self._transport.route.num_ranks if factor is None else factor / self._transport.num_replicas

    @property
    def _averaging(self) -> bool:
        return self.switches.syncing and self.switches.averaging

    def incomplete(self) -> list[DTensor]:
        """The parameters whose `.grad` lacks contributions that were made under `no_sync()`."""
        forms = [held.lease.form for held in self._held.values()] + list(self._unaveraged.values())
        return [member.parameter for form in forms for member in form.members if member.parameter.grad is not None]

    def free_unused_sums(self) -> None:
        self._executor.run(Finish())
        for buffer in [
            buffer for buffer in self._executor.buffers if buffer.kind == "sum" and buffer not in self._held
        ]:
            del self._executor.buffers[buffer]

    def begin(self, checks: PendingChecks) -> None:
        """Start a backward pass. Discard the `no_sync()` sums whose `.grad` was cleared, and check the others."""
        self._sums, self._open_sums, self._claims = [], {}, {}  # an interrupted pass may have left some
        watched: dict[Member, tuple[torch.Tensor, torch.Tensor | float]] = {}
        for buffer, held in list(self._held.items()):
            members, left, held.left = held.lease.form.members, held.left, None
            if left is None or all(member.parameter.grad is None for member in members):
                del self._held[buffer]
                continue
            for index, member in enumerate(members):
                grad: Any = member.parameter.grad
                if member in left and grad is None:
                    held.lease.tensors[index].zero_()
                    held.used[index] = False
                elif member in left:
                    watched[member] = (grad._local_tensor.detach().reshape(-1), left[member])
                    if isinstance(left[member], float):
                        member.parameter.grad = None
        if watched:
            pairs = (
                (now, torch.full_like(now, left) if isinstance(left, float) else left) for now, left in watched.values()
            )
            compared = comparison.compare(pairs, next(iter(watched)).shard.device)
            checks.expect_equal(compared, list(watched), HELD_GRADIENT_EDITED)

    def discard_held(self) -> None:
        self._held.clear()

    def slot(self, use: object, form: Form, index: int) -> torch.Tensor | None:
        """Where one gradient of `use` may be computed in place, unless something is there already."""
        # The root's gradient is complete only at the end, and would keep a buffer from the blocks until then.
        if self._holds(form) or form.unit.kind == "root":
            return None
        claim = self._claim(use, form)
        if index in claim.written:
            return None
        claim.written.add(index)
        return claim.lease.tensors[index].data

    def contribute(self, use: object, form: Form, grads: Grads) -> None:
        """Start reducing the whole gradients of one use of a unit."""
        if not self._holds(form):
            claim = self._fill(use, form, grads)
            self._reduce(claim.buffer, claim.lease, self._sums_for(form), [grad is not None for grad in grads])
            return
        buffer = _sum_buffer(form)
        if buffer in self._held and self._held[buffer].lease.form is not form.summed:
            self._reduce_held(buffer)
        self._executor.run(Fill(form.unit.number, "sum", buffer.part))
        if buffer not in self._held:
            lease = self._executor.take(buffer, form.summed)
            lease.memory.zero_()
            self._held[buffer] = _Held(lease, [False] * len(grads))
        held = self._held[buffer]
        if present := {index: grad for index, grad in enumerate(grads) if grad is not None}:
            foreach_add_([held.lease.tensors[index] for index in present], list(present.values()))
        for index in present:
            held.used[index] = True
        if self.switches.syncing and form.unit.kind != "norms":
            self._reduce_held(buffer)

    def reduce_now(self, use: object, form: Form, grads: Grads) -> Grads:
        """Return finished gradient shards, for autograd to pass to hooks or to the caller of `autograd.grad`."""
        claim = self._fill(use, form, grads)
        sums = Sums(form, self._transport.device, adopt=False, offload=self._options.offload)
        self._reduce(claim.buffer, claim.lease, sums, [grad is not None for grad in grads], average=True)
        self._settle([sums], vote=True, replicas=True)
        return sums.results()

    def end(self, *, failed: bool) -> None:
        """End a backward pass: wait for its reductions, divide, and set `.grad`."""
        reduced = {member for sums in self._sums for member in sums.form.members}
        held_back = [member for held in self._held.values() for member in held.lease.form.members]
        blank = {member for member in held_back if member.parameter.grad is None and member not in reduced}
        try:
            for buffer, held in list(self._held.items()):
                is_norms = held.lease.form.unit.kind == "norms"
                if failed and is_norms:
                    del self._held[buffer]
                elif not failed and (self.switches.syncing or is_norms):
                    self._reduce_held(buffer)
                else:
                    self._sums_for(held.lease.form, zeroed=True).note(held.used)
            if self._averaging and not failed:
                for form in list(self._unaveraged.values()):
                    self._average(self._sums_for(form, zeroed=True))
            self._settle(self._sums, vote=not failed, replicas=self._averaging)
            for sums in self._sums:
                sums.publish()
        finally:
            self._sums, self._open_sums, self._claims = [], {}, {}
        for held in self._held.values():
            held.left = {}
            for member in held.lease.form.members:
                if (grad := member.parameter.grad) is None:
                    continue
                local = grad._local_tensor.detach()  # type: ignore[attr-defined]
                if member in blank:  # Zeros would not show that the user has scaled or zeroed them.
                    held.left[member] = torch.finfo(local.dtype).tiny
                    local.fill_(held.left[member])
                else:
                    held.left[member] = local.flatten().clone()

    def _holds(self, form: Form) -> bool:
        deferred = not self.switches.syncing and form.unit.number in self.deferred
        return deferred or form.unit.kind == "norms" or _sum_buffer(form) in self._held

    def _claim(self, use: object, form: Form) -> _Claim:
        owner = (use, form, graph_task_id())
        for claim in self._claims.values():
            if claim.owner == owner:
                return claim
        by_part = form.num_parts > 1 and not self.frugal
        into: Any = "outer" if form.unit.kind != "block" else "part" if by_part else "next"
        (operation,) = self._executor.run(Fill(form.unit.number, into, form.part or 0))
        assert operation.buffer is not None
        lease = self._executor.take(operation.buffer, form)
        self._claims[operation.buffer] = claim = _Claim(owner, operation.buffer, lease, set())
        return claim

    def _fill(self, use: object, form: Form, grads: Grads) -> _Claim:
        claim = self._claim(use, form)
        del self._claims[claim.buffer]
        slots, sources = [], []
        for slot, grad in zip(claim.lease.tensors, grads, strict=True):
            if grad is None:
                slot.zero_()  # it still holds another unit's gradient
            elif not grad.is_set_to(slot):
                slots.append(slot)
                sources.append(grad if grad.ndim else grad.expand_as(slot))
        foreach_copy_(slots, sources)
        return claim

    def _sums_for(self, form: Form, *, zeroed: bool = False) -> Sums:
        offload = self._options.offload
        if offload or form.members not in self._open_sums:
            self._open_sums[form.members] = Sums(
                form, self._transport.device, adopt=True, offload=offload, zeroed=zeroed
            )
            self._sums.append(self._open_sums[form.members])
        return self._open_sums[form.members]

    def _reduce_held(self, buffer: Resource) -> None:
        held = self._held.pop(buffer)
        self._reduce(buffer, held.lease, self._sums_for(held.lease.form), held.used)

    def _reduce(self, buffer: Resource, lease: Lease, sums: Sums, used: list[bool], *, average: bool = False) -> None:
        form, transport = lease.form, self._transport
        dtype = sum_dtype(form.dtypes[0])
        total, then = sums.receive(form, partial(transport.scratch, lane=buffer.lane), self.divisor)
        # fp16 would overflow in a host's partial sum, and wider gradients would lose bits.
        narrow = self._options.reduce_dtype == torch.bfloat16 and dtype == torch.float32
        message = lease.message(transport, buffer, by_host=True)
        start = partial(
            transport.reduce,
            form.name,
            message,
            total,
            buffer.lane,
            partial_dtype=torch.bfloat16 if narrow else dtype,
            then=then,
        )
        self._executor.run(Reduce(form.unit.number, buffer), start)
        sums.note(used)
        if self.frugal and buffer.kind == "outer":  # its memory lives until the transfer has ended
            del self._executor.buffers[buffer]
        if transport.num_replicas > 1:
            self._unaveraged[form.members] = form
            if self._averaging or average or self._options.offload:
                self._average(sums)

    def _average(self, sums: Sums) -> None:
        """Averaging twice changes nothing, so this may take in what earlier passes left in `.grad`."""
        form = sums.form
        del self._unaveraged[form.members]
        start = partial(self._transport.average, form.name, sums.shards, sum_dtype(form.dtypes[0]))
        self._executor.run(Average(form.unit.number), start)

    def _settle(self, all_sums: list[Sums], *, vote: bool, replicas: bool) -> None:
        """Wait for the reductions, learn which gradients any rank has, and divide."""
        flags = [used for sums in all_sums for used in sums.used]
        result = self._transport.vote("end backward", flags) if vote else None
        self._executor.run(Finish())
        if self._options.offload:
            self._transport.stream.drain()
        if undivided := [sums.undivided for sums in all_sums if sums.undivided is not None]:
            foreach_div_(undivided, self.divisor)
        if result is not None:
            anywhere = iter(self._transport.vote_among_replicas("end backward", result()) if replicas else result())
            for sums in all_sums:
                sums.used = [next(anywhere) or self.switches.zero_unused for _ in sums.used]


def _sum_buffer(form: Form) -> Resource:
    return Resource("sum", form.unit.number, form.part or 0)
