"""The arithmetic of training: the learning rate, and the loss of a batch over all ranks."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from twinshard.data.corpus import Corpus
from twinshard.train.config import TrainConfig


def learning_rate(config: TrainConfig, step: int) -> float:
    """The rate of a step, counted from 1."""
    assert config.lr and config.steps
    warmup = round(config.warmup * config.steps if config.warmup < 1 else config.warmup)
    if step <= warmup:
        return config.lr * step / warmup
    progress = (step - warmup - 1) / max(1, config.steps - warmup - 1)
    left = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1}[config.decay]
    return config.lr * (config.final_lr_fraction + (1 - config.final_lr_fraction) * left)


def make_optimizer(model: torch.nn.Module, config: TrainConfig) -> torch.optim.Optimizer:
    """AdamW, with decay on the matrices alone. `set_hyperparameters` sets the rest before each step."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [[p for p in trained if p.dim() > 1], [p for p in trained if p.dim() <= 1]]
    return torch.optim.AdamW([{"params": group} for group in groups if group], fused=True)


def set_hyperparameters(optimizer: torch.optim.Optimizer, config: TrainConfig, step: int) -> None:
    """The options decide, also where a checkpoint brought other values."""
    for group in optimizer.param_groups:
        decay = config.weight_decay if group["params"][0].dim() > 1 else 0.0
        group.update(lr=learning_rate(config, step), weight_decay=decay, betas=(0.9, config.beta2))


def batch_loss(
    model: Any, corpus: Corpus, rows: Sequence[int], config: TrainConfig, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean loss over the real tokens of `rows`, which the ranks share out, and their number.

    If gradients are enabled, it leaves those of that mean.
    """
    assert config.micro_batch_size
    num_ranks = dist.get_world_size()
    num_forwards = math.ceil(len(rows) / (num_ranks * config.micro_batch_size))
    parts = [part.tolist() for part in np.array_split(rows[dist.get_rank() :: num_ranks], num_forwards)]
    # Every rank must run as many forwards. One that is out of rows runs another's, with a weight of zero.
    batches = [corpus.batch(part or rows[:1], isolate_documents=config.isolate_documents) for part in parts]
    counts = [int((b["labels"] != -100).sum()) if part else 0 for b, part in zip(batches, parts, strict=True)]
    num_tokens = torch.tensor(sum(counts), device=device)
    dist.all_reduce(num_tokens)
    total = torch.zeros((), dtype=torch.float64, device=device)
    for batch, count in zip(batches, counts, strict=True):
        may_defer = config.defer_reduction and torch.is_grad_enabled() and batch is not batches[-1]
        with model.no_sync() if may_defer else contextlib.nullcontext():
            inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
            loss = model(**inputs, use_cache=False).loss
            if torch.is_grad_enabled():
                (loss * (count * num_ranks / num_tokens)).backward()  # This undoes the average over the ranks.
        total += loss.detach().double() * count
    dist.all_reduce(total)
    return total / num_tokens, num_tokens


@torch.no_grad()
def validation_loss(model: Any, data: Corpus, rows: Sequence[int], config: TrainConfig, device: torch.device) -> float:
    """The mean loss over the real tokens of `rows`, one batch in memory at a time."""
    assert config.batch_size
    model.eval()
    total = num_tokens = 0.0
    for start in range(0, len(rows), config.batch_size):
        loss, count = batch_loss(model, data, rows[start : start + config.batch_size], config, device)
        total, num_tokens = total + float(loss * count), num_tokens + int(count)
    model.train()
    return total / num_tokens
