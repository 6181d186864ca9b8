"""`twinshard train`: pre-train or fine-tune a causal language model."""

from collections.abc import Sequence

from twinshard.cli import parser
from twinshard.launch import is_rank, launch
from twinshard.train import TrainConfig, train


def parse(argv: Sequence[str]) -> TrainConfig:
    return parser.parse(TrainConfig, "train", argv, takes_file=True)


def main(argv: Sequence[str]) -> int:
    """Start the ranks, or join those that torchrun started, and return the exit status."""
    # The ranks parse inside `launch`, so that a mistake is shown once for the whole job.
    return launch(_run_rank, argv, num_ranks=None if is_rank() else parse(argv).ranks)


def _run_rank(argv: Sequence[str]) -> int:
    return train(parse(argv))
