"""The five parts of the method, and what `shard` promises about weights and precision."""

import copy
import threading
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import twinshard
from tests.adversary import adversarial_streams, recorded_operations
from tests.parity import (
    DEPTH,
    Block,
    Case,
    Net,
    as_if_large,
    assert_parity,
    average_gradients,
    engine_of,
    sharded,
    tokens,
    whole,
)
from tests.pool import DEVICE, run
from twinshard.comm.messages import Message
from twinshard.comm.transport import Transport
from twinshard.engine.runtime import reduction
from twinshard.plan import operations, schedule

on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="about the communication thread")


def step(model):
    """Return the names of the groups that a training step transfers, by kind of transfer."""
    with recorded_operations() as issued:
        model(tokens()).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()
    groups = engine_of(model).groups
    return {kind: [groups[op.group].name for op in issued if op.kind == kind] for kind in ("gather", "reduce")}


def _two_buffers(large):
    with as_if_large() if large else nullcontext():
        model, addresses = sharded(), []
        for block in model.blocks:
            block.register_forward_pre_hook(lambda block, _: addresses.append(block.up.weight.data_ptr()))
        step(model)
        step(model)
        with mock.patch.object(Transport, "allocate", side_effect=AssertionError("allocated in steady state")):
            gathered = step(model)["gather"]
    assert addresses == (addresses[:2] * 3)[:DEPTH] * 3 and addresses[0] != addresses[1]
    assert gathered == ["norms", "root", "head", *(f"blocks.{number}" for number in (0, 1, 2, 3, 4, 2, 1, 0))]


@pytest.mark.parametrize("large", [False, True])
def test_two_static_buffers_serve_alternate_blocks(large):
    run(2, _two_buffers, large)


def _reuse():
    model = sharded()
    model.embed.requires_grad_(False)
    model(tokens()).backward()
    assert step(model)["gather"] == [f"blocks.{number}" for number in (2, 3, 4, 2, 1, 0)]
    assert "root" not in step(model)["gather"]


def test_what_a_buffer_validly_holds_is_not_gathered_again():
    run(2, _reuse)


def _recompute(count):
    model, calls = sharded(recompute=count), Counter()
    for number, block in enumerate(model.blocks):
        block.up.register_forward_pre_hook(lambda *_, number=number: calls.update([number]))
    assert step(model) == step(sharded())
    assert [calls[number] for number in range(DEPTH)] == [2] * count + [1] * (DEPTH - count)


@pytest.mark.parametrize("count", [0, 2, DEPTH])
def test_exactly_n_blocks_are_recomputed_with_no_further_gather(count):
    run(2, _recompute, count)


def _overlap():
    model, unpack, ended = sharded(), Message.unpack, threading.Semaphore(0)
    step(model)

    def noting(message):
        assert threading.current_thread() is not threading.main_thread()
        unpack(message)
        ended.release()

    def wait_for_the_next_block(*_):  # inside block 0: the three outer groups, block 0 and block 1
        assert all(ended.acquire(timeout=10) for _ in range(5))

    with mock.patch.object(Message, "unpack", noting), model.blocks[0].register_forward_hook(wait_for_the_next_block):
        step(model)


@on_cpu
def test_the_next_gather_runs_on_its_own_stream_during_compute():
    run(2, _overlap)


def _without_a_wait(kind):
    def forgetful(hazards, issued):
        hidden = [op._replace(access=operations.Access("compute")) if op.kind == kind else op for op in issued]
        hazards, ordered = operations.derive_waits(hazards, hidden)
        return hazards, tuple(op._replace(waits=late.waits) for op, late in zip(issued, ordered, strict=True))

    schedule.advance.cache_clear()
    try:
        with (
            mock.patch.object(schedule, "derive_waits", forgetful),
            pytest.raises((AssertionError, twinshard.TwinshardError)),
        ):
            assert_parity(Case(), route="grouped")
    finally:
        schedule.advance.cache_clear()


@on_cpu
@pytest.mark.parametrize("kind", ["compute", "fill", "finish"])
def test_the_adversarial_stream_catches_a_missing_wait(kind):
    run(1, _without_a_wait, kind)


def _norms_once(reentrant):
    class Checkpointed(Case):
        def body(self, net, x, step):
            for block in net.blocks:
                x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=True)
            return x

    model = sharded(Checkpointed() if reentrant else Case())
    norms = engine_of(model).groups[0]
    assert {member.name for member in norms.params} == {name for name, _ in model.named_parameters() if "norm" in name}
    assert all(slot.packed for slot in norms.weights.layout.slots)
    with mock.patch.object(reduction, "foreach_div_", wraps=reduction.foreach_div_) as divide:
        transfers = step(model)
    assert transfers["gather"].count("norms") == transfers["reduce"].count("norms") == divide.call_count == 1
    assert transfers["reduce"][-1] == "norms"


@pytest.mark.parametrize("reentrant", [False, True])
def test_norms_travel_in_one_message_each_way(reentrant):
    run(2, _norms_once, reentrant)


def _divide_last():
    model, undivided = sharded(), []
    with mock.patch.object(reduction, "foreach_div_", lambda sums, _: undivided.extend(sums)):
        model(tokens()).backward()
    sums = [whole(parameter.grad) for parameter in model.parameters()]
    assert sum(flat.numel() for flat in undivided) < 0.5 * sum(map(torch.numel, sums))
    model.zero_grad()
    model(tokens()).backward()
    for total, parameter in zip(sums, model.parameters(), strict=True):
        assert torch.equal(total / 3, whole(parameter.grad))


def test_gradients_are_summed_and_then_divided_once_on_the_shards():
    run(3, _divide_last)


def _half_precision():
    model = twinshard.shard(nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3))), param_dtype=torch.float16)
    for parameter in model.parameters():
        parameter.data.fill_(0.25)
    x = torch.ones(1, 4, device=DEVICE)
    (model(x).float().sum() * 60000).backward()  # two of these overflow fp16
    assert all(torch.equal(whole(p.grad), torch.full((4, 4), 60000.0, device=DEVICE)) for p in model.parameters())

    scaler, optimizer = torch.amp.GradScaler(DEVICE, init_scale=1024), torch.optim.SGD(model.parameters(), lr=0.1)
    for factor, weight, scale in ((1e4 if dist.get_rank() else 1, 0.25, 512), (1, 0.15, 512)):
        optimizer.zero_grad()
        scaler.scale(model(x).float().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (whole(model[0].weight)[0, 0].item(), scaler.get_scale()) == (pytest.approx(weight), scale)


def test_fp16_sums_do_not_overflow_and_the_scaler_skips_on_all_ranks():
    run(2, _half_precision)


def _mixed_precision(start_dtype):
    torch.manual_seed(0)
    model = Net().to(DEVICE, start_dtype)
    model.register_buffer("table", torch.rand(3, dtype=torch.float32))
    model.embed.requires_grad_(False)
    reference = copy.deepcopy(model).bfloat16()
    with adversarial_streams(), as_if_large():
        twinshard.shard(model, param_dtype=torch.bfloat16)
        loss = model(tokens())
        loss.backward()
    expected = reference(tokens())
    expected.backward()
    average_gradients(reference.float())
    assert loss == expected and model.table.dtype == torch.float32
    assert model.embed.weight.dtype == start_dtype and model.embed.weight.grad is None
    for ours, theirs in list(zip(model.parameters(), reference.parameters(), strict=True))[1:]:
        assert ours.dtype == ours.grad.dtype == torch.float32
        torch.testing.assert_close(whole(ours.grad), theirs.grad, rtol=1e-6, atol=1e-8)  # bf16 sums would miss by 4e-3


@pytest.mark.parametrize("start_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 3])
def test_bf16_compute_has_fp32_masters_and_fp32_sums(size, start_dtype):
    run(size, _mixed_precision, start_dtype)


def _frozen_cost():
    model = sharded()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("up.bias" in name)
    step(model)
    report = twinshard.report(model)
    assert step(model)["reduce"] == [f"blocks.{number}" for number in reversed(range(DEPTH))]
    assert report.memory_bytes["reduce buffers"] == 2 * 256 and report.memory_bytes["held gradients"] == 0


def test_frozen_weights_cost_no_gradient_memory_or_traffic():
    run(2, _frozen_cost)


def _first_rank_wins(others_on_meta):
    def build(seed):
        torch.manual_seed(seed)
        net = Net()
        net.register_buffer("projection", torch.randn(4))
        return net

    with torch.device("meta" if others_on_meta and dist.get_rank() else "cpu"):
        model = build(dist.get_rank())
    assert twinshard.shard(model) is model and type(model).__name__ == "Net" and isinstance(model.blocks[0], Block)
    for name, p in model.named_parameters():  # Of three ranks, one would hold only two of ten rows.
        assert isinstance(p, DTensor) and p.placements == (Shard(int(name.endswith("down.weight"))),)
    torch.testing.assert_close(
        {k: whole(v).cpu() for k, v in model.state_dict().items()}, build(0).state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("others_on_meta", [False, True])
def test_all_ranks_get_the_first_ranks_weights(others_on_meta):
    run(3, _first_rank_wins, others_on_meta)


def _report_and_profile():
    model = sharded(recompute=1, resident=[3])
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.profiler.profile() as profile:
        model(tokens()).backward()
    optimizer.step()
    names = {event.name for event in profile.events()}
    assert {f"twinshard::{verb} blocks.2" for verb in ("forward", "all-gather", "reduce-scatter", "wait for")} <= names
    report = twinshard.report(model)
    memory = report.memory_bytes
    assert memory["shards"] == memory["gradients"] == sum(p.to_local().nbytes for p in model.parameters())
    assert memory["optimizer state"] >= 2 * memory["shards"]
    model_bytes = sum(parameter.numel() * 4 for parameter in model.parameters())
    assert model_bytes < report.wire_bytes < 1.5 * model_bytes
    assert "block 3: recompute nothing, weights resident" in str(report)


def test_report_and_profiler_ranges():
    run(2, _report_and_profile)
