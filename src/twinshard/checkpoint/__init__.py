"""Resumable checkpoints in the layout of `torch.distributed.checkpoint`, committed atomically and checksummed."""

from twinshard.checkpoint.loading import load
from twinshard.checkpoint.metadata import is_checkpoint
from twinshard.checkpoint.saving import SaveHandle, save, wait_for_save

__all__ = ["SaveHandle", "is_checkpoint", "load", "save", "wait_for_save"]
