"""One rank of a large job on one device: real compute, copies and memory, and one modelled link for all."""

import statistics
from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import saved_tensors_hooks

from twinshard.api import start_ranks
from twinshard.bench.config import Config
from twinshard.bench.contenders import WITH_HOST_LOCAL_COPIES, Floor, Settings
from twinshard.bench.gauges import CAN_MEASURE_HEAP, release_memory
from twinshard.bench.race import Course, Turn, announce
from twinshard.bench.stub import emulated_ranks
from twinshard.bench.wires import Link
from twinshard.errors import TwinshardError
from twinshard.plan.choices import Plan
from twinshard.plan.network import Cluster
from twinshard.plan.sizes import format_bytes, parse_budget

_USUAL_LIMIT_BYTES = 80 * 2**30
_MOST_LEFT_BYTES = 2**29  # cuBLAS keeps a workspace for each thread and stream
_MARGINS = (0.03, 0.1, 0.25, 1)  # shares of the limit that are left unplanned, tried in turn until the step fits


def emulate(config: Config) -> Iterator[dict[str, Any]]:
    for model, num_ranks in config.emulate:
        figures = {field.name: getattr(config, field.name) for field in fields(Cluster)}
        cluster = Cluster(**figures | {"ranks_per_host": config.ranks_per_host or min(8, num_ranks)})
        with emulated_ranks(num_ranks, cluster) as link:
            yield _Emulation(Course(config, model, start_ranks()), link).run()


class _Emulation:
    def __init__(self, course: Course, link: Link) -> None:
        self._course, self._config, self._link = course, course.config, link
        self._settings = course.settings(link.cluster.ranks_per_host)
        self._limit_bytes = _set_limit(course.config.fit, course.device)
        self._is_searching = self._limit_bytes is not None and not course.config.is_by_hand and course.num_blocks > 0
        self._activation_bytes = self._measure_activations() if self._is_searching else 0

    def run(self) -> dict[str, Any]:
        best = {name: self._find_best(name) for name in self._config.run}
        turns = {name: [found[1]] if found else [] for name, found in best.items()}
        for _ in range(self._config.rounds - 1):
            for name, found in best.items():
                if found and (turn := self._time(name, found[0])):
                    turns[name].append(turn)
        emulated = asdict(self._link.cluster) | {"limit_bytes": self._limit_bytes}
        return self._course.result(turns) | {"emulated": emulated}

    def _find_best(self, name: str) -> tuple[Settings, Turn] | None:
        """Measure the memory of the leanest settings, spend what is left in each order, and keep the faster."""
        if not self._is_searching or (name == "twinshard" and self._config.memory_budget):
            turn = self._time(name, self._settings)
            return (self._settings, turn) if turn else None
        leanest = replace(self._settings, num_recomputed=self._course.num_blocks)
        lean = self._turn(name, leanest, num_warm_up=1, num_steps=1, is_instant=True)
        if lean is None:
            return None
        assert self._limit_bytes is not None
        tried: dict[Plan, tuple[Settings, Turn | None]] = {}
        margins = list(_MARGINS)
        for copies_first in (False, True):
            while True:
                spare_bytes = (1 - margins[0]) * self._limit_bytes - _peak_bytes(lean)
                settings = self._spend(name, spare_bytes, copies_first=copies_first)
                if (plan := settings.plan(self._course.num_blocks)) not in tried:
                    tried[plan] = (settings, self._time(name, settings))
                turn = tried[plan][1]
                # An allocator that has to retry may be slower than more recomputation would be.
                if (turn and not turn.figures.get("num_retries")) or len(margins) == 1:
                    break
                del margins[0]
        fitting = [(settings, turn) for settings, turn in tried.values() if turn]
        return min(fitting, key=lambda found: statistics.median(found[1].seconds), default=None)

    def _spend(self, name: str, spare_bytes: float, *, copies_first: bool) -> Settings:
        """Buy activations and host-local copies, in the given order, and then resident weights."""
        course, width = self._course, self._link.cluster.ranks_per_host
        has_copies = name in WITH_HOST_LOCAL_COPIES and 1 < width < dist.get_world_size()
        copy_bytes = course.block_bytes // width if has_copies else 0

        def buy(price_bytes: int) -> int:
            nonlocal spare_bytes
            number = min(max(int(spare_bytes // max(price_bytes, 1)), 0), course.num_blocks)
            spare_bytes -= number * price_bytes
            return number

        num_copies = buy(copy_bytes) if has_copies and copies_first else 0
        num_kept = buy(self._activation_bytes)
        if has_copies and not copies_first:
            num_copies = buy(copy_bytes)
        num_resident = buy(course.block_bytes - copy_bytes)  # each takes the place of a copy
        return replace(
            self._settings,
            num_recomputed=course.num_blocks - num_kept,
            num_resident=num_resident,
            num_host_local=max(num_copies - num_resident, 0),
        ).for_contender(name)

    def _time(self, name: str, settings: Settings) -> Turn | None:
        turn = self._turn(name, settings, num_warm_up=self._config.warm_up, num_steps=self._config.steps)
        outcome = f"{statistics.median(turn.seconds):.3f} s, {format_bytes(_peak_bytes(turn))}" if turn else "too large"
        used = settings.for_contender(name)
        counts = f"{used.num_recomputed} recomputed, {used.num_resident} resident, {used.num_host_local} host-local"
        announce(f"{name} ({used.options.get('memory_budget', counts)}): {outcome}")
        return turn

    def _turn(
        self, name: str, settings: Settings, *, num_warm_up: int, num_steps: int, is_instant: bool = False
    ) -> Turn | None:
        """None if it does not fit."""
        link, device = self._link, self._course.device
        # A turn that ran out of memory is freed only here, once its traceback is gone.
        if (left_bytes := release_memory(device)) > _MOST_LEFT_BYTES and device.type == "cuda":
            announce(f"warning: {format_bytes(left_bytes)} of an earlier turn were not freed. Rerun with --run {name}.")
        link.renew(is_instant=is_instant)
        marks: list[int] = []
        try:
            turn = self._course.turn(
                name,
                settings,
                num_warm_up=num_warm_up,
                num_steps=num_steps,
                after_step=lambda: marks.append(len(link.costs)),
            )
        except torch.OutOfMemoryError:
            return None
        if self._limit_bytes is not None and _peak_bytes(turn) > self._limit_bytes:
            return None
        last_step = link.costs[marks[-2] : marks[-1]]
        turn.figures["link_seconds"] = sum(cost.seconds for cost in last_step)
        turn.figures["inter_host_bytes"] = round(sum(cost.inter_host_bytes for cost in last_step))
        return turn

    def _measure_activations(self) -> int:
        """The bytes that the last block saves for backward, beyond its weights."""
        course = self._course
        floor = Floor(
            course.blank_model(), replace(self._settings, num_recomputed=course.num_blocks - 1), course.device
        )
        block = list(floor.choices)[-1]
        saved: dict[int, int] = {}

        def count(tensor: torch.Tensor) -> torch.Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        forward = block.forward

        def counting(*args: Any, **kwargs: Any) -> Any:
            with saved_tensors_hooks(count, lambda tensor: tensor):
                return forward(*args, **kwargs)

        block.forward = counting
        try:
            floor.model(**course.batches(0)[0])
        except torch.OutOfMemoryError:
            raise TwinshardError("One forward pass does not fit. Pass more ranks, or fewer --tokens.") from None
        weights = {parameter.data_ptr() for parameter in block.parameters()}
        return sum(size for address, size in saved.items() if address not in weights)


def _peak_bytes(turn: Turn) -> float:
    return turn.figures.get("reserved_bytes", turn.figures.get("allocated_bytes", 0))


def _set_limit(fit: str | None, device: torch.device) -> int | None:
    """On a GPU the allocator enforces the limit, so that it frees its cache and retries as it would on a full card."""
    if device.type != "cuda":
        if fit is None:
            return None
        if not CAN_MEASURE_HEAP or (limit_bytes := parse_budget(fit, device_bytes=0)) == 0:
            raise TwinshardError("On a CPU, --fit needs a size such as 2GiB, and glibc to measure memory.")
        return limit_bytes
    release_memory(device)
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    # Kernels that are loaded later take memory outside the allocator.
    available_bytes = free_bytes + torch.cuda.memory_reserved(device) - 2**30
    limit_bytes = min(parse_budget(fit or _USUAL_LIMIT_BYTES, device_bytes=total_bytes), available_bytes)
    torch.cuda.set_per_process_memory_fraction(limit_bytes / total_bytes, device)
    return limit_bytes
