"""Fast, safe sharded data parallelism for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from twinshard.errors import TwinshardError

if TYPE_CHECKING:
    from twinshard.checkpoint import load, save

__all__ = ["TwinshardError", "load", "save"]

# Each name is imported on first use, so that a program pays only for the parts that it calls.
_HOMES = {
    "load": "twinshard.checkpoint",
    "save": "twinshard.checkpoint",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
