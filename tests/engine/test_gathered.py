"""Whole weights inside `gathered`: reading, editing and replacing them."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import twinshard
from tests.parity import WIDTH, Case, assert_parity, sharded, tokens, whole
from tests.pool import DEVICE, run


def _check_edits(param_dtype):
    model = sharded(param_dtype=param_dtype)
    parameters, before = list(model.parameters()), {name: whole(p) for name, p in model.named_parameters()}
    with torch.no_grad():
        loss = model(tokens())
    with twinshard.gathered(model), twinshard.gathered(model), torch.no_grad():
        assert all(type(p) is nn.Parameter and torch.equal(p, before[name]) for name, p in model.named_parameters())
        assert model(tokens()) == loss
        if dist.get_rank() == 0:
            model.blocks[1].up.weight.data.mul_(3)
            assert model(tokens()) != loss
        else:
            model.blocks[1].up.weight.zero_()
    before["blocks.1.up.weight"] *= 3
    assert all(now is earlier for now, earlier in zip(model.parameters(), parameters, strict=True))
    assert all(torch.equal(whole(p), before[name]) for name, p in model.named_parameters())


@pytest.mark.parametrize("param_dtype", [None, torch.bfloat16])
def test_the_first_ranks_edits_reach_the_shards_and_nothing_is_rounded(param_dtype):
    run(3, _check_edits, param_dtype)


class Surgery(Case):
    def __init__(self):
        self.wrap = None

    def shard_and_operate(self, model):
        twinshard.shard(model)(tokens()).backward()
        model.zero_grad()
        with twinshard.gathered(model):
            self.operate(model)
        assert isinstance(model.blocks[2].down.weight, DTensor)
        return model

    def build(self):
        model = super().build()
        return model if self.wrap == self.shard_and_operate else self.operate(model.to(DEVICE))

    def operate(self, model):
        layer = nn.Linear(19, WIDTH, device=DEVICE)
        layer.load_state_dict({"weight": 2 * model.blocks[2].down.weight, "bias": model.norm.weight})
        model.blocks[2].down = layer
        del model.blocks[3]
        return model


def _check_surgery():
    case = Surgery()
    assert_parity(case, case.shard_and_operate)


def test_replaced_and_removed_modules_train_on():
    run(2, _check_surgery)


def _check_error():
    model = sharded()
    loss = model(tokens()).item()
    with pytest.raises(KeyError), twinshard.gathered(model):
        model.embed.weight.data.zero_()
        raise KeyError
    assert model(tokens()).item() == loss


def test_an_error_inside_leaves_the_shards_as_they_were():
    run(2, _check_error)
