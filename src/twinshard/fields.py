"""Declares each option of a command once, as a field of its config dataclass.

`cli/parser.py` derives the flags, the YAML keys and the help from these fields.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple


class Reader(NamedTuple):
    """Turns an option's text into its value."""

    convert: Callable[[str], Any]
    accept: Callable[[Any], object]
    wanted: str  # This completes "expected ..." in an error.
    metavar: str = "X"

    def __call__(self, text: str) -> Any:
        with contextlib.suppress(ValueError):
            if self.accept(value := self.convert(text)):
                return value
        raise ValueError(f"expected {self.wanted}, got {text[:80]!r}")


def option(default: Any, read: Reader | None, summary: str, **metadata: Any) -> Any:
    """A field that a user can set. Without a reader it is a plain flag, and without a default it is positional.

    A `heading` starts a section of the help. A flag that may stand `alone` is then True. A flag
    drops from the YAML file the key that it `replaces`.
    """
    return dataclasses.field(default=default, metadata={"read": read, "summary": summary, **metadata})


def one_of(*choices: str) -> Reader:
    return Reader(str.lower, choices.__contains__, f"one of {', '.join(choices)}", f"{{{','.join(choices)}}}")


def whole(least: int, most: int) -> Reader:
    wanted = f"a whole number {'above 0' if least else 'from 0'}, up to {most:,}"
    return Reader(int, lambda value: least <= value <= most, wanted, "N")


REQUIRED = dataclasses.MISSING
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
SWITCH = Reader(lambda text: _TRUTH.get(text.lower()), lambda value: value is not None, "true or false")
# No system call takes a zero byte, and no tokenizer takes the surrogates that stand for undecodable bytes.
TEXT = Reader(str, lambda text: text.encode() and "\0" not in text, "a value")
NAME = Reader(os.path.expanduser, lambda name: os.fsencode(name) and "\0" not in name, "a name")
PATH = Reader(lambda text: Path(NAME(text)), bool, "a name", "FILE")
COUNT, SIZE = whole(0, 10**9), whole(1, 10**9)
RANKS, TOKENS = whole(1, 2**17), whole(1, 2**20)
AMOUNT = Reader(float, lambda value: 0 <= value <= 1e9, "a number from 0 to 1e9")
POSITIVE = Reader(float, lambda value: 1e-15 <= value <= 1e9, "a number above 0, from 1e-15 to 1e9")
FRACTION = Reader(float, lambda value: 0 <= value < 1, "a number from 0 to below 1")
