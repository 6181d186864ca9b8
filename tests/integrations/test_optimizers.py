import pytest
import torch
import transformers
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import twinshard
from tests.integrations.common import assert_same, backward, batch, llama, train, weights
from tests.pool import DEVICE, run


def _matrices(model):
    return {name: p for name, p in model.named_parameters() if p.ndim == 2 and ".layers." in name}


def _exact_muon_update(grad):
    """The first step of torch's Muon with lr=1 and no decay, in fp64 where torch iterates in bf16."""
    rows, columns = grad.shape
    x = (grad.T if rows > columns else grad).double()
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return -(x.T if rows > columns else x) * max(1, rows / columns) ** 0.5


def _muon_error(model, exact):
    start = weights(model)
    end = weights(train(model, torch.optim.Muon(_matrices(model).values(), lr=1, weight_decay=0), steps=range(1)))
    errors = torch.cat([(end[name] - start[name] - update).flatten() for name, update in exact.items()])
    return errors.norm() / torch.cat([update.flatten() for update in exact.values()]).norm()


def _check_muon():
    backward(reference := llama(), 0)
    exact = {name: _exact_muon_update(parameter.grad) for name, parameter in _matrices(reference).items()}
    sharded, unsharded = _muon_error(twinshard.shard(llama()), exact), _muon_error(llama(), exact)
    assert sharded < 1.5 * unsharded < 0.15


def test_muon_is_as_close_to_the_exact_update_as_unsharded():
    run(2, _check_muon)


def _check_8bit(folder):
    from torchao.optim import AdamW8bit

    def build():  # torchao quantises a tensor, whole or shard, in blocks of 256 if it has at least 4096 elements
        return llama(layers=2, hidden=128, intermediate_size=192, vocab_size=68)

    model, resumed, reference = twinshard.shard(build()), twinshard.shard(build()), build()
    optimizer, restored = AdamW8bit(model.parameters()), AdamW8bit(resumed.parameters())
    with torch.compiler.set_stance("force_eager"):  # its step would otherwise call the C++ compiler
        train(reference, AdamW8bit(reference.parameters()), steps=range(4))
        twinshard.save(folder, train(model, optimizer, steps=range(2)), optimizer)
        twinshard.load(folder, resumed, restored)
        train(model, optimizer, steps=range(2, 4))
        train(resumed, restored, steps=range(2, 4))
    for parameter in _matrices(resumed).values():
        assert restored.state[parameter]["exp_avg"].to_local().codes.dtype == torch.uint8
    assert_same(resumed, model, atol=0)
    start, ours, theirs = weights(build()), weights(model), weights(reference)
    for name, value in start.items():  # a moment that rounds the other way moves single weights, so compare norms
        assert (ours[name] - theirs[name]).norm() < 1e-3 * (theirs[name] - value).norm()


def test_8_bit_adamw_matches_unsharded_and_resumes(tmp_path):
    run(2, _check_8bit, tmp_path)


def _ema(model):
    average, losses = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7)), []
    for step in range(3):
        average.update_parameters(train(model, steps=[step]))
        with torch.no_grad():  # a stale gathered copy of the average would show here
            losses.append(average(**batch(9, 0)).loss)
    return average, losses


def _check_ema():
    (average, losses), (reference, expected) = _ema(twinshard.shard(llama(), resident=True)), _ema(llama())
    assert_same(average.module, reference.module, start=weights(llama()))
    torch.testing.assert_close(losses, expected)


def test_weight_ema_matches_unsharded():
    run(2, _check_ema)


def _check_refusals():
    model = twinshard.shard(nn.Linear(1, 1, bias=False))  # one element, for two ranks
    model(torch.ones(2, 1, device=DEVICE)).sum().backward()
    for kind in (torch.optim.Adafactor, transformers.Adafactor, torch.optim.Muon):
        with pytest.raises(twinshard.TwinshardError, match=kind.__name__):
            kind(model.parameters()).step()


def test_optimizers_that_cannot_work_on_shards_are_refused():
    run(2, _check_refusals)
