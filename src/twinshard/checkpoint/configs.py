"""Describes a transformers or PEFT model, without importing either package."""

import copy
import json
import os
import re
from typing import Any

# The attribute in which `twinshard.from_pretrained` notes "source_dtype" and "source_options", such as the revision.
SOURCE_FACTS = "_twinshard_source"


def is_peft_wrapper(model: Any) -> bool:
    return hasattr(model, "get_base_model") and hasattr(model, "peft_config")


def active_adapters(model: Any) -> list[str]:
    """Name the adapters in use, whether PEFT wraps the model or transformers has added them to it."""
    if is_peft_wrapper(model):
        return list(model.active_adapters)
    return list(model.active_adapters()) if getattr(model, "_hf_peft_config_loaded", False) else []


def describe(model: Any) -> dict[str, Any] | None:
    """Return, as JSON data, what it takes to rebuild the model without weights. None for other kinds of model."""
    base = model.get_base_model() if is_peft_wrapper(model) else model
    if not hasattr(getattr(base, "config", None), "to_json_string"):
        return None
    config = copy.deepcopy(base.config)
    config.architectures = [_architecture(base)]
    generation = getattr(base, "generation_config", None)
    adapters = {name: each.to_dict() for name, each in model.peft_config.items()} if active_adapters(model) else {}
    # Only `from_pretrained` sets this attribute. A model built from a bare config may use any tokenizer.
    source = str(base.name_or_path) if hasattr(base, "_weight_conversions") else ""
    return {
        "source": os.path.abspath(source) if os.path.isdir(source) else source,
        **vars(base).get(SOURCE_FACTS, {}),
        "config": json.loads(config.to_json_string()),
        "generation_config": None if generation is None else json.loads(generation.to_json_string()),
        "adapters": json.loads(json.dumps(adapters, default=sorted)),  # PEFT keeps module names in sets
        "active_adapters": active_adapters(model),
    }


def conflicts(description: dict[str, Any] | None, model: Any) -> list[str]:
    """Name the settings that give weights of the same shapes another meaning. Others, such as dropout, may change."""
    saved, config = description["config"] if description else {}, getattr(model, "config", None)
    keys = [key for key in saved if re.fullmatch(r"model_type|(n|num)_\w*heads?", key) and hasattr(config, key)]
    ours = {key: json.loads(json.dumps(getattr(config, key))) for key in keys}
    return [f"{key} is {saved[key]!r} in it and {ours[key]!r} in the model" for key in keys if saved[key] != ours[key]]


def _architecture(model: Any) -> str:
    """Name the class that transformers should load: not FSDP2's subclass, nor a user's, which it cannot import."""
    for cls in type(model).__mro__:
        is_stock = cls.__module__.startswith(("transformers.models.", "transformers_modules."))
        if is_stock and not cls.__name__.endswith("PreTrainedModel"):
            return cls.__name__
    return type(model).__name__.removeprefix("FSDP")
