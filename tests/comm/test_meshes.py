"""Hybrid sharding and tensor parallelism, through `shard` and `fully_shard`, and their checkpoints."""

from functools import cache, partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import twinshard
from tests.adversary import recorded_operations
from tests.engine import loops, structures
from tests.parity import Block, Case, assert_parity, drop_in, tokens, whole
from tests.pool import DEVICE, run

INTERFACES = {"shard": twinshard.shard, "fully_shard": drop_in}


@cache
def square():
    return init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("outer", "inner"))


def hybrid(interface, model, **options):
    return INTERFACES[interface](model, mesh=square(), **options)


def _check_hybrid(interface, case):
    assert_parity(case(), partial(hybrid, interface))


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize(
    "case",
    [
        loops.accumulation,
        loops.accumulation_abandoned_halfway,
        loops.clipping,
        loops.hooks_on_parameters,
        loops.forwards_and_backwards_in_any_order,
        structures.checkpoint_around_blocks,
        structures.ranks_use_different_experts,
    ],
)
def test_hybrid_sharding_matches(interface, case):
    run(4, _check_hybrid, interface, case)


def _check_hybrid_offload():
    assert_parity(loops.accumulation(), partial(hybrid, "shard", offload=True))


def test_hybrid_sharding_with_offload():
    run(4, _check_hybrid_offload)


def _check_averages(interface):
    model = hybrid(interface, Case().build())
    assert model.head.weight.placements == (Replicate(), Shard(0))
    with recorded_operations() as operations:
        with model.no_sync():
            for _ in range(2):
                model(tokens()).backward()
        model(tokens()).backward()
    averaged = [operation.group for operation in operations if operation.kind == "average"]
    assert sorted(averaged) == list(range(8))


@pytest.mark.parametrize("interface", INTERFACES)
def test_replicas_average_once_per_step(interface):
    run(4, _check_averages, interface)


class Parallel(loops.accumulation):
    """With sequence parallelism, each rank of a pair holds half of the tokens between the blocks' matrices."""

    def __init__(self, sequence):
        self.sequence, self.is_parallel = sequence, False

    def block(self):
        return Block(20)

    def body(self, net, x, step):
        if not (self.sequence and self.is_parallel):
            return super().body(net, x, step)
        mesh = square()["inner"]
        x = torch.distributed.tensor.DTensor.from_local(x, mesh, [Replicate()]).redistribute(mesh, [Shard(1)])
        x = super().body(net, x.to_local(), step)
        return torch.distributed.tensor.DTensor.from_local(x, mesh, [Shard(1)]).full_tensor()

    def parallelize(self, interface, model):
        layout, self.is_parallel = Shard(1) if self.sequence else Replicate(), True
        plan = {"up": ColwiseParallel(input_layouts=layout), "down": RowwiseParallel(output_layouts=layout)}
        for block in model.to(DEVICE).blocks:
            parallelize_module(block, square()["inner"], plan | ({"norm": SequenceParallel()} if self.sequence else {}))
        return INTERFACES[interface](model, mesh=square()["outer"])


def _check_parallel(interface, sequence):
    case = Parallel(sequence)
    assert_parity(case, partial(case.parallelize, interface), group=square()["outer"].get_group())


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("sequence", [False, True])
def test_tensor_parallelism_matches(interface, sequence):
    run(4, _check_parallel, interface, sequence)


def _check_checkpoints(interface, folder):
    def trained(layout, seed):
        case = Parallel(sequence=True)
        torch.manual_seed(seed)
        wrap = {"parallel": case.parallelize, "hybrid": hybrid}[layout]
        model = wrap(interface, case.build())
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(2, 6, dtype=torch.long, device=DEVICE)).backward()
        optimizer.step()
        return model, optimizer

    def state(model, optimizer):
        return [(whole(p), whole(optimizer.state[p]["exp_avg"])) for p in model.parameters()]

    for source, target in (("parallel", "hybrid"), ("hybrid", "parallel")):
        saved, loaded = trained(source, 0), trained(target, 1)
        twinshard.save(folder / source, *saved)
        twinshard.load(folder / source, *loaded)
        torch.testing.assert_close(state(*loaded), state(*saved), rtol=0, atol=0)


@pytest.mark.parametrize("interface", INTERFACES)
def test_checkpoints_move_between_layouts(interface, tmp_path):
    run(4, _check_checkpoints, interface, tmp_path)
