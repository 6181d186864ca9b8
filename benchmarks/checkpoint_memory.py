"""Measure the host memory that weights take on their way in and out, on a model of 1.1B parameters (Linux, CPU).

    torchrun --standalone --nproc-per-node 2 benchmarks/checkpoint_memory.py [--experts 8] [--folder DIR]

A figure is the peak of resident memory, mapped files included, above what the process held before it had a model.
"""

import argparse
import re
import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

import twinshard
from twinshard.api import start_ranks
from twinshard.hf.export import export


def status_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_mib(action):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    return action(), status_mib("VmHWM")


def write_model(folder, num_experts):
    """Write TinyLlama's shape, or a mixture of experts of about its size. Return the largest unit's MiB."""
    shape = {"vocab_size": 32000, "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4}
    if num_experts:
        width = 24576 // num_experts
        config = MixtralConfig(num_local_experts=num_experts, intermediate_size=width, num_hidden_layers=6, **shape)
    else:
        config = LlamaConfig(intermediate_size=5632, num_hidden_layers=22, **shape)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if dist.get_rank() == 0:
        model.to_empty(device="cpu").save_pretrained(folder, max_shard_size="1GB")
    block_bytes = sum(param.nbytes for param in model.model.layers[0].parameters())
    return max(block_bytes, model.lm_head.weight.nbytes) / 2**20, model.num_parameters()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()))
    args = parser.parse_args()
    root, _ = args.folder / "twinshard-memory-benchmark", start_ranks()
    unit_mib, num_parameters = write_model(root / "in", args.experts)
    dist.barrier()

    before_mib, peaks = status_mib("VmRSS"), {}
    model, peaks["from_pretrained"] = peak_mib(lambda: twinshard.from_pretrained(root / "in"))
    share_mib = sum(param.to_local().nbytes for param in model.parameters()) / 2**20
    peaks["save_pretrained"] = peak_mib(lambda: twinshard.save_pretrained(model, root / "out"))[1]
    peaks["save"] = peak_mib(lambda: twinshard.save(root / "checkpoint", model))[1]
    peaks["load"] = peak_mib(lambda: twinshard.load(root / "checkpoint", model))[1]
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, {name: peak - before_mib for name, peak in peaks.items()})
    if dist.get_rank() == 0:
        print(
            f"{num_parameters / 1e9:.2f}B parameters: a share is {share_mib:.0f} MiB, the largest unit {unit_mib:.0f}"
        )
        for name in peaks:
            worst = max(peak[name] for peak in everyone)
            print(f"{name:16} {worst:5.0f} MiB = the share + {(worst - share_mib) / unit_mib:.2f} units")
        before_mib = status_mib("VmRSS")
        used_mib = peak_mib(lambda: export(root / "checkpoint", root / "out"))[1] - before_mib
        print(f"{'export':16} {used_mib:5.0f} MiB = {used_mib / unit_mib:.2f} units, in one process")
        shutil.rmtree(root)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
