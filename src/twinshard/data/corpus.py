"""Tokens packed into rows of equal length on disk, and the order in which training reads them."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from twinshard.data import records
from twinshard.data.tokens import Tokens, tokenise
from twinshard.errors import TwinshardError

# A token on disk is 32 bits: its id, whether the loss counts it, and whether it starts a document.
_COUNTED, _START = np.uint32(1 << 31), np.uint32(1 << 30)
_ID = _START - np.uint32(1)
_FORMAT = 1
_NUM_OPEN_ROWS = 64


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """How records become rows, and where the rows are kept."""

    seq_len: int
    cache: Path
    text_field: str = "text"


def digest(value: Any) -> str:
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def prepare(sources: Sequence[str], tokenizer: Any, config: DataConfig) -> Path:
    """Tokenise and pack the sources, unless the cache has them already. Return their folder, for `Corpus`."""
    seq_len, text_field, cache = config.seq_len, config.text_field, config.cache
    stamps = [_stamp(source) for source in sources] or list(records.read((), text_field))
    rules = [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, tokenizer.chat_template]
    folder = cache / digest([_FORMAT, stamps, rules, seq_len, text_field])
    if folder.exists():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache, prefix="partial-") as scratch:
        (partial := Path(scratch, "corpus")).mkdir()
        packer, content = _Packer(seq_len), hashlib.sha256()
        with (partial / "rows.bin").open("wb") as file:
            for rows in packer.pack(tokenise(records.read(sources, text_field), tokenizer)):
                file.write(rows)
                content.update(rows)
            file.flush()
            os.fsync(file.fileno())
        if not packer.counts["num_rows"]:
            raise TwinshardError(f"there is no text to train on in {', '.join(sources[:3])}.")
        facts = {"seq_len": seq_len, "digest": content.hexdigest()[:16], **packer.counts}
        (partial / "corpus.json").write_text(json.dumps(facts))
        if not folder.exists():  # Another run that shares the cache may have been faster.
            shutil.move(partial, folder)
    return folder


def _stamp(source: str) -> Any:
    """What changes when a source does. A dataset on a hub is known by its name alone."""
    if source.startswith(records.DATASET_PREFIX):
        name = source.removeprefix(records.DATASET_PREFIX).split(":")[0]
        return [source, [_stamp(file) for file in records.find_sources([name])] if os.path.exists(name) else []]
    status = os.stat(source)
    return [os.path.abspath(source), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class _Packer:
    """Text flows from row to row. A chat stays whole, in the fullest of a few open rows that has room for it."""

    def __init__(self, seq_len: int) -> None:
        self.seq_len = seq_len
        self.counts = dict.fromkeys(["num_rows", "num_tokens", "num_chats", "num_split_chats"], 0)

    def pack(self, documents: Iterable[Tokens]) -> Iterator[bytes]:
        held = np.empty(0, np.uint32)
        open_rows: list[np.ndarray] = []
        for document in documents:
            words = document.ids | (_COUNTED if document.is_reply is None else document.is_reply * _COUNTED)
            if document.is_first:
                words[0] = words[0] & _ID | _START  # No earlier token of its document can predict it.
            self.counts["num_tokens"] += len(words)
            if document.is_reply is None:
                rows, held = self._cut(np.concatenate([held, words]))
                yield self._finish(rows)
                continue
            self.counts["num_chats"] += 1
            if len(words) > self.seq_len:
                self.counts["num_split_chats"] += 1
                rows, words = self._cut(words)
                words[0] = words[0] & _ID | _START
                yield self._finish(rows)
            fits = [index for index, row in enumerate(open_rows) if len(row) + len(words) <= self.seq_len]
            open_rows.append(np.concatenate([open_rows.pop(fits[-1]), words]) if fits else words)
            open_rows.sort(key=len)
            if len(open_rows) > _NUM_OPEN_ROWS:
                yield self._finish(self._padded(open_rows.pop()))
        for row in (held, *open_rows):
            yield self._finish(self._padded(row))

    def _cut(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Full rows, and the rest. A row repeats the last token of the one before, so that each is predicted once."""
        num_rows = max(0, len(words) - 1) // (self.seq_len - 1)
        starts = np.arange(num_rows)[:, None] * (self.seq_len - 1)
        return words[starts + np.arange(self.seq_len)], words[num_rows * (self.seq_len - 1) :]

    def _padded(self, words: np.ndarray) -> np.ndarray:
        return np.pad(words, (0, self.seq_len - len(words)))[None]

    def _finish(self, rows: np.ndarray) -> bytes:
        rows[:, 0] = rows[:, 0] & _ID | _START
        rows = rows[(rows & _COUNTED).any(1)]  # The mean loss of a row without a target is NaN.
        self.counts["num_rows"] += len(rows)
        return rows.astype("<u4").tobytes()


class Corpus:
    """The packed rows in a folder that `prepare` made. They are memory-mapped, so the folder must outlive this."""

    def __init__(self, folder: Path) -> None:
        try:
            self.facts = json.loads((folder / "corpus.json").read_text())
            shape = self.facts["num_rows"], self.facts["seq_len"]
            self.rows = np.memmap(folder / "rows.bin", "<u4", "r", shape=shape)
        except (OSError, ValueError) as error:
            raise TwinshardError(
                f"cannot read the tokens in {folder}: {error}. Every host must see that folder. "
                "If it is damaged, delete it, and it is made again."
            ) from None

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, rows: Sequence[int], *, isolate_documents: bool = True) -> dict[str, torch.Tensor]:
        """The arguments of a transformers causal LM."""
        words = np.asarray(self.rows[list(rows)])
        ids = (words & _ID).astype(np.int64)
        batch = {"input_ids": ids, "labels": np.where(words & _COUNTED, ids, -100)}
        if isolate_documents:  # transformers starts a new attention mask wherever the positions start again.
            columns = np.arange(words.shape[1])
            batch["position_ids"] = columns - np.maximum.accumulate(np.where(words & _START, columns, 0), axis=1)
        return {name: torch.from_numpy(array) for name, array in batch.items()}


def shuffled(index: int, size: int, key: str) -> int:
    """Item `index` of a random order of `range(size)`. A Feistel network needs no table of that size."""
    half_bits = (size.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << half_bits)
        for round_ in range(6):
            noise = hashlib.blake2b(f"{key}/{round_}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(noise) % (1 << half_bits)
        if (index := left << half_bits | right) < size:
            return index


class RowOrder:
    """Which row stands at each position of a run. It is a pure function, so resuming needs only the position."""

    def __init__(self, num_rows: int, *, num_held_out: int, seed: int) -> None:
        self.num_rows, self.seed = num_rows, seed
        self.num_training_rows = num_rows - num_held_out
        self.held_out = [shuffled(index, num_rows, "split") for index in range(self.num_training_rows, num_rows)]

    def __getitem__(self, position: int) -> int:
        epoch, index = divmod(position, self.num_training_rows)
        return shuffled(shuffled(index, self.num_training_rows, f"{self.seed}/{epoch}"), self.num_rows, "split")
