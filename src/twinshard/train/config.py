"""The options of a run, from one YAML file and the command line."""

import argparse
import dataclasses
import difflib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml

from twinshard.errors import TwinshardError


def _checked(convert: Callable[[str], Any], accept: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            if accept(value := convert(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}")

    return read


def _one_of(*choices: str) -> Callable[[str], Any]:
    return _checked(str, choices.__contains__, f"one of {', '.join(choices)}")


_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_switch = _checked(lambda text: _TRUTH.get(text.lower()), lambda value: value is not None, "true or false")
_text = _checked(str, bool, "a value")
_path = _checked(os.path.expanduser, bool, "a name")
_count = _checked(int, lambda value: value >= 0, "a whole number, 0 or more")
_size = _checked(int, lambda value: value > 0, "a whole number above 0")
_amount = _checked(float, lambda value: 0 <= value < math.inf, "a number, 0 or more")
_positive = _checked(float, lambda value: 0 < value < math.inf, "a number above 0")
_fraction = _checked(float, lambda value: 0 <= value < 1, "a number from 0 to below 1")


def _option(default: Any, read: Callable[[str], Any], summary: str, *, free: bool = False) -> Any:
    """A `free` option may change when a run resumes. Any other change makes it a different run."""
    return dataclasses.field(default=default, metadata={"read": read, "summary": summary, "free": free})


@dataclass(frozen=True, kw_only=True)
class Config:
    """Every option. Those that default to None are resolved from the model, the data and the ranks."""

    model: str | None = _option(None, _path, "a hub name, a folder or a config .json; default: a tiny Llama")
    from_scratch: bool = _option(False, _switch, "take only the shape of the model, with new weights")
    tokenizer: str | None = _option(None, _path, "a hub name, a folder or 'bytes'; default: the model's", free=True)
    lora_rank: int = _option(0, _count, "train LoRA adapters of this rank, and freeze the rest")
    lora_alpha: int | None = _option(None, _size, "LoRA's scale; default: twice the rank")
    lora_targets: tuple[str, ...] = _option((), _text, "modules to adapt; default: all linear layers but the head")

    # The data is compared by its tokens, so it may move.
    data: tuple[str, ...] = _option((), _path, "files, folders, patterns or hf:NAME[:CONFIG[:SPLIT]]", free=True)
    validation_data: tuple[str, ...] = _option((), _path, "as --data; default: rows held out of it", free=True)
    validation_fraction: float = _option(0.02, _fraction, "the share of rows held out, up to 512 rows")
    text_field: str = _option("text", _text, "the field of a record that holds its text", free=True)
    chat_template: str | None = _option(None, _path, "a Jinja file; default: the tokenizer's template", free=True)
    seq_len: int | None = _option(None, _size, "tokens in a row; default: 2048, or the model's limit")
    isolate_documents: bool = _option(True, _switch, "documents that share a row do not attend to each other")
    token_cache: str | None = _option(None, _path, "a folder for tokenised data; default: OUT/tokens", free=True)

    steps: int | None = _option(None, _size, "optimizer steps; default: --epochs, or 300 on the tiny Llama", free=True)
    epochs: float | None = _option(None, _positive, "passes over the data, unless --steps is set", free=True)
    batch_size: int | None = _option(None, _size, "rows in a step, over all ranks; default: 16, or one for each rank")
    lr: float | None = _option(None, _positive, "peak learning rate; default: 2e-5, LoRA 2e-4, from scratch 3e-4")
    warmup: float = _option(0.05, _amount, "warm-up steps, or their share if below 1")
    decay: str = _option("cosine", _one_of("cosine", "linear", "constant"), "cosine, linear or constant")
    final_lr_fraction: float = _option(0.1, _fraction, "the last learning rate, as a share of the peak")
    weight_decay: float = _option(0.1, _amount, "AdamW's decay of matrices")
    beta2: float = _option(0.95, _fraction, "AdamW's second beta")
    clip: float = _option(1.0, _amount, "the largest gradient norm; 0 turns clipping off")
    seed: int = _option(0, _count, "seeds the weights, the order of the rows and dropout")

    ranks: int | None = _option(None, _size, "processes to start; default: every GPU, else 2", free=True)
    timeout: float | None = _option(None, _positive, "seconds to wait for other ranks; default: torch's", free=True)
    micro_batch_size: int | None = _option(None, _size, "rows in one forward; default: 2048 tokens", free=True)
    dtype: str | None = _option(None, _one_of("bfloat16", "float32"), "of compute; default: bfloat16 on GPUs")
    memory_budget: str = _option("auto", _text, "for one rank: auto, a size like 70GiB, a fraction, none", free=True)
    defer_reduction: bool | None = _option(
        None, _switch, "let the plan reduce once per step, which changes rounding; default: on GPUs", free=True
    )
    attention: str | None = _option(None, _text, "a transformers attention, such as flash_attention_2", free=True)

    out: str | None = _option(None, _path, "the run's folder; default: one in runs/ for these options", free=True)
    save_every: int = _option(100, _count, "steps between checkpoints; 0 saves only at the end", free=True)
    keep: int = _option(2, _size, "checkpoints to keep", free=True)
    validate_every: int = _option(100, _count, "steps between validations; 0 validates only at the end", free=True)
    allow_changes: bool = _option(False, _switch, "resume although options or data differ", free=True)
    tensorboard: bool = _option(False, _switch, "also log to OUT/tensorboard", free=True)
    peak_tflops: float | None = _option(None, _positive, "one rank's peak, for MFU; default: measured", free=True)
    prompt: str = _option("The ", _text, "the start of the final sample", free=True)
    sample_tokens: int | None = _option(None, _count, "its length; default: 48, or 200 bytes", free=True)

    def as_dict(self) -> dict[str, Any]:
        """Every option, in types that JSON and YAML give back unchanged."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}

    def identity(self) -> dict[str, Any]:
        """The options that make this run what it is."""
        return {name: value for name, value in self.as_dict().items() if not _FIELDS[name].metadata["free"]}


_FIELDS = {field.name: field for field in dataclasses.fields(Config)}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TwinshardError(f"{message}. See `twinshard train --help`.")


def parse(argv: Sequence[str]) -> Config:
    """Read the command line, which overrides the YAML file that it may name."""
    parser = _Parser(
        prog="twinshard train",
        usage="%(prog)s [FILE.yaml] [options]",
        description="Pre-train or fine-tune a causal language model. The same command again resumes the run.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("file", nargs="?", default=None, metavar="FILE.yaml", help="options, as `save_every: 50`")
    for name, field in _FIELDS.items():
        summary = field.metadata["summary"]
        shape: dict[str, Any] = {}
        if field.default == ():
            shape = {"nargs": "+", "action": "extend"}
        elif field.metadata["read"] is _switch:
            shape = {"nargs": "?", "const": True}
        if field.default:
            summary += f"; default: {field.default!r}"
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=field.metadata["read"], help=summary, metavar="X", **shape)
    flags = vars(parser.parse_args([_dashed(word) for word in argv]))
    file = flags.pop("file")
    values = _read_yaml(Path(file)) if file else {}
    if "epochs" in flags:
        values.pop("steps", None)
    values |= {name: tuple(value) if isinstance(value, list) else value for name, value in flags.items()}
    return Config(**values)


def _dashed(word: str) -> str:
    """Accept a flag that is spelled like its YAML key."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _read_yaml(path: Path) -> dict[str, Any]:
    # Nodes, not values: they know their line, keep a repeated key, and leave `1e-4` to the option's own reader.
    try:
        with path.open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise TwinshardError(f"cannot read the options in {path}: {error}") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise TwinshardError(f"{path} should hold options, as in `steps: 100`. Pass data with --data.")
    values: dict[str, Any] = {}
    for key, node in root.value if root else ():
        name, place = str(key.value).replace("-", "_"), f"{path}, line {key.start_mark.line + 1}"
        if name not in _FIELDS:
            guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, _FIELDS, 1))
            raise TwinshardError(f"{place}: unknown key {key.value!r}.{guess} See `twinshard train --help`.")
        if name in values:
            raise TwinshardError(f"{place}: {name} is set twice. Keep one.")
        try:
            values[name] = _read_node(node, _FIELDS[name])
        except argparse.ArgumentTypeError as error:
            raise TwinshardError(f"{place}: {name}: {error}.") from None
    return values


def _read_node(node: yaml.Node, field: dataclasses.Field[Any]) -> Any:
    if node.tag.endswith(":null"):
        return field.default
    is_list = field.default == ()
    items = node.value if is_list and isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise argparse.ArgumentTypeError("expected a list of names" if is_list else "expected one value")
    values = tuple(field.metadata["read"](item.value) for item in items)
    return values if is_list else values[0]
