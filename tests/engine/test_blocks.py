"""Which modules count as blocks."""

import pytest
from torch import nn

from tests.parity import Block, Case
from twinshard.engine.params.blocks import find_blocks


def holder(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def stack(size=2):
    return nn.ModuleList(Block() for _ in range(size))


def names(model, blocks=None):
    found = find_blocks(model, blocks)
    return " ".join(name for name, module in model.named_modules() if module in found)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (holder(embed=nn.Embedding(3, 3), layers=stack(), head=nn.Linear(3, 3)), "layers.0 layers.1"),
        (holder(encoder=holder(h=stack()), decoder=holder(h=stack(1))), "encoder.h.0 encoder.h.1 decoder.h.0"),
        (holder(layers=nn.ModuleList(holder(experts=stack()) for _ in range(2))), "layers.0 layers.1"),
        (holder(layers=nn.ModuleDict({"a": Block(), "b": Block()})), "layers.a layers.b"),
        (holder(first=Block(), second=Block(), head=nn.Linear(3, 3)), "first second"),
        (nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.ReLU(), nn.Linear(3, 3), nn.LayerNorm(3)), "0 3"),
        (nn.Transformer(4, 2, 1, 1, 4, batch_first=True), "encoder.layers.0 decoder.layers.0"),
        (nn.Linear(3, 3), ""),
    ],
)
def test_blocks_are_found(model, expected):
    assert names(model) == expected


def test_blocks_can_be_given_in_any_form():
    model = Case().build()
    for given in (Block, "Block", [Block], model.blocks, lambda module: isinstance(module, Block)):
        assert names(model, given) == "blocks.0 blocks.1 blocks.2 blocks.3 blocks.4"
    assert names(model, [model.blocks[3], model.head]) == "blocks.3 head"
    assert names(model, []) == ""
