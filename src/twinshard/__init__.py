"""Fast, safe sharded data parallelism for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from twinshard import hf
from twinshard.errors import TwinshardError

if TYPE_CHECKING:
    from twinshard.api import gathered, shard
    from twinshard.checkpoint import load, save
    from twinshard.fsdp2 import fully_shard
    from twinshard.hf.export import save_pretrained
    from twinshard.hf.weights import from_pretrained
    from twinshard.reports import report

__all__ = [
    "TwinshardError",
    "from_pretrained",
    "fully_shard",
    "gathered",
    "hf",
    "load",
    "report",
    "save",
    "save_pretrained",
    "shard",
]

# Each name is imported on first use, so that a program pays only for the parts that it calls.
_HOMES = {
    "shard": "twinshard.api",
    "gathered": "twinshard.api",
    "fully_shard": "twinshard.fsdp2",
    "report": "twinshard.reports",
    "load": "twinshard.checkpoint",
    "save": "twinshard.checkpoint",
    "from_pretrained": "twinshard.hf.weights",
    "save_pretrained": "twinshard.hf.export",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
