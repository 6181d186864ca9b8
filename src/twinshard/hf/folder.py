"""Puts new files into a model's folder, so that it holds the old model, the new one, or nothing that loads."""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from twinshard.checkpoint.writer import remove, sync_path
from twinshard.errors import TwinshardError

# Loaders start from one of these files. Without any, a folder does not load.
MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_STAGE = ".twinshard-partial"
_MODEL_PARTS = ("model-?????-of-?????.safetensors", "pytorch_model-?????-of-?????.bin", "generation_config.json")


@contextlib.contextmanager
def staged(directory: Path) -> Iterator[tuple[Path, list[str]]]:
    """Give a scratch folder, and move its files into `directory` once all are on disk.

    Also give a list, for the glob patterns of old files that must not outlive the old model.
    """
    directory.mkdir(parents=True, exist_ok=True)
    stage, outdated = directory / f"{_STAGE}-{secrets.token_hex(6)}", list[str]()
    with _locked(directory):
        # Killed jobs leave these. Where there are no locks, this also cancels a job that is still writing.
        for other in directory.glob(f"{_STAGE}*"):
            shutil.rmtree(other, ignore_errors=True)
        stage.mkdir()
        try:
            yield stage, outdated
            files = [path for path in stage.rglob("*") if path.is_file()]
            for path in files:
                sync_path(path)
        except BaseException:
            shutil.rmtree(stage, ignore_errors=True)
            raise
        # If anything fails from here on, the scratch folder stays, since the old weights may be gone.
        _move({path: directory / path.relative_to(stage) for path in files}, directory, outdated)
        shutil.rmtree(stage, ignore_errors=True)


def _move(targets: dict[Path, Path], directory: Path, outdated: list[str]) -> None:
    """The old entry points go first and the new ones come last, so that a kill cannot leave a mixture that loads."""
    last = {path: kind for path in targets for kind in (MODEL_FILES, _ADAPTER_FILES) if path.name in kind}
    for path, kind in last.items():
        for name in kind:
            targets[path].with_name(name).unlink(missing_ok=True)
    sync_path(directory)
    patterns = [*outdated, *(_MODEL_PARTS if MODEL_FILES in last.values() else ())]
    remove([path for pattern in patterns for path in directory.glob(pattern)])
    for paths in (targets.keys() - last.keys(), last):
        for path in paths:
            targets[path].parent.mkdir(parents=True, exist_ok=True)
            path.replace(targets[path])
        sync_path(directory)


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TwinshardError("another job is writing a model there. Give each job its own folder.") from None
        except OSError:  # Some cluster file systems have no locks.
            pass
        yield
    finally:
        os.close(descriptor)
