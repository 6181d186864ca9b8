"""FSDP2 scripts, run once on torch's `fully_shard` and once on ours."""

import inspect
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import Shard

import twinshard
from tests.parity import WIDTH, Case, tokens, whole
from tests.pool import DEVICE, run
from twinshard.module import ShardedModule

BF16 = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def build(fully_shard, **options):
    model = Case().build().to(DEVICE)
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def gradients(model, loss=None):
    loss = model(tokens()) if loss is None else loss
    loss.backward()
    return [loss, *(parameter.grad for parameter in model.parameters())]


def mixed_precision(fully_shard):
    return gradients(build(fully_shard, mp_policy=BF16))


def precision_by_module(fully_shard):
    model = Case().build().to(DEVICE)
    for block in model.blocks[1:4]:
        fully_shard(block, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32))
    return gradients(fully_shard(model))


def lists_of_modules(fully_shard):
    model = Case().build().to(DEVICE)
    fully_shard(model.embed)
    fully_shard(list(model.blocks[:2]))
    fully_shard(list(model.blocks[2:]))
    fully_shard([model.norm, model.head], reshard_after_forward=False)
    return gradients(fully_shard(model))


def ignored_parameters(fully_shard):
    model = Case().build().to(DEVICE)
    for module in (*model.blocks, model):
        fully_shard(module, ignored_params={model.blocks[1].up.bias, model.head.weight})
    assert type(model.head.weight) is nn.Parameter
    return gradients(model)


def meta_then_to_empty(fully_shard):
    with torch.device("meta"):
        model = Case().build()
    for module in (*model.blocks, model):
        fully_shard(module)
    assert all(parameter.is_meta for parameter in model.parameters())
    model.to_empty(device=DEVICE)
    for parameter in model.parameters():
        parameter.detach().to_local().copy_(0.3 * torch.randn(parameter.to_local().shape))
    return gradients(model)


def accumulation_without_sync(fully_shard):
    model = build(fully_shard, reshard_after_forward=False)
    for last in (False, False, True):
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last)
        model.set_is_last_backward(last)
        result = gradients(model)
    return result


def a_divide_factor(fully_shard):
    model = build(fully_shard)
    for module in (*model.blocks, model):
        module.set_gradient_divide_factor(5.0)
        module.set_force_sum_reduction_for_comms(True)
    return gradients(model)


def prefetching_and_unsharding(fully_shard):
    model = build(fully_shard)
    model.blocks[0].set_modules_to_forward_prefetch(list(model.blocks[1:3]))
    model.blocks[4].set_modules_to_backward_prefetch(list(model.blocks[2:4]))
    model.set_reshard_after_forward(False)
    model.unshard(async_op=True).wait()
    model.blocks[2].unshard()
    seen = [model.head.weight.detach().clone(), model.blocks[2].up.weight.detach().clone()]
    assert [type(weight) for weight in seen] == [torch.Tensor] * 2
    model.blocks[2].reshard()
    return seen + gradients(model)


def a_registered_method(fully_shard):
    model = build(fully_shard)
    model.score = (lambda self, x: (self.blocks[1](x) @ self.head.weight.T).square().mean()).__get__(model)
    fsdp.register_fsdp_forward_method(model, "score")
    return gradients(model, model.score(torch.full((2, WIDTH), dist.get_rank() + 1.0, device=DEVICE).cumsum(1)))


def state_dicts(fully_shard):
    model = build(fully_shard)
    model(tokens())
    state = model.state_dict()
    assert all(value.placements == (Shard(0),) for value in state.values())
    model.load_state_dict({name: 0.5 * value for name, value in state.items()}, assign=True)
    return [value.to_local() for value in state.values()] + gradients(model)


SCRIPTS = [
    mixed_precision,
    precision_by_module,
    lists_of_modules,
    ignored_parameters,
    meta_then_to_empty,
    accumulation_without_sync,
    a_divide_factor,
    prefetching_and_unsharding,
    a_registered_method,
    state_dicts,
]


def _compare(script):
    results = []
    for fully_shard in (twinshard.fully_shard, fsdp.fully_shard):
        torch.manual_seed(0)
        results.append([None if tensor is None else whole(tensor) for tensor in script(fully_shard)])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_gives_what_it_gives_on_fsdp2(script):
    run(3, _compare, script)


def test_every_argument_and_method_of_fsdp2_is_known():
    ours = inspect.signature(twinshard.fully_shard).parameters
    assert set(inspect.signature(fsdp.fully_shard).parameters) <= set(ours)
    methods = {name for name, value in vars(fsdp.FSDPModule).items() if inspect.isfunction(value)}
    assert methods <= set(vars(ShardedModule))


def _check_refusals():
    for name, value in (("shard_placement_fn", lambda _: Shard(2)), ("dp_mesh_dims", "dp")):
        with pytest.raises(twinshard.TwinshardError, match=name):
            twinshard.fully_shard(nn.Linear(4, 4), **{name: value})
    model = build(twinshard.fully_shard)
    assert isinstance(model, fsdp.FSDPModule)
    for name in ("set_custom_all_gather", "set_custom_reduce_scatter", "set_all_reduce_hook"):
        with pytest.raises(twinshard.TwinshardError, match=name):
            getattr(model, name)(None)
    model.blocks[0].set_gradient_divide_factor(3)
    with pytest.raises(twinshard.TwinshardError, match="set_gradient_divide_factor"):
        gradients(model)


def test_what_would_change_results_is_refused_by_name():
    run(2, _check_refusals)


def _check_inputs_are_moved():
    """On a CPU the meta device stands in for the GPU, and a hook ends the call once it has seen its input."""
    model = twinshard.fully_shard(torch.nn.Linear(4, 4))
    model(torch.ones(4))
    model.register_forward_pre_hook(lambda _, args: {}[args[0].device.type])
    device = "meta" if DEVICE == "cpu" else DEVICE
    with mock.patch.object(model.weight.device_mesh, "_device_type", device), pytest.raises(KeyError, match=device):
        model(torch.ones(4))


def test_the_root_moves_its_inputs_to_its_device():
    run(2, _check_inputs_are_moved)
