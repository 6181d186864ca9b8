"""Each run of `twinshard.hf.Trainer` is compared with the stock Trainer under DDP, on the same two ranks."""

import functools
import tempfile

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import twinshard
from tests.hf.test_weights import stored
from tests.integrations.common import VOCAB, assert_same, llama, run_isolated, tokenizer, weights
from tests.pool import DEVICE
from twinshard import TwinshardError


def _rows(count, seed):
    """The number of labels differs from row to row, and so between ranks and micro-batches."""
    tokens = torch.randint(VOCAB, (count, 9), generator=torch.Generator().manual_seed(seed))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(9) < number % 7, -100)}
        for number, row in enumerate(tokens)
    ]


def _trainer(folder, model=None, *, stock=False, given=None, **arguments):
    defaults = {
        "use_cpu": DEVICE == "cpu",
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,  # into the second epoch, after a step with one micro-batch
        "optim": "sgd",
        "learning_rate": 0.2,
        "max_grad_norm": 0.5,
        "data_seed": 3,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    args = transformers.TrainingArguments(str(folder), **defaults | arguments)
    given = {"train_dataset": _rows(19, 0), "eval_dataset": _rows(5, 1), "model": model} | (given or {})
    if model is None and "model_init" not in given:
        given["model"] = llama()
    return (transformers.Trainer if stock else twinshard.hf.Trainer)(args=args, **given)


def _trained(*args, resume=None, **kwargs):
    trainer = _trainer(*args, **kwargs)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def _logged(trainer):
    names = ("loss", "grad_norm", "eval_loss")
    return [row[name] for row in trainer.state.log_history for name in names if name in row]


EVALUATED = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}


@functools.cache
def _ddp():
    with tempfile.TemporaryDirectory() as folder:
        trainer = _trained(folder, stock=True, **EVALUATED)
    assert isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)
    assert min(row["grad_norm"] for row in trainer.state.log_history if "grad_norm" in row) > 0.5  # so it clips
    return weights(trainer.model), _logged(trainer)


def _with_optimizer():
    model = llama()
    return {"model": model, "given": {"optimizers": (torch.optim.SGD(model.parameters(), lr=0.2), None)}}


WAYS = {
    "whole model": dict,
    "sharded model": lambda: {"model": twinshard.shard(llama(), recompute=1)},
    "options": lambda: {"given": {"shard_options": {"resident": True}}},
    "budget": lambda: {"given": {"shard_options": {"memory_budget": "8GiB"}}},
    "model_init": lambda: {"given": {"model_init": lambda: llama()}},
    "early optimizer": _with_optimizer,
    "recomputation": lambda: {"gradient_checkpointing": True},
    "compiled": lambda: {"torch_compile_backend": "eager"},
}


def _check_training(folder, way):
    expected, logged = _ddp()
    trainer = _trained(folder, **WAYS[way](), **EVALUATED)
    assert all(isinstance(parameter, DTensor) for parameter in trainer.model.parameters())
    assert_same(trainer.model, expected, start=weights(llama()))
    assert _logged(trainer) == pytest.approx(logged, rel=1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_accumulation_clipping_and_evaluation_match_ddp(way, tmp_path):
    run_isolated(_check_training, tmp_path, way)


def _distance(first, second):
    return torch.cat([(first[name] - second[name]).flatten() for name in first]).norm()


def _check_bf16(folder):
    exact, _ = _ddp()
    trainer = _trained(folder, llama(), bf16=True)
    seen = []
    trainer.model.model.layers[0].register_forward_pre_hook(
        lambda block, _: seen.append(block.mlp.up_proj.weight.dtype)
    )
    trainer.evaluate()
    assert set(seen) == {torch.bfloat16}
    assert {parameter.dtype for parameter in trainer.model.parameters()} == {torch.float32}
    assert _distance(weights(trainer.model), exact) < 0.03 * _distance(exact, weights(llama()))
    losses = [_trainer(folder, stock=stock, bf16_full_eval=True).evaluate()["eval_loss"] for stock in (False, True)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def test_bf16_computes_in_bf16_and_keeps_fp32_shards(tmp_path):
    run_isolated(_check_bf16, tmp_path)


def _check_no_whole_copies(folder):
    """Trainer sends what the plain loop sends, and between micro-batches holds no more than shards and buffers."""
    held = []

    class Watch(transformers.TrainerCallback):
        def on_substep_end(self, *args, model, **kwargs):
            assert all(isinstance(parameter.grad, DTensor) for parameter in model.parameters())
            held.append(twinshard.report(model).memory_bytes)

    with torch.profiler.profile(record_shapes=True) as profile:
        trainer = _trained(folder, max_steps=1, save_strategy="steps", save_steps=1, given={"callbacks": [Watch()]})
    plain = twinshard.shard(llama())
    for number in range(2):
        tokens = torch.ones(2, 9, dtype=torch.long, device=DEVICE)
        plain(input_ids=tokens, labels=tokens).loss.backward()
        assert number or held == [twinshard.report(plain).memory_bytes]
    assert twinshard.report(trainer.model).wire_bytes == twinshard.report(plain).wire_bytes
    with torch.profiler.profile() as control:
        plain.lm_head.weight.full_tensor()
    gathers = [
        [event for event in each.events() if "functional::all_gather" in event.name] for each in (profile, control)
    ]
    assert not gathers[0] and gathers[1]
    assert not list(folder.rglob("*.safetensors"))


def test_no_hidden_gather_or_whole_gradient(tmp_path):
    run_isolated(_check_no_whole_copies, tmp_path)


SAVED = {"optim": "adamw_torch_fused", "learning_rate": 0.01, "save_strategy": "steps", "save_steps": 1}


def _lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=3, lora_dropout=0.1, task_type="CAUSAL_LM"))


def _check_resuming(folder, adapter):
    def build():
        model = llama(attention_dropout=0.1)
        return _lora(model) if adapter else model

    whole = _trained(folder, build(), **SAVED)
    if dist.get_rank() == 0:  # as if killed in the middle of the last two saves
        (folder / "checkpoint-4/trainer_state.json").unlink()
        (folder / "checkpoint-3/trainer_state.json").write_text('{"global_')
    resumed = _trainer(folder, build(), **SAVED)
    steps = []
    resumed.model.register_forward_pre_hook(lambda *_: steps.append(resumed.state.global_step))
    resumed.train(resume_from_checkpoint=True)
    assert steps[0] == 2
    assert_same(resumed.model, whole.model, atol=0, start=weights(build()))
    assert _logged(resumed) == _logged(whole)
    if adapter:
        keys = dist.checkpoint.FileSystemReader(folder / "checkpoint-4").read_metadata().state_dict_metadata
        assert all("lora_" in key for key in keys if key.startswith("model."))
        assert_same(peft.PeftModel.from_pretrained(llama(), folder / "checkpoint-4"), whole.model, atol=0)


@pytest.mark.parametrize("adapter", [False, True])
def test_resuming_is_exact_and_passes_over_broken_saves(adapter, tmp_path):
    run_isolated(_check_resuming, tmp_path, adapter)


def _check_stock_checkpoint(folder):
    stock = _trained(folder, stock=True, **SAVED)
    dist.barrier()
    resumed = _trained(folder / "ours", resume=str(folder / "checkpoint-2"), **SAVED)
    assert_same(resumed.model, stock.model, atol=1e-5, start=weights(llama()))


@pytest.mark.skipif(
    DEVICE == "cpu" and transformers.__version__.startswith("5.17"), reason="its own resume fails on several CPU ranks"
)
def test_a_stock_checkpoint_resumes(tmp_path):
    run_isolated(_check_stock_checkpoint, tmp_path)


def _check_best_model(folder, arguments):
    scores = iter([1, 3, 2, 0])
    given = {"compute_metrics": lambda _: {"score": next(scores)}, "export_checkpoints": not arguments}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 1}
    trainer = _trained(folder, eval_strategy="steps", eval_steps=1, given=given, **SAVED | best | arguments)
    dist.barrier()
    assert [path.name for path in folder.iterdir()] == ["checkpoint-2"]
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder / "checkpoint-2").to(DEVICE)
    assert_same(trainer.model, exported, atol=0, start=weights(llama()))


@pytest.mark.parametrize("arguments", [{}, {"save_only_model": True}], ids=str)
def test_best_model_is_loaded_at_the_end(arguments, tmp_path):
    run_isolated(_check_best_model, tmp_path, arguments)


def _check_saved_model(folder):
    trainer = _trained(folder, max_steps=1, given={"processing_class": tokenizer()})
    trainer.save_model()
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE), trainer.model, atol=0)
    assert transformers.AutoTokenizer.from_pretrained(folder).get_vocab() == tokenizer().get_vocab()
    assert "lm_head.weight" not in safetensors.torch.load_file(folder / "model.safetensors")
    assert (folder / "training_args.bin").exists()


def test_saved_model_loads_in_transformers(tmp_path):
    run_isolated(_check_saved_model, tmp_path)


def _check_saved_adapters(folder):
    for stock in (True, False):
        model = _lora(llama())
        model.add_adapter("second", peft.LoraConfig(target_modules=["up_proj"]))
        model.base_model.set_adapter(["default", "second"])
        trainer = _trainer(folder, model, stock=stock)
        if dist.get_rank() == 0:
            trainer.save_model(folder / str(stock))
        dist.barrier()
    for name in ("", "second"):
        assert stored(folder / "False" / name) == stored(folder / "True" / name) != {}


def test_the_first_rank_alone_saves_every_adapter(tmp_path):
    run_isolated(_check_saved_adapters, tmp_path)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = llama()

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids=input_ids, labels=labels).loss}


def _check_other_models(folder):
    trainer = _trained(folder, Plain(), max_steps=1)
    trainer.save_model(folder / "plain")
    saved = safetensors.torch.load_file(folder / "plain/model.safetensors", device=DEVICE)
    assert_same(saved, _trained(folder, Plain(), max_steps=1, stock=True).model, start=weights(Plain()))

    def prompted():
        return peft.get_peft_model(llama(), peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"))

    _trained(folder, prompted(), max_steps=1).save_model(folder / "prompt")
    loaded = peft.PeftModel.from_pretrained(llama(), folder / "prompt")
    assert_same(loaded, _trained(folder, prompted(), max_steps=1, stock=True).model, start=weights(prompted()))


def test_plain_modules_and_prompts_are_saved(tmp_path):
    run_isolated(_check_other_models, tmp_path)


def _check_refusals(folder):
    for name, value in [("fsdp", True), ("deepspeed", "zero3.json"), ("parallelism_config", object())]:
        args = transformers.TrainingArguments(str(folder), use_cpu=DEVICE == "cpu")
        setattr(args, name, value)
        with pytest.raises(TwinshardError, match=f"{name} is set"):
            twinshard.hf.Trainer(llama(), args)
    halves = init_device_mesh(DEVICE, (1, 2), mesh_dim_names=("data", "tensor"))
    for match, arguments in {
        "adafactor": {"optim": "adafactor"},
        "shared file system": {"save_on_each_node": True},
        "has no 'memory'": {"given": {"shard_options": {"memory": 1}}},
        "mesh has 1 ranks": {"given": {"shard_options": {"mesh": halves["data"]}}},
        "already sharded": {"model": twinshard.shard(llama()), "given": {"shard_options": {"recompute": 1}}},
        "no complete checkpoint": {"resume": True},
        **({"use_cpu=True": {"use_cpu": False}} if not torch.cuda.is_available() else {}),
    }.items():
        with pytest.raises(TwinshardError, match=match):
            _trained(folder, **arguments)
    with pytest.raises(TwinshardError, match="before the trainer class"):
        type("Backwards", (transformers.Seq2SeqTrainer, twinshard.hf.ShardedTrainerMixin), {})


def test_conflicting_arguments_are_refused(tmp_path):
    run_isolated(_check_refusals, tmp_path)
