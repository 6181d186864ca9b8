"""An Accelerate `Accelerator` that shards what it prepares, where the stock one would wrap it in DDP."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.utils import DynamoBackend, TorchDynamoPlugin
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from twinshard.api import shard
from twinshard.checkpoint import load, save
from twinshard.checkpoint.stand_in import with_full_tensors
from twinshard.checkpoint.state import tied_names, unwrapped
from twinshard.comm.launchers import count_ranks
from twinshard.engine.params.blocks import find_blocks, has_parameters
from twinshard.engine.params.shards import replacements, shard_like
from twinshard.engine.runtime.hooks import ModuleHook, state_of
from twinshard.errors import TwinshardError
from twinshard.hf.arguments import SHARD_OPTIONS
from twinshard.hf.generation import replaced

# The other options describe the trained model alone: its blocks, and how it spends memory.
_SHARED_OPTIONS = ("mesh", "param_dtype", "route", "ranks_per_host", "gather_dtype", "offload")
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_STATE_FOLDER = "sharded"


class Accelerator(accelerate.Accelerator):
    """Takes the stock arguments, and `shard_options` for `twinshard.shard`. `mixed_precision` sets `param_dtype`."""

    shards_evaluated_models = True  # If not, a model that is prepared in evaluation mode stays whole on every rank.

    def __init__(self, *args: Any, shard_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        refuse_other_sharding(kwargs)
        super().__init__(*args, **kwargs)
        self._start_sharding(shard_options)

    @classmethod
    def adopt(cls, accelerator: accelerate.Accelerator, shard_options: Mapping[str, Any] | None) -> None:
        """Turn a stock accelerator into one of these. `Trainer` makes its own, and offers no way to pass one."""
        accelerator.__class__ = cls
        cls._start_sharding(accelerator, shard_options)

    def _start_sharding(self, shard_options: Mapping[str, Any] | None) -> None:
        refuse_other_sharding(vars(self.state))  # `accelerate launch` sets these through the environment
        self.shard_options = dict(shard_options or {})
        if unknown := sorted(self.shard_options.keys() - SHARD_OPTIONS):
            raise TwinshardError(f"shard_options has no {unknown[0]!r}. Choose from: {', '.join(SHARD_OPTIONS)}.")
        num_ranks = count_ranks()
        if num_ranks != self.num_processes:
            raise TwinshardError(
                f"Accelerate sees {self.num_processes} of the {num_ranks} ranks, so all would get the same data. "
                "Without GPUs, pass use_cpu=True in the training arguments, or cpu=True to the Accelerator. "
                "Under srun or mpirun, call start_ranks() from twinshard.api before you make either."
            )

    def shard_model(self, model: nn.Module, *, trained: bool = True) -> None:
        """Shard whatever of the model is still whole, and point the prepared optimizers at the shards."""
        if not has_parameters(model):
            return
        options = self.shard_options
        if is_sharded(model):
            options = options_of(model)
        elif not trained:
            options = {name: options[name] for name in _SHARED_OPTIONS if name in options}
        if (mesh := options.get("mesh")) is not None and mesh.size() != self.num_processes:
            raise TwinshardError(
                f"The mesh has {mesh.size()} ranks, but Accelerate divides the data among {self.num_processes}. "
                "Use a mesh of all ranks here, and a plain loop for tensor parallelism."
            )
        if not is_sharded(model):
            with _frozen(model, unless=trained):  # A model that is only evaluated needs no fp32 master shards.
                shard(model, **{"param_dtype": _DTYPES.get(self.mixed_precision), **options})
        elif _has_whole_parameters(model):
            shard(model, **options)
        for optimizer in self._optimizers:
            follow_shards(optimizer)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if evaluation_mode and not self.shards_evaluated_models and not is_sharded(model):
            return super().prepare_model(model, device_placement, evaluation_mode)
        self.shard_model(model, trained=not evaluation_mode)
        compiler = self.state.dynamo_plugin
        if compiler.backend != DynamoBackend.NO and compiler.use_regional_compilation and is_sharded(model):
            # Accelerate would compile shallow copies of the modules, which the engine never calls.
            for block in find_blocks(model, options_of(model)["blocks"]):
                block.compile(**compiler.to_kwargs())
            compiler = TorchDynamoPlugin(backend="no")
        with replaced(self.state, {"dynamo_plugin": compiler}):
            # Evaluation mode skips DDP, and still applies autocast and compilation.
            return super().prepare_model(model, device_placement=not has_parameters(model), evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        follow_shards(optimizer)
        return super().prepare_optimizer(optimizer, device_placement)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Return the whole weights in the first rank's host memory, and nothing on the others. Call it on all."""
        model = unwrapped(model)
        return with_full_tensors("gather the weights", model, lambda full: full.fetch_all(tied_names(model))) or {}

    def save_state(self, output_dir: str | None = None, safe_serialization: bool = True, **kwargs: Any) -> Any:
        """As stock, with the models and optimizers as one checkpoint in the subfolder "sharded"."""
        with self._checkpointing(save, self._save_model_state_pre_hook):
            folder = super().save_state(output_dir, safe_serialization, **kwargs)
        self.wait_for_everyone()
        return folder

    def load_state(self, input_dir: str | None = None, load_kwargs: dict | None = None, **kwargs: Any) -> None:
        with self._checkpointing(load, self._load_model_state_pre_hook):
            super().load_state(input_dir, load_kwargs, **kwargs)

    @contextmanager
    def _checkpointing(self, action: Callable[..., Any], hooks: Any) -> Iterator[None]:
        """Hide the models and optimizers from the stock code, and act in the first hook, which learns the folder."""
        models, optimizers = vars(self)["_models"], self._optimizers

        def act(*arguments: Any) -> None:
            self._models = models  # for the user's hooks
            together = models[0] if len(models) == 1 else nn.ModuleList(models)
            action(Path(arguments[-1]) / _STATE_FOLDER, together, optimizers or None)

        hooks[_STATE_FOLDER] = act
        hooks.move_to_end(_STATE_FOLDER, last=False)
        try:
            with replaced(self, {"_models": [], "_optimizers": []}):
                yield
        finally:
            del hooks[_STATE_FOLDER]


def refuse_other_sharding(settings: Mapping[str, Any]) -> None:
    others = ("fsdp", "fsdp_plugin", "deepspeed", "deepspeed_plugin", "deepspeed_plugins", "megatron_lm_plugin")
    for name in (*others, "parallelism_config"):
        if settings.get(name):
            raise TwinshardError(
                f"{name} is set, and twinshard takes its place. Remove it from the arguments and from the "
                "`accelerate launch` config, and pass shard_options instead."
            )


def is_sharded(model: nn.Module) -> bool:
    return any(map(ModuleHook.of, model.modules()))


def options_of(model: nn.Module) -> dict[str, Any]:
    """The arguments with which `shard` would repeat a model's sharding."""
    state = state_of(model)
    configs = state.configs()
    options = configs[state.root.module].options
    blocks = [module for module, config in configs.items() if config.is_block] or None
    return {name: getattr(options, name) for name in SHARD_OPTIONS if hasattr(options, name)} | {"blocks": blocks}


def _has_whole_parameters(model: nn.Module) -> bool:
    ignored = {parameter for config in state_of(model).configs().values() for parameter in config.ignored}
    return any(not isinstance(parameter, DTensor) and parameter not in ignored for parameter in model.parameters())


def follow_shards(optimizer: Optimizer) -> None:
    """Move an optimizer, with any state that it has, from whole parameters to the shards that replaced them."""
    for group in optimizer.param_groups:
        for position, old in enumerate(group["params"]):
            new = old
            while new in replacements:
                new = replacements[new]
            group["params"][position] = new
            if old in optimizer.state and isinstance(new, DTensor):
                optimizer.state[new] = {
                    field: _like_shard(field, value, new) for field, value in optimizer.state.pop(old).items()
                }


def _like_shard(field: str, value: Any, parameter: DTensor) -> Any:
    is_whole = type(value) is torch.Tensor and value.shape == parameter.shape and field != "step"
    return shard_like(value, parameter) if is_whole else value


@contextmanager
def _frozen(model: nn.Module, *, unless: bool) -> Iterator[None]:
    flags = [parameter.requires_grad for parameter in model.parameters()]
    if not unless:
        model.requires_grad_(False)
    try:
        yield
    finally:
        for parameter, flag in zip(model.parameters(), flags, strict=True):
            parameter.requires_grad_(flag)
