"""Does the host's work grow with the number of ranks? One emulated rank, on a CPU, with a link that takes no time.

    python benchmarks/scale.py

Set-up is `shard` on the real shape, on the meta device. The steps have the real number of blocks and parameter
tensors, but every width is 8, so nearly all of their time is Python and dispatch, which is what a GPU's host pays.
Each rank's chunk is padded to one row, so the copies do grow with the ranks here, where at the real widths they
would not. The count of calls, to Python and C functions on all threads, has neither that fault nor any noise.
Most of a first step is DTensor planning the optimizer's and the clipping's operations, which FSDP2 pays too.
"""

import argparse
import itertools
import os
import statistics
import sys
import threading
import time
from functools import partial

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import control
import torch
from transformers import LlamaConfig

import twinshard
from twinshard.bench import models
from twinshard.bench.contenders import BY_NAME, Settings
from twinshard.bench.gauges import release_memory, timed
from twinshard.bench.results import aligned
from twinshard.bench.stub import emulated_ranks
from twinshard.plan.network import Cluster
from twinshard.plan.shapes import SHAPES, llama
from twinshard.tuning.models import blank as blank_model

CPU = torch.device("cpu")
CLUSTER = Cluster(ranks_per_host=8, host_gbps=1, fabric_gbps=1, host_us=0, fabric_us=0)
SETTINGS = Settings(param_dtype=torch.bfloat16, ranks_per_host=CLUSTER.ranks_per_host)
TOKENS = torch.arange(8)[None]
BATCHES = [{"input_ids": TOKENS, "labels": TOKENS}]


def blank(shape):
    return blank_model(partial(models.causal_model, LlamaConfig(**shape, use_cache=False)), CPU)


def set_up_seconds(shape):
    options = {"param_dtype": SETTINGS.param_dtype, "ranks_per_host": SETTINGS.ranks_per_host, "initialize": False}
    return min(timed(partial(twinshard.shard, blank(shape), **options), CPU)[0] for _ in range(3))


def step_seconds(name, shape, num_steps):
    """The processor time of the first step and of a later one, on all threads, since a GPU's host has only one."""
    contender, seconds = BY_NAME[name](blank(shape), SETTINGS, CPU), []
    for _ in range(2 + num_steps):
        start = time.process_time()
        contender.step(BATCHES)
        seconds.append(time.process_time() - start)
    return seconds[0], statistics.median(seconds[2:])


def count_calls(shape):
    """In the third step. A thread takes its profiler when it starts, so the model is built under it."""
    counter = itertools.count()

    def note(frame, event, argument):
        if event in ("call", "c_call"):
            next(counter)

    threading.setprofile(note)
    contender = BY_NAME["twinshard"](blank(shape), SETTINGS, CPU)
    for _ in range(2):
        contender.step(BATCHES)
    threading.setprofile(None)
    before = next(counter)
    sys.setprofile(note)
    contender.step(BATCHES)
    sys.setprofile(None)
    return next(counter) - before


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=["llama3-70b", "llama3-405b"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[256, 4096])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument(
        "--control", action="store_true", help="count sockets, store requests and a save's work instead"
    )
    args = parser.parse_args()
    if args.control:
        return print("\n".join(aligned([control.HEADER, *map(control.row, args.ranks)])))
    torch.set_num_threads(1)
    rows = [["model", "ranks", "set-up, s", "first step, s", "step, s", "calls", "tuned FSDP2, s", "floor, s"]]
    for model, num_ranks in itertools.product(args.models, args.ranks):
        layers = SHAPES[model]["num_hidden_layers"]
        narrow = llama(layers=layers, hidden=8, intermediate=8, heads=1, key_value_heads=1, vocab=8)
        with emulated_ranks(num_ranks, CLUSTER) as link:
            link.renew(is_instant=True)
            ours = [set_up_seconds(SHAPES[model]), *step_seconds("twinshard", narrow, args.steps)]
            others = [step_seconds(name, narrow, args.steps)[1] for name in ("fsdp2-tuned", "floor")]
            figures = [*map("{:.3f}".format, ours), f"{count_calls(narrow):,}", *map("{:.3f}".format, others)]
            rows.append([model, str(num_ranks), *figures])
        release_memory(CPU)
    print("\n".join(aligned(rows)))


if __name__ == "__main__":
    main()
