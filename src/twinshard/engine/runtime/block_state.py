"""What a block's modules hold besides parameters, so that a recomputation starts from it and changes none of it."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from twinshard._torch import (
    MODULE_BUFFERS,
    MODULE_TABLES,
    non_persistent_buffers,
    parameter_table,
    uncompiled,
    version_of,
)

_CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict, Counter)
# A version counter misses some writes, such as those through `.data`, so the copies of persistent buffers and of small
# tensors are always kept. Another large tensor is mostly a table, such as a mask, which backward must not hold twice.
_ALWAYS_KEPT_NUMEL = 2**16


class BlockState:
    """Owns a copy of the buffers and attributes of a block's modules, as they were before one call."""

    @uncompiled(callees=True)
    def __init__(self, block: nn.Module) -> None:
        self._large: list[tuple[torch.Tensor, torch.Tensor, int]] = []  # Each copy, its original, and their version.
        self._before = {module: self._copied(module, _attributes(module)) for module in block.modules()}

    @uncompiled(callees=True)
    def drop_needless_copies(self) -> None:
        """Once the call has ended, let the copies of the large tensors that it did not write share their memory."""
        for twin, original, version in self._large:
            if version_of(original) == version:
                twin.data = original.detach()
        self._large.clear()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Give the modules their earlier state, in copies that are thrown away afterwards."""
        now = {module: (_attributes(module), dict(parameter_table(module))) for module in self._before}
        try:
            for module, before in self._before.items():
                _set_attributes(module, self._copied(module, before))
            yield
        finally:
            self._large.clear()
            for module, (attributes, parameters) in now.items():
                _set_attributes(module, attributes)
                parameter_table(module).update(parameters)  # A parametrization may have moved one among the buffers.

    def _copied(self, module: nn.Module, attributes: dict[str, Any]) -> dict[str, Any]:
        buffers = {
            name: buffer.clone()
            if buffer is not None and name not in non_persistent_buffers(module)
            else self._copy(buffer)
            for name, buffer in attributes[MODULE_BUFFERS].items()
        }
        return {name: self._copy(value) for name, value in attributes.items()} | {MODULE_BUFFERS: buffers}

    def _copy(self, value: Any) -> Any:
        if type(value) in _CONTAINERS:
            return copy.copy(value)
        if not isinstance(value, torch.Tensor) or value.requires_grad:  # Autograd guards that against writes.
            return value
        twin = value.clone()
        if type(value) is torch.Tensor and value.numel() > _ALWAYS_KEPT_NUMEL and not value.is_inference():
            self._large.append((twin, value, version_of(value)))
        return twin


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in MODULE_TABLES}


def _set_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    own = vars(module)
    for name in own.keys() - attributes.keys() - MODULE_TABLES:
        del own[name]
    own.update(attributes)
