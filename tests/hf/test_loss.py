"""The chunked head against each model's own loss and gradients."""

import copy
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

import twinshard
from tests.pool import run
from twinshard import TwinshardError
from twinshard.hf.loss import chunked_loss

VOCAB, ROWS, LENGTH = 1009, 3, 23
NUM_LOGITS = VOCAB * ROWS * LENGTH
CHUNK_BYTES = 4 * 100 * ROWS * LENGTH
KINDS = {
    "llama": {},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "gemma2": {"final_logit_softcapping": 0.7, "head_dim": 8},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "phi": {},  # its head has a bias
    "mixtral": {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def build(kind="llama", **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = AutoConfig.for_model(
        kind, num_key_value_heads=2, initializer_range=0.3, **sizes, **tokens, **KINDS[kind], **options
    )
    return AutoModelForCausalLM.from_config(config)


def make_batch(seed=0):
    ids = torch.randint(VOCAB, (ROWS, LENGTH), generator=torch.Generator().manual_seed(seed))
    ids[0, 1:3] = torch.tensor([0, VOCAB - 1])
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 1, -100), "use_cache": False}


class Largest(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves(result) if type(leaf) is torch.Tensor and not leaf.is_meta]
        self.numel = max([self.numel, *(tensor.numel() for tensor in tensors)])
        return result


def run_step(model, autocast=False, **extra):
    with Largest() as largest:
        with torch.autocast("cpu", enabled=autocast):
            loss = model(**make_batch(), **extra)[0]
        (3 * loss).backward()
    return {"loss": loss, **{name: p.grad for name, p in model.named_parameters()}}, largest.numel


def compare(model, tolerance=1e-5, **options):
    """Check the loss and every gradient, and return the size of the largest tensor that the chunked step made."""
    actual, numel = run_step(chunked_loss(copy.deepcopy(model), chunk_bytes=CHUNK_BYTES), **options)
    expected, stock_numel = run_step(model, **options)
    assert stock_numel >= NUM_LOGITS
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    return numel


@pytest.mark.parametrize("kind", KINDS)
def test_same_loss_and_gradients_without_all_logits(kind):
    assert compare(build(kind)) < NUM_LOGITS / 4


@pytest.mark.parametrize("options", [{"num_items_in_batch": torch.tensor(17)}, {"return_dict": False}])
def test_options_of_the_call(options):
    assert compare(build(tie_word_embeddings=True), **options) < NUM_LOGITS / 4


def test_bfloat16():
    assert compare(build().bfloat16(), tolerance=2e-2) < NUM_LOGITS / 4
    assert compare(build(), tolerance=2e-2, autocast=True) < NUM_LOGITS / 4


@pytest.mark.parametrize("targets, chunked", [(["q_proj"], True), (["q_proj", "lm_head"], False)])
def test_lora(targets, chunked):
    import peft

    model = peft.get_peft_model(build(), peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    assert (compare(model) < NUM_LOGITS / 4) == chunked


def _compare_sharded(tied):
    plain, rank = build(tie_word_embeddings=tied), torch.distributed.get_rank()
    model = chunked_loss(twinshard.shard(copy.deepcopy(plain), memory_budget="auto"), chunk_bytes=CHUNK_BYTES)
    (sum(plain(**make_batch(seed)).loss for seed in range(3)) / 3).backward()
    for _ in range(3):  # the plan changes at the third step
        model.zero_grad()
        with mock.patch("twinshard.hf.loss._computed", side_effect=AssertionError("all logits were computed")):
            model(**make_batch(rank)).loss.backward()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.full_tensor().cpu(), theirs.grad)


@pytest.mark.parametrize("tied", [False, True])
def test_on_a_sharded_model(tied):
    run(3, _compare_sharded, tied)


def _smoothed(logits, labels, **_):
    return torch.nn.functional.cross_entropy(logits.view(-1, VOCAB), labels.view(-1), label_smoothing=0.2)


def _with_z_loss(logits, labels, **_):
    return torch.nn.functional.cross_entropy(logits.view(-1, VOCAB), labels.view(-1)) + logits.logsumexp(-1).mean()


def _edited_in_place(logits, labels, **_):
    logits /= 2
    logits[..., 5] = 0
    return torch.nn.functional.cross_entropy(logits.view(-1, VOCAB), labels.view(-1))


@pytest.mark.parametrize("loss_function", [_smoothed, _with_z_loss, _edited_in_place])
def test_an_unknown_loss_gets_real_logits(loss_function):
    model = build()
    model.loss_function = loss_function
    assert compare(model) == NUM_LOGITS


def test_only_calls_with_labels_change():
    model, batch = build(), make_batch()
    expected = model(batch["input_ids"]).logits
    chunked_loss(chunked_loss(model), chunk_bytes=CHUNK_BYTES)
    assert model(**batch).logits is None
    assert torch.equal(model(batch["input_ids"]).logits, expected)


def test_a_label_outside_the_vocabulary_fails():
    batch = make_batch()
    batch["labels"][1, 4] = VOCAB
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        chunked_loss(build(), chunk_bytes=CHUNK_BYTES)(**batch)


def test_a_model_without_a_head_is_refused():
    with pytest.raises(TwinshardError, match="no language-model head"):
        chunked_loss(build().model)
