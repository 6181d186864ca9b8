"""Read documents and chats from files and datasets, a little at a time."""

import glob
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from twinshard.errors import TwinshardError
from twinshard.limits import parse_json

DATASET_PREFIX = "hf:"
_PIECE_CHARS = 1 << 16
_CONTEXT_CHARS = 64
_MAX_WHOLE_CHARS = 1 << 20  # A tokenizer needs over 100 bytes for each character, so a longer text is cut into pieces.
_MAX_LINE_CHARS = 1 << 25
_MAX_MESSAGES = 2000  # Finding the replies renders the chat up to each of them, which takes quadratic time.
_JSON_LINES = {".jsonl", ".ndjson", ".json"}
_TABLES = {".csv", ".tsv", ".parquet", ".arrow"}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_NOT_UTF8 = re.compile("[\0\ud800-\udfff]")  # Undecodable bytes arrive as surrogates, and UTF-16 has zeros.
_SURROGATE = re.compile("[\ud800-\udfff]")
# Where tokenizers end a word: at a lone space, or else at the start of a line.
_LAST_BREAK = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))


@dataclass
class Text:
    """A document, or one piece of a long one."""

    text: str
    before: str = ""  # This is the end of the piece that came before.
    is_last: bool = True


@dataclass
class Chat:
    """A conversation whose messages have been checked. `place` names its file and line, for errors."""

    messages: list[dict[str, Any]]
    tools: Any
    place: str


def find_sources(names: Sequence[str], *, skip: Sequence[str | Path] = ()) -> list[str]:
    """Expand folders and patterns into files, in an order that is the same on every host, leaving out `skip`."""
    skipped = {Path(path).resolve() for path in skip}
    sources = []
    for name in names:
        if name.startswith(DATASET_PREFIX) or os.path.isfile(name):
            sources.append(name)
            continue
        matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        files = dict.fromkeys(file for match in matches for file in _files(Path(match), skipped))
        if not files:
            raise TwinshardError(f"no data at {name}. Pass files, a folder, or {DATASET_PREFIX}NAME for a dataset.")
        sources += files
    return sources


def _files(path: Path, skipped: set[Path]) -> Iterator[str]:
    real = path.resolve()
    if real in skipped:
        return
    if not path.is_dir():
        yield str(path)
        return
    for child in sorted(path.iterdir()):
        if not child.name.startswith("."):
            yield from _files(child, skipped | {real})  # A symbolic link may lead back up.


def read(sources: Sequence[str], text_field: str) -> Iterator[Text | Chat]:
    """Every record of the sources. With none, the Python language reference from the standard library."""
    if not sources:
        from pydoc_data.topics import topics

        yield from (Text(topics[name]) for name in sorted(topics))
    for source in sources:
        if source.startswith(DATASET_PREFIX):
            yield from _read_dataset(source, text_field)
            continue
        suffix = Path(source.lower().removesuffix(".gz")).suffix
        if suffix in _TABLES:
            raise TwinshardError(f"{source} is a table. Pass its folder as --data {DATASET_PREFIX}FOLDER.")
        opener: Any = gzip.open if source.lower().endswith(".gz") else open
        try:
            with opener(source, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
                yield from _read_lines(file, source, text_field) if suffix in _JSON_LINES else _read_text(file, source)
        except (OSError, EOFError, zlib.error) as error:
            raise TwinshardError(f"cannot read {source}: {error}") from None


def _check_encoding(text: str, source: str, line: int) -> None:
    if found := _NOT_UTF8.search(text):
        line += text.count("\n", 0, found.start())
        raise TwinshardError(f"{source}, line {line}: this is not UTF-8 text. Save it as UTF-8, or leave the file out.")


def _read_text(file: IO[str], source: str) -> Iterator[Text]:
    def chunks(line: int = 1) -> Iterator[str]:
        while more := file.read(_PIECE_CHARS):
            _check_encoding(more, source, line)
            line += more.count("\n")
            yield more

    return _pieces(chunks())


def _pieces(chunks: Iterable[str]) -> Iterator[Text]:
    """Cut one document anew, between words."""
    held, before = "", ""
    for more in chunks:
        held += more
        if len(held) >= _PIECE_CHARS:
            cut = next((found.end() for pattern in _LAST_BREAK if (found := pattern.match(held))), len(held) - 1)
            yield Text(held[:cut], before, is_last=False)
            before, held = held[:cut][-_CONTEXT_CHARS:], held[cut:]
    if before or held.strip():
        yield Text(held, before)


def _read_lines(file: IO[str], source: str, text_field: str) -> Iterator[Text | Chat]:
    for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARS + 1), ""), 1):
        place = f"{source}, line {number}"
        if len(line) > _MAX_LINE_CHARS:
            raise TwinshardError(
                f"{place}: the limit for a line is {_MAX_LINE_CHARS:,} characters. "
                "Put one object on each line, and a longer document in a .txt file."
            )
        _check_encoding(line, source, number)
        if not line.strip():
            continue
        try:
            record = parse_json(line.removeprefix("\ufeff"))  # Files joined by `cat` keep their byte-order marks.
        except ValueError as error:
            problem = f"{error.msg}, column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise TwinshardError(f"{place}: not valid JSON ({problem}). Put one object on each line.") from None
        yield from _read_record(record, place, text_field)


def _read_dataset(source: str, text_field: str) -> Iterator[Text | Chat]:
    try:
        import datasets
    except ImportError:
        raise TwinshardError(f"{source} needs the datasets package: pip install 'twinshard[datasets]'") from None
    name, subset, split = [*source.removeprefix(DATASET_PREFIX).split(":", 2), "", ""][:3]
    try:
        dataset = datasets.load_dataset(name, subset or None, split=split or "train", streaming=True)
        for number, record in enumerate(dataset, 1):
            yield from _read_record(record, f"{source}, record {number}", text_field)
    except (OSError, ValueError) as error:
        raise TwinshardError(f"cannot read {source}: {error}") from None


def _read_record(record: Any, place: str, text_field: str) -> Iterator[Text | Chat]:
    if not isinstance(record, dict):
        raise TwinshardError(f"{place}: expected a JSON object, found {type(record).__name__}. Put one on each line.")
    if record.get("messages") is not None and text_field == "text":
        yield Chat(_checked_messages(record["messages"], place), record.get("tools"), place)
    elif isinstance(text := record.get(text_field), str):
        check_characters(text, place)
        if len(text) > _MAX_WHOLE_CHARS:
            yield from _pieces(text[start : start + _PIECE_CHARS] for start in range(0, len(text), _PIECE_CHARS))
        elif text.strip():
            yield Text(text)
    elif text_field in record:
        raise TwinshardError(f"{place}: {text_field!r} should be a string, and is {str(text)[:40]}.")
    else:
        raise TwinshardError(
            f"{place}: expected {text_field!r} or 'messages', found {[*record][:20]}. --text-field names another field."
        )


def check_characters(text: str, place: str) -> None:
    """JSON can spell half of a character, which no tokenizer takes."""
    if found := _SURROGATE.search(text):
        raise TwinshardError(f"{place}: {found.group()!a} is half of a character. Mend or remove it.")


def _checked_messages(messages: Any, place: str) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise TwinshardError(f"{place}: 'messages' should be a list of objects with a 'role' and a 'content'.")
    if len(messages) > _MAX_MESSAGES:
        raise TwinshardError(f"{place}: the limit for a chat is {_MAX_MESSAGES:,} messages. Split it, or remove it.")
    for number, message in enumerate(messages, 1):
        if (role := message.get("role")) not in _ROLES:
            raise TwinshardError(f"{place}: message {number} has the role {role!r}. Use one of {', '.join(_ROLES)}.")
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise TwinshardError(f"{place}: message {number} needs a 'content' that is a string.")
    if not any(message["role"] == "assistant" for message in messages):
        raise TwinshardError(f"{place}: no message has the role 'assistant', so there is no reply to learn.")
    # Datasets fill the fields that a message lacks with None, which templates would print.
    return [{"content": ""} | {key: value for key, value in item.items() if value is not None} for item in messages]
