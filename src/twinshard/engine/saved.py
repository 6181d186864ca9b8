"""What autograd saves during a call, and how backward gets it back.

Autograd would save views of a buffer that other blocks overwrite. It saves a reference to the weight
instead, and reading any saved tensor first brings back the units of the call that saved it. So backward
may enter a block anywhere, in any order, and a unit may come back in either buffer.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from twinshard._torch import DTensorSpec, has_storage, make_dtensor, saved_tensor_hooks_in_force, uncompiled
from twinshard.engine.units import Member
from twinshard.engine.uses import Use
from twinshard.errors import TwinshardError


class SavedWeight(NamedTuple):
    unit: int
    member: Member
    version: int
    dtype: torch.dtype
    geometry: tuple[Any, torch.Size, tuple[int, ...]]  # offset in the buffer, shape and strides
    spec: DTensorSpec | None  # under tensor parallelism


class Saver:
    """The saved-tensor hooks of one call."""

    def __init__(self, name: str, uses: Mapping[int, Use], resume: Callable[[frozenset[int]], None]) -> None:
        """`uses` is the engine's live table of the units in use, and `resume` puts units back in it."""
        self._name, self._uses, self._resume = name, uses, resume
        self._units = frozenset(uses)
        self._storages = {id(use.lease.storage): number for number, use in uses.items() if use.lease}
        self.on_save: Callable[[torch.Tensor], object] | None = None
        # Only the innermost hooks run, so call those of an enclosing checkpoint or offload from here.
        self._outer = saved_tensor_hooks_in_force()
        if self._outer and (enclosing := Saver.belongs_to(self._outer, uses)):
            self._outer = enclosing._outer

    @staticmethod
    def belongs_to(hooks: tuple[Any, Any], uses: Mapping[int, Use]) -> "Saver | None":
        """The saver behind a pair of hooks, if it is one of the engine that has this table of `uses`."""
        saver = getattr(hooks[0], "__self__", None)
        return saver if isinstance(saver, Saver) and saver._uses is uses else None

    @uncompiled(callees=True)
    def pack(self, tensor: torch.Tensor) -> Any:
        local = tensor._local_tensor if type(tensor) is DTensor else tensor
        number = self._storages.get(id(local.untyped_storage())) if has_storage(local) else None
        if number is None and self.on_save is not None:
            self.on_save(local)
        if self._outer is not None:
            return self._outer[0](tensor)
        if number is None or local.is_conj() or local.is_neg():
            return tensor.detach(), tensor._version
        lease = self._uses[number].lease
        assert lease is not None
        member = lease.form.members[lease.index_of(local)]
        geometry = (local.storage_offset(), local.shape, local.stride())
        spec = None if local is tensor else tensor._spec  # type: ignore[attr-defined]
        return SavedWeight(number, member, member.parameter._version, local.dtype, geometry, spec)

    @uncompiled(callees=True)
    def unpack(self, saved: Any) -> torch.Tensor:
        self._resume(self._units)
        if self._outer is not None:
            return self._outer[1](saved)
        if type(saved) is SavedWeight:
            return self._weight(saved)
        tensor, version = saved
        if tensor._version != version:  # autograd leaves this check to the hooks
            raise TwinshardError(
                f"A tensor of shape {tuple(tensor.shape)} that {self._name} saved for backward has been modified by an "
                "inplace operation. Use the out-of-place operation, or clone the tensor first."
            )
        return tensor

    def _weight(self, saved: SavedWeight) -> torch.Tensor:
        member, use = saved.member, self._uses.get(saved.unit)
        if use is None or use.lease is None:
            raise TwinshardError(f"{member.name} is whole only during forward and backward. Use twinshard.gathered().")
        if member.parameter._version != saved.version:
            raise TwinshardError(
                f"{member.name} has been modified by an inplace operation since the forward that this backward belongs "
                "to. Run backward before the optimizer's step, or run the forward again."
            )
        weight = use.lease.memory.new_empty(0, dtype=saved.dtype).set_(use.lease.storage, *saved.geometry)
        return weight if saved.spec is None else make_dtensor(weight, saved.spec)
