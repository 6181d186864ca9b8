"""Reads the small files that configure a job, in bounded time and memory whatever they hold."""

import json
import os
import re
from typing import Any

MAX_DEPTH = 64
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|([\[{])|([\]}])')


def read_small_file(path: str | os.PathLike[str], *, max_mib: int) -> bytes:
    """Raise ValueError if the file is larger. Its stated size is not trusted, because a pipe or a device has none."""
    with open(path, "rb") as file:
        content = file.read(max_mib * 2**20 + 1)
    if len(content) > max_mib * 2**20:
        line = content.count(b"\n") + 1
        raise ValueError(f"the file passes the limit of {max_mib} MiB in line {line}")
    return content


def parse_json(text: str) -> Any:
    """Like `json.loads`, but deep nesting is an error too, since it would overflow the stack of any later reader."""
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text) if text.count("[") + text.count("{") > MAX_DEPTH else ():
        if (depth := depth + bool(token[1]) - bool(token[2])) > MAX_DEPTH:
            raise json.JSONDecodeError(f"nested more than {MAX_DEPTH} levels deep", text, token.start())
    return json.loads(text)


def read_json(path: str | os.PathLike[str]) -> Any:
    """Raise OSError, or a ValueError that names the line."""
    content = read_small_file(path, max_mib=16)
    return parse_json(content.decode(json.detect_encoding(content)))
