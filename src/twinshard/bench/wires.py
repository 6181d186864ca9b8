"""The modelled link: what a collective costs, and wires that are busy for that long."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

import torch

from twinshard._torch import spin_current_stream
from twinshard.plan.network import Cluster, Cost

_CALIBRATION_CYCLES = 50_000_000
_SHORTEST_MEASURED_SECONDS = 1e-3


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


class Wires:
    """The host's fabric and the network, each of which carries one operation at a time. It logs what each cost."""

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
