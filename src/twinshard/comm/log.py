"""The collective log: a running fingerprint of the collectives that a rank has issued.

Over Gloo the fingerprint tags every message, so ranks that disagree exchange nothing. Over NCCL they would exchange
different layers of equal size. So no result is handed to the user before an agreement between the hosts, which ends
only if all fingerprints match. Either way disagreement turns into a stall, which the watchdog explains.
"""

import os
import zlib
from collections import deque
from collections.abc import Callable
from itertools import count

import torch.distributed as dist

from twinshard.comm.streams import Event, ThreadEvent
from twinshard.errors import RankMismatchError

_TAG_BASE = 2**30  # above the tags that people choose


class CollectiveLog:
    """One for each process group, shared by all models that are sharded over it. It is valid until it fails."""

    def __init__(self, group: dist.ProcessGroup, generation: int) -> None:
        self.group, self.ranks = group, tuple(dist.get_process_group_ranks(group))
        self.generation = generation
        self.model_numbers = count(1)
        self.num_entries = 0
        self.recent: list[str] = []  # back to the last agreement that ended
        self.failure: str | None = None
        self.store_prefix = ""  # where the ranks' watchdogs meet
        self.explain: Callable[[], tuple[str, str]] = lambda: ("", "")  # a watchdog's proof and account
        self._events: deque[tuple[int, ThreadEvent]] = deque()
        self._process = os.getpid()
        self._fingerprint = generation

    def record(self, label: str) -> int:
        """Enter a collective, and return the tag for its messages."""
        self.check(None)
        # The count goes first, so that the watchdog's thread never sees a new label under an old number.
        self.num_entries += 1
        self.recent.append(label)
        self._fingerprint = zlib.crc32(label.encode(), self._fingerprint)
        return _TAG_BASE + self._fingerprint % _TAG_BASE

    def check(self, error: BaseException | None) -> None:
        """Raise if the ranks are known to be out of step, or for the `error` of a transfer."""
        if len(self.ranks) > 1 and os.getpid() != self._process:  # Its messages would enter the parent's sockets.
            raise RankMismatchError("A forked child is not a rank, and cannot run a sharded model. Use its parent.")
        if error is not None and self.failure is None:
            proof, account = self.explain()
            self.failure = proof or (
                f"Rank {dist.get_rank()} lost a transfer at or before '{self.recent[-1]}': {error!r}\n"
                "Another rank has probably died, finished early, or not come within the process group's timeout. "
                "Look for its error, and give every rank the same number of batches."
                + (account and f"\nWhile it waited, the ranks were here:\n{account}")
            )
        if self.failure is not None:
            raise RankMismatchError(self.failure) from error

    def track(self, event: Event, entry: int | None = None) -> None:
        """Note an event whose job cannot end until every rank has made an entry, by default the latest."""
        if isinstance(event, ThreadEvent):  # A wait for a CUDA event does not block the host.
            while self._events and self._events[0][1].ended:
                self._events.popleft()
            self._events.append((entry or self.num_entries, event))

    def awaited(self) -> dict[int, int]:
        """The entry that each blocked thread waits for. Any thread may ask."""
        return {event.waiter: entry for entry, event in self._events.copy() if event.waiter and not event.ended}
