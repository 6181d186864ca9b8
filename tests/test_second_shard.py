"""A second `shard` call honours what it is given, also a default, and keeps the rest."""

import pytest
import torch

import twinshard
from tests.parity import DEPTH, Block, Case, engine_of, no_sync, sharded, tokens
from tests.pool import run
from twinshard.options import Options
from twinshard.plan.choices import BlockPlan, Plan


def _check_defaults():
    exact = sharded()(tokens())
    for first in (
        {"gather_dtype": torch.float8_e4m3fn, "reduce_dtype": torch.bfloat16, "recompute": 2, "resident": 1},
        {"param_dtype": torch.bfloat16, "route": "flat", "ranks_per_host": 1, "memory_budget": "auto"},
    ):
        model = twinshard.shard(sharded(**first))
        mesh = engine_of(model).options.mesh
        expected = Options(mesh=mesh, **first)
        assert engine_of(model).options == expected
        for name in first:
            default = getattr(Options(mesh=mesh), name)
            expected = Options(**vars(expected) | {name: default})
            assert engine_of(twinshard.shard(model, **{name: default})).options == expected
        assert torch.equal(model(tokens()), exact)


def test_an_explicit_default_undoes_an_option_and_the_others_stay():
    run(2, _check_defaults)


def _check_plans_and_blocks():
    def chosen(**options):
        options = engine_of(twinshard.shard(model, **options)).options
        return options.memory_budget, options.recompute, options.resident

    model = sharded(recompute=1, blocks=lambda module: isinstance(module, Block) and module.up.weight[0, 0] > 0)
    num_blocks = len(engine_of(model).structure.blocks)
    assert chosen(resident=1) == (None, 1, 1)
    assert chosen(memory_budget="auto") == chosen(recompute=None) == ("auto", None, None)
    assert 0 < len(engine_of(model).structure.blocks) == num_blocks < DEPTH
    assert len(engine_of(twinshard.shard(model, blocks=None)).structure.blocks) == DEPTH


def test_another_way_to_a_plan_replaces_the_first():
    run(2, _check_plans_and_blocks)


class _Narrow(Case):
    def build(self):
        net = super().build().bfloat16()
        net.embed.requires_grad_(False)
        return net


def _check_changes():
    model, fresh = sharded(_Narrow()), sharded(_Narrow(), param_dtype=torch.bfloat16)
    twinshard.shard(model, param_dtype=torch.bfloat16)
    for each in (model, fresh):
        each(tokens()).backward()
    for ours, theirs in zip(model.parameters(), fresh.parameters(), strict=True):
        assert ours.dtype == theirs.dtype and torch.equal(ours.to_local(), theirs.to_local())
        assert not ours.requires_grad or torch.equal(ours.grad.to_local(), theirs.grad.to_local())
    with pytest.raises(twinshard.TwinshardError, match="param_dtype cannot go back"):
        twinshard.shard(model, param_dtype=None)
    for offload in (False, True):
        with pytest.raises(twinshard.TwinshardError, match="offload cannot change"):
            twinshard.shard(sharded(offload=offload), offload=not offload)
    model = sharded(plan=Plan((BlockPlan(reduce="once"),) * DEPTH))
    with no_sync(model):
        model(tokens()).backward()
    with pytest.raises(twinshard.TwinshardError, match="between steps"):
        twinshard.shard(model)


def test_a_change_of_precision_or_offload_works_or_is_refused():
    run(2, _check_changes)
