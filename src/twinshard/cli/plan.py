"""`twinshard plan`: predict a job from a model's config and a description of the hardware."""

from collections.abc import Sequence

from twinshard.cli.parser import parse
from twinshard.errors import printable
from twinshard.plan.job import PlanConfig


def main(argv: Sequence[str]) -> None:
    """Print the forecast, and write the files that were asked for. A job that does not fit is an error."""
    config = parse(PlanConfig, "plan", argv)
    from twinshard.predict import predict, write_files  # transformers is slow to import, and --help needs none.

    forecast, refusal = predict(config)
    print(printable(str(forecast)))
    write_files(forecast, config)
    if refusal:
        raise refusal
