"""Operations on up to three streams, and the waits that follow from what each one reads and writes."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

# Each link has a stream of its own, so that the fabric within a host and the network between hosts work at once.
StreamName = Literal["compute", "network", "fabric"]


class Topology(NamedTuple):
    """What the schedule needs to know of the cluster."""

    shards: StreamName = "network"  # The link among all ranks of a replica. It is the fabric if they share a host.
    two_levels: bool = False  # Each all-gather and reduce-scatter is then one operation on each link.
    has_replicas: bool = False

    @property
    def streams(self) -> tuple[StreamName, ...]:
        has_both = self.two_levels or (self.has_replicas and self.shards == "fabric")
        return ("network", "fabric") if has_both else (self.shards,)


class Resource(NamedTuple):
    """Memory that several streams touch.

    Between the two levels of a transfer, weights wait in a "slice" or a host-local "copy", and gradients in a
    "partial" sum. Each has this rank's share of what its host needs, or has summed.
    """

    kind: Literal["gather", "resident", "reduce", "outer", "sum", "slice", "copy", "partial", "gradients", "everything"]
    number: int = 0
    bucket: int = 0

    @property
    def lane(self) -> "Lane":
        """Gloo's transfers in different lanes overlap. Buffers that take turns have one each, and others share one."""
        return Resource(self.kind, self.number) if self.kind in ("gather", "reduce") else None

    def __str__(self) -> str:
        return f"{self.kind}[{self.number}]" + (f".{self.bucket}" if self.bucket else "")


Lane = Resource | None
Resources = frozenset[Resource]
EVERYTHING = frozenset({Resource("everything")})

Kind = Literal["gather", "regather", "local_reduce", "reduce", "average", "compute", "fill", "verify", "finish"]
# The kinds that are collectives, and what messages call them. With two levels, "gather" and "reduce" cross the network.
TRANSFERS = {
    "gather": "all-gather",
    "regather": "host-local all-gather",
    "local_reduce": "host-local reduce-scatter",
    "reduce": "reduce-scatter",
    "average": "all-reduce",
}


class Access(NamedTuple):
    """What an operation touches. As a wait, it names the latest operation that did just that."""

    stream: StreamName
    reads: Resources = frozenset()
    writes: Resources = frozenset()

    def conflicts_with(self, other: "Access") -> bool:
        if self.writes >= EVERYTHING or other.writes >= EVERYTHING:
            return True
        return bool(self.writes & (other.reads | other.writes) or self.reads & other.writes)


class Operation(NamedTuple):
    """A transfer on a link's stream, or a stand-in for work on the compute stream."""

    kind: Kind
    group: int | None
    access: Access
    buffer: Resource | None = None  # That has the unsharded weights or gradients.
    between: Resource | None = None  # Where they wait between two levels.
    waits: tuple[Access, ...] = ()  # At most one for each other stream. One for compute stands for all compute so far.

    @property
    def is_transfer(self) -> bool:
        return self.access.stream != "compute"

    def __str__(self) -> str:
        group = "" if self.group is None else f" group {self.group}"
        places = "".join(f" in {place}" for place in (self.buffer, self.between) if place)
        waits = "".join(f", after {wait.stream}" for wait in self.waits)
        return f"{TRANSFERS.get(self.kind, self.kind)}{group}{places}{waits}"


# For each stream, what the others have done that it has not waited for, oldest first.
Hazards = tuple[tuple[StreamName, tuple[Access, ...]], ...]


def first_hazards(topology: Topology) -> Hazards:
    """Before the first operation, compute may have touched anything."""
    return (("compute", ()), *((name, (Access("compute", writes=EVERYTHING),)) for name in topology.streams))


def derive_waits(hazards: Hazards, operations: Iterable[Operation]) -> tuple[Hazards, tuple[Operation, ...]]:
    """Have each operation wait for the last one that it conflicts with on each other stream.

    A stream runs its operations in order, so that wait covers the earlier ones too. Waits only ever point back, and
    all ranks issue their collectives in one order, so two communicators cannot deadlock.
    """
    unseen, ordered = dict(hazards), []
    for operation in operations:
        access, own = operation.access, unseen[operation.access.stream]
        last = {other.stream: place for place, other in enumerate(own) if access.conflicts_with(other)}
        ordered.append(operation._replace(waits=tuple(own[place] for place in last.values())))
        unseen = {name: _with(accesses, access) for name, accesses in unseen.items()}
        unseen[access.stream] = tuple(other for place, other in enumerate(own) if place > last.get(other.stream, -1))
    return tuple(unseen.items()), tuple(ordered)


def _with(accesses: tuple[Access, ...], new: Access) -> tuple[Access, ...]:
    """A wait for compute covers all of it, so its accesses merge into one. A transfer replaces an equal one."""
    if new.stream != "compute":
        return (*(access for access in accesses if access != new), new)
    old = next((access for access in accesses if access.stream == "compute"), new)
    merged = Access("compute", old.reads | new.reads, old.writes | new.writes)
    return (merged, *(access for access in accesses if access.stream != "compute"))
