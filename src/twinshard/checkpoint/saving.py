"""`save`: the steps of a save, in the foreground or on a thread."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from twinshard.checkpoint.configs import describe
from twinshard.checkpoint.ranks import HostGroup, all_ranks
from twinshard.checkpoint.state import Optimizers, as_list, model_state, optimizer_state, unwrapped
from twinshard.checkpoint.writer import RankWriter, commit, new_draft, refuse_url, remove
from twinshard.errors import TwinshardError

logger = logging.getLogger(__name__)


class SaveHandle:
    """A save that may still be running. It owns the writing thread, and keeps its `error` until that is `reported`."""

    def __init__(self, work: Callable[[], None] | None = None) -> None:
        self.error: Exception | None = None
        self.reported = False
        # The thread is no daemon, so the interpreter waits for the save before it exits.
        self._thread = threading.Thread(target=self._run, args=(work,), name="twinshard-save", daemon=False)
        if work is not None:
            self._thread.start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self.error = error
            logger.error("A background save has failed. %s", error)

    def done(self) -> bool:
        """Tell whether `wait` would return or raise at once. Ranks may see the change at different moments."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return when the checkpoint is complete and on disk, or raise what stopped it."""
        self.join()
        if self.error is not None:
            self.reported = True
            raise self.error

    def join(self) -> None:
        """Wait for the save to end, without raising its error."""
        if not self.done():
            self._thread.join()


_latest = SaveHandle()


def save(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    wait: bool = True,
) -> SaveHandle:
    """Write a checkpoint. Call it on every rank.

    Whatever happens meanwhile, `directory` holds either its previous checkpoint or this one, whole.

    Args:
        optimizer: one optimizer, or a list of them.
        extra: numbers, strings, bytes and tensors, in any nesting of dicts, lists and tuples. Each rank saves its own.
        wait: if False, return once the state is copied to host memory, and write it in the background. The handle's
            `wait()` raises if that fails; if nobody asks, the next `save` or `load` does, or the exit status is 1.
    """
    global _latest
    ranks = idle_ranks(report=False)
    previous, path, task = _latest, Path(directory).absolute(), f"save the checkpoint {os.fspath(directory)!r}"

    def prepare() -> tuple[RankWriter, dict[str, Any] | None]:
        refuse_url(directory)
        module = unwrapped(model)
        state = {"model": model_state(module)}
        if optimizer is not None:
            state["optimizer"] = optimizer_state(module, as_list(optimizer))
        writer = RankWriter(state, extra, rank=ranks.rank, snapshot=not wait)
        description = _try_to_describe(module) if ranks.rank == 0 else None
        path.mkdir(parents=True, exist_ok=True)
        return writer, description

    writer, description = ranks.run_on_all(task, prepare)

    drafts = ranks.run_on_all(task, lambda: [new_draft(path)] if ranks.rank == 0 else [])

    def finish() -> None:
        try:
            data_file = ranks.run_on_all(task, lambda: writer.write(path))
        except TwinshardError:
            remove([path / writer.data_file.name, *drafts])  # Rank 0 has not heard of it, so it cannot commit.
            raise
        data_files = ranks.gather(data_file)
        ranks.run_on_all(task, lambda: commit(drafts[0], data_files, description) if drafts else None)

    if wait:
        finish()
    handle = _latest = SaveHandle(None if wait else finish)
    if previous.error is not None and not previous.reported:
        handle.wait()  # Finish first, so that raising does not cost this checkpoint too.
        raise TwinshardError(f"This save is complete, but the one before it failed. {previous.error}")
    return handle


def _try_to_describe(model: nn.Module) -> dict[str, Any] | None:
    try:
        return describe(model)
    except Exception as error:  # Only export needs the config, so it must not cost a checkpoint.
        logger.warning("The model's config is not saved, and export will need --config: %r", error)
        return None


@atexit.register
def _fail_at_exit() -> None:
    """A job whose last checkpoint was lost, with nobody told, must not look to its scheduler as if it succeeded."""
    if _latest.error is not None and not _latest.reported:
        print(f"twinshard: exiting with status 1. {_latest.error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # An exit handler has no other way to set the status.


def wait_for_save() -> None:
    """Wait for the background save, if there is one, and raise its failure unless that has been raised already."""
    if not _latest.reported:
        _latest.wait()


def idle_ranks(*, report: bool = True) -> HostGroup:
    """Return the ranks, once no background save is using their channel. `report` raises that save's failure."""
    _latest.join()
    ranks = all_ranks()
    if report and _latest.error is not None:
        ranks.run_on_all("go on, because a background save has failed", wait_for_save)
    return ranks
