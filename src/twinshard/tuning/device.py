"""How much of a GPU's memory one rank may use, and how much of that it holds outside torch's allocator."""

import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from twinshard.comm import groups
from twinshard.comm.transport import Transport
from twinshard.plan.sizes import NVLINK_CHANNELS, Budget, estimate_overhead_bytes, parse_budget

# More than this many times the estimated overhead is taken to mean that another process uses the GPU.
_PLAUSIBLE_OVERHEAD = 2


class MemoryStats(NamedTuple):
    """The first three fields are the whole GPU's. The others are those of this process's allocator."""

    uuid: str
    total_bytes: int
    free_bytes: int
    reserved_bytes: int
    allocated_bytes: int
    peak_bytes: int
    limit_bytes: int  # from `torch.cuda.set_per_process_memory_fraction`


def read_device(device: torch.device) -> MemoryStats | None:
    """None on a CPU. It does not wait for the device."""
    if device.type != "cuda":
        return None
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return MemoryStats(
        uuid=str(torch.cuda.get_device_properties(device).uuid),
        total_bytes=total_bytes,
        free_bytes=free_bytes,
        reserved_bytes=torch.cuda.memory_reserved(device),
        allocated_bytes=torch.cuda.memory_allocated(device),
        peak_bytes=torch.cuda.max_memory_allocated(device),
        limit_bytes=int(torch.cuda.get_per_process_memory_fraction(device) * total_bytes),
    )


class DeviceMemory:
    """One rank's view of its GPU's memory. It caches no reading, so it is valid for as long as its transport is."""

    def __init__(self, transport: Transport, mesh: DeviceMesh) -> None:
        self._device, self._mesh = transport.device, mesh
        self._expected_overhead_bytes = estimate_overhead_bytes(
            transport.route,
            num_replicas=transport.num_replicas,
            num_peers=transport.num_host_peers,
            num_channels=NVLINK_CHANNELS,
        )

    def allocated_bytes(self) -> int | None:
        stats = read_device(self._device)
        return stats.allocated_bytes if stats else None

    def peak_bytes(self) -> int:
        stats = read_device(self._device)
        return stats.peak_bytes if stats else 0

    def budget_and_overhead(self, budget: Budget) -> tuple[int, int]:
        """Return this rank's budget in bytes, and its overhead. All ranks must call it.

        CUDA says only how much of the whole GPU is free. What no rank's allocator holds is the ranks' overhead,
        or else another process's memory. Mistaking one for the other changes what the rank is charged,
        but never lets it plan for more than is free.
        """
        if (stats := read_device(self._device)) is None:
            host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
            return parse_budget(budget, device_bytes=host_bytes // int(os.environ.get("LOCAL_WORLD_SIZE", 1))), 0
        reserved = self._reserved_by_ranks_on(stats)
        # Ranks that share the GPU may have been allocating until they answered, so read what is free only now.
        stats = read_device(self._device) or stats
        overhead_bytes = max(stats.total_bytes - stats.free_bytes - sum(reserved), 0) // len(reserved)
        if overhead_bytes > _PLAUSIBLE_OVERHEAD * self._expected_overhead_bytes:
            overhead_bytes = self._expected_overhead_bytes
        share_bytes = overhead_bytes + min((stats.free_bytes + sum(reserved)) // len(reserved), stats.limit_bytes)
        if budget == "auto":
            return parse_budget(budget, device_bytes=share_bytes), overhead_bytes
        # Several ranks may have been offered the same memory, or another process may have taken it.
        return min(parse_budget(budget, device_bytes=stats.total_bytes), share_bytes), overhead_bytes

    def _reserved_by_ranks_on(self, stats: MemoryStats) -> list[int]:
        """What the allocator of each rank on this GPU holds."""
        ranks = {dist.get_rank(): (stats.uuid, stats.reserved_bytes)}
        for group in self._mesh.get_all_groups():
            ranks = {rank: facts for each in groups.collect(ranks, group) for rank, facts in each.items()}
        return [reserved_bytes for uuid, reserved_bytes in ranks.values() if uuid == stats.uuid]
