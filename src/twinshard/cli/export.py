"""`twinshard export`: turn a checkpoint, or a run's latest one, into a folder that transformers loads."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from twinshard.errors import TwinshardError, printable


def main(argv: Sequence[str]) -> int:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="twinshard export", description="Write a folder that transformers loads.")
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or the --out folder of `twinshard train`")
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--tokenizer", help="a hub name or a folder; default: the run's, or the original model's")
    parser.add_argument("--config", help="a hub name or a folder, for a checkpoint that carries no config")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: as saved")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that OUT already holds")
    args = parser.parse_args(argv)
    if not args.overwrite and any(args.out.glob("*.safetensors")):
        raise TwinshardError(f"{str(args.out)!r} already holds a model. Choose another folder, or pass --overwrite.")

    import torch  # only now, so that --help is quick

    from twinshard.hf.export import export

    checkpoint = _latest(args.checkpoint)
    tokenizer = args.tokenizer or _tokenizer_of_run(checkpoint)
    export(
        checkpoint, args.out, tokenizer=tokenizer, config=args.config, dtype=args.dtype and getattr(torch, args.dtype)
    )
    print(printable(f"Exported {checkpoint} to {args.out}"))
    if not (args.out / "tokenizer_config.json").exists():
        print("It has no tokenizer. To add one, pass --tokenizer and --overwrite.")
    return 0


def _latest(path: Path) -> Path:
    from twinshard.checkpoint import is_checkpoint

    if is_checkpoint(path):
        return path
    found = [*path.glob("checkpoints/step-*"), *path.glob("step-*")]
    steps = {
        int(step[1]): one for one in found if (step := re.fullmatch(r"step-(\d+)", one.name)) and is_checkpoint(one)
    }
    if not steps:
        raise TwinshardError(
            f"{str(path)!r} holds no complete checkpoint. Pass a folder that twinshard.save or `twinshard train` wrote."
        )
    return steps[max(steps)]


def _tokenizer_of_run(checkpoint: Path) -> Path | None:
    parent = checkpoint.resolve().parent
    tokenizer = parent.parent / "tokenizer"
    return tokenizer if parent.name == "checkpoints" and tokenizer.is_dir() else None
