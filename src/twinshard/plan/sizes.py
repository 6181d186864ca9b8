"""Sizes in bytes, to and from the way that people write them."""

import re
from typing import Any

from twinshard.errors import TwinshardError
from twinshard.plan.routes import Route

Budget = int | float | str

AUTO_FRACTION = 0.9  # The rest is for the allocator's fragmentation.
OVERHEAD = "CUDA and NCCL"  # The kind of memory that a process holds on a GPU outside torch's allocator.
NVLINK_CHANNELS = 32
# With these, 8 H100s that have run an all-to-all hold 4.25 GiB each. NVIDIA/nccl#1685 reports 4.34 GB.
_CONTEXT_BYTES, _CHANNEL_BYTES = 768 * 2**20, 14 * 2**20
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_budget(budget: Budget, *, device_bytes: int) -> int:
    """Bytes, a size such as "70GiB", a fraction of `device_bytes`, or "auto"."""
    amount: Any = budget
    if budget == "auto":
        amount = AUTO_FRACTION
    elif isinstance(budget, str):
        match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*", budget.lower())
        if match and match[2] in _UNITS:
            amount = int(float(match[1]) * _UNITS[match[2]]) if match[2] else float(match[1])
    # A bare 70 is meant as gigabytes, and as bytes it would only fail later and less clearly.
    if type(amount) not in (int, float) or not (0 < amount <= 1 or 2**10 < amount < float("inf")):
        raise TwinshardError(
            f"memory_budget cannot be {budget!r}. "
            "Pass bytes, a size such as '70GiB', a fraction such as 0.8, or 'auto'."
        )
    return int(amount * device_bytes if amount <= 1 else amount)


def estimate_overhead_bytes(route: Route, *, num_replicas: int, num_peers: int, num_channels: int) -> int:
    """The CUDA context, and NCCL's buffers for each channel of each connection.

    A communicator connects one ring. An all-to-all also connects each of `num_peers` within the host.
    """
    num_communicators = (route.num_ranks > 1) + 2 * (route.ranks_per_host > 1) + (num_replicas > 1)
    return _CONTEXT_BYTES + (num_communicators + num_peers) * num_channels * _CHANNEL_BYTES


def format_bytes(size_bytes: float) -> str:
    for unit in ("GiB", "MiB", "KiB"):
        if size_bytes >= _UNITS[unit.lower()]:
            return f"{size_bytes / _UNITS[unit.lower()]:.1f} {unit}"
    return f"{size_bytes:.0f} B"
