"""The schedule: a pure function from (state, trigger) to (state, operations).

Real module calls drive it in training, and expected ones in the simulator. Which parameter groups it all-gathers
depends on the triggers alone, so ranks that see the same triggers issue the same collectives.
"""

from functools import lru_cache
from typing import NamedTuple

from twinshard.plan.buffers import NUM_BUFFERS, ReduceTarget
from twinshard.plan.operations import GRADIENTS, SHARDS, Hazards, Operation, Resource, derive_waits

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
    """Compute is about to compare the gathered and host-local copies of `groups` with their shards."""

    groups: GroupSet


class Drop(NamedTuple):
    """The shards of `groups` have changed, so every gathered copy of them is stale."""

    groups: GroupSet


Trigger = Unshard | WriteGrads | ReduceScatter | AllReduce | Finish | Verify | Drop


class State(NamedTuple):
    """Which buffer holds which group once the operations issued so far have run. It is immutable and hashable."""

    resident: GroupSet = frozenset()  # groups with a gather buffer of their own
    host_local: GroupSet = frozenset()  # groups that keep a copy sharded within the host
    gathered: GroupSet = frozenset()  # the resident groups whose buffer is current
    copied: GroupSet = frozenset()  # the host-local groups whose copy is current
    pool: tuple[tuple[int, int | None], ...] = tuple(enumerate([None] * NUM_BUFFERS))
    turn: int = 0  # the next reduce buffer
    reading: frozenset[Resource] = frozenset()  # compute reads these until a later Unshard says otherwise
    hazards: Hazards = Hazards(compute=Operation("compute", None, writes=frozenset({SHARDS})))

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
    hazards, _ = derive_waits(state.hazards, [Operation("compute", None, reads=state.reading)])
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
            operations.append(Operation("fill", group, writes=frozenset({buffer}), buffer=buffer))
            state = state._replace(turn=(state.turn + (into == "next")) % NUM_BUFFERS)
        case ReduceScatter(group, buffer):
            operations.append(Operation("fill", group, writes=frozenset({buffer}), buffer=buffer))
            operations.append(Operation("reduce", group, frozenset({buffer}), frozenset({GRADIENTS}), buffer))
        case AllReduce(group):
            operations.append(Operation("average", group, writes=frozenset({GRADIENTS})))
        case Finish():
            operations.append(Operation("finish", None, writes=frozenset({SHARDS, GRADIENTS})))
        case Verify(groups):
            # Host-local copies are written by the gathers that read the shards, so the shards stand for them here.
            buffers = frozenset(filter(None, map(state.buffer_of, groups)))
            operations.append(Operation("verify", None, buffers, frozenset({SHARDS})))
        case Drop(groups):
            kept = [(number, None if holder in groups else holder) for number, holder in state.pool]
            pool = sorted(entry for entry in kept if entry[1] is None) + [
                entry for entry in kept if entry[1] is not None
            ]
            state = state._replace(gathered=state.gathered - groups, copied=state.copied - groups, pool=tuple(pool))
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
    reading = frozenset(buffer for group in in_use if (buffer := state.buffer_of(group)))
    operations.append(Operation("compute", trigger.groups[-1] if trigger.groups else None, reads=reading))
    return state._replace(reading=reading)


def _assign(state: State, number: int, group: int) -> State:
    """Give a gather buffer to a group, and make it the most recently used."""
    return state._replace(pool=(*(entry for entry in state.pool if entry[0] != number), (number, group)))


def _all_gather(state: State, group: int, operations: list[Operation]) -> State:
    buffer = state.buffer_of(group)
    assert buffer is not None
    if group in state.copied:
        operations.append(Operation("regather", group, writes=frozenset({buffer}), buffer=buffer))
        return state
    operations.append(Operation("gather", group, frozenset({SHARDS}), frozenset({buffer}), buffer))
    return state._replace(copied=state.copied | (state.host_local & {group}))
