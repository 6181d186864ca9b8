"""A race: the contenders take turns, round by round, and each trial starts from the same weights and data."""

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
from twinshard.bench.config import BenchConfig
from twinshard.bench.contenders import BY_NAME, Contender, Inputs, Settings
from twinshard.bench.gauges import peak_memory, release_memory, reset_peaks, timed
from twinshard.comm.groups import collect
from twinshard.engine.params.blocks import find_blocks
from twinshard.errors import TwinshardError
from twinshard.launch import check_num_ranks
from twinshard.plan.choices import Plan
from twinshard.tuning.configs import explained, find_shape
from twinshard.tuning.models import blank

_TWINSHARD_OPTIONS = ("memory_budget", "route", "reduce_dtype", "gather_dtype", "register_buffers")
_ALPHABET = 64  # With so few tokens the loss falls fast, and a wrong update then shows in it.


@dataclass
class Trial:
    """What one contender measured, from its first step to its last. `figures` holds memory and traffic."""

    plan: Plan
    seconds: list[float]
    losses: list[float]
    gradient_norms: list[float]
    figures: dict[str, float] = field(default_factory=dict)


class Benchmark:
    """What all contenders share: the model's shape, the data and the number of steps."""

    def __init__(self, config: BenchConfig, model: str | None, device: torch.device) -> None:
        self.config, self.device = config, device
        on_gpu = device.type == "cuda"
        self.num_rounds = config.rounds or (1 if config.emulate else 3)
        self.num_steps = config.steps or (2 if config.emulate else 4)
        # A budget measures two steps, and the third allocates for the plan that it chose.
        self.num_warm_up = config.warm_up or (4 if config.memory_budget else 2)
        self.name = model or ("medium" if on_gpu else "small")
        self.shape = find_shape(self.name)
        self.num_tokens = config.tokens or (2048 if on_gpu else 256)
        text = self.shape.get_text_config()
        most = None if getattr(text, "rope_parameters", None) else getattr(text, "max_position_embeddings", None)
        if most and self.num_tokens > most:
            raise TwinshardError(f"{self.name} has no positions beyond {most}. Pass --tokens {most} or fewer.")
        self.dtype = getattr(torch, config.dtype or ("bfloat16" if on_gpu or config.emulate else "float32"))
        given = {name: value for name in _TWINSHARD_OPTIONS if (value := getattr(config, name))}
        self.options = {name: getattr(torch, value) if "dtype" in name else value for name, value in given.items()}
        with explained(f"build the model {self.name}"):
            sample = self.blank_model()
        blocks = find_blocks(sample)
        self.num_blocks = len(blocks)
        self.num_parameters = sum(parameter.numel() for parameter in sample.parameters())
        sizes = [sum(parameter.numel() for parameter in block.parameters()) for block in blocks]
        self.block_bytes = self.dtype.itemsize * max(sizes, default=0)

    def blank_model(self) -> torch.nn.Module:
        return blank(partial(models.causal_model, self.shape), self.device)

    def settings(self, ranks_per_host: int | None) -> Settings:
        settings = Settings(
            **vars(self.config.block_counts(self.num_blocks)),
            param_dtype=None if self.dtype == torch.float32 else self.dtype,
            peer_reduce_dtype=getattr(torch, self.config.peer_reduce_dtype),
            ranks_per_host=ranks_per_host,
            options=self.options,
        )
        num_ranks = dist.get_world_size()
        if ranks_per_host and num_ranks % ranks_per_host:
            raise TwinshardError(f"{num_ranks} ranks do not fill hosts of {ranks_per_host}. Set --ranks-per-host.")
        if settings.num_host_local and not 1 < (ranks_per_host or 1) < num_ranks:
            raise TwinshardError("--host-local needs several hosts with several ranks each. Set --ranks-per-host.")
        return settings

    def batches(self, step: int) -> list[Inputs]:
        seed = step * dist.get_world_size() + dist.get_rank()
        torch.manual_seed(seed)  # This seeds dropout too.
        size = (self.config.accumulate, self.config.sequences, self.num_tokens)
        tokens = torch.randint(min(_ALPHABET, self.shape.get_text_config().vocab_size), size).to(self.device)
        return [{"input_ids": rows, "labels": rows} for rows in tokens]

    def trial(self, name: str, settings: Settings, is_brief: bool = False, *, after_step: Callable = int) -> Trial:
        """Build the contender, and time its steps. Nothing of it outlives the trial, so each has the whole device.

        A brief trial takes just enough steps to measure memory.
        """
        num_warm_up, num_steps = (1, 1) if is_brief else (self.num_warm_up, self.num_steps)
        with closing(BY_NAME[name](self.blank_model(), settings.for_contender(name), self.device)) as contender:
            trial = self._run(contender, num_warm_up, num_steps, after_step)
        del contender
        left_bytes = release_memory(self.device)
        if self.device.type == "cpu" and trial.figures:  # The heap also holds the interpreter and its caches.
            trial.figures["allocated_bytes"] -= left_bytes
        return trial

    def _run(self, contender: Contender, num_warm_up: int, num_steps: int, after_step: Callable[[], object]) -> Trial:
        steps = []
        for step in range(num_warm_up + num_steps):
            if step == num_warm_up:
                reset_peaks(self.device)
            steps.append(timed(partial(contender.step, self.batches(step)), self.device))
            after_step()
        losses, norms = torch.stack([outcome for _, outcome in steps]).T.tolist()
        peaks = peak_memory(partial(contender.step, self.batches(len(steps))), self.device)
        return Trial(contender.plan(), [seconds for seconds, _ in steps[num_warm_up:]], losses, norms, dict(peaks))

    def result(self, trials: Mapping[str, Sequence[Trial]]) -> dict[str, Any]:
        """The results, in the types of JSON. A contender without trials ran out of memory."""
        config, on_gpu = self.config, self.device.type == "cuda"
        rows = {name: _summarize(own) if own else None for name, own in trials.items()}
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


def race(config: BenchConfig) -> dict[str, Any]:
    """Race on the real ranks, and compare the contenders' losses. Every rank gets the result."""
    bench = Benchmark(config, config.model, start_ranks())
    check_num_ranks(config.ranks, dist.get_world_size())
    settings = bench.settings(config.ranks_per_host)
    trials: dict[str, list[Trial]] = {name: [] for name in config.run}
    for number in range(bench.num_rounds):
        for name in config.run:
            try:
                trial = bench.trial(name, settings)
            except torch.OutOfMemoryError:
                raise TwinshardError(f"{name} ran out of memory. Pass --recompute all, or fewer --tokens.") from None
            everyone = collect(trial.figures, dist.group.WORLD)  # type: ignore[arg-type]
            trial.figures = {key: max(figures[key] for figures in everyone) for key in trial.figures}
            trials[name].append(trial)
            announce(f"round {number + 1} of {bench.num_rounds}: {name} {statistics.median(trial.seconds):.3f} s")

    is_rounded = bench.dtype != torch.float32 or config.reduce_dtype or config.peer_reduce_dtype != "float32"
    tolerance = 5e-2 if config.gather_dtype else 1e-2 if is_rounded else 1e-4
    compared = {name: own for name, own in trials.items() if name != "floor"}
    everyone_found = collect(disagreements(compared, tolerance), dist.group.WORLD)  # type: ignore[arg-type]
    return bench.result(trials) | {"compared": list(compared), "disagreements": max(everyone_found, key=len)}


def disagreements(trials: Mapping[str, Sequence[Trial]], tolerance: float) -> list[str]:
    """Compare all losses with a peer's, and the first gradient norm, since Adam and clipping hide a wrong scale."""
    found = []
    peer = min(trials, key=lambda name: name.startswith("twinshard"), default="")
    for name, own in trials.items():
        theirs = trials[peer][0]
        for what, pairs, scale in (
            (
                "loss",
                [pair for trial in own for pair in zip(trial.losses, theirs.losses, strict=True)],
                theirs.losses[0],
            ),
            ("gradient norm", [(own[0].gradient_norms[0], theirs.gradient_norms[0])], 5 * theirs.gradient_norms[0]),
        ):
            wrong = [(a, b) for a, b in pairs if not abs(a - b) <= tolerance * scale]
            if wrong:
                found.append(f"{name} has a {what} of {wrong[0][0]:.6g} where {peer} has {wrong[0][1]:.6g}")
    return found


def announce(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, file=sys.stderr, flush=True)


def _summarize(trials: Sequence[Trial]) -> dict[str, Any]:
    by_round, first = [statistics.median(trial.seconds) for trial in trials], trials[0]
    kinds = {
        "recomputed": sum(block.recompute != "nothing" for block in first.plan.blocks),
        **{kind: sum(block.weights == kind for block in first.plan.blocks) for kind in ("resident", "host-local")},
    }
    return {
        "seconds": statistics.median(by_round),
        "seconds_by_round": by_round,
        **{key: statistics.median_high(trial.figures[key] for trial in trials) for key in first.figures},
        "blocks": kinds,
        "losses": [loss if math.isfinite(loss) else None for loss in first.losses],
    }
