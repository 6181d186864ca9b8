"""Whole runs of `twinshard train`: against a plain loop, broken and resumed, and refused."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from tests.pool import run
from twinshard import TwinshardError
from twinshard.cli.main import main
from twinshard.cli.train import parse
from twinshard.data import Corpus, RowOrder
from twinshard.data.tokens import byte_tokenizer
from twinshard.errors import RankMismatchError
from twinshard.train import loop
from twinshard.train.folder import RunFolder

SHAPE = {"vocab_size": 259, "hidden_size": 12, "intermediate_size": 21, "num_hidden_layers": 3}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A pretrained model, a config with dropout, and chats whose replies differ much in length."""
    folder = tmp_path_factory.mktemp("inputs")
    torch.manual_seed(0)
    shape = LlamaConfig(**SHAPE, num_attention_heads=2, initializer_range=0.3)
    AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder / "model")
    byte_tokenizer().save_pretrained(folder / "model")
    LlamaConfig(**SHAPE, num_attention_heads=2, attention_dropout=0.3).to_json_file(folder / "dropout.json")
    with (folder / "chats.jsonl").open("w") as file:
        for n in range(37):
            turns = [{"role": "user", "content": "?" * (n % 7)}, {"role": "assistant", "content": f"{7**n}"[: n + 1]}]
            print(json.dumps({"messages": turns}), file=file)
    return folder


def options(inputs, out, *more, model="model"):
    common = "--seq-len 70 --batch-size 5 --lr 1e-2 --steps 4 --validation-fraction 0.1 --sample-tokens 0"
    paths = ["--model", inputs / model, "--data", inputs / "chats.jsonl", "--out", out]
    return [str(word) for word in (*paths, *common.split(), *more)]


def _train(argv):
    try:
        return loop.train(parse(argv))
    except TwinshardError as error:
        return str(error)


def metrics(out, *names):
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return [[line.get(name) for name in names] for line in lines]


def checkpoints(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def snapshot(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def plain_loop(inputs, out):
    """Loss and gradient norm of each step, then the validation loss, from one process and whole batches."""
    model, corpus = (
        AutoModelForCausalLM.from_pretrained(inputs / "model", dtype=torch.float32).train(),
        Corpus(*(out / "tokens").iterdir()),
    )
    order = RowOrder(len(corpus), num_held_out=len(corpus) // 10, seed=0)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)
    ]
    optimizer, seen = torch.optim.AdamW(groups, 1e-2, betas=(0.9, 0.95)), []
    for step in range(4):
        loss = model(**corpus.batch([order[5 * step + n] for n in range(5)]), use_cache=False).loss
        loss.backward()
        seen += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
    return seen, model(**corpus.batch(order.held_out), use_cache=False).loss.item()


@pytest.mark.parametrize("num_ranks, micro_batch_size", [(1, 2), (2, 9), (3, 1)])
def test_matches_a_plain_loop(inputs, tmp_path, num_ranks, micro_batch_size):
    argv = options(inputs, tmp_path, "--decay", "constant", "--micro-batch-size", micro_batch_size, "--defer-reduction")
    assert run(num_ranks, _train, argv) == [0] * num_ranks
    expected, validation = plain_loop(inputs, tmp_path)
    assert [x for line in metrics(tmp_path, "loss", "grad_norm") for x in line] == pytest.approx(expected, rel=1e-4)
    assert metrics(tmp_path, "validation_loss")[-1] == pytest.approx([validation], rel=1e-4)


def test_chats_in_one_row_do_not_see_each_other(inputs, tmp_path):
    totals = []
    for seq_len in (70, 400):
        more = ["--seq-len", seq_len, "--steps", 1, "--validation-data", inputs / "chats.jsonl", "--lr", 1e-12]
        run(2, _train, options(inputs, tmp_path / str(seq_len), *more))
        totals += metrics(tmp_path / str(seq_len), "validation_loss")[0]
    assert totals[0] == pytest.approx(totals[1], rel=1e-5)


def test_validation_files_in_the_data_folder_are_not_trained_on(inputs, tmp_path):
    (tmp_path / "train.txt").write_text("abc")
    (tmp_path / "held.txt").write_text("much longer")
    argv = options(inputs, tmp_path / "out", "--steps", 1, "--validation-data", tmp_path / "held.txt")
    argv[argv.index("--data") + 1] = str(tmp_path)
    assert run(2, _train, argv) == run(2, _train, argv) == [0, 0]  # the second time, the folder holds the run too
    assert metrics(tmp_path / "out", "num_tokens") == [[5 * 3]]


def test_what_a_run_leaves_and_a_second_run_keeps(inputs, tmp_path):
    argv = options(inputs, tmp_path, "--save-every", 1, "--tensorboard", "--sample-tokens", 3)
    run(2, _train, argv)
    assert checkpoints(tmp_path) == ["step-3", "step-4"]
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert b"tokens_per_second" in next((tmp_path / "tensorboard").iterdir()).read_bytes()
    assert all(min(line) > 0 for line in metrics(tmp_path, "tokens_per_second", "peak_memory_bytes", "wire_bytes"))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    assert tokenizer("é")["input_ids"] == [0xC3, 0xA9] and "### assistant" in tokenizer.chat_template
    before = snapshot(tmp_path)
    assert run(2, _train, argv) == run(2, _train, [str(tmp_path / "config.yaml")]) == [0, 0]
    assert snapshot(tmp_path) == before


def _train_in(folder, argv):
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as shown:
        assert _train(argv) == 0
    return shown.getvalue()


def test_the_default_job_runs_twice_and_exports(tmp_path):
    argv = ["--steps", "3", "--batch-size", "2", "--sample-tokens", "4", "--validation-fraction", "0.001"]
    (first, silent), (second, _) = (run(2, _train_in, tmp_path, [*argv, "--prompt", "\x1b[2J"]) for _ in range(2))
    assert not silent and "Sample:\n\\x1b[2J" in first and "\x1b" not in first
    assert "Resuming after step 3" in second and first.split("Sample:")[1] == second.split("Sample:")[1]
    (out,) = (tmp_path / "runs").iterdir()
    assert main(["export", str(out), str(tmp_path / "model")]) == 0
    corpus = Corpus(*(out / "tokens").iterdir())
    batch = corpus.batch(RowOrder(len(corpus), num_held_out=len(corpus) // 1000, seed=0).held_out)
    loss = AutoModelForCausalLM.from_pretrained(tmp_path / "model")(**batch, use_cache=False).loss.item()
    assert metrics(out, "validation_loss")[-1] == pytest.approx([loss], rel=1e-5)
    assert AutoTokenizer.from_pretrained(tmp_path / "model")("a")["input_ids"] == [97]


def _train_with_sigterm(argv, step):
    take_step = loop.TrainingLoop.take_step

    def interrupted(self):
        if self.step + 1 == step and dist.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        return take_step(self)

    with mock.patch.object(loop.TrainingLoop, "take_step", interrupted):
        return _train(argv)


def test_sigterm_on_one_rank_saves_and_the_run_resumes_on_more_ranks(inputs, tmp_path):
    run(2, _train, options(inputs, tmp_path / "whole"))
    argv = options(inputs, tmp_path / "broken")
    assert run(2, _train_with_sigterm, argv, 2) == [143, 143]
    assert checkpoints(tmp_path / "broken") == ["step-2"]
    run(3, _train, argv)
    whole, broken = (torch.tensor(metrics(tmp_path / name, "step", "loss")) for name in ("whole", "broken"))
    torch.testing.assert_close(broken, whole)


def test_after_kill_9_the_log_is_that_of_an_unbroken_run(inputs, tmp_path):
    more = ["--steps", 24, "--save-every", 7, "--validate-every", 9, "--batch-size", 3, "--micro-batch-size", 1]
    whole, broken = (options(inputs, tmp_path / name, *more, model="dropout.json") for name in ("whole", "broken"))
    log = tmp_path / "broken" / "metrics.jsonl"
    with subprocess.Popen([sys.executable, "-m", "twinshard", "train", "--ranks", "2", *broken]) as launcher:
        run(2, _train, whole)
        while not log.exists() or log.read_text().count("\n") < 10:
            assert launcher.poll() is None
            time.sleep(0.005)
        ranks = psutil.Process(launcher.pid).children()
        launcher.kill()
    _, alive = psutil.wait_procs(ranks, timeout=2)
    assert len(ranks) >= 2 and all(rank.status() == psutil.STATUS_ZOMBIE for rank in alive)
    assert "step-24" not in checkpoints(tmp_path / "broken")
    with log.open("a") as file:
        file.write('{"step": 3')
    (tmp_path / "broken" / "checkpoints" / "step-23").mkdir()  # as an interrupted save leaves it
    run(2, _train, broken)
    names = "step", "loss", "grad_norm", "validation_loss"
    assert metrics(tmp_path / "broken", *names) == metrics(tmp_path / "whole", *names)
    assert checkpoints(tmp_path / "broken") == ["step-21", "step-24"]


def test_a_different_run_is_refused_and_nothing_changes(inputs, tmp_path):
    out = tmp_path / "out"
    run(2, _train, options(inputs, out))
    (tmp_path / "more.txt").write_text("other data")
    before = snapshot(out)
    for change, message in [
        (["--lr", 0.5], "lr was 0.01, and is now 0.5"),
        (["--data", tmp_path / "more.txt"], "data_hash was"),
        (["--steps", 2], "steps was 4"),
        (["--steps", 2, "--allow-changes"], "past --steps 2"),
        (["--model", inputs / "dropout.json", "--allow-changes"], "model_hash was"),
    ]:
        assert all(message in error for error in run(2, _train, options(inputs, out, *change)))
        assert snapshot(out) == before
    first = metrics(out, "step", "loss")
    run(2, _train, options(inputs, out, "--steps", 6, "--lr", 0.5, "--decay", "constant", "--allow-changes"))
    assert metrics(out, "step", "loss")[:4] == first
    assert metrics(out, "step", "lr")[4:] == [[5, 0.5], [6, 0.5]]


def _resume_without_a_peer(argv):
    with mock.patch("twinshard.load", side_effect=RankMismatchError("A rank has died")):
        return _train(argv)


def test_only_a_damaged_checkpoint_should_be_moved_away(inputs, tmp_path):
    argv = options(inputs, tmp_path, "--steps", 1)
    run(2, _train, argv)
    assert run(2, _resume_without_a_peer, argv) == ["A rank has died"] * 2
    next((tmp_path / "checkpoints" / "step-1").glob("*.distcp")).write_bytes(b"")
    assert all(f"move {tmp_path}/checkpoints/step-1 away" in error for error in run(2, _train, argv))


def test_a_folder_that_is_not_ours_or_is_in_use_is_refused(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(TwinshardError, match="not a run's folder"):
        RunFolder(tmp_path).lock()
    assert os.listdir(tmp_path) == ["config.yaml"]
    monkeypatch.setattr("twinshard.train.folder._LOCK_WAIT_SECONDS", 0)
    first, second = RunFolder(tmp_path / "out"), RunFolder(tmp_path / "out")
    first.lock()
    with pytest.raises(TwinshardError, match="another run is writing"):
        second.lock()
    first.unlock()
    second.unlock()


def _train_and_diverge(argv):
    def hyperparameters(optimizer, config, step):
        optimizer.param_groups[0].update(lr=1e-3, weight_decay=0)
        optimizer.param_groups[1].update(lr=1e17 if step == 3 else 0)

    with mock.patch.object(loop, "set_hyperparameters", hyperparameters):
        return _train(argv)


def test_a_non_finite_loss_leaves_the_last_good_checkpoint(inputs, tmp_path):
    argv = options(inputs, tmp_path, "--save-every", 1, "--keep", 1)
    for error in run(2, _train_and_diverge, argv):
        assert "diverged: step 4" in error and f"last good checkpoint is {tmp_path}/checkpoints/step-2" in error
    assert checkpoints(tmp_path) == ["diverged-3", "step-2"]
    assert run(2, _train, argv) == [0, 0]
    assert metrics(tmp_path, "step") == [[1], [2], [3], [4]]


def test_lora_resumes_and_leaves_an_adapter_that_peft_loads(inputs, tmp_path):
    import peft

    whole, broken = (options(inputs, tmp_path / name, "--lora-rank", 3, "--sample-tokens", 2) for name in "ab")
    assert run(2, _train, whole) == [0, 0]
    run(2, _train_with_sigterm, broken, 2)
    run(2, _train, broken)
    assert metrics(tmp_path / "a", "loss") == metrics(tmp_path / "b", "loss")
    corpus = Corpus(*(tmp_path / "b" / "tokens").iterdir())
    batch = corpus.batch(RowOrder(len(corpus), num_held_out=len(corpus) // 10, seed=0).held_out) | {"use_cache": False}
    model = AutoModelForCausalLM.from_pretrained(inputs / "model", dtype=torch.float32)
    untrained = model(**batch).loss.item()
    trained = peft.PeftModel.from_pretrained(model, tmp_path / "b" / "adapter")(**batch).loss.item()
    assert trained < untrained
    assert metrics(tmp_path / "b", "validation_loss")[-1] == pytest.approx([trained], rel=1e-5)


@pytest.mark.parametrize(
    "config, more, message",
    [
        ({"model_type": "bert"}, [], "decoder-only"),
        ({"model_type": "bart"}, [], "decoder-only"),
        ({"hidden_size": 8}, [], "no 'model_type'"),
        ({"model_type": "llama", "vocab_size": 100}, [], "the tokenizer has 257 tokens"),
        ({"model_type": "llama", "max_position_embeddings": 64}, [], "limit of 64 positions"),
        ({"model_type": "llama"}, ["--lora-rank", 2], "needs trained weights"),
        ({"model_type": "llama"}, ["--batch-size", 10**9], "the limit is 958698"),
        ({"model_type": "llama"}, ["--tokenizer", "."], "tokenizer"),
        ({"model_type": "llama"}, ["--data", "missing.txt"], "no data at"),
    ],
)
def test_bad_input_is_refused_on_every_rank(inputs, tmp_path, config, more, message):
    (tmp_path / "config.json").write_text("\ufeff" + json.dumps(config))
    more = [tmp_path if word == "." else word for word in more]
    argv = options(inputs, tmp_path / "out", *more, model=tmp_path / "config.json")
    assert all(message in error for error in run(2, _train, argv))
    assert not Path(tmp_path / "out").exists()
