"""A tiny Llama, and a loop that trains it either sharded or, as the reference, alone on every rank's data."""

import gc
import os
import string
from unittest import mock

import tokenizers
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.pool import DEVICE, run
from twinshard.checkpoint.state import clean_name

VOCAB = 67


def llama(*, layers=3, hidden=24, tied=True, seed=0, **config):
    torch.manual_seed(seed)
    sizes = {"vocab_size": VOCAB, "intermediate_size": 37, "num_attention_heads": 2, "use_cache": False} | config
    model = LlamaForCausalLM(
        LlamaConfig(
            hidden_size=hidden, num_hidden_layers=layers, tie_word_embeddings=tied, initializer_range=0.1, **sizes
        )
    )
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model.to(DEVICE)


def batch(step, rank):
    tokens = torch.randint(VOCAB, (2, 7), generator=torch.Generator().manual_seed(100 * step + rank)).to(DEVICE)
    return {"input_ids": tokens, "labels": tokens}


def backward(model, step):
    """A sharded model takes this rank's batch. Any other takes those of all ranks, and so gets their mean gradient."""
    sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
    ranks = [dist.get_rank()] if sharded else range(dist.get_world_size())
    for rank in ranks:
        (model(**batch(step, rank)).loss / len(ranks)).backward()


def train(model, *optimizers, steps=range(3)):
    optimizers = optimizers or [torch.optim.SGD(model.parameters(), lr=0.1)]
    for step in steps:
        backward(model, step)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model


def weights(model):
    """Whole copies, under the names that they have without compilation."""
    return {
        clean_name(name): (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
        for name, value in model.state_dict().items()
    }


def assert_same(model, reference, *, atol=2e-6, start=None):
    """With the weights at the `start`, also require that training moved them far more than the tolerance."""
    ours, theirs = (each if isinstance(each, dict) else weights(each) for each in (model, reference))
    torch.testing.assert_close(ours, theirs, atol=atol, rtol=0)
    if start is not None:
        assert max((theirs[name] - value).abs().max() for name, value in start.items()) > 20 * atol


def isolated(function, *args, **kwargs):
    """Call `function` in a pool's worker, without leaving Accelerate's global state or variables to later tests."""
    from accelerate.state import AcceleratorState, GradientState

    # With CI set, TRL sends no telemetry. Without a thread count, Accelerate would choose one.
    with mock.patch.dict(os.environ, CI="1", OMP_NUM_THREADS="1"):
        gc.freeze()  # each `Trainer.train` collects garbage, which would otherwise walk every imported package
        try:
            return function(*args, **kwargs)
        finally:
            gc.unfreeze()
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def run_isolated(function, *args, ranks=2, **kwargs):
    return run(ranks, isolated, function, *args, **kwargs)


def tokenizer():
    """One token for each of some characters, and a chat template."""
    symbols = ["<pad>", "<eos>", "<unk>", *string.ascii_letters, *string.digits, " ", "."]
    model = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, [], unk_token="<unk>"))
    model.decoder = tokenizers.decoders.Fuse()
    template = "{% for m in messages %}{{ m.content }}<eos>{% endfor %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=model, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>", chat_template=template
    )


def save_tiny_model(folder):
    llama(layers=2, pad_token_id=0, eos_token_id=1, bos_token_id=None).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
