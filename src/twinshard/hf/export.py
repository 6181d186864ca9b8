"""Writes a folder that transformers or PEFT loads, from a live sharded model or from a checkpoint."""

import functools
import json
import logging
import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from twinshard.checkpoint.collect import FullTensors
from twinshard.checkpoint.configs import active_adapters, describe, is_peft_wrapper
from twinshard.checkpoint.ranks import HostGroup
from twinshard.checkpoint.reader import Reader, SavedValue
from twinshard.checkpoint.saving import idle_ranks
from twinshard.checkpoint.state import missing_names, model_state, some, tied_names, unwrapped
from twinshard.checkpoint.tree import find_model
from twinshard.checkpoint.writer import refuse_url
from twinshard.errors import TwinshardError
from twinshard.hf.conversions import Tensors, converted
from twinshard.hf.files import ADAPTER_WEIGHTS, WEIGHTS, find_file, staged, write_weights
from twinshard.hf.weights import build_empty, stays_fp32

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 5 * 10**9
_PEFT_PREFIX = "base_model.model."
_ADAPTER_CONFIG = "adapter_config.json"


def save_pretrained(
    model: nn.Module,
    directory: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
    max_file_bytes: int = MAX_FILE_BYTES,
) -> None:
    """Write safetensors, config and tokenizer; of a PEFT model, the adapter alone. Call it on every rank.

    Args:
        tokenizer: a tokenizer, or the name or folder of one. By default, that of the model that was loaded.
        dtype: cast the weights to this. By default they are written as they are held.
    """
    ranks, task = idle_ranks(), f"save the model to {os.fspath(directory)!r}"
    module = unwrapped(model)
    state = ranks.run_on_all(task, lambda: model_state(module))
    full = FullTensors(ranks, {name: value for name, value in state.items() if isinstance(value, torch.Tensor)})

    def write() -> None:
        if ranks.rank != 0:
            return full.serve()
        with full:
            refuse_url(directory)
            if (description := describe(module)) is None:
                raise TwinshardError(f"{type(module).__name__} is not a transformers model. Use twinshard.save.")
            first_names = {name: names[0] for names in tied_names(module) for name in names}
            folder = _Export(module, description, full.meta, lambda a, b: first_names.get(a, a) == first_names.get(b))
            folder.write(Path(directory), full.fetch, tokenizer, dtype, max_file_bytes)

    ranks.run_on_all(task, write)


def export(
    checkpoint: str | os.PathLike[str],
    directory: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    config: str | None = None,
    dtype: torch.dtype | None = None,
    max_file_bytes: int = MAX_FILE_BYTES,
) -> None:
    """Write what `save_pretrained` would have, from a checkpoint, in this process alone.

    `config` names the model or folder whose config to use, for a checkpoint that carries none, such as FSDP2's.
    """

    def write() -> None:
        reader = stack.enter_context(Reader(Path(checkpoint)))
        reader.check_sizes()
        model, description = _rebuild(reader, config)
        expected = model.state_dict()
        saved = find_model(reader.tree, expected)[0]
        entries = {
            name: node for name, node in saved.items() if isinstance(node, SavedValue) and node.shape is not None
        }
        meta = {name: torch.empty(node.shape or (), dtype=node.dtype, device="meta") for name, node in entries.items()}
        wrong = missing_names(model, expected, saved)
        wrong += [name for name in meta if name in expected and meta[name].shape != expected[name].shape]
        wrong += [name for name in meta if name not in expected and config is not None]
        if wrong:
            raise TwinshardError(
                f"the checkpoint and the config disagree on {some(wrong)}. Name another with --config."
            )
        folder = _Export(model, description, meta, lambda a, b: reader.same_records(entries[a], entries[b]))
        folder.write(
            Path(directory), lambda name: reader.read_verified(entries[name]), tokenizer, dtype, max_file_bytes
        )

    with ExitStack() as stack:
        HostGroup().run_on_all(f"export {os.fspath(checkpoint)!r}", write)


def _rebuild(reader: Reader, config_name: str | None) -> tuple[Any, dict[str, Any]]:
    """Return the checkpoint's model on the meta device, and its description."""
    description: Any = (reader.manifest or {}).get("pretrained")
    if config_name is not None:
        config = transformers.AutoConfig.from_pretrained(config_name, trust_remote_code=False)
    elif description is None:
        raise TwinshardError(
            "it carries no transformers config. Name the model that it was trained from with --config."
        )
    elif description["config"].get("model_type") not in transformers.CONFIG_MAPPING:
        raise TwinshardError("its model is custom code, which export does not run. Use twinshard.save_pretrained.")
    else:
        config = transformers.CONFIG_MAPPING[description["config"]["model_type"]].from_dict(description["config"])
    model = build_empty(config, None, config_name or description["source"], False)
    if config_name is not None:
        saved = description or {}
        description = {**(describe(model) or {}), "source": config_name, "adapters": saved.get("adapters", {})}
    if description["adapters"]:
        import peft

        name, settings = _only_adapter(description)
        adapter = peft.PeftConfig.from_peft_type(**settings)
        with torch.device("meta"):
            if any(key.startswith(_PEFT_PREFIX) for key in reader.tree["model"]):
                model = peft.get_peft_model(model, adapter, adapter_name=name)
            else:
                model.add_adapter(adapter, name)
    return model, description


def _only_adapter(description: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if len(description["adapters"]) > 1:
        raise TwinshardError(f"{some(description['adapters'])} are all active. Choose one with set_adapter.")
    return next(iter(description["adapters"].items()))


class _Export:
    """Writes one model's folder. `weights` are whole meta tensors, and `model` is used only for its naming rules."""

    def __init__(
        self, model: Any, description: dict[str, Any], weights: Tensors, are_tied: Callable[[str, str], bool]
    ) -> None:
        self.model, self.description, self.is_adapter = model, description, bool(active_adapters(model))
        # transformers restores only the ties that the model declares.
        ties = {} if self.is_adapter else getattr(model, "all_tied_weights_keys", {})
        dropped = {alias for alias, name in ties.items() if {alias, name} <= weights.keys() and are_tied(alias, name)}
        dropped.update(getattr(model, "_keys_to_ignore_on_save", None) or ())
        self.weights = {name: tensor for name, tensor in weights.items() if name not in dropped}

    def write(
        self,
        directory: Path,
        fetch: Callable[[str], torch.Tensor],
        tokenizer: Any,
        dtype: torch.dtype | None,
        max_file_bytes: int,
    ) -> None:
        if not self.is_adapter and (directory / _ADAPTER_CONFIG).exists():
            raise TwinshardError("the folder holds an adapter, which transformers would apply on top. Choose another.")
        convert = self._adapter_of if self.is_adapter else functools.partial(revert_weight_conversion, self.model)
        stored = convert(dict(self.weights))
        meta = {key: tensor.to(self._dtype_of(key, tensor, dtype)) for key, tensor in stored.items()}
        with staged(directory) as stage:
            self._write_tokenizer(stage, tokenizer, has_one=(directory / "tokenizer_config.json").exists())
            self._write_configs(stage, dtype or self._widest_dtype())
            write_weights(
                stage,
                meta,
                converted(convert, self.weights, stored, fetch),
                filename=ADAPTER_WEIGHTS if self.is_adapter else WEIGHTS,
                max_file_bytes=math.inf if self.is_adapter else max_file_bytes,  # PEFT reads one file
            )

    def _dtype_of(self, key: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
        is_buffer = key in self._buffer_names
        if dtype is None or is_buffer or not tensor.is_floating_point() or stays_fp32(self.model, key, dtype):
            return tensor.dtype
        return dtype

    def _widest_dtype(self) -> torch.dtype:
        """Return the dtype in which transformers loads the matrices without loss."""
        matrices = {name: w for name, w in self.weights.items() if w.is_floating_point() and w.ndim > 1}
        exempt = {name for name in matrices if stays_fp32(self.model, name, torch.bfloat16)} | self._buffer_names
        dtypes = {weight.dtype for name, weight in matrices.items() if name not in exempt}
        return functools.reduce(torch.promote_types, dtypes or [torch.float32])

    @functools.cached_property
    def _buffer_names(self) -> set[str]:
        return {name for name, _ in self.model.named_buffers()}

    def _adapter_of(self, weights: Tensors) -> Tensors:
        import peft

        name, _ = _only_adapter(self.description)
        if not self.model.peft_config[name].is_prompt_learning:
            chosen = peft.get_peft_model_state_dict(self.model, weights, adapter_name=name)
            if chosen and set(map(id, chosen.values())) <= set(map(id, weights.values())):
                prefix = "" if is_peft_wrapper(self.model) else _PEFT_PREFIX
                return {prefix + key: tensor for key, tensor in chosen.items()}
        raise TwinshardError(
            "PEFT computes what it saves for this kind of adapter. Call its save_pretrained inside twinshard.gathered."
        )

    def _write_configs(self, stage: Path, dtype: torch.dtype) -> None:
        if self.is_adapter:
            files = {_ADAPTER_CONFIG: {**_only_adapter(self.description)[1], "inference_mode": True}}
        else:
            config = _with_dtype({**self.description["config"], "dtype": None}, str(dtype).removeprefix("torch."))
            files = {"config.json": config, "generation_config.json": self.description["generation_config"]}
            if self.model.is_remote_code():
                custom_object_save(self.model, stage, config=config)
        for name, contents in files.items():
            if contents is not None:
                (stage / name).write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n")

    def _write_tokenizer(self, stage: Path, tokenizer: Any, *, has_one: bool) -> None:
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = _load_tokenizer(os.fspath(tokenizer))
        elif tokenizer is None and not has_one and (source := self.description["source"]):
            try:
                is_trusted = self.model.is_remote_code()  # the user has run this source's code already
                original = transformers.AutoConfig.from_pretrained(source, trust_remote_code=is_trusted)
                if original.get_text_config().vocab_size != self.model.config.get_text_config().vocab_size:
                    raise TwinshardError("the vocabulary has changed.")
                tokenizer = _load_tokenizer(source, is_trusted) if _has_tokenizer(source) else None
            except Exception as error:  # weights without a tokenizer are better than no weights
                logger.warning("The tokenizer of %r is left out: %s Pass one to include it.", source, error)
        if tokenizer is not None:
            tokenizer.save_pretrained(stage)


def _has_tokenizer(name: str) -> bool:
    return any(find_file(name, file) for file in ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt"))


def _load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    if not _has_tokenizer(name):  # from a bare config, transformers would make a tokenizer that knows no words
        raise TwinshardError(f"{name!r} holds no tokenizer.")
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Set the dtype of a config and of those inside it."""
    inner = {key: _with_dtype(value, dtype) for key, value in config.items() if isinstance(value, dict)}
    return {**config, **inner, **({"dtype": dtype} if "dtype" in config else {})}
