"""The options of a run, and of its export."""

# ruff: noqa: RUF009 (`option` returns a dataclass field)

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinshard import fields
from twinshard.fields import AMOUNT, COUNT, FRACTION, NAME, PATH, POSITIVE, REQUIRED, SIZE, SWITCH, TEXT, one_of, option

# Waits are counted in milliseconds, in 32 bits.
_SECONDS = fields.Reader(float, lambda value: 1 <= value <= 1e6, "a number of seconds from 1 to 1e6")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Pre-train or fine-tune a causal language model. The same command again resumes the run.

    Options that default to None are resolved from the model, the data and the ranks. A `free` option may change when
    a run resumes. Any other change makes it a different run.
    """

    model: str | None = option(None, NAME, "a hub name, a folder or a config .json; default: a tiny Llama")
    from_scratch: bool = option(False, SWITCH, "take only the shape of the model, with new weights")
    tokenizer: str | None = option(None, NAME, "a hub name, a folder or 'bytes'; default: the model's", free=True)
    lora_rank: int = option(0, fields.whole(0, 2**14), "train LoRA adapters of this rank, and freeze the rest")
    lora_alpha: int | None = option(None, SIZE, "LoRA's scale; default: twice the rank")
    lora_targets: tuple[str, ...] = option((), TEXT, "modules to adapt; default: all linear layers but the head")

    # The data is compared by its tokens, so it may move.
    data: tuple[str, ...] = option((), NAME, "files, folders, patterns or hf:NAME[:CONFIG[:SPLIT]]", free=True)
    validation_data: tuple[str, ...] = option((), NAME, "as --data; default: rows held out of it", free=True)
    validation_fraction: float = option(0.02, FRACTION, "the share of rows held out, up to 512 rows")
    text_field: str = option("text", TEXT, "the field of a record that holds its text", free=True)
    chat_template: str | None = option(None, NAME, "a Jinja file; default: the tokenizer's template", free=True)
    seq_len: int | None = option(None, fields.TOKENS, "tokens in a row; default: 2048, or the model's limit")
    isolate_documents: bool = option(True, SWITCH, "documents that share a row do not attend to each other")
    token_cache: str | None = option(None, NAME, "a folder for tokenised data; default: OUT/tokens", free=True)

    steps: int | None = option(None, SIZE, "optimizer steps; default: --epochs, or 300 on the tiny Llama", free=True)
    epochs: float | None = option(None, POSITIVE, "passes over the data, unless --steps", free=True, replaces="steps")
    batch_size: int | None = option(None, SIZE, "rows in a step, over all ranks; default: 16, or one for each rank")
    lr: float | None = option(None, POSITIVE, "peak learning rate; default: 2e-5, LoRA 2e-4, from scratch 3e-4")
    warmup: float = option(0.05, AMOUNT, "warm-up steps, or their share if below 1")
    decay: str = option("cosine", one_of("cosine", "linear", "constant"), "of the learning rate")
    final_lr_fraction: float = option(0.1, FRACTION, "the last learning rate, as a share of the peak")
    weight_decay: float = option(0.1, AMOUNT, "AdamW's decay of matrices")
    beta2: float = option(0.95, FRACTION, "AdamW's second beta")
    clip: float = option(1.0, AMOUNT, "the largest gradient norm; 0 turns clipping off")
    seed: int = option(0, fields.whole(0, 2**64 - 1), "seeds the weights, the order of the rows and dropout")

    ranks: int | None = option(None, fields.RANKS, "processes to start; default: every GPU, else 2", free=True)
    timeout: float | None = option(None, _SECONDS, "seconds to wait for other ranks; default: torch's", free=True)
    micro_batch_size: int | None = option(None, SIZE, "rows in one forward; default: 2048 tokens", free=True)
    dtype: str | None = option(None, one_of("bfloat16", "float32"), "of compute; default: bfloat16 on GPUs")
    memory_budget: str = option("auto", TEXT, "for one rank: auto, a size like 70GiB, a fraction, none", free=True)
    defer_reduction: bool | None = option(
        None, SWITCH, "let the plan reduce once per step, which changes rounding; default: on GPUs", free=True
    )
    attention: str | None = option(None, TEXT, "a transformers attention, such as flash_attention_2", free=True)

    out: str | None = option(None, NAME, "the run's folder; default: one in runs/ for these options", free=True)
    save_every: int = option(100, COUNT, "steps between checkpoints; 0 saves only at the end", free=True)
    keep: int = option(2, SIZE, "checkpoints to keep", free=True)
    validate_every: int = option(100, COUNT, "steps between validations; 0 validates only at the end", free=True)
    allow_changes: bool = option(False, SWITCH, "resume although options or data differ", free=True)
    tensorboard: bool = option(False, SWITCH, "also log to OUT/tensorboard", free=True)
    peak_tflops: float | None = option(None, POSITIVE, "one rank's peak, for MFU; default: measured", free=True)
    prompt: str = option("The ", TEXT, "the start of the final sample", free=True)
    sample_tokens: int | None = option(None, COUNT, "its length; default: 48, or 200 bytes", free=True)

    def as_dict(self) -> dict[str, Any]:
        """Every option, in types that JSON and YAML give back unchanged."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}

    def identity(self) -> dict[str, Any]:
        """The options that make this run what it is."""
        free = {field.name for field in dataclasses.fields(self) if field.metadata.get("free")}
        return {name: value for name, value in self.as_dict().items() if name not in free}


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """Write a folder that transformers loads."""

    checkpoint: Path = option(REQUIRED, PATH, "a checkpoint, or the --out folder of `twinshard train`")
    out: Path = option(REQUIRED, PATH, "the folder to write")
    tokenizer: str | None = option(None, NAME, "a hub name or a folder; default: the run's, or the original model's")
    config: str | None = option(None, NAME, "a hub name or a folder, for a checkpoint that carries no config")
    dtype: str | None = option(None, one_of("float32", "bfloat16", "float16"), "default: as saved")
    overwrite: bool = option(False, None, "replace a model that OUT already holds")
