"""The table that shows a race's results."""

from collections.abc import Callable, Sequence
from typing import Any

from twinshard.errors import printable
from twinshard.plan.sizes import format_bytes

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "seconds": ("s/step", "{:.3f}".format),
    "seconds_by_round": ("range", lambda rounds: f"{min(rounds):.3f}-{max(rounds):.3f}"),
    "floors": ("x floor", "{:.2f}".format),
    "allocated_bytes": ("allocated", format_bytes),
    "reserved_bytes": ("reserved", format_bytes),
    "num_retries": ("retries", str),
    "link_seconds": ("link s", "{:.3f}".format),
    "inter_host_bytes": ("host sends", format_bytes),
    "last_loss": ("last loss", "{:.5f}".format),
    "blocks": ("blocks", lambda kinds: ", ".join(f"{count} {kind}" for kind, count in kinds.items() if count)),
}


def table(result: dict[str, Any]) -> str:
    contenders, cluster = result["contenders"], result["emulated"]
    lines = [
        f"{result['model']} ({result['num_parameters'] / 1e6:,.0f}M parameters), {result['dtype']}, "
        f"{result['accumulate']} x {result['sequences']} x {result['tokens']} tokens for each rank and step",
        f"{'EMULATED: one of ' if cluster else ''}{result['num_ranks']} ranks, {result['device']}, "
        f"torch {result['torch']}",
    ]
    if cluster:
        lines.append(
            "modelled link: {ranks_per_host} ranks a host; between hosts {host_gbps:g} Gbit/s a host, {host_us:g} us; "
            "within {fabric_gbps:g} Gbit/s a rank, {fabric_us:g} us".format(**cluster)
        )
    if result["options"]:
        lines.append("twinshard's options: " + ", ".join(map("=".join, result["options"].items())))

    cells = {name: _cells(row, contenders.get("floor"), name in result["compared"]) for name, row in contenders.items()}
    keys = [key for key in _COLUMNS if any(row.get(key) for row in cells.values())]
    rows = [[name, *(row.get(key, "") for key in keys)] for name, row in cells.items()]
    lines += ["", *aligned([["", *(_COLUMNS[key][0] for key in keys)], *rows]), ""]

    for ours, speedups in result["speedups"].items():
        if speedups:
            lines.append(f"{ours}'s speed: " + ", ".join(f"{ratio:.2f}x {peer}" for peer, ratio in speedups.items()))
    lines += [f"FAILED: {text}" for text in result["disagreements"]]
    if len(result["compared"]) > 1 and not result["disagreements"]:
        lines.append("losses and gradient norms agree")
    if cluster and result["device"] == "CPU":
        lines.append("FSDP's collectives block on a CPU, so these times say nothing about GPUs")
    return printable("\n".join(lines))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]


def _cells(row: dict[str, Any] | None, floor: dict[str, Any] | None, is_compared: bool) -> dict[str, str]:
    if row is None:
        return {"seconds": "out of memory"}
    values = row | {
        "seconds_by_round": row["seconds_by_round"] if len(row["seconds_by_round"]) > 1 else None,
        "floors": floor and row["seconds"] / floor["seconds"],
        "last_loss": row["losses"][-1] if is_compared else None,
    }
    return {key: show(values[key]) for key, (_, show) in _COLUMNS.items() if values.get(key) is not None}
