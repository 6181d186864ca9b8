"""Fills a command's config dataclass from the command line, and from the YAML file that it may name."""

import argparse
import dataclasses
import difflib
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import yaml

from twinshard.errors import TwinshardError
from twinshard.fields import REQUIRED, SWITCH
from twinshard.limits import read_small_file

Config = TypeVar("Config")
Field = dataclasses.Field[Any]


class _Parser(argparse.ArgumentParser):
    """Raises its errors, so that a job of many ranks shows them once."""

    def error(self, message: str) -> NoReturn:
        raise TwinshardError(f"{message}. See `{self.prog} --help`.")


def parse(kind: type[Config], command: str, argv: Sequence[str], *, takes_file: bool = False) -> Config:
    """Flags override the file. The first paragraph of the dataclass's docstring opens the help."""
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    positional = ["[FILE.yaml]"] * takes_file + [name for name, field in fields.items() if field.default is REQUIRED]
    parser = _Parser(
        prog=f"twinshard {command}",
        usage=" ".join(["%(prog)s", *positional, "[options]"]),
        description=str(kind.__doc__).split("\n\n")[0],
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    if takes_file:
        parser.add_argument("file", nargs="?", metavar="FILE.yaml", help="options, as `save_every: 50`")
    section: Any = parser
    for field in fields.values():
        section = parser.add_argument_group(field.metadata["heading"]) if "heading" in field.metadata else section
        _add_argument(parser if field.default is REQUIRED else section, field)
    given = vars(parser.parse_args([_dashed(word) for word in argv]))
    values = _read_yaml(given.pop("file"), fields, parser.prog) if "file" in given else {}
    for name, text in given.items():
        values.pop(fields[name].metadata.get("replaces"), None)
        try:
            values[name] = _read(fields[name], text)
        except ValueError as error:
            parser.error(f"argument {_flag(fields[name])}: {error}")
    return kind(**values)


def _flag(field: Field) -> str:
    return field.name if field.default is REQUIRED else _dashed(f"--{field.name}")


def _dashed(word: str) -> str:
    """Accept a flag that is spelled like its YAML key."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _add_argument(section: Any, field: Field) -> None:
    read, summary, shape = field.metadata["read"], field.metadata["summary"], dict[str, Any]()
    if field.default is not REQUIRED:
        shape = {"metavar": read.metavar} if read else {"action": "store_true"}
        summary += f"; default: {field.default!r}" if field.default and "default" not in summary else ""
    if field.default == ():
        shape |= {"nargs": "+", "action": "extend"}
    elif read is SWITCH or "alone" in field.metadata:
        shape |= {"nargs": "?", "const": True}
    section.add_argument(_flag(field), help=summary, **shape)


def _read(field: Field, text: str | list[str] | bool) -> Any:
    read = field.metadata["read"]
    return tuple(map(read, text)) if isinstance(text, list) else text is True or read(text)


def _read_yaml(path: str, fields: dict[str, Field], command: str) -> dict[Any, Any]:
    # Unlike values, nodes know their line, keep a repeated key, and leave `1e-4` to the option's own reader.
    try:
        loader = yaml.SafeLoader(read_small_file(path, max_mib=1))
        loader.name = path
        root = loader.get_single_node()
    except RecursionError:
        raise TwinshardError(f"{path}, line {loader.line + 1}: nested too deeply. Give a value, or one list.") from None
    except (OSError, ValueError, OverflowError, yaml.YAMLError) as error:
        raise TwinshardError(f"cannot read the options in {path}: {error}") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise TwinshardError(f"{path} should hold options, as in `steps: 100`. Pass data with --data.")
    values = {}
    for key, node in root.value if root else ():
        place = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):  # Through aliases, a short key could take gigabytes to print.
            raise TwinshardError(f"{place}: a key should be the name of an option. See `{command} --help`.")
        name = key.value.replace("-", "_")
        if name not in fields:
            guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, fields, 1))
            raise TwinshardError(f"{place}: unknown key {key.value!r}.{guess} See `{command} --help`.")
        if name in values:
            raise TwinshardError(f"{place}: {name} is set twice. Keep one.")
        try:
            values[name] = _read_node(fields[name], node)
        except ValueError as error:
            raise TwinshardError(f"{place}: {name}: {error}.") from None
    return values


def _read_node(field: Field, node: yaml.Node) -> Any:
    if node.tag.endswith(":null"):
        return field.default
    is_list = field.default == ()
    items = node.value if is_list and isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise ValueError("expected a list of names" if is_list else "expected one value")
    return _read(field, [item.value for item in items] if is_list else node.value)
