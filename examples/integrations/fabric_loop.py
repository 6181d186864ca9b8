"""A Fabric loop, on its own ModelParallelStrategy.

torchrun --nproc-per-node 2 fabric_loop.py [MODEL]
"""

import os
import sys
from pydoc_data.topics import topics

import lightning
import torch
from lightning.fabric.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import twinshard

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
num_ranks, ranks_per_host = (int(os.environ.get(key, 1)) for key in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
strategy = ModelParallelStrategy(
    parallelize_fn=lambda model, mesh: twinshard.shard(model, mesh=mesh["data_parallel"]),
    # Name both sizes. By default Fabric would use the devices of a host for tensor parallelism.
    data_parallel_size=num_ranks,
    tensor_parallel_size=1,
)
fabric = lightning.Fabric(strategy=strategy, devices=ranks_per_host, num_nodes=num_ranks // ranks_per_host)
fabric.launch()

tokens = AutoTokenizer.from_pretrained(name)(topics["specialnames"][:8000], return_tensors="pt").input_ids[0]
loader = fabric.setup_dataloaders(DataLoader(tokens.split(32)[:8]))
model = fabric.setup_module(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).train())
optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=2e-5))  # after the model

for batch in loader:
    loss = model(input_ids=batch, labels=batch).loss
    fabric.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    fabric.print(f"loss {loss.item():.3f}")

fabric.save("out/fabric", {"model": model, "optimizer": optimizer})
