"""The executor: issues the schedule's operations, and their waits, on real streams and buffers."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

import torch

from twinshard.comm.messages import packed_chunks
from twinshard.comm.streams import Event
from twinshard.comm.transport import Transport
from twinshard.engine.params.group import ParamGroup
from twinshard.engine.runtime.buffers import BufferPool, BufferView
from twinshard.plan.buffers import NUM_BUFFERS
from twinshard.plan.operations import Operation, Resource
from twinshard.plan.routes import HostCopy
from twinshard.plan.schedule import GroupSet, State, Trigger, advance


class Executor:
    """Owns the schedule's state and the collectives in flight, and places the waits between the streams."""

    def __init__(self, groups: Sequence[ParamGroup], transport: Transport, pool: BufferPool, *, fp8: bool) -> None:
        self._groups, self._transport, self._pool, self._fp8 = groups, transport, pool, fp8
        self.state = State()
        # With each event, the memory that must not be freed until compute has waited for it.
        self._in_flight: deque[tuple[Event, torch.Tensor | None]] = deque()
        self._interrupted = False

    def run(self, trigger: Trigger, collective: Callable[[], Event] | None = None) -> tuple[Operation, ...]:
        """Issue the operations for `trigger`. If one of them moves gradients, `collective` starts it."""
        self._recover()
        # Ctrl-C or an out-of-memory error can stop this halfway, and the state then claims gathers that never ran.
        self._interrupted = True
        self.state, operations = advance(self.state, trigger)
        # A transfer waits for all compute so far. Compute waits for the oldest `waits` transfers, and the last of
        # those implies the others, since one stream runs them in order.
        for operation in operations:
            if operation.is_transfer:
                if operation.waits:
                    self._transport.stream.follow_compute()
                buffer = operation.buffer
                held = self._pool.buffers[buffer].memory if buffer and buffer.kind == "outer" else None
                self._in_flight.append((collective() if collective else self._all_gather(operation), held))
            elif operation.waits:
                self._transport.wait(self._in_flight[operation.waits - 1][0])
                for _ in range(operation.waits):
                    self._in_flight.popleft()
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
        rank, route, bucket = self._transport.rank, self._transport.route, group.weights
        if self.state.buffer_of(group.number) is not None:
            return self.weights_of(group).own_rows(rank)
        pack = self._pool.host_copies[group.number].view(route.num_hosts, -1)[rank // route.ranks_per_host]
        chunks = packed_chunks(pack, bucket.layout, bucket.dtypes, self.lossy(group))
        return (chunk[: param.shard.numel()] for chunk, param in zip(chunks, group.params, strict=True))

    def arrange(self, resident: GroupSet, host_local: GroupSet) -> None:
        """Change which groups keep their weights. No group may be unsharded."""
        if (resident, host_local) != (self.state.resident, self.state.host_local):
            self.discard(lambda resource: resource.kind in ("gather", "resident"))
            self.state = self.state._replace(resident=resident, host_local=host_local)

    def discard(self, chosen: Callable[[Resource], bool]) -> None:
        """Forget every gathered copy, and free the chosen buffers. No group may be unsharded."""
        self._drain()  # `Finish` would leave an unused prefetch from a host-local copy in flight.
        self._pool.free(chosen, host_copies=True)

    def shrink_to_two_buffers(self) -> None:
        """Free the gather buffers that were added while more than two blocks were unsharded at once."""
        if len(self.state.pool) > NUM_BUFFERS:
            self.state = self.state._replace(pool=tuple(entry for entry in self.state.pool if entry[0] < NUM_BUFFERS))
            self._pool.free(lambda resource: resource.kind == "gather" and resource.number >= NUM_BUFFERS)

    def _all_gather(self, operation: Operation) -> Event:
        assert operation.group is not None and operation.buffer is not None
        group, buffer, transport = self._groups[operation.group], operation.buffer, self._transport
        # A gather buffer serves any block, so it starts at the size of the largest.
        is_new = buffer.kind == "gather" and buffer not in self._pool.buffers
        view = self._pool.take(buffer, group.weights, self._largest_bytes() if is_new else 0)
        keeps_copy = group.number in self.state.host_local
        use: HostCopy = "read" if operation.kind == "regather" else "keep" if keeps_copy else "none"
        message = view.message(transport, buffer, by_host=transport.route.gathers_by_host(use), fp8=self.lossy(group))
        copy = self._pool.host_copy(group.number, message.stage[0].nbytes) if keeps_copy else None
        shards = [param.shard for param in group.params]
        for index, param in enumerate(group.params if group.has_extensions and use != "read" else ()):
            if param.extension:  # Its chunk is made on the compute stream, which the transfer must then follow.
                shards[index] = param.extension.pre_all_gather(param.shard)
                transport.stream.share(shards[index])
        return transport.all_gather(group.name, message, shards, use, copy)

    def _largest_bytes(self) -> int:
        return max(each.weights.layout.size_bytes for each in self._groups if each.number not in self.state.resident)

    def _recover(self) -> None:
        if self._interrupted:
            self._drain()

    def _drain(self) -> None:
        """Wait for all that was issued, and trust no gathered copy."""
        self._interrupted = True
        if self._in_flight:
            self._transport.wait(self._in_flight[-1][0])
            self._in_flight.clear()
        self.state, self._interrupted = State(self.state.resident, self.state.host_local), False
