import pytest
import torch
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM, AutoTokenizer

import twinshard
from tests.checkpoint.common import Net, contents, sharded
from tests.hf.test_weights import TOKENS, stored, tiny, tiny_tokenizer, with_adapter
from tests.pool import run
from twinshard.cli.main import main


def export(*args):
    return main(["export", *map(str, args)])


def _checkpoint(path, kind):
    twinshard.save(path, twinshard.shard(tiny(kind)))


@pytest.mark.parametrize("kind", ["tied", "renamed", "two experts", "split rows"])
def test_a_checkpoint_alone_gives_what_transformers_would_save(tmp_path, kind):
    run(3, _checkpoint, tmp_path / "checkpoint", kind)
    assert export(tmp_path / "checkpoint", tmp_path / "out") == 0
    tiny(kind).save_pretrained(tmp_path / "stock")
    assert stored(tmp_path / "out") == stored(tmp_path / "stock")
    assert torch.equal(type(tiny(kind)).from_pretrained(tmp_path / "out")(TOKENS)[0], tiny(kind)(TOKENS)[0])


def test_a_run_gives_its_latest_complete_checkpoint_and_its_tokenizer(tmp_path):
    for step in (9, 10):
        twinshard.save(tmp_path / "run" / "checkpoints" / f"step-{step}", tiny(seed=step))
    (tmp_path / "run" / "checkpoints" / "step-11").mkdir()
    tiny_tokenizer().save_pretrained(tmp_path / "run" / "tokenizer")
    assert export(tmp_path / "run", tmp_path / "latest", "--dtype", "bfloat16") == 0
    assert export(tmp_path / "run" / "checkpoints" / "step-9", tmp_path / "earlier") == 0
    assert contents(AutoModelForCausalLM.from_pretrained(tmp_path / "latest")) == contents(tiny(seed=10).bfloat16())
    assert contents(AutoModelForCausalLM.from_pretrained(tmp_path / "earlier")) == contents(tiny(seed=9))
    for name in ("latest", "earlier"):
        assert AutoTokenizer.from_pretrained(tmp_path / name)("two")["input_ids"] == [2]


def _stock_checkpoint(path):
    dcp.save({"model": sharded(tiny(), "fsdp2").state_dict()}, checkpoint_id=path)


def test_an_fsdp2_checkpoint_needs_its_config(tmp_path, capsys):
    run(2, _stock_checkpoint, tmp_path / "checkpoint")
    tiny().config.save_pretrained(tmp_path / "right")
    tiny(num_hidden_layers=1).config.save_pretrained(tmp_path / "wrong")
    tiny_tokenizer().save_pretrained(tmp_path / "tokenizer")
    paths = tmp_path / "checkpoint", tmp_path / "out"
    assert export(*paths) == 1 and "--config" in capsys.readouterr().err
    assert export(*paths, "--config", tmp_path / "wrong") == 1 and "layers.1" in capsys.readouterr().err
    assert export(*paths, "--config", tmp_path / "right", "--tokenizer", tmp_path / "right") == 1
    assert "holds no tokenizer" in capsys.readouterr().err
    assert export(*paths, "--config", tmp_path / "right", "--tokenizer", tmp_path / "tokenizer") == 0
    assert contents(AutoModelForCausalLM.from_pretrained(tmp_path / "out")) == contents(tiny())
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("one")["input_ids"] == [1]


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_lora_checkpoint_gives_its_adapter(tmp_path, wrapped):
    peft = pytest.importorskip("peft")
    twinshard.save(tmp_path / "checkpoint", model := with_adapter(wrapped))
    assert export(tmp_path / "checkpoint", tmp_path / "out") == 0
    loaded = peft.PeftModel.from_pretrained(tiny(tie_word_embeddings=False), tmp_path / "out")
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def test_a_model_in_the_way_survives_a_refusal_and_a_damaged_checkpoint(tmp_path, capsys):
    twinshard.save(tmp_path / "checkpoint", tiny(seed=1))
    tiny().save_pretrained(tmp_path / "out")
    before = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert export(tmp_path / "checkpoint", tmp_path / "out") == 1 and "--overwrite" in capsys.readouterr().err
    (file,) = (tmp_path / "checkpoint").glob("*.distcp")
    good = file.read_bytes()
    file.write_bytes(good[:9000] + bytes([good[9000] ^ 4]) + good[9001:])
    assert (
        export(tmp_path / "checkpoint", tmp_path / "out", "--overwrite") == 1 and "checksum" in capsys.readouterr().err
    )
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before
    file.write_bytes(good)
    assert export(tmp_path / "checkpoint", tmp_path / "out", "--overwrite") == 0
    assert contents(AutoModelForCausalLM.from_pretrained(tmp_path / "out")) == contents(tiny(seed=1))


def test_what_is_not_a_transformers_checkpoint_is_named(tmp_path, capsys):
    assert export(tmp_path / "absent", tmp_path / "out") == 1 and "no complete checkpoint" in capsys.readouterr().err
    twinshard.save(tmp_path / "net", Net())
    assert export(tmp_path / "net", tmp_path / "out") == 1 and "no transformers config" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
