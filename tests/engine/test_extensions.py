"""Tensor subclasses with FSDP2's `fsdp_pre_all_gather` and `fsdp_post_all_gather`."""

import weakref
from functools import partial
from types import MethodType

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import Shard
from torch.testing._internal.two_tensor import TwoTensor

import twinshard
from tests.adversary import adversarial_streams
from tests.comm.test_meshes import square
from tests.engine import loops, structures
from tests.parity import Case, assert_parity, drop_in, over, tokens, whole
from tests.pool import DEVICE, run

float8 = pytest.importorskip("torchao.float8")
nf4 = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")


def _float8_model(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)) for _ in range(4)))
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return float8.convert_to_float8_training(model.to(DEVICE), config=config)


def _by_layer(fully_shard, model, **options):
    for module in (*model, model):
        fully_shard(module, **options)
    return model


def _train_float8(model, *, precompute=False):
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.5), []
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        loss = model(torch.randn(16, 16).to(DEVICE)).float().square().mean()
        loss.backward()
        seen += [loss.detach(), *(whole(parameter.grad) for parameter in model.parameters())]
        optimizer.step()
        optimizer.zero_grad()
        if precompute:
            float8.precompute_float8_dynamic_scale_for_fsdp(model)
    return seen


def _check_float8(precompute, options):
    expected = _train_float8(_by_layer(fsdp.fully_shard, _float8_model(), **options), precompute=precompute)
    with adversarial_streams(0):
        model = _by_layer(twinshard.fully_shard, _float8_model(), **options)
        torch.testing.assert_close(_train_float8(model, precompute=precompute), expected)
    assert twinshard.report(model).num_escapes == 0  # So autograd has kept no block's weights.
    assert "_tensor" not in vars(model[0][0].weight)


@pytest.mark.parametrize(
    ("size", "precompute", "options"),
    [
        (1, False, {}),
        (2, False, {"reshard_after_forward": False}),
        (2, True, {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)}),
    ],
)
def test_float8_weights_train_as_on_fsdp2(size, precompute, options):
    run(size, _check_float8, precompute, options)


def _check_float8_under_shard(folder):
    expected = _train_float8(_by_layer(fsdp.fully_shard, _float8_model()))
    model = twinshard.shard(_float8_model(seed=dist.get_rank()), recompute=2)
    torch.testing.assert_close(_train_float8(model), expected)
    twinshard.save(folder, model)
    loaded = twinshard.shard(_float8_model(seed=5))
    twinshard.load(folder, loaded)
    with twinshard.gathered(model):
        state = {name: value.clone() for name, value in model.state_dict().items()}
    assigned = twinshard.shard(_float8_model(seed=6))
    assigned.load_state_dict(state, assign=True)
    expected = _train_float8(model)
    torch.testing.assert_close([_train_float8(loaded), _train_float8(assigned)], [expected] * 2)


def test_float8_weights_under_shard_and_through_checkpoints(tmp_path):
    run(2, _check_float8_under_shard, tmp_path)


class Nf4Linear(nn.Linear):
    def forward(self, x):
        return nf4.linear_nf4(x, self.weight) + self.bias


def _check_nf4():
    results = []
    for fully_shard in (twinshard.fully_shard, fsdp.fully_shard):
        torch.manual_seed(0)
        model = nn.Sequential(Nf4Linear(256, 256), Nf4Linear(256, 256)).to(DEVICE)
        for layer in model:
            layer.weight = nn.Parameter(nf4.to_nf4(layer.weight.detach()), requires_grad=False)
        _by_layer(fully_shard, model)(torch.randn(4, 256).to(DEVICE) + dist.get_rank()).square().mean().backward()
        results.append([whole(layer.bias.grad) for layer in model])
    torch.testing.assert_close(*results)


def test_frozen_nf4_weights_give_the_gradients_of_fsdp2():
    run(2, _check_nf4)


def _send_signs_apart(shard, mesh, size, stride, module, policy):
    """It sends two dtypes and pads neither."""
    assert mesh.ndim == 1 and isinstance(module, nn.Linear) and len(size) == len(stride) == 2
    return (shard.sign().to(torch.int8), shard.abs()), "metadata"


def _join_signs(shard, outputs, metadata, dtype, *, out=None):
    assert metadata == "metadata"
    weight = (outputs[0] * outputs[1]).to(dtype)
    _join_signs.storages.append(weakref.ref(weight.untyped_storage()))
    return weight, (weight,)


def _with_signs_apart(model, **options):
    _join_signs.storages = []
    drop_in(model.to(DEVICE), **options)
    for module in model.modules():
        if type(module) is nn.Linear:
            local = module.weight._local_tensor
            local.fsdp_pre_all_gather = MethodType(_send_signs_apart, local)
            local.fsdp_post_all_gather = MethodType(_join_signs, local)
    return model


def _check_parity(case, options):
    if options is None:  # HSDP, by columns where they divide.
        options = {"mesh": square(), "shard_placement_fn": lambda each: None if each.shape[-1] % 2 else Shard(-1)}
    with over("collectives"):
        assert_parity(case(), partial(_with_signs_apart, **options), optimizer="by hand")


@pytest.mark.parametrize(
    ("size", "case", "options"),
    [
        (3, loops.accumulation, {}),
        (3, structures.checkpoint_around_blocks, {"reshard_after_forward": False}),
        (4, loops.forwards_and_backwards_in_any_order, {"reshard_after_forward": 2}),
        (4, Case, None),
    ],
)
def test_an_extension_with_several_inputs_and_uneven_shards(size, case, options):
    run(size, _check_parity, case, options)


def _check_weights_are_freed():
    loss = _with_signs_apart(Case().build())(tokens())
    assert len(_join_signs.storages) == 11 and not any(storage() for storage in _join_signs.storages)
    loss.backward()


def test_what_an_extension_makes_is_freed_until_backward():
    run(2, _check_weights_are_freed)


def _two_tensor_model():
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
    for layer in model:
        layer.weight = nn.Parameter(TwoTensor(layer.weight.detach(), layer.weight.detach().clone()))
    return model


def _check_two_tensors():
    def post(shard, outputs, metadata, dtype, *, out=None):
        return None if out is not None else (TwoTensor(*outputs), outputs)

    results = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TwoTensor, "fsdp_pre_all_gather", lambda shard, mesh: ((shard.a, shard.b), None), raising=False)
        patch.setattr(TwoTensor, "fsdp_post_all_gather", post, raising=False)
        for fully_shard in (twinshard.fully_shard, fsdp.fully_shard):
            with torch.device("meta"):
                model = _by_layer(fully_shard, _two_tensor_model()).to_empty(device=DEVICE)
            torch.manual_seed(dist.get_rank())
            for parameter in model.parameters():
                parameter.detach().to_local().copy_(torch.randn(4, 8))
            optimizer = torch.optim.Adam(model.parameters(), foreach=True)
            for _ in range(2):
                model(torch.randn(2, 8).to(DEVICE)).sum().backward()
                optimizer.step()
            results.append([whole(parameter.grad) for parameter in model.parameters()])
    torch.testing.assert_close(*results)

    with pytest.raises(twinshard.TwinshardError, match=r"0\.weight is a TwoTensor.*fsdp_pre_all_gather"):
        twinshard.shard(_two_tensor_model())
    with pytest.raises(twinshard.TwinshardError, match=r"0\.weight is a TwoTensor.*fsdp_pre_all_gather"):
        twinshard.fully_shard(_two_tensor_model())(torch.ones(8, device=DEVICE))


def test_a_subclass_works_from_the_meta_device_and_is_refused_without_the_methods():
    run(2, _check_two_tensors)
