"""Maps between a model's weights and the tensors in its files, by transformers' own rules.

transformers can slice for a DTensor too, but it slices before it converts. That is wrong when a conversion
splits, joins or permutes rows, and it raises on a rank that owns no expert. So here it only converts.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import core_model_loading as rules
from transformers.conversion_mapping import get_model_conversion_mapping

from twinshard.checkpoint.boxes import Box
from twinshard.hf.files import WeightFiles

Tensors = dict[str, torch.Tensor]


@dataclass
class _Recipe:
    """How to make one weight, or a few that are stored as one."""

    first_name: str
    converter: Any  # None if the weight is stored as it is, perhaps under another name
    keys: dict[Any, list[str]] = field(default_factory=lambda: defaultdict(list))  # by the pattern that matched


class WeightSources:
    """Maps each of a model's weights to the stored tensors that make it. `shapes` has those that the files provide."""

    def __init__(self, model: Any, files: WeightFiles, key_mapping: dict[str, str] | None) -> None:
        self._model, self._files = model, files
        self._recipes: dict[str, _Recipe] = {}
        self.shapes: dict[str, torch.Size] = {}
        self.unused: list[str] = []
        for recipe in self._match(key_mapping):
            for name, tensor in self._make(recipe, files.meta.__getitem__).items():
                self._recipes[name], self.shapes[name] = recipe, tensor.shape

    def _match(self, key_mapping: dict[str, str] | None) -> list[_Recipe]:
        transforms, state = get_model_conversion_mapping(self._model, key_mapping), self._model.state_dict()
        renamings = [rule for rule in transforms if isinstance(rule, rules.WeightRenaming)]
        converters = [rule for rule in transforms if isinstance(rule, rules.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        recipes: dict[str, _Recipe] = {}
        prefix = self._model.base_model_prefix
        for key in sorted(self._files.meta, key=rules.dot_natural_key):  # expert 10 comes after expert 9
            name, pattern = rules.rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name in state:
                recipes.setdefault(name, _Recipe(name, by_pattern.get(pattern or ""))).keys[pattern].append(key)
            else:
                self.unused.append(key)
        # Saving undoes the rules that were used, and no others.
        self._model._weight_conversions = [rule for rule in transforms if rule.was_used()]
        return list(recipes.values())

    def _make(self, recipe: _Recipe, read: Callable[[str], torch.Tensor], experts: slice = slice(None)) -> Tensors:
        if recipe.converter is None:
            return {recipe.first_name: read(recipe.keys[None][0])}
        converter = copy.deepcopy(recipe.converter)
        for pattern, keys in recipe.keys.items():
            for key in keys[experts]:
                converter.add_tensor(recipe.first_name, key, pattern, read(key))
        made = converter.convert(recipe.first_name, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def read(self, name: str, box: Box) -> torch.Tensor:
        """Return a box of a weight. It must not be empty."""
        recipe = self._recipes[name]
        if recipe.converter is None:
            return self._files.read(recipe.keys[None][0], box)
        if _stacks_experts(recipe.converter.operations):
            parts = self._parts_of_experts(recipe, Box(box.offsets[1:], box.sizes[1:]))
            return self._make(recipe, lambda key: self._read_part(key, parts[key]), box.slices[0])[name]
        return self._make(recipe, self._files.read)[name][box.slices]

    def _parts_of_experts(self, recipe: _Recipe, wanted: Box) -> dict[str, Box]:
        """The box of each stored tensor that goes into the `wanted` box of its expert, once the lists are joined."""
        joins, parts, start = recipe.converter.operations[1:], dict[str, Box](), 0
        for keys in filter(None, map(recipe.keys.get, recipe.converter.source_patterns)):
            shape, dim = tuple(self._files.meta[keys[0]].shape), joins[0].dim - 1 if joins else 0
            stored = Box(tuple(start * (each == dim) for each in range(len(shape))), shape)
            parts |= dict.fromkeys(keys, (stored & wanted).within(stored))
            start += shape[dim] if joins else 0
        return parts

    def _read_part(self, key: str, box: Box) -> torch.Tensor:
        return self._files.read(key, box) if box.numel else self._files.meta[key].new_empty(box.sizes, device="cpu")


def _stacks_experts(operations: list[Any]) -> bool:
    """Tell whether row n of the result is made of the nth tensor of each list, and of nothing else."""
    first, *rest = operations
    joins_columns = all(type(operation) is rules.Concatenate and operation.dim > 0 for operation in rest)
    return type(first) is rules.MergeModulelist and first.dim == 0 and joins_columns


def converted(
    convert: Callable[[Tensors], Tensors], weights: Tensors, stored: Tensors, fetch: Callable[[str], torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the values of `stored`, which is `convert(weights)` on the meta device, fetching few weights at a time."""
    names = {id(tensor): name for name, tensor in weights.items()}
    renamed = {key: names[id(tensor)] for key, tensor in stored.items() if id(tensor) in names}
    for key, name in renamed.items():
        yield key, fetch(name)
    if len(renamed) == len(stored):
        return
    groups = defaultdict(list)
    for name in sorted(weights.keys() - renamed.values()):
        groups[name if _converts_alone(convert, name, weights[name], stored) else _block_of(name)].append(name)
    for group in groups.values():
        results = convert({name: fetch(name) for name in group})
        while results:
            yield results.popitem()


def _converts_alone(convert: Callable[[Tensors], Tensors], name: str, weight: torch.Tensor, stored: Tensors) -> bool:
    try:
        results = convert({name: weight})
    except Exception:  # a rule that joins several weights may fail in any way when it gets one
        return False
    return all(key in stored and tensor.shape == stored[key].shape for key, tensor in results.items())


def _block_of(name: str) -> str:
    """Return "model.layers.3." for a weight of that block, and "" for one outside the blocks."""
    match = re.match(r".*?\.\d+\.", name)
    return match[0] if match else ""
