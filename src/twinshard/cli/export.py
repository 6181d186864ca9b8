"""`twinshard export`: turn a checkpoint, or a run's latest one, into a folder that transformers loads."""

from collections.abc import Sequence

from twinshard.cli.parser import parse
from twinshard.errors import printable
from twinshard.train.config import ExportConfig


def main(argv: Sequence[str]) -> None:
    config = parse(ExportConfig, "export", argv)
    from twinshard.train.export import export_run  # torch is slow to import, and --help needs none.

    print(printable(f"Exported {export_run(config)} to {config.out}"))
    if not (config.out / "tokenizer_config.json").exists():
        print("It has no tokenizer. To add one, pass --tokenizer and --overwrite.")
