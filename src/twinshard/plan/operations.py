"""Operations on two streams, and the waits that follow from what each one reads and writes."""

from collections.abc import Iterable
from typing import Literal, NamedTuple


class Resource(NamedTuple):
    """Memory that both streams touch."""

    kind: Literal["gather", "resident", "reduce", "outer", "sum", "shards", "gradients"]
    number: int = 0
    bucket: int = 0

    @property
    def lane(self) -> "Lane":
        """Transfers in different lanes may overlap. Buffers that take turns have one each, and the rest share one."""
        return Resource(self.kind, self.number) if self.kind in ("gather", "reduce") else None

    def __str__(self) -> str:
        return f"{self.kind}[{self.number}]" + (f".{self.bucket}" if self.bucket else "")


Lane = Resource | None
SHARDS = Resource("shards")
GRADIENTS = Resource("gradients")

Kind = Literal["gather", "regather", "reduce", "average", "compute", "fill", "verify", "finish"]
# The kinds that are collectives, and what messages call them.
TRANSFERS = {
    "gather": "all-gather",
    "regather": "host-local all-gather",
    "reduce": "reduce-scatter",
    "average": "all-reduce",
}


class Operation(NamedTuple):
    """A transfer runs on the communication stream. Any other kind stands for work on the compute stream."""

    kind: Kind
    group: int | None
    reads: frozenset[Resource] = frozenset()
    writes: frozenset[Resource] = frozenset()
    buffer: Resource | None = None
    # For a transfer, 1 if it waits for all compute issued so far.
    # For compute, how many of the oldest transfers in flight it waits for.
    waits: int = 0

    @property
    def is_transfer(self) -> bool:
        return self.kind in TRANSFERS

    def __str__(self) -> str:
        group = "" if self.group is None else f" group {self.group}"
        buffer = f" in {self.buffer}" if self.buffer else ""
        return f"{TRANSFERS.get(self.kind, self.kind)}{group}{buffer}{' after a wait' * bool(self.waits)}"


class Hazards(NamedTuple):
    """What each stream has done that the other has not yet waited for."""

    transfers: tuple[Operation, ...] = ()
    compute: Operation = Operation("compute", None)


def conflict(first: Operation, second: Operation) -> bool:
    return bool(first.writes & (second.reads | second.writes) or first.reads & second.writes)


def derive_waits(hazards: Hazards, operations: Iterable[Operation]) -> tuple[Hazards, tuple[Operation, ...]]:
    """Give each operation the one wait that orders it after all that it conflicts with on the other stream."""
    transfers, compute = hazards
    ordered = []
    for operation in operations:
        if operation.is_transfer:
            waits = int(conflict(operation, compute))
            transfers += (operation,)
            if waits:
                compute = Hazards().compute
        else:
            waits = max((place for place, other in enumerate(transfers, 1) if conflict(operation, other)), default=0)
            transfers = transfers[waits:]
            compute = compute._replace(reads=compute.reads | operation.reads, writes=compute.writes | operation.writes)
        ordered.append(operation._replace(waits=waits))
    return Hazards(transfers, compute), tuple(ordered)
