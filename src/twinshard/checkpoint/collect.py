"""Brings whole tensors to rank 0's host memory, one at a time, as rank 0 asks for them."""

from collections import defaultdict

import torch

from twinshard._torch import local_part
from twinshard.checkpoint.boxes import Box, is_first_holder
from twinshard.checkpoint.ranks import HostGroup


class FullTensors:
    """Rank 0's access to sharded tensors as whole ones. It borrows the shards, which must not change meanwhile.

    Make one on every rank. Rank 0 then calls `fetch` inside a `with` block, while the others `serve`.

    Unlike an all-gather, this takes no device memory, and no rank but the first holds more than one shard.
    """

    def __init__(self, ranks: HostGroup, tensors: dict[str, torch.Tensor]) -> None:
        self._ranks, self._tensors = ranks, tensors
        self.meta = {
            name: torch.empty(value.shape, dtype=value.dtype, device="meta") for name, value in tensors.items()
        }
        held = {name: Box.held(value) for name, value in tensors.items() if is_first_holder(value, ranks.rank)}
        self._held = {name: box for name, box in held.items() if box.numel}
        self._holders: dict[str, dict[int, Box]] = defaultdict(dict)
        for rank, boxes in enumerate(ranks.gather(self._held)):
            for name, box in boxes.items():
                self._holders[name][rank] = box

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self._ranks.broadcast(None)

    def serve(self) -> None:
        """Send this rank's part of whatever is asked for, until rank 0 has finished or failed."""
        while (name := self._ranks.broadcast(None)) is not None:
            self._ranks.stream(self._part(name))

    def fetch(self, name: str) -> torch.Tensor:
        """Return a whole tensor."""
        # Allocate before the request, so that running out of memory does not leave the other ranks sending.
        whole = torch.empty_like(self.meta[name], device="cpu")
        boxes = self._holders[name]
        assert sum(box.numel for box in boxes.values()) == whole.numel(), f"ranks hold {name} unevenly"

        def take(rank: int, data: torch.Tensor) -> None:
            if rank in boxes:
                whole[boxes[rank].slices] = data.view(whole.dtype).view(boxes[rank].sizes)

        own = self._part(name)
        self._ranks.broadcast(name)
        self._ranks.stream(own, take)
        return whole

    def _part(self, name: str) -> torch.Tensor:
        if name not in self._held:
            return torch.empty(0, device="cpu")
        return local_part(self._tensors[name]).resolve_conj().resolve_neg().cpu()
