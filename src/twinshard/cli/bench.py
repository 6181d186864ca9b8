"""`twinshard bench`: race twinshard against FSDP, on real ranks or on one emulated rank of a large job."""

import json
import os
from collections.abc import Sequence

from twinshard.bench.config import parse
from twinshard.cli.launch import is_rank, launch
from twinshard.errors import TwinshardError


def main(argv: Sequence[str]) -> int:
    """Start the ranks, or join those that torchrun started, and return the exit status."""
    if is_rank():
        return launch(bench, argv)  # parsed inside, so that a mistake is shown once for the whole job
    config = parse(argv)
    return launch(bench, argv, num_ranks=1 if config.emulate else config.ranks)


def bench(argv: Sequence[str]) -> int:
    """One rank's part. The first rank shows the results."""
    config = parse(argv)
    num_ranks, is_first = int(os.environ["WORLD_SIZE"]), os.environ["RANK"] == "0"
    if config.ranks not in (None, num_ranks):
        raise TwinshardError(f"--ranks is {config.ranks}, but the job has {num_ranks}. Leave it out.")
    if config.emulate and num_ranks > 1:
        raise TwinshardError("--emulate runs in one process. Start it without torchrun.")
    # transformers is slow to import, and only the ranks need it.
    from twinshard.bench.emulation import emulate
    from twinshard.bench.race import race
    from twinshard.bench.results import table

    results = []
    for result in emulate(config) if config.emulate else [race(config)]:
        results.append(result)
        if is_first:
            print(table(result), flush=True)
            if config.json is not None:
                config.json.write_text(json.dumps(results, indent=2) + "\n")
    return int(any(result["disagreements"] for result in results))
