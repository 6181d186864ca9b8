"""The watchdog: turns ranks that would wait for each other forever into an error that says where each one is.

It costs one look at the rendezvous store per tick. A rank whose transfers have stalled raises an alarm
there, all ranks answer with their position, and rank 0 judges. A rank that is merely slow is never at fault.
"""

import json
import logging
import threading
import time
import weakref
from collections import defaultdict
from typing import Protocol, TypedDict

import torch.distributed as dist

from twinshard._torch import abort_process_groups, default_store
from twinshard.transport.pulse import Pulse
from twinshard.transport.stacks import main_thread_frames
from twinshard.transport.streams import stop_thread

TICK_SECONDS = 0.5
DEADLOCK_SECONDS = 10.0  # how long every rank must be blocked before that counts as forever
REMEDY = "Every rank must build the same model, run the same blocks in the same order, and take as many batches."

log = logging.getLogger("twinshard")


class Watched(Protocol):
    ranks: tuple[int, ...]
    generation: int
    num_entries: int
    recent: list[str]
    failure: str | None

    def is_waiting(self) -> bool: ...


class Position(TypedDict):
    alarm: int
    place: str  # the line of the user's code that the rank is in
    blocked: bool  # on a transfer of ours, or in a collective of the user's
    ledgers: dict[str, tuple[int, list[str]]]  # for each group, the number of entries and the last few


class Watchdog:
    """Its threads end when the last sharded model lets go of it."""

    def __init__(self) -> None:
        patrol = self._patrol = _Patrol()
        pulse = Pulse(
            patrol.store, patrol.stopped, lambda: [each.ranks for each in patrol.ledgers.values()], patrol.fail
        )
        for target in (patrol.run, pulse.beat, pulse.listen):
            thread = threading.Thread(target=target, name=f"twinshard watchdog, {target.__name__}", daemon=True)
            thread.start()
            weakref.finalize(self, stop_thread, thread, patrol.stopped.set)

    def watch(self, ledger: Watched) -> None:
        self._patrol.ledgers = self._patrol.ledgers | {f"{hash(ledger.ranks)}/{ledger.generation}": ledger}


class _Patrol:
    def __init__(self) -> None:
        self.ledgers: dict[str, Watched] = {}
        self.stopped = threading.Event()
        self.store = dist.PrefixStore("twinshard", default_store())
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        # The store can outlive a run, so whatever it holds from before this alarm is old news.
        self._first_alarm = self._answered = self.store.add("alarm", 0)
        self._progress: object = None
        self._standstill: tuple[object, float] = (None, 0.0)

    def run(self) -> None:
        try:
            while not self.stopped.wait(TICK_SECONDS):
                self._tick()
        except dist.DistError:
            return  # the store's host is gone, and the transfers will say so

    def fail(self, verdict: str) -> None:
        log.error("%s", verdict)  # the main thread may be blocked where no exception can reach it
        for ledger in self.ledgers.values():
            ledger.failure = ledger.failure or verdict
        if "nccl" in dist.get_backend_config():
            abort_process_groups()  # frees a host that waits for a stuck kernel

    def _tick(self) -> None:
        ledgers = {key: ledger for key, ledger in self.ledgers.items() if ledger.failure is None}
        waiting = any(ledger.is_waiting() for ledger in ledgers.values())
        progress = [ledger.num_entries for ledger in ledgers.values()]
        alarm = self.store.add("alarm", int(waiting and progress == self._progress))
        self._progress = progress
        if alarm != self._answered:
            self._answered = alarm
            place, in_collective = _main_thread_place()
            entries = {key: _snapshot(ledger) for key, ledger in ledgers.items()}
            position = Position(alarm=alarm, place=place, blocked=waiting or in_collective, ledgers=entries)
            self.store.set(f"position/{self._rank}", json.dumps(position))
            if self._rank == 0 and (verdict := self._judge(alarm)):
                self.store.set("verdict", json.dumps([self.store.add("alarm", 1), verdict]))
            self._obey()

    def _judge(self, alarm: int) -> str | None:
        keys = [f"position/{rank}" for rank in range(self._size)]
        if not self.store.check(keys):
            return None
        positions: list[Position] = [json.loads(text) for text in self.store.multi_get(keys)]
        if any(position["alarm"] <= self._first_alarm for position in positions):
            return None
        if verdict := find_divergence(positions):
            return verdict
        # Positions from an earlier stall do not count: each tick of this one adds at most one alarm per rank.
        fresh = all(alarm - position["alarm"] <= 4 * self._size for position in positions)
        verdict = find_deadlock(positions) if fresh else None
        standstill = verdict and [(position["place"], position["ledgers"]) for position in positions]
        if standstill != self._standstill[0]:
            self._standstill = (standstill, time.monotonic())
        return verdict if time.monotonic() - self._standstill[1] > DEADLOCK_SECONDS else None

    def _obey(self) -> None:
        if not self.store.check(["verdict"]):
            return
        alarm, verdict = json.loads(self.store.get("verdict"))
        if alarm > self._first_alarm:
            self._first_alarm = alarm
            self.fail(verdict)


def _snapshot(ledger: Watched) -> tuple[int, list[str]]:
    """Taken only when the ledger stands still: the main thread may be writing to it."""
    before, recent = ledger.num_entries, list(ledger.recent)
    time.sleep(0.02)
    return (before, recent) if (before, recent) == (ledger.num_entries, ledger.recent) else (before, [])


def _main_thread_place() -> tuple[str, bool]:
    frames = main_thread_frames()
    place = next((f"{frame.file}:{frame.line}" for frame in frames if not frame.is_in_library), "an unknown place")
    if frames and frames[0].file == dist.distributed_c10d.__file__:
        return f"torch.distributed.{frames[0].function} at {place}", True
    return place, False


def find_divergence(positions: list[Position]) -> str | None:
    """Describe the first entry on which two ranks of one group differ."""
    for key in {key for position in positions for key in position["ledgers"]}:
        entries: dict[int, dict[int, str]] = defaultdict(dict)
        for rank, position in enumerate(positions):
            num_entries, recent = position["ledgers"].get(key, (0, []))
            for number, label in enumerate(recent, num_entries - len(recent)):
                entries[number][rank] = label
        for _, labels in sorted(entries.items()):
            if len(set(labels.values())) > 1:
                said = {rank: f"'{label}', now in {positions[rank]['place']}" for rank, label in labels.items()}
                return _describe("The ranks issued different transfers:", said)
    return None


def find_deadlock(positions: list[Position]) -> str | None:
    """Describe ranks that are all blocked, where some wait for a transfer that others have not issued."""
    counts = defaultdict(set)
    for position in positions:
        for key, (num_entries, _) in position["ledgers"].items():
            counts[key].add(num_entries)
    uneven = next((key for key in counts if len(counts[key]) > 1), None)
    if uneven is None or not all(position["blocked"] for position in positions):
        return None
    said = {}
    for rank, position in enumerate(positions):
        _, recent = position["ledgers"].get(uneven, (0, []))
        said[rank] = f"in {position['place']}" + (f", after '{recent[-1]}'" if recent else "")
    return _describe("The ranks are waiting for each other:", said)


def _describe(headline: str, said: dict[int, str]) -> str:
    ranks = defaultdict(list)
    for rank, text in said.items():
        ranks[text].append(str(rank))
    lines = [f"  rank {', '.join(who[:8])}{', ...' * (len(who) > 8)}: {text}" for text, who in ranks.items()]
    return "\n".join([headline, *lines, REMEDY])
