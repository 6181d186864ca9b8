"""Static buffers, and the rule that makes them safe: memory that any tensor still aliases is never overwritten."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

import torch

from twinshard._torch import counts_references, num_references
from twinshard.comm.fp8 import wire_layout
from twinshard.comm.messages import Message
from twinshard.comm.slices import HostSlice
from twinshard.comm.transport import Transport
from twinshard.engine.params.group import Bucket
from twinshard.plan.operations import Resource


class BufferView:
    """A buffer seen as the tensors of one bucket. Its values are valid until the buffer is taken for another.

    It has a storage object of its own, which only the tensors handed to the model share.
    That storage's reference count therefore says whether any of them is still alive.
    """

    def __init__(self, bucket: Bucket, memory: torch.Tensor) -> None:
        self.bucket, self.memory = bucket, memory
        self.storage = memory.untyped_storage()[0 : memory.nbytes]
        self._offsets_bytes = [slot.offset_bytes for slot in bucket.layout.slots]
        with torch.inference_mode(False):
            self.tensors = [
                memory.new_empty(0, dtype=dtype).set_(self.storage, offset // dtype.itemsize, torch.Size(shape), ())
                for offset, dtype, shape in zip(self._offsets_bytes, bucket.dtypes, bucket.shapes(), strict=True)
            ]
        self._num_own_references = num_references(self.storage)
        self.was_aliased = False  # Whether an alias outlived a reshard.
        self._own_rows: list[torch.Tensor] | None = None
        self._message: Message | None = None
        self._generation = -1

    def is_aliased(self) -> bool:
        return not counts_references(self.memory.device) or num_references(self.storage) > self._num_own_references

    def own_rows(self, rank: int) -> Iterator[torch.Tensor]:
        """The flat part of each weight that came from this rank's shard. It is a copy if that is not contiguous."""
        if self._own_rows is None:
            self._own_rows = []
            for slot, param, dtype in zip(
                self.bucket.layout.slots, self.bucket.params, self.bucket.dtypes, strict=True
            ):
                if slot.interleaved:
                    num_lines, line_bytes, width_bytes = slot.interleaved
                    lines = self.memory[slot.offset_bytes :][: num_lines * line_bytes].view(num_lines, line_bytes)
                    self._own_rows.append(lines[:, rank * width_bytes : (rank + 1) * width_bytes].view(dtype))
                else:
                    chunk = self.memory[slot.offset_bytes + rank * slot.chunk_bytes :][: slot.chunk_bytes]
                    self._own_rows.append(chunk.view(dtype)[: param.shard.numel()])
        return (rows.contiguous().view(-1) for rows in self._own_rows)

    def index_of(self, alias: torch.Tensor) -> int:
        """Which of the bucket's parameters an alias starts in."""
        return bisect_right(self._offsets_bytes, alias.storage_offset() * alias.itemsize) - 1

    def message(self, transport: Transport, buffer: Resource, lossy: Sequence[bool] = ()) -> Message:
        """The views that a collective on this bucket needs, which are kept because making views is slow."""
        if self._message is None or self._generation != transport.generation:
            self._message = transport.message(self.bucket.layout, self.bucket.dtypes, self.memory, buffer.lane, lossy)
            self._generation = transport.generation
        return self._message


class Buffer:
    """One allocation, and its view for each bucket that it has held."""

    def __init__(self, memory: torch.Tensor) -> None:
        self.memory = memory
        self.views: dict[Bucket, BufferView] = {}
        self.current: BufferView | None = None


class BufferPool:
    """The one owner of a model's gather buffers, reduce buffers and host-local copies.

    It allocates each on first use and keeps it. Whoever frees one must first make sure that nothing will ask for its
    contents. A collective that is still in flight keeps the memory itself alive.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.buffers: dict[Resource, Buffer] = {}
        self.host_copies: dict[int, torch.Tensor] = {}  # By group.
        self._slices: dict[tuple[Resource, Bucket], HostSlice] = {}
        self.num_escapes = 0

    def take(self, resource: Resource, bucket: Bucket, least_bytes: int = 0) -> BufferView:
        """Hand a buffer to `bucket`, for overwriting.

        If a tensor of the last holder has escaped (as an output, on a `ctx`, in a cache), it keeps the old memory,
        and so stays right for as long as it lives. That changes no collective, so ranks need not agree on it.
        """
        buffer, size_bytes = self.buffers.get(resource), bucket.layout.size_bytes
        last = buffer.current if buffer else None
        if last is not None and last.was_aliased:
            # A weight outlived its reshard, so queued kernels of which the schedule knows nothing may still read this
            # buffer, even if the alias is gone by now. The collective must wait for all compute so far.
            for stream in self._transport.streams.values():
                stream.follow_compute()
            last.was_aliased = False
        escaped = last is not None and last.is_aliased()
        if buffer is None or escaped or buffer.memory.nbytes < size_bytes:
            size_bytes = max(size_bytes, buffer.memory.nbytes if buffer else least_bytes)
            # A frugal plan frees the outer buffer for the blocks to use. The executor holds it until that is safe.
            memory = self._transport.allocate(size_bytes, ordered=resource.kind == "outer")
            buffer = self.buffers[resource] = Buffer(memory)
            self.num_escapes += escaped
        if bucket not in buffer.views:
            buffer.views[bucket] = BufferView(bucket, buffer.memory)
        buffer.current = buffer.views[bucket]
        return buffer.current

    def host_slice(self, resource: Resource, bucket: Bucket, lossy: Sequence[bool], most_bytes: int) -> HostSlice:
        """A group's view of a slice, which has `most_bytes`, or of its host-local copy, which is its own."""
        if (resource, bucket) not in self._slices:
            transport, route = self._transport, self._transport.route
            layout = wire_layout(bucket.layout, bucket.dtypes, lossy, route.num_ranks)
            if resource.kind == "copy":
                memory = self.host_copies[resource.number] = transport.allocate(route.slice_bytes(layout))
            else:
                memory = transport.slice_memory(resource.number, most_bytes)[: route.slice_bytes(layout)]
            with torch.inference_mode(False):
                rows, host = memory.view(route.num_hosts, layout.shard_bytes), transport.rank // route.ranks_per_host
                self._slices[resource, bucket] = HostSlice(layout, bucket.dtypes, lossy, rows, host)
        return self._slices[resource, bucket]

    def free(self, chosen: Callable[[Resource], bool], *, host_copies: bool = False) -> None:
        self.buffers = {resource: buffer for resource, buffer in self.buffers.items() if not chosen(resource)}
        if host_copies:
            self.host_copies.clear()
            self._slices.clear()
