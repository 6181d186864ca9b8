"""`memory_budget`, from the first step to the plan, against the memory that torch's allocator really handed out."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

import twinshard
from tests.engine import loops
from tests.parity import Block, Case, assert_parity, no_sync
from tests.pool import DEVICE, run
from twinshard.plan.choices import BlockPlan


class Wide(Case):
    def block(self):
        return Block(4000)


class Job:
    def __init__(self, num_micro_batches=1, **options):
        torch.manual_seed(0)
        self.model, self.num_micro_batches = twinshard.shard(Wide().build(), **options), num_micro_batches
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)

    def steps(self, count, length=64):
        for _ in range(count):
            for number in range(self.num_micro_batches):
                with no_sync(self.model, number < self.num_micro_batches - 1):
                    self.model(torch.zeros(2, length, dtype=torch.long, device=DEVICE)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return twinshard.report(self.model)

    def peak_bytes(self, length=64):
        """What is held between steps, and the most that one step allocates on top of it."""
        self.steps(1, length)
        held = sum(twinshard.report(self.model).memory_bytes.values())
        with torch.profiler.profile(profile_memory=True) as profile:
            self.steps(1, length)
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        events = [event for event in events if event.device_type().name.lower() == DEVICE]
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        return held + torch.tensor(changes).cumsum(0).max().item()


def smallest_budget():
    with pytest.raises(twinshard.TwinshardError, match=r"No plan fits in 1.0 MiB.*activations.*Raise") as caught:
        Job(memory_budget="1MiB").steps(3)
    return int(re.search(r"(\d+)MiB:", str(caught.value))[1]) * 2**20


def num_kept(report):
    return sum(block.recompute == "nothing" for block in report.plan.blocks)


def _check_fits():
    least, kept, plans = smallest_budget(), [], []
    for budget in (least, least + 4 * 2**20, least + 64 * 2**20):
        job = Job(memory_budget=budget)
        assert set(job.steps(1).plan.blocks) == {BlockPlan("all")}
        report = job.steps(2)
        assert report.predicted_peak_bytes <= budget == report.budget_bytes
        assert job.peak_bytes() <= 1.05 * budget
        kept.append(num_kept(report))
        plans.append(report.plan)
    assert kept[0] < kept[1] < kept[2] == 5
    return plans


def test_more_memory_recomputes_less_and_every_plan_fits_on_all_ranks():
    first, second = run(2, _check_fits)
    assert first == second


def _check_longer_batch():
    budget = smallest_budget() + 12 * 2**20
    job = Job(memory_budget=budget)
    before = job.steps(4)
    after = job.steps(1, length=128 if dist.get_rank() else 64)
    assert num_kept(after) < num_kept(before)
    assert job.peak_bytes(length=128) <= 1.05 * budget
    with pytest.raises(twinshard.TwinshardError, match="No plan fits"):
        job.steps(1, length=6400 if dist.get_rank() else 64)
    job.steps(1)
    return after.plan


def test_a_longer_batch_on_one_rank_gets_a_leaner_plan_before_it_runs():
    first, second = run(2, _check_longer_batch)
    assert first == second


def _check_pinned(path):
    plan = Job(3, memory_budget="8GiB").steps(3).plan
    assert any(block.reduce == "once" for block in plan.blocks)
    plan.save(path / f"{dist.get_rank()}.json")
    assert Job(plan=path / f"{dist.get_rank()}.json").steps(1).plan == plan


def test_a_plan_can_be_saved_and_pinned(tmp_path):
    run(2, _check_pinned, tmp_path)


def _check_parity(name):
    case = getattr(loops, name)()
    case.num_steps = 3
    assert_parity(case, memory_budget="auto")


@pytest.mark.parametrize(
    "name",
    [
        "accumulation",
        "blocks_repeated_and_skipped",
        "evaluation_first_and_between",
        "forwards_and_backwards_in_any_order",
        "freezing_and_unfreezing",
        "gradient_penalty",
        "out_of_memory_then_retry",
        "submodules_called_without_the_root",
    ],
)
def test_measuring_and_changing_plans_changes_no_result(name):
    run(2, _check_parity, name)


def _check_no_blocks():
    model = twinshard.shard(nn.Linear(4, 4), memory_budget="auto")
    for _ in range(4):
        model(torch.ones(2, 4, device=DEVICE)).sum().backward()
        model.zero_grad()
    assert twinshard.report(model).predicted_peak_bytes > 0


def test_a_model_without_blocks():
    run(2, _check_no_blocks)
