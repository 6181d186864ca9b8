"""A block's gradient buckets, when a few of its parameters have a wider dtype than the rest."""

import pytest
import torch
from torch import nn

import twinshard
from tests.adversary import adversarial_streams, recorded_operations
from tests.parity import as_if_large, average_gradients, over, whole
from tests.pool import DEVICE, run


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Linear(64, 64, bias=False, dtype=torch.bfloat16) for _ in range(2))
        self.router = nn.Linear(64, 2, bias=False)

    def forward(self, x):
        return self.down(self.up(x)) * self.router(x.float()).softmax(-1)[:, :1].bfloat16()


def _build():
    torch.manual_seed(0)
    return nn.Sequential(Routed(), Routed(), Routed()).to(DEVICE)


def _check(route):
    reference = _build()
    with over("collectives"), as_if_large(), adversarial_streams(0), recorded_operations() as operations:
        model = twinshard.shard(_build(), route=route, resident=True)
        x = torch.randn(4, 64, generator=torch.Generator().manual_seed(torch.distributed.get_rank()))
        losses = [each(x.to(DEVICE, torch.bfloat16)).float().square().sum() for each in (model, reference)]
        before = twinshard.report(model).wire_bytes
        sum(losses).backward()
    assert twinshard.report(model).wire_bytes - before == 3 * (2 * 64 * 64 * 2 + 2 * 64 * 4) // 2
    average_gradients(reference)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)
    return [each.buffer.number for each in operations if each.kind == "reduce" and each.buffer.kind == "reduce"]


@pytest.mark.parametrize(("route", "buffers"), [("flat", [0, 1, 0]), ("grouped", [1, 0] * 3)])
def test_a_router_in_fp32_widens_no_other_gradient_and_takes_no_blocks_buffer(route, buffers):
    assert run(2, _check, route) == [buffers] * 2
