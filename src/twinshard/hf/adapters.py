"""Saves a sharded model's adapters. PEFT itself chooses the weights and writes the files, on the first rank."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from twinshard.checkpoint.state import clean_name
from twinshard.hf.conversions import Tensors


def runs_the_model_to_save(model: Any, options: dict[str, Any]) -> bool:
    """Tell whether PEFT computes what it saves, with modules that must then be whole, as inside `gathered`."""
    converts = options.get("path_initial_model_for_weight_conversion") is not None
    return converts or any(config.is_prompt_learning for config in model.peft_config.values())


def write_adapters(
    stage: Path, directory: Path, model: Any, meta: Tensors, fetch: Callable[[str], torch.Tensor], **options: Any
) -> None:
    """Write what the model's own `save_pretrained(**options)` does. `meta` is its state dict on the meta device."""
    if (card := directory / "README.md").is_file():  # PEFT adds to a model card that it finds.
        shutil.copyfile(card, stage / card.name)
    if not runs_the_model_to_save(model, options):
        options["state_dict"] = _needed(model, meta, fetch, options.get("save_embedding_layers", "auto"))
    type(model).save_pretrained(model, str(stage), **options)


def _needed(model: Any, meta: Tensors, fetch: Callable[[str], torch.Tensor], embeddings: Any) -> Tensors:
    """The base model's matrices stay on the meta device, except those that PEFT picks, such as resized embeddings."""
    import peft

    adapters, named = set(model.peft_config), model.named_parameters(remove_duplicate=False)
    base = {clean_name(name) for name, each in named if each.ndim > 1 and adapters.isdisjoint(name.split("."))}
    state = {name: tensor if name in base else fetch(name) for name, tensor in meta.items()}
    picked = [
        tensor
        for name in adapters
        for tensor in peft.get_peft_model_state_dict(
            model, dict(state), name, save_embedding_layers=embeddings
        ).values()
    ]
    identities = set(map(id, picked))
    return state | {name: fetch(name) for name, tensor in meta.items() if name in base and id(tensor) in identities}
