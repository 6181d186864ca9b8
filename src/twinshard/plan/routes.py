"""Routes: the steps by which a parameter group's bytes travel.

To add a route, give it a name, a case in `choose_route`, and its steps in `Route`. The byte counters, the scratch
memory, the warm-up of the links and the simulator's prices all follow from the steps.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from twinshard.plan.layout import Layout
from twinshard.plan.operations import Topology
from twinshard.plan.steps import Collective, LinkName, Place, Step, Transfer

RouteName = Literal["auto", "grouped", "flat", "two-level"]

# Below these chunk sizes, the latency of a message of its own costs more than a copy through the stage.
_PACK_BELOW_BYTES = {"paired": 2**18, "collective": 2**20}
_ALWAYS_PACK_BELOW_BYTES = 2**12
_FABRIC_MESSAGE_RANKS = 4  # The fabric's latency is low, so a message of this many such chunks is worth it there.


@dataclass(frozen=True, kw_only=True)
class Route:
    """How one model's ranks exchange data. It follows from the topology alone, so all ranks have the same one."""

    name: RouteName = "flat"
    num_ranks: int  # Of one replica.
    num_replicas: int = 1
    ranks_per_host: int = 1  # A route with one level treats every rank as a host.
    on_one_host: bool = False
    paired: bool = False  # CPU ranks use sends and receives in place of Gloo's collectives.
    shares_memory: bool = False  # On one host, they may read each other's buffers instead.
    pack_below_bytes: float = float("inf")

    @property
    def num_hosts(self) -> int:
        return self.num_ranks // self.ranks_per_host

    @property
    def has_lanes(self) -> bool:
        """Whether the transfers of different buffers overlap, so that each needs scratch memory of its own."""
        return self.paired and self.ranks_per_host == 1

    @property
    def topology(self) -> Topology:
        return Topology("fabric" if self.on_one_host else "network", self.ranks_per_host > 1, self.num_replicas > 1)

    def members(self, link: LinkName, rank: int = 0) -> range:
        """The ranks that a rank of the first replica meets on a link."""
        size, width = self.num_ranks, self.ranks_per_host
        return {
            "all": range(size),
            "within host": range(rank - rank % width, rank - rank % width + width),
            "between hosts": range(rank % width, size, width),
            "replicas": range(rank, self.num_replicas * size, size),
        }[link]

    def stage_bytes(self, layout: Layout) -> int:
        return self.num_ranks * layout.pack_bytes

    def slice_bytes(self, layout: Layout) -> int:
        """Of this rank's share within its host, which is what crosses the network."""
        return self.num_hosts * layout.shard_bytes

    def all_gather(self, layout: Layout) -> Transfer:
        """From the shards to unsharded weights, or with two levels to a slice. `layout` has the sizes that travel.

        What the cast moves depends on the dtype of the shards, so the simulator fills that in.
        """
        if self.ranks_per_host > 1:
            rows = (layout.shard_bytes,) * bool(layout.shard_bytes)
            return self._transfer(Step("cast"), Step("all-gather", "between hosts", target="slice", row_bytes=rows))
        gather = Step("all-gather", "all", row_bytes=layout.rows())
        return self._transfer(Step("cast"), gather, self._staging("unpack", layout))

    def local_all_gather(self, layout: Layout) -> Transfer:
        """From a slice to unsharded weights. A large parameter lands in place, one host's chunks at a time."""
        return self._transfer(
            Step("copy", source="slice columns", target="own columns", moved_bytes=2 * self.slice_bytes(layout)),
            Step("all-gather", "within host", row_bytes=layout.rows(self.num_hosts)),
            self._staging("unpack", layout),
        )

    def local_reduce_scatter(self, layout: Layout, itemsize: int, sum_itemsize: int) -> Transfer:
        """From unsharded gradients to this rank's share of its host's sums. A large parameter leaves from its slot."""
        rows = layout.rows(self.num_hosts)
        steps = [
            self._staging("pack", layout),
            self._sum("within host", "segments", "sums", rows, itemsize, sum_itemsize),
        ]
        if 0 < layout.pack_bytes < layout.shard_bytes:  # The pack's sums arrive end to end, but belong between others.
            size = self.num_hosts * layout.pack_bytes // itemsize * sum_itemsize
            steps.append(Step("copy", None, "pack sums", "pack columns", (), 2 * size, {"pack sums": size}))
        return self._transfer(*steps)

    def reduce_scatter(
        self, layout: Layout, itemsize: int, partial_itemsize: int, sum_itemsize: int, accumulates: bool = False
    ) -> Transfer:
        """From unsharded gradients, or with two levels from the hosts' sums, to this rank's shard of the total.

        The item sizes are those of the gradients, of a host's partial sums as they travel, and of every sum.
        """
        numel = layout.shard_bytes // itemsize
        if self.ranks_per_host == 1:
            rows = layout.rows()
            steps = [self._staging("pack", layout), self._sum("all", "segments", "total", rows, itemsize, sum_itemsize)]
        else:
            source: Place = "partial" if partial_itemsize == sum_itemsize else "narrowed"
            rows = (numel * partial_itemsize,)
            steps = [self._sum("between hosts", source, "total", rows, partial_itemsize, sum_itemsize)]
            if source == "narrowed":
                size, moved = self.num_hosts * rows[0], self.num_hosts * numel * (sum_itemsize + partial_itemsize)
                steps.insert(0, Step("copy", None, "partial", source, (), moved, {"narrowed": size}))
        if accumulates:
            total_bytes = numel * sum_itemsize
            steps.append(Step("accumulate", moved_bytes=3 * total_bytes, scratch={"total": total_bytes}))
        return self._transfer(*steps)

    def all_reduce(self, size_bytes: int) -> Transfer:
        """From gradient shards to their mean over the replicas, in one message."""
        return self._transfer(
            Step("pack", moved_bytes=2 * size_bytes, scratch={"mean": size_bytes}),
            Step("all-reduce", "replicas", target="total", row_bytes=(size_bytes,)),
            Step("divide", moved_bytes=2 * size_bytes),
            Step("unpack", moved_bytes=2 * size_bytes),
        )

    def _staging(self, op: Literal["pack", "unpack"], layout: Layout) -> Step:
        return Step(op, moved_bytes=2 * self.stage_bytes(layout), scratch={"stage": self.stage_bytes(layout)})

    def _sum(
        self, link: LinkName, source: Place, target: Place, rows: tuple[int, ...], itemsize: int, sum_itemsize: int
    ) -> Step:
        """A ring would round narrow rows at every hop, so those take an all-to-all, and arrive in the inbox."""
        size, widens, sum_bytes = len(self.members(link)), itemsize < sum_itemsize, sum(rows) // itemsize * sum_itemsize
        if self.paired:  # All rows arrive at once, and the first lands in the sum itself if the dtypes allow.
            inbox_bytes = 0 if self.shares_memory else max(size - 2 + widens, 0) * sum(rows)
        else:
            inbox_bytes = size * max(rows, default=0) * widens
        scratch = {f"inbox {link}": inbox_bytes}  # The links work at the same time, so each has its own.
        op: Collective = "all-to-all" if widens else "reduce-scatter"
        return Step(op, link, source, target, rows, (size * sum(rows) + sum_bytes) * widens, scratch)

    def _transfer(self, *steps: Step) -> Transfer:
        scratch, sent = dict[str, int](), Counter[LinkName]()
        for step in steps:
            scratch |= {name: max(size, scratch.get(name, 0)) for name, size in step.scratch.items()}
            if step.link:
                size = len(self.members(step.link))
                sent_bytes = (size - 1) * sum(step.row_bytes)
                sent[step.link] += 2 * sent_bytes // size if step.op == "all-reduce" else sent_bytes
        local_bytes = sent["within host"] + sent["all"] * self.on_one_host
        return Transfer(steps, scratch, sent.total(), sent.total() - local_bytes)


def count_ranks_per_host(hosts: Sequence[Hashable]) -> int:
    """Given each rank's host: the number of ranks on one, or 1 unless hosts hold equal runs of consecutive ranks."""
    runs = [len(list(run)) for _, run in groupby(hosts)]
    return runs[0] if len(set(runs)) == 1 and len(runs) == len(set(hosts)) else 1


def choose_route(name: RouteName, num_ranks: int, ranks_per_host: int, *, paired: bool, num_replicas: int = 1) -> Route:
    """The flat route packs all parameters of a group into one message, and the grouped route only the small ones.

    The two-level route is grouped within each host, and sends one message between the hosts.
    """
    flat = Route(num_ranks=num_ranks, num_replicas=num_replicas, on_one_host=ranks_per_host == num_ranks, paired=paired)
    below = _PACK_BELOW_BYTES["paired" if paired else "collective"] if name == "auto" else _ALWAYS_PACK_BELOW_BYTES
    if name in ("auto", "two-level") and 1 < ranks_per_host < num_ranks:
        below = below * min(_FABRIC_MESSAGE_RANKS, ranks_per_host) // ranks_per_host
        return replace(flat, name="two-level", ranks_per_host=ranks_per_host, pack_below_bytes=below)
    return flat if name in ("flat", "two-level") else replace(flat, name="grouped", pack_below_bytes=below)
