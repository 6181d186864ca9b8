"""Compare what `twinshard plan` predicts with real runs: three models, over three speeds of link, on two CPU ranks.

    python benchmarks/validate_measured.py

The ranks stand for two hosts, in a network namespace whose loopback `tc` limits (Linux, iproute2). The hardware's
constants come from a matrix product, a copy and a transfer, measured apart. Nothing is fitted to the runs.
"""

import statistics
import subprocess
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from namespace import enter_network_namespace
from transformers import AutoConfig

from twinshard.api import start_ranks
from twinshard.bench import models
from twinshard.bench.contenders import BY_NAME, Settings
from twinshard.bench.gauges import peak_memory, release_memory, timed
from twinshard.bench.race import announce
from twinshard.bench.results import aligned
from twinshard.comm import groups
from twinshard.launch import launch
from twinshard.plan.hardware import Hardware
from twinshard.plan.network import Cluster
from twinshard.plan.shapes import llama
from twinshard.plan.simulator import simulate
from twinshard.tuning.dry_run import Batch, profile
from twinshard.tuning.estimate import estimate
from twinshard.tuning.models import blank
from twinshard.tuning.traffic import Sharding

CPU = torch.device("cpu")
LINKS_GBPS = (1, 3, 8)  # shared by both directions
LLAMA = llama(layers=6, hidden=768, intermediate=2048, heads=12, key_value_heads=4, vocab=4096)
QWEN = llama(layers=10, hidden=512, intermediate=1536, heads=8, key_value_heads=2, vocab=16000)
GPT2 = {"n_layer": 5, "n_embd": 640, "n_head": 10, "vocab_size": 8000, "attn_pdrop": 0, "resid_pdrop": 0}
GPT2 |= {"bos_token_id": 0, "eos_token_id": 0}
MODELS = {
    "Llama": (AutoConfig.for_model("llama", **LLAMA), 256, Settings()),
    "Qwen2, tied, recomputed": (
        AutoConfig.for_model("qwen2", **QWEN | {"tie_word_embeddings": True}),
        256,
        Settings(num_recomputed=10),
    ),
    "GPT-2, resident": (AutoConfig.for_model("gpt2", **GPT2), 384, Settings(num_resident=5)),
}


def median_seconds(work, count):
    return statistics.median(timed(work, CPU)[0] for _ in range(count))


def measure_hardware(gbps):
    rows, weights = torch.randn(256, 768, requires_grad=True), torch.randn(12, 2048, 768).requires_grad_().unbind()
    block, other = torch.ones(2, 16, 2**19), 1 - dist.get_rank()

    def multiply():  # the three products of a linear layer
        for weight in weights:
            output = rows @ weight.t()
            torch.autograd.grad(output, (rows, weight), output.detach())

    def exchange(meanwhile=int):
        works = [dist.irecv(row, other) for row in block[0]] + [dist.isend(row, other) for row in block[1]]
        meanwhile()
        for work in works:
            work.wait()

    multiplying, sending = median_seconds(multiply, 5), median_seconds(exchange, 3)
    # The kernel copies on the cores that compute. With enough products to hide the transfer, that is all it costs.
    repeats = max(groups.collect(int(1.5 * sending / multiplying) + 1, dist.group.WORLD))

    def compute():
        for _ in range(repeats):
            multiply()

    busy = statistics.median(timed(partial(exchange, compute), CPU)[0] - timed(compute, CPU)[0] for _ in range(5))
    busy, each_way = max(busy / sending, 0), 8e-9 * block[0].nbytes / sending
    matmul = 6 * len(rows) * sum(weight.numel() for weight in weights) / multiplying
    copying = block.nbytes / median_seconds(lambda: [row * 2 for row in block[1]], 9)
    return Hardware(
        name=f"{gbps} Gbit/s",
        memory_bytes=2**34,
        peak_flops=matmul,
        matmul_flops=matmul,
        memory_bytes_per_second=copying,
        kernel_seconds=median_seconds(lambda: [rows[0] + 1 for _ in range(5000)], 3) / 5000,
        interference=busy,
        uses_gloo=True,
        cluster=Cluster(ranks_per_host=1, host_gbps=each_way, fabric_gbps=each_way, host_us=50, fabric_us=0),
    )


def measure_run(shape, num_tokens, settings):
    contender = BY_NAME["twinshard"](blank(partial(models.causal_model, shape), CPU), settings, CPU)
    tokens = torch.randint(64, (1, num_tokens))
    step = partial(contender.step, [{"input_ids": tokens, "labels": tokens}])
    for _ in range(2):
        step()
    return median_seconds(step, 3), peak_memory(step, CPU)["allocated_bytes"], contender.plan()


def compare():
    start_ranks()
    rows = []
    for gbps in LINKS_GBPS:
        if dist.get_rank() == 0:
            limit = f"tc qdisc replace dev lo root tbf rate {gbps}gbit burst 512kb latency 500ms"
            subprocess.run(limit.split(), check=True)
        hardware = measure_hardware(gbps)
        announce(
            f"{hardware.name}: {hardware.matmul_flops / 1e9:.0f} GFLOP/s, interference {hardware.interference:.2f}"
        )
        for name, (shape, num_tokens, settings) in MODELS.items():
            shape.use_cache = False
            seconds, peak_bytes, plan = measure_run(shape, num_tokens, replace(settings, ranks_per_host=1))
            peak_bytes -= release_memory(CPU)  # the interpreter, and the kernels' caches
            batch = Batch(seq_len=num_tokens, dtype=torch.float32, chunked_loss=None, on_cpu=True)
            predicted = simulate(estimate(profile(shape, batch), hardware, Sharding(num_ranks=2)), plan)
            times = [f"{seconds:.2f}", f"{predicted.seconds / seconds - 1:+.0%}"]
            sizes = [f"{peak_bytes / 2**20:.0f}", f"{predicted.peak_bytes / peak_bytes - 1:+.1%}"]
            rows.append([name, hardware.name, *times, *sizes])
    return rows


def main():
    enter_network_namespace()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    header = ["model", "link", "measured, s", "error", "measured peak, MiB", "error"]
    print("\n".join(aligned([header, *launch(compare, num_ranks=2)])))


if __name__ == "__main__":
    main()
