"""Other packages, on two ranks. Each check imports its own, so that a cluster without one skips only that check."""

import os
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist

import twinshard
from tests.gpu.common import ON_GPU, assert_trains_alike, llama, needs
from tests.integrations import common
from tests.integrations.common import assert_same, isolated, save_tiny_model, weights


def compiled_blocks(folder):
    def wrap(model):
        for block in model.model.layers:
            block.compile(backend="inductor" if ON_GPU else "aot_eager", fullgraph=True)
        return twinshard.shard(model, recompute=1)

    torch.compiler.reset()
    assert_trains_alike(wrap, tolerance=1e-3)


def lora(folder):
    import peft

    def build():
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(llama(), config)

    assert_trains_alike(build=build, resident=2)


def trainer(folder):
    """Against the stock Trainer under DDP, and then resumed from the middle."""
    from tests.hf.test_trainer import _trained

    for optim in ("adamw_torch", "adamw_torch_fused"):
        arguments = {"optim": optim, "adam_epsilon": 1.0}
        ours = partial(_trained, folder / optim, given={"shard_options": {"resident": 1}}, **arguments)
        expected = weights(_trained(folder, stock=True, **arguments).model)
        assert_same(ours(save_strategy="steps", save_steps=2).model, expected, atol=1e-5, start=weights(common.llama()))
        assert_same(ours(resume=str(folder / optim / "checkpoint-2")).model, expected, atol=1e-5)


def accelerator(folder):
    from tests.hf import test_accelerator

    test_accelerator._check_training()


def trl(folder):
    """GRPO generates, trains, and moves a sharded reference model."""
    from tests.hf import test_trl

    if dist.get_rank() == 0:
        save_tiny_model(folder / "model")
    dist.barrier()
    test_trl._check_training(str(folder / "model"), folder, *test_trl.CASES["GRPO, moving reference"])


def lightning(folder):
    """Lightning gives no two ranks of a host the same card, so each rank poses as a host."""
    from tests.integrations import test_lightning

    devices = {"devices": [torch.cuda.current_device()] if ON_GPU else 1, "num_nodes": 2}
    with mock.patch.dict(os.environ, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NODE_RANK=str(dist.get_rank())):
        test_lightning._check_fabric(folder / "fabric", **devices)
        test_lightning._check_lightning(folder / "trainer", **devices)


def muon(folder):
    from tests.integrations import test_optimizers

    test_optimizers._check_muon()


def adamw_8bit(folder):
    from tests.integrations import test_optimizers

    test_optimizers._check_8bit(folder)


# Each check, and the mark that skips it where a package is missing.
INTEGRATIONS = {
    "compiled_blocks": (compiled_blocks, needs()),
    "muon": (muon, needs()),
    "adamw_8bit": (adamw_8bit, needs("torchao")),
    "lora": (lora, needs("peft")),
    "trainer": (partial(isolated, trainer), needs("accelerate", "peft")),
    "accelerator": (partial(isolated, accelerator), needs("accelerate")),
    "trl": (partial(isolated, trl), needs("trl", "peft")),
    "lightning": (partial(isolated, lightning), needs("lightning", "accelerate")),
}
