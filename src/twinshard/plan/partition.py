"""Which parameters are all-gathered and reduce-scattered together, as those of one FSDP unit are."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

GroupKind = Literal["norms", "root", "head", "block"]
_Param = TypeVar("_Param", bound=Hashable)


class Occurrence(NamedTuple):
    """One place where a model registers a parameter. A tied parameter has several."""

    block: int | None  # The innermost block around that place.
    in_norm: bool


def partition(
    occurrences: Mapping[_Param, Sequence[Occurrence]], head: object, blocks: Iterable[int]
) -> dict[GroupKind | int, list[_Param]]:
    """Return the groups that are not empty: the norms, the root, the head, and then each block by its number.

    All norms form one group, because each alone is too small to be worth a collective. The weight of the output
    `head` has its own, because backward finishes with it first. The root has what lies outside the blocks, and
    whatever is shared between groups.
    """
    groups: dict[GroupKind | int, list[_Param]] = {"norms": [], "root": [], "head": []}
    groups |= {block: [] for block in blocks}
    for param, places in occurrences.items():
        homes: set[GroupKind | int] = {
            "norms" if place.in_norm else "root" if place.block is None else place.block for place in places
        }
        home = homes.pop() if len(homes) == 1 else "root"
        groups["head" if param is head and home == "root" and len(places) == 1 else home].append(param)
    return {home: params for home, params in groups.items() if params}
