import peft
import pytest
import torch
from torch.distributed.tensor import DTensor

import twinshard
from tests.hf.test_weights import stored
from tests.integrations.common import VOCAB, assert_same, backward, batch, llama, train, weights
from tests.pool import run
from twinshard.hf.export import export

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


CASES = [(variant, order) for variant in VARIANTS for order in ("adapter first", "shard again")]
CASES += [(variant, "gathered") for variant in ("dora", "pissa", "new tokens")]  # these read whole weights


@pytest.mark.parametrize(("variant", "order"), CASES)
def test_adapters_train_as_unsharded(variant, order):
    run(2, _check_training, variant, order)


def _prepared(add_adapters, order, base=None):
    """The sharded model and its unsharded reference."""
    make = base or (lambda: llama(tied=False))
    model = twinshard.shard(add_adapters(make() if order == "adapter first" else twinshard.shard(make())))
    return model, add_adapters(make())


ORDERS = pytest.mark.parametrize("order", ["adapter first", "shard again"])


def _check_adalora(order, folder):
    def add(model):
        torch.manual_seed(1)
        schedule = {"init_r": 3, "target_r": 1, "tinit": 1, "tfinal": 2, "total_step": 5}
        config = peft.AdaLoraConfig(target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM", **schedule)
        return peft.get_peft_model(model, config)

    model, reference = _prepared(add, order)
    start = weights(reference)
    for each in (model, reference):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for step in range(5):
            backward(each, step)
            optimizer.step()
            each.base_model.update_and_allocate(step)
            optimizer.zero_grad()
    assert model.peft_config["default"].rank_pattern == reference.peft_config["default"].rank_pattern
    assert_same(model, reference, start=start)
    model.save_pretrained(folder)
    torch.testing.assert_close(_logits(peft.PeftModel.from_pretrained(llama(tied=False), folder)), _logits(reference))


@ORDERS
def test_adalora_prunes_the_same_ranks(order, tmp_path):
    run(2, _check_adalora, order, tmp_path)


def _check_added_tokens(order, settings, folder):
    def resized(model):
        torch.manual_seed(2)
        model.resize_token_embeddings(VOCAB + 3)
        return model

    def add(model):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", **settings)
        return peft.get_peft_model(resized(model), config)

    model, reference = _prepared(add, order, llama)
    start = weights(reference)
    assert_same(train(model), train(reference), start=start)
    model.save_pretrained(folder)
    torch.testing.assert_close(_logits(peft.PeftModel.from_pretrained(resized(llama()), folder)), _logits(reference))
    torch.testing.assert_close(_logits(model.merge_and_unload()), _logits(reference.merge_and_unload()))


@ORDERS
@pytest.mark.parametrize(
    "settings",
    [{"trainable_token_indices": [5, VOCAB + 1]}, {"modules_to_save": ["embed_tokens", "lm_head"]}],
    ids=["indices", "modules"],
)
def test_tokens_added_to_tied_embeddings_are_trained_saved_and_merged(order, settings, tmp_path):
    run(2, _check_added_tokens, order, settings, tmp_path)


def _check_several_adapters(folder):
    model, reference = _prepared(_with_lora, "adapter first")
    for each in (model, reference):
        train(each, steps=[0]).add_adapter("second", peft.LoraConfig(r=3, target_modules=["v_proj"]))
        each.set_adapter("second")
        torch.manual_seed(2)
        for name, parameter in each.named_parameters():
            if "lora_A.second" in name:
                torch.nn.init.normal_(parameter, std=0.1)
        train(twinshard.shard(each) if each is model else each, steps=[1])
        each.add_weighted_adapter(["default", "second"], [0.5, 2.0], "mixed", combination_type="cat")
        each.set_adapter("mixed", inference_mode=True)
    torch.testing.assert_close(_logits(model), _logits(reference))
    twinshard.save(folder / "checkpoint", model)
    twinshard.save_pretrained(model, folder / "live")
    if torch.distributed.get_rank() == 0:
        export(folder / "checkpoint", folder / "exported")
        for name in ("", "second", "mixed"):
            assert stored(folder / "live" / name) == stored(folder / "exported" / name) != {}
    model.delete_adapter("mixed")
    model.load_adapter(folder / "live/mixed", "loaded")
    model.set_adapter("loaded", inference_mode=True)
    torch.testing.assert_close(_logits(model), _logits(reference))


def test_adapters_are_added_combined_saved_and_loaded(tmp_path):
    run(2, _check_several_adapters, tmp_path)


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
