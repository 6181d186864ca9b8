"""Runs each script of examples/integrations on two ranks, with a tiny model in place of the one that it downloads."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.integrations.common import run_isolated, save_tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples/integrations"
# A command line, and a file that it must leave.
RUNS = {
    "hf_trainer.py MODEL": "trainer/final/model.safetensors",
    "trl_trainers.py sft MODEL": "sft/model.safetensors",
    "trl_trainers.py dpo MODEL": "dpo/model.safetensors",
    "trl_trainers.py grpo MODEL": "grpo/model.safetensors",
    "accelerate_loop.py MODEL": "accelerate/sharded/.metadata",
    "peft_lora.py MODEL": "lora/merged/model.safetensors",
    "lightning_trainer.py MODEL": "lightning/lightning_logs/*/checkpoints/*/.metadata",
    "fabric_loop.py MODEL": "fabric/.metadata",
    "compiled_blocks.py eager": None,
    "other_optimizers.py": "optimizers/.metadata",
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


def _run(folder, script, *arguments):
    torch.compiler.reset()
    stance = "force_eager" if script == "other_optimizers.py" else "default"  # torchao would call the C++ compiler
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as output,
        mock.patch.object(sys, "argv", [script, *arguments]),
        torch.compiler.set_stance(stance),
    ):
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    return output.getvalue()


@pytest.mark.parametrize("command", RUNS)
def test_example_runs(command, source, tmp_path):
    output, _ = run_isolated(_run, tmp_path, *[source if word == "MODEL" else word for word in command.split()])
    assert re.search(r"loss\W+\d", output), output
    assert RUNS[command] is None or list((tmp_path / "out").glob(RUNS[command]))


def test_every_example_is_run():
    assert {command.split()[0] for command in RUNS} == {path.name for path in EXAMPLES.glob("*.py")}
