"""How the ranks succeed or fail together while they read and write files."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from twinshard.errors import RankMismatchError, TwinshardError

T = TypeVar("T")


class Ranks:
    """All ranks of the job, or this process alone if `group` is None."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    def attempt(self, task: str, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it fails on any, raise the same TwinshardError on all."""
        result: Any = None
        cause = message = None
        try:
            result = action()
        except Exception as error:
            cause = error
            message = str(error) if isinstance(error, TwinshardError) else f"{type(error).__name__}: {error}"
        failed = {rank: text for rank, text in enumerate(self.all_gather(message)) if text is not None}
        if failed:
            first = min(failed)
            where = "" if len(failed) == self.size else f" (rank {first})"
            raise TwinshardError(f"Cannot {task}{where}: {failed[first]}") from cause
        return result

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value."""
        values = [value] * self.size
        if self.group is not None:
            with _peers_alive():
                dist.all_gather_object(values, value, group=self.group)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list elsewhere."""
        values = [value] * self.size if self.rank == 0 else []
        if self.group is not None:
            with _peers_alive():
                dist.gather_object(value, values or None, group=self.group, group_dst=0)
        return values

    def broadcast(self, value: T) -> T:
        """Return rank 0's value."""
        values = [value]
        if self.group is not None:
            with _peers_alive():
                dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]

    def send_to_first(self, tensor: torch.Tensor) -> None:
        """Send a tensor's bytes to rank 0."""
        with _peers_alive():
            dist.send(as_bytes(tensor.cpu().contiguous()), group=self.group, group_dst=0)

    def receive(self, tensor: torch.Tensor, rank: int) -> None:
        """On rank 0, fill a contiguous host tensor with what `rank` sends."""
        with _peers_alive():
            dist.recv(as_bytes(tensor), group=self.group, group_src=rank)


def all_ranks() -> Ranks:
    """Return the job's ranks. Every rank must call this, because the first call makes a process group."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return Ranks()
    return _side_channel(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _side_channel(world: object) -> Ranks:
    # A group of its own: a background save must not interleave with the collectives of training,
    # and a slow disk must not trip NCCL's watchdog.
    with _peers_alive():
        return Ranks(dist.new_group(backend="gloo"))


@contextmanager
def _peers_alive() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankMismatchError(
            "A rank has died, or did not make this call, while weights were being saved or loaded. "
            f"Make the call on every rank, and restart from the last checkpoint. Gloo says: {error}"
        ) from error


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a contiguous tensor as bytes, which Gloo and NumPy take whatever its dtype."""
    return tensor.view(-1).view(torch.uint8)
