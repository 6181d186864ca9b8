"""FSDP2 scripts, run once on torch's `fully_shard` and once on ours."""

import copy
import inspect
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import twinshard
from tests.parity import WIDTH, Block, Case, tokens, whole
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


def _tied(device):
    with torch.device(device):
        model = Case().build()
    model.head.weight = model.embed.weight
    return model


def _tied_on_meta(fully_shard):
    model = _tied("meta")
    for module in (*model.blocks, model):
        fully_shard(module)
    return model, _tied(DEVICE).state_dict()


def a_tie_and_assignment(fully_shard):
    model, state = _tied_on_meta(fully_shard)
    mesh = model.embed.weight.device_mesh
    wrapper = nn.Sequential(model)
    wrapper.load_state_dict({f"0.{k}": distribute_tensor(v, mesh, [Shard(0)]) for k, v in state.items()}, assign=True)
    return gradients(model)


def a_tie_and_a_broadcast(fully_shard):
    model, state = _tied_on_meta(fully_shard)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if dist.get_rank() else state, options=options)
    return gradients(model)


def a_submodule_on_its_own_mesh(fully_shard):
    model = Case().build().to(DEVICE)
    alone = init_device_mesh(DEVICE, (dist.get_world_size(), 1), mesh_dim_names=("experts", "data"))["data"]
    for block in model.blocks:
        fully_shard(block.up, mesh=alone)
        fully_shard(block)
    return gradients(fully_shard(model))


def a_placement_function(fully_shard):
    model = nn.Sequential(nn.Linear(6, 9), nn.Linear(9, 3)).to(DEVICE)
    for module in (*model, model):
        fully_shard(module, shard_placement_fn=lambda parameter: Shard(-1))
    assert model[0].weight.placements == (Shard(1),)
    return gradients(model, model(tokens().float()).square().mean())


def weights_read_between_forward_and_backward(fully_shard):
    model = build(fully_shard, reshard_after_forward=False)
    for _ in range(2):
        loss = model(tokens())
        assert not any(isinstance(weight, DTensor) for weight in model.parameters())
        result = gradients(model, loss + (model.head.weight @ model.blocks[3].down.weight).square().mean())
        assert all(isinstance(weight, DTensor) for weight in model.parameters())
    return result


def resharding_one_module(fully_shard):
    model = build(fully_shard)
    model(tokens()).backward()
    for module in (model, *model.blocks[:3]):
        module.unshard()
    model.blocks[1].reshard()
    model.reshard()
    are_sharded = [isinstance(layer.weight, DTensor) for layer in (model.head, *(each.up for each in model.blocks))]
    return [torch.tensor(are_sharded), *gradients(model)]


def shared_streams(fully_shard):
    models = [build(fully_shard), build(fully_shard)]
    fsdp.share_comm_ctx(models)
    return [tensor for model in models for tensor in gradients(model)]


SCRIPTS = [
    a_tie_and_assignment,
    a_tie_and_a_broadcast,
    a_submodule_on_its_own_mesh,
    a_placement_function,
    weights_read_between_forward_and_backward,
    resharding_one_module,
    shared_streams,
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


def _check_zero_grad_before_backward():
    model = build(twinshard.fully_shard, reshard_after_forward=False)
    expected = list(map(whole, gradients(model)))
    loss = model(tokens())
    model.zero_grad()
    torch.testing.assert_close(list(map(whole, gradients(model, loss))), expected)


def test_zero_grad_reaches_the_shards_behind_unsharded_weights():
    run(2, _check_zero_grad_before_backward)


def _check_copy_with_gradients():
    model = build(twinshard.fully_shard, reshard_after_forward=False)
    expected = list(map(whole, gradients(model)))
    model(tokens())
    torch.testing.assert_close(list(map(whole, gradients(copy.deepcopy(model)))), expected)


def test_a_copy_starts_from_shards_and_without_gradients():
    run(2, _check_copy_with_gradients)


def _check_pipeline(name):
    """Two pipelines of two ranks each, against the mean gradient of the whole model on both batches."""
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("pipeline", "data"))
    schedule, (place, replica) = getattr(pipelining, name), mesh.get_coordinate()
    num_stages = 2 if name in ("ScheduleGPipe", "Schedule1F1B") else 4
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(Block(), Block()) for _ in range(num_stages))).to(DEVICE)
    inputs, targets = torch.randn(2, 2, 4, WIDTH).to(DEVICE)
    reference, loss = copy.deepcopy(model), nn.functional.mse_loss
    loss(reference(inputs), targets).backward()
    own, stages = range(place, num_stages, 2), []
    for number in own:
        for module in (*model[number], model[number]):
            twinshard.fully_shard(module, mesh=mesh["data"])
        device = model[number][0].up.weight.device
        stages.append(pipelining.PipelineStage(model[number], number, num_stages, device, group=mesh.get_group(0)))
    pipeline = schedule(stages[0] if num_stages == 2 else stages, 2, loss_fn=loss)
    for _ in range(2):
        model.zero_grad()
        pipeline.step(target=targets[replica]) if place else pipeline.step(inputs[replica])
        for number in own:
            for ours, theirs in zip(model[number].parameters(), reference[number].parameters(), strict=True):
                torch.testing.assert_close(whole(ours.grad), theirs.grad)
        torch.optim.SGD(model[place].parameters(), lr=0).step()


@pytest.mark.parametrize("name", ["Schedule1F1B", "ScheduleInterleaved1F1B"])
def test_a_pipeline_gives_the_whole_models_gradients(name):
    run(4, _check_pipeline, name)


def _check_split_backward():
    model = twinshard.fully_shard(Block().to(DEVICE))
    stage = pipelining.PipelineStage(model, 0, 1, model.up.weight.device)
    with pytest.raises(twinshard.TwinshardError, match="zero-bubble"):
        stage.backward_maybe_with_nosync("input", {})


def test_a_pipeline_that_splits_backward_is_refused():
    run(1, _check_split_backward)


def _check_other_mesh_is_resharded():
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("experts", "data"))["data"]
    model, seen = Case().build().to(DEVICE), []
    for block in model.blocks:
        twinshard.fully_shard(block.up, mesh=mesh)
        block.up.register_forward_pre_hook(lambda layer, _: seen.append(weakref.ref(layer.weight.untyped_storage())))
        twinshard.fully_shard(block)
    loss = twinshard.fully_shard(model)(tokens())
    assert len(seen) == len(model.blocks) and not any(storage() for storage in seen)
    loss.backward()


def test_a_submodule_on_its_own_mesh_frees_its_weights_after_forward():
    run(4, _check_other_mesh_is_resharded)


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
