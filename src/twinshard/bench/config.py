"""The command line of `twinshard bench`."""

import argparse
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, get_args

from twinshard.errors import TwinshardError
from twinshard.plan.routes import RouteName
from twinshard.plan.shapes import SHAPES
from twinshard.plan.sizes import parse_budget

Config = argparse.Namespace

CONTENDERS = ("twinshard", "twinshard-fully-shard", "fsdp2", "fsdp2-tuned", "fsdp1", "floor")
_USUAL_CONTENDERS = tuple(name for name in CONTENDERS if name != "twinshard-fully-shard")
_USUAL_JOBS = (("llama3-8b", 64), ("llama3-70b", 256))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TwinshardError(f"{message}. See `twinshard bench --help`.")


# argparse names a reader in its message, as in "invalid positive value: '-1'".


def positive_count(text: str) -> int:
    positive(text)
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError
    return float(text)


def _size(text: str) -> str:
    try:
        parse_budget(text, device_bytes=1)
    except TwinshardError:
        raise argparse.ArgumentTypeError(f"expected a size such as 70GiB, a fraction or auto, got {text!r}") from None
    return text


def _blocks(text: str) -> int | str:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number of blocks or 'all', got {text!r}")
    return text if text == "all" else int(text)


def _names(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip() for name in text.split(",")))
    if not set(names) <= set(CONTENDERS):
        raise argparse.ArgumentTypeError(f"expected some of {','.join(CONTENDERS)}, got {text!r}")
    return names


def _output(text: str) -> Path:
    path = Path(text).expanduser()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="twinshard bench",
        usage="%(prog)s [options]",
        description="Race twinshard against FSDP2 and FSDP1 on this hardware, or on one emulated rank of a large job.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("the race").add_argument
    add("--run", type=_names, default=_USUAL_CONTENDERS, metavar="A,B", help=f"some of {', '.join(CONTENDERS)}")
    add("--ranks", type=positive_count, metavar="N", help="processes to start; default: every GPU, else 2")
    add("--rounds", type=positive_count, metavar="N", help="turns for each contender; default: 3, emulated 1")
    add("--steps", type=positive_count, metavar="N", help="timed steps in a turn; default: 4, emulated 2")
    add("--warm-up", type=positive_count, metavar="N", help="steps before those; default: 2, with a budget 4")
    add("--json", type=_output, metavar="FILE", help="also write the results there")

    add = parser.add_argument_group("the step").add_argument
    add("--model", metavar="X", help=f"small, medium, {', '.join(SHAPES)}, or a transformers config, folder or name")
    add("--tokens", type=positive_count, metavar="N", help="in a sequence; default: 2048 on GPUs, else 256")
    add("--sequences", type=positive_count, default=1, metavar="N", help="in one rank's micro-batch; default: 1")
    add("--accumulate", type=positive_count, default=1, metavar="N", help="micro-batches in a step; default: 1")
    add("--dtype", choices=("bfloat16", "float32"), help="of compute; default: bfloat16 on GPUs and when emulating")

    add = parser.add_argument_group("memory, for all contenders: a number of blocks, or 'all'").add_argument
    add("--recompute", type=_blocks, metavar="N", help="recompute their activations")
    add("--resident", type=_blocks, metavar="N", help="keep their weights gathered")
    add("--host-local", type=_blocks, metavar="N", help="keep theirs within the host (twinshard and tuned FSDP2)")

    add = parser.add_argument_group("options of one side").add_argument
    add("--memory-budget", type=_size, metavar="SIZE", help="twinshard plans for itself, within this")
    add("--route", choices=get_args(RouteName), help="twinshard's")
    add("--reduce-dtype", choices=("bfloat16",), help="twinshard's")
    add("--gather-dtype", choices=("float8_e4m3fn",), help="twinshard's")
    add("--register-buffers", action="store_true", help="twinshard's")
    add("--peer-reduce-dtype", choices=("float32", "bfloat16"), default="float32", help="FSDP's; default: float32")

    add = parser.add_argument_group("emulation").add_argument
    usual = " and ".join(f"{model} on {num_ranks}" for model, num_ranks in _USUAL_JOBS)
    add("--emulate", type=positive_count, nargs="?", const=True, metavar="N", help=f"one of N ranks; alone: {usual}")
    add("--fit", type=_size, metavar="SIZE", help="give each its best settings in this; default: up to 80GiB of a GPU")
    add("--ranks-per-host", type=positive_count, metavar="N", help="default: as launched, emulated 8")
    add("--host-gbps", type=positive, default=800.0, metavar="X", help="one host's network, in Gbit/s; default: 800")
    add("--fabric-gbps", type=positive, default=1840.0, metavar="X", help="one GPU's, within a host; default: 1840")
    add("--host-us", type=positive, default=10.0, metavar="X", help="a hop between hosts, in microseconds; default: 10")
    add("--fabric-us", type=positive, default=2.0, metavar="X", help="a hop within a host; default: 2")
    return parser


def parse(argv: Sequence[str]) -> Config:
    """With `--emulate`, the result's `emulate` is a list of (model, number of ranks)."""
    parser = _parser()
    config = parser.parse_args(argv)
    config.is_by_hand = any(choice is not None for choice in (config.recompute, config.resident, config.host_local))
    if config.emulate is True:
        if config.model is not None:
            parser.error("--emulate needs a number of ranks when --model is given")
        config.emulate = list(_USUAL_JOBS)
    elif config.emulate is not None:
        config.emulate = [(config.model, config.emulate)]
    if config.emulate and config.ranks is not None:
        parser.error("--emulate runs in one process, so leave out --ranks")
    if config.emulate and config.register_buffers:
        parser.error("--register-buffers needs NCCL, so it cannot be emulated")
    if config.fit is not None and not config.emulate:
        parser.error("--fit needs --emulate. On real ranks, pass --recompute, --resident or --memory-budget")
    config.rounds = config.rounds or (1 if config.emulate else 3)
    config.steps = config.steps or (2 if config.emulate else 4)
    # A budget measures two steps, and the third allocates for the plan that it chose.
    config.warm_up = config.warm_up or (4 if config.memory_budget else 2)
    return config
