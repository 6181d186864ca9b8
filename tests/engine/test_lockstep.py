"""Ranks may run different blocks, and ranks that run the same ones pay nothing for that."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh

import twinshard
from tests.adversary import recorded_operations
from tests.engine import structures
from tests.parity import Case, assert_parity, average_gradients, engine_of, no_sync, over, sharded, tokens, whole
from tests.pool import DEVICE, run
from twinshard.comm.transport import Transport
from twinshard.plan.script import Script, Step


def is_subsequence(short, long):
    rest = iter(long)
    return all(step in rest for step in short)


@pytest.mark.parametrize("backward", [False, True])
def test_a_script_holds_every_ranks_order_and_stays_short(backward):
    lots, script = random.Random(0), Script(backward=backward)
    steps = [Step("all-gather", (number,)) for number in lots.sample(range(12), 12)]
    for _ in range(20):
        script.learn(traces := [[step for step in steps if lots.random() < 0.8] for _ in range(8)])
        assert all(is_subsequence(trace, script.steps) for trace in traces)
    assert script.steps == steps
    for _ in range(20):
        script.learn([trace := lots.sample(steps, 12)])
        assert is_subsequence(trace, script.steps) and len(script.steps) <= 24


class Towers(Case):
    """Blocks 3 and 4 run first, as a vision tower does, on the ranks in `step`."""

    def body(self, net, x, step):
        for index in [3, 4] * (dist.get_rank() in step) + [0, 1, 2]:
            x = net.blocks[index](x)
        return x


def _check_costs():
    def step(ranks):
        with recorded_operations() as issued, mock.patch.object(Transport, "agree", agree):
            agreements.clear()
            model(tokens(), ranks).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()
        return [groups[op.group].name for op in issued if op.is_transfer], len(agreements)

    def agree(self, label, *args, stock=Transport.agree):
        agreements.append(label)
        return stock(self, label, *args)

    model, agreements = sharded(Towers()), []
    groups = engine_of(model).groups
    *_, everywhere = [step({0, 1}) for _ in range(3)]
    assert everywhere[1] == 5 and everywhere == step({1}) == step({0})
    *_, nowhere = [step(()) for _ in range(5)]
    assert nowhere[1] == 5 and not {"blocks.3", "blocks.4"} & set(nowhere[0])
    *_, again = [step({1}) for _ in range(3)]
    assert again == everywhere
    assert [step(()) for _ in range(5)][-1] == everywhere  # This time the ranks do not forget so soon.


def test_skipping_adds_no_collective_and_a_block_that_nobody_runs_costs_none():
    run(2, _check_costs)


def _check_replicas(name):
    with over("collectives"):
        assert_parity(getattr(structures, name)(), mesh=init_device_mesh(DEVICE, (2, 2)))


@pytest.mark.parametrize("name", ["ranks_skip_different_checkpointed_blocks", "ranks_run_blocks_in_different_orders"])
def test_replicas_may_skip_different_blocks_too(name):
    run(4, _check_replicas, name, seconds=40)


def _check_accumulating_replicas(options):
    with over("collectives"):
        torch.manual_seed(0)
        plain = Towers().build().to(DEVICE)
        model = sharded(Towers(), mesh=init_device_mesh(DEVICE, (2, 2)), **options)
        for ranks in ({2, 3}, {0, 1, 2, 3}):
            batch = tokens()
            plain(batch, ranks).backward()
            with no_sync(model, 0 not in ranks):
                model(batch, ranks).backward()
    average_gradients(plain)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad).to(DEVICE), theirs.grad)


@pytest.mark.parametrize("options", [{}, {"offload": True}], ids=["plain", "offload"])
def test_one_replica_may_skip_a_block_under_no_sync(options):
    run(4, _check_accumulating_replicas, options, seconds=40)


def _check_vision_language_model(how):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**sizes, vocab_size=100),
        image_token_index=99,
    )
    plain = transformers.LlavaForConditionalGeneration(config).to(DEVICE)
    model = twinshard.shard(copy.deepcopy(plain), **how if isinstance(how, dict) else {})
    if isinstance(how, bool):
        model.gradient_checkpointing_enable({"use_reentrant": how})
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (plain, model)]
    for rank_with_image in (None, 0, 1, 0):
        batch = {"input_ids": tokens(12)}
        if dist.get_rank() == rank_with_image:
            batch["input_ids"][:, 1:5], batch["pixel_values"] = 99, torch.randn(2, 3, 8, 8, device=DEVICE)
        for each in (plain, model):
            each.zero_grad()
            each(**batch, labels=batch["input_ids"], use_cache=False).loss.backward()
        average_gradients(plain)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(None if ours.grad is None else whole(ours.grad), theirs.grad)
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize(
    "how", [{}, {"memory_budget": "8GiB"}, False, True], ids=["plain", "budget", "checkpointed", "reentrant"]
)
def test_one_rank_has_an_image_and_the_other_only_text(how):
    run(2, _check_vision_language_model, how)


def _check_returned_gradients():
    model = sharded(Towers())
    loss = model(tokens(), {0})
    with pytest.raises(twinshard.TwinshardError, match=r"cannot return the gradient of blocks\.4"):
        torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    model.blocks[4].up.weight.register_post_accumulate_grad_hook(lambda parameter: None)
    with pytest.raises(twinshard.TwinshardError, match=r"hook cannot be given the gradient of blocks\.4"):
        model(tokens(), {0}).backward()


def test_autograd_grad_and_hooks_are_refused_on_all_ranks_for_a_block_that_some_skipped():
    run(2, _check_returned_gradients)
