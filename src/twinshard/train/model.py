"""Find the model and its tokenizer, and build the model sharded."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.models.auto import modeling_auto

import twinshard
from twinshard.data.tokens import BYTES, byte_tokenizer
from twinshard.errors import TwinshardError
from twinshard.hf.loss import chunked_loss
from twinshard.limits import read_small_file
from twinshard.train.config import TrainConfig
from twinshard.tuning.configs import explained, read_config

_MAX_STEP_TOKENS = 2**25  # A rank holds its share of a step in host memory, at 24 bytes for each token.
_MAX_STEP_ROWS = 2**20
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json")


@dataclass
class ModelSpec:
    """What `--model` and `--tokenizer` name, without any weights."""

    shape: Any  # This is a transformers config.
    tokenizer: Any
    is_pretrained: bool
    file_content: Any = None  # An edit to a config on disk makes a different run.


def find_model(config: TrainConfig) -> ModelSpec:
    """Read the model's config and its tokenizer, and check that they suit each other."""
    if config.model is None:
        tokenizer = _find_tokenizer(config, BYTES)
        shape = LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=128,
            intermediate_size=384,
            num_hidden_layers=4,
            num_attention_heads=4,
            max_position_embeddings=max(2048, config.seq_len or 0),
            tie_word_embeddings=True,
        )
        spec = ModelSpec(shape, tokenizer, is_pretrained=False)
    else:
        spec = _find_named(config, config.model)
    vocab_size = spec.shape.get_text_config().vocab_size
    if len(spec.tokenizer) > vocab_size:
        raise TwinshardError(
            f"the tokenizer has {len(spec.tokenizer)} tokens, and the model only {vocab_size}. "
            "Pass the model's own --tokenizer, or raise vocab_size in its config."
        )
    if not spec.is_pretrained:  # Generation stops at these, and the embedding of a padding token never trains.
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            token = getattr(spec.tokenizer, name)
            is_end = name == "pad_token_id" and token == spec.tokenizer.eos_token_id
            setattr(spec.shape.get_text_config(), name, None if is_end else token)
    return spec


def _find_named(config: TrainConfig, name: str) -> ModelSpec:
    path, (shape, content) = Path(name), read_config(name)
    # The first kind does not shift its labels, and the second sees the future. Both would learn to copy.
    can_copy = shape.model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES or (
        shape.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(shape, "is_decoder", False)
    )
    if can_copy or shape.is_encoder_decoder or type(shape) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise TwinshardError(f"{name} is a {shape.model_type} model. Pass a decoder-only language model.")
    is_pretrained = not (config.from_scratch or path.is_file())
    own: str | None = name
    if content:
        folder = path if path.is_dir() else path.parent
        has_tokenizer = any((folder / file).exists() for file in _TOKENIZER_FILES)
        own = str(folder) if has_tokenizer else None if is_pretrained else BYTES
    return ModelSpec(shape, _find_tokenizer(config, own), is_pretrained, content)


def _find_tokenizer(config: TrainConfig, default: str | None) -> Any:
    name = config.tokenizer or default
    if name is None:
        raise TwinshardError(f"{config.model} holds no tokenizer. Name one with --tokenizer, or pass --from-scratch.")
    with explained(f"load the tokenizer {name}"):
        tokenizer = byte_tokenizer() if name == BYTES else AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # From a folder with only a config, transformers makes a tokenizer that knows no words.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise TwinshardError(f"{name} holds no fast tokenizer (tokenizer.json). Name another with --tokenizer.")
    if tokenizer.eos_token_id is None:
        raise TwinshardError(f"the tokenizer {name} has no eos_token to end documents with. Set one, and save it.")
    if config.chat_template:
        with explained(f"read the chat template {config.chat_template}"):
            template = read_small_file(config.chat_template, max_mib=1).decode("utf-8-sig")
        tokenizer.chat_template = template.replace("\r\n", "\n")
    return tokenizer


def resolve(config: TrainConfig, spec: ModelSpec, *, device: torch.device, num_ranks: int) -> TrainConfig:
    """Fill in the defaults that depend on the model and the hardware. The data decides `steps`."""
    is_tiny = config.model is None
    limit = getattr(spec.shape.get_text_config(), "max_position_embeddings", None)
    seq_len = config.seq_len or (128 if is_tiny else min(2048, limit or 2048))
    if not 2 <= seq_len <= (limit or seq_len):
        raise TwinshardError(f"--seq-len is {seq_len}. Choose from 2 to the model's limit of {limit} positions.")
    if (config.batch_size or 0) > (most := min(_MAX_STEP_ROWS, _MAX_STEP_TOKENS * num_ranks // seq_len)):
        raise TwinshardError(f"--batch-size is {config.batch_size}, and the limit is {most} for these rows and ranks.")
    if config.lora_rank and not spec.is_pretrained:
        raise TwinshardError("LoRA freezes the model, so it needs trained weights. Pass a pretrained --model.")
    for extra, wanted in (("peft", config.lora_rank), ("tensorboard", config.tensorboard)):
        if wanted and not importlib.util.find_spec(extra):
            raise TwinshardError(f"this run needs the package {extra}: pip install 'twinshard[{extra}]'")
    if not config.lora_rank and (config.lora_alpha or config.lora_targets):
        raise TwinshardError("the LoRA options have no effect without --lora-rank. Set it, or leave them out.")
    usual_lr = 1.5e-3 if is_tiny else 3e-4 if not spec.is_pretrained else 2e-4 if config.lora_rank else 2e-5
    num_sample_tokens = 200 if spec.tokenizer.name_or_path == BYTES else 48
    return dataclasses.replace(
        config,
        model=os.path.abspath(config.model) if config.model and os.path.exists(config.model) else config.model,
        seq_len=seq_len,
        steps=config.steps or (300 if is_tiny and not config.epochs else None),
        batch_size=config.batch_size or max(16, num_ranks),
        micro_batch_size=config.micro_batch_size or max(1, 2048 // seq_len),
        lr=config.lr or usual_lr,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank or None,
        dtype=config.dtype or ("float32" if device.type == "cpu" else "bfloat16"),
        # The plan comes from timings, so a resumed run could round otherwise. A GPU's kernels do that anyway.
        defer_reduction=device.type != "cpu" if config.defer_reduction is None else config.defer_reduction,
        sample_tokens=num_sample_tokens if config.sample_tokens is None else config.sample_tokens,
    )


def build_model(config: TrainConfig, spec: ModelSpec) -> Any:
    """The sharded model, with fp32 master weights and a chunked loss."""
    options: dict[str, Any] = {
        "param_dtype": torch.bfloat16 if config.dtype == "bfloat16" else None,
        "memory_budget": _budget(config.memory_budget),
    }
    load = functools.partial(twinshard.from_pretrained, config.model or "", attn_implementation=config.attention)
    torch.manual_seed(config.seed)
    if config.lora_rank:  # Frozen weights need no fp32 master.
        model = twinshard.shard(_with_lora(load(dtype=options["param_dtype"] or torch.float32), config), **options)
    elif spec.is_pretrained:  # In the saved dtype, often bf16, small updates would be rounded away.
        model = load(dtype=torch.float32, **options)
    else:
        with explained(f"build the model {config.model}"), torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                spec.shape, dtype=torch.float32, attn_implementation=config.attention, trust_remote_code=False
            )
        twinshard.shard(model, **options)
    return chunked_loss(model).train()


def _budget(text: str) -> str | float | None:
    with contextlib.suppress(ValueError, OverflowError):
        return int(number) if (number := float(text)) > 1 else number
    return None if text == "none" else text


def _with_lora(model: nn.Module, config: TrainConfig) -> Any:
    import peft

    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 0,
        target_modules=list(config.lora_targets) or "all-linear",
    )
    torch.manual_seed(config.seed)
    with explained("add the LoRA adapters"):
        return peft.get_peft_model(model, lora)
