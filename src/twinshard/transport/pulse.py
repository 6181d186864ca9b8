"""The pulse: notices a rank that has lost its host or its link, whose sockets stay open and silent.

Each rank counts up in the rendezvous store, and watches the count of the next rank in each of its groups.
"""

import os
import threading
from collections.abc import Callable, Iterable, Sequence

import torch.distributed as dist

from twinshard.transport.stacks import main_thread_frames

BEAT_SECONDS = 5.0
SILENCE_SECONDS = 120.0  # long, because a call that holds the interpreter's lock silences a healthy rank too
_NUM_BEATS_OF_GRACE = 4


class Pulse:
    """`beat` and `listen` each need a thread, because a cut link blocks the store too."""

    def __init__(
        self,
        store: dist.Store,
        stopped: threading.Event,
        groups: Callable[[], Iterable[Sequence[int]]],
        fail: Callable[[str], None],
    ) -> None:
        # The main thread holds the shared connection for as long as it waits in the store, as `new_group` does.
        self._store = store.clone()  # type: ignore[attr-defined]
        self._stopped, self._groups, self._fail = stopped, groups, fail
        self._rank = dist.get_rank()
        self._counts: dict[int, int] = {}  # 0 for a rank that has no pulse yet, or no sharded model any more

    def beat(self) -> None:
        try:
            while not self._stopped.is_set():
                others = {ranks[(ranks.index(self._rank) + 1) % len(ranks)] for ranks in self._groups()}
                # Its own count comes first: where that stands still, the others may be well.
                self._counts = {
                    rank: self._store.add(f"pulse/{rank}", int(rank == self._rank)) for rank in (self._rank, *others)
                }
                self._stopped.wait(BEAT_SECONDS)
            if threading.main_thread().is_alive() and dist.is_initialized():  # else the store may be gone
                self._store.set(f"pulse/{self._rank}", "0")
        except dist.DistError:
            self._counts = {}  # the store's host has closed it, and the transfers will say so

    def listen(self) -> None:
        """It counts beats rather than seconds, so that a pause of this process is not held against another."""
        heard: dict[tuple[int, int], float] = {}  # for how long, by (rank, count)
        while not self._stopped.wait(BEAT_SECONDS):
            heard = {latest: heard.get(latest, 0) + BEAT_SECONDS for latest in self._counts.items() if latest[1]}
            if max(heard.values(), default=0) > 2 * BEAT_SECONDS and not _may_be_waiting():
                heard = {}
            for (other, _), seconds in heard.items():
                if seconds > SILENCE_SECONDS:
                    self._give_up(other)
                    return

    def _give_up(self, other: int) -> None:
        source = "the rendezvous store" if other == self._rank else f"rank {other}"
        self._fail(
            f"Rank {self._rank} has heard nothing from {source} for {SILENCE_SECONDS:g} s. A host or the network "
            "between them is probably down. Check both, and resume from the last checkpoint."
        )
        # No exception reaches a thread inside a collective, which would hold its host until the group's timeout.
        before = main_thread_frames()
        if not self._stopped.wait(_NUM_BEATS_OF_GRACE * BEAT_SECONDS) and main_thread_frames() == before:
            os._exit(1)


def _may_be_waiting() -> bool:
    """A barrier is how a program says that another rank may take its time."""
    frames = main_thread_frames()
    return any(frame.is_in_library for frame in frames) and "barrier" not in frames[0].function
