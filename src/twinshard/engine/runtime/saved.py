"""What autograd saves during a call, and how backward gets it back.

Autograd would save views of a buffer that other blocks overwrite. It saves a reference to the weight instead, and
reading any saved tensor first unshards the groups of the call that saved it. This takes the place of FSDP's
pre-backward hook: backward may enter a block anywhere, in any order, and a group may come back in either buffer.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from twinshard._torch import (
    DTensorSpec,
    has_storage,
    local_tensor,
    make_dtensor,
    saved_tensor_hooks_in_force,
    spec_of,
    uncompiled,
    version_of,
)
from twinshard.engine.params.extension import inner_tensors
from twinshard.engine.params.group import ShardedParam
from twinshard.engine.runtime.unsharded import UnshardedGroup
from twinshard.errors import TwinshardError
from twinshard.plan.schedule import GroupSet


class _SavedWeight(NamedTuple):
    group: int
    param: ShardedParam
    version: int
    dtype: torch.dtype
    geometry: tuple[Any, torch.Size, tuple[int, ...]]  # The offset in the buffer, the shape and the strides.
    spec: DTensorSpec | None  # Under tensor parallelism.
    inner: int | None  # If it lies outside the buffer, which of its extension's storages it is in.


class _SavedSubclass(NamedTuple):
    """A weight that an all-gather extension has made, taken apart so that its inner tensors can be references."""

    kind: Any
    inner: dict[str, Any]
    description: tuple[Any, torch.Size, tuple[int, ...]]  # The other arguments of `__tensor_unflatten__`.
    spec: DTensorSpec | None


class SavedTensorHooks:
    """The pack and unpack hooks of one call. The autograd graph keeps them alive."""

    def __init__(self, name: str, unsharded: Mapping[int, UnshardedGroup], unshard: Callable[[GroupSet], None]) -> None:
        """`unsharded` is the engine's live table of unsharded groups, and `unshard` puts groups back in it."""
        self._name, self.unsharded, self._unshard = name, unsharded, unshard
        self._groups = frozenset(unsharded)
        self._storages = {id(each.view.storage): number for number, each in unsharded.items() if each.view}
        self._inner = {
            id(storage): (number, param, index)
            for number, each in unsharded.items()
            for param, storages in each.inner_storages.items()
            for index, storage in enumerate(storages)
        }
        self.on_save: Callable[[torch.Tensor], object] | None = None
        # Only the innermost hooks run, so call those of an enclosing checkpoint or offload from here.
        self.outer = saved_tensor_hooks_in_force()
        if enclosing := self.in_force(unsharded):
            self.outer = enclosing.outer
        # A submodule on its own mesh is another model, whose weights the enclosing model's hooks would keep alive.
        owner = getattr(self.outer[0], "__self__", None) if self.outer else None
        self.saves_weights: bool = self.outer is None or (isinstance(owner, SavedTensorHooks) and owner.saves_weights)

    @classmethod
    def in_force(cls, unsharded: Mapping[int, UnshardedGroup]) -> "SavedTensorHooks | None":
        """The innermost hooks, if they belong to the engine that has this table."""
        hooks = saved_tensor_hooks_in_force()
        owner = getattr(hooks[0], "__self__", None) if hooks else None
        return owner if isinstance(owner, cls) and owner.unsharded is unsharded else None

    @uncompiled(callees=True)
    def pack(self, tensor: torch.Tensor) -> Any:
        local = local_tensor(tensor) if type(tensor) is DTensor else tensor
        spec = None if local is tensor else spec_of(tensor)
        if self._inner and self.saves_weights and self._is_extended_weight(local):
            names, context = local.__tensor_flatten__()  # type: ignore[attr-defined]
            parts = {name: self.pack(getattr(local, name)) for name in names}
            return _SavedSubclass(type(local), parts, (context, local.shape, local.stride()), spec)
        key = id(local.untyped_storage()) if has_storage(local) else 0
        number, param, inner = self._storages.get(key), None, None
        if number is None and key in self._inner:
            number, param, inner = self._inner[key]
        if number is None and self.on_save is not None:
            self.on_save(local)
        if self.outer is not None and (number is None or not self.saves_weights):
            return [self.outer[0](tensor)]
        if number is None or local.is_conj() or local.is_neg():
            return tensor.detach(), version_of(tensor)
        view = self.unsharded[number].view
        assert view is not None
        param = param or view.bucket.params[view.index_of(local)]
        geometry = (local.storage_offset(), local.shape, local.stride())
        return _SavedWeight(number, param, version_of(param.parameter), local.dtype, geometry, spec, inner)

    def _is_extended_weight(self, tensor: torch.Tensor) -> bool:
        parts = [each for each in inner_tensors(tensor) if each is not tensor and has_storage(each)]
        return any(id(each.untyped_storage()) in self._inner for each in parts)

    @uncompiled(callees=True)
    def unpack(self, saved: Any) -> torch.Tensor:
        self._unshard(self._groups)
        if self.outer is not None and type(saved) is list:
            return self.outer[1](saved[0])
        if type(saved) is _SavedWeight:
            return self._weight(saved)
        if type(saved) is _SavedSubclass:
            parts = {name: self.unpack(part) for name, part in saved.inner.items()}
            weight = saved.kind.__tensor_unflatten__(parts, *saved.description)
            return weight if saved.spec is None else make_dtensor(weight, saved.spec)
        tensor, version = saved
        if version_of(tensor) != version:  # Autograd leaves this check to the hooks.
            raise TwinshardError(
                f"A tensor of shape {tuple(tensor.shape)} that {self._name} saved for backward has been modified by an "
                "inplace operation. Use the out-of-place operation, or clone the tensor first."
            )
        return tensor

    def _weight(self, saved: _SavedWeight) -> torch.Tensor:
        param, unsharded = saved.param, self.unsharded.get(saved.group)
        if unsharded is None or unsharded.view is None:
            raise TwinshardError(f"{param.name} is whole only during forward and backward. Use twinshard.gathered().")
        if version_of(param.parameter) != saved.version:
            raise TwinshardError(
                f"{param.name} has been modified by an inplace operation since the forward that this backward belongs "
                "to. Run backward before the optimizer's step, or run the forward again."
            )
        storage = unsharded.view.storage if saved.inner is None else unsharded.inner_storages[param][saved.inner]
        weight = unsharded.view.memory.new_empty(0, dtype=saved.dtype).set_(storage, *saved.geometry)
        return weight if saved.spec is None else make_dtensor(weight, saved.spec)
