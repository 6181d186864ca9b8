"""Recomputing a block changes nothing: not its gradients, and not the state that its modules keep."""

import copy

import torch
import transformers
from torch import nn

import twinshard
from tests.parity import whole
from tests.pool import DEVICE, run


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("tokens_seen", torch.zeros(()), persistent=False)
        self.register_buffer("histogram", torch.ones(2**17), persistent=False)
        self.register_buffer("codebook", torch.ones(2**17))
        self.num_calls, self.history, self.level, self.last = 0, [], torch.ones((), device=DEVICE), None

    def forward(self, x):
        self.tokens_seen += len(x)
        self.num_calls += 1
        self.history.append(self.num_calls)
        scale = (self.level + self.histogram[0] + self.codebook[0] + self.tokens_seen) / (9 + sum(self.history))
        self.level *= 2
        self.histogram += 1
        self.codebook.data.mul_(3)
        y = self.linear(x * scale + (0 if self.last is None else self.last)).tanh()
        self.last = y.detach()
        return y.square()


def _assert_same(plain, loss_of):
    model = twinshard.shard(copy.deepcopy(plain), recompute=True)
    for each in (plain, model):
        (loss_of(each) + loss_of(each)).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)
    return model


def _check_state():
    torch.manual_seed(0)
    plain, x = nn.Sequential(Stateful(), Stateful()).to(DEVICE), torch.randn(5, 4, device=DEVICE)
    model = _assert_same(plain, lambda each: each(x).sum())
    for name in ("tokens_seen", "histogram", "codebook", "num_calls", "history", "level", "last"):
        torch.testing.assert_close(getattr(model[1], name), getattr(plain[1], name))


def test_buffers_and_attributes_change_once():
    run(2, _check_state)


def _check_recurrent_gemma():
    torch.manual_seed(0)
    config = transformers.RecurrentGemmaConfig(
        vocab_size=64, hidden_size=32, lru_width=32, intermediate_size=48, num_hidden_layers=3, num_attention_heads=4
    )
    tokens = torch.arange(3, 19, device=DEVICE)[None]
    _assert_same(
        transformers.RecurrentGemmaForCausalLM(config).to(DEVICE), lambda each: each(tokens, labels=tokens).loss
    )


def test_a_model_that_keeps_its_recurrent_state_in_its_layers():
    run(2, _check_recurrent_gemma)
