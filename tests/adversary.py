"""A communication stream that does its worst within its waits, because Gloo alone would hide a missing one.

On a CPU, each job runs either at once or only when compute waits for it. On a GPU, either stream is put to sleep
before each job. On both, memory that a transfer is free to overwrite is filled with NaN as early as allowed.
"""

import random
import threading
import weakref
from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from twinshard.comm import comparison, streams
from twinshard.comm.transport import Transport
from twinshard.engine.runtime import buffers, executor

NAN_BYTE = 0xFF  # repeated, it is a NaN in every floating-point format


def as_job(function, *args):
    yield function(*args)


class LateEvent:
    def __init__(self, stream, job, after):
        self.stream, self.job, self.after, self.started = stream, job, after, None

    def query(self):
        return True  # a job that is held back on purpose is no stall

    def start(self):
        while self.started is None:
            self.stream.start_next()
        return self.started


class AdversarialThread(streams.ThreadStream):
    """All ranks draw the same lots, since a job that runs at once blocks until its peers run theirs."""

    def __init__(self, check, seed, others):
        super().__init__(check)
        self.lots, self.held_back, self.after, self.others = random.Random(seed), deque(), [], others
        others.add(self)

    def follow(self, event):
        self.after.append(event)

    def submit(self, job, memory=None):
        self.held_back.append(event := LateEvent(self, job, self.after))
        self.after = []
        if self.lots.random() < 0.2:
            self.wait(event)
        return event

    def wait(self, event):
        if not event.start().ended:
            with yielding_to_peers(self.others):
                super().wait(event.started)
        super().wait(event.started)

    def start_next(self):
        event = self.held_back.popleft()
        for earlier in event.after:
            super().submit(streams._awaiting(earlier.start()))
        event.started, event.job, event.after = super().submit(event.job), None, None


@contextmanager
def yielding_to_peers(all_streams):
    """A rank that runs other blocks may need a held-back job before it can do what this one waits for."""
    held_back = [stream.held_back[-1] for stream in all_streams if stream.held_back]
    timer = threading.Timer(0.1, lambda: [event.start() for event in held_back])
    if held_back:
        timer.start()
    try:
        yield
    finally:
        if held_back:
            timer.cancel()
            timer.join()


class AdversarialCuda(streams.CudaStream):
    def __init__(self, device, seed):
        super().__init__(device)
        self.lots = random.Random(seed)

    def submit(self, job, memory=None):
        if self.lots.random() < 0.5:
            super().submit(as_job(torch.cuda._sleep, 2_000_000))
            return super().submit(job)
        event = super().submit(job)
        torch.cuda._sleep(2_000_000)
        return event


class LateComparison:
    """As on a GPU that is far behind its host: the answer is there only for a host that waits, or has caught up."""

    def __init__(self, pairs, device, queue):
        self.flags, self.queue = comparison.unequal(pairs), queue
        queue.pending.append(self)

    def is_ready(self):
        return self not in self.queue.pending

    def differences(self):
        if not self.is_ready():
            self.queue.num_waits += 1
            self.queue.pending.clear()
        return self.flags.tolist()


@contextmanager
def late_comparisons():
    """Yield the device's queue. `num_waits` counts the host's waits, and clearing `pending` lets it catch up."""
    queue = SimpleNamespace(pending=[], num_waits=0)
    with mock.patch.object(comparison, "compare", partial(LateComparison, queue=queue)):
        yield queue


@contextmanager
def adversarial_streams(seed=0):
    take, agree, among_replicas = buffers.BufferPool.take, Transport.agree, Transport.agree_among_replicas

    made = weakref.WeakSet()

    def new_stream(device, check):
        return AdversarialCuda(device, seed) if device.type == "cuda" else AdversarialThread(check, seed, made)

    def poisoned_take(self, resource, bucket, *args):
        view = take(self, resource, bucket, *args)
        if not bucket.is_gradient and view.memory.is_cuda:
            list(self._transport.streams.values())[-1].submit(as_job(view.memory.fill_, NAN_BYTE))
        else:
            view.memory.data.fill_(NAN_BYTE)
        return view

    with (
        mock.patch.object(streams, "new_stream", new_stream),
        mock.patch.object(buffers.BufferPool, "take", poisoned_take),
        mock.patch.object(Transport, "agree", lambda self, *args: yielding_to_peers(made)(agree(self, *args))),
        mock.patch.object(Transport, "agree_among_replicas", yielding_to_peers(made)(among_replicas)),
        late_comparisons(),
    ):
        yield


@contextmanager
def recorded_operations():
    """Yield the list of the operations that any executor issues."""
    issued, run = [], executor.Executor.run

    def recording(self, *args):
        operations = run(self, *args)
        issued.extend(operations)
        return operations

    with mock.patch.object(executor.Executor, "run", recording):
        yield issued
