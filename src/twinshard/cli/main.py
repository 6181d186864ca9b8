"""The `twinshard` command: find the subcommand, import it, and run it."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from twinshard.errors import TwinshardError, printable

# Each is a module `twinshard.cli.NAME` with `main(argv)`, imported only when it is asked for.
SUBCOMMANDS = {
    "train": "pre-train or fine-tune a causal language model",
    "plan": "predict the memory and step time of a job, without a GPU",
    "bench": "race twinshard against FSDP on this hardware",
    "export": "turn a run or a checkpoint into a folder that transformers loads",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return the exit status."""
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="twinshard", description="Sharded data parallelism for PyTorch.")
    subparsers = parser.add_subparsers(dest="name", metavar="COMMAND", required=True)
    for name, summary in SUBCOMMANDS.items():
        subparsers.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).name
    try:
        return importlib.import_module(f"twinshard.cli.{name}").main(argv[1:]) or 0
    except (TwinshardError, OSError) as error:
        print(printable(f"twinshard {name}: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
