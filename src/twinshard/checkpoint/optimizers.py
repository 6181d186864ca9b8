"""The optimizer's side of a load. The saved state decides what is restored, so a fresh optimizer takes no step."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from twinshard._torch import local_part, make_dtensor, make_spec
from twinshard.checkpoint.boxes import Box
from twinshard.checkpoint.reader import Reader, Record, SavedValue
from twinshard.checkpoint.state import clean_name, group_names, some
from twinshard.checkpoint.tree import branches, entries, rebuild
from twinshard.errors import TwinshardError

# These say how this process runs the step, not what it computes, so the live optimizer keeps its own.
_KEPT = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_ADDED_LATELY = {"maximize", "decoupled_weight_decay"}
# Counters have the shape of a 0-dim parameter, but are never sharded.
_COUNTERS = {"step", "mu_product", "eta", "mu"}


class OptimizerLoad:
    """The optimizers' side of one load, valid while `reader` is open. Making one checks that the checkpoint fits."""

    def __init__(self, reader: Reader, model: nn.Module, optimizers: list[Optimizer]) -> None:
        self.reader = reader
        self.params = {clean_name(name): param for name, param in model.named_parameters()}
        self.optimizers = [(optimizer, group_names(model, optimizer)) for optimizer in optimizers]
        node = next(filter(self.fits, branches(reader.tree)), None)
        if node is None:
            raise TwinshardError("it holds no optimizer state. Load it without an optimizer.")
        self.state: dict[str, dict[str, Any]] = {}  # trees of entries, by parameter name
        self.settings: dict[str, dict[str, Any]] = {}  # the group's settings, by parameter name
        self.empty_groups: list[dict[str, Any]] = []
        if "param_groups" in node:
            self._read_nested(node)
        else:
            self._read_flattened(node)
        self.groups = self._match_groups()
        self.boxes = {name: Box.held(self.params[name]) for name in self.state}

    @staticmethod
    def fits(node: Any) -> bool:
        """Tell whether a branch of the checkpoint is an optimizer's state."""
        return isinstance(node, dict) and any(str(key).partition(".")[0] == "param_groups" for key in node)

    def _read_nested(self, node: dict[Any, Any]) -> None:
        groups = rebuild(node["param_groups"], self.reader.read_verified)
        # A plain `optimizer.state_dict()` numbers the parameters in order.
        in_order = [name for _, names in self.optimizers for group in names for name in group]
        by_number = {str(number): name for number, name in enumerate(in_order) if str(number) not in self.params}
        for group in groups:
            settings = {key: value for key, value in group.items() if key not in _KEPT}
            self.settings.update({by_number.get(str(name), str(name)): settings for name in group["params"]})
            if not group["params"]:
                self.empty_groups.append(settings)
        for name, state in node.get("state", {}).items():
            self.state[by_number.get(name, name)] = state

    def _read_flattened(self, node: dict[str, SavedValue]) -> None:
        """Read the keys of `flatten_optimizer_state_dict=True`: "state.NAME.exp_avg", "param_groups.NAME.lr"."""
        for key, entry in node.items():
            section, _, rest = key.partition(".")
            name, _, field = rest.rpartition(".")
            if section == "state":
                self.state.setdefault(name, {})[field] = entry
            elif field not in _KEPT:
                self.settings.setdefault(name, {})[field] = self.reader.read_verified(entry)

    def _match_groups(self) -> list[list[dict[str, Any]]]:
        """Return the saved settings for each group of each optimizer."""
        ours = [name for _, groups in self.optimizers for names in groups for name in names]
        if missing := [name for name in ours if name not in self.settings and self.params[name].requires_grad]:
            raise _other_optimizer(f"that one did not train {some(missing)}")
        if dropped := sorted(self.state.keys() - set(ours)):
            raise _other_optimizer(f"that one also trained {some(dropped)}")
        return [[self._group_settings(optimizer, names) for names in groups] for optimizer, groups in self.optimizers]

    def _group_settings(self, optimizer: Optimizer, names: list[str]) -> dict[str, Any]:
        names = [name for name in names if name in self.settings]
        if not names:
            return self.empty_groups.pop(0) if self.empty_groups else {}
        settings = self.settings[names[0]]
        if absent := sorted(optimizer.defaults.keys() - settings.keys() - _KEPT - _ADDED_LATELY):
            raise _other_optimizer(f"that one had no {some(absent)}, which {type(optimizer).__name__} needs")
        for name in names:
            if self.settings[name] != settings:
                raise _other_optimizer(f"{names[0]!r} and {name!r} had different settings, and now share a group")
        return settings

    def _is_sharded(self, name: str, field: str, entry: SavedValue) -> bool:
        param = self.params[name]
        return isinstance(param, DTensor) and entry.shape == param.shape and (param.ndim > 0 or field not in _COUNTERS)

    def records(self) -> Iterator[Record]:
        for name, state in self.state.items():
            box = self.boxes[name]
            for field, node in state.items():
                for entry in entries(node):
                    yield from self.reader.records_to_restore(
                        entry, box if self._is_sharded(name, field, entry) else None
                    )

    def apply(self) -> None:
        for (optimizer, names), groups in zip(self.optimizers, self.groups, strict=True):
            packed = optimizer.state_dict()
            optimizer.state.clear()
            for group, saved, members in zip(packed["param_groups"], groups, names, strict=True):
                group.update({key: _like(group.get(key), value) for key, value in saved.items()})
                for number, name in zip(group["params"], members, strict=True):
                    old = packed["state"].pop(number, {})  # Free it now, or both states would be in memory.
                    if fields := self.state.get(name):
                        packed["state"][number] = {field: self._read(name, field, old.get(field)) for field in fields}
            optimizer.load_state_dict(packed)

    def _read(self, name: str, field: str, old: Any) -> Any:
        param: Any = self.params[name]

        def read(entry: SavedValue) -> Any:
            if not self._is_sharded(name, field, entry):
                return self.reader.read(entry)
            if entry is self.state[name][field] and _can_hold(old, param, entry) and not self.reader.is_packed(entry):
                self.reader.read_into(entry, self.boxes[name], local_part(old))
                return old
            local = self.reader.read(entry, self.boxes[name]).to(local_part(param).device)
            # DTensor.from_local would move offloaded state to the GPU.
            return make_dtensor(local, make_spec(param.device_mesh, param.placements, param.shape, local.dtype))

        return rebuild(self.state[name][field], read)


def _can_hold(old: Any, param: DTensor, entry: SavedValue) -> bool:
    """Tell whether a tensor of the live state can be overwritten rather than replaced."""
    is_plain = isinstance(old, DTensor) and type(local_part(old)) is torch.Tensor
    return is_plain and (old.shape, old.dtype, old.placements) == (entry.shape, entry.dtype, param.placements)


def _like(current: Any, saved: Any) -> Any:
    """Keep a setting that is a tensor, such as a compiled step's learning rate, a tensor on its device."""
    return torch.as_tensor(saved).to(current, copy=True) if isinstance(current, torch.Tensor) else saved


def _other_optimizer(reason: str) -> TwinshardError:
    return TwinshardError(
        f"it was saved with another optimizer: {reason}. Build the optimizer as it was, or load without one."
    )
