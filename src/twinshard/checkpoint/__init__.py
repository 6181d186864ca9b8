"""Resumable checkpoints in the layout of `torch.distributed.checkpoint`, committed atomically and checksummed."""

from twinshard.checkpoint.loading import load
from twinshard.checkpoint.metadata import find_checkpoints, is_checkpoint
from twinshard.checkpoint.ranks import on_first_rank
from twinshard.checkpoint.saving import SaveHandle, save, wait_for_save

__all__ = ["SaveHandle", "find_checkpoints", "is_checkpoint", "load", "on_first_rank", "save", "wait_for_save"]
