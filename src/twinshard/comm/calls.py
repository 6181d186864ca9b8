"""Which calls this rank has begun on each channel, and whom it is waiting for. The watchdog reads both."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Call(NamedTuple):
    """A wait that cannot end until one particular rank has begun the same call."""

    channel: str
    number: int  # Connecting the channel is its call 1.
    peer: int  # A rank of the whole job.


num_begun: dict[str, int] = {}  # By channel.
_waits: dict[int | None, tuple[Call, Callable[[], object]]] = {}  # By thread.
_excused: list[None] = []  # It has an entry for each open `answered_by_threads`.


@contextmanager
def waiting(call: Call, cancel: Callable[[], object]) -> Iterator[None]:
    """Note a wait for as long as it lasts. Another thread may call `cancel`, which must make the wait raise."""
    _waits[thread := threading.get_ident()] = (call, cancel)
    try:
        yield
    finally:
        del _waits[thread]


@contextmanager
def answered_by_threads() -> Iterator[None]:
    """Meanwhile a wait proves nothing, because another thread of a blocked peer may make the call."""
    _excused.append(None)
    try:
        yield
    finally:
        _excused.pop()


def awaited() -> Call | None:
    """What the main thread is waiting for."""
    wait = _waits.get(threading.main_thread().ident)
    return wait[0] if wait and not _excused else None


def cancel() -> None:
    """Make the main thread's wait raise, if it is in one."""
    if wait := _waits.get(threading.main_thread().ident):
        wait[1]()


def counts_of_main_thread() -> dict[str, int] | None:
    """`num_begun`, unless a thread such as that of a background save could add to it while the main one is blocked."""
    is_alone = all(thread.daemon or thread is threading.main_thread() for thread in threading.enumerate())
    return dict(num_begun) if is_alone else None
