"""What stalled ranks say about themselves, and what follows from it. Time is never evidence.

The reports are taken at different moments. The proofs hold regardless, because logs and counts only grow.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

REMEDY = "Every rank must build the same model, call it from the same module, and take as many batches."
CALL_REMEDY = "Every rank must make the same calls. Saving, loading and full_tensor() need all ranks, not only rank 0."
COLLIDED = "The ranks are in different collectives of one process group"


class Report(NamedTuple):
    """What one rank knows of itself at one moment of a stall."""

    place: str  # the line of the user's code that the rank is in
    num_entries: int  # in its collective log
    recent: list[str]  # the last of those entries
    awaited_entry: int  # its host cannot go on until every rank has made this entry, or else 0
    issued: dict[str, int]  # how many collectives it has issued on each of its Gloo groups
    awaited_collectives: list[tuple[str, int, str]]  # its host cannot go on until one ends: group, number and kind
    awaited_call: tuple[str, int, int] | None = None  # its host is in this `calls.Call`
    calls: dict[str, int] | None = None  # how many it has begun on each channel, if only its blocked host can add more


Reports = list[tuple[Report | None, list[int]]]  # each distinct report, or None for silence, and the ranks that made it


def find_proof(reports: Reports) -> str | None:
    """Describe why the ranks can never go on, if that is certain."""
    known = [report for report, _ in reports if report]
    labels = defaultdict(set)
    for report in known:
        for number, label in _numbered(report).items():
            labels[number].add(label)
    if differing := [number for number in labels if len(labels[number]) > 1]:
        return f"The ranks issued different collectives:\n{describe(reports, min(differing))}\n{REMEDY}"
    waiting, blocked = (
        [each for each in known if each.awaited_entry],
        [each for each in known if each.awaited_collectives],
    )
    if any(_waits_for_entry(one, other) and _waits_for_collective(other, one) for other in blocked for one in waiting):
        return f"The ranks are waiting for each other:\n{describe(reports)}\n{REMEDY}"
    if any(
        _waits_for_collective(behind, ahead) or _waits_for_entry(behind, ahead) for ahead, behind in _calls(reports)
    ):
        return f"The ranks are waiting for each other:\n{describe(reports)}\n{CALL_REMEDY}"
    kinds = defaultdict(set)
    for group, number, kind in (each.awaited_collectives[0] for each in known if len(each.awaited_collectives) == 1):
        kinds[group, number].add(kind)
    # Groups that torch does not list have no name, and so cannot be told apart.
    if any(group and len(each) > 1 for (group, _), each in kinds.items()):
        return f"{COLLIDED}:\n{describe(reports)}\n{CALL_REMEDY}"
    return None


def describe(reports: Reports, entry: int | None = None) -> str:
    """Say where each rank is, and give its last entry or the one numbered `entry`."""
    said: dict[str, list[int]] = defaultdict(list)
    for report, ranks in reports:
        text = "no report, so it is still running the model, or is stopped, gone or cut off"
        if report:
            number = entry or report.num_entries
            label = _numbered(report).get(number)
            text = (f"'{label}' (entry {number}), now " if label else "") + f"in {report.place}"
        said[text] += ranks
    return "\n".join(
        f"  rank {', '.join(map(str, sorted(ranks)[:8]))}{', ...' * (len(ranks) > 8)}: {text}"
        for text, ranks in said.items()
    )


def _numbered(report: Report) -> dict[int, str]:
    return dict(enumerate(report.recent, report.num_entries - len(report.recent) + 1))


def _waits_for_entry(waiter: Report, other: Report) -> bool:
    """Whether `waiter` is blocked by an entry of the collective log that `other` has not made."""
    return other.num_entries < waiter.awaited_entry


def _waits_for_collective(waiter: Report, other: Report) -> bool:
    """Whether `waiter` is blocked by a Gloo collective that `other` is part of, and has not issued."""
    unissued = [other.issued.get(group, number) < number for group, number, _ in waiter.awaited_collectives]
    return bool(unissued) and all(unissued)


def _calls(reports: Reports) -> Iterator[tuple[Report, Report]]:
    """Each rank that is blocked in a call on a channel, with the peer who has not begun that call."""
    by_rank = {rank: report for report, ranks in reports for rank in ranks}
    for report, _ in reports:
        if report and report.awaited_call:
            channel, number, rank = report.awaited_call
            if (peer := by_rank.get(rank)) and peer.calls is not None and peer.calls.get(channel, 0) < number:
                yield report, peer
