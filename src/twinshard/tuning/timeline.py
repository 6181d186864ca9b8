"""A simulated step over time: as a picture, and as a trace for Perfetto."""

import json
from pathlib import Path
from typing import Any

from twinshard.errors import printable
from twinshard.plan.memory import live_bytes, static_bytes
from twinshard.tuning.forecast import Forecast

_STREAMS = ("compute", "network", "fabric")
_NUM_CLOSE_BLOCKS = 4
_TITLE_LENGTH = 105  # A long path loses its start.
# The colours of Okabe and Ito, which colour-blind readers can tell apart.
_SPAN_STYLES = {
    "forward": ("forward", "#56B4E9", "black"),
    "backward": ("backward", "#0072B2", "white"),
    "recompute": ("recompute", "#D55E00", "white"),
    "optimizer": ("optimizer", "#000000", "white"),
    "gather": ("gather", "#E69F00", "black"),
    "regather": ("gather in the host", "#F0E442", "black"),
    "local_reduce": ("reduce in the host", "#8FD4B0", "black"),
    "reduce": ("reduce", "#009E73", "white"),
    "average": ("average replicas", "#CC79A7", "black"),
}
_MEMORY_COLOURS = {
    "shards and optimizer": "#555555",
    "buffers": "#BBBBBB",
    "kept weights": "#E69F00",
    "gradients": "#009E73",
    "activations": "#56B4E9",
    "temporaries": "#CC79A7",
}
_MEMORY_GROUPS = {
    "shards": "shards and optimizer",
    "optimizer state": "shards and optimizer",
    "resident weights": "kept weights",
    "host-local copies": "kept weights",
    "held gradients": "gradients",
}


def memory_curve(forecast: Forecast) -> list[tuple[float, dict[str, int]]]:
    """The live bytes by kind, from the start of each piece of compute."""
    workload, plan = forecast.workload, forecast.plan
    first, static = len(workload.groups) - len(plan.blocks), dict.fromkeys(_MEMORY_COLOURS, 0)
    for kind, size in static_bytes(workload, plan).items():
        static[_MEMORY_GROUPS.get(kind, "buffers")] += size
    during = {(live.work, live.block): live for live in live_bytes(workload, plan)}
    curve = []
    for span in forecast.prediction.spans:
        if span.stream == "compute":
            work = "backward" if span.kind == "recompute" else span.kind
            live = during[work, None if span.group is None else span.group - first]
            changing = {
                "gradients": static["gradients"] + live.gradient_bytes,
                "activations": live.activation_bytes,
                "temporaries": live.temporary_bytes,
            }
            curve.append((span.start_seconds, static | changing))
    return curve


def write_trace(forecast: Forecast, path: Path) -> None:
    """In Chrome's trace format, which ui.perfetto.dev opens."""
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "args": {"name": forecast.title}}]
    events += [
        {"ph": "M", "name": "thread_name", "tid": n, "args": {"name": name}} for n, name in enumerate(_STREAMS, 1)
    ]
    for span in forecast.prediction.spans:
        group = "" if span.group is None else forecast.workload.groups[span.group].name
        # Whole microseconds, since Perfetto drops a slice that overlaps the last one by a rounding error.
        start, end = round(span.start_seconds * 1e6), round(span.end_seconds * 1e6)
        slice_ = {"name": f"{span.kind} {group}".strip(), "cat": span.kind, "ts": start, "dur": end - start}
        events.append({"ph": "X", "tid": 1 + _STREAMS.index(span.stream), **slice_})
    events += [
        {"ph": "C", "name": "bytes of", "ts": round(seconds * 1e6), "args": sizes}
        for seconds, sizes in memory_curve(forecast)
    ]
    path.write_text(json.dumps({"traceEvents": [event | {"pid": 1} for event in events], "displayTimeUnit": "ms"}))


def write_picture(forecast: Forecast, path: Path) -> None:
    from matplotlib.figure import Figure  # It is slow to import.

    figure = Figure(figsize=(10, 6), dpi=130, layout="constrained")
    grid = figure.subplot_mosaic("FB;SS;MM", height_ratios=(1, 1, 2.4))
    prediction, end = forecast.prediction, max(span.end_seconds for span in forecast.prediction.spans)
    result = f"{prediction.seconds:.2f} s a step, MFU {forecast.mfu:.0%}" if forecast.fits else "does not fit"
    figure.suptitle(printable(f"{forecast.title}: {result} (simulated)")[-_TITLE_LENGTH:], parse_math=False)
    for work, close_up in (("forward", grid["F"]), ("backward", grid["B"])):
        start, stop = _middle_blocks(forecast, work)
        _draw_streams(close_up, forecast, start, stop, numbered=True)
        close_up.set_title(f"close-up of {work}, with block numbers", loc="left", fontsize=10)
        grid["S"].axvspan(start, stop, fill=False, linewidth=1)
    grid["B"].tick_params(labelleft=False)
    _draw_streams(grid["S"], forecast, 0, end, numbered=False)
    drawn = "the whole step" if forecast.workload.num_micro_batches <= 3 else "the first, one middle and the last pass"
    grid["S"].set_title(drawn, loc="left", fontsize=10)
    _draw_memory(grid["M"], forecast, end)
    for axes in grid.values():
        axes.spines[["top", "right"]].set_visible(False)
    style: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False, "fontsize": 9}
    grid["B"].legend(*grid["S"].get_legend_handles_labels(), **style).set_in_layout(False)
    grid["M"].legend(reverse=True, **style)
    figure.savefig(path)


def _middle_blocks(forecast: Forecast, work: str) -> tuple[float, float]:
    """When a few blocks in the middle of the last pass start and end."""
    groups, spans = forecast.workload.groups, forecast.prediction.spans
    starts = {span.group: span.start_seconds for span in spans if span.kind == work and span.group is not None}
    times = sorted(starts.values())
    first = max((len(times) - _NUM_CLOSE_BLOCKS) // 2, 0)
    chosen = times[first:][:_NUM_CLOSE_BLOCKS]
    return chosen[0], chosen[-1] + getattr(groups[-1], f"{work}_seconds")


def _draw_streams(axes: Any, forecast: Forecast, start: float, stop: float, *, numbered: bool) -> None:
    first = len(forecast.workload.groups) - len(forecast.plan.blocks)
    for kind, (label, colour, ink) in _SPAN_STYLES.items():
        spans = [
            s for s in forecast.prediction.spans if s.kind == kind and s.end_seconds > start and s.start_seconds < stop
        ]
        if not spans:
            continue
        lane = _STREAMS.index(spans[0].stream)
        bars = [(span.start_seconds, span.end_seconds - span.start_seconds) for span in spans]
        edge = {"edgecolor": "white", "linewidth": 0.8 if numbered else 0}
        axes.broken_barh(bars, (lane - 0.42, 0.84), facecolor=colour, label=label, **edge)
        for span in spans if numbered else ():
            left, right = max(span.start_seconds, start), min(span.end_seconds, stop)
            if span.group is not None and span.group >= first and right - left > (stop - start) / 25:
                axes.text((left + right) / 2, lane, span.group - first, ha="center", va="center", fontsize=8, color=ink)
    axes.set_yticks(range(len(_STREAMS)), _STREAMS)
    axes.set(xlim=(start, stop), ylim=(len(_STREAMS) - 0.5, -0.5))
    axes.locator_params("x", nbins=5 if numbered else 9)


def _draw_memory(axes: Any, forecast: Forecast, end: float) -> None:
    curve = memory_curve(forecast)
    curve = [(0, curve[0][1]), *curve, (end, curve[-1][1])]
    unit, unit_bytes = ("GiB", 2**30) if forecast.prediction.peak_bytes > 2**31 else ("MiB", 2**20)
    layers = [[sizes[kind] / unit_bytes for _, sizes in curve] for kind in _MEMORY_COLOURS]
    times = [seconds for seconds, _ in curve]
    axes.stackplot(times, layers, labels=_MEMORY_COLOURS, colors=_MEMORY_COLOURS.values(), step="post", linewidth=0)
    if forecast.budget_bytes < 4 * forecast.prediction.peak_bytes:  # A far larger one would flatten the curve.
        axes.axhline(forecast.budget_bytes / unit_bytes, color="black", linestyle="--", linewidth=1, label="budget")
    axes.set(xlabel="seconds", xlim=(0, end), ylabel=f"{unit} on one GPU")
