"""`twinshard plan`: predict a job from a model's config and a description of the hardware."""

from collections.abc import Sequence

from twinshard.cli.plan.config import parse


def main(argv: Sequence[str]) -> int:
    """Print the forecast, and write the files that were asked for. A job that does not fit is an error."""
    config = parse(argv)

    from twinshard.cli.plan.command import run  # transformers is slow to import, and --help needs none

    run(config)
    return 0
