"""Time and memory, measured in the same way for every contender."""

import ctypes
import gc
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from twinshard.comm import shared

_Result = TypeVar("_Result")
_SAMPLE_SECONDS = 0.0005


class _Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [(name, ctypes.c_size_t) for name in ("_0", "_1", "_2", "_3", "mapped", "_5", "_6", "used", "_8", "_9")]


_libc = ctypes.CDLL(None)
CAN_MEASURE_HEAP = hasattr(_libc, "mallinfo2")
if CAN_MEASURE_HEAP:
    _libc.mallinfo2.restype = _Heap


def timed(work: Callable[[], _Result], device: torch.device) -> tuple[float, _Result]:
    """The seconds from when all ranks are ready until all have finished, and the work's result."""
    _barrier(device)
    start = time.perf_counter()
    result = work()
    _barrier(device)
    return time.perf_counter() - start, result


def _barrier(device: torch.device) -> None:
    dist.all_reduce(torch.zeros(1, device=device))
    torch.get_device_module(device).synchronize(device)


def release_memory(device: torch.device) -> int:
    """Leave the next contender nothing of the last one's, not even a warm allocator. Return the bytes that stay."""
    while gc.collect():  # A finalizer can free further cycles.
        pass
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated(device)
    if not CAN_MEASURE_HEAP:
        return 0
    _libc.malloc_trim(0)
    return _heap_bytes()


def reset_peaks(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        torch.cuda.reset_accumulated_memory_stats(device)


def peak_memory(step: Callable[[], object], device: torch.device) -> dict[str, int]:
    """On a GPU, the allocator's since `reset_peaks`. On a CPU, the heap's in one more step, which sampling slows."""
    if device.type == "cuda":
        return {
            "allocated_bytes": torch.cuda.max_memory_allocated(device),
            "reserved_bytes": torch.cuda.max_memory_reserved(device),
            "num_retries": torch.cuda.memory_stats(device)["num_alloc_retries"],
        }
    if not CAN_MEASURE_HEAP:
        return {}
    samples, finished = [_heap_bytes()], threading.Event()

    def sample() -> None:
        while not finished.wait(_SAMPLE_SECONDS):
            samples.append(_heap_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        step()
    finally:
        finished.set()
        sampler.join()
    return {"allocated_bytes": max(samples)}


def _heap_bytes() -> int:
    """With the buffers that ranks on one host share, which the heap does not know."""
    heap = _libc.mallinfo2()
    return heap.used + heap.mapped + shared.allocated_bytes()
