"""The contenders: each shards the same model in its own way, and then runs the same stock training loop."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import twinshard
from twinshard._torch import dismantle_fsdp1
from twinshard.bench import gloo, models
from twinshard.comm.groups import default_mesh
from twinshard.engine.params.blocks import find_blocks
from twinshard.plan.choices import BlockPlan, Plan
from twinshard.plan.job import BlockCounts

Inputs = Mapping[str, torch.Tensor]

WITH_HOST_LOCAL_COPIES = ("twinshard", "twinshard-fully-shard", "fsdp2-tuned")
_LEARNING_RATE = 1e-4


@dataclass(frozen=True, kw_only=True)
class Settings(BlockCounts):
    """How a contender shards the model."""

    param_dtype: torch.dtype | None = None
    peer_reduce_dtype: torch.dtype = torch.float32
    ranks_per_host: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # These go to `twinshard.shard`.

    def for_contender(self, name: str) -> Self:
        """Without what the contender has no use for."""
        if name == "twinshard":
            plans_itself = "memory_budget" in self.options
            return replace(self, num_recomputed=0, num_resident=0, num_host_local=0) if plans_itself else self
        if name == "floor":
            return replace(self, num_resident=0, num_host_local=0, options={})
        return replace(self, num_host_local=self.num_host_local * (name in WITH_HOST_LOCAL_COPIES), options={})


class Contender:
    """Owns a model and its optimizer, from `shard` until `close`. This base class leaves the model unsharded.

    A model on the meta device gets the same weights from every contender.
    """

    def __init__(self, model: nn.Module, settings: Settings, device: torch.device) -> None:
        self.model: Any = model
        self.settings, self.device = settings, device
        self.is_blank = next(model.parameters()).is_meta
        blocks = find_blocks(model)
        self.choices: dict[Any, BlockPlan] = dict(zip(blocks, settings.plan(len(blocks)).blocks, strict=True))
        self.shard()
        self.trained = self.find_trained()
        self.optimizer = torch.optim.AdamW(self.trained, _LEARNING_RATE, fused=True)

    def step(self, batches: Sequence[Inputs]) -> torch.Tensor:
        """One optimizer step. Return the last loss and the gradient norm, without waiting for a GPU."""
        for batch in batches:
            self.begin_micro_batch(is_last=batch is batches[-1])
            loss = self.model(**batch).loss
            (loss / len(batches)).backward()
        norm = self.clip()
        self.optimizer.step()
        self.model.zero_grad()
        return torch.stack([loss.detach().float(), (norm.full_tensor() if isinstance(norm, DTensor) else norm).float()])

    def shard(self) -> None:
        self.checkpoint_blocks()
        for name, parameter in self.model.named_parameters():
            if parameter.is_meta:
                models.fill_whole(parameter, models.weights(name, parameter.shape, self.device))

    def find_trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def begin_micro_batch(self, *, is_last: bool) -> None:
        pass

    def clip(self) -> torch.Tensor:
        return nn.utils.clip_grad_norm_(self.trained, 1.0, foreach=True)

    def plan(self) -> Plan:
        return Plan(tuple(self.choices.values()))

    def close(self) -> None:
        """Let the collector free the model, even after a step has failed."""

    def checkpoint_blocks(self) -> None:
        """Inside the blocks' hooks, so that FSDP gathers nothing for the recomputation."""
        for block, choice in self.choices.items():
            if choice.recompute == "all":
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)


class Floor(Contender):
    """All of the compute and one rank's share of the optimizer, with nothing to send.

    So that any model fits on one device, the blocks share their weights' memory, and gradients are dropped at once.
    """

    def shard(self) -> None:
        self.checkpoint_blocks()
        roles = {parameter: name for block in self.choices for name, parameter in block.named_parameters()}
        values: dict[object, torch.Tensor] = {}
        for name, parameter in self.model.named_parameters():
            key = (roles.pop(parameter, name), parameter.shape)
            if key not in values:
                values[key] = models.weights(name, parameter.shape, self.device).to(self.settings.param_dtype)
            models.fill_whole(parameter, values[key])
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))

    def find_trained(self) -> list[nn.Parameter]:
        numel = sum(parameter.numel() for parameter in super().find_trained()) // dist.get_world_size()
        share = nn.Parameter(torch.zeros(numel, device=self.device))
        share.grad = torch.rand_like(share)
        return [share]


class Twinshard(Contender):
    """`twinshard.shard`, with a plan by hand or a memory budget."""

    def shard(self) -> None:
        settings, plan = self.settings, super().plan()
        twinshard.shard(
            self.model,
            param_dtype=settings.param_dtype,
            plan=plan if set(plan.blocks) - {BlockPlan()} else None,
            ranks_per_host=settings.ranks_per_host,
            initialize=False,
            **settings.options,
        )
        if self.is_blank:
            models.fill_shards(self.model, self.device)

    def plan(self) -> Plan:
        return twinshard.report(self.model).plan  # A memory budget chooses its own plan.


class Fsdp2(Contender):
    """A unit for each block, and one each for an embedding and a head that are not tied."""

    fully_shard: Any = staticmethod(fsdp.fully_shard)

    def shard(self) -> None:
        self.checkpoint_blocks()
        settings, model = self.settings, self.model
        policy = fsdp.MixedPrecisionPolicy(settings.param_dtype, settings.peer_reduce_dtype)
        common = {"mesh": default_mesh(), "mp_policy": policy}
        reshard = {"regather": True, "host-local": settings.ranks_per_host, "resident": False}
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        embedding, head = (
            [module] if module is not None and uses[module.weight] == 1 else []
            for module in (model.get_input_embeddings(), model.get_output_embeddings())
        )
        self.units = [*embedding, *self.choices, *head]
        for unit in self.units:
            weights = self.choices[unit].weights if unit in self.choices else "resident" if unit in head else "regather"
            self.fully_shard(unit, reshard_after_forward=reshard[weights], **common)
        self.fully_shard(model, **common)
        if self.is_blank:
            models.fill_shards(model, self.device)


class TwinshardFullyShard(Fsdp2):
    """Stock FSDP2's script, with one import changed."""

    fully_shard = staticmethod(twinshard.fully_shard)


class TunedFsdp2(Fsdp2):
    """It prefetches in forward too, keeps resident weights across micro-batches, and on Gloo has better transfers."""

    def shard(self) -> None:
        super().shard()
        for unit, following in pairwise(self.units):
            unit.set_modules_to_forward_prefetch([following])
        if self.device.type == "cpu" and "cpu:gloo" in dist.get_backend_config():
            for unit in (self.model, *self.units):
                unit.set_custom_all_gather(gloo.InPlaceGather())
                unit.set_custom_reduce_scatter(gloo.InPlaceReduce())

    def begin_micro_batch(self, *, is_last: bool) -> None:
        for block, choice in self.choices.items():
            if choice.weights == "resident":
                block.set_reshard_after_backward(is_last, recurse=False)


class Fsdp1(Contender):
    """`FullyShardedDataParallel`, with one FSDP unit for each block."""

    def shard(self) -> None:
        self.checkpoint_blocks()
        settings = self.settings
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}

        def fill(module: nn.Module) -> None:
            for parameter in module.parameters(recurse=False):
                if parameter.is_meta:
                    models.fill_whole(parameter, models.weights(names[id(parameter)], parameter.shape, self.device))

        def wrap(module: nn.Module) -> bool | dict[str, Any]:
            if module in self.choices and self.choices[module].weights == "resident":
                return {"sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP}
            return module in self.choices

        with warnings.catch_warnings(action="ignore"):  # It warns of its deprecation, and of a single rank.
            self.model = fsdp.FullyShardedDataParallel(
                self.model,
                auto_wrap_policy=CustomPolicy(wrap),
                mixed_precision=fsdp.MixedPrecision(settings.param_dtype, settings.peer_reduce_dtype),
                param_init_fn=fill,
                device_id=self.device,
                forward_prefetch=True,
                use_orig_params=True,
            )

    def clip(self) -> torch.Tensor:
        return self.model.clip_grad_norm_(1.0)

    def close(self) -> None:
        dismantle_fsdp1(self.model)


BY_NAME: dict[str, Callable[[nn.Module, Settings, torch.device], Contender]] = {
    "twinshard": Twinshard,
    "twinshard-fully-shard": TwinshardFullyShard,
    "fsdp2": Fsdp2,
    "fsdp2-tuned": TunedFsdp2,
    "fsdp1": Fsdp1,
    "floor": Floor,
    "unsharded": Contender,
}
