"""Divides a model's parameters into units, and works out which units each module needs."""

from collections.abc import Collection, Mapping
from itertools import chain
from operator import is_
from typing import cast

from torch import nn

from twinshard.engine.blocks import is_norm
from twinshard.engine.shards import bindings_of, is_sharded
from twinshard.engine.units import Member, Unit
from twinshard.errors import TwinshardError
from twinshard.options import Options
from twinshard.plan.routes import Route
from twinshard.plan.workload import UnitKind


class Structure:
    """A parameter belongs to its block, unless it is a norm's, or shared between blocks, or outside them."""

    def __init__(
        self,
        root: nn.Module,
        blocks: Collection[nn.Module],
        options: Mapping[nn.Module, Options],
        ignored: Collection[nn.Parameter],
        route: Route,
    ) -> None:
        """`options` are those of the modules that have their own. A module on another mesh is another model."""
        self._blocks, self._options, self._ignored = blocks, options, ignored
        self._mesh, self._bindings = options[root].mesh, bindings_of(root)
        self.names: dict[nn.Module, str] = {}
        self.members: dict[nn.Parameter, Member] = {}
        self._homes: dict[Member, set[nn.Module | str]] = {}
        self._visit(root, "", "root", options[root])

        groups: dict[nn.Module | str, list[Member]] = {"norms": [], "root": [], "head": []}
        groups |= {module: [] for module in self.names if module in blocks}
        head = _head_weight(root)
        for parameter, member in self.members.items():
            homes = self._homes[member]
            home = homes.pop() if len(homes) == 1 else "root"
            tied = len(member.bindings) > 1
            groups["head" if parameter is head and home == "root" and not tied else home].append(member)

        self.units: list[Unit] = []
        self.unit_of: dict[nn.Module | Member | str, Unit] = {}
        for home, members in groups.items():
            if members:
                if isinstance(home, str):
                    unit = Unit(len(self.units), home, cast(UnitKind, home), members, route, None)
                else:
                    unit = Unit(len(self.units), self.names[home], "block", members, route, home)
                self.units.append(unit)
                self.unit_of |= dict.fromkeys([home, *members], unit)
        self.blocks = [module for module in self.names if module in blocks]
        self.needs: dict[nn.Module, frozenset[int]] = {}
        self.has_blocks: dict[nn.Module, bool] = {}
        self._find_needs(root)

        self._tables = [table for module in self.names for table in (module._modules, module._parameters)]
        self._contents = self._list_contents()
        self._dtypes = [parameter.dtype for parameter in self.members]

    def is_outdated(self) -> bool:
        """Whether a module or a parameter has been added, removed, replaced or cast since."""
        contents = self._list_contents()
        same = len(contents) == len(self._contents) and all(map(is_, contents, self._contents))
        return not same or self._dtypes != [parameter.dtype for parameter in self.members]

    def _list_contents(self) -> list[object]:
        return list(chain.from_iterable([table.values() for table in self._tables]))

    def _visit(self, module: nn.Module, name: str, home: nn.Module | str, options: Options) -> None:
        options = self._options.get(module, options)
        if options.mesh != self._mesh:
            return
        self.names.setdefault(module, name)
        home = module if module in self._blocks else home
        for key, parameter in module._parameters.items():
            if parameter is None or parameter in self._ignored:
                continue
            path = f"{name}.{key}".lstrip(".")
            if is_sharded(parameter, self._mesh):
                if parameter not in self.members:
                    self.members[parameter] = Member(path, parameter, self._bindings[parameter], options)
                homes = self._homes.setdefault(self.members[parameter], set())
                homes.add("norms" if parameter.ndim <= 1 and is_norm(module) else home)
            elif parameter.requires_grad:
                raise TwinshardError(
                    f"{path} was added or replaced after sharding, so each rank would train its own copy. "
                    "Call twinshard.shard(model) again, and then build the optimizer."
                )
        for key, child in module.named_children():
            self._visit(child, f"{name}.{key}".lstrip("."), home, options)

    def _find_needs(self, module: nn.Module) -> None:
        """A module needs the units of all parameters below it, but for those of blocks, which ask for their own."""
        members = [self.members[parameter] for parameter in module._parameters.values() if parameter in self.members]
        needs, has_blocks = {self.unit_of[member].number for member in members}, module in self._blocks
        for child in module.children():
            if child in self.names:
                self._find_needs(child)
                needs |= self.needs[child] - ({self.unit_of[child].number} if child in self.unit_of else set())
                has_blocks |= self.has_blocks[child]
        self.needs[module], self.has_blocks[module] = frozenset(needs), has_blocks


def _head_weight(root: nn.Module) -> object:
    """Transformers models say which layer makes the logits."""
    head = getattr(root, "get_output_embeddings", lambda: None)()
    return getattr(head, "_parameters", {}).get("weight")
