"""One check for each feature of the manual. Each runs on every rank, and gets a folder that they share."""

import copy
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import twinshard
from tests.gpu.common import NUM_BLOCKS, ON_GPU, OPTIMIZERS, assert_trains_alike, llama, train, update_error, weights
from tests.integrations.common import batch
from tests.optimizers import local, optimizer_pair
from tests.parity import Block, Case, assert_parity, drop_in
from tests.pool import DEVICE
from twinshard.cli.main import main
from twinshard.hf.loss import chunked_loss
from twinshard.plan.choices import BlockPlan, Plan

BF16 = {"param_dtype": torch.bfloat16, "tolerance": 0.05}
FP8 = {"gather_dtype": torch.float8_e4m3fn, "tolerance": 0.3}
MIXED = (BlockPlan("all", reduce="once"), BlockPlan("cheap", "resident"), BlockPlan(reduce="once"))
HOST_LOCAL = Plan((BlockPlan(weights="host-local"),) * NUM_BLOCKS)


def _large():
    """On a GPU, matrices so large that each takes its own message and has its gradient computed in place."""
    return llama(1024, intermediate_size=2048, num_attention_heads=8) if ON_GPU else llama(64)


def _with_checkpointing(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return twinshard.shard(model)


def _drop_in_bf16(model):
    return drop_in(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))


def _replicated(model, **options):
    return twinshard.shard(model, mesh=_pairs(), **options)


@cache
def _pairs():
    return init_device_mesh(DEVICE, (dist.get_world_size() // 2, 2), mesh_dim_names=("outer", "inner"))


# The arguments of `assert_trains_alike`: those of the loop, and the options of `shard`.
TRAINING = {
    "default": {},
    "large": {"build": _large, "tolerance": 1e-3},
    "tied": {"build": partial(llama, tied=True)},
    "bf16": BF16,
    "bf16 resident": BF16 | {"resident": True, "micro_batches": 2},
    "fp16": {"param_dtype": torch.float16, "scale": True, "tolerance": 0.02},
    "fp8": FP8,
    "flat": {"route": "flat", "recompute": 2, "resident": [2]},
    "registered": {"route": "grouped", "register_buffers": True},
    "plan": {"plan": Plan(MIXED), "micro_batches": 2},
    "frugal": {"plan": Plan(MIXED, frugal=True), "micro_batches": 2},
    "planned": {"memory_budget": "auto", "steps": 4, "micro_batches": 2},
    "offload": {"offload": True},
    "offload resident": {"offload": True, "resident": True, "micro_batches": 2},
    "checkpointing": {"wrap": partial(_with_checkpointing, reentrant=False)},
    "reentrant checkpointing": {"wrap": partial(_with_checkpointing, reentrant=True)},
    "chunked loss": {"wrap": lambda model: chunked_loss(twinshard.shard(model))},
    "fully_shard": {"wrap": _drop_in_bf16, "tolerance": BF16["tolerance"]},
}
ON_TWO_HOSTS = {
    "two hosts": {"ranks_per_host": 2},
    "two-level": {"ranks_per_host": 2, "route": "two-level", "reduce_dtype": torch.bfloat16} | BF16,
    "host-local": {"ranks_per_host": 2, "plan": HOST_LOCAL, "micro_batches": 2},
    "host-local fp8": {"ranks_per_host": 2, "plan": HOST_LOCAL} | BF16 | FP8,
    "two hosts planned": {"ranks_per_host": 2, "memory_budget": "auto", "steps": 4},
    "replicas": {"wrap": _replicated, "micro_batches": 2},
}


def training(name, folder):
    model = assert_trains_alike(**(TRAINING | ON_TWO_HOSTS)[name])
    report = twinshard.report(model)
    assert report.num_escapes == 0
    assert (report.wire_bytes > 0) == (dist.get_world_size() > 1)
    assert (report.route == "two-level") == ("ranks_per_host" in (TRAINING | ON_TWO_HOSTS)[name])


def offloaded_state_is_pinned(folder):
    model = twinshard.shard(llama(), offload=True)
    model(**batch(0, dist.get_rank())).loss.backward()
    for parameter in model.parameters():
        for tensor in (local(parameter), local(parameter.grad)):
            assert tensor.device.type == "cpu"
            assert not ON_GPU or tensor.is_pinned()  # only a GPU has pinned memory, or anywhere to offload from


def meta_initialisation(folder):
    def initialised(**options):
        config = llama().config
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config)
        return twinshard.shard(model, **options)

    start = weights(initialised())
    assert 0.08 < start["lm_head.weight"].std() < 0.12  # the config's `initializer_range` is 0.1

    def build():
        (model := llama()).load_state_dict(start)
        return model

    assert_trains_alike(lambda _: initialised(), build=build)


def _trained(optimizer_name, steps, **options):
    model = twinshard.shard(llama(), resident=1, **options)
    optimizer = optimizer_pair(optimizer_name)[0](model.parameters())
    train(model, optimizer, steps)
    return model, optimizer


def resuming(folder):
    """The first run trains on while it is saved. The second has gathered other weights before it loads."""
    start = weights(llama())
    for number, (name, options) in enumerate([("foreach", {}), ("fused", {}), ("fused", {"offload": True})]):
        unbroken, resumed = _trained(name, 2, **options), _trained(name, 1, **options)
        saving = twinshard.save(folder / str(number), *unbroken, extra={"step": 2}, wait=False)
        expected = train(*unbroken, 2)
        saving.wait()
        with torch.no_grad():
            resumed[0](**batch(0, 0))
        assert twinshard.load(folder / str(number), *resumed) == {"step": 2}
        torch.testing.assert_close(train(*resumed, 2), expected, rtol=1e-5, atol=1e-5)
        assert update_error(start, weights(resumed[0]), weights(unbroken[0])) < 1e-4


def hugging_face_weights(folder):
    twinshard.save_pretrained(twinshard.shard(llama()), folder / "start")
    model = assert_trains_alike(lambda _: twinshard.from_pretrained(folder / "start").train())
    twinshard.save_pretrained(model, folder / "saved")
    twinshard.save(folder / "checkpoint", model)
    expected = weights(model)
    if dist.get_rank() == 0:
        assert main(["export", str(folder / "checkpoint"), str(folder / "exported")]) == 0
        for name in ("saved", "exported"):
            stock = transformers.AutoModelForCausalLM.from_pretrained(folder / name).to(DEVICE)
            torch.testing.assert_close(weights(stock), expected, rtol=0, atol=0)


def generating(folder):
    """Ranks ask for different lengths, with weights that an optimizer has just written."""
    length = 2 + dist.get_rank()
    options = {"min_new_tokens": length, "max_new_tokens": length, "use_cache": True, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    prompt = batch(1, dist.get_rank())["input_ids"].clamp(min=3)
    for name in OPTIMIZERS:
        model, _ = _trained(name, 1)
        (reference := llama()).load_state_dict(weights(model))
        expected = reference.generate(prompt, **options).logits
        torch.testing.assert_close(model.generate(prompt, **options).logits[:length], expected, rtol=1e-4, atol=1e-4)
        with twinshard.gathered(model):
            torch.testing.assert_close(model.generate(prompt, **options).logits, expected, rtol=1e-4, atol=1e-4)


def _assert_same_loss(model, reference):
    with torch.no_grad():
        torch.testing.assert_close(model(**batch(0, 0)).loss, reference(**batch(0, 0)).loss, rtol=1e-5, atol=1e-5)


def edits_inside_gathered(folder):
    model, reference = twinshard.shard(llama(), resident=True, route="grouped"), llama()
    _assert_same_loss(model, reference)
    with twinshard.gathered(model):
        torch._foreach_mul_([parameter.data for parameter in model.parameters()], 0.5)
    torch._foreach_mul_([parameter.data for parameter in reference.parameters()], 0.5)
    torch.testing.assert_close(weights(model), weights(reference), rtol=0, atol=0)
    _assert_same_loss(model, reference)


def moving_average(folder):
    """The average is a frozen copy with resident weights, which no optimizer ever names."""
    model, reference = twinshard.shard(llama(seed=1), resident=True, route="grouped"), llama(seed=1)
    averages = [copy.deepcopy(each).requires_grad_(False) for each in (model, reference)]
    for each in (model, reference):
        train(each, optimizer_pair("foreach")[0](each.parameters()), 2)
    for _ in range(2):
        _assert_same_loss(*averages)
        for average, source in zip(averages, (model, reference), strict=True):
            torch._foreach_lerp_(*([local(p).data for p in each.parameters()] for each in (average, source)), 0.5)
    _assert_same_loss(*averages)


def refusals(folder):
    """A user's mistake is an error on every rank."""
    model = twinshard.shard(llama(), route="grouped")
    with model.no_sync():
        model(**batch(0, 0)).loss.backward()
    model(**batch(0, 0)).loss.backward()
    with pytest.raises(twinshard.TwinshardError, match="Adafactor"):
        torch.optim.Adafactor(model.parameters()).step()
    model.model.layers[1].mlp.up_proj.register_forward_pre_hook(lambda layer, _: _halve(layer.weight))
    with pytest.raises(twinshard.TwinshardError, match="changed during forward"):
        model(**batch(0, 0)).loss.backward()


@torch.no_grad()
def _halve(weight):
    torch._foreach_mul_([weight], 0.5)


class _Even(Case):
    def block(self):
        return Block(20)


def tensor_parallelism(folder):
    def wrap(model):
        for block in model.to(DEVICE).blocks:
            parallelize_module(block, _pairs()["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        return twinshard.shard(model, mesh=_pairs()["outer"])

    for name in OPTIMIZERS:
        assert_parity(_Even(), wrap, group=_pairs()["outer"].get_group(), optimizer=name)


OTHERS = [
    offloaded_state_is_pinned,
    meta_initialisation,
    resuming,
    hugging_face_weights,
    generating,
    edits_inside_gathered,
    moving_average,
    refusals,
]
FEATURES = {name: partial(training, name) for name in TRAINING} | {check.__name__: check for check in OTHERS}
FEATURES_OF_FOUR = {name: partial(training, name) for name in ON_TWO_HOSTS} | {"tensor_parallelism": tensor_parallelism}
