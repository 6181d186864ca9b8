"""Before the first step: resolve the options, lock the folder, and tokenise the data."""

import dataclasses
import math
import shutil
from pathlib import Path

from twinshard.data import Corpus, DataConfig, RowOrder, find_sources, prepare
from twinshard.data.corpus import digest
from twinshard.data.tokens import PLAIN_CHAT_TEMPLATE
from twinshard.errors import TwinshardError
from twinshard.train.config import TrainConfig
from twinshard.train.folder import RunFolder
from twinshard.train.logs import say
from twinshard.train.model import ModelSpec

_MAX_HELD_OUT_ROWS = 512


class DataSplit:
    """The rows to train on, in their order, and the rows to validate on."""

    def __init__(self, config: TrainConfig, training: Path, validation: Path | None = None) -> None:
        self.training = Corpus(training)
        self.validation = Corpus(validation) if validation else self.training
        num_held_out = min(_MAX_HELD_OUT_ROWS, int(config.validation_fraction * len(self.training)))
        self.order = RowOrder(len(self.training), num_held_out=0 if validation else num_held_out, seed=config.seed)
        self.validation_rows = range(len(self.validation)) if validation else self.order.held_out


def set_up(config: TrainConfig, spec: ModelSpec, folder: RunFolder) -> tuple[TrainConfig, list[Path], int]:
    """Rank 0's part. Return the resolved options, the folders for `DataSplit`, and the step to resume after.

    A run that is refused leaves the folder as it was.
    """
    assert config.seq_len and config.batch_size
    cache = Path(config.token_cache or folder.path / "tokens")
    validation_sources = find_sources(config.validation_data, skip=[folder.path, cache])
    sources = find_sources(config.data, skip=[folder.path, cache, *validation_sources])
    folder.lock()
    model_hash = digest([spec.file_content or config.model, spec.shape.get_text_config().vocab_size])
    identity = config.identity() | {"model_hash": model_hash}
    folder.check(identity, allow_changes=config.allow_changes)  # Refuse early, before tokenising.

    wanted = list(cache.glob("*"))
    if not wanted:
        say(f"Tokenising {', '.join(config.data[:3]) or 'the Python language reference'}")
    packing = DataConfig(seq_len=config.seq_len, text_field=config.text_field, cache=cache)
    splits = [sources, validation_sources] if validation_sources else [sources]
    try:
        folders = [prepare(each, spec.tokenizer, packing) for each in splits]
        data = DataSplit(config, *folders)
        steps = config.steps or math.ceil((config.epochs or 1) * data.order.num_training_rows / config.batch_size)
        identity |= {"data_hash": data.training.facts["digest"], "steps": steps}
        folder.check(identity, allow_changes=config.allow_changes)
        if (step := max(folder.saved_steps(), default=0)) > steps:
            raise TwinshardError(f"{folder.path} is at step {step}, past --steps {steps}. Choose a new --out.")
        wanted = folders
    finally:  # The run's own cache keeps only the tokens in use, and a refused run adds none.
        for facts in [] if config.token_cache else list(cache.glob("*/corpus.json")):
            if facts.parent not in wanted:
                shutil.rmtree(facts.parent)

    if (before := folder.recorded_identity().get("steps", steps)) != steps:
        say(f"The run had {before} steps and now has {steps}. The learning rate follows the new schedule.")
    if data.training.facts["num_chats"] and not spec.tokenizer.chat_template:
        spec.tokenizer.chat_template = PLAIN_CHAT_TEMPLATE
        say("The tokenizer has no chat template, so a plain one is used, and saved with it.")
    _describe(data, num_rows_taken=steps * config.batch_size)
    config = dataclasses.replace(config, steps=steps)
    folder.record_run(identity, config, spec.tokenizer)
    return config, folders, step


def _describe(data: DataSplit, *, num_rows_taken: int) -> None:
    facts, num_rows = data.training.facts, data.order.num_training_rows
    if facts["num_split_chats"]:
        say(f"{facts['num_split_chats']:,} of {facts['num_chats']:,} chats are longer than --seq-len, and span rows.")
    say(
        f"{facts['num_tokens']:,} tokens in rows of {facts['seq_len']}: {num_rows:,} rows to train on "
        f"({num_rows_taken / num_rows:.2f} epochs), and {len(data.validation_rows):,} to validate on"
    )
