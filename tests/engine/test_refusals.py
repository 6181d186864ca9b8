"""What cannot work raises an error that names the cause, and leaves the model usable."""

import pickle

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard as stock_fully_shard

import twinshard
from tests.parity import WIDTH, Block, Case, Net, no_sync, sharded, tokens
from tests.pool import run
from twinshard import TwinshardError
from twinshard.plan.choices import BlockPlan, Plan

HOLDING = Plan((BlockPlan(reduce="once"),) * 5)


def refused(cause):
    return pytest.raises(TwinshardError, match=cause)


def with_block(forward):
    return type("Custom", (Case,), {"block": type("Odd", (Block,), {"forward": forward})})()


def bad_options():
    model = Net()
    before = list(model.parameters())
    for options, cause in [
        ({"recompute": 6}, "has 5 blocks"),
        ({"resident": "all"}, "resident cannot be 'all'"),
        ({"blocks": "Blok"}, "Block"),
        ({"param_dtype": "bf16"}, "torch.bfloat16"),
        ({"memory_budget": "much"}, "70GiB"),
        ({"memory_budget": "1GiB", "recompute": 1}, "only one"),
        ({"plan": Plan((BlockPlan(),))}, "made for this model"),
        ({"route": "ring"}, "grouped"),
        ({"ranks_per_host": 3}, "does not divide"),
        ({"mesh": "dp"}, "DeviceMesh"),
    ]:
        with refused(cause):
            twinshard.shard(model, **options)
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))


def unshardable_models():
    with refused("no shape yet"):
        twinshard.shard(nn.Sequential(nn.LazyLinear(3)))
    with refused("already managed"):
        twinshard.shard(stock_fully_shard(Net()))
    with refused("not sharded"):
        twinshard.report(Net())
    with refused("cannot be pickled"):
        pickle.dumps(sharded())


def optimizer_built_before_sharding():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    twinshard.shard(model)(tokens()).backward()
    with refused("Build it after sharding"):
        optimizer.step()


def parameter_kept_in_a_list():
    model = with_block(lambda self, x: x * self.kept[0]).build().to(tokens().device)
    for block in model.blocks:
        block.kept = [block.norm.weight]
    with refused("reference from before sharding"):
        twinshard.shard(model)(tokens()).backward()


def parameter_added_after_sharding():
    model = sharded(param_dtype=torch.bfloat16)
    model.head = nn.Linear(WIDTH, 29)
    with refused("head.weight was added or replaced"):
        model(tokens())
    twinshard.shard(model)
    dtypes = []
    model.head.register_forward_hook(lambda layer, inputs, output: dtypes.append(output.dtype))
    model(tokens()).backward()
    assert dtypes == [torch.bfloat16]  # the options of the first call are still in force
    assert model.head.weight.grad.shape == (29, WIDTH)


def weight_written_during_forward():
    def in_place(self, x):
        with torch.no_grad():
            self.up.weight.clamp_(-0.1, 0.1)
        return x

    def through_data(self, x):
        self.up.weight.data[-1] = 7
        return x

    def pointed_elsewhere(self, x):
        self.up.weight.data = self.up.weight.data.clamp(-0.1, 0.1)
        return x

    for forward in (in_place, through_data, pointed_elsewhere):
        with refused(r"blocks\.0\.up\.weight was changed during forward"):
            sharded(with_block(forward))(tokens())


def step_between_forward_and_backward():
    model = sharded()
    model(tokens()).backward()
    loss = model(tokens())
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    with refused(r"head\.weight has been modified"):
        loss.backward()
    model(tokens()).backward()


def saved_activation_edited_in_place():
    with refused(r"blocks\.4 saved for backward has been modified"):
        sharded(with_block(lambda self, x: Block.forward(self, x).exp().add_(1)))(tokens()).backward()


def second_derivatives_of_weights():
    model = sharded()
    with refused("cannot be differentiated again"):
        torch.autograd.grad(model(tokens()), model.parameters(), create_graph=True)


def step_while_gradients_are_held_back():
    model = sharded(plan=HOLDING)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with no_sync(model):
        model(tokens()).backward()
    with refused("gradients are incomplete"):
        optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    with refused("were changed while no_sync"):
        model(tokens()).backward()
    model(tokens()).backward()
    optimizer.step()


def training_on_gathered_weights():
    model = sharded()
    with twinshard.gathered(model), refused("Train outside gathered"):
        model(tokens()).backward()


def weights_left_on_the_meta_device():
    with torch.device("meta"):
        model, odd = Net(), Net()
        odd.blocks[1].gain = nn.Parameter(torch.ones(3))
    with refused("still on the meta device"):
        twinshard.shard(model, initialize=False)(tokens())
    with refused(r"blocks\.1\.gain is on the meta device"):
        twinshard.shard(odd)


@pytest.mark.parametrize(
    "check",
    [
        bad_options,
        unshardable_models,
        optimizer_built_before_sharding,
        parameter_kept_in_a_list,
        parameter_added_after_sharding,
        weight_written_during_forward,
        step_between_forward_and_backward,
        saved_activation_edited_in_place,
        second_derivatives_of_weights,
        step_while_gradients_are_held_back,
        training_on_gathered_weights,
        weights_left_on_the_meta_device,
    ],
)
def test_refused(check):
    run(2, check)
