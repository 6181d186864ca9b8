"""The watchdog: says where each rank is when they stall, and ends the job early only on proof that they disagree.

While its collective log grows, a rank sends nothing. Once that has stood still a while, the rank posts a report in the
rendezvous store. The last rank to post reads all reports. It publishes a proof, which makes the others raise, or else
an account, which is logged, and joins the error if the process group's timeout runs out. Nothing here touches CUDA.
"""

import json
import logging
import secrets
import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from twinshard._torch import BACKWARD_FUNCTION, abort_process_groups, default_store, gloo_history
from twinshard.comm import calls
from twinshard.comm.calls import Call
from twinshard.comm.channel import hang_up
from twinshard.comm.groups import collect, timeout_of
from twinshard.comm.health import stacks, stalls
from twinshard.comm.log import CollectiveLog
from twinshard.comm.streams import STREAM_THREAD, stop_thread

TICK_SECONDS = 1.0
STORE_SECONDS = 2.0  # the longest that anything here waits for one connection to the store
_STALL_TICKS = 10
_LOOKS_PER_TICK = 64  # by all ranks together, during a stall

logger = logging.getLogger("twinshard")


class Watchdog:
    """One model's hold on the thread that watches a collective log. All ranks of the group make one together."""

    def __init__(self, log: CollectiveLog, group: dist.ProcessGroup) -> None:
        if not log.store_prefix:
            # The store can outlive a run, and a report from an earlier one could complete a false proof.
            prefix, keys = f"twinshard/{secrets.token_hex(8)}", ["proof", "account", *map(str, log.ranks)]
            if group.rank() == 0:  # reading a key that was never set would block
                store: Any = dist.PrefixStore(prefix, default_store())
                store.multi_set(keys, [""] * len(keys))
            log.store_prefix = collect(prefix, group)[0]
        patrol = _Patrol(log, min(TICK_SECONDS, timeout_of(group).total_seconds() / (4 * _STALL_TICKS)))
        log.explain = patrol.explain
        thread = threading.Thread(target=patrol.run, name="twinshard watchdog", daemon=True)
        thread.start()
        weakref.finalize(self, stop_thread, thread, patrol.stopped.set)


class _Patrol:
    """The state of the watchdog's thread. It runs until the log fails, or the last `Watchdog` of that log is freed."""

    def __init__(self, log: CollectiveLog, tick_seconds: float) -> None:
        self.stopped = threading.Event()
        self._log, self._tick_seconds, self._key = log, tick_seconds, str(dist.get_rank())
        self._store: Any = dist.PrefixStore(log.store_prefix, default_store())
        self._errands: dict[bool, threading.Thread] = {}
        self._ticket = 0  # the number of this rank's report among all that were posted, while it stands
        self._is_in_collective = False  # whether that report has the main thread in one of Gloo's

    def run(self) -> None:
        while not self.stopped.is_set() and self._log.failure is None:
            self._watch(self._log.num_entries)
            if self._ticket and self._log.failure is None and not self.stopped.is_set():
                self._ticket = 0
                self._ask(lambda store: store.set(self._key, ""))

    def explain(self) -> tuple[str, str]:
        """The proof that the ranks disagree, and the account of the present stall. Either may be empty."""
        proof, account = self._ask(lambda store: store.multi_get(["proof", "account"])) or (b"", b"")
        ticket, text = json.loads(account or '[0, ""]')
        return proof.decode(), text if 0 < self._ticket <= ticket else ""

    def _watch(self, num_entries: int) -> None:
        """Return when the log grows. The looks grow rarer with the length of the stall and the size of the job."""
        log, ticks, next_look = self._log, 0, float(_STALL_TICKS)
        seen: Any = None
        posted = None
        while not self.stopped.wait(self._tick_seconds) and log.num_entries == num_entries and not log.failure:
            if (ticks := ticks + 1) < next_look:
                continue
            next_look = ticks + max(ticks / 8, len(log.ranks) / _LOOKS_PER_TICK)
            before, seen = seen, (stacks.main_thread_frames(), log.awaited(), calls.awaited())
            # A busy rank is somewhere else at each look, so only a place where it has settled is news.
            if posted is None or posted != seen == before:
                posted = seen if self._post(num_entries, *seen) else posted
            is_blocked = seen[1] or seen[2] or self._is_in_collective
            if (is_blocked or len(log.recent) > 1) and not log.failure and (proof := self.explain()[0]):
                self._fail(proof)

    def _post(self, num_entries: int, frames: list[stacks.Frame], awaited: dict[int, int], call: Call | None) -> bool:
        log, user = self._log, stacks.users_frame(frames)
        # Another thread's wait does not stop the main one, unless autograd runs the main thread's backward there.
        in_backward = frames and frames[0].function == BACKWARD_FUNCTION
        entry = max(awaited.values(), default=0) if in_backward else awaited.get(threading.main_thread().ident or 0, 0)
        streams = {thread.ident for thread in threading.enumerate() if thread.name == STREAM_THREAD}
        issued, collectives = gloo_history(ignored_threads=streams)
        blocking = [(each.group, each.number, each.kind) for each in stacks.blocking_collectives(frames, collectives)]
        self._is_in_collective = bool(blocking)
        report = stalls.Report(
            f"{user.file}:{user.line}: {user.source}" if user else "an unknown place",
            num_entries,
            list(log.recent),
            entry,
            issued if entry or call else {},
            blocking,
            call,
            calls.counts_of_main_thread() if entry or blocking else None,
        )
        if log.num_entries != num_entries or (entry and log.awaited() != awaited) or calls.awaited() != call:
            return False  # the rank moved meanwhile, so the parts do not describe one moment

        def post(store: dist.Store) -> int:
            store.set(self._key, zlib.compress(json.dumps(report).encode()).hex())
            return store.add("tickets", 1)

        self._ticket = self._ask(post) or 0
        if self._ticket and not self.stopped.wait(2 * self._tick_seconds) and (proof := self._ask(self._judge)):
            self._fail(proof)
        return bool(self._ticket)

    def _judge(self, store: Any) -> str | None:
        if store.add("tickets", 0) != self._ticket:
            return None  # a later rank will do it, and will know more
        authors, ranks = defaultdict(list), self._log.ranks
        for rank, text in zip(ranks, store.multi_get([str(rank) for rank in ranks]), strict=True):
            authors[text.decode()].append(rank)
        reports = [
            (stalls.Report(*json.loads(zlib.decompress(bytes.fromhex(text)))) if text else None, who)
            for text, who in authors.items()
        ]
        if proof := stalls.find_proof(reports):
            store.set("proof", proof)
            return proof
        account, known = stalls.describe(reports), [report for report, _ in reports if report]
        store.set("account", json.dumps([self._ticket, account]))
        if any(report.awaited_entry for report in known) or len({report.num_entries for report in known}) > 1:
            places = zlib.crc32(json.dumps(sorted({report.place for report in known})).encode())
            if store.add(f"logged/{places}", 1) == 1:
                advice = f"A slow rank does no harm until the process group's timeout. {stalls.REMEDY}"
                logger.warning("Some ranks are waiting for others:\n%s\n%s", account, advice)
        return None

    def _fail(self, proof: str) -> None:
        self._log.failure = proof
        logger.error("%s", proof)  # the main thread may be blocked where no exception can reach it
        if dist.is_initialized() and "nccl" in dist.get_backend_config():
            abort_process_groups()  # frees a host that waits for a stuck kernel
        with suppress(RuntimeError):  # The store may have gone meanwhile, which ends a wait on it too.
            calls.cancel()
        if self._is_in_collective and proof.startswith(stalls.COLLIDED):
            # No rank is anywhere that could raise, so break the collective. Gloo's error follows the proof in the log.
            for group in {self._log.group, dist.group.WORLD or self._log.group}:
                hang_up(group, [(group.rank() + step) % group.size() for step in (1, -1)])

    def _ask(self, errand: Callable[[Any], Any]) -> Any:
        """Run `errand` on another thread, because a cut link blocks the store. None if that gives no answer.

        The rank's own connection serves, so the store needs no further sockets. Only while that is held, as it is
        in a `new_group` that waits for other ranks, is a second one opened for the length of the errand. So an errand
        may run twice.
        """
        answers = []

        def run(reconnects: bool) -> None:
            try:
                answers.append(errand(self._store.clone() if reconnects else self._store))
            except (RuntimeError, OSError):
                if not reconnects:
                    self.stopped.set()  # the store's host has gone, which is no fault of this rank's

        for reconnects in (False, True):
            earlier = self._errands.get(reconnects)
            if not answers and not self.stopped.is_set() and not (earlier and earlier.is_alive()):
                thread = self._errands[reconnects] = threading.Thread(target=run, args=(reconnects,), daemon=True)
                with suppress(RuntimeError):  # no thread can start once the interpreter is exiting
                    thread.start()
                    thread.join(STORE_SECONDS)
        return answers[0] if answers else None
