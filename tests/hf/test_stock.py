"""A sharded model's own methods do what they do unsharded: saving, resizing, loading into empty memory, generating."""

import copy
import os
from contextlib import nullcontext
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM

import twinshard
from tests.hf.test_weights import stored, tiny
from tests.integrations.common import VOCAB, assert_same, backward, batch, llama, train, weights
from tests.pool import DEVICE, run
from twinshard.hf.export import export


def _lora(model, **settings):
    torch.manual_seed(1)
    settings = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def _two_adapters():
    model = _lora(llama())
    model.add_adapter("second", peft.LoraConfig(r=1, target_modules=["v_proj", "embed_tokens"]))
    model.base_model.set_adapter(["default", "second"])
    return model


def _prompt():
    torch.manual_seed(1)
    return peft.get_peft_model(llama(), peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def _same_folders(ours, stock):
    names = [sorted(path.relative_to(each) for path in each.rglob("*")) for each in (ours, stock)]
    assert names[0] == names[1]
    for folder in {name.parent for name in names[0]}:
        assert stored(ours / folder) == stored(stock / folder) != {}


SAVED = {
    "plain": (llama, {}),
    "experts": (lambda: tiny("two experts"), {}),
    "variant": (llama, {"variant": "x"}),
    "unconverted": (lambda: tiny("two experts"), {"save_original_format": False}),
    "two adapters": (_two_adapters, {}),
    "one of two adapters": (_two_adapters, {"selected_adapters": ["default"]}),
    "new tokens": (lambda: _lora(llama(tied=False), trainable_token_indices=[3], modules_to_save=["lm_head"]), {}),
    "prompt": (_prompt, {}),
}


def _check_saving(folder, case):
    make, options = SAVED[case]
    twinshard.shard(make()).save_pretrained(folder / "ours", **options)
    if dist.get_rank() == 0:
        make().save_pretrained(folder / "stock", **options)
        _same_folders(folder / "ours", folder / "stock")


@pytest.mark.parametrize("case", SAVED)
def test_save_pretrained_writes_the_stock_files(case, tmp_path):
    run(2, _check_saving, tmp_path, case)


def _check_master_weights(folder):
    model = train(twinshard.from_pretrained(folder / "in", param_dtype=torch.bfloat16))
    model.save_pretrained(folder / "out")
    rounded = {name: value.bfloat16() for name, value in weights(model).items()}
    assert_same(AutoModelForCausalLM.from_pretrained(folder / "out").to(DEVICE), rounded, atol=0)


def test_save_pretrained_writes_the_dtype_from_before_sharding(tmp_path):
    llama().bfloat16().save_pretrained(tmp_path / "in")
    run(2, _check_master_weights, tmp_path)


def _check_given_state(folder):
    model = twinshard.shard(llama())
    for name, state in (("shards", model.state_dict()), ("whole", weights(model))):
        model.save_pretrained(folder / name, state_dict=state)
        dist.barrier()
        assert_same(AutoModelForCausalLM.from_pretrained(folder / name).to(DEVICE), llama(), atol=0)


def test_save_pretrained_takes_a_state_dict(tmp_path):
    run(2, _check_given_state, tmp_path)


def _check_merged(folder, kind):
    def make():
        return _lora(tiny(kind, vocab_size=VOCAB).to(DEVICE), target_modules="all-linear")

    model, reference = train(twinshard.shard(make())), train(make())
    model.save_pretrained(folder / "adapter")
    twinshard.save(folder / "checkpoint", model)
    model.merge_and_unload().save_pretrained(folder / "merged")
    if dist.get_rank() == 0:
        export(folder / "checkpoint", folder / "exported")
        assert stored(folder / "exported") == stored(folder / "adapter")
        base = tiny(kind, vocab_size=VOCAB).to(DEVICE)
        assert_same(peft.PeftModel.from_pretrained(base, folder / "adapter"), reference, start=weights(make()))
        assert_same(AutoModelForCausalLM.from_pretrained(folder / "merged").to(DEVICE), reference.merge_and_unload())


@pytest.mark.parametrize("kind", ["tied", "eleven experts"])
def test_lora_is_saved_exported_and_merged(kind, tmp_path):
    run(2, _check_merged, tmp_path, kind)


def _check_first_rank_alone(folder):
    model, reference = train(twinshard.shard(llama())), train(llama())
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "before a barrier")
    dist.barrier()
    if dist.get_rank() == 0:
        twinshard.save_pretrained(model, folder / "before a step")
    train(model, steps=[3])
    for name in os.listdir(folder):
        assert_same(AutoModelForCausalLM.from_pretrained(folder / name).to(DEVICE), reference)
    assert_same(model, train(reference, steps=[3]))

    backward(model, 4)
    if dist.get_rank() == 0:  # The other ranks take the step meanwhile, so their shards are too new.
        with pytest.raises(twinshard.TwinshardError, match="on every rank"):
            model.save_pretrained(folder / "mixed")
    for parameter in model.parameters():
        parameter.data.add_(parameter.grad, alpha=-0.1)
    dist.barrier()
    assert not (folder / "mixed").exists()
    model.save_pretrained(folder / "together")
    assert_same(AutoModelForCausalLM.from_pretrained(folder / "together").to(DEVICE), train(reference, steps=[4]))


def test_the_first_rank_saves_alone_unless_the_others_have_changed_their_shards(tmp_path):
    run(3, _check_first_rank_alone, tmp_path)


def _check_resizing(tied, inside_gathered):
    model, reference = twinshard.shard(llama(tied=tied)), llama(tied=tied)
    early = torch.optim.SGD(model.parameters(), lr=0.1)
    model.resize_token_embeddings(VOCAB)
    early.step()
    torch.manual_seed(dist.get_rank())
    with twinshard.gathered(model) if inside_gathered else nullcontext():
        model.resize_token_embeddings(VOCAB + 4, mean_resizing=tied)
    torch.manual_seed(0)
    reference.resize_token_embeddings(VOCAB + 4, mean_resizing=tied)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    start = weights(reference)
    assert_same(train(model), train(reference), start=start)
    with pytest.raises(twinshard.TwinshardError, match="optimizer was built before"):
        early.step()


@pytest.mark.parametrize("inside_gathered", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_resized_embeddings_train_as_unsharded(tied, inside_gathered):
    run(2, _check_resizing, tied, inside_gathered)


def _check_wrapped_and_gathered():
    model, reference, results = twinshard.shard(_lora(llama())), _lora(llama()), []
    with twinshard.gathered(model):
        for each in (model, reference):
            torch.manual_seed(0)
            each.resize_token_embeddings(VOCAB + 2)
            results.append(each.generate(input_ids=batch(0, 0)["input_ids"], max_new_tokens=2 + dist.get_rank()))
    assert torch.equal(*results)
    assert_same(train(model), train(reference))


def test_the_methods_of_a_wrapped_model_work_inside_gathered():
    run(2, _check_wrapped_and_gathered)


def _check_filling(folder):
    reference, tokens = llama(), batch(0, 0)["input_ids"]
    twinshard.save(folder, twinshard.shard(copy.deepcopy(reference)))
    for fill in (
        lambda model: twinshard.load(folder, model),
        lambda model: model.to_empty(device=DEVICE).load_state_dict(reference.state_dict()),
    ):
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(reference.config)
        optimizer = torch.optim.SGD(twinshard.shard(model, initialize=False).parameters(), lr=0.1)
        fill(model)
        torch.testing.assert_close(model(tokens).logits, reference(tokens).logits)
        assert_same(train(model, optimizer), train(llama()))


def test_a_model_on_the_meta_device_is_filled(tmp_path):
    run(2, _check_filling, tmp_path)


def _t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCAB, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes))


DECODINGS = {
    "static": (llama, {"cache_implementation": "static"}),
    "static beams": (llama, {"cache_implementation": "static", "num_beams": 2}),
    "returned cache": (llama, {"return_dict_in_generate": True}),
    "no cache": (llama, {"use_cache": False, "synced_gpus": True}),
    "guidance": (llama, {"guidance_scale": 2.0}),
    "chunked prefill": (llama, {"prefill_chunk_size": 2}),
    "prompt lookup": (llama, {"prompt_lookup_num_tokens": 2}),
    "sharded assistant": (llama, {"assistant_model": None}),
    "last position": (lambda: tiny("gpt2", vocab_size=VOCAB, n_positions=10), {}),
    "encoder": (_t5, {"cache_implementation": "static"}),
    "budget": (llama, {"cache_implementation": "static"}),
    "adapter": (lambda: _lora(llama()), {"cache_implementation": "static"}),
}


def _check_generation(case):
    make, options = DECODINGS[case]
    rank, results = dist.get_rank(), []
    prompt, length = batch(0, rank)["input_ids"][:1, : 7 - 4 * rank], 2 + 5 * rank
    shard = partial(twinshard.shard, memory_budget="8GiB") if case == "budget" else twinshard.shard
    for prepare in (shard, lambda model: model):
        given = {"use_cache": True, "min_new_tokens": length, "max_new_tokens": length} | options
        if "assistant_model" in given:
            given["assistant_model"] = prepare(llama(layers=2, seed=1).eval())
            del given["min_new_tokens"]
        if prepare is not shard:
            given.pop("synced_gpus", None)
        results.append(prepare(make().to(DEVICE).eval()).generate(input_ids=prompt, **given))
    if case == "returned cache":
        caches = [next(each for each in result.values() if isinstance(each, transformers.Cache)) for result in results]
        results = [cache.layers[-1].keys for cache in caches]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("case", DECODINGS)
def test_ranks_generate_different_lengths(case):
    run(2, _check_generation, case)
