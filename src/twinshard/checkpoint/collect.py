"""Brings whole tensors to rank 0's host memory, one at a time, as rank 0 asks for them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DTensor

from twinshard._torch import local_part
from twinshard.checkpoint.boxes import Box, is_first_holder
from twinshard.checkpoint.ranks import HostGroup
from twinshard.errors import TwinshardError

T = TypeVar("T")


class FullTensors:
    """Rank 0's access to a sharded state dict as whole tensors. It borrows the shards, and is valid for one `run`.

    Unlike an all-gather, this takes no device memory, and no rank but the first holds more than one shard.
    """

    def __init__(
        self, ranks: HostGroup, state: Mapping[str, Any], is_unchanged: Callable[[], bool] = lambda: True
    ) -> None:
        self._ranks, self._state, self._is_unchanged = ranks, state, is_unchanged
        tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        self.meta = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in tensors.items()}
        shards = {name: value for name, value in tensors.items() if isinstance(value, DTensor)}
        held = {name: Box.held(value) for name, value in shards.items() if is_first_holder(value, ranks.rank)}
        self._held = {name: box for name, box in held.items() if box.numel}
        self._holders: dict[str, dict[int, Box]] = defaultdict(dict)
        for rank, boxes in enumerate(ranks.gather(self._held)):
            for name, box in boxes.items():
                self._holders[name][rank] = box

    def run(self, task: str, action: Callable[["FullTensors"], T]) -> T | None:
        """Run `action` on rank 0, while the others send what it fetches. If it fails, all ranks raise."""

        def run_or_serve() -> T | None:
            if self._ranks.rank == 0:
                try:
                    return action(self)
                finally:
                    self._ranks.broadcast(None)
            while (name := self._ranks.broadcast(None)) is not None:
                self._ranks.stream(self._part(name))
            return None

        return self._ranks.run_on_all(task, run_or_serve)

    def fetch(self, name: str) -> torch.Tensor:
        """Return a whole tensor."""
        if not isinstance(value := self._state[name], DTensor):
            return value.detach().resolve_conj().resolve_neg().to("cpu", copy=True)
        # Allocate before the request, so that running out of memory does not leave the other ranks sending.
        whole = torch.empty_like(self.meta[name], device="cpu")
        boxes, counts = self._holders[name], []

        def take(rank: int, data: torch.Tensor) -> None:
            if rank in boxes and len(data) == boxes[rank].numel * whole.itemsize:
                whole[boxes[rank].slices] = data.view(whole.dtype).view(boxes[rank].sizes)
                counts.append(boxes[rank].numel)

        own = self._part(name)
        self._ranks.broadcast(name)
        self._ranks.stream(own, take)
        if sum(counts) != whole.numel():
            raise TwinshardError(f"the ranks' shards of {name!r} do not fit together. Save one model, on every rank.")
        return whole

    def fetch_all(self, ties: list[list[str]]) -> dict[str, Any]:
        """Return the whole state dict, in which each list of names in `ties` shares one tensor."""
        state = dict(self._state)
        first_names = {name: names[0] for names in ties for name in names if names[0] in state}
        for name in sorted(self.meta, key=lambda name: first_names.get(name, name) != name):
            first = first_names.get(name, name)
            state[name] = self.fetch(name) if first == name else state[first]
        return state

    def _part(self, name: str) -> torch.Tensor:
        if name in self._held:
            part = local_part(self._state[name]).resolve_conj().resolve_neg().cpu()
            if self._is_unchanged():
                return part
        return torch.empty(0, device="cpu")
