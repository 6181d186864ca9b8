"""Writes a folder that transformers or PEFT loads, from a live sharded model or from a checkpoint."""

import functools
import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from twinshard.api import gathered
from twinshard.checkpoint.collect import FullTensors
from twinshard.checkpoint.configs import active_adapters, describe
from twinshard.checkpoint.ranks import HostGroup
from twinshard.checkpoint.reader import Reader, SavedValue
from twinshard.checkpoint.stand_in import meeting, with_full_tensors
from twinshard.checkpoint.state import missing_names, running_state, some, tied_names, unwrapped
from twinshard.checkpoint.tree import find_model
from twinshard.checkpoint.writer import refuse_url
from twinshard.engine.params.precision import kept_by_transformers
from twinshard.errors import TwinshardError
from twinshard.hf.adapters import runs_the_model_to_save, write_adapters
from twinshard.hf.companions import write_companions
from twinshard.hf.conversions import Tensors, converted
from twinshard.hf.files import write_weights
from twinshard.hf.folder import staged
from twinshard.hf.weights import build_empty

MAX_FILE_BYTES = 5 * 10**9


def save_pretrained(
    model: nn.Module,
    directory: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
    max_file_bytes: int = MAX_FILE_BYTES,
) -> None:
    """Write safetensors, config, tokenizer and processor; of a PEFT model, its adapters alone. Call it on every rank.

    Args:
        tokenizer: a tokenizer or processor, or the name or folder of one. By default, that of the loaded model.
        dtype: cast the weights to this. By default they get the dtype of the files that the model was loaded from,
            unless that is wider. Adapters, and models that were not loaded, are written as they are held.
    """
    Export(directory, tokenizer, dtype or "source", max_file_bytes).of_model(unwrapped(model))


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
        found = {name: node for name, node in saved.items() if isinstance(node, SavedValue) and node.shape is not None}
        meta = {name: torch.empty(node.shape or (), dtype=node.dtype, device="meta") for name, node in found.items()}
        wrong = missing_names(model, expected, saved)
        wrong += [name for name in meta if name in expected and meta[name].shape != expected[name].shape]
        wrong += [name for name in meta if name not in expected and config is not None]
        if wrong:
            raise TwinshardError(
                f"the checkpoint and the config disagree on {some(wrong)}. Name another with --config."
            )
        if description["adapters"]:  # A checkpoint may hold the weights of adapters that it does not describe.
            meta = {name: tensor for name, tensor in meta.items() if name in expected}
        Export(directory, tokenizer, dtype or "source", max_file_bytes, companions="replace").write(
            model,
            description,
            meta,
            lambda name: reader.read_verified(found[name]),
            lambda first, second: reader.same_records(found[first], found[second]),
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
    model = build_empty(config, None, config_name or description["source"], {"trust_remote_code": False})
    if config_name is not None:
        adapters = {key: value for key, value in (description or {}).items() if key.endswith("adapters")}
        description = {**(describe(model) or {}), "source": config_name, **adapters}
    is_wrapped = any(str(key).startswith("base_model.") for key in reader.tree.get("model", ()))
    for name, settings in description["adapters"].items():
        import peft

        adapter = peft.PeftConfig.from_peft_type(**settings)
        if adapter.is_prompt_learning:
            raise TwinshardError("PEFT runs a prompt's encoder to save it. Load the checkpoint, and save the model.")
        with torch.device("meta"):
            if isinstance(model, peft.PeftModel):
                model.add_adapter(name, adapter)
            elif is_wrapped:
                model = peft.get_peft_model(model, adapter, adapter_name=name)
            else:
                model.add_adapter(adapter, name)
    if not is_wrapped and (active := description.get("active_adapters")):
        model.set_adapter(active)
    return model, description


@dataclass
class Export:
    """The settings for writing one folder."""

    directory: str | os.PathLike[str]
    tokenizer: Any = None
    # "source" is the dtype of the files that the model came from, and "loaded" the one that it had before sharding.
    dtype: torch.dtype | Literal["source", "loaded", "held"] = "source"
    max_file_bytes: int = MAX_FILE_BYTES
    # What becomes of the source's tokenizer and processor, if the folder has its own.
    companions: Literal["add", "replace"] | None = "add"
    peft_options: dict[str, Any] = field(default_factory=dict)

    def of_model(self, model: Any, afterwards: Callable[[], object] = lambda: None) -> None:
        """Write a live model through the first rank, which then calls `afterwards`."""
        task = f"save the model to {os.fspath(self.directory)!r}"

        def write(full: FullTensors) -> None:
            if (description := describe(model)) is None and not active_adapters(model):
                raise TwinshardError(f"{type(model).__name__} is not a transformers model. Use twinshard.save.")
            first = {name: names[0] for names in tied_names(model) for name in names}
            self.write(model, description, full.meta, full.fetch, lambda a, b: first.get(a, a) == first.get(b))
            afterwards()

        is_sharded = running_state(model) is not None
        if not (is_sharded and active_adapters(model) and runs_the_model_to_save(model, self.peft_options)):
            return with_full_tensors(task, model, write)
        with meeting(task) as ranks, gathered(model):
            assert ranks is not None  # No thread stands in for `gathered`.
            FullTensors(ranks, {}).run(task, write)

    def write(
        self,
        model: Any,
        description: Any,
        meta: Tensors,
        fetch: Callable[[str], torch.Tensor],
        are_tied: Callable[[str, str], bool],
    ) -> None:
        """`meta` has the whole weights on the meta device. Of `model`, only the names and the rules are used."""
        refuse_url(self.directory)
        directory, has_adapters = Path(self.directory), bool(active_adapters(model))
        if not has_adapters and (directory / "adapter_config.json").exists():
            raise TwinshardError("the folder holds an adapter, which transformers would apply on top. Choose another.")
        weights, dtype = self._cast(model, description, meta)
        with staged(directory) as (stage, outdated):
            if self.companions and description:
                replaces = self.companions == "replace"
                outdated += write_companions(stage, directory, model, description, self.tokenizer, replaces=replaces)
            if has_adapters:
                options = self.peft_options
                write_adapters(stage, directory, model, weights, lambda n: fetch(n).to(weights[n].dtype), **options)
                return
            # transformers restores only the ties that the model declares.
            ties = getattr(model, "all_tied_weights_keys", {}).items()
            dropped = {alias for alias, name in ties if {alias, name} <= weights.keys() and are_tied(alias, name)}
            dropped.update(getattr(model, "_keys_to_ignore_on_save", None) or ())
            weights = {name: tensor for name, tensor in weights.items() if name not in dropped}
            convert = functools.partial(revert_weight_conversion, model)
            stored = convert(dict(weights))
            _write_configs(stage, model, description, dtype)
            write_weights(stage, stored, converted(convert, weights, stored, fetch), max_file_bytes=self.max_file_bytes)

    def _cast(self, model: Any, description: Any, meta: Tensors) -> tuple[Tensors, torch.dtype]:
        """Return the weights in the dtypes to write, and the dtype in which transformers should load them."""
        wanted = self._wanted_dtype(model, description)
        kept = set(map(id, kept_by_transformers(model, wanted or torch.bfloat16)))
        exempt = {name for name, each in model.named_parameters(remove_duplicate=False) if id(each) in kept}
        exempt.update(name for name, _ in model.named_buffers(remove_duplicate=False))
        floats = {name: each for name, each in meta.items() if each.is_floating_point() and name not in exempt}
        if isinstance(self.dtype, torch.dtype):
            return meta | {name: each.to(self.dtype) for name, each in floats.items()}, self.dtype
        if wanted is not None:
            floats = {name: w.to(wanted) if w.itemsize > wanted.itemsize else w for name, w in floats.items()}
        dtypes = {each.dtype for each in floats.values() if each.ndim > 1}
        return meta | floats, functools.reduce(torch.promote_types, dtypes or [torch.float32])

    def _wanted_dtype(self, model: Any, description: Any) -> torch.dtype | None:
        if isinstance(self.dtype, torch.dtype):
            return self.dtype
        if self.dtype == "held" or active_adapters(model) or not description["source"]:
            return None
        name = description["config"].get("dtype")
        if self.dtype == "source":
            name = description.get("source_dtype", name)
        elif not (state := running_state(model)) or state.configs()[state.root.module].options.param_dtype is None:
            return None  # There are no master weights, so the model is held as it was before sharding.
        return dtype if isinstance(dtype := getattr(torch, str(name), None), torch.dtype) else None


def _write_configs(stage: Path, model: Any, description: dict[str, Any], dtype: torch.dtype) -> None:
    config = _with_dtype({**description["config"], "dtype": None}, str(dtype).removeprefix("torch."))
    if model.is_remote_code():
        custom_object_save(model, stage, config=config)
    for name, contents in (("config.json", config), ("generation_config.json", description["generation_config"])):
        if contents is not None:
            (stage / name).write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n")


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Set the dtype of a config and of those inside it."""
    inner = {key: _with_dtype(value, dtype) for key, value in config.items() if isinstance(value, dict)}
    return {**config, **inner, **({"dtype": dtype} if "dtype" in config else {})}
