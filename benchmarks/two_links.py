"""Times two hosts of two CPU ranks, when the network and the link within a host each take as long as the compute.

    python benchmarks/two_links.py

twinshard takes the collective link that NCCL uses, on Gloo. It and tuned FSDP2 keep host-local copies of all blocks.
It needs what hosts.py needs. Gloo's loopback stands in for the fabric.
"""

import copy
import os
import re
import statistics
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from hosts import Hosts
from namespace import enter_network_namespace
from transformers import LlamaConfig, LlamaForCausalLM

from twinshard.api import start_ranks
from twinshard.bench.contenders import BY_NAME, Settings
from twinshard.comm import links, transport
from twinshard.plan.shapes import llama

NUM_BLOCKS, NUM_TOKENS, NUM_ROUNDS = 12, 256, 4
DEVICES = ("wire", "lo")


def limit(device, bytes_per_second):
    if os.environ["LOCAL_RANK"] == "0":
        shaping = f"tbf rate {bytes_per_second:.0f}bps burst 128kb latency 500ms"
        subprocess.run(f"tc qdisc replace dev {device} root {shaping}".split(), check=True)


def measure(contender, batches):
    """The seconds of a step, its loss, and the bytes that the host has sent on each link."""

    def now():
        dist.barrier()
        counters = psutil.net_io_counters(pernic=True)
        return torch.tensor([time.perf_counter(), *(counters[name].bytes_sent for name in DEVICES)], dtype=torch.double)

    start, loss = now(), contender.step(batches)[0].item()
    seconds, *sent = (now() - start).tolist()
    return seconds, loss, sent


def race():
    """One rank's part."""
    start_ranks()
    torch.manual_seed(0)
    shape = llama(layers=NUM_BLOCKS, hidden=384, intermediate=1024, heads=6, key_value_heads=6, vocab=512)
    blank = LlamaForCausalLM(LlamaConfig(**shape, use_cache=False))
    tokens = torch.randint(512, (1, NUM_TOKENS), generator=torch.Generator().manual_seed(dist.get_rank()))
    batches, settings = [{"input_ids": tokens, "labels": tokens}], Settings(num_host_local=NUM_BLOCKS, ranks_per_host=2)
    with mock.patch.object(transport, "link_type", lambda *_: links.Link):
        contenders = {
            name: BY_NAME[name](copy.deepcopy(blank), settings.for_contender(name), torch.device("cpu"))
            for name in ("floor", "twinshard", "fsdp2-tuned")
        }
    for device in DEVICES:
        limit(device, 1e10)
    free = [{name: measure(each, batches) for name, each in contenders.items()} for _ in range(3)][-1]
    compute = [free["floor"][0]]
    dist.broadcast_object_list(compute)
    for device, sent in zip(DEVICES, free["twinshard"][2], strict=True):
        limit(device, sent / compute[0])
    rounds = [{name: measure(each, batches) for name, each in contenders.items()} for _ in range(NUM_ROUNDS)]
    for name in contenders if dist.get_rank() == 0 else ():
        seconds, (_, loss, sent) = statistics.median(each[name][0] for each in rounds), rounds[-1][name]
        print(
            f"result: {name:12} {seconds:.2f} s ({free[name][0]:.2f} without limits), {seconds / compute[0]:.2f}x "
            f"the compute, {sent[0] / 1e6:.0f} MB between hosts, {sent[1] / 1e6:.0f} MB within, loss {loss:.5f}"
        )
    dist.destroy_process_group()


def main():
    enter_network_namespace()
    with tempfile.TemporaryDirectory() as folder, closing(Hosts(Path(folder))) as hosts:
        hosts.start_both([__file__])
        hosts.finish()
        print("\n".join(re.findall("result: (.*)", hosts.log(0) + hosts.log(1))))


if __name__ == "__main__":
    race() if "RANK" in os.environ else main()
