"""What the pool's fork server imports once, so that no rank has to. A rank starts as a copy of that process."""

import gc
import importlib

for name in (
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.testing._comparison",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "matplotlib.figure",
    "twinshard.api",
    "twinshard.train.loop",
):
    importlib.import_module(name)

gc.freeze()  # otherwise every full collection in every rank walks these packages, and copies their pages
