"""Random models in random loops under random plans give the unsharded model's gradients, on the adversarial stream."""

import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.engine import structures
from tests.parity import Block, Case, Net, assert_parity, no_sync
from tests.pool import run
from twinshard.plan.choices import BlockPlan, Plan

KINDS = [
    Block,
    lambda: Block(3),
    lambda: Block(41),
    structures.tiny_and_empty_parameters.block,
    structures.linear_subclasses_and_hooks.block,
    structures.a_layer_used_twice_in_its_block.block,
    structures.weights_kept_on_ctx.block,
    structures.ranks_use_different_experts.block,
    structures.parameters_that_share_a_gradient.block,
    structures.frozen_base_of_mixed_dtypes.block,
]
ACTIONS = ["forward", "forward", "backward", "backward of all", "drop", "evaluate", "edit", "zero", "freeze"]
OPTIMIZERS = ["stock", "unseen", "by hand"]


class Drawn(Case):
    """Every draw follows from the seed and the step, so that all ranks and the unsharded run make the same ones."""

    tolerance = 1e-4

    def __init__(self, seed):
        self.seed, self.num_blocks = seed, random.Random(seed).randint(3, 7)

    def build(self):
        lots, net = random.Random(self.seed), Net(self)
        net.blocks = nn.ModuleList(lots.choice(KINDS)() for _ in range(self.num_blocks))
        first, second = lots.sample(list(net.blocks), 2)
        if lots.random() < 0.3 and first.up.weight.shape == second.up.weight.shape:
            first.up.weight = second.up.weight
        if lots.random() < 0.5:
            net.head.weight = net.embed.weight
        return net

    def options(self, model):
        lots = random.Random(self.seed)
        ways = (["nothing", "cheap", "all"], ["regather", "regather", "host-local", "resident"], ["each", "once"])
        choices = tuple(BlockPlan(*map(lots.choice, ways)) for _ in model.blocks)
        return {"plan": Plan(choices, frugal=lots.random() < 0.3), "route": lots.choice(["auto", "grouped", "flat"])}

    def body(self, net, x, seed):
        lots = random.Random(seed)
        in_order = lots.random() < 0.4
        for block in net.blocks if in_order else lots.choices(net.blocks, k=lots.randint(1, 8)):
            way = lots.choice(["plain"] * 4 + ["checkpoint", "reentrant", "branch", "detached", "part"])
            if way in ("checkpoint", "reentrant"):
                x = checkpoint(block, x, use_reentrant=way == "reentrant")
            elif way == "branch":
                x = block(x) + 0.5 * lots.choice(net.blocks)(x)
            elif way == "detached":
                x = x + 0.5 * block(x).detach()
            else:
                x = block(x) if way == "plain" else x + block.down(block.up(x))
            x = x.tanh()
        return x

    def backward(self, model, step):
        lots, waiting, total = random.Random(f"{self.seed} {step}"), [], 0

        def forward():
            return model(self.tokens(lots.randint(2, 7)), lots.random())

        for action in lots.choices(ACTIONS, k=8):
            if action == "forward":
                waiting.append(forward())
            elif action == "evaluate":
                with lots.choice([torch.no_grad, torch.inference_mode])():
                    total += forward().item()
            elif action == "zero":
                model.zero_grad()
            elif action == "edit" and not waiting:
                lots.choice(model.blocks).down.weight.data.mul_(0.8)
            elif action == "freeze" and not waiting:
                layer = lots.choice(model.blocks).up
                layer.requires_grad_(not layer.bias.requires_grad).zero_grad()
            elif action == "drop" and waiting:
                waiting.pop(lots.randrange(len(waiting)))
            elif action.startswith("backward") and waiting:
                lots.shuffle(waiting)
                chosen = [waiting.pop() for _ in range(1 if action == "backward" else len(waiting))]
                with no_sync(model) if lots.random() < 0.4 else nullcontext():
                    sum(chosen).backward()
        loss = sum(waiting) + forward()
        loss.backward()
        return loss + total

    def update(self, model, optimizer, step):
        optimizer.step()
        optimizer.zero_grad()


def _check(seeds):
    for seed in seeds:
        try:
            assert_parity(Drawn(seed), seed=seed, large=seed % 4 > 0, optimizer=OPTIMIZERS[seed % 3])
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.mark.parametrize("first_seed", range(0, 48, 4))
def test_random_models_and_loops(first_seed):
    run([2, 3, 1][first_seed // 4 % 3], _check, range(first_seed, first_seed + 4), seconds=60)
