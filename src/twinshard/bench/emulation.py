"""One rank of a large job on one device: real compute, copies and memory, and one modelled link for all."""

import os
import statistics
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import saved_tensors_hooks

from twinshard.api import start_ranks
from twinshard.bench.config import USUAL_JOBS, BenchConfig
from twinshard.bench.contenders import WITH_HOST_LOCAL_COPIES, Floor, Settings
from twinshard.bench.gauges import CAN_MEASURE_HEAP, release_memory
from twinshard.bench.race import Benchmark, Trial, announce
from twinshard.bench.stub import emulated_ranks
from twinshard.bench.wires import Wires
from twinshard.errors import TwinshardError
from twinshard.plan.choices import Plan
from twinshard.plan.network import Cluster
from twinshard.plan.sizes import format_bytes, parse_budget
from twinshard.tuning.activations import ActivationCounter

_USUAL_LIMIT_BYTES = 80 * 2**30
_MOST_LEFT_BYTES = 2**29  # cuBLAS keeps a workspace for each thread and stream.
# These shares of the limit are left unplanned, one after another, until the step fits.
_MARGINS = (0.03, 0.1, 0.25, 1)


def emulate(config: BenchConfig) -> Iterator[dict[str, Any]]:
    """Race on one emulated rank of each job. The process must have no process group."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise TwinshardError("--emulate runs in one process. Start it without torchrun.")
    for model, num_ranks in USUAL_JOBS if config.emulate is True else [(config.model, config.emulate or 1)]:
        cluster = config.cluster(Cluster(ranks_per_host=min(Cluster.ranks_per_host, num_ranks)))
        with emulated_ranks(num_ranks, cluster) as wires:
            yield _Emulation(Benchmark(config, model, start_ranks()), wires).run()


class _Emulation:
    """Finds and times each contender's fastest settings within a memory limit. It is valid inside `emulated_ranks`."""

    def __init__(self, bench: Benchmark, wires: Wires) -> None:
        self._bench, self._config, self._wires = bench, bench.config, wires
        self._settings = bench.settings(wires.cluster.ranks_per_host)
        self._limit_bytes = _set_limit(bench.config.fit, bench.device)
        self._is_searching = self._limit_bytes is not None and not bench.config.is_by_hand and bench.num_blocks > 0
        self._activation_bytes = self._measure_activations() if self._is_searching else 0

    def run(self) -> dict[str, Any]:
        best = {name: self._find_best(name) for name in self._config.run}
        trials = {name: [found[1]] if found else [] for name, found in best.items()}
        for _ in range(self._bench.num_rounds - 1):
            for name, found in best.items():
                if found and (trial := self._time(name, found[0])):
                    trials[name].append(trial)
        emulated = asdict(self._wires.cluster) | {"limit_bytes": self._limit_bytes}
        return self._bench.result(trials) | {"emulated": emulated}

    def _find_best(self, name: str) -> tuple[Settings, Trial] | None:
        """Measure the memory of the leanest settings, spend what is left in each order, and keep the faster."""
        if not self._is_searching or (name == "twinshard" and self._config.memory_budget):
            trial = self._time(name, self._settings)
            return (self._settings, trial) if trial else None
        leanest = replace(self._settings, num_recomputed=self._bench.num_blocks)
        lean = self._trial(name, leanest, is_brief=True)
        if lean is None:
            return None
        assert self._limit_bytes is not None
        tried: dict[Plan, tuple[Settings, Trial | None]] = {}
        margins = list(_MARGINS)
        for copies_first in (False, True):
            while True:
                spare_bytes = (1 - margins[0]) * self._limit_bytes - _peak_bytes(lean)
                settings = self._spend(name, spare_bytes, copies_first=copies_first)
                if (plan := settings.plan(self._bench.num_blocks)) not in tried:
                    tried[plan] = (settings, self._time(name, settings))
                trial = tried[plan][1]
                # An allocator that has to retry may be slower than more recomputation would be.
                if (trial and not trial.figures.get("num_retries")) or len(margins) == 1:
                    break
                del margins[0]
        fitting = [(settings, trial) for settings, trial in tried.values() if trial]
        return min(fitting, key=lambda found: statistics.median(found[1].seconds), default=None)

    def _spend(self, name: str, spare_bytes: float, *, copies_first: bool) -> Settings:
        """Buy activations and host-local copies, in the given order, and then resident weights."""
        bench, width = self._bench, self._wires.cluster.ranks_per_host
        has_copies = name in WITH_HOST_LOCAL_COPIES and 1 < width < dist.get_world_size()
        copy_bytes = bench.block_bytes // width if has_copies else 0

        def buy(price_bytes: int) -> int:
            nonlocal spare_bytes
            number = min(max(int(spare_bytes // max(price_bytes, 1)), 0), bench.num_blocks)
            spare_bytes -= number * price_bytes
            return number

        num_copies = buy(copy_bytes) if has_copies and copies_first else 0
        num_kept = buy(self._activation_bytes)
        if has_copies and not copies_first:
            num_copies = buy(copy_bytes)
        num_resident = buy(bench.block_bytes - copy_bytes)  # Each takes the place of a host-local copy.
        return replace(
            self._settings,
            num_recomputed=bench.num_blocks - num_kept,
            num_resident=num_resident,
            num_host_local=max(num_copies - num_resident, 0),
        ).for_contender(name)

    def _time(self, name: str, settings: Settings) -> Trial | None:
        trial = self._trial(name, settings)
        outcome = trial and f"{statistics.median(trial.seconds):.3f} s, {format_bytes(_peak_bytes(trial))}"
        used = settings.for_contender(name)
        counts = f"{used.num_recomputed} recomputed, {used.num_resident} resident, {used.num_host_local} host-local"
        announce(f"{name} ({used.options.get('memory_budget', counts)}): {outcome or 'too large'}")
        return trial

    def _trial(self, name: str, settings: Settings, *, is_brief: bool = False) -> Trial | None:
        """Return None if it does not fit. A brief trial measures only memory, so its transfers take no time."""
        wires, device = self._wires, self._bench.device
        # A trial that ran out of memory is freed only here, once its traceback is gone.
        if (left_bytes := release_memory(device)) > _MOST_LEFT_BYTES and device.type == "cuda":
            announce(f"warning: {format_bytes(left_bytes)} of an earlier trial remain. Rerun with --run {name}.")
        wires.renew(is_instant=is_brief)
        ends: list[int] = []
        try:
            trial = self._bench.trial(name, settings, is_brief, after_step=lambda: ends.append(len(wires.costs)))
        except torch.OutOfMemoryError:
            return None
        if self._limit_bytes is not None and _peak_bytes(trial) > self._limit_bytes:
            return None
        last_step = wires.costs[ends[-2] : ends[-1]]
        trial.figures["link_seconds"] = sum(cost.seconds for cost in last_step)
        trial.figures["inter_host_bytes"] = round(sum(cost.inter_host_bytes for cost in last_step))
        return trial

    def _measure_activations(self) -> int:
        """The bytes that the last block saves for backward, beyond its weights."""
        bench = self._bench
        floor = Floor(bench.blank_model(), replace(self._settings, num_recomputed=bench.num_blocks - 1), bench.device)
        block = list(floor.choices)[-1]
        counter = ActivationCounter(block.parameters())

        def count(tensor: torch.Tensor) -> torch.Tensor:
            counter.count(block, "saved", tensor)
            return tensor.detach()

        forward = block.forward

        def counting(*args: Any, **kwargs: Any) -> Any:
            with saved_tensors_hooks(count, lambda tensor: tensor):
                return forward(*args, **kwargs)

        block.forward = counting
        try:
            floor.model(**bench.batches(0)[0])
        except torch.OutOfMemoryError:
            raise TwinshardError("One forward pass does not fit. Pass more ranks, or fewer --tokens.") from None
        return counter.sizes[block, "saved"]


def _peak_bytes(trial: Trial) -> float:
    return trial.figures.get("reserved_bytes", trial.figures.get("allocated_bytes", 0))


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
