"""Routes: how a group's bytes travel. The choice follows from the topology alone, so all ranks make the same one."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

RouteName = Literal["auto", "grouped", "flat", "two-level"]

# Below these chunk sizes, the latency of a message of its own costs more than a copy through the pack.
_PACK_BELOW_BYTES = {"paired": 2**18, "collective": 2**20}
_ALWAYS_PACK_BELOW_BYTES = 2**12


@dataclass(frozen=True)
class Route:
    name: RouteName
    num_ranks: int
    ranks_per_host: int  # 1 unless the route has two levels
    pack_below_bytes: float
    two_level_gathers: bool  # NCCL's own ring already crosses each host boundary once, and pipelines the levels

    @property
    def num_hosts(self) -> int:
        return self.num_ranks // self.ranks_per_host


def count_ranks_per_host(hosts: Sequence[Hashable]) -> int:
    """Given each rank's host: the number of ranks on one, or 1 unless hosts hold equal runs of consecutive ranks."""
    runs = [len(list(run)) for _, run in groupby(hosts)]
    return runs[0] if len(set(runs)) == 1 and len(runs) == len(set(hosts)) else 1


def choose_route(name: RouteName, num_ranks: int, ranks_per_host: int, *, paired: bool) -> Route:
    if name in ("auto", "two-level") and 1 < ranks_per_host < num_ranks:
        return Route("two-level", num_ranks, ranks_per_host, float("inf"), paired or name == "two-level")
    if name in ("flat", "two-level"):
        return Route("flat", num_ranks, 1, float("inf"), False)
    below = _PACK_BELOW_BYTES["paired" if paired else "collective"] if name == "auto" else _ALWAYS_PACK_BELOW_BYTES
    return Route("grouped", num_ranks, 1, below, False)
