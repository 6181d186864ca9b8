"""Options from YAML and from flags."""

from pathlib import Path

import pytest

from twinshard import TwinshardError
from twinshard.cli.main import main
from twinshard.cli.train import parse
from twinshard.train import TrainConfig
from twinshard.train.step import learning_rate


def test_flags_override_the_file_wherever_they_stand(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_bytes(
        "\ufeffsteps: 7\r\n\r\nlr: 1e-4\r\nsave-every: 5\r\ndata: a.txt\r\nout: 010\r\nmodel:\r\n".encode()
    )
    expected = TrainConfig(steps=9, lr=1e-4, save_every=5, data=("a.txt",), out="010", seq_len=33, tensorboard=True)
    assert parse(["--steps", "9", str(path), "--seq_len=33", "--tensorboard"]) == expected
    assert parse([str(path), "--data", "b", "c", "--data", "d"]).data == ("b", "c", "d")
    assert parse([str(path), "--epochs", "2"]).steps is None


@pytest.mark.parametrize(
    "text, message",
    [
        ("steps: 1\nsave_evry: 2", "line 2: unknown key 'save_evry'. Did you mean save_every?"),
        ("steps: 1\nsteps: 2", "line 2: steps is set twice"),
        ("steps: 1.5", "line 1: steps: expected a whole number above 0"),
        ("lr: nan", "expected a number above 0"),
        ("lr: [1, 2]", "expected one value"),
        ("just some text", "should hold options"),
        ("a: [", "cannot read the options"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(TwinshardError, match=message):
        parse([str(tmp_path / "job.yaml")])


def test_an_error_is_one_line_without_escape_codes(capsys):
    assert main(["train", "--\x1b[2Jstep", "3"]) == 1
    assert capsys.readouterr().err == (
        "twinshard train: unrecognized arguments: --\\x1b[2Jstep. See `twinshard train --help`.\n"
    )


def test_the_examples_parse():
    paths = list((Path(__file__).parents[2] / "examples" / "train").glob("*.yaml"))
    assert paths and all(parse([str(path)]).model for path in paths)


@pytest.mark.parametrize(
    "decay, rates",
    [("linear", [1, 2, 2, 1.5, 1, 0.5]), ("cosine", [1, 2, 2, 1.625, 0.875, 0.5]), ("constant", [1, 2, 2, 2, 2, 2])],
)
def test_warm_up_and_decay(decay, rates):
    config = TrainConfig(lr=2, steps=6, warmup=2, decay=decay, final_lr_fraction=0.25)
    assert [learning_rate(config, step) for step in range(1, 7)] == pytest.approx(rates)
