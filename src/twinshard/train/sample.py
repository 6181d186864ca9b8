"""The text that a finished run generates."""

import contextlib
from typing import Any

import torch

import twinshard
from twinshard.train.config import TrainConfig

_MAX_GATHERED_NUMEL = 200_000_000  # A larger model is all-gathered block by block, so that sampling always fits.


def sample(model: Any, tokenizer: Any, config: TrainConfig, device: torch.device) -> str:
    """Continue the prompt. Every rank takes part, with the same seed."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
    ids = tokenizer(config.prompt, return_tensors="pt")["input_ids"][:, -(limit // 2) :].to(device)
    is_small = sum(parameter.numel() for parameter in model.parameters()) <= _MAX_GATHERED_NUMEL
    torch.manual_seed(config.seed)
    with twinshard.gathered(model.eval()) if is_small else contextlib.nullcontext():
        ids = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(config.sample_tokens or 0, limit - ids.shape[1]),
            do_sample=True,
            temperature=0.7,
            no_repeat_ngram_size=8,  # A barely trained model falls into loops.
            use_cache=True,
            pad_token_id=tokenizer.eos_token_id,
            suppress_tokens=list(range(len(tokenizer), model.config.get_text_config().vocab_size)) or None,
        )
    return tokenizer.decode(ids[0], skip_special_tokens=True)
