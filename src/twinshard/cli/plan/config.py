"""The options of `twinshard plan`. Those that `twinshard bench` has too mean the same."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from twinshard.bench.config import positive, positive_count
from twinshard.errors import TwinshardError
from twinshard.plan.hardware import GPUS, HOST_GBPS, HOST_US, MATMUL_EFFICIENCY
from twinshard.plan.routes import RouteName
from twinshard.plan.shapes import SHAPES


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="twinshard plan", description="Predict the memory and step time of a job, without a GPU or weights."
    )
    parser.add_argument("model", help=f"{', '.join(SHAPES)}, or a transformers config, folder or hub name")

    add = parser.add_argument_group("the hardware").add_argument
    add("--gpus", type=positive_count, default=8, metavar="N", help="default: 8")
    add("--gpu", type=str.lower, choices=GPUS, default="h100", help="default: h100")
    add("--ranks-per-host", type=positive_count, default=8, metavar="N", help="default: 8")
    add("--host-gbps", type=positive, metavar="X", help=f"one host's whole network, in Gbit/s; default: {HOST_GBPS:g}")
    add("--host-us", type=positive, metavar="X", help=f"a hop between hosts, in microseconds; default: {HOST_US:g}")
    add("--fabric-gbps", type=positive, metavar="X", help="one GPU's link within a host; default: 0.8 of its best")
    add("--tflops", type=positive, metavar="X", help=f"in matrix products; default: {MATMUL_EFFICIENCY} of the peak")

    add = parser.add_argument_group("the step").add_argument
    add("--tokens", type=positive_count, default=2048, metavar="N", help="in a sequence; default: 2048")
    add("--sequences", type=positive_count, default=1, metavar="N", help="in one GPU's micro-batch; default: 1")
    add("--accumulate", type=positive_count, default=1, metavar="N", help="micro-batches in a step; default: 1")
    add("--whole-logits", action="store_true", help="the model's stock loss, rather than the chunked one")

    add = parser.add_argument_group("options of shard").add_argument
    add("--memory-budget", default="auto", metavar="SIZE", help="a size such as 70GiB, or a fraction; default: auto")
    add("--recompute", type=count, metavar="N", help="by hand: recompute this many blocks")
    add("--resident", type=count, metavar="N", help="by hand: keep this many blocks gathered")
    add("--host-local", type=count, metavar="N", help="by hand: keep this many more within the host")
    add("--plan", type=Path, metavar="FILE", help="by hand: a saved plan")
    add("--replicas", type=positive_count, default=1, metavar="N", help="of a (replicate, shard) mesh; default: 1")
    add("--route", choices=get_args(RouteName), default="auto")
    add("--reduce-dtype", choices=("bfloat16",), help="the hosts' partial sums travel in it")
    add("--gather-dtype", choices=("float8_e4m3fn",), help="the blocks' matrices travel in it")

    add = parser.add_argument_group("files to write").add_argument
    add("--picture", type=Path, metavar="FILE", help="the two streams and the memory curve: .png, .svg or .pdf")
    add("--trace", type=Path, metavar="FILE", help="the same as JSON, for ui.perfetto.dev")
    add("--save-plan", type=Path, metavar="FILE", help="for shard(model, plan=FILE)")

    config = parser.parse_args(argv)
    if config.plan and (config.recompute, config.resident, config.host_local) != (None, None, None):
        raise TwinshardError("--plan and the counts of blocks are two ways to give one plan. Pass only one.")
    if config.picture and config.picture.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise TwinshardError(f"--picture cannot be {str(config.picture)!r}. End its name in .png, .svg or .pdf.")
    return config


def count(text: str) -> int:
    return 0 if text == "0" else positive_count(text)
