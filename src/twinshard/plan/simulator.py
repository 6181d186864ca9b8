"""Predicts a step by feeding the engine's own schedule the triggers that a plain training loop would cause."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from twinshard.plan.buffers import reduce_target
from twinshard.plan.choices import BlockPlan, Plan
from twinshard.plan.memory import peak_by_kind
from twinshard.plan.operations import Access, Operation, Resource, StreamName
from twinshard.plan.order import BlockOrder
from twinshard.plan.partition import GroupKind
from twinshard.plan.schedule import AllReduce, Drop, Finish, ReduceScatter, State, Trigger, Unshard, WriteGrads, advance
from twinshard.plan.workload import Workload

_NUM_TRACED_MICRO_BATCHES = 3  # the first, the last, and one that stands for all between


class Work(NamedTuple):
    """A stretch of compute. Its group is None outside the blocks."""

    kind: str  # "forward", "recompute", "backward" (of one bucket), "optimizer", or "micro-batch" for the start of one
    group: int | None = None


class Issued(NamedTuple):
    """An operation in a trace. It waits for some earlier transfers, by their numbers, and perhaps for compute."""

    operation: Operation
    after: tuple[int, ...]
    follows_compute: bool


class Span(NamedTuple):
    """One bar of the timeline."""

    stream: StreamName
    kind: str  # an operation's or a work's
    group: int | None  # an index into the workload's groups
    start_seconds: float
    end_seconds: float


@dataclass(frozen=True)
class Prediction:
    """One simulated step, in steady state."""

    seconds: float  # for a step
    wait_seconds: float  # of compute, for the link
    peak_by_kind: dict[str, int]
    spans: tuple[Span, ...]  # of at most three micro-batches

    @property
    def peak_bytes(self) -> int:
        return sum(self.peak_by_kind.values())


def simulate(workload: Workload, plan: Plan) -> Prediction:
    spans: list[Span] = []
    seconds, waited = play(workload, plan.blocks, trace(workload, plan), spans)
    return Prediction(seconds, waited, peak_by_kind(workload, plan), tuple(spans))


def trace(workload: Workload, plan: Plan) -> list[Issued | Work]:
    """The operations of a step in steady state. They do not depend on what is recomputed."""
    first = len(workload.groups) - len(plan.blocks)
    chosen = dict(enumerate(plan.blocks, first))
    resident = frozenset({*range(first), *(group for group in chosen if chosen[group].weights == "resident")})
    host_local = frozenset(group for group in chosen if chosen[group].weights == "host-local")
    state = State(workload.topology, resident, host_local, gathered=resident, copied=host_local)
    entries: list[Issued | Work] = []
    latest: dict[Access, int] = {}
    numbers = count()

    def run(trigger: Trigger) -> tuple[Operation, ...]:
        nonlocal state
        state, operations = advance(state, trigger)
        for operation in operations:
            after = tuple(latest[wait] for wait in operation.waits if wait.stream != "compute")
            if operation.is_transfer or after:
                entries.append(Issued(operation, after, len(after) < len(operation.waits)))
            if operation.is_transfer:
                latest[operation.access] = next(numbers)
        return operations

    run(Drop(frozenset(number for number, group in enumerate(workload.groups) if group.gradient_bytes)))
    num_traced = min(workload.num_micro_batches, _NUM_TRACED_MICRO_BATCHES)
    for micro_batch in range(num_traced):
        syncing = micro_batch == num_traced - 1 or not workload.uses_no_sync
        buffer = Resource("reduce")
        for event in _micro_batch(workload, chosen, syncing=syncing, frugal=plan.frugal):
            if isinstance(event, Work):
                entries.append(event)
            elif isinstance(event, int):  # A bucket of this group is complete, in the buffer that was last filled.
                run(ReduceScatter(event, buffer))
                if syncing and workload.groups[event].average_seconds:
                    run(AllReduce(event))
            else:
                buffer = run(event)[-1].buffer or buffer
    entries.append(Work("optimizer"))
    return entries


def _micro_batch(
    workload: Workload, chosen: dict[int, BlockPlan], *, syncing: bool, frugal: bool
) -> Iterator[Trigger | Work | int]:
    groups = workload.groups
    outer = tuple(number for number in range(len(groups)) if number not in chosen)
    reached = [number for number in chosen if groups[number].backward_seconds]

    def reduce_outer(kind: GroupKind) -> Iterator[Trigger | int]:
        for number in outer:
            if groups[number].kind == kind and groups[number].gradient_bytes:
                yield from (WriteGrads(number, reduce_target(kind, 1, frugal=frugal)), number)

    yield Work("micro-batch")
    order = BlockOrder(list(chosen))
    yield Unshard(outer, order.upcoming(backward=False))
    for number in chosen:
        order.visit(number, backward=False)
        yield from (Unshard((number,), order.upcoming(backward=False), frozenset(outer)), Work("forward", number))
    yield from (Work("forward"), Finish(), Unshard(outer), Work("backward"), *reduce_outer("head"))
    order = BlockOrder(reached)
    for number in reversed(reached):
        order.visit(number, backward=True)
        yield Unshard((number,), order.upcoming(backward=True), frozenset(outer))
        holds = chosen[number].reduce == "once" and workload.uses_no_sync
        num_buckets = groups[number].num_buckets
        yield Work("recompute", number)
        for bucket in reversed(range(num_buckets)):
            if groups[number].gradient_bytes:
                yield WriteGrads(number, reduce_target("block", num_buckets, frugal=frugal, accumulates=holds), bucket)
            yield Work("backward", number)
            if groups[number].gradient_bytes and (syncing or not holds):
                yield number
    yield from (*reduce_outer("root"), *reduce_outer("norms"), Finish())


def play(
    workload: Workload,
    choices: Sequence[BlockPlan],
    entries: Sequence[Issued | Work],
    spans: list[Span] | None = None,
) -> tuple[float, float]:
    """Run a trace on a clock for each stream. Return the seconds of a step, and those that compute spends waiting."""
    groups, first = workload.groups, len(workload.groups) - len(choices)
    outside = {
        "forward": workload.head_forward_seconds,
        "backward": workload.head_backward_seconds,
        "optimizer": workload.optimizer_seconds,
    }
    compute = waited = 0.0
    links = dict.fromkeys(workload.topology.streams, 0.0)
    ends: list[float] = []
    starts: list[tuple[float, float]] = []
    for entry in entries:
        if isinstance(entry, Work):
            kind, number = entry
            if kind == "micro-batch":
                starts.append((compute, waited))
                continue
            if number is None:
                seconds = outside[kind]
            elif kind == "forward":
                seconds = groups[number].forward_seconds
            elif kind == "backward":
                seconds = groups[number].backward_seconds / groups[number].num_buckets
            elif (level := choices[number - first].recompute) == "nothing":
                continue
            else:
                seconds = groups[number].replay_seconds if level == "all" else groups[number].cheap_replay_seconds
            if spans is not None:
                spans.append(Span("compute", kind, number, compute, compute + seconds))
            compute += seconds
            continue
        kind, number, access, buffer, *_ = entry.operation
        ready = max([ends[each] for each in entry.after], default=0.0)
        if access.stream == "compute":
            pause = max(ready - compute, 0.0)
            compute, waited = compute + pause, waited + pause
            continue
        assert number is not None
        seconds = getattr(groups[number], f"{kind}_seconds")
        seconds /= 1 if kind in ("gather", "regather") else groups[number].num_buckets
        if buffer in access.reads and buffer.kind == "sum" and number >= first:
            seconds *= groups[number].sum_bytes / groups[number].gradient_bytes
        start = max(links[access.stream], ready, compute if entry.follows_compute else 0.0)
        ends.append(start + seconds)
        links[access.stream] = start + seconds
        compute += seconds * workload.interference
        if spans is not None:
            spans.append(Span(access.stream, kind, number, start, start + seconds))
    if num_untraced := workload.num_micro_batches - len(starts):
        compute += num_untraced * (starts[2][0] - starts[1][0])
        waited += num_untraced * (starts[2][1] - starts[1][1])
    return compute, waited
