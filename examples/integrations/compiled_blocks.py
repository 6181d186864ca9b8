"""Compile a small Llama's blocks. They all share one graph.

torchrun --nproc-per-node 2 compiled_blocks.py [BACKEND]
"""

import sys

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import twinshard

config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=192, num_hidden_layers=4, num_attention_heads=4)
model = twinshard.shard(LlamaForCausalLM(config))
for block in model.model.layers:  # before `shard` works too
    block.compile(fullgraph=True, backend=sys.argv[1] if len(sys.argv) > 1 else "inductor")
optimizer = torch.optim.AdamW(model.parameters())

tokens = torch.tensor([list(f"Rank {dist.get_rank()} compiles one graph.".encode())], device=model.device)
for step in range(4):
    with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
        # With a key-value cache, each block would compile a graph of its own.
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"loss {loss.item():.3f}")
