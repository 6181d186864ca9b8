"""A link's stream: a CUDA stream on a GPU, and a thread with the same interface on a CPU."""

import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import torch

Job = Iterator[None]  # it pauses once it has posted messages, before it waits for them
Memory = set[int] | None  # the addresses of all that a job touches before its last pause, if they are known
Moment = Any  # a point in one stream's time, as `Stream.now` returns it
STREAM_THREAD = "twinshard stream"


class Event(Protocol):
    def query(self) -> bool:
        """Whether the job has ended."""


class Stream(Protocol):
    """Runs jobs in order, beside the compute stream."""

    @property
    def wait_seconds(self) -> float:
        """How long the compute stream has stood still in `wait`."""

    def submit(self, job: Job, memory: Memory = None) -> Event: ...

    def follow_compute(self) -> None:
        """Hold later jobs back until the compute issued so far has ended."""

    def follow(self, event: Any) -> None:
        """Hold later jobs back until a job on another stream has ended."""

    def wait(self, event: Any) -> None:
        """Hold later compute back until the event's job has ended."""

    def drain(self) -> None:
        """Block the host until compute and the jobs that it has waited for have ended, and use no host memory."""

    def share(self, memory: torch.Tensor) -> None:
        """Make newly allocated memory safe for jobs to use."""

    def now(self) -> Moment:
        """Mark the time on the stream of the caller: inside a job this one, elsewhere the compute stream."""

    def seconds(self, start: Moment, end: Moment) -> float:
        """The time between two marks. It blocks the host until both have passed."""


class ThreadEvent:
    """The end of one job on a `ThreadStream`. `running` is locked until then."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.running = threading.Lock()
        self.running.acquire()
        self.ended = False
        self.waiter = 0  # the thread that is blocked on it
        self.error: BaseException | None = None

    def query(self) -> bool:
        return self.ended

    def wait(self, seconds: float) -> bool:
        """Return whether the job has ended. Several threads may wait, and each hands the lock on."""
        if self.running.acquire(timeout=seconds):
            self.running.release()
        return self.ended


class ThreadStream:
    """The host is the compute stream here, so all compute has ended by the time it is followed.

    A thread that shares its core with compute wakes milliseconds late, and the link would stand idle meanwhile.
    So the host itself posts a job's messages, unless an unfinished job shares memory with it.
    """

    def __init__(self, check: Callable[[BaseException | None], None]) -> None:
        """`check` is given a job's error, or None from time to time during a long wait. It raises to end the wait."""
        self.wait_seconds = 0.0
        self._check = check
        self._unfinished: deque[ThreadEvent] = deque()
        self._jobs: queue.SimpleQueue[tuple[Job, ThreadEvent] | None] = queue.SimpleQueue()
        thread = threading.Thread(target=_serve, args=(self._jobs,), name=STREAM_THREAD, daemon=True)
        thread.start()
        weakref.finalize(self, stop_thread, thread, partial(self._jobs.put, None))

    def submit(self, job: Job, memory: Memory = None) -> ThreadEvent:
        while self._unfinished and self._unfinished[0].ended:
            self._unfinished.popleft()
        if memory is not None and all(other.memory and memory.isdisjoint(other.memory) for other in self._unfinished):
            try:
                with torch.inference_mode():
                    next(job, None)
            except (RuntimeError, OSError) as error:
                self._check(error)
        self._unfinished.append(event := ThreadEvent(memory))
        self._jobs.put((job, event))
        return event

    def follow_compute(self) -> None:
        pass

    def follow(self, event: ThreadEvent) -> None:
        if not event.ended or event.error is not None:
            self.submit(_awaiting(event))

    def wait(self, event: ThreadEvent) -> None:
        if not event.ended:
            start, event.waiter = time.perf_counter(), threading.get_ident()
            try:
                while not event.wait(0.2):
                    self._check(None)
            finally:
                event.waiter = 0
            self.wait_seconds += time.perf_counter() - start
        if event.error is not None:
            self._check(event.error)

    def drain(self) -> None:
        pass

    def share(self, memory: torch.Tensor) -> None:
        pass

    def now(self) -> float:
        return time.perf_counter()

    def seconds(self, start: float, end: float) -> float:
        return end - start


@torch.inference_mode()  # Jobs may then write to memory that was allocated in any mode.
def _serve(jobs: "queue.SimpleQueue[tuple[Job, ThreadEvent] | None]") -> None:
    error = None
    while (entry := jobs.get()) is not None:
        job, event = entry
        try:
            if error is None:  # A wait for a later job stands for all earlier ones, so after an error all fail.
                finish(job)
        except BaseException as failure:
            error = failure.with_traceback(None)
        del job, entry  # They would keep buffers alive until the next job comes.
        event.error, event.ended = error, True
        event.running.release()


def _awaiting(event: ThreadEvent) -> Job:
    while not event.wait(0.2):
        yield
    if event.error is not None:
        raise event.error


def finish(job: Job) -> None:
    for _ in job:
        pass


def stop_thread(thread: threading.Thread, signal: Callable[[], object]) -> None:
    """A daemon thread that is inside torch when the interpreter exits aborts the process, so let it end first."""
    if thread.is_alive():  # a forked child has no such thread, and may have copied the signal's lock while it was held
        signal()
        if thread is not threading.current_thread():
            thread.join(timeout=1)


class CudaStream:
    """Owns one CUDA stream. Every wait is an event on the device, so the host blocks only in `drain` and `seconds`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Collectives need few multiprocessors, but need them at once.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._waits: deque[tuple[Moment, Moment]] = deque()
        self._wait_seconds = 0.0

    @property
    def wait_seconds(self) -> float:
        self._count_ended_waits()
        return self._wait_seconds

    def submit(self, job: Job, memory: Memory = None) -> Event:
        with torch.cuda.stream(self._stream), torch.inference_mode():
            finish(job)
        return self._stream.record_event()

    def follow_compute(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def follow(self, event: torch.cuda.Event) -> None:
        self._stream.wait_event(event)

    def wait(self, event: torch.cuda.Event) -> None:
        start = self.now()
        torch.cuda.current_stream(self._device).wait_event(event)
        self._waits.append((start, self.now()))
        self._count_ended_waits()

    def drain(self) -> None:
        self._stream.synchronize()
        torch.cuda.current_stream(self._device).synchronize()

    def share(self, memory: torch.Tensor) -> None:
        # The allocator may hand out memory that queued compute still uses, and take it back under a queued job.
        self.follow_compute()
        memory.record_stream(self._stream)

    def now(self) -> Moment:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def seconds(self, start: Moment, end: Moment) -> float:
        start.synchronize()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def _count_ended_waits(self) -> None:
        while self._waits and self._waits[0][1].query():
            start, end = self._waits.popleft()
            self._wait_seconds += start.elapsed_time(end) / 1000


def new_stream(device: torch.device, check: Callable[[BaseException | None], None]) -> Stream:
    return CudaStream(device) if device.type == "cuda" else ThreadStream(check)
