"""The options of a benchmark."""

# ruff: noqa: RUF009 (`option` returns a dataclass field)

import os
from dataclasses import dataclass
from pathlib import Path

from twinshard.errors import TwinshardError
from twinshard.fields import PATH, RANKS, SIZE, TEXT, Reader, one_of, option
from twinshard.plan.job import JobConfig
from twinshard.plan.shapes import SHAPES
from twinshard.plan.sizes import parse_budget

CONTENDERS = ("twinshard", "twinshard-fully-shard", "fsdp2", "fsdp2-tuned", "fsdp1", "floor")
USUAL_JOBS = (("llama3-8b", 64), ("llama3-70b", 256))
_USUAL_JOBS_TEXT = " and ".join(f"{model} on {num_ranks}" for model, num_ranks in USUAL_JOBS)
_USUAL_CONTENDERS = tuple(name for name in CONTENDERS if name != "twinshard-fully-shard")
_SOME = f"some of {','.join(CONTENDERS)}"
_NAMES = Reader(lambda text: (*dict.fromkeys(text.replace(" ", "").split(",")),), {*CONTENDERS}.issuperset, _SOME)
_DTYPE = one_of("bfloat16", "float32")


@dataclass(frozen=True, kw_only=True)
class BenchConfig(JobConfig):
    """Race twinshard against FSDP2 and FSDP1 on this hardware, or on one emulated rank of a large job."""

    run: tuple[str, ...] = option(_USUAL_CONTENDERS, _NAMES, f"{_SOME}; default: all but the 2nd", heading="the race")
    model: str | None = option(None, TEXT, f"small, medium, {', '.join(SHAPES)}, or a config, folder or hub name")
    dtype: str | None = option(None, _DTYPE, "of compute; default: bfloat16 on GPUs and when emulating")
    peer_reduce_dtype: str = option("float32", _DTYPE, "of FSDP's reduce-scatter")
    register_buffers: bool = option(False, None, "twinshard registers its buffers with NCCL")
    ranks: int | None = option(None, RANKS, "processes to start; default: every GPU, else 2")
    rounds: int | None = option(None, SIZE, "trials of each contender; default: 3, emulated 1")
    steps: int | None = option(None, SIZE, "timed steps in a trial; default: 4, emulated 2")
    warm_up: int | None = option(None, SIZE, "steps before those; default: 2, with a budget 4")
    json: Path | None = option(None, PATH, "also write the results there")
    emulate: int | bool | None = option(None, RANKS, f"one of N ranks; alone: {_USUAL_JOBS_TEXT}", alone=True)
    fit: str | None = option(None, TEXT, "emulate each one's best settings in this; default: up to 80GiB of a GPU")

    def __post_init__(self) -> None:
        super().__post_init__()
        for size in filter(None, (self.memory_budget, self.fit)):
            parse_budget(size, device_bytes=1)
        if (out := self.json) and (out.is_dir() or not os.access(out if out.exists() else out.parent, os.W_OK)):
            raise TwinshardError(f"--json: cannot write a file at {str(out)!r}. Choose another path.")
        if self.emulate is True and self.model:
            raise TwinshardError("--emulate needs a number of ranks when --model is given.")
        if self.emulate and self.ranks:
            raise TwinshardError("--emulate runs in one process, so leave out --ranks.")
        if self.emulate and self.register_buffers:
            raise TwinshardError("--register-buffers needs NCCL, so it cannot be emulated.")
        if self.fit and not self.emulate:
            raise TwinshardError("--fit needs --emulate. On real ranks, use --recompute, --resident or --memory-budget")
