"""Records what torch's operators would compute, move and allocate, by phase of a step."""

import weakref
from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from twinshard._torch import TorchDispatchMode, mutates_arguments, tree_leaves
from twinshard.plan.hardware import KernelCost

# For each kind of matrix product, where its two factors are among the arguments.
_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "grouped_mm_fallback": 0, "addmm": 1, "baddbmm": 1}
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty"}
_LOOKUPS = {"embedding", "gather", "index", "index_select", "nll_loss_forward"}  # They read little of their table.


class Recorder(TorchDispatchMode):
    """Owns the costs and allocations of the operators that run while it is active. Its user sets `phase`."""

    def __init__(self) -> None:
        super().__init__()
        self.phase: Hashable = None
        self.efforts: dict[Hashable, KernelCost] = defaultdict(KernelCost)
        self._serials: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        # What the code itself makes on the meta device, such as the shape of logits, costs nothing in training either.
        self._placeholders: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._events: list[tuple[Hashable, int, int]] = []  # The phase, the storage's serial, and the change in bytes.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        old = {tensor.untyped_storage() for tensor in inputs}
        new = {tensor.untyped_storage() for tensor in outputs} - old
        if _are_meta(outputs) and all(storage in self._placeholders for storage in old):
            self._placeholders.update(new)
            return result
        for storage in new:
            serial = self._serials[storage] = len(self._events)
            self._note(serial, storage.nbytes())
            weakref.finalize(storage, self._note, serial, -storage.nbytes()).atexit = False
        name = operator.overloadpacket.__name__
        if (new or mutates_arguments(operator)) and name not in _ALLOCATIONS:
            moved = [*outputs, *(outputs if name in _LOOKUPS else inputs)]
            effort = KernelCost(_flops(name, args, kwargs or {}), sum(map(_distinct_bytes, moved)), 1)
            self.efforts[self.phase] = total(self.efforts[self.phase], effort)
        return result

    def rise_bytes(self, phase: Hashable, *, without: Collection[torch.Tensor] = ()) -> tuple[int, int]:
        """How far live memory rose above its level at the start of a phase: at most, and at the end."""
        ignored = {self._serials.get(tensor.untyped_storage()) for tensor in without}
        most = level = 0
        for during, serial, change in self._events:
            if during == phase and serial not in ignored:
                level += change
                most = max(most, level)
        return most, level

    def _note(self, serial: int, change_bytes: int) -> None:
        self._events.append((self.phase, serial, change_bytes))


class FusedAttentionDropout(TorchFunctionMode):
    """A GPU drops attention weights inside its fused kernel, where a CPU would store all the scores."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        return function(*args, **kwargs)


def total(*efforts: KernelCost) -> KernelCost:
    return KernelCost(*map(sum, zip(*efforts, strict=True)))


def _tensors(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _are_meta(tensors: list[torch.Tensor]) -> bool:
    return all(tensor.device.type == "meta" for tensor in tensors)


def _distinct_bytes(tensor: torch.Tensor) -> int:
    """A broadcast tensor is read once."""
    return min(tensor.numel() * tensor.itemsize, tensor.untyped_storage().nbytes())


def _flops(name: str, args: Any, kwargs: dict[str, Any]) -> float:
    if name in _PRODUCTS:
        left, right = args[_PRODUCTS[name] :][:2]
        return 2 * left.numel() * right.shape[-1]
    if name == _ATTENTION:
        num_products, query, key, causal = 2, args[0], args[1], args[4:5]
    elif name == f"{_ATTENTION}_backward":
        num_products, query, key, causal = 5, args[1], args[2], args[7:8]
    else:
        return 0
    return 2 * num_products * query.numel() * key.shape[-2] / (2 if any(causal) else 1)
