"""A load that cannot be right raises on every rank, and changes nothing."""

import os
import pickle
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import twinshard
from tests.checkpoint.common import Net, adamw, contents, trained
from tests.hf.test_weights import tiny
from tests.pool import run
from twinshard.checkpoint import metadata


def _save(path, with_optimizer=True, **options):
    model, optimizer = trained(0, **options)
    twinshard.save(path, model, optimizer if with_optimizer else None, extra={"step": 2})


def _refused(path, match, **options):
    model, optimizer = trained(1, **options)
    before = contents(model, optimizer)
    with pytest.raises(twinshard.TwinshardError, match=match):
        twinshard.load(path, model, optimizer)
    assert contents(model, optimizer) == before


def _damage_each_file(path):
    _save(path, depth=1)
    model, optimizer = trained(1, depth=1)
    before, chance = contents(model, optimizer), random.Random(0)
    for file in sorted(path.iterdir()):
        good = file.read_bytes()
        variants = [good[:length] for length in (0, len(good) // 2, len(good) - 48, len(good) - 1)] + [good + b"\0"]
        for position in [0, len(good) - 1, len(good) - 20, len(good) - 48, *chance.sample(range(len(good)), 12)]:
            variants.append(good[:position] + bytes([good[position] ^ 1 << chance.randrange(8)]) + good[position + 1 :])
        for variant in [*variants, good]:
            dist.barrier()
            if dist.get_rank() == 0:
                file.write_bytes(variant)
            dist.barrier()
            if variant is not good:
                with pytest.raises(twinshard.TwinshardError, match="damaged"):
                    twinshard.load(path, model, optimizer)
    assert contents(model, optimizer) == before
    assert twinshard.load(path, model, optimizer) == {"step": 2}


def test_flipped_bits_and_cut_files(tmp_path):
    run(2, _damage_each_file, tmp_path)


@pytest.mark.parametrize(("pattern", "match"), [("rank-1-*", "not in its folder"), (".metadata", "not a checkpoint")])
def test_a_missing_file(tmp_path, pattern, match):
    run(2, _save, tmp_path)
    next(tmp_path.glob(pattern)).unlink()
    run(2, _refused, tmp_path, match)


def _sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def _one_group(model):
    return torch.optim.AdamW(model.parameters())


def _blocks_only(model):
    return adamw(model.blocks)


@pytest.mark.parametrize(
    ("saved", "loaded", "match"),
    [
        ({}, {"depth": 3}, "it lacks 'blocks.2"),
        ({}, {"depth": 1}, "the model lacks 'blocks.1"),
        ({}, {"width": 6}, r"\[5\] in it and \[6\] in the model"),
        ({"tied": False, "make_optimizer": _blocks_only}, {"make_optimizer": _blocks_only}, "differ in it"),
        ({"with_optimizer": False}, {}, "no optimizer state"),
        ({"make_optimizer": _sgd}, {}, "which AdamW needs"),
        ({}, {"make_optimizer": _one_group}, "now share a group"),
        ({}, {"make_optimizer": _blocks_only}, "also trained 'embed.weight'"),
        ({"make_optimizer": _blocks_only}, {}, "did not train 'embed.weight'"),
    ],
)
def test_the_wrong_model_or_optimizer(tmp_path, saved, loaded, match):
    run(2, _save, tmp_path, **saved)
    run(3, _refused, tmp_path, match, **loaded)


def test_the_same_shapes_with_another_meaning(tmp_path):
    twinshard.save(tmp_path, tiny())
    with pytest.raises(twinshard.TwinshardError, match="num_attention_heads is 2 in it and 3 in the model"):
        twinshard.load(tmp_path, tiny(num_attention_heads=3, num_key_value_heads=3))
    twinshard.load(tmp_path, longer := tiny(seed=1, max_position_embeddings=9999, attention_dropout=0.1))
    assert contents(longer) == contents(tiny())


def test_a_config_that_is_not_json_does_not_cost_the_checkpoint(tmp_path):
    (model := tiny()).config.note = print
    twinshard.save(tmp_path, model, extra=3)
    assert twinshard.load(tmp_path, tiny()) == 3


def test_a_url_is_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(twinshard.TwinshardError, match="URL"):
        twinshard.save("s3://bucket/run", Net())
    assert not os.listdir(tmp_path)


def _each_rank_its_own_folder(path):
    with pytest.raises(twinshard.TwinshardError, match="same folder"):
        _save(path / str(dist.get_rank()))
    for rank in range(2):
        _save(path / str(rank))
    _refused(path / str(dist.get_rank()), "different checkpoints")


def test_ranks_that_disagree_on_the_folder(tmp_path):
    run(2, _each_rank_its_own_folder, tmp_path)


def test_a_newer_format(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(metadata, "FORMAT_VERSION", 2)
        _save(tmp_path, how="plain")
    _refused(tmp_path, "version 2.*Upgrade", how="plain")


def test_a_meta_model_and_a_foreign_optimizer(tmp_path):
    twinshard.save(tmp_path, Net())
    with pytest.raises(twinshard.TwinshardError, match="meta device"):
        twinshard.load(tmp_path, Net().to("meta"))
    with pytest.raises(twinshard.TwinshardError, match="after sharding"):
        twinshard.save(tmp_path, Net(), adamw(Net()))


class _MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_metadata_runs_no_code(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(_MakesFolder(tmp_path / "ran")))
    _refused(tmp_path, "runs no code", how="plain")
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_values_run_no_code(tmp_path):
    groups = [{"lr": _MakesFolder(tmp_path / "ran"), "params": []}]
    dcp.save({"model": Net().state_dict(), "optimizer": {"param_groups": groups}}, checkpoint_id=tmp_path, no_dist=True)
    _refused(tmp_path, "runs no code", how="plain")
    assert not (tmp_path / "ran").exists()


def test_a_data_file_outside_the_folder_is_not_read(tmp_path):
    _save(tmp_path / "inner", how="plain")
    index, _ = metadata.decode_metadata((tmp_path / "inner" / ".metadata").read_bytes())
    index.storage_meta = None
    for place in index.storage_data.values():
        place.relative_path = f"inner/{place.relative_path}"
    (tmp_path / ".metadata").write_bytes(pickle.dumps(index))
    _refused(tmp_path, "not in its folder", how="plain")
