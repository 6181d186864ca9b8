"""The executor: issues the schedule's operations, and their waits, on real streams and buffers."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

import torch

from twinshard.engine.buffers import Buffer, Lease
from twinshard.engine.units import Form, Unit
from twinshard.plan.operations import Operation, Resource
from twinshard.plan.schedule import NUM_BUFFERS, Finish, State, Trigger, Units, advance
from twinshard.transport.messages import packed_chunks
from twinshard.transport.streams import Event
from twinshard.transport.transport import Transport


class Executor:
    def __init__(self, units: Sequence[Unit], transport: Transport, *, fp8: bool) -> None:
        self._units, self._transport, self._fp8 = units, transport, fp8
        self.state = State()
        self.buffers: dict[Resource, Buffer] = {}
        self.host_copies: dict[int, torch.Tensor] = {}
        self._in_flight: deque[Event] = deque()
        self._interrupted = False

    def run(self, trigger: Trigger, transfer: Callable[[], Event] | None = None) -> tuple[Operation, ...]:
        """Issue the operations for `trigger`. `transfer` starts the one that moves gradients, if there is one."""
        if self._interrupted:
            self._recover()
        # An out-of-memory error can stop this halfway, with the state ahead of the facts.
        self._interrupted = True
        self.state, operations = advance(self.state, trigger)
        for operation in operations:
            if operation.is_transfer:
                if operation.waits:
                    self._transport.stream.follow_compute()
                self._in_flight.append(transfer() if transfer else self._gather(operation))
            elif operation.waits:
                self._transport.wait(self._in_flight[operation.waits - 1])
                for _ in range(operation.waits):
                    self._in_flight.popleft()
        self._interrupted = False
        return operations

    def weights_of(self, unit: Unit) -> Lease:
        buffer = self.state.buffer_of(unit.number)
        lease = self.buffers[buffer].lease if buffer else None
        assert lease is not None and lease.form is unit.weights, f"{unit.name} is not gathered"
        return lease

    def kept(self) -> Units:
        """The units of which a copy exists that a pass could reuse."""
        if self._interrupted:
            self._recover()
        return self.state.kept()

    def lossy(self, unit: Unit) -> list[bool]:
        """Which members are gathered in fp8."""
        fp8 = self._fp8 and unit.kind == "block"
        return [fp8 and len(member.shape) > 1 and member.dtype.is_floating_point for member in unit.members]

    def own_rows(self, unit: Unit) -> Iterable[torch.Tensor]:
        """The flat part of each member's gathered copy, or else of its host-local copy, that came from this rank."""
        rank, route, form = self._transport.rank, self._transport.route, unit.weights
        if self.state.buffer_of(unit.number) is not None:
            return self.weights_of(unit).own_rows(rank)
        pack = self.host_copies[unit.number].view(route.num_hosts, -1)[rank // route.ranks_per_host]
        chunks = packed_chunks(pack, form.layout, form.dtypes, self.lossy(unit))
        return (chunk[: member.shard.numel()] for chunk, member in zip(chunks, unit.members, strict=True))

    def take(self, resource: Resource, form: Form, size_bytes: int = 0) -> Lease:
        """Lease a buffer, which is allocated on first use, at `size_bytes` if that is more than `form` needs."""
        if resource not in self.buffers:
            self.buffers[resource] = Buffer(self._transport, max(size_bytes, form.layout.size_bytes))
        return self.buffers[resource].take(form)

    def arrange(self, resident: Units, host_local: Units) -> None:
        """Change which units keep their weights. Gathered copies are dropped, and their memory is freed."""
        if (resident, host_local) != (self.state.resident, self.state.host_local):
            self.run(Finish())
            self.state = self.state._replace(resident=resident, host_local=host_local)
            self.release(lambda resource: resource.kind in ("gather", "resident"))

    def release(self, chosen: Callable[[Resource], bool]) -> None:
        """Free the chosen buffers and forget every gathered copy. No unit may be in use."""
        self.run(Finish())
        self.state = State(self.state.resident, self.state.host_local)
        self.buffers = {resource: buffer for resource, buffer in self.buffers.items() if not chosen(resource)}
        self.host_copies.clear()

    def end_spill(self) -> None:
        """Go back to two gather buffers. No unit may be in use."""
        if len(self.state.pool) > NUM_BUFFERS:
            for number in range(NUM_BUFFERS, len(self.state.pool)):
                self.buffers.pop(Resource("gather", number), None)
            self.state = self.state._replace(pool=tuple(entry for entry in self.state.pool if entry[0] < NUM_BUFFERS))

    def _gather(self, operation: Operation) -> Event:
        assert operation.unit is not None and operation.buffer is not None
        unit, transport = self._units[operation.unit], self._transport
        is_new = operation.buffer.kind == "gather" and operation.buffer not in self.buffers
        lease = self.take(operation.buffer, unit.weights, self._largest_bytes() if is_new else 0)
        keeps_copy = unit.number in self.state.host_local
        by_host = keeps_copy or transport.route.two_level_gathers
        message = lease.message(transport, operation.buffer, by_host=by_host, fp8=self.lossy(unit))
        if keeps_copy and unit.number not in self.host_copies:
            self.host_copies[unit.number] = transport.allocate(message.stage[0].nbytes)
        shards = [member.shard for member in unit.members] if operation.kind == "gather" else None
        return transport.gather(unit.name, message, shards, self.host_copies.get(unit.number))

    def _largest_bytes(self) -> int:
        return max(unit.weights.layout.size_bytes for unit in self._units if unit.number not in self.state.resident)

    def _recover(self) -> None:
        if self._in_flight:
            self._transport.wait(self._in_flight[-1])
            self._in_flight.clear()
        self.state = State(self.state.resident, self.state.host_local)
        self._interrupted = False
