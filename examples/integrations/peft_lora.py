"""Train a LoRA adapter, compare it with the base model, and save it both alone and merged.

torchrun --nproc-per-node 2 peft_lora.py [MODEL]
"""

import sys

import peft
import torch
import torch.distributed as dist
from transformers import AutoTokenizer

import twinshard

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = twinshard.from_pretrained(name, dtype=torch.float32)
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
twinshard.shard(model).train()  # shards what PEFT has added
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

text = f"Rank {dist.get_rank()} holds a part of every weight."
tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(model.device)
batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
for _ in range(4):
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

with torch.no_grad():
    adapted = model(**batch).loss.item()
    with model.disable_adapter():
        base = model(**batch).loss.item()
if dist.get_rank() == 0:
    print(f"loss {adapted:.3f} with the adapter, {base:.3f} without")

twinshard.save_pretrained(model, "out/lora/adapter")
twinshard.save_pretrained(model.merge_and_unload(), "out/lora/merged")
