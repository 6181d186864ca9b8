"""Finds a model's blocks, the repeated layers that are all-gathered one at a time. FSDP calls this auto-wrapping."""

from collections import Counter
from collections.abc import Callable, Iterable

from torch import nn

from twinshard._torch import compiled_inner
from twinshard.errors import TwinshardError

_Kind = type[nn.Module] | str | nn.Module
Blocks = _Kind | Iterable[_Kind] | Callable[[nn.Module], bool]


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_composite(module: nn.Module) -> bool:
    """Whether a module has submodules with parameters. A parametrized layer still counts as a single layer."""
    return any(has_parameters(child) for name, child in module.named_children() if name != "parametrizations")


def is_norm(module: nn.Module) -> bool:
    """Libraries define their own norm classes, so this goes by name. A wrong guess changes only the grouping."""
    return any("norm" in kind.__name__.lower() for kind in type(module).__mro__) and not is_composite(module)


def find_blocks(model: nn.Module, blocks: Blocks | None = None) -> list[nn.Module]:
    """The modules that `blocks` selects, or else the repeated layers, in the order in which the model lists them."""
    if blocks is not None:
        return _select(model, blocks)
    # Transformers models name the classes of their layers.
    hinted = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    counts = Counter(type(module).__name__ for module in model.modules())
    found = _outermost(model, {name for name in hinted if counts[name] > 1}) or _siblings(model)
    return list(dict.fromkeys(found))


def _outermost(parent: nn.Module, hinted: set[str]) -> list[nn.Module]:
    """The outermost composite modules that are in a list, or whose class is `hinted`.

    Going deeper would make a block of each expert, and the ranks would then all-gather different blocks.
    """
    children = [child for child in parent.children() if is_composite(child)]
    kinds = Counter(map(type, children))
    listed = isinstance(parent, nn.ModuleList) or (
        isinstance(parent, nn.Sequential | nn.ModuleDict) and len(children) > 1
    )
    found = []
    for child in children:
        if type(child).__name__ in hinted:
            found.append(child)
            continue
        inner = _outermost(child, hinted)
        compiled = compiled_inner(child) is not None
        # A list may also hold containers of blocks: a stage of several layers, or a tower such as a vision encoder.
        is_stage = not compiled and any(type(module).__name__ in hinted for module in inner)
        is_tower = bool(inner) and kinds[type(child)] == 1 and not isinstance(parent, nn.ModuleList)
        is_block = listed and not (is_stage or is_tower or isinstance(child, nn.ModuleList | nn.ModuleDict))
        found += [child] if is_block else inner
    return found


def _siblings(parent: nn.Module) -> list[nn.Module]:
    """The fallback for a model without lists of composite layers: siblings of one class, as in a plain MLP."""
    children = [child for child in parent.children() if has_parameters(child) and not is_norm(child)]
    kinds = Counter(map(type, children))
    listed = isinstance(parent, nn.ModuleList | nn.Sequential)
    found = []
    for child in children:
        repeated = kinds[type(child)] > 1 and not isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Embedding)
        found += [child] if repeated and (listed or is_composite(child)) else _siblings(child)
    return found


def _select(model: nn.Module, blocks: Blocks) -> list[nn.Module]:
    """Resolve the user's `blocks` argument: a predicate, or any of modules, classes and class names."""
    modules = [module for module in model.modules() if module is not model and has_parameters(module)]
    if callable(blocks) and not isinstance(blocks, type | nn.Module):
        return [module for module in modules if blocks(module)]
    alone = isinstance(blocks, str | type) or not isinstance(blocks, Iterable)
    selected = set()
    for kind in [blocks] if alone else blocks:  # type: ignore[union-attr]
        matches = [
            module
            for module in modules
            if (isinstance(module, kind) if isinstance(kind, type) else kind is module or kind == type(module).__name__)
        ]
        if not matches and not (isinstance(kind, nn.Module) and not has_parameters(kind)):
            what = f"a {type(kind).__name__}" if isinstance(kind, nn.Module) else repr(kind)
            classes = ", ".join(dict.fromkeys(type(module).__name__ for module in modules))
            raise TwinshardError(
                f"blocks names {what}, which matches no submodule with parameters. "
                f"Pass submodules of the model, or classes or class names from: {classes}."
            )
        selected.update(matches)
    return [module for module in modules if module in selected]
