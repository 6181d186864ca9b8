"""The schedule: a pure function from (state, trigger) to (state, operations).

Real module calls drive it in training, and expected ones in the simulator. Which units it gathers
depends on the triggers alone, so ranks that see the same triggers issue the same transfers.
"""

from functools import lru_cache
from typing import Literal, NamedTuple

from twinshard.plan.operations import GRADIENTS, SHARDS, Hazards, Operation, Resource, derive_waits

NUM_BUFFERS = 2

Units = frozenset[int]


class Need(NamedTuple):
    """Compute is about to read `units`, and goes on reading `pinned`. It will probably read `upcoming` next."""

    units: tuple[int, ...]
    upcoming: tuple[int, ...] = ()
    pinned: Units = frozenset()


class Fill(NamedTuple):
    """Compute is about to write one part of a unit's gradient.

    A block of several parts has a reduce buffer for each, unless the plan is frugal. Otherwise two are taken in turn.
    A vocabulary's gradient outgrows a block's, so the units outside the blocks share another.
    """

    unit: int
    into: Literal["next", "part", "outer", "sum"] = "next"
    part: int = 0


class Reduce(NamedTuple):
    """A unit's gradient is complete in `buffer`."""

    unit: int
    buffer: Resource


class Average(NamedTuple):
    """A unit's gradient shards are ready to be averaged with the other replicas'."""

    unit: int


class Finish(NamedTuple):
    """Control returns to the user, who may read the gradients and write the shards."""


class Verify(NamedTuple):
    """Compute is about to compare the gathered and host-local copies of `units` with their shards."""

    units: Units


class Drop(NamedTuple):
    """The shards of `units` have changed, so every gathered copy of them is stale."""

    units: Units


Trigger = Need | Fill | Reduce | Average | Finish | Verify | Drop


class State(NamedTuple):
    resident: Units = frozenset()  # units with a gather buffer of their own
    host_local: Units = frozenset()  # units that keep a copy sharded within the host
    gathered: Units = frozenset()  # the resident units whose buffer is current
    copied: Units = frozenset()  # the host-local units whose copy is current
    pool: tuple[tuple[int, int | None], ...] = tuple(enumerate([None] * NUM_BUFFERS))
    turn: int = 0  # the next reduce buffer
    reading: frozenset[Resource] = frozenset()  # compute reads these until a later Need says otherwise
    hazards: Hazards = Hazards(compute=Operation("compute", None, writes=frozenset({SHARDS})))

    def kept(self) -> Units:
        """The units of which a gathered or a host-local copy exists."""
        return self.gathered | self.copied | {holder for _, holder in self.pool if holder is not None}

    def buffer_of(self, unit: int) -> Resource | None:
        """The buffer that holds the unit's current weights. `pool` has (buffer, holder), least recently used first."""
        if unit in self.gathered:
            return Resource("resident", unit)
        for number, holder in self.pool:
            if holder == unit:
                return Resource("gather", number)
        return None


@lru_cache(maxsize=2**14, typed=True)
def advance(state: State, trigger: Trigger) -> tuple[State, tuple[Operation, ...]]:
    """Return the state after `trigger`, and the operations to issue for it, in order and with their waits."""
    # A wait issued in the middle of a block does not cover the rest of that block.
    hazards, _ = derive_waits(state.hazards, [Operation("compute", None, reads=state.reading)])
    operations: list[Operation] = []
    match trigger:
        case Need():
            state = _need(state, trigger, operations)
        case Fill(unit, into, part):
            buffer = {
                "next": Resource("reduce", state.turn),
                "part": Resource("reduce", part),
                "outer": Resource("outer"),
                "sum": Resource("sum", unit, part),
            }[into]
            operations.append(Operation("fill", unit, writes=frozenset({buffer}), buffer=buffer))
            state = state._replace(turn=(state.turn + (into == "next")) % NUM_BUFFERS)
        case Reduce(unit, buffer):
            operations.append(Operation("fill", unit, writes=frozenset({buffer}), buffer=buffer))
            operations.append(Operation("reduce", unit, frozenset({buffer}), frozenset({GRADIENTS}), buffer))
        case Average(unit):
            operations.append(Operation("average", unit, writes=frozenset({GRADIENTS})))
        case Finish():
            operations.append(Operation("finish", None, writes=frozenset({SHARDS, GRADIENTS})))
        case Verify(units):
            # Host-local copies are written by the gathers that read the shards, so the shards stand for them here.
            buffers = frozenset(filter(None, map(state.buffer_of, units)))
            operations.append(Operation("verify", None, buffers, frozenset({SHARDS})))
        case Drop(units):
            kept = [(number, None if holder in units else holder) for number, holder in state.pool]
            pool = sorted(entry for entry in kept if entry[1] is None) + [
                entry for entry in kept if entry[1] is not None
            ]
            state = state._replace(gathered=state.gathered - units, copied=state.copied - units, pool=tuple(pool))
    hazards, ordered = derive_waits(hazards, operations)
    return state._replace(hazards=hazards), ordered


def _need(state: State, need: Need, operations: list[Operation]) -> State:
    in_use = need.pinned | set(need.units)
    protected = set(in_use)
    for unit in (*need.units, *need.upcoming):
        if state.buffer_of(unit) is None:
            free = [number for number, holder in state.pool if holder not in protected]
            if unit in state.resident:
                state = state._replace(gathered=state.gathered | {unit})
            elif free or unit in in_use:
                # More units can be live than there are buffers: spill into a new one rather than evict.
                needed_soon = {number for number, holder in state.pool if holder in need.upcoming}
                number = min(free, key=needed_soon.__contains__, default=len(state.pool))
                state = _use(state, number, unit)
            else:
                break
            state = _gather(state, unit, operations)
        elif unit in need.units and (buffer := state.buffer_of(unit)) and buffer.kind == "gather":
            state = _use(state, buffer.number, unit)
        protected.add(unit)
    reading = frozenset(buffer for unit in in_use if (buffer := state.buffer_of(unit)))
    operations.append(Operation("compute", need.units[-1] if need.units else None, reads=reading))
    return state._replace(reading=reading)


def _use(state: State, number: int, unit: int) -> State:
    return state._replace(pool=(*(entry for entry in state.pool if entry[0] != number), (number, unit)))


def _gather(state: State, unit: int, operations: list[Operation]) -> State:
    buffer = state.buffer_of(unit)
    assert buffer is not None
    if unit in state.copied:
        operations.append(Operation("regather", unit, writes=frozenset({buffer}), buffer=buffer))
        return state
    operations.append(Operation("gather", unit, frozenset({SHARDS}), frozenset({buffer}), buffer))
    return state._replace(copied=state.copied | (state.host_local & {unit}))
