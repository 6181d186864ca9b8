"""The modelled link: what a collective costs, and wires that are busy for that long."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from twinshard._torch import spin_current_stream

Pattern = Literal["ring", "all-to-all", "tree"]
_CALIBRATION_CYCLES = 50_000_000
_SHORTEST_MEASURED_SECONDS = 1e-3
# From NCCL's own model, in src/graph/tuning.cc: a hop between hosts, and a step, a rank and the bandwidth of PAT.
_NCCL_HOP_US, _PAT_STEP_US, _PAT_RANK_US, _PAT_EFFICIENCY = 14.0, 4.0, 2.8, 0.75


class Cost(NamedTuple):
    seconds: float
    inter_host_bytes: float  # that leave one host, whose ranks all do the same


@dataclass(frozen=True, kw_only=True)
class Cluster:
    ranks_per_host: int
    host_gbps: float  # the network of one host, in each direction, shared by its ranks
    fabric_gbps: float  # of one rank, within its host
    host_us: float  # for one hop
    fabric_us: float

    def count_hosts(self, ranks: Sequence[int]) -> int:
        return len({rank // self.ranks_per_host for rank in ranks})

    def cost(self, pattern: Pattern, size_bytes: int, num_ranks: int, num_hosts: int) -> Cost:
        """One operation in a group. The size is that of the whole tensor: a gather's output, or a reduction's input.

        A ring enters and leaves each host once. An all-to-all sends all pieces straight to their owners, at once.
        A tree is an all-reduce, which passes over the data twice in few hops.
        With one rank on each host, NCCL may replace a ring by parallel aggregated trees (PAT), which take few hops
        and reach less bandwidth. It chooses by the latency that it assumes, not by the real one.
        """
        num_local = num_ranks // num_hosts
        num_groups = self.ranks_per_host / num_local  # that run side by side on a host, and share its network
        piece_bytes = size_bytes / num_ranks
        if pattern == "all-to-all":
            within, crossing = (num_local - 1) * piece_bytes, num_local * (num_ranks - num_local) * piece_bytes
        else:
            passing = (num_ranks - 1) * piece_bytes * (2 if pattern == "tree" else 1)
            within, crossing = passing * (num_local > 1), passing * (num_hosts > 1)
        depth = math.ceil(math.log2(num_hosts))
        if pattern == "tree":
            near_hops, far_hops = 2 * (num_local - 1), 2 * depth
        elif pattern == "all-to-all":
            near_hops, far_hops = int(num_ranks > num_hosts == 1), int(num_hosts > 1)
        else:
            near_hops, far_hops = num_ranks - num_hosts, num_hosts - 1
        crossing *= num_groups
        sending = max(within / self.fabric_gbps, crossing / self.host_gbps) * 8e-9
        if pattern == "ring" and num_local == 1:
            pat = sending / _PAT_EFFICIENCY + num_ranks * _PAT_RANK_US * 1e-6
            if pat + depth * _PAT_STEP_US * 1e-6 < sending + far_hops * _NCCL_HOP_US * 1e-6:
                sending, far_hops = pat, depth
        return Cost(sending + (near_hops * self.fabric_us + far_hops * self.host_us) * 1e-6, crossing)


class ThreadWire:
    """On a CPU the caller's thread is its stream."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def carry(self, seconds: float, copy: Callable[[], object]) -> None:
        with self._lock:
            end = time.perf_counter() + seconds
            copy()
            if (remaining := end - time.perf_counter()) > 0:
                time.sleep(remaining)


class CudaWire:
    """A stream of its own, as a communicator has, on which one thread spins. The host never blocks."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device, priority=-1)
        self._spins: deque[tuple[torch.cuda.Event, torch.cuda.Event, int]] = deque()
        for _ in range(2):  # the first launch also loads the kernel
            start, end = self._spin(_CALIBRATION_CYCLES)
            end.synchronize()
        self._cycles_per_second = _CALIBRATION_CYCLES / start.elapsed_time(end) * 1000

    def carry(self, seconds: float, copy: Callable[[], object]) -> None:
        """Hold the current stream until the wire has been free for `seconds`. The copy runs within that time."""
        current = torch.cuda.current_stream(self._device)
        self._follow_clock()
        cycles = round(seconds * self._cycles_per_second)
        self._stream.wait_stream(current)
        start, end = self._spin(cycles)
        if seconds >= _SHORTEST_MEASURED_SECONDS:
            self._spins.append((start, end, cycles))
        copy()
        current.wait_event(end)

    def _spin(self, cycles: int) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with torch.cuda.stream(self._stream):
            start.record(self._stream)
            spin_current_stream(cycles)
            end.record(self._stream)
        return start, end

    def _follow_clock(self) -> None:
        """A spin counts cycles, and a busy GPU slows its clock, which would slow the link for the busiest contender."""
        while self._spins and self._spins[0][1].query():
            start, end, cycles = self._spins.popleft()
            self._cycles_per_second += 0.05 * (cycles / start.elapsed_time(end) * 1000 - self._cycles_per_second)


class Link:
    """Two wires, each of which carries one operation at a time: the host's fabric, and the network."""

    def __init__(self, cluster: Cluster, device: torch.device) -> None:
        self.cluster, self._device = cluster, device
        self.renew()

    def renew(self, *, is_instant: bool = False) -> None:
        """Call it for each contender: CUDA's streams come from a small pool, so an old wire could share theirs."""
        self._is_instant = is_instant
        self._wires = [CudaWire(self._device) if self._device.type == "cuda" else ThreadWire() for _ in range(2)]
        self.costs: list[Cost] = []

    def carry(self, costs: Sequence[Cost], copy: Callable[[], object], *, between_hosts: bool) -> None:
        self.costs += costs
        if self._is_instant:
            copy()
        else:
            self._wires[between_hosts].carry(sum(cost.seconds for cost in costs), copy)
