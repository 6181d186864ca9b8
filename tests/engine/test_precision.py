"""`param_dtype` computes what the model would in that dtype, and rounds nothing that it need not."""

import copy
import dataclasses

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import twinshard
from tests.parity import whole
from tests.pool import DEVICE, run

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
EXPERTS = {"num_key_value_heads": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CONFIGS = {
    "deepseek_v3": dict(
        n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=0, kv_lora_rank=8, q_lora_rank=8, **EXPERTS
    ),
    "ernie4_5_moe": dict(moe_num_experts=4, moe_k=2, moe_layer_start_index=0, **EXPERTS),
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2, "num_key_value_heads": 4, "head_dim": 8},
    "mamba": {"state_size": 4},
    "olmo2": {"num_key_value_heads": 4},
    "llama": {},
}


def _check_as_loaded(folder):
    for name, sizes in CONFIGS.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **SIZES | sizes))
        model.save_pretrained(folder / name)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / name, dtype=torch.bfloat16).to(DEVICE)
        twinshard.shard(model, param_dtype=torch.bfloat16).eval()
        tokens = torch.arange(3, 11, device=DEVICE)[None]
        for each in (model, loaded):
            each(tokens, labels=tokens, use_cache=False).loss.backward()
        assert torch.equal(model(tokens).logits, loaded(tokens).logits), name
        for (key, ours), theirs in zip(model.named_parameters(), loaded.parameters(), strict=True):
            if theirs.grad is not None:
                torch.testing.assert_close(whole(ours.grad), theirs.grad.float(), msg=f"{name}: {key}")


def test_transformers_models_compute_as_if_loaded_in_bf16(tmp_path):
    run(1, _check_as_loaded, tmp_path)


class Awkward(nn.Module):
    """It mixes its weights with fp32 inputs and buffers in every kind of operation that needs equal dtypes."""

    def __init__(self):
        super().__init__()
        self.mix, self.rnn = nn.Parameter(torch.randn(8, 8) / 3), nn.GRU(8, 8, batch_first=True)
        self.conv, self.batch_norm, self.norm = nn.Conv1d(5, 5, 1), nn.BatchNorm1d(5), nn.LayerNorm(8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.register_buffer("table", torch.randn(5, 8))

    def forward(self, x, time):
        x = x + torch.sin(time)
        x = x + self.rnn(x)[0] + self.batch_norm(self.conv(x)) + (x + self.table) @ self.mix
        x = x + checkpoint(self.attention, x, x, x, use_reentrant=False)[0]
        return x + self.norm(x)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Awkward(), Awkward()]), nn.Linear(8, 1)

    def forward(self, x, time, labels):
        self.seen = (time.item(), labels.item())
        for block in self.blocks:
            x = block(x, time)
        return F.mse_loss(self.head(x).mean(), labels - 2000)


def _check_awkward(options):
    torch.manual_seed(0)
    exact, inputs = Regressor().to(DEVICE), (torch.randn(4, 5, 8), torch.tensor(999.0), torch.tensor(2007.0))
    inputs = [tensor.to(DEVICE) for tensor in inputs]
    half, model = copy.deepcopy(exact).bfloat16(), copy.deepcopy(exact)
    twinshard.shard(model, param_dtype=torch.bfloat16, **options)
    half(*(tensor.bfloat16() for tensor in inputs)).backward()
    for each in (exact, model):
        each(*inputs).backward()

    def error(each):
        pairs = zip(each.parameters(), exact.parameters(), strict=True)
        return sum((whole(ours.grad) - theirs.grad).square().sum() for ours, theirs in pairs).sqrt()

    assert model.seen == (999, 2007)
    assert 0 < error(model) < min(error(half), 0.03 * sum(p.grad.square().sum() for p in exact.parameters()).sqrt())
    ours, theirs = (each.blocks[1].batch_norm.running_var for each in (model, exact))
    torch.testing.assert_close(ours, theirs, rtol=0.01, atol=0)
    assert not torch.overrides.has_torch_function((inputs[0],))
    with twinshard.gathered(model), torch.no_grad():
        torch.testing.assert_close(model(*inputs), exact(*inputs), rtol=0.03, atol=0)


@pytest.mark.parametrize("options", [{}, {"recompute": True}], ids=str)
def test_fp32_inputs_and_buffers_are_cast_only_where_they_meet_weights(options):
    run(2, _check_awkward, options)


def _check_by_example():
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64)).bfloat16() for _ in range(2)]
    blocks[0][1].float()
    seen = []
    for layer in blocks[0]:
        layer.register_forward_pre_hook(lambda layer, _: seen.append(layer.weight.dtype))
    model = twinshard.shard(nn.Sequential(*blocks), param_dtype=torch.bfloat16)
    model(torch.ones(2, 64, device=DEVICE, dtype=torch.bfloat16)).sum().backward()
    assert seen == [torch.bfloat16, torch.float32, torch.bfloat16]


def test_the_fp32_layers_of_a_half_precision_model_stay_so():
    run(2, _check_by_example)


@dataclasses.dataclass
class Box:
    x: torch.Tensor


class Boxed(nn.Linear):
    def forward(self, box):
        assert box.x.dtype == torch.bfloat16
        return Box(super().forward(box.x))


def _check_drop_in():
    layer = twinshard.fully_shard(Boxed(4, 4), mp_policy=MixedPrecisionPolicy(torch.bfloat16, None, torch.float32))
    assert layer(Box(torch.ones(2, 4, device=DEVICE))).x.dtype == torch.float32


def test_the_drop_in_casts_as_fsdp2_does():
    run(2, _check_drop_in)
