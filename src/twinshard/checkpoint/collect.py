"""Brings whole tensors to rank 0's host memory, one at a time, as rank 0 asks for them."""

from collections import defaultdict

import torch

from twinshard.checkpoint.boxes import Box, is_first_holder, local_part
from twinshard.checkpoint.ranks import Ranks


class Collector:
    """Make one on every rank. Rank 0 then calls `fetch` inside a `with` block, while the others `serve`.

    Unlike an all-gather, this takes no device memory, and no rank but the first holds more than its own shard.
    """

    def __init__(self, ranks: Ranks, tensors: dict[str, torch.Tensor]) -> None:
        self._ranks, self._tensors = ranks, tensors
        self.meta = {
            name: torch.empty(value.shape, dtype=value.dtype, device="meta") for name, value in tensors.items()
        }
        held = {name: Box.held(value) for name, value in tensors.items() if is_first_holder(value, ranks.rank)}
        self._held = {name: box for name, box in held.items() if box.numel}
        self._holders: dict[str, list[tuple[int, Box]]] = defaultdict(list)
        for rank, boxes in enumerate(ranks.gather(self._held)):
            for name, box in boxes.items():
                self._holders[name].append((rank, box))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self._ranks.broadcast(None)

    def serve(self) -> None:
        """Send this rank's part of whatever is asked for, until rank 0 has finished or failed."""
        while (name := self._ranks.broadcast(None)) is not None:
            if name in self._held:
                self._ranks.send_to_first(local_part(self._tensors[name]))

    def fetch(self, name: str) -> torch.Tensor:
        """Return a whole tensor."""
        whole = torch.empty_like(self.meta[name], device="cpu")  # before the request: this may run out of memory
        assert sum(box.numel for _, box in self._holders[name]) == whole.numel(), f"ranks hold {name} unevenly"
        self._ranks.broadcast(name)
        for rank, box in self._holders[name]:
            part = whole[box.slices]
            if rank == 0:
                part.copy_(local_part(self._tensors[name]))
            else:
                dense = part.contiguous()  # rows are; the columns of tensor parallelism are not
                self._ranks.receive(dense, rank)
                part.copy_(dense)
        return whole
