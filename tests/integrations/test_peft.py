import peft
import pytest
import torch
from torch.distributed.tensor import DTensor

import twinshard
from tests.integrations.common import assert_same, batch, llama, train, weights
from tests.pool import run

VARIANTS = {
    "lora": {},
    "rank 1": {"r": 1},  # the second rank holds no rows of lora_A
    "embeddings": {"target_modules": ["embed_tokens", "q_proj"]},
    "whole head": {"modules_to_save": ["lm_head"]},
    "dora": {"use_dora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "new tokens": {"trainable_token_indices": [3, 40, 66]},
}


def _with_lora(model, variant="lora"):
    torch.manual_seed(1)
    settings = {"r": 3, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | VARIANTS[variant]
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def _check_training(variant, order):
    base = llama(tied=False)
    if order == "adapter first":
        model = twinshard.shard(_with_lora(base, variant))
    elif order == "shard again":
        model = twinshard.shard(_with_lora(twinshard.shard(base), variant))
    else:
        with twinshard.gathered(twinshard.shard(base)):
            model = _with_lora(base, variant)
        twinshard.shard(model)
    reference = _with_lora(llama(tied=False), variant)
    start = weights(reference)
    assert_same(train(model), train(reference), start=start)


# PEFT reads whole weights while it adds these three.
READING = ["dora", "pissa", "new tokens"]
CASES = [(variant, "adapter first") for variant in VARIANTS]
CASES += [(variant, "shard again") for variant in VARIANTS] + [(variant, "gathered") for variant in READING]


@pytest.mark.parametrize(("variant", "order"), CASES)
def test_adapters_train_as_unsharded(variant, order):
    run(2, _check_training, variant, order)


def _logits(model):
    with torch.no_grad():
        return model(input_ids=batch(9, 0)["input_ids"]).logits


def _check_switching_off():
    model, reference = train(twinshard.shard(_with_lora(llama()))), train(_with_lora(llama()))
    with model.disable_adapter():
        torch.testing.assert_close(_logits(model), _logits(llama()))
    assert (_logits(model) - _logits(llama())).abs().max() > 0.01
    assert_same(train(model), train(reference))


def test_adapters_switch_off_and_train_on():
    run(2, _check_switching_off)


def _check_merging(inside_gathered):
    model, reference = train(twinshard.shard(_with_lora(llama()))), train(_with_lora(llama()))
    if inside_gathered:
        with twinshard.gathered(model):
            merged = model.merge_and_unload()
    else:
        merged = model.merge_and_unload()
    reference = reference.merge_and_unload()
    assert all(isinstance(parameter, DTensor) for parameter in merged.parameters())
    assert_same(merged, reference, start=weights(llama()))
    torch.testing.assert_close(_logits(merged), _logits(reference))
    assert_same(train(merged.requires_grad_()), train(reference.requires_grad_()))


@pytest.mark.parametrize("inside_gathered", [False, True])
def test_merged_model_stays_sharded(inside_gathered):
    run(2, _check_merging, inside_gathered)


def _check_saving(folder):
    model = train(twinshard.shard(_with_lora(llama())))
    twinshard.save_pretrained(model, folder)
    assert [path.name for path in folder.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert_same(peft.PeftModel.from_pretrained(llama(), folder), model, atol=0)
    resharded = twinshard.shard(peft.PeftModel.from_pretrained(twinshard.shard(llama()), folder))
    assert_same(resharded, model, atol=0)


def test_adapter_is_saved_alone_and_loads_in_peft(tmp_path):
    run(2, _check_saving, tmp_path)


def _check_generation():
    model, reference = train(twinshard.shard(_with_lora(llama()))), train(_with_lora(llama()))
    rank = torch.distributed.get_rank()
    settings = {"input_ids": batch(0, rank)["input_ids"], "max_new_tokens": 2 + 3 * rank, "use_cache": True}
    assert torch.equal(model.generate(**settings), reference.generate(**settings))


def test_ranks_generate_different_lengths():
    run(2, _check_generation)


def _check_forgetting_to_shard_again():
    model = _with_lora(twinshard.shard(llama()))
    with pytest.raises(twinshard.TwinshardError, match=r"lora_A.*twinshard\.shard\(model\) again"):
        train(model)


def test_unsharded_adapter_is_refused():
    run(2, _check_forgetting_to_shard_again)
