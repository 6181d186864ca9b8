"""Muon for a small Llama's matrices, torchao's 8-bit AdamW for the rest, and a moving average of the weights.

torchrun --nproc-per-node 2 other_optimizers.py
"""

import torch
import torch.distributed as dist
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchao.optim import AdamW8bit
from transformers import LlamaConfig, LlamaForCausalLM

import twinshard

config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=192, num_hidden_layers=4, num_attention_heads=4)
model = twinshard.shard(LlamaForCausalLM(config))
matrices = [p for name, p in model.named_parameters() if p.ndim == 2 and ".layers." in name]
others = [p for name, p in model.named_parameters() if p.ndim != 2 or ".layers." not in name]
optimizers = [torch.optim.Muon(matrices, lr=0.02), AdamW8bit(others)]
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))  # a sharded copy

tokens = torch.tensor([list(f"Rank {dist.get_rank()} holds a part of the state.".encode())], device=model.device)
batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
for _ in range(4):
    loss = model(**batch).loss
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    average.update_parameters(model)
    with torch.no_grad():
        averaged = average(**batch).loss
    if dist.get_rank() == 0:
        print(f"loss {loss.item():.3f}, of the average {averaged.item():.3f}")

twinshard.save("out/optimizers", model, optimizers)
