"""Models that are built on the meta device."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import twinshard
from tests.engine.test_transformers import MODELS
from tests.parity import Case, tokens, whole
from tests.pool import run


def build(name, **changes):
    config = transformers.AutoConfig.for_model(name, **MODELS[name][1] | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def _initialized(name):
    torch.manual_seed(dist.get_rank())
    with torch.device("meta"):
        model = build(name, hidden_size=64)
    twinshard.shard(model)
    assert model(input_ids=tokens(), labels=tokens()).loss.isfinite()
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: whole(tensor).cpu().numpy() for name, tensor in tensors}


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_weights_follow_the_models_recipe_at_any_world_size(name):
    first, *others = [*run(1, _initialized, name), *run(3, _initialized, name)]
    stock = build(name, hidden_size=64)
    for key, tensor in (*stock.named_parameters(), *stock.named_buffers()):
        assert all((other[key] == first[key]).all() for other in others), key
        assert first[key].std() == pytest.approx(tensor.std(correction=0).item(), rel=0.25), key
        assert first[key].mean() == pytest.approx(tensor.mean().item(), abs=0.01), key  # a norm has no spread
    assert len({value.tobytes() for value in first.values() if value.ndim > 1}) == sum(
        value.ndim > 1 for value in first.values()
    )


def _check_first_rank_loaded():
    torch.manual_seed(0)
    expected = Case().build()
    torch.manual_seed(0)
    with torch.device("meta" if dist.get_rank() else "cpu"):
        model = Case().build()
    for ours, theirs in zip(twinshard.shard(model).parameters(), expected.parameters(), strict=True):
        assert torch.equal(whole(ours).cpu(), theirs)


def test_only_the_first_rank_needs_the_weights():
    run(2, _check_first_rank_loaded)


def _check_left_blank():
    with torch.device("meta"):
        model = Case().build()
        model.blocks[3].gain = nn.Parameter(torch.ones(3))
    with pytest.raises(twinshard.TwinshardError, match=r"blocks\.3\.gain .*reset_parameters"):
        twinshard.shard(model)
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


def test_a_parameter_that_nothing_initialises_is_an_error():
    run(2, _check_left_blank)
