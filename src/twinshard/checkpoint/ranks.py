"""How the ranks succeed or fail together while they read and write files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from twinshard.comm.channel import Channel
from twinshard.comm.groups import channel_of
from twinshard.errors import RankMismatchError, TwinshardError

T = TypeVar("T")
_PATIENCE = timedelta(days=7)  # Tokenising a large corpus on rank 0 outlasts the process group's timeout.


class HostGroup:
    """Collectives on Python objects and host tensors, among all ranks, or in this process alone without a `channel`.

    It owns nothing, and is valid as long as its channel is. All ranks must make the same calls in the same order.
    """

    def __init__(self, channel: Channel | None = None) -> None:
        self._channel = channel
        self.rank, self.size = (0, 1) if channel is None else (channel.rank, channel.size)

    def run_on_all(self, task: str, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it fails on any, raise the same TwinshardError on all."""
        result, message, cause = _outcome(action)
        failed = [(rank, text) for rank, text in enumerate(self.gather(message)) if text is not None]
        where = f" (rank {failed[0][0]})" if 0 < len(failed) < self.size else ""
        if verdict := self.broadcast(f"Cannot {task}{where}: {failed[0][1]}" if failed else None):
            raise TwinshardError(verdict) from cause
        return result

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value."""
        return self.broadcast(self.gather(value))

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list elsewhere."""
        with _peers_alive():
            return [value] if self._channel is None else self._channel.gather(value)

    def broadcast(self, value: T, *, timeout: timedelta | None = None) -> T:
        """Return rank 0's value."""
        with _peers_alive():
            return value if self._channel is None else self._channel.broadcast(value, timeout=timeout)

    def stream(self, tensor: torch.Tensor, take: Callable[[int, torch.Tensor], object] = lambda *_: None) -> None:
        """On rank 0, call `take(rank, data)` with the bytes of each rank's tensor in turn."""
        data = as_bytes(tensor.cpu().contiguous())
        if self._channel is None:
            take(0, data)
            return
        with _peers_alive():
            self._channel.stream(data, take)


def all_ranks() -> HostGroup:
    """Return the job's ranks. Every rank must call this, because the first call connects them."""
    if not dist.is_initialized():
        return HostGroup()
    # Files have their own channel, so that a background save cannot interleave with training's messages. A disk may
    # be slower than any collective, so it waits at least as long as torch does by default.
    return HostGroup(channel_of(dist.group.WORLD, "files", dist.default_pg_timeout))


def on_first_rank(function: Callable[..., T], *args: Any) -> T:
    """Run `function` on rank 0, for days if need be. Every rank gets its result, or its error.

    This uses training's channel, so it is safe to call while a background save is running.
    """
    ranks = HostGroup(channel_of(dist.group.WORLD) if dist.is_initialized() else None)
    result, message, cause = _outcome(lambda: function(*args) if ranks.rank == 0 else None)
    result, message = ranks.broadcast((result, message), timeout=_PATIENCE)
    if message is not None:
        raise TwinshardError(message) from cause
    return result


def _outcome(action: Callable[[], Any]) -> tuple[Any, str | None, Exception | None]:
    """Return the result of `action`, or else the message of its error and that error."""
    try:
        return action(), None, None
    except Exception as error:
        return None, str(error) if isinstance(error, TwinshardError) else f"{type(error).__name__}: {error}", error


@contextmanager
def _peers_alive() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankMismatchError(
            "A rank has died, or did not make this call, while files were being written or read. "
            f"Make the call on every rank, and restart from the last checkpoint. Gloo says: {error}"
        ) from error


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a contiguous tensor as bytes, which Gloo and NumPy take whatever its dtype."""
    return tensor.view(-1).view(torch.uint8)
