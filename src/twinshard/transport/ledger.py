"""The ledger: a running fingerprint of the transfers that a rank has issued, and votes that compare it.

Over Gloo the fingerprint tags every message, so ranks that disagree exchange nothing. Over NCCL they
would exchange different layers of equal size, so no result is handed to the user before a vote, and
a vote ends only if all fingerprints match. Either way disagreement turns into a stall, which the
watchdog explains.
"""

import zlib
from itertools import count

import torch.distributed as dist

from twinshard.errors import RankMismatchError
from twinshard.transport.streams import Event

_TAG_BASE = 2**30  # above the tags that people choose


class Ledger:
    """One for each process group, shared by all the models that are sharded over it."""

    def __init__(self, group: dist.ProcessGroup, generation: int) -> None:
        self.ranks = tuple(dist.get_process_group_ranks(group))
        self.generation = generation
        self.model_numbers = count(1)
        self.num_entries = 0
        self.recent: list[str] = []  # back to the last vote that ended
        self.last_events: dict[str, Event] = {}
        self.failure: str | None = None
        self._fingerprint = generation

    def record(self, label: str) -> int:
        """Enter a transfer, and return the tag for its messages."""
        self.check(None)
        self.recent.append(label)
        self.num_entries += 1
        self._fingerprint = zlib.crc32(label.encode(), self._fingerprint)
        return _TAG_BASE + self._fingerprint % _TAG_BASE

    def check(self, error: BaseException | None) -> None:
        """Raise if the ranks are known to be out of step, or for the `error` of a transfer."""
        if error is not None and self.failure is None:
            self.failure = (
                f"Rank {dist.get_rank()} lost a transfer at or before '{self.recent[-1]}': {error!r}\n"
                "Another rank has probably died or finished early. Look for its error, "
                "and give every rank the same number of batches."
            )
        if self.failure is not None:
            raise RankMismatchError(self.failure) from error

    def is_waiting(self) -> bool:
        return not all(event.query() for event in list(self.last_events.values()))
