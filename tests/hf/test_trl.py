"""TRL's trainers with the mixin, against the same trainers under DDP."""

import datasets
import peft
import pytest
import torch
import transformers
import trl
from torch.distributed.tensor import DTensor

import twinshard
from tests.integrations.common import assert_same, llama, run_isolated, save_tiny_model, weights
from tests.pool import DEVICE

PROMPTS = [f"say {'ab' * number} {number}" for number in range(1, 9)]
DATA = {
    "SFT": {"prompt": PROMPTS, "completion": [prompt[::-1] for prompt in PROMPTS]},
    "DPO": {"prompt": PROMPTS, "chosen": [prompt[::-1] for prompt in PROMPTS], "rejected": ["No."] * len(PROMPTS)},
    "GRPO": {"prompt": PROMPTS},
    "Distillation": {"prompt": PROMPTS},
}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}
GENERATING = {"num_generations": 2, "max_completion_length": 5, "beta": 0.5}
CASES = {
    "SFT": ("SFT", {}, ()),
    "SFT, LoRA on a sharded model": ("SFT", {}, ("sharded", "lora")),
    "DPO, moving reference": ("DPO", SYNCED, ()),
    "DPO, sharded models": ("DPO", {}, ("sharded", "reference")),
    "DPO, LoRA": ("DPO", {}, ("lora",)),
    "DPO, precomputed": ("DPO", {"precompute_ref_log_probs": True}, ()),
    "DPO, precomputed on a sharded model": ("DPO", {"precompute_ref_log_probs": True}, ("sharded",)),
    "DPO, trained adapter": ("DPO", {}, ("adapter",)),
    "DPO, trained adapter on shards": ("DPO", {}, ("sharded", "adapter")),
    "Distillation": ("Distillation", {"max_completion_length": 3}, ("teacher",)),
    "Distillation, sharded models": ("Distillation", {"max_completion_length": 3}, ("sharded", "teacher")),
    "Distillation, two teachers": ("Distillation", {"max_completion_length": 3}, ("teachers",)),
    "GRPO, moving reference": ("GRPO", GENERATING | SYNCED, ("sharded",)),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


def _reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def _trainer(source, folder, kind, arguments, ways, *, ours):
    base = getattr(trl, f"{kind}Trainer")
    defaults = {"bf16": False, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "disable_tqdm": True}
    args = getattr(trl, f"{kind}Config")(
        str(folder),
        use_cpu=DEVICE == "cpu",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_steps=3,
        **defaults | arguments,
    )
    load = twinshard.from_pretrained if ours else transformers.AutoModelForCausalLM.from_pretrained
    given = {"model": load(source) if "sharded" in ways else source}
    if "reference" in ways:
        given["ref_model"] = load(source)
    if "lora" in ways:
        given["peft_config"] = peft.LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM")
    if "adapter" in ways:
        base_model = given["model"] if "sharded" in ways else transformers.AutoModelForCausalLM.from_pretrained(source)
        torch.manual_seed(1)
        config = peft.LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
        given["model"] = peft.get_peft_model(base_model, config)
        if ours and "sharded" in ways:
            twinshard.shard(given["model"])
    columns = DATA[kind]
    if "teacher" in ways:  # nobody freezes it
        teacher = llama(layers=2, seed=1)
        given["teacher_model"] = twinshard.shard(teacher) if ours and "sharded" in ways else teacher
    if "teachers" in ways:  # each rank calls only the one that its row names
        given["teacher_model"] = {name: llama(layers=2, seed=seed) for seed, name in enumerate("ab", 1)}
        columns = columns | {"teacher_id": list("abbaabab")}
    if kind == "GRPO":
        given["reward_funcs"] = _reward
    data = folder / f"data-{ours}"  # on disk, because DPO caches what it precomputes beside it
    if torch.distributed.get_rank() == 0:
        datasets.Dataset.from_dict(columns).save_to_disk(data)
    torch.distributed.barrier()
    trainer_class = type("Sharded", (twinshard.hf.ShardedTrainerMixin, base), {}) if ours else base
    return trainer_class(args=args, train_dataset=datasets.load_from_disk(data), **given)


def _check_training(source, folder, kind, arguments, ways):
    stock = _trainer(source, folder, kind, arguments, ways, ours=False)
    start = weights(stock.model)
    stock.train()
    trainer = _trainer(source, folder, kind, arguments, ways, ours=True)
    trainer.train()
    assert all(isinstance(parameter, DTensor) for parameter in trainer.model.parameters())
    assert_same(trainer.model, stock.model, start=start)
    if getattr(stock, "ref_model", None) is not None:
        assert all(isinstance(parameter, DTensor) for parameter in trainer.ref_model.parameters())
        assert_same(trainer.ref_model, stock.ref_model)


@pytest.mark.parametrize("case", CASES)
def test_training_matches_ddp(case, source, tmp_path):
    run_isolated(_check_training, source, tmp_path, *CASES[case])
