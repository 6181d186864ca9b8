"""The folder of a run: who owns it, which run it holds, its checkpoints and its metrics. Rank 0 alone writes."""

import fcntl
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import yaml

from twinshard.checkpoint import find_checkpoints
from twinshard.data.corpus import digest
from twinshard.errors import TwinshardError
from twinshard.limits import read_json
from twinshard.train.config import TrainConfig

_OURS = ("metrics.jsonl", "config.yaml", "checkpoints", "tokenizer", "tokens", "adapter", "tensorboard", "loss.png")
_SHAPE = ("model_hash", "lora_rank", "lora_targets")  # If these change, the checkpoints no longer load.
_LOCK_WAIT_SECONDS = 3.0  # The ranks of a killed run take a moment to exit.


def default_out(config: TrainConfig) -> str:
    """The same options lead to the same folder, and so resume. Others lead to a new one."""
    given = config.as_dict()
    what = [given[name] for name in ("data", "validation_data", "tokenizer", "text_field", "chat_template", "steps")]
    name = re.sub(r"[^\w.-]", "-", Path(config.model or "tiny-llama").name)
    return f"runs/{name}-{digest([config.identity(), what, config.epochs])[:8]}"


class RunFolder:
    """The files in `--out`, whose `run.json` says which run they belong to. Write only between `lock` and `unlock`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.marker = path / "run.json"
        self._lock: IO[str] | None = None

    def lock(self) -> None:
        """Take the folder until `unlock`, or until this process ends."""
        foreign = [name for name in _OURS if (self.path / name).exists()]
        if foreign and not self.marker.exists():
            raise TwinshardError(
                f"{self.path} is not a run's folder, and has its own {foreign[0]}. Choose a new --out."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = (self.path / ".lock").open("w")
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while not _try_lock(self._lock):
            if time.monotonic() > deadline:
                raise TwinshardError(f"another run is writing to {self.path}. Stop it, or choose another --out.")
            time.sleep(0.1)
        if not self.marker.exists():
            _replace(self.marker, json.dumps({"identity": {}}))
        for leftover in (*self.path.glob("tokens/partial-*"), *self.checkpoints.glob(".removed-*")):
            shutil.rmtree(leftover)

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()

    def recorded_identity(self) -> dict[str, Any]:
        """The identity of the run that is here. A run that never took a step has none."""
        try:
            identity = read_json(self.marker)["identity"]
        except (ValueError, KeyError, TypeError):
            raise TwinshardError(f"{self.marker} was not written by twinshard. Choose a new --out.") from None
        return identity if self.saved_steps() or (self.metrics.exists() and self.metrics.stat().st_size) else {}

    def check(self, identity: dict[str, Any], *, allow_changes: bool) -> None:
        """Refuse a folder whose run differs in any of these."""
        held = self.recorded_identity()
        changed = [name for name, value in identity.items() if held.get(name, value) != value]
        if "steps" in changed and identity["steps"] > held["steps"]:
            changed.remove("steps")  # A longer run continues the same one.
        can_continue = not set(changed) & set(_SHAPE)
        if changed and not (allow_changes and can_continue):
            changes = "; ".join(f"{name} was {held[name]}, and is now {identity[name]}" for name in changed)
            other = ", or pass --allow-changes to continue that run with these options" if can_continue else ""
            raise TwinshardError(f"{self.path} holds a different run: {changes}. Choose a new --out{other}.")

    def record_run(self, identity: dict[str, Any], config: TrainConfig, tokenizer: Any) -> None:
        """Record the run that is about to train here."""
        _replace(self.marker, json.dumps({"identity": identity}, indent=1))
        options = config.as_dict() | {"allow_changes": False}
        _replace(self.path / "config.yaml", yaml.safe_dump(options, sort_keys=False))
        tokenizer.save_pretrained(self.path / "tokenizer")

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def saved_steps(self) -> list[int]:
        """The steps that have a complete checkpoint, oldest first."""
        return list(find_checkpoints(self.checkpoints))

    def prune(self, keep: int) -> None:
        """Remove all but the last checkpoints, and what interrupted saves left before them."""
        kept = self.saved_steps()[-keep:]
        for step, path in find_checkpoints(self.checkpoints, is_complete=Path.is_dir).items():
            if step not in kept and step < max(kept, default=0):
                # Renamed first, so that a kill leaves no half of a checkpoint under a checkpoint's name.
                shutil.rmtree(path.rename(self.checkpoints / f".removed-{step}"))

    def set_aside(self, step: int) -> None:
        """Keep a checkpoint whose weights gave a non-finite loss, under a name that is not resumed from."""
        shutil.rmtree(aside := self.checkpoints / f"diverged-{step}", ignore_errors=True)
        self.checkpoint(step).rename(aside)

    def read_metrics(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Each line, and the offset of its end. A kill may have cut the last one short."""
        with self.metrics.open("rb") as file:
            for line in file:
                try:
                    record = json.loads(line)
                except ValueError:
                    continue
                if line.endswith(b"\n"):
                    yield record, file.tell()

    def rewind_metrics(self, step: int) -> None:
        """Drop the steps after `step`, which are about to be taken again."""
        self.metrics.touch()
        os.truncate(self.metrics, max((end for line, end in self.read_metrics() if line["step"] <= step), default=0))

    def append_metrics(self, record: dict[str, Any], *, durable: bool) -> None:
        with self.metrics.open("a") as file:
            print(json.dumps(record), file=file, flush=True)
            if durable:
                os.fsync(file.fileno())


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # Some cluster file systems have no locks.
    return True


def _replace(path: Path, text: str) -> None:
    """Write a file so that a kill leaves either the old text or the new."""
    with (partial := path.with_name(f".{path.name}.partial")).open("w", encoding="utf-8") as file:
        print(text.rstrip(), file=file, flush=True)
        os.fsync(file.fileno())
    partial.replace(path)
