"""Charges the time of both streams to labels, without making the host wait until the totals are read."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import pairwise

from twinshard.comm.streams import Job, Moment, Stream


class Stopwatch:
    """Owns the time marks of the steps that are being measured. Read the totals only between steps."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.label: Hashable = None  # of what compute is doing now
        self._switches: list[tuple[Hashable, Moment]] = []
        self.transfers: list[tuple[Hashable, Moment, Moment]] = []

    def switch(self, label: Hashable) -> Hashable:
        """Charge compute to `label` from now on, and return the label that it replaces."""
        self._switches.append((label, self._stream.now()))
        before, self.label = self.label, label
        return before

    def timed(self, label: Hashable, job: Job) -> Job:
        """A job's messages may be posted early, so its time starts when the job before it has ended."""
        yield next(job, None)
        start = self._stream.now()
        yield from job
        self.transfers.append((label, start, self._stream.now()))

    def compute_seconds(self) -> dict[Hashable, float]:
        totals: dict[Hashable, float] = defaultdict(float)
        for (label, start), (_, end) in pairwise(self._switches):
            totals[label] += self._stream.seconds(start, end)
        return totals

    def transfer_seconds(self) -> dict[Hashable, list[float]]:
        samples: dict[Hashable, list[float]] = defaultdict(list)
        for label, start, end in self.transfers:
            samples[label].append(self._stream.seconds(start, end))
        return samples
