"""Every route and link gives the unsharded model's results, with the bytes that it promises."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import twinshard
from tests.engine import loops, structures
from tests.parity import Block, Case, assert_parity, average_gradients, engine_of, over, sharded, tokens, whole
from tests.pool import DEVICE, run
from twinshard.comm import links, shared
from twinshard.plan.choices import BlockPlan, Plan

HOST_LOCAL = Plan((BlockPlan(weights="host-local"),) * 5)


LINKS = {"own": shared.SharedLink, "sockets": links.PairedLink, "collectives": links.Link}


def _links_used(link):
    made, make = [], links.Link.__init__

    def noting(self, *args, **kwargs):
        made.append(type(self))
        make(self, *args, **kwargs)

    with over(link), mock.patch.object(links.Link, "__init__", noting):
        sharded()(tokens()).backward()
    return set(made)


@pytest.mark.skipif(DEVICE != "cpu", reason="NCCL has one link")
@pytest.mark.parametrize("link", LINKS)
def test_the_tests_get_the_link_that_they_ask_for(link):
    assert run(2, _links_used, link) == [{LINKS[link]}] * 2


def _check_parity(link, options):
    with over(link):
        assert_parity(structures.tiny_and_empty_parameters(), optimizer="unseen", **options)
        assert_parity(loops.accumulation(), optimizer="by hand", **options)


ROUTES = {
    "grouped": {"route": "grouped", "register_buffers": True},
    "flat": {"route": "flat"},
    "two-level": {"route": "two-level", "ranks_per_host": 2},
    "host-local": {"ranks_per_host": 2, "plan": HOST_LOCAL},
}


# test_parity.py runs every case over the collectives. It takes the routes of one level on two ranks only.
@pytest.mark.parametrize(
    ("link", "route"), [*(("sockets", route) for route in ROUTES), ("collectives", "grouped"), ("collectives", "flat")]
)
def test_routes_give_the_same_results(link, route):
    run(4, _check_parity, link, ROUTES[route])


def _check_fp32_sums(link, options):
    """bf16 gradients that are summed in fp32 lose nothing on the wire."""
    torch.manual_seed(0)
    expected = Case().build().to(DEVICE, torch.bfloat16)
    expected(tokens()).backward()
    average_gradients(expected.float())
    with over(link):
        model = sharded(param_dtype=torch.bfloat16, **options)
    model(tokens()).backward()
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        error = (whole(ours.grad) - theirs.grad).norm() / theirs.grad.norm()
        assert 0 < error < 2**-8 if "reduce_dtype" in options else error < 1e-7


@pytest.mark.parametrize("link", ["sockets", "collectives"])
@pytest.mark.parametrize(
    "options", [{}, {"ranks_per_host": 2}, {"ranks_per_host": 2, "reduce_dtype": torch.bfloat16}], ids=str
)
def test_only_reduce_dtype_rounds_a_sum(link, options):
    run(4, _check_fp32_sums, link, options)


class Even(Case):
    def block(self):
        return Block(1024)


def _bytes_per_parameter(**options):
    """What one host sends to the other in a step, for each parameter of the half that the other one owns."""
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(5)))
    twinshard.shard(model, param_dtype=torch.bfloat16, ranks_per_host=2, **options)
    model(torch.ones(2, 64, device=DEVICE, requires_grad=True)).sum().backward()
    assert twinshard.report(model).route == "two-level"
    return 4 * twinshard.report(model).inter_host_bytes / sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 2 + 2 * 3 / 5 + 4),  # the last two of five blocks are still in the buffers for backward
        ({"reduce_dtype": torch.bfloat16}, 2 + 2 * 3 / 5 + 2),
        ({"reduce_dtype": torch.bfloat16, "plan": HOST_LOCAL}, 4),
        ({"reduce_dtype": torch.bfloat16, "plan": HOST_LOCAL, "gather_dtype": torch.float8_e4m3fn}, 3 + 4 / 128),
    ],
)
def test_bytes_between_hosts(options, expected):
    assert run(4, _bytes_per_parameter, **options) == pytest.approx([expected] * 4)


def _check_fp8(options):
    exact, model = sharded(Even()), sharded(Even(), gather_dtype=torch.float8_e4m3fn, **options)
    seen = []
    model.blocks[2].register_forward_pre_hook(lambda block, _: seen.extend(map(whole, block.parameters())))
    for each in (exact, model):
        each(tokens()).backward()
    for used, parameter in zip(seen, exact.blocks[2].parameters(), strict=True):
        error = (used - whole(parameter)).abs().max() / whole(parameter).abs().max().clamp_min(1e-9)
        assert 0 < error <= 2**-4 if used.ndim > 1 else error == 0
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert torch.equal(whole(ours), whole(theirs))
        assert (whole(ours.grad) - whole(theirs.grad)).norm() < 0.1 * whole(theirs.grad).norm()
    return [weight.tolist() for weight in seen]


@pytest.mark.parametrize(("size", "options"), [(3, {}), (4, {"ranks_per_host": 2, "plan": HOST_LOCAL})])
def test_fp8_rounds_only_the_gathered_matrices_and_alike_on_all_ranks(size, options):
    first, *others = run(size, _check_fp8, options)
    assert all(other == first for other in others)


def _check_offload(name):
    assert_parity(getattr(loops, name)(), offload=True, resident=2, optimizer="by hand")


@pytest.mark.parametrize("name", ["accumulation", "forwards_and_backwards_in_any_order", "hooks_on_parameters"])
def test_offloaded_shards_train_alike(name):
    run(2, _check_offload, name)


def _check_offloaded_budget():
    """On CPU ranks all memory is the host's, so only the budget shows offloading. tests/gpu looks at the tensors."""
    for offload in (False, True):
        model = sharded(Even(), offload=offload, memory_budget="auto")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(3):
            model(tokens()).backward()
            optimizer.step()
            optimizer.zero_grad()
        fixed, held = engine_of(model).observer.workload.fixed_bytes, twinshard.report(model).memory_bytes
        for kind in ("shards", "optimizer state"):
            assert kind not in fixed if offload else fixed[kind] >= held[kind] > 0, kind


def test_offloaded_state_is_not_charged_to_the_device():
    run(2, _check_offloaded_budget)


def _route_with(width):
    with mock.patch.dict("os.environ", LOCAL_WORLD_SIZE=str(width)):
        route = engine_of(sharded()).transport.route
    return route.name, route.ranks_per_host, dist.get_world_size()


def test_the_route_follows_torchruns_hosts():
    assert set(run(4, _route_with, 2)) == {("two-level", 2, 4)}
    assert set(run(4, _route_with, 4)) == set(run(4, _route_with, 1)) == {("grouped", 1, 4)}
