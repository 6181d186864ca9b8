"""SFT, DPO or GRPO with TRL's own trainers.

torchrun --nproc-per-node 2 trl_trainers.py {sft,dpo,grpo} [MODEL]
"""

import argparse

import torch
import trl
from datasets import Dataset

from twinshard.hf import ShardedTrainerMixin


class SFTTrainer(ShardedTrainerMixin, trl.SFTTrainer): ...


class DPOTrainer(ShardedTrainerMixin, trl.DPOTrainer): ...


class GRPOTrainer(ShardedTrainerMixin, trl.GRPOTrainer): ...


def count_digits(completions, **kwargs):
    return [float(sum(map(str.isdigit, text))) for text in completions]


parser = argparse.ArgumentParser()
parser.add_argument("method", choices=["sft", "dpo", "grpo"])
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
cli = parser.parse_args()

gpu = torch.cuda.is_available()
common = {"output_dir": f"out/{cli.method}", "use_cpu": not gpu, "bf16": gpu, "save_strategy": "no"}
common |= {"max_steps": 2, "per_device_train_batch_size": 2, "logging_steps": 1}
prompts, answers = [f"{n} plus {n} is" for n in range(32)], [f" {2 * n}." for n in range(32)]

if cli.method == "sft":
    data = Dataset.from_dict({"prompt": prompts, "completion": answers})
    trainer = SFTTrainer(cli.model, args=trl.SFTConfig(**common), train_dataset=data)
elif cli.method == "dpo":  # the reference model is sharded too
    data = Dataset.from_dict({"prompt": prompts, "chosen": answers, "rejected": [" unknown."] * len(prompts)})
    trainer = DPOTrainer(cli.model, args=trl.DPOConfig(**common), train_dataset=data)
else:
    trainer = GRPOTrainer(
        cli.model,
        reward_funcs=count_digits,
        args=trl.GRPOConfig(**common, num_generations=2, max_completion_length=6, beta=0.04),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        shard_options={"resident": True},  # gather once for each step, rather than for each generated token
    )
trainer.train()
trainer.save_model()
