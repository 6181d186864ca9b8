"""Counts the bytes that a forward pass saves for backward, in a live model or in a dry run."""

import weakref
from collections import Counter
from collections.abc import Iterable

import torch
from torch import nn

from twinshard._torch import has_storage
from twinshard.engine.runtime.linear import is_large


class ActivationCounter:
    """Owns the byte counts of one forward pass, by block and by role. The block is None outside the blocks.

    Views share a storage, so each storage counts once, for the block that meets it first. The storages of `weights`
    never count, and with `device_type` neither do those on another kind of device.
    """

    def __init__(self, weights: Iterable[torch.Tensor], device_type: str | None = None) -> None:
        self.sizes: Counter[tuple[nn.Module | None, str]] = Counter()
        self._seen = weakref.WeakSet(tensor.untyped_storage() for tensor in weights)
        self._device_type = device_type

    def is_new(self, tensor: torch.Tensor) -> bool:
        on_device = has_storage(tensor) and self._device_type in (None, tensor.device.type)
        return on_device and tensor.untyped_storage() not in self._seen

    def count(self, block: nn.Module | None, role: str, tensor: torch.Tensor) -> None:
        if self.is_new(tensor):
            self._seen.add(storage := tensor.untyped_storage())
            self.sizes[block, role] += storage.nbytes()
            self.raise_to(block, f"largest {role}", storage.nbytes())
            self.raise_to(block, f"largest {role} in fp32", 4 * tensor.numel())

    def raise_to(self, block: nn.Module | None, role: str, size_bytes: int) -> None:
        self.sizes[block, role] = max(self.sizes[block, role], size_bytes)


def stored_bytes(sizes: Counter[tuple[nn.Module | None, str]], block: nn.Module) -> dict[str, int]:
    """What a block keeps until backward under each kind of recomputation, by the names of `GroupCost`."""
    roles = {"input_bytes": "", "cheap_bytes": "linear", "activation_bytes": "saved"}
    return {name: sizes[block, "input"] + sizes[block, role] for name, role in roles.items()}


def large_linear_weights(module: nn.Module) -> list[torch.Tensor]:
    """The engine computes the gradients of these in a reduce buffer, so autograd does not allocate them."""
    return [layer.weight for layer in module.modules() if type(layer) is nn.Linear and is_large(layer.weight.shape)]
