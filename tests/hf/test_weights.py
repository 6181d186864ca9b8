"""Weights pass between transformers' files and sharded models, in both directions, unchanged."""

import json
import os
import resource
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import twinshard
from tests.checkpoint.common import contents, sharded
from tests.pool import DEVICE, run
from twinshard.hf.export import export
from twinshard.hf.files import WeightFiles

SMALL = {"vocab_size": 37, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
KINDS = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "renamed": ("gpt_neox", {}),
    "gpt2": ("gpt2", {}),
    "two experts": ("mixtral", {"num_local_experts": 2}),
    "eleven experts": ("qwen3_moe", {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 12}),
    "split rows": ("nomic_bert", {}),
}
TOKENS = torch.arange(3, 17).view(2, 7)


def tiny(kind="tied", seed=0, **changes):
    model_type, settings = KINDS[kind]
    torch.manual_seed(seed)
    auto = transformers.AutoModel if kind == "split rows" else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(model_type, **(SMALL | settings | changes)))
    with torch.no_grad():
        for param in model.parameters():
            param.add_(torch.randn_like(param), alpha=0.1)
    return model.eval()


def tiny_tokenizer():
    vocabulary = {word: number for number, word in enumerate(["?", "one", "two"])}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "?")))


def stored(folder):
    tensors = {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}
    return {key: (value.dtype, value.tolist()) for key, value in tensors.items()}


def _same_as_stock(name, out=None, stock_class=None, **options):
    model = twinshard.from_pretrained(name, **options)
    stock_class = stock_class or getattr(transformers, type(model).__name__)
    stock = stock_class.from_pretrained(name, dtype=options.get("dtype", "auto")).to(DEVICE)
    assert all(isinstance(param, DTensor) and param.requires_grad for param in model.parameters())
    assert [(name, p.dtype) for name, p in model.named_parameters()] == [
        (n, p.dtype) for n, p in stock.named_parameters()
    ]
    with torch.no_grad():
        assert torch.equal(model(TOKENS.to(DEVICE))[0], stock(TOKENS.to(DEVICE))[0])
    if out is not None:
        twinshard.save_pretrained(model, out, max_file_bytes=10**8 if isinstance(name, str) else 9000)


@pytest.mark.parametrize("kind", KINDS)
def test_weights_go_in_and_come_out_unchanged(tmp_path, kind):
    tiny(kind).save_pretrained(tmp_path / "in", max_shard_size=20_000)
    run(3, _same_as_stock, tmp_path / "in", tmp_path / "out")
    assert stored(tmp_path / "out") == stored(tmp_path / "in")
    assert (tmp_path / "out" / "model.safetensors.index.json").exists()
    assert json.loads((tmp_path / "out/config.json").read_text()) == json.loads(
        (tmp_path / "in/config.json").read_text()
    )
    assert contents(type(tiny(kind)).from_pretrained(tmp_path / "out")) == contents(tiny(kind))


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_models_give_transformers_logits(tmp_path, name):
    try:
        stock = AutoModelForCausalLM.from_pretrained(name)
    except OSError:
        pytest.skip("the model hub is out of reach")
    run(2, _same_as_stock, name, tmp_path)
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), stock.state_dict(), rtol=0, atol=0
    )
    assert AutoTokenizer.from_pretrained(tmp_path)("Two ranks") == AutoTokenizer.from_pretrained(name)("Two ranks")


def _count_elements_read(path):
    counts, read = [], WeightFiles.read
    WeightFiles.read = lambda *args: (counts.append((tensor := read(*args)).numel()), tensor)[1]
    try:
        model = twinshard.from_pretrained(path)
    finally:
        WeightFiles.read = read
    assert sum(counts) == sum(param.to_local().numel() for param in model.parameters())


@pytest.mark.parametrize("kind", ["tied", "two experts"])
def test_a_rank_reads_only_its_own_rows(tmp_path, kind):
    tiny(kind).save_pretrained(tmp_path)
    run(3, _count_elements_read, tmp_path)


def _edit(folder, change):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("difference", [0, 1])
def test_files_that_hold_both_halves_of_a_tie(tmp_path, difference):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][-1] += difference  # in the last rank's rows alone

    tiny().save_pretrained(tmp_path / "in")
    _edit(tmp_path / "in", add_head)
    run(2, _same_as_stock, tmp_path / "in", tmp_path / "out")
    assert ("lm_head.weight" in stored(tmp_path / "out")) == bool(difference)


def test_pickled_weights_and_another_dtype(tmp_path):
    (model := tiny()).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    run(2, _same_as_stock, tmp_path, dtype=torch.bfloat16)


def _new_head(path):
    torch.manual_seed(dist.get_rank())
    mesh = dist.init_device_mesh(DEVICE, (2, 1), mesh_dim_names=("replicate", "shard"))
    model = twinshard.from_pretrained(path, model_class=AutoModelForSequenceClassification, mesh=mesh)
    assert contents(model.model) == contents(tiny().model)
    assert 0.01 < model.score.weight.to_local().std() < 0.03
    return model.score.weight.to_local().tolist()


def test_a_new_head_is_the_same_on_all_replicas(tmp_path):
    tiny().save_pretrained(tmp_path)
    first, second = run(2, _new_head, tmp_path)
    assert first == second


def _pass_arguments_on(path):
    options = {"subfolder": "inner", "variant": "x", "torch_dtype": "bfloat16", "local_files_only": True}
    options |= {"low_cpu_mem_usage": True, "attn_implementation": "eager", "rms_norm_eps": 0.5, "use_cache": False}
    stock = AutoModelForCausalLM.from_pretrained(path, **options)
    model = twinshard.from_pretrained(path, device_map="auto", recompute=1, **options)
    assert model.config.to_dict() == stock.config.to_dict() and contents(model) == contents(stock)

    options = {"subfolder": "inner", "variant": "x", "model_class": AutoModelForSequenceClassification}
    twinshard.save_pretrained(model := twinshard.from_pretrained(path, num_labels=1, **options), path / "reward")
    assert model.score.weight.shape == (1, 24)
    with pytest.raises(twinshard.TwinshardError, match="ignore_mismatched_sizes"):
        twinshard.from_pretrained(path / "reward", num_labels=3)
    model, info = twinshard.from_pretrained(
        path / "reward", num_labels=3, ignore_mismatched_sizes=True, output_loading_info=True
    )
    assert model.score.weight.shape == (3, 24) and contents(model.model) == contents(tiny().model)
    assert [name for name, *_ in info["mismatched_keys"]] == ["score.weight"]
    for name in ("param_dtyp", "quantization_config"):
        with pytest.raises(twinshard.TwinshardError, match=f"takes? '?{name}"):
            twinshard.from_pretrained(path / "reward", **{name: 1})


def test_the_arguments_of_transformers_are_passed_on(tmp_path):
    tiny().save_pretrained(tmp_path / "inner", variant="x")
    run(2, _pass_arguments_on, tmp_path)


def _refused(path, match):
    with pytest.raises(twinshard.TwinshardError, match=match):
        twinshard.from_pretrained(path, model_class=AutoModelForCausalLM)


def _cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])


EXPERT = "model.layers.1.block_sparse_moe.experts.1.w2.weight"


@pytest.mark.parametrize(
    ("damage", "match"),
    [
        (lambda folder: _edit(folder, lambda tensors: tensors.pop("lm_head.weight")), "lack 'lm_head.weight'"),
        (
            lambda folder: _edit(folder, lambda tensors: tensors.pop(EXPERT)),
            r"down_proj' is \[1, 24, 20\] in its files",
        ),
        (lambda folder: (folder / "model.safetensors").unlink(), "no model.safetensors"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (shutil.rmtree, "no such folder"),
        (_cut_short, "cannot be read"),
    ],
)
def test_bad_files_raise_on_every_rank(tmp_path, damage, match):
    tiny("two experts").save_pretrained(tmp_path)
    damage(tmp_path)
    run(3, _refused, tmp_path, match)


def test_a_checkpoint_is_told_from_a_model_and_may_share_its_folder(tmp_path):
    twinshard.save(tmp_path, tiny(seed=1))
    run(1, _refused, tmp_path, "it is a checkpoint")
    twinshard.save_pretrained(tiny(), tmp_path)
    run(1, _same_as_stock, tmp_path)
    twinshard.load(tmp_path, model := tiny())
    assert contents(model) == contents(tiny(seed=1))


def _fine_tune(path):
    model = twinshard.from_pretrained(path / "in", param_dtype=torch.bfloat16).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    model(TOKENS.to(DEVICE), labels=TOKENS.to(DEVICE)).loss.backward()
    optimizer.step()
    twinshard.save_pretrained(model, path / "masters", dtype=torch.float32)
    twinshard.save_pretrained(model, path / "small")
    twinshard.save(path / "checkpoint", twinshard.from_pretrained(path / "in", dtype="float32"))
    return contents(model)


def test_weights_get_the_dtype_of_their_source_unless_one_is_given(tmp_path):
    model = tiny().bfloat16()
    model.generation_config.max_new_tokens = 5
    model.save_pretrained(tmp_path / "in")
    tiny_tokenizer().save_pretrained(tmp_path / "in")
    trained = run(2, _fine_tune, tmp_path)[0]
    masters, small = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("masters", "small"))
    assert contents(masters) == trained != contents(model)
    assert small.dtype == torch.bfloat16 and contents(small) == contents(masters.bfloat16())
    export(tmp_path / "checkpoint", tmp_path / "exported")
    assert stored(tmp_path / "exported") == stored(tmp_path / "in")
    assert small.generation_config.max_new_tokens == 5
    assert AutoTokenizer.from_pretrained(tmp_path / "small")("two")["input_ids"] == [2]


def _overwrite(path):
    twinshard.save_pretrained(sharded(tiny(seed=1), "fsdp2"), path, max_file_bytes=9000)
    before, limits = stored(path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
    try:
        with pytest.raises(twinshard.TwinshardError, match="File too large"):
            twinshard.save_pretrained(sharded(tiny(seed=2)), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert stored(path) == before
    assert contents(AutoModelForCausalLM.from_pretrained(path)) == contents(tiny(seed=1))
    dist.barrier()
    twinshard.save_pretrained(sharded(tiny(seed=2)), path)


def test_saving_over_a_model_replaces_it_or_leaves_it_whole(tmp_path):
    tiny().save_pretrained(tmp_path)
    run(2, _overwrite, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]
    assert AutoConfig.from_pretrained(tmp_path).architectures == ["LlamaForCausalLM"]
    assert contents(AutoModelForCausalLM.from_pretrained(tmp_path)) == contents(tiny(seed=2))


def _export_source(folder, seed, *, has_processor):
    tiny(seed=seed, rms_norm_eps=0.1 + seed).save_pretrained(folder / "source")
    tokenizer = tiny_tokenizer()
    if has_processor:
        tokenizer.chat_template = "the template"
        (folder / "source/processor_config.json").write_text("{}")
    tokenizer.save_pretrained(folder / "source")
    twinshard.save(folder / "checkpoint", AutoModelForCausalLM.from_pretrained(folder / "source"))


def _files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_an_export_over_another_is_never_a_mixture(tmp_path):
    for seed, name in enumerate(("old", "new")):
        _export_source(tmp_path / name, seed, has_processor=name == "old")
        export(tmp_path / name / "checkpoint", tmp_path / name / "out")
        assert _files(tmp_path / name / "out").keys() == _files(tmp_path / name / "source").keys()
    out, moments = tmp_path / "old/out", []
    old, new = _files(out), _files(tmp_path / "new/out")

    def watched(change):
        return lambda *args, **kwargs: (moments.append(_files(out)), change(*args, **kwargs))[1]

    with mock.patch.multiple(os, replace=watched(os.replace), unlink=watched(os.unlink)):
        export(tmp_path / "new/checkpoint", out)
    assert _files(out) == new != old and len(moments) > 5
    assert all(files in (old, new) or "model.safetensors" not in files for files in moments)


def with_adapter(wrapped):
    import peft

    model = tiny(tie_word_embeddings=False)
    settings = {"r": 2, "target_modules": ["q_proj"], "modules_to_save": ["norm"], "init_lora_weights": False}
    if wrapped:
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    model.add_adapter(peft.LoraConfig(**settings))
    return model


def _save_adapter(path, wrapped):
    twinshard.save_pretrained(twinshard.shard(with_adapter(wrapped)), path)


@pytest.mark.parametrize("wrapped", [True, False])
def test_of_a_peft_model_the_adapter_alone_is_saved(tmp_path, wrapped):
    peft = pytest.importorskip("peft")
    run(3, _save_adapter, tmp_path / "ours", wrapped)
    (expected := with_adapter(wrapped)).save_pretrained(tmp_path / "stock")
    assert stored(tmp_path / "ours") == stored(tmp_path / "stock")
    loaded = peft.PeftModel.from_pretrained(tiny(tie_word_embeddings=False), tmp_path / "ours")
    assert torch.equal(loaded(TOKENS).logits, expected(TOKENS).logits)
    with pytest.raises(twinshard.TwinshardError, match="holds an adapter"):
        twinshard.save_pretrained(tiny(), tmp_path / "ours")
