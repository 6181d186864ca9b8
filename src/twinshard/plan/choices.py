"""A plan: what each block does with its activations, its weights and its gradients."""

import json
import os
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from twinshard.errors import TwinshardError
from twinshard.limits import read_json

Recompute = Literal["nothing", "cheap", "all"]
Weights = Literal["regather", "host-local", "resident"]
Reduction = Literal["each", "once"]


class BlockPlan(NamedTuple):
    """One block's activation checkpointing, resharding and reduce-scatter under gradient accumulation."""

    recompute: Recompute = "nothing"  # "cheap" is selective checkpointing: it saves the outputs of linear layers.
    weights: Weights = "regather"  # "resident" is FSDP2's `reshard_after_forward=False`.
    reduce: Reduction = "each"  # "once" accumulates the unsharded gradient under `no_sync()`.

    def __str__(self) -> str:
        return f"recompute {self.recompute}, weights {self.weights}, reduce {self.reduce}"


@dataclass(frozen=True)
class Plan:
    """One choice for each block, in the order in which the model registers them.

    A frugal plan gives the blocks' gradients two reduce buffers of one bucket each, and frees the vocabulary's after
    each use. That spares memory, for more waiting and an allocation or two in each pass.
    """

    blocks: tuple[BlockPlan, ...]
    frugal: bool = False

    def __str__(self) -> str:
        lines = []
        for choice in dict.fromkeys(self.blocks):
            numbers = [number for number, block in enumerate(self.blocks) if block == choice]
            runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda x: x[1] - x[0])]
            spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
            lines.append(f"block{'s' * (len(numbers) > 1)} {spans}: {choice}")
        return "\n".join([*lines, *["frugal reduce buffers"] * self.frugal]) or "no blocks"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, for `shard(model, plan=path)`."""
        rows = ",\n".join(f"  {json.dumps(block._asdict())}" for block in self.blocks)
        Path(path).write_text(f'{{"frugal": {json.dumps(self.frugal)}, "blocks": [\n{rows}\n]}}\n')

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        try:
            content = read_json(path)
            return cls(**content | {"blocks": tuple(BlockPlan(**row) for row in content["blocks"])})
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise TwinshardError(
                f"{path} is not a plan ({error}). Write one with twinshard.report(model).plan.save(path)."
            ) from error

    def __post_init__(self) -> None:
        if not isinstance(self.frugal, bool):
            raise TwinshardError(f"A plan's frugal cannot be {self.frugal!r}. Choose true or false.")
        for block in set(map(tuple, self.blocks)):
            for name, value, kind in zip(BlockPlan._fields, block, (Recompute, Weights, Reduction), strict=True):
                if value not in get_args(kind):
                    raise TwinshardError(f"A plan's {name} cannot be {value!r}. Choose from {get_args(kind)}.")
