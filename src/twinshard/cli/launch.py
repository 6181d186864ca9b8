"""The launcher's former home."""

from twinshard.launch import is_rank

__all__ = ["is_rank"]
