"""Before the first step: resolve the options, claim the folder, and tokenise the data."""

import dataclasses
import datetime
import functools
import math
import shutil
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from twinshard.comm.groups import channel_of
from twinshard.data.corpus import Corpus, Order, digest, prepare
from twinshard.data.records import find_sources
from twinshard.data.tokens import PLAIN_CHAT_TEMPLATE
from twinshard.errors import TwinshardError
from twinshard.train.config import Config
from twinshard.train.folder import RunFolder
from twinshard.train.logs import say
from twinshard.train.model import Design

Result = TypeVar("Result")
_MAX_HELD_OUT_ROWS = 512
_PATIENCE = datetime.timedelta(days=7)  # tokenising a large corpus outlasts the process group's timeout


def on_first_rank(function: Callable[..., Result], *args: Any) -> Result:
    """Run `function` on rank 0. Every rank gets its result, or its error."""
    channel = channel_of(dist.group.WORLD)
    outcome: Any = None
    if dist.get_rank() == 0:
        try:
            outcome = function(*args)
        except (TwinshardError, OSError) as error:
            outcome = TwinshardError(str(error))
    if channel is not None:
        outcome = channel.broadcast(outcome, timeout=_PATIENCE)
    if isinstance(outcome, TwinshardError):
        raise outcome
    return outcome


@dataclass
class Start:
    """What rank 0 found, and tells the others."""

    config: Config
    training: Path
    validation: Path | None
    step: int  # of the checkpoint to resume from, or 0


class Data:
    """The rows to train on, in their order, and the rows to validate on."""

    def __init__(self, config: Config, training: Path, validation: Path | None) -> None:
        self.training = Corpus(training)
        self.validation = Corpus(validation) if validation else self.training
        num_held_out = min(_MAX_HELD_OUT_ROWS, int(config.validation_fraction * len(self.training)))
        self.order = Order(len(self.training), num_held_out=0 if validation else num_held_out, seed=config.seed)
        self.validation_rows = range(len(self.validation)) if validation else self.order.held_out


def set_up(config: Config, design: Design, folder: RunFolder) -> Start:
    """Rank 0's part. A run that is refused leaves the folder as it was."""
    assert config.seq_len and config.batch_size
    cache = Path(config.token_cache or folder.path / "tokens")
    validation_sources = find_sources(config.validation_data, skip=[folder.path, cache])
    sources = find_sources(config.data, skip=[folder.path, cache, *validation_sources])
    folder.claim()
    model_hash = digest([design.file_content or config.model, design.shape.get_text_config().vocab_size])
    identity = config.identity() | {"model_hash": model_hash}
    folder.check(identity, allow_changes=config.allow_changes)  # before the slow part

    wanted: Container[Path | None] = set(cache.glob("*"))
    if not wanted:
        say(f"Tokenising {', '.join(config.data[:3]) or 'the Python language reference'}")
    tokenise = functools.partial(
        prepare, tokenizer=design.tokenizer, seq_len=config.seq_len, text_field=config.text_field, cache=cache
    )
    try:
        training, validation = tokenise(sources), tokenise(validation_sources) if validation_sources else None
        data = Data(config, training, validation)
        steps = config.steps or math.ceil((config.epochs or 1) * data.order.num_training_rows / config.batch_size)
        identity |= {"data_hash": data.training.facts["digest"], "steps": steps}
        folder.check(identity, allow_changes=config.allow_changes)
        if (step := max(folder.saved_steps(), default=0)) > steps:
            raise TwinshardError(f"{folder.path} is at step {step}, past --steps {steps}. Choose a new --out.")
        wanted = {training, validation}
    finally:
        for facts in [] if config.token_cache else list(cache.glob("*/corpus.json")):
            if facts.parent not in wanted:
                shutil.rmtree(facts.parent)

    if (before := folder.held_run().get("steps", steps)) != steps:
        say(f"The run had {before} steps and now has {steps}. The learning rate follows the new schedule.")
    if data.training.facts["num_chats"] and not design.tokenizer.chat_template:
        design.tokenizer.chat_template = PLAIN_CHAT_TEMPLATE
        say("The tokenizer has no chat template, so a plain one is used, and saved with it.")
    _describe(data, num_rows_taken=steps * config.batch_size)
    config = dataclasses.replace(config, steps=steps)
    folder.adopt(identity, config, design.tokenizer)
    return Start(config, training, validation, step)


def _describe(data: Data, *, num_rows_taken: int) -> None:
    facts, num_rows = data.training.facts, data.order.num_training_rows
    if facts["num_split_chats"]:
        say(f"{facts['num_split_chats']:,} of {facts['num_chats']:,} chats are longer than --seq-len, and span rows.")
    say(
        f"{facts['num_tokens']:,} tokens in rows of {facts['seq_len']}: {num_rows:,} rows to train on "
        f"({num_rows_taken / num_rows:.2f} epochs), and {len(data.validation_rows):,} to validate on"
    )
