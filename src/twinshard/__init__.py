"""Fast, safe sharded data parallelism for PyTorch."""

from twinshard.errors import TwinshardError

__all__ = ["TwinshardError"]
