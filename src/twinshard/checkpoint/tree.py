"""Finds things in a checkpoint's tree of entries. Each FSDP2 trainer nests it in its own way."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from twinshard.checkpoint.reader import SavedValue


def branches(node: Any) -> Iterator[dict[Any, Any]]:
    """Yield every dict in a tree, outermost first."""
    if isinstance(node, dict):
        yield node
        for child in node.values():
            yield from branches(child)


def entries(node: Any) -> Iterator[SavedValue]:
    """Yield the leaves of a tree."""
    if isinstance(node, SavedValue):
        yield node
    else:
        for child in node.values():
            yield from entries(child)


def rebuild(node: Any, read: Callable[[SavedValue], Any]) -> Any:
    """Return a tree with `read(entry)` for each leaf, and with its lists restored."""
    if isinstance(node, SavedValue):
        return read(node)
    if node and all(isinstance(key, int) for key in node):
        return [rebuild(node[position], read) if position in node else None for position in range(max(node) + 1)]
    return {key: rebuild(child, read) for key, child in node.items()}


def find_model(tree: dict[Any, Any], names: Collection[str]) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Return the branch that holds most of `names`, and whatever lies beside it."""
    children = [(parent, key) for parent in branches(tree) for key in parent if isinstance(parent[key], dict)]
    children.sort(key=lambda child: child[1] != "model")  # that name wins over a twin, such as a running average

    def num_found(node: dict[Any, Any]) -> int:
        return sum(name in names and isinstance(child, SavedValue) for name, child in node.items())

    parent, key = max(children, key=lambda child: num_found(child[0][child[1]]), default=({"": {}}, ""))
    if num_found(parent[key]) >= num_found(tree):
        return parent[key], {name: node for name, node in parent.items() if name != key}
    # The weights lie at the top, among a trainer's counters and random states.
    weights = {name: node for name, node in tree.items() if name in names or _looks_like_a_weight(node)}
    return weights, {name: node for name, node in tree.items() if name not in weights}


def _looks_like_a_weight(node: Any) -> bool:
    return isinstance(node, SavedValue) and bool(node.shape) and node.dtype is not None and node.dtype.is_floating_point
