"""Parameters that are sharded along another dimension than their rows."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import twinshard
from tests.comm.test_meshes import Parallel, square
from tests.engine import loops
from tests.optimizers import local
from tests.parity import DEPTH, WIDTH, Block, Case, assert_parity, drop_in, over, sharded, tokens, whole
from tests.pool import DEVICE, run
from twinshard.plan.choices import BlockPlan, Plan

HOST_LOCAL = {"ranks_per_host": 2, "plan": Plan((BlockPlan(weights="host-local", reduce="once"),) * DEPTH)}
FP8 = {"gather_dtype": torch.float8_e4m3fn}


class Experts(Block):
    """On four ranks these are cut evenly in the middle, evenly at the end, unevenly, and with nothing for one rank."""

    def __init__(self):
        super().__init__(20)
        self.first, self.second = nn.Parameter(torch.empty(2, 8, WIDTH)), nn.Parameter(torch.empty(2, WIDTH, 8))
        self.uneven, self.sparse = nn.Parameter(torch.empty(2, 7, 5)), nn.Parameter(torch.empty(2, 3, 2))
        self.reset_parameters()

    def reset_parameters(self):
        for parameter in self.parameters(recurse=False):
            nn.init.normal_(parameter, std=0.2)

    def forward(self, x):
        assert all(weight.is_contiguous() for weight in self.parameters())
        mixed = torch.einsum("ewh,bteh->btw", self.second, torch.einsum("ehw,btw->bteh", self.first, x).tanh())
        return super().forward(x) + mixed * self.uneven.flatten().cumsum(0).sin().mean() + self.sparse.cumsum(1).std()


def with_experts(case=Case):
    return type(case.__name__, (case,), {"block": Experts})()


def _check_shares():
    block = sharded(with_experts()).blocks[0]
    assert [each.placements for each in block.parameters(recurse=False)] == [(Shard(dim),) for dim in (1, 2, 1, 1)]
    assert block.up.weight.placements == (Shard(0),)
    return [local(each).numel() for each in block.parameters(recurse=False)]


def test_each_rank_holds_its_share():
    assert run(4, _check_shares) == [[40, 40, 20, 4]] * 3 + [[40, 40, 10, 0]]


def _check_training(link, case, options):
    with over(link):
        assert_parity(with_experts(case), **options)


@pytest.mark.parametrize(
    ("link", "case", "options"),
    [
        ("own", Case, {}),
        ("sockets", loops.accumulation, {"route": "flat", "offload": True}),
        ("collectives", loops.accumulation, {"route": "grouped", "resident": True, "optimizer": "by hand"}),
        ("collectives", loops.hooks_on_parameters, {"ranks_per_host": 2}),
        ("collectives", loops.weights_loaded_between_steps, {"ranks_per_host": 2, "route": "two-level"}),
        ("collectives", loops.accumulation, HOST_LOCAL | {"optimizer": "by hand"}),
    ],
)
def test_training_matches_on_every_route(link, case, options):
    run(4, _check_training, link, case, options)


def _check_clipping():
    assert_parity(with_experts(loops.clipping), partial(twinshard.shard, mesh=square()))


def test_clipping_under_hsdp():
    run(4, _check_clipping)


def _check_drop_in(mesh):
    last = partial(drop_in, mesh=square() if mesh else None, shard_placement_fn=lambda parameter: Shard(-1))
    assert_parity(with_experts(loops.accumulation), last)


@pytest.mark.parametrize(("size", "hsdp"), [(1, False), (3, False), (4, True)])
def test_the_drop_in_shards_where_it_is_told(size, hsdp):
    run(size, _check_drop_in, hsdp)


def _six_rows():
    block = Block(6)
    block.up.bias = None
    return block


def _check_tensor_parallel():
    """The first layer's rows cannot be split twice, and the drop-in splits the second one's columns twice."""
    case = Parallel(sequence=False)
    case.block = _six_rows
    assert_parity(case, partial(case.parallelize, "shard"), group=square()["outer"].get_group())

    case = Parallel(sequence=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(twinshard, "fully_shard", partial(twinshard.fully_shard, shard_placement_fn=lambda _: Shard(-1)))
        assert_parity(case, partial(case.parallelize, "fully_shard"), group=square()["outer"].get_group())
        model, state = case.parallelize("fully_shard", case.build()), case.build().state_dict()
    model.load_state_dict(state)
    torch.testing.assert_close({name: whole(value).cpu() for name, value in model.state_dict().items()}, state)


def test_tensor_parallelism():
    run(4, _check_tensor_parallel)


def _check_copies_are_reused(options):
    model, seen = sharded(with_experts(), **options), []
    block = model.blocks[1]
    block.register_forward_pre_hook(lambda *_: seen.append([whole(each) for each in block.parameters()]))

    def forward():
        before = twinshard.report(model).wire_bytes
        with torch.no_grad():
            model(tokens())
        for used, parameter in zip(seen[-1], block.parameters(), strict=True):
            bound = whole(parameter).abs().max() / 16 if "gather_dtype" in options else 0
            assert (used - whole(parameter)).abs().max() <= bound
        return twinshard.report(model).wire_bytes - before

    first, second = forward(), forward()
    assert second < first
    if dist.get_rank() == 3:
        local(block.uneven).data[1, 0, 4] += 1
    assert forward() > second


@pytest.mark.parametrize("options", [{"resident": True}, {"resident": True} | FP8, HOST_LOCAL, HOST_LOCAL | FP8])
def test_a_copy_is_reused_until_a_shard_changes(options):
    run(4, _check_copies_are_reused, options)


def _state(model):
    return {name: whole(value).cpu() for name, value in model.state_dict().items()}


def _check_whole_tensors():
    case, model = with_experts(), sharded(with_experts())
    mesh, expected = model.head.weight.device_mesh, case.build().state_dict()
    by_rows = {name: distribute_tensor(value, mesh, [Shard(0)]) for name, value in expected.items()}
    replicated = {name: distribute_tensor(value, mesh, [Replicate()]) for name, value in expected.items()}
    reference = case.build().to(DEVICE)
    reference.load_state_dict(expected)
    for state, assign in ((expected, False), (by_rows, False), (by_rows, True), (replicated, True), (expected, True)):
        model = sharded(case)
        model.load_state_dict(state, assign=assign)
        assert model.blocks[0].second.placements == (Shard(2),)
        torch.testing.assert_close(model(tokens()), reference(tokens()))
    with twinshard.gathered(model), torch.no_grad():
        model.blocks[0].uneven[1, 6] = expected["blocks.0.uneven"][1, 6] = 7
    torch.testing.assert_close(_state(model), expected, rtol=0, atol=0)


def test_loading_and_editing_whole_tensors():
    run(4, _check_whole_tensors)


def _from_meta():
    torch.manual_seed(0)
    with torch.device("meta"):
        model = with_experts().build()
    return {name: value.tolist() for name, value in _state(twinshard.shard(model)).items()}


def test_meta_initialisation_does_not_depend_on_the_placement():
    assert run(4, _from_meta)[0] == run(1, _from_meta)[0]


def _load_and_save(source, target):
    model = sharded(with_experts())
    optimizer = torch.optim.AdamW(model.parameters())
    if source is None:
        model(tokens()).backward()
        optimizer.step()
    else:
        twinshard.load(source, model, optimizer)
    twinshard.save(target, model, optimizer)
    return [(whole(p).tolist(), whole(optimizer.state[p]["exp_avg"]).tolist()) for p in model.parameters()]


def test_checkpoints_move_between_placements_and_world_sizes(tmp_path):
    expected = run(4, _load_and_save, None, tmp_path / "0")[0]
    for number, size in enumerate((2, 3, 4)):
        assert run(size, _load_and_save, tmp_path / str(number), tmp_path / str(number + 1))[0] == expected


def _muon_step():
    torch.manual_seed(0)
    shapes = ((16, 2), (2, 16), (16, 1), (1, 7), (7, 2))
    model = twinshard.shard(nn.Sequential(*(nn.Linear(*shape, bias=False) for shape in shapes)))
    before = _state(model)
    model(torch.randn(8, 16).to(DEVICE)).square().sum().backward()
    torch.optim.Muon(model.parameters(), lr=1, weight_decay=0, ns_steps=1).step()
    return [(before[name] - after).tolist() for name, after in _state(model).items()]


def test_muon_takes_matrices_with_fewer_rows_than_ranks():
    for ours, alone in zip(run(4, _muon_step)[0], run(1, _muon_step)[0], strict=True):
        torch.testing.assert_close(ours, alone, rtol=0, atol=0.05)  # Muon computes in bf16.
