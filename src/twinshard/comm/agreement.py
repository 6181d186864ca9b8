"""Agreements: the hosts check that their collective logs match, and combine flags, without waiting for a device."""

import weakref
from collections.abc import Callable, Sequence

import torch.distributed as dist

from twinshard.comm.groups import channel_of
from twinshard.comm.health.watchdog import Watchdog
from twinshard.comm.log import CollectiveLog
from twinshard.comm.streams import ThreadStream

_logs: dict[dist.ProcessGroup, CollectiveLog] = {}
_watchdogs: weakref.WeakValueDictionary[CollectiveLog, Watchdog] = weakref.WeakValueDictionary()


class Agreements:
    """One model's access to the collective log of its process group. All ranks of the group make one together.

    It keeps the log's watchdog alive. A log that has failed stays failed, so the next model starts a new one.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        log = _logs.get(group)
        if log is None or log.failure is not None:
            log = _logs[group] = CollectiveLog(group, log.generation + 1 if log else 0)
        self.log = log
        self._channel = channel_of(group)
        if self._channel is not None:
            self._stream = ThreadStream(log.check)
            self._watchdog = _watchdogs.get(log) or _watchdogs.setdefault(log, Watchdog(log, group))

    def agree(self, label: str, flags: Sequence[bool] = ()) -> Callable[[], Sequence[bool]]:
        """Start an agreement. The returned function waits, and says which flags any rank has set."""
        tag = self.log.record(f"{label} [{len(flags)}]")
        if self._channel is None:
            self.log.recent.clear()
            return lambda: flags
        entry = self.log.num_entries
        # A tensor cannot view an empty buffer, so there is always one byte more than there are flags.
        combined = bytearray([0, *flags])
        event = self._stream.submit(self._channel.spread(combined, tag), {id(combined)})
        self.log.track(event)

        def result() -> Sequence[bool]:
            self._stream.wait(event)
            del self.log.recent[: -(self.log.num_entries - entry + 1)]
            return [bool(flag) for flag in combined[1:]]

        return result
