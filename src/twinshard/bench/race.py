"""A race: the contenders take turns, round by round, and each turn starts from the same weights and data."""

import math
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from twinshard.api import start_ranks
from twinshard.bench import models
from twinshard.bench.config import Config
from twinshard.bench.contenders import BY_NAME, Batch, Contender, Settings
from twinshard.bench.gauges import peak_memory, release_memory, reset_peaks, timed
from twinshard.comm.groups import collect
from twinshard.engine.params.blocks import find_blocks
from twinshard.errors import TwinshardError
from twinshard.plan.choices import Plan
from twinshard.tuning.models import blank

_TWINSHARD_OPTIONS = ("memory_budget", "route", "reduce_dtype", "gather_dtype", "register_buffers")
_ALPHABET = 64  # so few tokens make the loss fall fast, and a wrong update then shows in it


@dataclass
class Turn:
    plan: Plan
    seconds: list[float]
    losses: list[float]
    gradient_norms: list[float]
    figures: dict[str, float] = field(default_factory=dict)


class Course:
    """What all contenders share: the model's shape, the data and the settings from the command line."""

    def __init__(self, config: Config, model: str | None, device: torch.device) -> None:
        self.config, self.device = config, device
        on_gpu = device.type == "cuda"
        self.name = model or ("medium" if on_gpu else "small")
        self.shape = models.find_shape(self.name)
        self.num_tokens = config.tokens or (2048 if on_gpu else 256)
        text = self.shape.get_text_config()
        most = None if getattr(text, "rope_parameters", None) else getattr(text, "max_position_embeddings", None)
        if most and self.num_tokens > most:
            raise TwinshardError(f"{self.name} has no positions beyond {most}. Pass --tokens {most} or fewer.")
        self.dtype = getattr(torch, config.dtype or ("bfloat16" if on_gpu or config.emulate else "float32"))
        given = {name: value for name in _TWINSHARD_OPTIONS if (value := getattr(config, name))}
        self.options = {name: getattr(torch, value) if "dtype" in name else value for name, value in given.items()}
        sample = self.blank_model()
        blocks = find_blocks(sample)
        self.num_blocks = len(blocks)
        self.num_parameters = sum(parameter.numel() for parameter in sample.parameters())
        self.block_bytes = self.dtype.itemsize * max(
            (sum(p.numel() for p in b.parameters()) for b in blocks), default=0
        )

    def blank_model(self) -> torch.nn.Module:
        return blank(partial(models.causal_model, self.shape), self.device)

    def settings(self, ranks_per_host: int | None) -> Settings:
        config = self.config
        num_resident = self._count("resident", self.num_blocks)
        settings = Settings(
            param_dtype=None if self.dtype == torch.float32 else self.dtype,
            peer_reduce_dtype=getattr(torch, config.peer_reduce_dtype),
            num_recomputed=self._count("recompute", self.num_blocks),
            num_resident=num_resident,
            num_host_local=self._count("host_local", self.num_blocks - num_resident),
            ranks_per_host=ranks_per_host,
            options=self.options,
        )
        num_ranks = dist.get_world_size()
        if ranks_per_host and num_ranks % ranks_per_host:
            raise TwinshardError(f"{num_ranks} ranks do not fill hosts of {ranks_per_host}. Set --ranks-per-host.")
        if settings.num_host_local and not 1 < (ranks_per_host or 1) < num_ranks:
            raise TwinshardError("--host-local needs several hosts with several ranks each. Set --ranks-per-host.")
        return settings

    def batches(self, step: int) -> list[Batch]:
        seed = step * dist.get_world_size() + dist.get_rank()
        torch.manual_seed(seed)  # dropout's too
        size = (self.config.accumulate, self.config.sequences, self.num_tokens)
        tokens = torch.randint(min(_ALPHABET, self.shape.get_text_config().vocab_size), size).to(self.device)
        return [{"input_ids": rows, "labels": rows} for rows in tokens]

    def turn(
        self, name: str, settings: Settings, *, num_warm_up: int, num_steps: int, after_step: Callable[[], object] = int
    ) -> Turn:
        """Build the contender, and time its steps. Nothing of it outlives the turn, so each has the whole device."""
        with closing(BY_NAME[name](self.blank_model(), settings.for_contender(name), self.device)) as contender:
            turn = self._run(contender, num_warm_up, num_steps, after_step)
        del contender
        left_bytes = release_memory(self.device)
        if self.device.type == "cpu" and turn.figures:  # the heap also holds the interpreter and the kernels' caches
            turn.figures["allocated_bytes"] -= left_bytes
        return turn

    def _run(self, contender: Contender, num_warm_up: int, num_steps: int, after_step: Callable[[], object]) -> Turn:
        steps = []
        for step in range(num_warm_up + num_steps):
            if step == num_warm_up:
                reset_peaks(self.device)
            steps.append(timed(partial(contender.step, self.batches(step)), self.device))
            after_step()
        losses, norms = torch.stack([outcome for _, outcome in steps]).T.tolist()
        peaks = peak_memory(partial(contender.step, self.batches(len(steps))), self.device)
        return Turn(contender.plan(), [seconds for seconds, _ in steps[num_warm_up:]], losses, norms, dict(peaks))

    def result(self, turns: Mapping[str, Sequence[Turn]]) -> dict[str, Any]:
        """The results, in the types of JSON. A contender without turns ran out of memory."""
        config, on_gpu = self.config, self.device.type == "cuda"
        rows = {name: _summarize(own) if own else None for name, own in turns.items()}
        seconds = {name: row["seconds"] for name, row in rows.items() if row}
        return {
            "model": self.name,
            "num_parameters": self.num_parameters,
            "num_ranks": dist.get_world_size(),
            "device": torch.cuda.get_device_name(self.device) if on_gpu else "CPU",
            "torch": str(torch.__version__),
            "dtype": str(self.dtype).removeprefix("torch."),
            "tokens": self.num_tokens,
            "sequences": config.sequences,
            "accumulate": config.accumulate,
            "options": {name: str(value) for name, value in self.options.items()},
            "peer_reduce_dtype": config.peer_reduce_dtype,
            "contenders": rows,
            "speedups": {
                ours: {peer: seconds[peer] / seconds[ours] for peer in seconds if peer.startswith("fsdp")}
                for ours in seconds
                if ours.startswith("twinshard")
            },
            "compared": [],
            "disagreements": [],
            "emulated": None,
        }

    def _count(self, option: str, num_available: int) -> int:
        choice = getattr(self.config, option) or 0
        if choice != "all" and choice > num_available:
            flag = option.replace("_", "-")
            raise TwinshardError(f"--{flag} is {choice}, but only {num_available} blocks are available. Pass 'all'.")
        return num_available if choice == "all" else choice


def race(config: Config) -> dict[str, Any]:
    course = Course(config, config.model, start_ranks())
    settings = course.settings(config.ranks_per_host)
    turns: dict[str, list[Turn]] = {name: [] for name in config.run}
    for number in range(config.rounds):
        for name in config.run:
            try:
                turn = course.turn(name, settings, num_warm_up=config.warm_up, num_steps=config.steps)
            except torch.OutOfMemoryError:
                raise TwinshardError(f"{name} ran out of memory. Pass --recompute all, or fewer --tokens.") from None
            everyone = collect(turn.figures, dist.group.WORLD)  # type: ignore[arg-type]
            turn.figures = {key: max(figures[key] for figures in everyone) for key in turn.figures}
            turns[name].append(turn)
            announce(f"round {number + 1} of {config.rounds}: {name} {statistics.median(turn.seconds):.3f} s")

    is_rounded = course.dtype != torch.float32 or config.reduce_dtype or config.peer_reduce_dtype != "float32"
    tolerance = 5e-2 if config.gather_dtype else 1e-2 if is_rounded else 1e-4
    compared = {name: own for name, own in turns.items() if name != "floor"}
    everyone_found = collect(disagreements(compared, tolerance), dist.group.WORLD)  # type: ignore[arg-type]
    return course.result(turns) | {"compared": list(compared), "disagreements": max(everyone_found, key=len)}


def disagreements(turns: Mapping[str, Sequence[Turn]], tolerance: float) -> list[str]:
    """Compare all losses with a peer's, and the first gradient norm, since Adam and clipping hide a wrong scale."""
    found = []
    peer = min(turns, key=lambda name: name.startswith("twinshard"), default="")
    for name, own in turns.items():
        theirs = turns[peer][0]
        for what, pairs, scale in (
            ("loss", [pair for turn in own for pair in zip(turn.losses, theirs.losses, strict=True)], theirs.losses[0]),
            ("gradient norm", [(own[0].gradient_norms[0], theirs.gradient_norms[0])], 5 * theirs.gradient_norms[0]),
        ):
            wrong = [(a, b) for a, b in pairs if not abs(a - b) <= tolerance * scale]
            if wrong:
                found.append(f"{name} has a {what} of {wrong[0][0]:.6g} where {peer} has {wrong[0][1]:.6g}")
    return found


def announce(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, file=sys.stderr, flush=True)


def _summarize(turns: Sequence[Turn]) -> dict[str, Any]:
    by_round, first = [statistics.median(turn.seconds) for turn in turns], turns[0]
    kinds = {
        "recomputed": sum(block.recompute != "nothing" for block in first.plan.blocks),
        **{kind: sum(block.weights == kind for block in first.plan.blocks) for kind in ("resident", "host-local")},
    }
    return {
        "seconds": statistics.median(by_round),
        "seconds_by_round": by_round,
        **{key: statistics.median_high(turn.figures[key] for turn in turns) for key in first.figures},
        "blocks": kinds,
        "losses": [loss if math.isfinite(loss) else None for loss in first.losses],
    }
