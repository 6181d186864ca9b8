"""The schedule: a pure function from (state, trigger) to (state, operations).

Real module calls drive it in training, and expected ones in the simulator. Which parameter groups it all-gathers
depends on the triggers alone, so ranks that see the same triggers issue the same collectives.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from twinshard.plan.buffers import NUM_BUFFERS, ReduceTarget, partial_sums
from twinshard.plan.operations import (
    EVERYTHING,
    Access,
    Hazards,
    Kind,
    Operation,
    Resource,
    StreamName,
    Topology,
    derive_waits,
    first_hazards,
)

GroupSet = frozenset[int]


class Unshard(NamedTuple):
    """Compute is about to read `groups`, and goes on reading `pinned`. It will probably read `upcoming` next."""

    groups: tuple[int, ...]
    upcoming: tuple[int, ...] = ()
    pinned: GroupSet = frozenset()


class WriteGrads(NamedTuple):
    """Compute is about to write one bucket of a group's gradients, to the buffer that `buffers.py` has chosen."""

    group: int
    into: ReduceTarget = "next"
    bucket: int = 0


class ReduceScatter(NamedTuple):
    """One bucket of a group's gradients is complete in `buffer`."""

    group: int
    buffer: Resource


class AllReduce(NamedTuple):
    """A group's gradient shards are ready for the all-reduce between the replicas of HSDP."""

    group: int


class Finish(NamedTuple):
    """Control returns to the user, who may read the gradients and write the shards."""


class Verify(NamedTuple):
    """Compute is about to compare gathered and host-local copies with their shards."""


class Drop(NamedTuple):
    """The shards of `groups` have changed, so every gathered copy of them is stale."""

    groups: GroupSet


Trigger = Unshard | WriteGrads | ReduceScatter | AllReduce | Finish | Verify | Drop


class State(NamedTuple):
    """Which buffer holds which group once the operations issued so far have run. It is immutable and hashable."""

    topology: Topology = Topology()
    resident: GroupSet = frozenset()  # groups with a gather buffer of their own
    host_local: GroupSet = frozenset()  # groups that keep a copy sharded within the host
    gathered: GroupSet = frozenset()  # the resident groups whose buffer is current
    copied: GroupSet = frozenset()  # the host-local groups whose copy is current
    pool: tuple[tuple[int, int | None], ...] = tuple(enumerate([None] * NUM_BUFFERS))
    turn: int = 0  # the next reduce buffer
    reading: frozenset[Resource] = frozenset()  # compute reads these until a later Unshard says otherwise
    slices: tuple[tuple[int, int | None], ...] = tuple(enumerate([None] * NUM_BUFFERS))  # like `pool`
    partial_turn: int = 0
    hazards: Hazards | None = None  # until the first trigger

    def emptied(self) -> "State":
        """The same plan, with no copy of any group."""
        return State(self.topology, self.resident, self.host_local)

    def kept(self) -> GroupSet:
        """The groups of which a gathered or a host-local copy exists."""
        return self.gathered | self.copied | {holder for _, holder in self.pool if holder is not None}

    def buffer_of(self, group: int) -> Resource | None:
        """The buffer that holds the group's current weights. `pool` has (buffer, holder), least recently used first."""
        if group in self.gathered:
            return Resource("resident", group)
        for number, holder in self.pool:
            if holder == group:
                return Resource("gather", number)
        return None


@lru_cache(maxsize=2**14, typed=True)
def advance(state: State, trigger: Trigger) -> tuple[State, tuple[Operation, ...]]:
    """Return the state after `trigger`, and the operations to issue for it, in order and with their waits."""
    # A wait issued in the middle of a block does not cover the rest of that block.
    hazards, _ = derive_waits(
        state.hazards or first_hazards(state.topology), [_compute("compute", None, state.reading)]
    )
    operations: list[Operation] = []
    match trigger:
        case Unshard():
            state = _unshard(state, trigger, operations)
        case WriteGrads(group, into, bucket):
            buffer = {
                "next": Resource("reduce", state.turn),
                "bucket": Resource("reduce", bucket),
                "outer": Resource("outer"),
                "sum": Resource("sum", group, bucket),
            }[into]
            operations.append(_fill(group, buffer))
            state = state._replace(turn=(state.turn + (into == "next")) % NUM_BUFFERS)
        case ReduceScatter(group, buffer):
            operations.append(_fill(group, buffer))
            state = _reduce_scatter(state, group, buffer, operations)
        case AllReduce(group):
            operations.append(_transfer("average", group, "network", [], [_gradients(state, group)]))
        case Finish() | Verify():
            operations.append(_compute("finish" if isinstance(trigger, Finish) else "verify", None, writes=EVERYTHING))
            # Nothing checks a slice against the shards, so none outlives its pass.
            state = state._replace(slices=State().slices)
        case Drop(groups):
            kept = [(number, None if holder in groups else holder) for number, holder in state.pool]
            pool = sorted(entry for entry in kept if entry[1] is None) + [
                entry for entry in kept if entry[1] is not None
            ]
            state = state._replace(
                gathered=state.gathered - groups, copied=state.copied - groups, pool=tuple(pool), slices=State().slices
            )
    hazards, ordered = derive_waits(hazards, operations)
    return state._replace(hazards=hazards), ordered


def _unshard(state: State, trigger: Unshard, operations: list[Operation]) -> State:
    """All-gather the groups that no buffer holds, then prefetch the upcoming ones into the buffers that are free."""
    in_use = trigger.pinned | set(trigger.groups)
    protected = set(in_use)
    for group in (*trigger.groups, *trigger.upcoming):
        if state.buffer_of(group) is None:
            free = [number for number, holder in state.pool if holder not in protected]
            if group in state.resident:
                state = state._replace(gathered=state.gathered | {group})
            elif free or group in in_use:
                # More groups can be live than there are buffers: spill into a new one rather than evict.
                needed_soon = {number for number, holder in state.pool if holder in trigger.upcoming}
                number = min(free, key=needed_soon.__contains__, default=len(state.pool))
                state = _assign(state, number, group)
            else:
                break
            state = _all_gather(state, group, operations)
        elif group in trigger.groups and (buffer := state.buffer_of(group)) and buffer.kind == "gather":
            state = _assign(state, buffer.number, group)
        protected.add(group)
    if state.topology.two_levels:
        state = _prefetch_slices(state, trigger.upcoming, operations)
    reading = frozenset(buffer for group in in_use if (buffer := state.buffer_of(group)))
    operations.append(_compute("compute", trigger.groups[-1] if trigger.groups else None, reading))
    return state._replace(reading=reading)


def _assign(state: State, number: int, group: int) -> State:
    """Give a gather buffer to a group, and make it the most recently used."""
    return state._replace(pool=(*(entry for entry in state.pool if entry[0] != number), (number, group)))


def _all_gather(state: State, group: int, operations: list[Operation]) -> State:
    buffer = state.buffer_of(group)
    assert buffer is not None
    if not state.topology.two_levels:
        operations.append(_transfer("gather", group, state.topology.shards, [], [buffer], buffer))
        return state
    if _slice_of(state, group) is None:
        state = _cross_network(state, group, operations)
    source = _slice_of(state, group)
    assert source is not None
    operations.append(_transfer("regather", group, "fabric", [source], [buffer], buffer, source))
    return state._replace(slices=tuple((number, None if held == group else held) for number, held in state.slices))


def _slice_of(state: State, group: int) -> Resource | None:
    if group in state.copied:
        return Resource("copy", group)
    return next((Resource("slice", number) for number, holder in state.slices if holder == group), None)


def _cross_network(state: State, group: int, operations: list[Operation]) -> State:
    """The first level of an all-gather, into the group's host-local copy or the least recently used free slice."""
    if group in state.host_local:
        target, state = Resource("copy", group), state._replace(copied=state.copied | {group})
    else:
        number, _ = min(state.slices, key=lambda entry: entry[1] is not None)
        slices = (*(entry for entry in state.slices if entry[0] != number), (number, group))
        target, state = Resource("slice", number), state._replace(slices=slices)
    operations.append(_transfer("gather", group, "network", [], [target], between=target))
    return state


def _prefetch_slices(state: State, upcoming: tuple[int, ...], operations: list[Operation]) -> State:
    """Let the network run ahead of the buffers: through any host-local copies, and one block further.

    A second block would have to wait for the fabric to empty its slice, and hold up the network's reduce-scatters.
    """
    for group in upcoming:
        if state.buffer_of(group) is None and _slice_of(state, group) is None:
            if group not in state.host_local and any(holder in upcoming for _, holder in state.slices):
                break
            state = _cross_network(state, group, operations)
    return state


def _reduce_scatter(state: State, group: int, buffer: Resource, operations: list[Operation]) -> State:
    gradients = _gradients(state, group)
    if not state.topology.two_levels:
        operations.append(_transfer("reduce", group, state.topology.shards, [buffer], [gradients], buffer))
        return state
    numbers = partial_sums(buffer.kind)
    partial = Resource("partial", numbers[state.partial_turn % len(numbers)])
    operations.append(_transfer("local_reduce", group, "fabric", [buffer], [partial], buffer, partial))
    operations.append(_transfer("reduce", group, "network", [partial], [gradients], buffer, partial))
    return state._replace(partial_turn=(partial.number + 1) % NUM_BUFFERS)


def _gradients(state: State, group: int) -> Resource:
    """The groups' gradient shards are told apart only where two streams write them, which keeps the state small."""
    return Resource("gradients", group if state.topology.has_replicas and state.topology.shards == "fabric" else 0)


def _compute(
    kind: Kind, group: int | None, reads: Iterable[Resource] = (), writes: Iterable[Resource] = ()
) -> Operation:
    return Operation(kind, group, Access("compute", frozenset(reads), frozenset(writes)))


def _fill(group: int, buffer: Resource) -> Operation:
    return _compute("fill", group, writes=[buffer])._replace(buffer=buffer)


def _transfer(
    kind: Kind,
    group: int,
    stream: StreamName,
    reads: Iterable[Resource],
    writes: Iterable[Resource],
    buffer: Resource | None = None,
    between: Resource | None = None,
) -> Operation:
    return Operation(kind, group, Access(stream, frozenset(reads), frozenset(writes)), buffer, between)
