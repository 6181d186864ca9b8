"""Input past a limit gets one line that names the option, or the file and the line."""

import dataclasses
import json

import pytest

from twinshard import TwinshardError
from twinshard.bench import BenchConfig
from twinshard.cli.main import main
from twinshard.cli.parser import parse
from twinshard.cli.train import parse as parse_train
from twinshard.plan.job import PlanConfig
from twinshard.train import TrainConfig

ALIASES = ", ".join(f"&a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12))


@pytest.mark.parametrize("kind, first", [(TrainConfig, []), (BenchConfig, []), (PlanConfig, ["llama3-8b"])])
def test_no_number_is_unbounded(kind, first):
    names = [field.name for field in dataclasses.fields(kind) if {"int", "float"} & _words(field.type)]
    assert len(names) > 12
    for flag in (f"--{name.replace('_', '-')}" for name in names):
        for text in ("1" * 23, "9" * 5000, "1e308", "inf", "nan", "-1", ""):
            with pytest.raises(TwinshardError, match=f"^argument {flag}: expected .{{9,200}}$"):
                parse(kind, "command", [*first, f"{flag}={text}"])


def _words(annotation):
    return set(getattr(annotation, "__name__", str(annotation)).split(" | "))


def test_the_largest_seed_is_torchs():
    assert parse_train(["--seed", str(2**64 - 1)]).seed == 2**64 - 1
    with pytest.raises(TwinshardError, match="up to 18,446,744,073,709,551,615"):
        parse_train(["--seed", str(2**64)])


@pytest.mark.parametrize(
    "argv, content, message",
    [
        ("plan llama3-8b --gpus 1000000000", "", "--gpus: expected a whole number above 0, up to 131,072"),
        ("plan llama3-8b --sequences 1000000", "", "limited to 16,777,216"),
        ("train --ranks 100000", "", "--ranks is 100000"),
        ("train --prompt \udcff", "", "--prompt: expected a value"),
        (f"export {'x' * 300} out", "", "too long"),
        ("train FILE", "steps: 1\ndata: " + "[" * 10**5, "FILE, line 2: nested too deeply"),
        ("train FILE", "steps: 1\n#" + "x" * 2**20, "FILE: the file passes the limit of 1 MiB in line 2"),
        ("train FILE", f"? [&a0 x, {ALIASES}]\n: 1", "FILE, line 1: a key should be the name of an option"),
        ("train FILE", 'out: "a\\0"', "FILE, line 1: out: expected a name"),
        ("train FILE", 'out: "\\UFFFFFFFF"', "cannot read the options in FILE"),
        ("plan FILE", '{"model_type": "llama",\n"a": ' + "[" * 10**5, "FILE: nested more than 64 levels deep: line 2"),
        ("plan FILE", json.dumps({"model_type": "qwen2", "num_hidden_layers": 10**9}), "FILE: num_hidden_layers is"),
    ],
    ids=range(12),
)
def test_a_refusal_names_its_place(tmp_path, monkeypatch, capsys, argv, content, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "FILE").write_text(content)
    assert main(argv.split()) == 1
    assert message in capsys.readouterr().err
