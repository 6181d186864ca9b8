"""Stock transformers models of every family train and generate as they do unsharded."""

import pytest
import torch
import torch.distributed as dist
import transformers

import twinshard
from tests.parity import VOCABULARY, Case, assert_parity, engine_of
from tests.pool import DEVICE, run

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 3, "pad_token_id": 0}
DENSE = SIZES | {"intermediate_size": 23, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
EXPERTS = DENSE | {"num_experts_per_tok": 1, "output_router_logits": True}
ENCODER = SIZES | {"intermediate_size": 23, "num_attention_heads": 4}
BART = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 2), ("ffn_dim", 23))}
T5 = {"d_kv": 4, "d_ff": 23, "num_attention_heads": 4, "num_decoder_layers": 2, "decoder_start_token_id": 0}
MODELS = {
    "llama": ("CausalLM", DENSE),
    "gemma2": ("CausalLM", DENSE),
    "gpt2": ("CausalLM", SIZES | {"n_head": 4, "bos_token_id": 1, "eos_token_id": 2}),
    "mixtral": ("CausalLM", EXPERTS | {"num_local_experts": 5, "intermediate_size": 24}),
    "qwen3_moe": ("CausalLM", EXPERTS | {"num_experts": 5, "moe_intermediate_size": 8, "mlp_only_layers": [0]}),
    "mamba": ("CausalLM", SIZES | {"state_size": 4}),
    "bert": ("MaskedLM", ENCODER),
    "albert": ("MaskedLM", ENCODER | {"embedding_size": 6}),
    "t5": ("Seq2SeqLM", SIZES | T5),
    "bart": ("Seq2SeqLM", BART | {"vocab_size": VOCABULARY, "d_model": 16, "max_position_embeddings": 16}),
}


class Stock(Case):
    num_steps, tolerance = 2, 1e-4

    def __init__(self, name, checkpointing=None):
        self.name, self.checkpointing = name, checkpointing

    def build(self):
        task, sizes = MODELS[self.name]
        config = transformers.AutoConfig.for_model(self.name, **sizes)
        model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)  # norms start out all alike
        if self.checkpointing is not None:
            model.gradient_checkpointing_enable({"use_reentrant": self.checkpointing})
        return model

    def backward(self, model, step):
        tokens = self.tokens()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        return loss


def _check_training(name):
    assert_parity(Stock(name))
    assert_parity(Stock(name), recompute=True, large=False)
    model = twinshard.shard(Stock(name).build())
    assert len(engine_of(model).structure.blocks) == {"t5": 5, "bart": 4, "albert": 1}.get(name, 3)


@pytest.mark.parametrize("name", MODELS)
def test_training_matches(name):
    run(2, _check_training, name)


def _check_checkpointing(reentrant):
    assert_parity(Stock("llama", reentrant))


@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_own_checkpointing(reentrant):
    run(3, _check_checkpointing, reentrant)


class Generating(Stock):
    """Each rank asks for another length, between steps."""

    def __init__(self, name, use_gathered):
        super().__init__(name)
        self.use_gathered = use_gathered

    def backward(self, model, step):
        length = 2 + 3 * dist.get_rank()
        prompt, options = self.tokens(3).clamp(min=3), {"min_new_tokens": length, "max_new_tokens": length}
        if self.use_gathered and hasattr(model, "no_sync"):
            with twinshard.gathered(model):
                sent = twinshard.report(model).wire_bytes
                text = model.eval().generate(prompt, **options)
                assert twinshard.report(model).wire_bytes == sent
        else:
            text = model.eval().generate(prompt, **options)
        return torch.cat([super().backward(model.train(), step).view(1), text[:, : length + 1].flatten().to(DEVICE)])


def _check_generation(name, use_gathered):
    assert_parity(Generating(name, use_gathered))


@pytest.mark.parametrize("use_gathered", [False, True])
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_ranks_generate_different_lengths_between_steps(name, use_gathered):
    run(2, _check_generation, name, use_gathered)
