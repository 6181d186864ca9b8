"""The speed and memory of a step, over all ranks."""

import resource
import sys
import time

import torch
import torch.distributed as dist

import twinshard


class StepMeter:
    """Measures one step at a time, from `start` to `read`."""

    def __init__(self, model: torch.nn.Module, device: torch.device, *, flops_per_step: float, peak_flops: float):
        self.model, self.device = model, device
        self.best_seconds = flops_per_step / (peak_flops * dist.get_world_size())

    def start(self) -> None:
        self.before, self.start_time = twinshard.report(self.model), time.perf_counter()

    def read(self, num_tokens: int) -> dict[str, float]:
        """The figures of the worst rank. Every rank must call it."""
        torch.get_device_module(self.device).synchronize(self.device)
        seconds, now = time.perf_counter() - self.start_time, twinshard.report(self.model)
        figures = [seconds, now.wait_seconds - self.before.wait_seconds, _peak_memory_bytes(self.device)]
        worst = torch.tensor(figures, dtype=torch.float64, device=self.device)
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        seconds, wait_seconds, memory_bytes = worst.tolist()
        return {
            "seconds": round(seconds, 6),
            "tokens_per_second": round(num_tokens / seconds, 1),
            "mfu": round(self.best_seconds / seconds, 4),
            "peak_memory_bytes": int(memory_bytes),
            "wait_seconds": round(wait_seconds, 6),
            "wire_bytes": now.wire_bytes - self.before.wire_bytes,
        }


def _peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The rate of the fastest of a few large matrix products."""
    size = 8192 if device.type == "cuda" else 512
    matrix, times = torch.ones(size, size, dtype=dtype, device=device), []
    for _ in range(10):
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        torch.mm(matrix, matrix)
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
