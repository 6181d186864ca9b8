"""The options of a sharded module, checked once, before anything is changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self, get_args

import torch
from torch.distributed.device_mesh import DeviceMesh

from twinshard.errors import TwinshardError
from twinshard.plan.choices import BlockPlan, Plan
from twinshard.plan.routes import RouteName
from twinshard.plan.sizes import Budget, parse_budget

BlockChoice = bool | int | Sequence[int] | None
_WAYS_TO_A_PLAN = (("memory_budget",), ("plan",), ("recompute", "resident"))


@dataclass(frozen=True, kw_only=True)
class Options:
    """`twinshard.shard` describes them. The last three are FSDP2's, and can differ from module to module."""

    mesh: DeviceMesh
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    gather_dtype: torch.dtype | None = None
    memory_budget: Budget | None = None
    recompute: BlockChoice = None
    resident: BlockChoice = None
    plan: Plan | None = None
    route: RouteName = "auto"
    ranks_per_host: int | None = None
    offload: bool = False
    register_buffers: bool = False
    output_dtype: torch.dtype | None = None
    cast_inputs: bool = True
    reshard_after_forward: bool | int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, DeviceMesh) or self.mesh.ndim > 2 or self.mesh.device_type not in ("cpu", "cuda"):
            raise TwinshardError(
                f"mesh cannot be {self.mesh!r}. Pass a CUDA or CPU DeviceMesh of the data-parallel ranks alone: "
                "one dimension, or (replicate, shard)."
            )
        for name in ("param_dtype", "reduce_dtype", "output_dtype"):
            dtype = getattr(self, name)
            if dtype not in (None, torch.bfloat16, torch.float16, torch.float32, torch.float64):
                raise TwinshardError(f"{name} cannot be {dtype!r}. Pass a dtype such as torch.bfloat16.")
        if self.gather_dtype not in (None, torch.float8_e4m3fn):
            raise TwinshardError(f"gather_dtype cannot be {self.gather_dtype!r}. Pass torch.float8_e4m3fn or None.")
        if self.route not in get_args(RouteName):
            raise TwinshardError(f"route cannot be {self.route!r}. Choose from {get_args(RouteName)}.")
        if self.ranks_per_host is not None and (self.ranks_per_host < 1 or self.mesh.shape[-1] % self.ranks_per_host):
            raise TwinshardError(
                f"ranks_per_host={self.ranks_per_host} does not divide {self.mesh.shape[-1]} ranks. Pass one that does."
            )
        if self.memory_budget is not None:
            parse_budget(self.memory_budget, device_bytes=1)
        if len(_ways_to_a_plan(vars(self))) > 1:
            raise TwinshardError(
                "memory_budget, plan, and recompute with resident are three ways to choose one plan. Pass only one."
            )

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def updated(self, given: Mapping[str, Any]) -> Self:
        """These options with the `given` ones in their place. Another way to choose the plan replaces the earlier."""
        ways = _ways_to_a_plan(given)
        dropped = [name for way in _WAYS_TO_A_PLAN if ways and way not in ways for name in way]
        return replace(self, **{**dict.fromkeys(dropped), **given})

    def describe(self) -> list[str]:
        """What must be the same on all ranks."""
        return [f"{field.name}={getattr(self, field.name)!r}" for field in fields(self) if field.name != "mesh"]

    def plan_for(self, num_blocks: int) -> Plan:
        if self.plan is not None:
            if len(self.plan.blocks) != num_blocks:
                raise TwinshardError(
                    f"The plan has {len(self.plan.blocks)} blocks and the model {num_blocks}. "
                    "Pass a plan that was made for this model."
                )
            return self.plan
        recomputed, resident = (
            _choose("recompute", self.recompute, num_blocks),
            _choose("resident", self.resident, num_blocks),
        )
        return Plan(
            tuple(
                BlockPlan(
                    "all" if number in recomputed else "nothing", "resident" if number in resident else "regather"
                )
                for number in range(num_blocks)
            )
        )


def _ways_to_a_plan(options: Mapping[str, Any]) -> list[tuple[str, ...]]:
    return [way for way in _WAYS_TO_A_PLAN if any(options.get(name) is not None for name in way)]


def _choose(name: str, choice: BlockChoice, num_blocks: int) -> Sequence[int]:
    """A count means the first blocks: their activations live longest, and their weights are the first to be evicted."""
    if choice is None or isinstance(choice, bool):
        return range(num_blocks if choice else 0)
    if isinstance(choice, int) and 0 <= choice <= num_blocks:
        return range(choice)
    if isinstance(choice, Sequence) and all(number in range(num_blocks) for number in choice):
        return choice
    raise TwinshardError(
        f"{name} cannot be {choice!r}: the model has {num_blocks} blocks. "
        "Pass True, a count, or a list of block numbers."
    )
