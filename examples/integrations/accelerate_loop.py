"""An Accelerate loop, in which only the Accelerator's class has changed.

torchrun --nproc-per-node 2 accelerate_loop.py [MODEL]
"""

import sys
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from twinshard.hf import Accelerator

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
gpu = torch.cuda.is_available()
accelerator = Accelerator(cpu=not gpu, mixed_precision="bf16" if gpu else "no", gradient_accumulation_steps=2)

tokens = AutoTokenizer.from_pretrained(name)(topics["specialnames"][:8000], return_tensors="pt").input_ids[0]
loader = DataLoader(tokens.split(32)[:16])
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for batch in loader:
    with accelerator.accumulate(model):
        loss = model(input_ids=batch, labels=batch).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            accelerator.print(f"loss {loss.item():.3f}")
        optimizer.step()
        optimizer.zero_grad()

accelerator.save_state("out/accelerate")  # on every rank
accelerator.load_state("out/accelerate")
