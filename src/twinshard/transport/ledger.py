"""The ledger: a running fingerprint of the transfers that a rank has issued, and votes that compare it.

Over Gloo the fingerprint tags every message, so ranks that disagree exchange nothing. Over NCCL they
would exchange different layers of equal size, so no result is handed to the user before a vote, and
a vote ends only if all fingerprints match. Either way disagreement turns into a stall, which the
watchdog explains.
"""

import weakref
import zlib
from collections.abc import Callable, Sequence
from itertools import count

import torch
import torch.distributed as dist

from twinshard.errors import RankMismatchError
from twinshard.transport.groups import host_group
from twinshard.transport.streams import Event, Job, ThreadStream
from twinshard.transport.watchdog import Watchdog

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


_ledgers: dict[dist.ProcessGroup, Ledger] = {}
_watchdogs: weakref.WeakValueDictionary[object, Watchdog] = weakref.WeakValueDictionary()


class Voter:
    """One model's access to the ledger of its process group."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        ledger = _ledgers.get(group)
        if ledger is None or ledger.failure is not None:
            ledger = _ledgers[group] = Ledger(group, ledger.generation + 1 if ledger else 0)
        self.ledger = ledger
        self._hosts = host_group(group)
        if self._hosts is not None:
            self._stream = ThreadStream(ledger.check)
            self._watchdog = _watchdogs.get(dist.group.WORLD) or _watchdogs.setdefault(dist.group.WORLD, Watchdog())
            self._watchdog.watch(ledger)

    def vote(self, label: str, flags: Sequence[bool] = ()) -> Callable[[], Sequence[bool]]:
        """Start a vote among the hosts. The returned function waits, and says which flags any rank has set."""
        tag = self.ledger.record(f"{label} [{len(flags)}]")
        if self._hosts is None:
            self.ledger.recent.clear()
            return lambda: flags
        entry = self.ledger.num_entries
        ballot = bytearray([0, *flags])
        event = self._stream.submit(_spread(ballot, self._hosts, tag), {id(ballot)})
        self.ledger.last_events["vote"] = event

        def result() -> Sequence[bool]:
            self._stream.wait(event)
            del self.ledger.recent[: -(self.ledger.num_entries - entry + 1)]
            return [bool(flag) for flag in ballot[1:]]

        return result


def _spread(flags: bytearray, group: dist.ProcessGroup, tag: int) -> Job:
    """Combine all ranks' ballots in log2(ranks) rounds. Gloo's own all-reduce takes a round for each rank."""
    rank, size, distance = group.rank(), group.size(), 1
    ballot = torch.frombuffer(flags, dtype=torch.uint8)
    received = torch.empty_like(ballot)
    while distance < size:
        works = [
            group.recv([received], (rank - distance) % size, tag),
            group.send([ballot], (rank + distance) % size, tag),
        ]
        yield
        for work in works:
            work.wait()
        ballot |= received
        distance *= 2
