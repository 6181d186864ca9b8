"""Hugging Face integration. Importing this package imports neither transformers nor its relatives."""

import importlib
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from twinshard.errors import TwinshardError

if TYPE_CHECKING:
    from twinshard.hf.accelerator import Accelerator
    from twinshard.hf.trainer import ShardedTrainerMixin, Trainer

__all__ = ["Accelerator", "ShardedTrainerMixin", "Trainer"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if find_spec("accelerate") is None:
        raise TwinshardError(f"twinshard.hf.{name} needs Accelerate. Run: pip install 'twinshard[trainer]'")
    home = "accelerator" if name == "Accelerator" else "trainer"
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)
