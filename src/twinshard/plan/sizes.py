"""Sizes in bytes, to and from the way that people write them."""

import re
from typing import Any

from twinshard.errors import TwinshardError

Budget = int | float | str

AUTO_FRACTION = 0.9  # the rest is for the allocator's fragmentation, NCCL and the CUDA context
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
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", budget.lower())
        if match and match[2] in _UNITS:
            amount = int(float(match[1]) * _UNITS[match[2]]) if match[2] else float(match[1])
    # A bare 70 is meant as gigabytes, and as bytes it would only fail later and less clearly.
    if type(amount) not in (int, float) or not (0 < amount <= 1 or 2**10 < amount < float("inf")):
        raise TwinshardError(
            f"memory_budget cannot be {budget!r}. "
            "Pass bytes, a size such as '70GiB', a fraction such as 0.8, or 'auto'."
        )
    return int(amount * device_bytes if amount <= 1 else amount)


def format_bytes(size_bytes: float) -> str:
    for unit in ("GiB", "MiB", "KiB"):
        if size_bytes >= _UNITS[unit.lower()]:
            return f"{size_bytes / _UNITS[unit.lower()]:.1f} {unit}"
    return f"{size_bytes:.0f} B"
