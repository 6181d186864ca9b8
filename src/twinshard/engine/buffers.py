"""Static buffers, and the rule that makes them safe: memory that any tensor still aliases is never overwritten."""

from bisect import bisect_right
from collections.abc import Sequence

import torch

from twinshard._torch import counts_references, num_references
from twinshard.engine.units import Form
from twinshard.plan.operations import Resource
from twinshard.transport.messages import Message
from twinshard.transport.transport import Transport


class Lease:
    """One form's view of one buffer.

    It has a storage object of its own, which only the tensors handed to the model share.
    That storage's reference count therefore says whether any of them is still alive.
    """

    def __init__(self, form: Form, memory: torch.Tensor) -> None:
        self.form, self.memory = form, memory
        self.storage = memory.untyped_storage()[0 : memory.nbytes]
        self._offsets_bytes = [slot.offset_bytes for slot in form.layout.slots]
        with torch.inference_mode(False):
            self.tensors = [
                memory.new_empty(0, dtype=dtype).set_(self.storage, offset // dtype.itemsize, torch.Size(shape), ())
                for offset, dtype, shape in zip(self._offsets_bytes, form.dtypes, form.shapes(), strict=True)
            ]
        self._num_own_references = num_references(self.storage)
        self.was_aliased = False  # when its unit was last released
        self._own_rows: list[torch.Tensor] | None = None
        self._message: Message | None = None
        self._message_key: object = None

    def is_aliased(self) -> bool:
        if not counts_references(self.memory.device):
            return True
        return num_references(self.storage) > self._num_own_references

    def own_rows(self, rank: int) -> list[torch.Tensor]:
        """The flat part of each weight that came from this rank's shard."""
        if self._own_rows is None:
            self._own_rows = [
                self.memory[slot.offset_bytes + rank * slot.chunk_bytes :][: slot.chunk_bytes].view(member.dtype)[
                    : member.shard.numel()
                ]
                for slot, member in zip(self.form.layout.slots, self.form.members, strict=True)
            ]
        return self._own_rows

    def index_of(self, alias: torch.Tensor) -> int:
        """Which member an alias starts in."""
        return bisect_right(self._offsets_bytes, alias.storage_offset() * alias.itemsize) - 1

    def message(self, transport: Transport, buffer: Resource, *, by_host: bool, fp8: Sequence[bool] = ()) -> Message:
        if self._message is None or self._message_key != (transport.generation, by_host):
            form = self.form
            self._message = transport.message(
                form.layout, form.dtypes, self.memory, buffer.lane, by_host=by_host, fp8=fp8
            )
            self._message_key = (transport.generation, by_host)
        return self._message


class Buffer:
    def __init__(self, transport: Transport, size_bytes: int) -> None:
        self._transport = transport
        self.memory = transport.allocate(size_bytes)
        self.lease: Lease | None = None
        self.num_abandoned = 0
        self._leases: dict[Form, Lease] = {}

    def take(self, form: Form) -> Lease:
        """Hand the buffer to `form`, for overwriting.

        If a tensor of the last holder has escaped (as an output, on a `ctx`, in a cache), it keeps the old memory,
        and so stays right for as long as it lives. That changes no transfer, so ranks need not agree on it.
        """
        escaped = self.lease is not None and self.lease.is_aliased()
        if self.lease is not None and self.lease.was_aliased:
            # An alias that is gone by now may still be read by queued kernels, of which the schedule knows nothing.
            self._transport.stream.follow_compute()
            self.lease.was_aliased = False
        if escaped or self.memory.nbytes < form.layout.size_bytes:
            self.memory = self._transport.allocate(max(self.memory.nbytes, form.layout.size_bytes))
            self.num_abandoned += escaped
            self._leases.clear()
        if form not in self._leases:
            self._leases[form] = Lease(form, self.memory)
        self.lease = self._leases[form]
        return self.lease
