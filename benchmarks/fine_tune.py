"""Fine-tune a model with `twinshard train` on real text, and compare each step with one unsharded process.

    torchrun --standalone --nproc-per-node 4 benchmarks/fine_tune.py [MODEL]

The ranks pose as hosts of two, and CPU ranks take the collective link that NCCL uses. The text is the Python language
reference. The exit status is 1 if a loss or a gradient norm differs by more than rounding.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import twinshard
from twinshard.api import start_ranks
from twinshard.cli.train import parse
from twinshard.comm import links, transport
from twinshard.data import Corpus, RowOrder
from twinshard.train import loop

NUM_STEPS, BATCH_SIZE, TOLERANCE = 6, 8, 1e-3
OPTIONS = f"--steps {NUM_STEPS} --batch-size {BATCH_SIZE} --seq-len 32 --dtype float32 --warmup 0 --decay constant"
OPTIONS += " --validation-fraction 0 --sample-tokens 0"


def sharded(model, lr, out):
    """Run the command on every rank. Return this rank's report."""
    built, build_model = [], loop.build_model

    def build_and_keep(*args):
        built.append(build_model(*args))
        return built[0]

    with (
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(2 - dist.get_world_size() % 2)),
        mock.patch.object(transport, "link_type", lambda *_: links.Link),
        mock.patch.object(loop, "build_model", build_and_keep),
    ):
        assert loop.train(parse(["--model", str(model), "--lr", str(lr), "--out", str(out), *OPTIONS.split()])) == 0
    return twinshard.report(built[0])


def logged(out):
    """The loss and the gradient norm of each step."""
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return torch.tensor([[line["loss"], line["grad_norm"]] for line in lines])


def unsharded(model, lr, out, device):
    """The same figures from a plain loop over the run's rows, with stock transformers and whole batches."""
    model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device).train()
    corpus = Corpus(*(out / "tokens").iterdir())
    order, seen = RowOrder(len(corpus), num_held_out=0, seed=0), []
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": decay}
        for n, decay in [(1, 0.0), (2, 0.1)]
    ]
    optimizer = torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), foreach=False)
    for step in range(NUM_STEPS):
        batch = corpus.batch([order[BATCH_SIZE * step + row] for row in range(BATCH_SIZE)])
        loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}, use_cache=False).loss
        loss.backward()
        seen.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()])
        optimizer.step()
        optimizer.zero_grad()
    return torch.tensor(seen)


def main(model="HuggingFaceTB/SmolLM2-135M", lr=1e-4):
    device = start_ranks()
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [Path(own)])
        report, is_first = sharded(model, lr, folder[0]), dist.get_rank() == 0
        dist.barrier()
        dist.destroy_process_group()
        if not is_first:
            return 0
        ours, theirs = logged(folder[0]), unsharded(model, lr, folder[0], device)
    print(f"{report}\n\n| step | loss | unsharded | gradient norm | unsharded |\n| --: | --: | --: | --: | --: |")
    for step, (own, other) in enumerate(zip(ours, theirs, strict=True), 1):
        print(f"| {step} | {own[0]:.6f} | {other[0]:.6f} | {own[1]:.5f} | {other[1]:.5f} |")
    errors = ((ours - theirs) / theirs).abs().amax(0)
    print(f"The largest relative difference is {errors[0]:.1e} for a loss, and {errors[1]:.1e} for a gradient norm.")
    return int(not errors.max() < TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:2]))
