"""`twinshard bench`: race twinshard against FSDP, on real ranks or on one emulated rank of a large job."""

import json
import os
from collections.abc import Sequence

from twinshard.bench import BenchConfig, run, table
from twinshard.cli import parser
from twinshard.launch import is_rank, launch


def parse(argv: Sequence[str]) -> BenchConfig:
    return parser.parse(BenchConfig, "bench", argv)


def main(argv: Sequence[str]) -> int:
    """Start the ranks, or join those that torchrun started, and return the exit status."""
    # The ranks parse inside `launch`, so that a mistake is shown once for the whole job.
    config = BenchConfig() if is_rank() else parse(argv)
    return launch(_run_rank, argv, num_ranks=1 if config.emulate else config.ranks)


def _run_rank(argv: Sequence[str]) -> int:
    config, results = parse(argv), []
    for result in run(config):
        results.append(result)
        if os.environ["RANK"] == "0":
            print(table(result), flush=True)
            if config.json is not None:
                config.json.write_text(json.dumps(results, indent=2) + "\n")
    return int(any(result["disagreements"] for result in results))
