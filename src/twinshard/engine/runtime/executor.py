"""The executor: issues the schedule's operations, and their waits, on real streams and buffers."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch

from twinshard.comm.fp8 import wire_layout
from twinshard.comm.slices import HostSlice
from twinshard.comm.streams import Event
from twinshard.comm.transport import Transport
from twinshard.engine.params.group import ParamGroup
from twinshard.engine.runtime.buffers import BufferPool, BufferView
from twinshard.plan.buffers import NUM_BUFFERS
from twinshard.plan.operations import Access, Operation, Resource
from twinshard.plan.schedule import Finish, GroupSet, State, Trigger, advance


class Executor:
    """Owns the schedule's state and the collectives in flight, and places the waits between the streams."""

    def __init__(self, groups: Sequence[ParamGroup], transport: Transport, pool: BufferPool, *, fp8: bool) -> None:
        self._groups, self._transport, self._pool, self._fp8 = groups, transport, pool, fp8
        self.state = State(transport.route.topology)
        self._events: dict[Access, Event] = {}  # Of the latest transfer with each access.
        self._held: dict[Access, torch.Tensor] = {}  # Memory that must not be freed until compute has waited.
        self._interrupted = False

    def run(self, trigger: Trigger, reduce: Callable[[Operation], Event] | None = None) -> tuple[Operation, ...]:
        """Issue the operations for `trigger`. `reduce` starts those that move gradients, if there are any."""
        self._recover()
        # Ctrl-C or an out-of-memory error can stop this halfway, and the state then claims gathers that never ran.
        self._interrupted = True
        self.state, operations = advance(self.state, trigger)
        for operation in operations:
            access, buffer = operation.access, operation.buffer
            for wait in operation.waits:
                if access.stream == "compute":
                    self._transport.wait(wait.stream, self._events[wait])
                elif wait.stream == "compute":
                    self._transport.streams[access.stream].follow_compute()
                else:
                    self._transport.streams[access.stream].follow(self._events[wait])
            if operation.is_transfer:
                if buffer in access.reads and buffer.kind == "outer":
                    self._held[access] = self._pool.buffers[buffer].memory
                self._events[access] = reduce(operation) if reduce else self._all_gather(operation)
        if self._held:
            unseen = dict(self.state.hazards or ())["compute"]
            self._held = {access: memory for access, memory in self._held.items() if access in unseen}
        self._interrupted = False
        return operations

    def weights_of(self, group: ParamGroup) -> BufferView:
        buffer = self.state.buffer_of(group.number)
        view = self._pool.buffers[buffer].current if buffer else None
        assert view is not None and view.bucket is group.weights, f"{group.name} is not gathered"
        return view

    def kept(self) -> GroupSet:
        """The groups of which a copy exists that a pass could reuse."""
        self._recover()
        return self.state.kept()

    def lossy(self, group: ParamGroup) -> list[bool]:
        """Which of a group's parameters are all-gathered in fp8: its matrices, except those that it keeps wider."""
        if not self._fp8 or group.kind != "block":
            return [False] * len(group.params)
        plain = [param for param in group.params if not param.extension]
        matrices = [param for param in plain if len(param.shape) > 1 and param.dtype.is_floating_point]
        narrowest = min((param.dtype.itemsize for param in matrices), default=0)
        return [param in matrices and param.dtype.itemsize == narrowest for param in group.params]

    def own_rows(self, group: ParamGroup) -> Iterable[torch.Tensor]:
        """The flat part of each gathered weight, or else of its host-local copy, that came from this rank."""
        if self.state.buffer_of(group.number) is not None:
            return self.weights_of(group).own_rows(self._transport.rank)
        chunks = self._slice(Resource("copy", group.number), group).own_chunks()
        return (chunk[: param.shard.numel()] for chunk, param in zip(chunks, group.params, strict=True))

    def arrange(self, resident: GroupSet, host_local: GroupSet) -> None:
        """Change which groups keep their weights. No group may be unsharded."""
        if (resident, host_local) != (self.state.resident, self.state.host_local):
            self.discard(lambda resource: resource.kind in ("gather", "resident"))
            self.state = self.state._replace(resident=resident, host_local=host_local)

    def discard(self, chosen: Callable[[Resource], bool]) -> None:
        """Forget every gathered copy, and free the chosen buffers. No group may be unsharded."""
        self.run(Finish())
        self.state = self.state.emptied()
        self._pool.free(chosen, host_copies=True)

    def shrink_to_two_buffers(self) -> None:
        """Free the gather buffers that were added while more than two blocks were unsharded at once."""
        if len(self.state.pool) > NUM_BUFFERS:
            self.state = self.state._replace(pool=tuple(entry for entry in self.state.pool if entry[0] < NUM_BUFFERS))
            self._pool.free(lambda resource: resource.kind == "gather" and resource.number >= NUM_BUFFERS)

    def _all_gather(self, operation: Operation) -> Event:
        assert operation.group is not None
        group, buffer, transport = self._groups[operation.group], operation.buffer, self._transport
        shards = [param.shard for param in group.params]
        for index, param in enumerate(group.params if group.has_extensions and operation.kind == "gather" else ()):
            if param.extension:  # Its chunk is made on the compute stream, which the transfer must then follow.
                shards[index] = param.extension.pre_all_gather(param.shard)
                transport.streams[operation.access.stream].share(shards[index])
        if operation.between and operation.kind == "gather":
            target = self._slice(operation.between, group)
            return transport.all_gather_between_hosts(group.name, target, shards, operation)
        assert buffer is not None
        # A gather buffer serves any block, so it starts at the size of the largest.
        is_new = buffer.kind == "gather" and buffer not in self._pool.buffers
        view = self._pool.take(buffer, group.weights, self._largest_bytes() if is_new else 0)
        message = view.message(transport, buffer, self.lossy(group))
        if operation.between:
            source = self._slice(operation.between, group)
            return transport.all_gather_within_host(group.name, source, message, operation)
        return transport.all_gather(group.name, message, shards, operation)

    def _slice(self, resource: Resource, group: ParamGroup) -> HostSlice:
        return self._pool.host_slice(resource, group.weights, self.lossy(group), self._largest_slice_bytes)

    @cached_property
    def _largest_slice_bytes(self) -> int:
        route = self._transport.route
        layouts = [
            wire_layout(each.weights.layout, each.weights.dtypes, self.lossy(each), route.num_ranks)
            for each in self._groups
        ]
        return max(map(route.slice_bytes, layouts))

    def _largest_bytes(self) -> int:
        return max(each.weights.layout.size_bytes for each in self._groups if each.number not in self.state.resident)

    def _recover(self) -> None:
        """After an interrupted `run`, wait for what was issued, and trust no gathered copy."""
        if self._interrupted:
            for access, event in self._events.items():
                self._transport.wait(access.stream, event)
            self.state, self._interrupted = self.state.emptied(), False
