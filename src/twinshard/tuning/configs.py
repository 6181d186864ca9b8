"""Reads the transformers config of the model that a command names. No weights are read."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, LlamaConfig

from twinshard.errors import TwinshardError
from twinshard.limits import read_json
from twinshard.plan.shapes import SHAPES, llama

_MAX_COUNT = 1024
# The benchmark's defaults: 57 million parameters for two CPU cores, and 1.1 billion for GPUs.
_NAMED_SHAPES = SHAPES | {
    "small": llama(layers=8, hidden=768, intermediate=2048, heads=12, key_value_heads=4, vocab=4096),
    "medium": llama(layers=22, hidden=2048, intermediate=5632, heads=32, key_value_heads=4, vocab=32000),
}


@contextlib.contextmanager
def explained(task: str, remedy: str = "") -> Iterator[None]:
    """Raise a TwinshardError in place of the many types with which transformers reports a bad name or file."""
    try:
        yield
    except Exception as error:
        raise TwinshardError(f"cannot {task}: {error}\n{remedy}".rstrip()) from None


def read_config(name: str, remedy: str = "") -> tuple[Any, dict[str, Any] | None]:
    """Return the config in a file, a folder or a hub repository, and the JSON of one that is on disk."""
    path = Path(name).expanduser()
    with explained(f"read the model {name}", remedy):
        if not (path.exists() or name.endswith((".json", os.sep)) or name.startswith((".", os.sep))):
            return AutoConfig.from_pretrained(name, trust_remote_code=False), None
        content = read_json(path / "config.json" if path.is_dir() else path)
        if not isinstance(content, dict) or "model_type" not in content:
            raise ValueError("it is not a transformers config, because it has no 'model_type'.")
        _check_counts(content)
        return AutoConfig.for_model(**content), content


def _check_counts(content: dict[str, Any]) -> None:
    """transformers makes a Python object for each layer, expert or label, even for a model without weights."""
    for key, value in content.items():
        if isinstance(value, dict):
            _check_counts(value)
        elif isinstance(value, int) and value > _MAX_COUNT and re.search(r"(layers?|blocks|experts|labels)$", key):
            raise ValueError(f"{key} is {value}, and the limit is {_MAX_COUNT}.")


def find_shape(name: str) -> Any:
    """Return the config of a causal language model without its cache. Built-in names such as llama3-8b count too."""
    remedy = f"Pass a transformers config, or one of {', '.join(_NAMED_SHAPES)}."
    shape = LlamaConfig(**_NAMED_SHAPES[name]) if name in _NAMED_SHAPES else read_config(name, remedy)[0]
    if type(shape) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise TwinshardError(f"{name} is a {shape.model_type} model. Pass a causal language model.")
    shape.get_text_config().use_cache = False
    return shape
