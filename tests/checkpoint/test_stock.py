"""Checkpoints pass between twinshard and FSDP2 with the stock torch.distributed.checkpoint."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import twinshard
from tests.checkpoint.common import Net, adamw, contents, sharded, train, trained
from tests.pool import run


def _stock_save(path, layout):
    model, optimizer = trained(0, "fsdp2")
    options = StateDictOptions(flatten_optimizer_state_dict=layout == "torchtitan")
    weights, state = get_state_dict(model, optimizer, options=options)
    layouts = {
        "plain": {"model": weights, "optimizer": state, "step": 2, "log": Path("needs-code")},
        "tutorial": {"app": {"model": weights, "optim": state, "step": 2}},
        "torchtitan": {**weights, "optimizer": state, "step": 2},
        "numbered": {"net": model.state_dict(), "opt": optimizer.state_dict(), "step": 2},
    }
    dcp.save(layouts[layout], checkpoint_id=path)
    return contents(model, optimizer)


def _our_load(path):
    optimizer = adamw(model := sharded(Net(1)))
    extra = twinshard.load(path, model, optimizer)
    loaded = contents(model, optimizer)
    train(model, optimizer, [2])
    return loaded, extra


@pytest.mark.parametrize("layout", ["plain", "tutorial", "torchtitan", "numbered"])
def test_fsdp2_checkpoints_load_in_twinshard(tmp_path, layout):
    saved = run(2, _stock_save, tmp_path, layout)[0]
    assert run(3, _our_load, tmp_path) == [(saved, {"step": 2})] * 3


def _our_save(path):
    model, optimizer = trained(0)
    twinshard.save(path, model, optimizer, extra={"step": 2})
    return contents(model, optimizer)


def _stock_load(path):
    optimizer = adamw(model := sharded(Net(1), "fsdp2"))
    weights, state = get_state_dict(model, optimizer)
    everything = {"model": weights, "optimizer": state, "extra": {"0": None}}
    dcp.load(everything, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    return contents(model, optimizer), everything["extra"]["0"]


@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 3)])
def test_our_checkpoints_load_in_fsdp2(tmp_path, before, after):
    saved = run(before, _our_save, tmp_path)[0]
    assert run(after, _stock_load, tmp_path) == [(saved, {"step": 2})] * after


def test_saving_over_a_stock_checkpoint_removes_its_files_and_no_others(tmp_path):
    run(2, _stock_save, tmp_path, "plain")
    (tmp_path / "notes.txt").write_text("mine")
    twinshard.save(tmp_path, Net())
    assert sorted(path.name[:6] for path in tmp_path.iterdir()) == [".metad", "notes.", "rank-0"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_flipped_weight_in_a_stock_checkpoint_is_noticed(tmp_path):
    model = Net()
    dcp.save(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    twinshard.load(tmp_path, other := Net(1))
    assert contents(other) == contents(model)
    (file,) = tmp_path.glob("*.distcp")
    data = bytearray(file.read_bytes())
    data[data.index(model.shift.numpy().tobytes())] ^= 1
    file.write_bytes(data)
    with pytest.raises(twinshard.TwinshardError, match=r"'shift'.*checksum"):
        twinshard.load(tmp_path, other)
    assert torch.equal(other.shift, model.shift)
