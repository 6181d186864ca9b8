"""`twinshard train`: pre-train or fine-tune a causal language model."""

from collections.abc import Sequence

from twinshard.cli.launch import is_rank, launch
from twinshard.train.config import parse


def main(argv: Sequence[str]) -> int:
    """Start the ranks, or join those that torchrun started, and return the exit status."""
    if is_rank():
        return launch(_train, argv)  # parsed inside, so that a mistake is shown once for the whole job
    return launch(_train, argv, num_ranks=parse(argv).ranks)


def _train(argv: Sequence[str]) -> int:
    config = parse(argv)
    from twinshard.train.loop import train  # transformers is slow to import, and only the ranks need it

    return train(config)
