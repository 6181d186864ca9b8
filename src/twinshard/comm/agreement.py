"""Votes: the hosts check that their ledgers match, and combine flags, without waiting for a device."""

import weakref
from collections.abc import Callable, Sequence

import torch.distributed as dist

from twinshard.comm.groups import channel_of
from twinshard.comm.health.watchdog import Watchdog
from twinshard.comm.log import CollectiveLog
from twinshard.comm.streams import ThreadStream

_ledgers: dict[dist.ProcessGroup, CollectiveLog] = {}
_watchdogs: weakref.WeakValueDictionary[CollectiveLog, Watchdog] = weakref.WeakValueDictionary()


class Agreements:
    """One model's access to the ledger of its process group."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        ledger = _ledgers.get(group)
        if ledger is None or ledger.failure is not None:
            ledger = _ledgers[group] = CollectiveLog(group, ledger.generation + 1 if ledger else 0)
        self.ledger = ledger
        self._channel = channel_of(group)
        if self._channel is not None:
            self._stream = ThreadStream(ledger.check)
            self._watchdog = _watchdogs.get(ledger) or _watchdogs.setdefault(ledger, Watchdog(ledger, group))

    def agree(self, label: str, flags: Sequence[bool] = ()) -> Callable[[], Sequence[bool]]:
        """Start a vote among the hosts. The returned function waits, and says which flags any rank has set."""
        tag = self.ledger.record(f"{label} [{len(flags)}]")
        if self._channel is None:
            self.ledger.recent.clear()
            return lambda: flags
        entry = self.ledger.num_entries
        ballot = bytearray([0, *flags])
        event = self._stream.submit(self._channel.spread(ballot, tag), {id(ballot)})
        self.ledger.track(event)

        def result() -> Sequence[bool]:
            self._stream.wait(event)
            del self.ledger.recent[: -(self.ledger.num_entries - entry + 1)]
            return [bool(flag) for flag in ballot[1:]]

        return result
