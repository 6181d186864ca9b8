"""Chooses the plan with the shortest predicted step among those that fit a budget.

It first searches over how many blocks get each treatment, and then tries changes to a few blocks at a time.
The search is bounded by counts rather than by time, so that every rank reaches the same plan.
"""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations, islice, product
from typing import NamedTuple

from twinshard.errors import BudgetError
from twinshard.plan.choices import BlockPlan, Plan, Recompute, Reduction, Weights
from twinshard.plan.memory import peak_by_kind
from twinshard.plan.simulator import play, trace
from twinshard.plan.sizes import format_bytes
from twinshard.plan.workload import Workload

_POLISH_BLOCK_VISITS = 40_000  # This bounds the candidates times the blocks.
_MAX_MOVES = 4


class _Candidate(NamedTuple):
    """Ordered from best to worst. One that does not fit is ranked by how far it is from fitting."""

    excess_bytes: int
    seconds: float
    peak_bytes: int
    choices: tuple[BlockPlan, ...]


def leanest_plan(num_blocks: int) -> Plan:
    return Plan((BlockPlan("all"),) * num_blocks, frugal=True)


def choose_plan(workload: Workload, budget_bytes: int) -> Plan:
    largest = Plan((BlockPlan("nothing", "resident", "once"),) * len(workload.blocks))
    is_short = sum(peak_by_kind(workload, largest).values()) > budget_bytes
    found = {frugal: _Search(workload, budget_bytes, frugal).best() for frugal in sorted({False, is_short})}
    frugal = min(found, key=lambda frugal: found[frugal][:2])  # A tie goes to the plan that is not frugal.
    best, plan = found[frugal], Plan(found[frugal].choices, frugal)
    if best.excess_bytes:
        sizes = sorted(peak_by_kind(workload, plan).items(), key=lambda entry: -entry[1])
        enough = -(-int(best.peak_bytes * 1.01) // 2**20)  # Measurements vary a little from run to run.
        raise BudgetError(
            f"No plan fits in {format_bytes(budget_bytes)}. The smallest budget that would is {enough}MiB: "
            + ", ".join(f"{kind} {format_bytes(size)}" for kind, size in sizes if size)
            + ". Raise memory_budget, or use more ranks, a smaller micro-batch or a leaner optimizer."
        )
    return plan


class _Search:
    """One search, for one workload and budget. It caches the schedules that it has traced."""

    def __init__(self, workload: Workload, budget_bytes: int, frugal: bool) -> None:
        self._workload, self._budget_bytes, self._frugal = workload, budget_bytes, frugal
        self._blocks = blocks = workload.blocks
        self._defers = workload.uses_no_sync and workload.num_micro_batches > 1
        self._trace = cache(lambda traffic: trace(workload, Plan(traffic, frugal)))
        # Keep first the activations that save most time per byte. Among equals the late ones, which live shortest.
        self._keep_order = sorted(
            range(len(blocks)),
            key=lambda n: (-blocks[n].replay_seconds / max(blocks[n].activation_bytes - blocks[n].input_bytes, 1), -n),
        )

    def best(self) -> _Candidate:
        return self._polish(self._by_counts())

    def _judge(self, choices: tuple[BlockPlan, ...]) -> _Candidate:
        peak_bytes = self._peak_bytes(choices)
        if peak_bytes > self._budget_bytes:
            return _Candidate(peak_bytes - self._budget_bytes, 0.0, peak_bytes, choices)
        traffic = tuple(BlockPlan("nothing", choice.weights, choice.reduce) for choice in choices)
        return _Candidate(0, round(play(self._workload, choices, self._trace(traffic))[0], 9), peak_bytes, choices)

    def _by_counts(self) -> _Candidate:
        size = len(self._blocks)
        limits = (size, size * (self._workload.ranks_per_host > 1), size * self._defers, 1)
        return _descend(self._best_for_traffic, limits)

    def _polish(self, best: _Candidate) -> _Candidate:
        remaining = _POLISH_BLOCK_VISITS // max(len(self._blocks), 1) if len(self._blocks) <= 16 else 0
        num_moves = 1
        while remaining > 0 and num_moves <= _MAX_MOVES:
            tried = [self._judge(choices) for choices in islice(self._neighbours(best.choices, num_moves), remaining)]
            better, remaining = min(tried, default=best), remaining - len(tried)
            best, num_moves = (better, 1) if better < best else (best, num_moves + 1)
        return best

    def _peak_bytes(self, choices: tuple[BlockPlan, ...]) -> int:
        return sum(peak_by_kind(self._workload, Plan(choices, self._frugal)).values())

    def _best_for_traffic(self, counts: tuple[int, ...]) -> _Candidate:
        """Given what the weights and gradients do, spend the remaining memory on activations."""
        num_resident, num_host_local, num_deferred, spread = counts
        size = len(self._blocks)
        resident = _pick(range(size), num_resident, spread)
        host_local = _pick([number for number in range(size) if number not in resident], num_host_local, spread)
        deferred = _pick(
            [number for number in range(size) if self._blocks[number].gradient_bytes], num_deferred, spread
        )
        weights: list[Weights] = [
            "resident" if number in resident else "host-local" if number in host_local else "regather"
            for number in range(size)
        ]
        reduce: list[Reduction] = ["once" if number in deferred else "each" for number in range(size)]

        def build(num_kept: int, num_cheap: int) -> tuple[BlockPlan, ...]:
            levels: dict[int, Recompute] = dict.fromkeys(self._keep_order[: num_kept + num_cheap], "cheap")
            levels |= dict.fromkeys(self._keep_order[:num_kept], "nothing")
            return tuple(
                BlockPlan(levels.get(number, "all"), weights[number], reduce[number]) for number in range(size)
            )

        def most(limit: int, choices: Callable[[int], tuple[BlockPlan, ...]]) -> int:
            return bisect(range(1, limit + 1), self._budget_bytes, key=lambda count: self._peak_bytes(choices(count)))

        def best_with(point: tuple[int, ...]) -> _Candidate:
            (num_kept,) = point
            return self._judge(build(num_kept, most(size - num_kept, lambda num_cheap: build(num_kept, num_cheap))))

        return _descend(best_with, (most(size, lambda num_kept: build(num_kept, 0)),))

    def _neighbours(self, choices: tuple[BlockPlan, ...], num_moves: int) -> Iterator[tuple[BlockPlan, ...]]:
        weights = ["regather", "resident", *["host-local"] * (self._workload.ranks_per_host > 1)]
        values = {
            "recompute": ["nothing", "cheap", "all"],
            "weights": weights,
            "reduce": ["each", *["once"] * self._defers],
        }
        moves = [
            (number, name, value)
            for number, choice in enumerate(choices)
            for name in values
            for value in values[name]
            if value != getattr(choice, name)
        ]
        for chosen in combinations(moves, num_moves):
            changed = list(choices)
            for number, name, value in chosen:
                changed[number] = changed[number]._replace(**{name: value})  # type: ignore[arg-type]
            yield tuple(changed)


def _pick(numbers: Sequence[int], count: int, spread: int) -> set[int]:
    """The first `count`, or as many at even distances, which lets the link work ahead during each of them."""
    count = min(count, len(numbers))
    return {numbers[place * len(numbers) // count if spread else place] for place in range(count)}


def _descend(judge: Callable[[tuple[int, ...]], _Candidate], limits: tuple[int, ...]) -> _Candidate:
    """Minimise over a box of counts: start from the best of a coarse grid, and take ever shorter steps."""
    judge = cache(judge)
    point = min(product(*({0, limit // 2, limit} for limit in limits)), key=judge)
    step = max(max(limits) // 4, 1)
    while step:
        moves = (
            move for move in product((-step, 0, step), repeat=len(limits)) if sum(map(bool, move)) < 2 or not sum(move)
        )
        nearby = {
            tuple(min(max(a + b, 0), limit) for a, b, limit in zip(point, move, limits, strict=True)) for move in moves
        }
        best = min(sorted(nearby), key=judge)
        point, step = (best, step) if judge(best) < judge(point) else (point, step // 2)
    return judge(point)
