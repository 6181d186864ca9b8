"""Where weights wait between the two levels of an all-gather. It is also the form of a host-local copy."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch

from twinshard._torch import foreach_copy_
from twinshard.comm import fp8
from twinshard.comm.comparison import widest_word
from twinshard.plan.layout import Layout
from twinshard.plan.steps import Transfer


class HostSlice:
    """This rank's share of a parameter group within its host: the chunks of the ranks in its position on all hosts.

    It owns views only. Its values are valid from an all-gather between the hosts until its memory is reused.
    """

    def __init__(
        self, layout: Layout, dtypes: Sequence[torch.dtype], lossy: Sequence[bool], rows: torch.Tensor, host: int
    ) -> None:
        """`layout` has the sizes that travel, and `rows` the bytes of one rank's chunks for each host."""
        self.layout, self.rows, self._dtypes, self._lossy = layout, rows, dtypes, lossy
        own = rows.view(-1)[host * layout.shard_bytes :]  # An index would misalign an empty row.
        self._own = [own[slot.shard_offset_bytes :][: slot.chunk_bytes] for slot in layout.slots]
        self._shaped: list[torch.Tensor] | None = None
        self.transfers: dict[object, Transfer] = {}  # The transport keeps the route's steps for this layout here.
        self.log_entry = 0  # Of the all-gather that filled it.

    def fill(self, shards: Sequence[torch.Tensor]) -> None:
        """Cast or encode this rank's shards into its row."""
        if self._shaped is None:
            self._shaped = [
                own.view(dtype)[: shard.numel()].view(shard.shape)
                for own, dtype, shard, lossy in zip(self._own, self._dtypes, shards, self._lossy, strict=True)
                if not lossy
            ]
        foreach_copy_(self._shaped, [shard for shard, lossy in zip(shards, self._lossy, strict=True) if not lossy])
        for own, shard, lossy in zip(self._own, shards, self._lossy, strict=True):
            if lossy:
                fp8.encode(shard, own)

    def own_chunks(self) -> Iterator[torch.Tensor]:
        """The values of this rank's chunks, as they would arrive in a buffer."""
        for own, dtype, lossy in zip(self._own, self._dtypes, self._lossy, strict=True):
            yield fp8.decode(own).to(dtype) if lossy else own.view(dtype)

    @cached_property
    def columns(self) -> list[torch.Tensor]:
        """All hosts' chunks of each message, as the widest words that fit, since strided copies move one at a time."""
        return [self.rows[:, start : start + size].view(widest_word(size)) for start, size in self.layout.spans()]
