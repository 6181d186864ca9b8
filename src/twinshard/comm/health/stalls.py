"""What stalled ranks say about themselves, and what follows from it. Time is never evidence.

The reports are taken at different moments. Both proofs hold regardless, because logs and counts only grow.
"""

from collections import defaultdict
from typing import NamedTuple

REMEDY = "Every rank must build the same model, run the same blocks in the same order, and take as many batches."


class Report(NamedTuple):
    """What one rank knows of itself at one moment of a stall."""

    place: str  # the line of the user's code that the rank is in
    num_entries: int  # in its collective log
    recent: list[str]  # the last of those entries
    awaited_entry: int  # its host cannot go on until every rank has made this entry, or else 0
    issued: dict[str, int]  # in that case, how many collectives it has issued on each of its Gloo groups
    awaited_collectives: list[tuple[str, int]]  # its host cannot go on until one of these ends, by group and number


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
    waiting = [report for report in known if report.awaited_entry]
    if any(_block_each_other(ahead, behind) for behind in known if behind.awaited_collectives for ahead in waiting):
        return f"The ranks are waiting for each other:\n{describe(reports)}\n{REMEDY}"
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


def _block_each_other(ahead: Report, behind: Report) -> bool:
    return behind.num_entries < ahead.awaited_entry and all(
        ahead.issued.get(group, number) < number for group, number in behind.awaited_collectives
    )
