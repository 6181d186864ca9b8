import random
import re
from dataclasses import replace
from itertools import product

import pytest

from twinshard.errors import BudgetError, TwinshardError
from twinshard.plan.choices import BlockPlan, Plan
from twinshard.plan.memory import peak_by_kind
from twinshard.plan.operations import Topology
from twinshard.plan.planner import choose_plan, leanest_plan
from twinshard.plan.simulator import simulate
from twinshard.plan.sizes import parse_budget
from twinshard.plan.workload import GroupCost, Workload

MIB = 2**20


def block(link=1.0, compute=1.0, activations=40, weights=20, num_buckets=1):
    return GroupCost(
        num_buckets=num_buckets,
        bucket_bytes=weights * MIB // num_buckets,
        weight_bytes=weights * MIB,
        gradient_bytes=weights * MIB,
        sum_bytes=weights * MIB,
        gradient_shard_bytes=weights * MIB // 4,
        gather_seconds=link,
        regather_seconds=link / 5,
        reduce_seconds=link,
        forward_seconds=compute,
        backward_seconds=2 * compute,
        replay_seconds=compute,
        cheap_replay_seconds=compute / 4,
        input_bytes=2 * MIB,
        cheap_bytes=activations * MIB // 2,
        activation_bytes=activations * MIB,
    )


def workload(blocks, **changes):
    root = GroupCost(kind="root", weight_bytes=MIB, gradient_bytes=MIB, gather_seconds=0.1, reduce_seconds=0.1)
    return Workload(groups=(root, *blocks), fixed_bytes={"shards": 100 * MIB}, **changes)


def peak(load, plan):
    return sum(peak_by_kind(load, plan).values())


@pytest.mark.parametrize("seed", range(9))
def test_the_planner_matches_brute_force(seed):
    lots = random.Random(seed)
    link = lots.choice([0.3, 1, 3])
    extra, choices = [
        ({}, product(["nothing", "cheap", "all"], ["regather", "resident"])),
        (
            {"ranks_per_host": 4, "topology": Topology(two_levels=True)},
            product(["nothing", "cheap", "all"], ["regather", "resident", "host-local"]),
        ),
        (
            {"num_micro_batches": 4, "uses_no_sync": True},
            product(["nothing", "cheap", "all"], ["regather", "resident"], ["each", "once"]),
        ),
    ][seed % 3]
    size = 3 if extra else 4
    num_buckets = lots.choice([1, 4])
    blocks = [block(link, lots.uniform(0.5, 1.5), lots.randint(20, 60), num_buckets=num_buckets) for _ in range(size)]
    load, choices = workload(blocks, **extra), [BlockPlan(*choice) for choice in choices]
    plans = [Plan(blocks, frugal) for blocks in product(choices, repeat=size) for frugal in (False, True)]
    predictions = [simulate(load, plan) for plan in plans]
    least, most = min(each.peak_bytes for each in predictions), max(each.peak_bytes for each in predictions)
    for share in (0, 0.15, 0.3, 0.5, 1):
        budget = int(least + share * (most - least))
        best = min(each.seconds for each in predictions if each.peak_bytes <= budget)
        chosen = simulate(load, choose_plan(load, budget))
        assert chosen.peak_bytes <= budget
        assert chosen.seconds <= 1.02 * best, share


def test_memory_goes_to_weights_on_a_slow_link_and_to_activations_on_a_fast_one():
    def count(link, field, value):
        load = workload([block(link)] * 12)
        plan = choose_plan(load, peak(load, leanest_plan(12)) + 160 * MIB)
        return sum(getattr(choice, field) == value for choice in plan.blocks)

    assert count(10, "weights", "resident") >= 7
    assert count(0.01, "weights", "resident") == 0
    assert count(0.01, "recompute", "all") < count(10, "recompute", "all")


def test_a_plan_is_frugal_only_where_that_pays():
    load = workload([block(num_buckets=4)] * 6)
    least = peak(load, leanest_plan(6))
    assert least <= peak(load, replace(leanest_plan(6), frugal=False)) - 10 * MIB
    assert choose_plan(load, least).frugal
    assert not choose_plan(load, 10 * least).frugal


def test_recomputation_is_almost_free_while_the_link_is_the_bottleneck():
    def slowdown(link):
        load = workload([block(link)] * 12)
        return simulate(load, leanest_plan(12)).seconds / simulate(load, Plan((BlockPlan(),) * 12)).seconds

    assert slowdown(10) < 1.01
    assert slowdown(0.01) == pytest.approx(4 / 3, rel=0.01)


def test_many_micro_batches_cost_what_their_parts_do():
    load, plan = workload([block()] * 5), Plan((BlockPlan(),) * 5)
    three, four, nine = (simulate(replace(load, num_micro_batches=count), plan).seconds for count in (3, 4, 9))
    assert nine == pytest.approx(three + 6 * (four - three))
    assert four - three >= 5 * 3


def test_a_budget_that_is_too_small_names_one_that_works():
    load = workload([block()] * 6)
    with pytest.raises(BudgetError, match=r"shards 100\.0 MiB") as caught:
        choose_plan(load, 50 * MIB)
    enough = int(re.search(r"(\d+)MiB", str(caught.value))[1]) * MIB
    assert peak(load, choose_plan(load, enough)) <= enough
    with pytest.raises(BudgetError):
        choose_plan(load, int(enough * 0.97))


@pytest.mark.parametrize(
    ("budget", "size"),
    [
        ("70GiB", 70 * 2**30),
        (" 1.5 gb", 15 * 10**8),
        (12345, 12345),
        (0.5, 500),
        ("0.5", 500),
        ("auto", 900),
        (4e9, 4e9),
    ],
)
def test_budgets_are_read_as_people_write_them(budget, size):
    assert parse_budget(budget, device_bytes=1000) == size


@pytest.mark.parametrize("budget", ["70 apples", "", -1, 0, True, float("nan"), "70G", 70, "80"])
def test_unclear_budgets_are_refused(budget):
    with pytest.raises(TwinshardError, match="70GiB"):
        parse_budget(budget, device_bytes=1000)


def test_a_plan_survives_its_file_and_an_editor(tmp_path):
    plan = Plan((BlockPlan("all"), BlockPlan(weights="resident"), BlockPlan("all")), frugal=True)
    path = tmp_path / "plan.json"
    plan.save(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert Plan.load(path) == plan
    assert str(plan).splitlines()[0] == "blocks 0, 2: recompute all, weights regather, reduce each"
    for text, cause in (
        ('{"blocks": [{"recompute": "some"}]}', "'some'"),
        ('{"blocks": [{"x": 1}]}', "'x'"),
        ('{"blocks": [], "frugal": "no"}', "'no'"),
        ('{"blocks": [], "frugl": true}', "'frugl'"),
        ("[]", "not a plan"),
        ("", "not a plan"),
    ):
        path.write_text(text)
        with pytest.raises(TwinshardError, match=cause):
            Plan.load(path)
