"""What `twinshard.hf.Trainer` costs over a plain twinshard loop, beside the stock Trainer on FSDP2.

    python benchmarks/trainer.py

Each trainer takes turns with the plain loop, step by step. The model is a 57M-parameter Llama with 256 tokens a rank.
The exit status is 1 if the losses differ.
"""

import argparse
import statistics
import sys
import tempfile
import time
from functools import partial

import torch
import torch.distributed as dist
import transformers

import twinshard
from twinshard.api import start_ranks
from twinshard.bench import models
from twinshard.bench.contenders import BY_NAME, Settings
from twinshard.bench.gauges import release_memory, timed
from twinshard.bench.results import aligned
from twinshard.launch import launch
from twinshard.plan.shapes import llama
from twinshard.tuning.models import blank

NUM_WARM_UP = 2
SHAPE = llama(layers=8, hidden=768, intermediate=2048, heads=12, key_value_heads=4, vocab=4096)
TRAINERS = {
    "twinshard": "twinshard.hf.Trainer",
    "fsdp2-tuned": "stock Trainer, tuned FSDP2",
    "fsdp2": "stock Trainer, FSDP2",
}


class TakingTurns(transformers.TrainerCallback):
    """Times everything between the ends of two of the trainer's steps, but for the plain step that it runs there."""

    def __init__(self, plain_step, device):
        self.plain_step, self.device = plain_step, device
        self.trainer_seconds, self.plain_seconds, self.plain_losses = [], [], []
        self.start = time.perf_counter()

    def on_step_end(self, *args, **kwargs):
        timed(lambda: None, self.device)  # waits for all ranks
        self.trainer_seconds.append(time.perf_counter() - self.start)
        seconds, (loss, _) = timed(self.plain_step, self.device)
        self.plain_seconds.append(seconds)
        self.plain_losses.append(loss.item())
        self.start = time.perf_counter()


def sharded(name, device):
    shape = transformers.LlamaConfig(**SHAPE, use_cache=False)
    return BY_NAME[name](blank(partial(models.causal_model, shape), device), Settings(), device)


def measure(name, num_steps, device, folder):
    tokens = torch.randint(64, (1, 256), generator=torch.Generator().manual_seed(0))
    plain, model = sharded("twinshard", device), sharded(name, device).model
    turns = TakingTurns(partial(plain.step, [dict.fromkeys(["input_ids", "labels"], tokens.to(device))]), device)
    args = transformers.TrainingArguments(
        folder,
        use_cpu=device.type == "cpu",
        per_device_train_batch_size=1,
        max_steps=NUM_WARM_UP + num_steps,
        learning_rate=plain.optimizer.defaults["lr"],
        weight_decay=plain.optimizer.defaults["weight_decay"],
        lr_scheduler_type="constant",
        save_strategy="no",
        disable_tqdm=True,
    )
    if name != "twinshard":  # Accelerate applies FSDP2 only on accelerators. This keeps it from adding DDP instead.
        model._is_accelerate_prepared = True
    trainer_class = twinshard.hf.Trainer if name == "twinshard" else transformers.Trainer
    rows = [{"input_ids": tokens[0], "labels": tokens[0]}] * (args.max_steps * dist.get_world_size())
    trainer = trainer_class(model, args, train_dataset=rows, callbacks=[turns])
    trainer.remove_callback(transformers.PrinterCallback)
    loss = trainer.train().training_loss
    pairs = list(zip(turns.plain_seconds, turns.trainer_seconds, strict=True))[NUM_WARM_UP:]
    return {
        "seconds": statistics.median(own for _, own in pairs),
        "speed": statistics.median(plain / own for plain, own in pairs),
        "agrees": abs(loss - statistics.mean(turns.plain_losses)) < 1e-3,
    }


def run(names, num_steps):
    device, rows = start_ranks(), {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            rows[name] = measure(name, num_steps, device, folder)
        release_memory(device)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--run", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    rows = launch(run, args.run, args.steps)
    table = [["", "s/step", "of the plain loop's speed", "losses"]]
    for name, row in rows.items():
        verdict = "equal" if row["agrees"] else "DIFFER"
        table.append([TRAINERS[name], f"{row['seconds']:.3f}", f"{row['speed']:.1%}", verdict])
    print("\n".join(aligned(table)))
    return int(not all(row["agrees"] for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
