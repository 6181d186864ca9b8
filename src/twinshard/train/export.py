"""Turns a checkpoint, or a run's latest one, into a folder that transformers loads."""

from pathlib import Path

import torch

from twinshard.checkpoint import find_checkpoints, is_checkpoint
from twinshard.errors import TwinshardError
from twinshard.hf.export import export
from twinshard.train.config import ExportConfig


def export_run(config: ExportConfig) -> Path:
    """Export in this process alone, and return the checkpoint that was read."""
    path = config.checkpoint
    if not config.overwrite and any(config.out.glob("*.safetensors")):
        raise TwinshardError(f"{str(config.out)!r} already holds a model. Choose another folder, or pass --overwrite.")
    found = {0: path} if is_checkpoint(path) else find_checkpoints(path / "checkpoints") | find_checkpoints(path)
    if not found:
        raise TwinshardError(
            f"{str(path)!r} holds no complete checkpoint. Pass a folder that twinshard.save or `twinshard train` wrote."
        )
    checkpoint, dtype = found[max(found)], getattr(torch, config.dtype) if config.dtype else None
    parent = checkpoint.resolve().parent
    of_run = parent.with_name("tokenizer") if parent.name == "checkpoints" else None
    tokenizer = config.tokenizer or (of_run if of_run and of_run.is_dir() else None)
    export(checkpoint, config.out, tokenizer=tokenizer, config=config.config, dtype=dtype)
    return checkpoint
