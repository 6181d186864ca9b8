import collections
import copy
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import twinshard
from tests.checkpoint.common import Net, adamw, contents, sharded, train, trained, whole
from tests.pool import DEVICE, run
from twinshard.checkpoint.reader import Reader


def _save(path, how, mesh_shape=None):
    model, optimizer = trained(0, how, mesh_shape=mesh_shape)
    optimizer.param_groups[1]["lr"] = 0.003
    twinshard.save(path, model, optimizer, extra={"rank": dist.get_rank()})
    saved = contents(model, optimizer)
    train(model, optimizer, range(2, 4))
    return saved, contents(model)


def _resume(path, how, fresh=True, mesh_shape=None):
    model, optimizer = trained(1, how, mesh_shape=mesh_shape)
    optimizer = adamw(model) if fresh else optimizer
    extra = twinshard.load(path, model, optimizer)
    loaded = contents(model, optimizer)
    train(model, optimizer, range(2, 4))
    return loaded, contents(model), extra


@pytest.mark.parametrize("how", ["twinshard", "fsdp2"])
@pytest.mark.parametrize(("before", "after"), [(2, 2), (1, 3), (3, 1), (3, 2), (2, 3)])
def test_training_resumes_at_any_world_size(tmp_path, how, before, after):
    saved, unbroken = run(before, _save, tmp_path, how)[0]
    for rank, (loaded, resumed, extra) in enumerate(run(after, _resume, tmp_path, how, fresh=before != 3)):
        assert loaded == saved
        assert extra == {"rank": rank if rank < before else 0}
        if before == after:
            assert resumed == unbroken
        else:
            torch.testing.assert_close(resumed, unbroken, rtol=1e-4, atol=1e-5)


def _wide(path, saving, dtype):
    model = sharded(Net(int(saving), width=701).to(dtype))
    optimizer = adamw(model)
    train(model, optimizer, range(1))
    (twinshard.save if saving else twinshard.load)(path, model, optimizer)
    return contents(model, optimizer)


@pytest.mark.parametrize(("size", "dtype"), [(2, torch.float32), (3, torch.float32), (1, torch.float64)])
def test_rows_of_large_records_are_read_in_place(tmp_path, size, dtype):
    saved = run(2, _wide, tmp_path, True, torch.float32)[0]
    with Reader(tmp_path) as reader:
        assert all(about["elements"] for about in reader.manifest["files"].values())
    assert run(size, _wide, tmp_path, False, dtype) == [saved] * size


def test_replicas_write_nothing_twice(tmp_path):
    saved, _ = run(2, _save, tmp_path, "twinshard", (2, 1))[0]
    assert next(tmp_path.glob("rank-1-*")).stat().st_size < 2000  # its `extra` alone
    assert [result[0] for result in run(3, _resume, tmp_path, "twinshard", mesh_shape=(3, 1))] == [saved] * 3


def _tensor_parallel(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 7))
    mesh = init_device_mesh(DEVICE, (1, dist.get_world_size()), mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"])


def _save_tensor_parallel(path):
    twinshard.save(path, model := _tensor_parallel(0))
    return contents(model)


def _load_tensor_parallel(path):
    twinshard.load(path, model := _tensor_parallel(1))
    return contents(model)


def test_column_shards_are_resharded(tmp_path):
    saved = run(2, _save_tensor_parallel, tmp_path)[0]
    assert run(3, _load_tensor_parallel, tmp_path) == [saved] * 3


def test_extra_comes_back_as_it_went_in(tmp_path):
    model, optimizer = trained(how="plain")
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    extra = {
        "scheduler": scheduler.state_dict(),
        "python": random.Random(0).getstate(),
        "nested": [{1: None, "a.b": (2**80, float("inf"), b"\xff")}, [], {}, {3}, "é\x1b"],
        "best": np.float64(0.25),
        "counts": collections.defaultdict(int, a=1),
    }
    twinshard.save(tmp_path, model, extra={**extra, "rng": torch.get_rng_state()})
    loaded = twinshard.load(tmp_path, model)
    assert torch.equal(loaded.pop("rng"), torch.get_rng_state())
    assert loaded == extra
    assert type(loaded["scheduler"]["milestones"]) is collections.Counter


@pytest.mark.parametrize("value", [Path("x"), np.zeros(2), lambda: 0])
def test_extra_that_would_not_load_is_refused_at_save(tmp_path, value):
    with pytest.raises(twinshard.TwinshardError, match=r"extra\['a'\]\[0\] is a"):
        twinshard.save(tmp_path / "out", Net(), extra={"a": [value]})
    assert not (tmp_path / "out").exists()


def test_saving_a_fresh_optimizer_takes_no_step(tmp_path):
    optimizer = adamw(model := Net())
    twinshard.save(tmp_path, model, optimizer)
    assert not optimizer.state
    model, optimizer = trained(1, "plain")
    assert twinshard.load(tmp_path, model, optimizer) is None
    assert not optimizer.state


def _two_optimizers(path):
    def make(seed):
        model = Net(seed)
        model.scale = nn.Parameter(torch.tensor(2.0 + seed))
        model.register_forward_hook(lambda module, args, out: out * module.scale)
        sharded(model)
        rest = [param for name, param in model.named_parameters() if not name.startswith("blocks")]
        return model, [torch.optim.SGD(model.blocks.parameters(), lr=0.01, momentum=0.9), torch.optim.NAdam(rest)]

    def step(model, optimizers):
        model(torch.arange(7, device=DEVICE)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return [contents(model, optimizer) for optimizer in optimizers]

    first, second = make(0), make(1)
    step(*first)
    twinshard.save(path, *first)
    twinshard.load(path, *second)
    assert step(*first) == step(*second)


def test_several_optimizers_and_a_scalar_parameter(tmp_path):
    run(2, _two_optimizers, tmp_path)


def _quantised(path, saving):
    from torch.distributed.tensor import DTensor
    from torchao.optim.subclass_8bit import OptimState8bit

    model = sharded(Net(width=512, depth=1), "fsdp2")
    optimizer, weight = torch.optim.AdamW([model.embed.weight]), model.embed.weight
    if saving:
        local = OptimState8bit.zeros(weight.to_local().shape, device=weight.device)
        local.copy_(weight.to_local().detach())
        state = DTensor.from_local(
            local, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
        )
        optimizer.state[weight] = {"step": torch.tensor(1.0), "exp_avg": state}
        handle = twinshard.save(path, model, optimizer, wait=False)
        codes = local.codes.tolist()
        local.codes.zero_()
        handle.wait()
        return codes
    try:
        twinshard.load(path, model, optimizer)
    except twinshard.TwinshardError as error:
        return str(error)
    return optimizer.state[weight]["exp_avg"].to_local().codes.tolist()


def test_quantised_state_resumes_on_the_same_ranks_and_is_refused_on_others(tmp_path):
    pytest.importorskip("torchao")
    assert run(2, _quantised, tmp_path, True) == run(2, _quantised, tmp_path, False)
    assert all("number of ranks that saved it" in text for text in run(1, _quantised, tmp_path, False))


class _Counting(nn.Linear):
    seen = None

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_extra_state_and_odd_tensors(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        model = _Counting(3, 2, dtype=torch.bfloat16)
        model.register_buffer("empty", torch.zeros(0, 3))
        model.register_buffer("transposed", torch.randn(4, 6)[1:].t())
        model.register_buffer("flags", torch.rand(9) > 0.5)
        return model

    first, second = make(0), make(1)
    first.seen = {"tokens": 7, "history": [torch.tensor(1), torch.tensor(2)]}
    twinshard.save(tmp_path, first)
    twinshard.load(tmp_path, second)
    assert contents(second) == contents(first)


def test_wrappers_leave_no_trace_in_names(tmp_path):
    model, optimizer = trained(how="plain")
    saved = copy.deepcopy(contents(model, optimizer))
    model.blocks[0], model.blocks[1] = torch.compile(model.blocks[0]), checkpoint_wrapper(model.blocks[1])
    twinshard.save(tmp_path, torch.compile(model), optimizer)
    plain, plain_optimizer = trained(1, "plain")
    twinshard.load(tmp_path, plain, plain_optimizer)
    assert contents(plain, plain_optimizer) == saved
    nn.init.zeros_(model.blocks[0].up.weight)
    twinshard.load(tmp_path, model, optimizer)
    assert whole(model.blocks[0].up.weight) == saved["blocks.0.up.weight"]


def _next_forward_uses_loaded_weights(path):
    tokens = torch.arange(7, device=DEVICE)
    first, second = (twinshard.shard(Net(seed), param_dtype=torch.bfloat16) for seed in (0, 1))
    with torch.no_grad():
        expected, stale = first(tokens), second(tokens)
        twinshard.save(path, first)
        twinshard.load(path, second)
        assert torch.equal(second(tokens), expected) and not torch.equal(stale, expected)
        assert torch.equal(first(tokens), expected)


def test_no_gathered_copy_outlives_a_load(tmp_path):
    run(2, _next_forward_uses_loaded_weights, tmp_path)


def _open_version_1():
    model = sharded(Net(1, depth=1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
    extra = twinshard.load(Path(__file__).with_name("version-1"), model, optimizer)
    for name, param in model.named_parameters():
        counting = torch.arange(param.numel(), dtype=torch.float32).view(param.shape) + len(name)
        assert whole(param) == counting.tolist()
        if param.requires_grad:
            assert whole(optimizer.state[param]["momentum_buffer"]) == (-counting).tolist()
    assert optimizer.param_groups[0]["lr"] == 0.125
    return extra["step"], extra["rng"].tolist()


def test_a_version_1_checkpoint_opens():
    """Two ranks wrote the folder beside this file. Never write it again: it stands for users' old checkpoints."""
    assert run(3, _open_version_1) == [(7, [0, 255]), (7, [1, 255]), (7, [0, 255])]
