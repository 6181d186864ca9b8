"""Find the model and its tokenizer, and build the model sharded."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.models.auto import modeling_auto

import twinshard
from twinshard.data.tokens import BYTES, byte_tokenizer
from twinshard.errors import TwinshardError
from twinshard.hf.loss import chunked_loss
from twinshard.train.config import Config

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json")


@dataclass
class Design:
    """What `--model` and `--tokenizer` name, without any weights."""

    shape: Any  # a transformers config
    tokenizer: Any
    is_pretrained: bool
    file_content: Any = None  # of a config on disk, so that an edit to it makes a different run


@contextlib.contextmanager
def _explained(task: str) -> Iterator[None]:
    """transformers reports a bad name or file with many types of exception."""
    try:
        yield
    except TwinshardError:
        raise
    except Exception as error:
        raise TwinshardError(f"cannot {task}: {error}") from None


def find_design(config: Config) -> Design:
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
        design = Design(shape, tokenizer, is_pretrained=False)
    else:
        design = _find_named(config, config.model)
    vocab_size = design.shape.get_text_config().vocab_size
    if len(design.tokenizer) > vocab_size:
        raise TwinshardError(
            f"the tokenizer has {len(design.tokenizer)} tokens, and the model only {vocab_size}. "
            "Pass the model's own --tokenizer, or raise vocab_size in its config."
        )
    if not design.is_pretrained:  # generation stops at these, and the embedding of a padding token never trains
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            token = getattr(design.tokenizer, name)
            is_end = name == "pad_token_id" and token == design.tokenizer.eos_token_id
            setattr(design.shape.get_text_config(), name, None if is_end else token)
    return design


def _find_named(config: Config, name: str) -> Design:
    path = Path(name)
    file = path / "config.json" if path.is_dir() else path
    is_local = path.exists() or name.endswith((".json", os.sep)) or name.startswith((".", os.sep))
    with _explained(f"read the model {name}"):
        content = json.loads(file.read_bytes()) if is_local else None
        if is_local and not (isinstance(content, dict) and "model_type" in content):
            raise TwinshardError(f"{file} is not a transformers config: it has no 'model_type'.")
        shape = (
            AutoConfig.for_model(**content) if content else AutoConfig.from_pretrained(name, trust_remote_code=False)
        )
    # The first kind does not shift its labels, and the second sees the future. Both would learn to copy.
    can_copy = shape.model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES or (
        shape.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(shape, "is_decoder", False)
    )
    if can_copy or shape.is_encoder_decoder or type(shape) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise TwinshardError(f"{name} is a {shape.model_type} model. Pass a decoder-only language model.")
    is_pretrained = not (config.from_scratch or path.is_file())
    own: str | None = name
    if is_local:
        has_tokenizer = any((file.parent / other).exists() for other in _TOKENIZER_FILES)
        own = str(file.parent) if has_tokenizer else None if is_pretrained else BYTES
    return Design(shape, _find_tokenizer(config, own), is_pretrained, content)


def _find_tokenizer(config: Config, default: str | None) -> Any:
    name = config.tokenizer or default
    if name is None:
        raise TwinshardError(f"{config.model} holds no tokenizer. Name one with --tokenizer, or pass --from-scratch.")
    with _explained(f"load the tokenizer {name}"):
        tokenizer = byte_tokenizer() if name == BYTES else AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # From a folder with only a config, transformers makes a tokenizer that knows no words.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise TwinshardError(f"{name} holds no fast tokenizer (tokenizer.json). Name another with --tokenizer.")
    if tokenizer.eos_token_id is None:
        raise TwinshardError(f"the tokenizer {name} has no eos_token to end documents with. Set one, and save it.")
    if config.chat_template:
        with _explained(f"read the chat template {config.chat_template}"):
            tokenizer.chat_template = Path(config.chat_template).read_text(encoding="utf-8-sig")
    return tokenizer


def resolve(config: Config, design: Design, *, device: torch.device, num_ranks: int) -> Config:
    """Fill in the defaults that depend on the model and the hardware. The data decides `steps`."""
    is_tiny = config.model is None
    limit = getattr(design.shape.get_text_config(), "max_position_embeddings", None)
    seq_len = config.seq_len or (128 if is_tiny else min(2048, limit or 2048))
    if not 2 <= seq_len <= (limit or seq_len):
        raise TwinshardError(f"--seq-len is {seq_len}. Choose from 2 to the model's limit of {limit} positions.")
    if config.lora_rank and not design.is_pretrained:
        raise TwinshardError("LoRA freezes the model, so it needs trained weights. Pass a pretrained --model.")
    if not config.lora_rank and (config.lora_alpha or config.lora_targets):
        raise TwinshardError("the LoRA options have no effect without --lora-rank. Set it, or leave them out.")
    usual_lr = 1.5e-3 if is_tiny else 3e-4 if not design.is_pretrained else 2e-4 if config.lora_rank else 2e-5
    num_sample_tokens = 200 if design.tokenizer.name_or_path == BYTES else 48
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


def build_model(config: Config, design: Design) -> Any:
    """The sharded model, with fp32 master weights and a chunked loss."""
    options: dict[str, Any] = {
        "param_dtype": torch.bfloat16 if config.dtype == "bfloat16" else None,
        "memory_budget": _budget(config.memory_budget),
    }
    load = functools.partial(twinshard.from_pretrained, config.model or "", attn_implementation=config.attention)
    torch.manual_seed(config.seed)
    if config.lora_rank:  # frozen weights need no fp32 master
        dtype = options["param_dtype"] or torch.float32
        model = load(dtype=dtype)
        model = twinshard.shard(_with_lora(model, config), **options)
    elif design.is_pretrained:  # in the saved dtype, often bf16, small updates would be rounded away
        model = load(dtype=torch.float32, **options)
    else:
        with _explained(f"build the model {config.model}"), torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                design.shape, dtype=torch.float32, attn_implementation=config.attention, trust_remote_code=False
            )
        twinshard.shard(model, **options)
    return chunked_loss(model).train()


def _budget(text: str) -> str | float | None:
    with contextlib.suppress(ValueError):
        return int(number) if (number := float(text)) > 1 else number
    return None if text == "none" else text


def _with_lora(model: nn.Module, config: Config) -> Any:
    try:
        import peft
    except ImportError:
        raise TwinshardError("--lora-rank needs PEFT: pip install 'twinshard[peft]'") from None
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 0,
        target_modules=list(config.lora_targets) or "all-linear",
    )
    torch.manual_seed(config.seed)
    with _explained("add the LoRA adapters"):
        return peft.get_peft_model(model, lora)
