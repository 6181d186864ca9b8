"""Lightning's Trainer, on its own ModelParallelStrategy.

torchrun --nproc-per-node 2 lightning_trainer.py [MODEL]
"""

import os
import sys
from pydoc_data.topics import topics

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import twinshard

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


class LanguageModel(lightning.LightningModule):
    def configure_model(self):
        if not hasattr(self, "model"):  # Lightning calls this again for `validate` and `test`
            mesh = self.device_mesh["data_parallel"]
            self.model = twinshard.from_pretrained(name, dtype=torch.float32, mesh=mesh).train()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters(), lr=2e-5)

    def training_step(self, batch):
        loss = self.model(input_ids=batch, labels=batch, use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        return loss


tokens = AutoTokenizer.from_pretrained(name)(topics["specialnames"][:8000], return_tensors="pt").input_ids[0]
num_ranks, ranks_per_host = (int(os.environ.get(key, 1)) for key in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
trainer = lightning.Trainer(
    # Name both sizes. By default Lightning would use the devices of a host for tensor parallelism.
    strategy=ModelParallelStrategy(data_parallel_size=num_ranks, tensor_parallel_size=1),
    devices=ranks_per_host,
    num_nodes=num_ranks // ranks_per_host,
    max_steps=4,
    gradient_clip_val=1.0,
    log_every_n_steps=1,
    default_root_dir="out/lightning",
)
trainer.fit(LanguageModel(), DataLoader(tokens.split(32)[:-1]))
