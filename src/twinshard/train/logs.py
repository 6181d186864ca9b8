"""What a run shows: messages, a progress bar, TensorBoard and the loss plot. Rank 0 alone shows them."""

import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as dist
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from twinshard.errors import printable

_PLAIN_LINE_SECONDS = 5.0


def say(text: str) -> None:
    """Print a line once for the whole job."""
    if dist.get_rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"  # A sample may have characters that the terminal lacks.
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


class Display(ExitStack):
    """A progress bar on a terminal, and a line every few seconds in a log file. Rank 0 has one, in a `with` block."""

    def __init__(self, first_step: int, num_steps: int, tensorboard: Path | None) -> None:
        super().__init__()
        self.num_steps, self.next_line, self.writer = num_steps, 0.0, None
        console = Console()
        self.bar = Progress(
            MofNCompleteColumn(),
            BarColumn(bar_width=None),
            TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=4,
            disable=not console.is_interactive,
        )
        self.task = self.bar.add_task("", total=num_steps, completed=first_step)
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.writer = self.enter_context(SummaryWriter(str(tensorboard), purge_step=first_step + 1))
        if not self.bar.disable:
            self.enter_context(self.bar)

    def show(self, record: dict[str, Any]) -> None:
        step = record["step"]
        summary = (
            f"loss {record['loss']:.3f}  {record['tokens_per_second']:,.0f} tok/s  MFU {record['mfu']:.0%}  "
            f"{record['peak_memory_bytes'] / 2**30:.2f} GiB  wait {record['wait_seconds'] / record['seconds']:.0%}"
        )
        self.bar.update(self.task, completed=step, description=summary)
        if self.bar.disable and (time.monotonic() > self.next_line or step == self.num_steps):
            self.next_line = time.monotonic() + _PLAIN_LINE_SECONDS
            say(f"step {step}/{self.num_steps}  {summary}")
        if "validation_loss" in record:
            say(f"step {step}/{self.num_steps}  validation loss {record['validation_loss']:.3f}")
        if self.writer:
            for name in record.keys() - {"step"}:
                self.writer.add_scalar(name, record[name], step)


def plot_loss(records: Iterable[dict[str, Any]], path: Path) -> None:
    """Draw the training and validation loss by step."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    curves: dict[str, dict[int, float]] = {"loss": {}, "validation_loss": {}}
    for record in records:
        for name in curves.keys() & record.keys():
            curves[name][record["step"]] = record[name]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for curve, style, label in zip(curves.values(), ("-", "o"), ("training", "validation"), strict=True):
        if curve:
            axes.plot(list(curve), list(curve.values()), style, linewidth=1, label=label)
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)
