"""The transformers `Trainer`, and its subclasses in TRL, on a sharded model.

The stock loop runs unchanged. The accelerator shards, and the overrides here save and load without a whole copy.
"""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from twinshard._torch import buffer_table, child_table, parameter_table
from twinshard.checkpoint import find_checkpoints, is_checkpoint, load, on_first_rank, save
from twinshard.checkpoint.configs import active_adapters
from twinshard.checkpoint.saving import idle_ranks
from twinshard.checkpoint.stand_in import with_full_tensors
from twinshard.checkpoint.state import clean_name, unwrapped
from twinshard.errors import TwinshardError
from twinshard.hf.accelerator import Accelerator, follow_shards, is_sharded, options_of, refuse_other_sharding
from twinshard.hf.export import Export

if TYPE_CHECKING:
    _Base: Any = transformers.Trainer
else:
    _Base = object

# These update each element by itself, and understand DTensors.
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adamw_torch_8bit", "adamw_torch_4bit", "sgd", "adagrad", "rmsprop")
_REFUSED = {
    "save_on_each_node": "every rank writes a part of one checkpoint. Put output_dir on a shared file system",
    "enable_jit_checkpoint": "the ranks would start that save at different steps. Use save_steps",
    "use_transformers_continuous_batching": "it does not keep the ranks in step. Use the default generation",
}


class ShardedTrainerMixin(_Base):
    """Put it before a trainer class: `class ShardedSFT(ShardedTrainerMixin, SFTTrainer): ...`.

    Args:
        shard_options: for `twinshard.shard`, if the model is not sharded yet. `bf16` and `fp16` set `param_dtype`.
        export_checkpoints: also write weights for `from_pretrained` into every checkpoint, through the first rank.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(ShardedTrainerMixin)]:
            raise TwinshardError(
                f"{cls.__name__} would never shard. List ShardedTrainerMixin before the trainer class."
            )

    def __init__(
        self,
        *args: Any,
        shard_options: Mapping[str, Any] | None = None,
        export_checkpoints: bool = False,
        **kwargs: Any,
    ) -> None:
        self._shard_options, self._export_checkpoints = shard_options, export_checkpoints
        # With several teachers, TRL has each rank call only those that its rows name, so they must stay whole.
        teachers: Any = kwargs.get("teacher_model", args[1] if len(args) > 1 else None)
        self._has_several_teachers = isinstance(teachers, dict) and len(teachers) > 1
        if self._has_several_teachers and any(
            isinstance(each, nn.Module) and is_sharded(each) for each in teachers.values()
        ):
            raise TwinshardError("Each rank calls only some of several teachers. Pass them unsharded.")
        super().__init__(*args, **kwargs)
        # Sharding comes last, because TRL's constructors go on changing the model after Trainer's has returned.
        self.accelerator.shard_model(self.model)
        if self.optimizer is not None:
            follow_shards(self.optimizer)

    def create_accelerator_and_postprocess(self) -> None:
        _check_arguments(self.args)
        options = self._shard_options
        if self.model is not None and is_sharded(self.model):
            if options:
                raise TwinshardError(
                    "The model is already sharded, so shard_options would be ignored. "
                    "Pass them to twinshard.from_pretrained or twinshard.shard."
                )
            options = options_of(self.model)  # TRL mixes a reference model's shards with these, so they must agree
        super().create_accelerator_and_postprocess()
        Accelerator.adopt(self.accelerator, options)
        self.accelerator.shards_evaluated_models = not self._has_several_teachers

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The whole model may not fit. Sharding moves each rank's part."""

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """DPO runs the model from inside its constructor."""
        self.accelerator.shard_model(self.model)
        return super()._precompute_ref_logps(*args, **kwargs)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """As stock, but `resume_from_checkpoint=True` passes over a checkpoint whose save was cut short."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = on_first_rank(_latest_checkpoint, Path(self.args.output_dir))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write what `from_pretrained` loads, one tensor at a time. Call it on every rank."""
        args, folder = self.args, Path(output_dir or self.args.output_dir)
        for_checkpoint = _internal_call and output_dir is not None
        wanted = self._export_checkpoints or args.save_only_model or args.push_to_hub or active_adapters(self._module)
        if wanted or not for_checkpoint:
            self._export(folder, is_final=not for_checkpoint)
        else:
            on_first_rank(self._save_companions, folder)
        if for_checkpoint and args.save_only_model and args.load_best_model_at_end:
            save(folder, self._checkpointed())
        if args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=args.hub_revision)

    def _export(self, folder: Path, *, is_final: bool) -> None:
        """A checkpoint keeps the master weights, and the final model gets the dtype that it was loaded in."""
        model = self._module
        if active_adapters(model) or isinstance(model, transformers.PreTrainedModel):
            export = Export(folder, self._processor, "loaded" if is_final else "held")
            export.of_model(model, lambda: torch.save(self.args, folder / TRAINING_ARGS_NAME))
        else:  # safetensors refuses two names for one tensor, so tied weights are fetched twice.
            task = f"save to {str(folder)!r}"
            with_full_tensors(task, model, lambda full: self._save(str(folder), full.fetch_all(ties=[])))

    def _save_companions(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if self._processor is not None:
            self._processor.save_pretrained(folder)
        torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save(output_dir, self._checkpointed(), self.optimizer)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, SCHEDULER_NAME))

    def _save_rng_state(self, output_dir: str) -> None:
        """The trainer's state is written next, and must mean that every rank has finished."""
        save_own = super()._save_rng_state
        idle_ranks().run_on_all(f"save the checkpoint {output_dir!r}", lambda: save_own(output_dir))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        self.accelerator.wait_for_everyone()

    # Loading. A checkpoint of the stock Trainer goes through the stock code, and so through a whole copy.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self.accelerator.shard_model(self.model)  # `model_init` may just have made a new one
        if not is_checkpoint(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        elif not (self.is_in_train and _has_optimizer(resume_from_checkpoint)):  # Or the weights load with it.
            load(resume_from_checkpoint, self._checkpointed())

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not is_checkpoint(checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            follow_shards(self.optimizer)
        elif _has_optimizer(checkpoint):
            load(checkpoint, self._checkpointed(), self.optimizer)
            self.lr_scheduler.load_state_dict(torch.load(os.path.join(checkpoint, SCHEDULER_NAME), weights_only=True))

    def _load_best_model(self) -> None:
        if is_checkpoint(self.state.best_model_checkpoint):
            load(self.state.best_model_checkpoint, self._checkpointed())
        else:
            super()._load_best_model()

    @property
    def _module(self) -> Any:
        return unwrapped(self.model)

    @property
    def _processor(self) -> Any:
        if self.processing_class is not None:
            return self.processing_class
        return getattr(self.data_collator, "tokenizer", None)

    def _checkpointed(self) -> nn.Module:
        """As in the stock Trainer, the frozen weights under an adapter stay out of checkpoints."""
        if not active_adapters(self._module):
            return self._module
        groups = self.optimizer.param_groups if self.optimizer is not None else []
        return _trained_part(self._module, {parameter for group in groups for parameter in group["params"]})


class Trainer(ShardedTrainerMixin, transformers.Trainer):
    """`transformers.Trainer` on a sharded model. `ShardedTrainerMixin` describes the added arguments."""


def _check_arguments(args: Any) -> None:
    refuse_other_sharding(vars(args))
    for name, reason in _REFUSED.items():
        if getattr(args, name, False):
            raise TwinshardError(f"{name} cannot be used with twinshard: {reason}.")
    if (optimizer := getattr(args.optim, "value", args.optim)) not in _OPTIMIZERS:
        raise TwinshardError(
            f"optim={optimizer!r} is not known to work on shards. Choose from {', '.join(_OPTIMIZERS)}, "
            "or pass an optimizer that supports DTensors as optimizer_cls_and_kwargs."
        )
    if args.n_gpu > 1:
        raise TwinshardError(
            f"One process sees {args.n_gpu} GPUs, and twinshard needs one for each. "
            f"Start the script with `torchrun --nproc-per-node {args.n_gpu}`."
        )


def _has_optimizer(checkpoint: str) -> bool:
    """`save_only_model` leaves out the optimizer and the scheduler together."""
    return os.path.isfile(os.path.join(checkpoint, SCHEDULER_NAME))


def _latest_checkpoint(folder: Path) -> str:
    if found := find_checkpoints(folder, f"{PREFIX_CHECKPOINT_DIR}-", _has_trainer_state):
        return str(found[max(found)])
    raise TwinshardError(
        f"{str(folder)!r} holds no complete checkpoint. Leave out resume_from_checkpoint to start anew."
    )


def _has_trainer_state(checkpoint: Path) -> bool:
    """The trainer's state is written last, so a checkpoint is complete if that can be read."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes()) is not None
    return False


def _trained_part(model: nn.Module, optimized: set[nn.Parameter]) -> nn.Module:
    """A module that shares the model's buffers and trained parameters, under the same names."""
    part = nn.Module()
    for name, value in model.state_dict(keep_vars=True).items():
        is_parameter = isinstance(value, nn.Parameter)
        if isinstance(value, torch.Tensor) and (not is_parameter or value.requires_grad or value in optimized):
            owner, (*path, key) = part, clean_name(name).split(".")
            for step in path:
                owner = child_table(owner).setdefault(step, nn.Module())
            (parameter_table if is_parameter else buffer_table)(owner)[key] = value
    return part
