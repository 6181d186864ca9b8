"""Reads a model's module tree: which parameter groups it has, and which of them each module computes with."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from operator import is_
from typing import NamedTuple

from torch import nn

from twinshard._torch import child_table, parameter_table
from twinshard.engine.params.blocks import is_norm
from twinshard.engine.params.group import ParamGroup, ShardedParam
from twinshard.engine.params.precision import Precision
from twinshard.engine.params.shards import bindings_of, is_sharded
from twinshard.errors import TwinshardError
from twinshard.options import Options
from twinshard.plan.partition import GroupKind, Occurrence, partition
from twinshard.plan.routes import Route


class GroupedParameters(NamedTuple):
    name: str
    kind: GroupKind
    parameters: list[nn.Parameter]
    block: nn.Module | None


def group_parameters(
    root: nn.Module, blocks: list[nn.Module], chosen: Collection[nn.Parameter] | None = None
) -> list[GroupedParameters]:
    """Partition the `chosen` parameters of a model, or all of them. The model need not be sharded."""
    numbers = {block: number for number, block in enumerate(blocks)}
    occurrences: dict[nn.Parameter, list[Occurrence]] = defaultdict(list)

    def visit(module: nn.Module, block: int | None) -> None:
        block = numbers.get(module, block)
        for parameter in parameter_table(module).values():
            if parameter is not None and (chosen is None or parameter in chosen):
                occurrences[parameter].append(Occurrence(block, parameter.ndim <= 1 and is_norm(module)))
        for child in module.children():
            visit(child, block)

    visit(root, None)
    head = getattr(root, "get_output_embeddings", lambda: None)()  # Transformers models name their output layer.
    weight = parameter_table(head).get("weight") if isinstance(head, nn.Module) else None
    names = {module: name for name, module in root.named_modules()}
    return [
        GroupedParameters(home, home, parameters, None)
        if isinstance(home, str)
        else GroupedParameters(names[blocks[home]], "block", parameters, blocks[home])
        for home, parameters in partition(occurrences, weight, numbers.values()).items()
    ]


class Structure:
    """A sharded model's parameters, groups and blocks. It is valid until `is_outdated` says otherwise."""

    def __init__(
        self,
        root: nn.Module,
        blocks: Collection[nn.Module],
        options: Mapping[nn.Module, Options],
        ignored: Collection[nn.Parameter],
        route: Route,
    ) -> None:
        """`options` has the modules that were given options of their own, the root among them."""
        self.names: dict[nn.Module, str] = {}
        self.params: dict[nn.Parameter, ShardedParam] = {}
        bindings, self.precision = bindings_of(root), Precision(root)
        for module, name, own_options in _walk(root, "", options[root], options):
            self.names.setdefault(module, name)
            for key, parameter in parameter_table(module).items():
                if parameter is None or parameter in ignored or parameter in self.params:
                    continue
                path = f"{name}.{key}".lstrip(".")
                if is_sharded(parameter, own_options.mesh):
                    dtype = self.precision.dtype_of(parameter, own_options)
                    self.params[parameter] = ShardedParam(
                        path, parameter, module, bindings[parameter], own_options, dtype
                    )
                elif parameter.requires_grad:
                    raise TwinshardError(
                        f"{path} was added or replaced after sharding, so each rank would train its own copy. "
                        "Call twinshard.shard(model) again, and then build the optimizer."
                    )

        self.blocks = [module for module in self.names if module in blocks]
        self.groups = [
            ParamGroup(number, name, kind, [self.params[parameter] for parameter in parameters], route, block)
            for number, (name, kind, parameters, block) in enumerate(group_parameters(root, self.blocks, self.params))
        ]
        self.group_of = {param: group for group in self.groups for param in group.params}
        self.group_of_block = {group.block: group for group in self.groups if group.block is not None}
        self.needs: dict[nn.Module, frozenset[int]] = {}  # The groups that must be unsharded while a module runs.
        self.has_blocks: dict[nn.Module, bool] = {}  # Whether a module is a block, or contains one.
        self._find_needs(root, blocks)

        self._tables = [table for module in self.names for table in (child_table(module), parameter_table(module))]
        self._contents = self._list_contents()
        self._dtypes = [parameter.dtype for parameter in self.params]

    def is_outdated(self) -> bool:
        """Whether a module or a parameter has been added, removed, replaced or cast since."""
        contents = self._list_contents()
        same = len(contents) == len(self._contents) and all(map(is_, contents, self._contents))
        return not same or self._dtypes != [parameter.dtype for parameter in self.params]

    def _list_contents(self) -> list[object]:
        return list(chain.from_iterable([table.values() for table in self._tables]))

    def _find_needs(self, module: nn.Module, blocks: Collection[nn.Module]) -> None:
        """A module needs the groups of all parameters below it, except those of blocks, which unshard their own."""
        own = [self.params[parameter] for parameter in parameter_table(module).values() if parameter in self.params]
        needs, has_blocks = {self.group_of[param].number for param in own}, module in blocks
        for child in module.children():
            if child in self.names:
                self._find_needs(child, blocks)
                block_group = self.group_of_block.get(child)
                needs |= self.needs[child] - ({block_group.number} if block_group else set())
                has_blocks |= self.has_blocks[child]
        self.needs[module], self.has_blocks[module] = frozenset(needs), has_blocks


def _walk(
    module: nn.Module, name: str, inherited: Options, options: Mapping[nn.Module, Options]
) -> Iterator[tuple[nn.Module, str, Options]]:
    """Each module with its name and the options in force. A submodule on another mesh is another model."""
    own = options.get(module, inherited)
    if own.mesh == inherited.mesh:
        yield module, name, own
        for key, child in module.named_children():
            yield from _walk(child, f"{name}.{key}".lstrip("."), own, options)
