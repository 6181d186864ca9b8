"""The files that go beside a model's weights: its tokenizer, and its processor for images, video or sound."""

import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any

import transformers

from twinshard.errors import TwinshardError
from twinshard.hf.files import find_file
from twinshard.hf.folder import MODEL_FILES

logger = logging.getLogger(__name__)

_TOKENIZER = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt")
_TOKENIZER_PARTS = (
    *("added_tokens.json", "special_tokens_map.json", "merges.txt", "tokenizer.model", "spiece.model", "tekken.json"),
    *("sentencepiece.bpe.model", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_PROCESSOR = (
    *("processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)


def write_companions(
    stage: Path, directory: Path, model: Any, description: dict[str, Any], tokenizer: Any, *, replaces: bool
) -> list[str]:
    """Write them into `stage`, and return the patterns of the files in `directory` that they make outdated.

    Without a `tokenizer`, they come from the model's source, unless `directory` has its own: a script may have just
    saved them there. With `replaces`, those beside an earlier model are taken to belong to that model.
    """
    source, hub = description["source"], description.get("source_options", {})
    has_model = any((directory / name).exists() for name in MODEL_FILES)
    is_foreign = replaces and has_model and _kind(_config_in(directory)) != _kind(description["config"])

    def is_wanted(names: tuple[str, ...]) -> bool:
        return (has_model and replaces) or not _holds(directory, names)

    if isinstance(tokenizer, str | os.PathLike):
        _load_tokenizer(os.fspath(tokenizer), {}, False).save_pretrained(stage)
        _copy(os.fspath(tokenizer), {}, _PROCESSOR, stage)
    elif tokenizer is not None:
        tokenizer.save_pretrained(stage)
    try:
        if source and is_wanted(_PROCESSOR) and not _holds(stage, _PROCESSOR):
            # Older processors keep their chat template in this file, which would hide a new tokenizer's.
            _copy(source, hub, (*_PROCESSOR, *["chat_template.json"] * (tokenizer is None)), stage)
        if source and is_wanted(_TOKENIZER) and tokenizer is None and _has_tokenizer(source, hub):
            is_trusted = model.is_remote_code()  # The user has run this source's code already.
            original = transformers.AutoConfig.from_pretrained(source, trust_remote_code=is_trusted, **hub)
            if _kind(original.to_dict())[1] != _kind(model.config.to_dict())[1]:
                raise TwinshardError("the vocabulary has changed.")
            _load_tokenizer(source, hub, is_trusted).save_pretrained(stage)
    except Exception as error:  # Weights without a tokenizer are better than no weights.
        logger.warning("The tokenizer of %r is left out: %s Pass one to include it.", source, error)
    outdated = [*_TOKENIZER, *_TOKENIZER_PARTS] if is_foreign or _holds(stage, _TOKENIZER) else []
    return [*outdated, *(_PROCESSOR if (outdated and has_model and replaces) or _holds(stage, _PROCESSOR) else ())]


def _holds(folder: Path, names: tuple[str, ...]) -> bool:
    return any((folder / name).exists() for name in names)


def _config_in(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _kind(config: dict[str, Any]) -> tuple[Any, Any]:
    """Return what decides whether two models can share a tokenizer."""
    return config.get("model_type"), (config.get("text_config") or config).get("vocab_size")


def _copy(name: str, hub: dict[str, Any], filenames: tuple[str, ...], stage: Path) -> None:
    """Loading a processor might need torchvision or its own code. Copying its files needs neither."""
    for filename in filenames:
        if path := find_file(name, filename, hub):
            shutil.copyfile(path, stage / filename)


def _has_tokenizer(name: str, hub: dict[str, Any]) -> bool:
    return any(find_file(name, filename, hub) for filename in _TOKENIZER)


def _load_tokenizer(name: str, hub: dict[str, Any], trust_remote_code: bool) -> Any:
    if not _has_tokenizer(name, hub):  # From a bare config, transformers would make a tokenizer that knows no words.
        raise TwinshardError(f"{name!r} holds no tokenizer.")
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **hub)
