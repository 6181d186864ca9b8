"""The budget holds on every step, whatever changes after the plan was made."""

import copy
import gc
import math
import random
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import twinshard
from tests.engine.test_budget import Wide
from tests.parity import Case, assert_parity, engine_of, no_sync
from tests.pool import DEVICE, run
from twinshard.plan import planner
from twinshard.plan.choices import BlockPlan, Plan
from twinshard.tuning import budget as tuning
from twinshard.tuning.batches import BatchSize, inputs_of

MIB, WIDTH = 2**20, 16


@dataclass(slots=True)
class Sample:
    features: torch.Tensor


class Layer(nn.Module):
    """Its activations have a term in the rows alone, one in the tokens, and one in the square of the length."""

    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        y = torch.cat([x, x.new_ones(len(x), 4, WIDTH)], dim=1)
        y = (y @ y.mT).softmax(-1) @ y
        return x + self.down(self.up(y).tanh())[:, :-4]


class Model(nn.Module):
    def __init__(self, hidden, tower, last):
        super().__init__()
        self.tower = nn.ModuleList(Layer(hidden) for _ in range(tower))
        self.layers = nn.ModuleList(Layer(size) for size in [hidden] * 7 + [last or hidden])
        self.skipped = ()

    def forward(self, batch):
        x = batch["text"][0].features
        for layer in self.tower if "image" in batch else ():
            batch = {"image": layer(batch["image"])}
        x = x + batch["image"].mean() if "image" in batch else x
        for number, layer in enumerate(self.layers):
            x = x if number in self.skipped else layer(x)
        return x.square().mean()


def num_kept(report):
    return sum(block.recompute != "all" for block in report.plan.blocks)


class Loop:
    """Each `step` checks the most that the allocator had handed out, and counts the tuner's work."""

    def __init__(self, budget, hidden=512, tower=0, last=None, **options):
        torch.manual_seed(0)
        self.model = twinshard.shard(Model(hidden, tower, last), memory_budget=budget, **options)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.budget, self.num_plans, self.num_measured = budget, 0, 0

    def loss(self, shape, image=None):
        batch = {"text": [Sample(torch.ones(*shape, WIDTH, device=DEVICE))]}
        return self.model(batch | ({"image": torch.ones(*image, WIDTH, device=DEVICE)} if image else {}))

    def step(self, *shapes, update=True, check=True, **inputs):
        def work():
            for number, shape in enumerate(shapes, 1):
                with no_sync(self.model, number < len(shapes)):
                    self.loss(shape, **inputs).backward()
            if update:
                self.optimizer.step()
            self.model.zero_grad()

        with (
            mock.patch.object(tuning, "choose_plan", wraps=tuning.choose_plan) as plans,
            mock.patch.object(tuning, "StepProfiler", wraps=tuning.StepProfiler) as measured,
            mock.patch.object(planner, "_POLISH_BLOCK_VISITS", 0),  # It would take most of these tests' time.
        ):
            self.check(work) if check else work()
        self.num_plans, self.num_measured = self.num_plans + plans.call_count, self.num_measured + measured.call_count
        return twinshard.report(self.model)

    def settle(self, *shapes, **keywords):
        return [self.step(*shapes, check=False, **keywords) for _ in range(3)][-1]

    def held_bytes(self):
        held = twinshard.report(self.model).memory_bytes
        if self.optimizer in engine_of(self.model).optimizers:
            return sum(held.values())
        states = [value for state in self.optimizer.state.values() for value in state.values() if value.ndim]
        return sum(held.values()) + sum(value.to_local().nbytes for value in states)

    def check(self, work):
        """The profiler misses the release of what was allocated before it began, so read what is held as it goes."""
        tuner, peaks = engine_of(self.model).observer, []
        marks = [self.held_bytes()]

        def marked(method):
            def call(*args):
                method(*args)
                engine = engine_of(self.model)
                if engine.next_plan is not None:
                    engine.adopt(engine.next_plan)
                if not tuner._loop.has_waiting_graphs:
                    with torch.profiler.record_function("mark"):
                        marks.append(self.held_bytes())

            return call

        with (
            mock.patch.object(tuner, "forward_begins", marked(tuner.forward_begins)),
            mock.patch.object(tuner, "optimizer_steps", marked(tuner.optimizer_steps)),
            torch.autograd.profiler.profile(profile_memory=True) as profile,
        ):
            work()
        levels = iter(marks)
        level = next(levels)
        for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
            if event.name() == "mark":
                level = next(levels)
            elif event.name() == "[memory]" and event.device_type().name.lower() == DEVICE:
                level += event.nbytes()
            peaks.append(level)
        assert max(peaks) <= 1.05 * self.budget, f"{max(peaks) / self.budget:.2f} of the budget"


@pytest.mark.parametrize("seed", range(3))
def test_no_sum_of_products_outgrows_the_bound(seed):
    rng = random.Random(seed)

    def size(shape):
        return BatchSize.of([("x", shape)])

    for _ in range(300):
        terms = [(rng.random() ** 8, rng.randrange(3), rng.randrange(3)) for _ in range(3)]
        *measured, new = shapes = [(rng.randint(1, 64), rng.randint(1, 512)) for _ in range(4)]
        *known, needed = (sum(c * rows**a * length**b for c, a, b in terms) for rows, length in shapes)
        assert needed <= size(new).growth([size(shape) for shape in measured]) * max(known) * (1 + 1e-6)
    assert size((48, 170)).growth([size((64, 128)), size((32, 256))]) == 1
    assert size((48, 170)).growth([size((32, 256))]) == pytest.approx(1.5**2)


def test_inputs_are_found_wherever_they_are():
    class Plain:
        def __init__(self):
            self.x, self.cycle, self.module = torch.ones(2, 5), self, nn.Linear(9, 9)

    images = [torch.ones(3, 4, 4), torch.ones(3, 2, 8), torch.ones(0, 4, 4)]
    found = inputs_of(((Sample(torch.ones(7)), 3), {"a": {"b": (Plain(),)}, "images": images, "ids": [[1, 2, 3]]}))
    assert [shape for _, shape in found] == [(7,), (2, 5), (3, 4, 4), (3, 2, 8), (3,)]
    assert (2, 96, 3, 4, 8) in dict(BatchSize.of(found).sizes).values()
    deep = []
    for _ in range(5000):
        deep = [deep]
    assert inputs_of(((deep,), {})) == []
    assert BatchSize.of(found).growth([BatchSize.of([("other", (9, 9))])]) == math.inf


def _check_sequence(shapes):
    loop = Loop(8 * MIB)
    reports = [loop.step(shape, check=number > 1) for number, shape in enumerate(shapes)]
    assert 0 < num_kept(reports[-1]) < 8


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 160), (2, 8), (2, 8), (2, 160)],
        [(2, 8), (2, 8), (2, 8), (2, 160), (2, 160)],
        [(16, 24)] * 3 + [(1, 30), (16, 24)],
        [(4, 64)] * 3 + [(84, 3), (84, 3)],  # The same tokens in more rows,
        [(16, 20)] * 3 + [(1, 300), (1, 300)],  # and in fewer.
    ],
    ids=str,
)
def test_shapes_in_any_order(shapes):
    run(2, _check_sequence, shapes)


def _check_random_shapes(seed, num_replicas):
    rng = random.Random(10 * seed + dist.get_rank())
    loop = Loop(8 * MIB, mesh=init_device_mesh(DEVICE, (num_replicas, 2 // num_replicas)))
    for step in range(14):
        lengths = [rng.randint(2, 30 + 10 * step) for _ in range(1 + (step % 5 == 4))]
        report = loop.step(*((rng.randint(1, 350 // (length + 4)), length) for length in lengths))
    return report.plan


@pytest.mark.parametrize(("seed", "num_replicas"), [(0, 1), (1, 2)])
def test_random_shapes_on_each_rank(seed, num_replicas):
    first, second = run(2, _check_random_shapes, seed, num_replicas)
    assert first == second


def _check_dynamic_padding():
    rng, loop = random.Random(dist.get_rank()), Loop(8 * MIB)
    for _ in range(40):
        report = loop.step((2, rng.randint(8, 128)), check=False)
    assert loop.num_measured <= 7 and loop.num_plans <= 6
    assert num_kept(report) >= num_kept(Loop(8 * MIB).settle((2, 128))) - 1

    loop = Loop(64 * MIB)  # With room for the upper bound, a growing length never brings recomputation.
    assert {num_kept(loop.step((2, length), check=False)) for length in range(60, 100)} == {0, 8}
    assert num_kept(loop.step((2, 110), check=False)) == 8 and loop.num_measured <= 12


def test_dynamic_padding_settles_on_a_fast_plan():
    run(2, _check_dynamic_padding)


def _check_steady_step():
    loop = Loop(8 * MIB)
    loop.settle((2, 64))
    tuner = engine_of(loop.model).observer
    with (
        mock.patch.object(tuner, "_anywhere", wraps=tuner._anywhere) as agreements,
        mock.patch.object(tuner, "_combined") as exchanges,
    ):
        loop.step((2, 64), check=False)
        loop.step((1, 20), check=False)
    assert (agreements.call_count, exchanges.call_count, loop.num_plans, loop.num_measured) == (2, 0, 1, 2)


def test_a_steady_step_has_one_agreement_and_nothing_more():
    run(2, _check_steady_step)


def _check_skipped_blocks():
    loop = Loop(8 * MIB, tower=6)
    assert num_kept(loop.settle((2, 96))) >= 6
    for image in ((8, 40), None, (8, 40)):
        loop.step((2, 96), image=image)

    loop = Loop(8 * MIB)  # Here the inputs give no warning.
    loop.model.skipped = range(2, 6)
    loop.settle((2, 160))
    for loop.model.skipped in ((), range(2, 6), (), ()):
        loop.step((2, 160))
    blocks = engine_of(loop.model).observer.workload.blocks
    assert loop.num_measured == 3 and all(block.replay_seconds for block in blocks)
    assert len({block.activation_bytes for block in blocks[1:]}) == 1

    loop = Loop(8 * MIB, last=1024)  # This one is larger than any that ran.
    loop.model.skipped = [7]
    loop.settle((2, 160))
    loop.model.skipped = ()
    loop.step((2, 160))

    loop = Loop(8 * MIB)  # These blocks are measured only on a short batch.
    loop.settle((2, 16))
    loop.model.skipped = range(2, 8)
    loop.settle((2, 160))
    loop.model.skipped = ()
    loop.step((2, 160))

    loop = Loop(8 * MIB, tower=6)  # Only one rank runs the tower while it is measured, and then the other.
    loop.settle((2, 96), image=(8, 40) if dist.get_rank() else None)
    loop.step((2, 96), image=None if dist.get_rank() else (8, 40))
    assert loop.num_measured == 2


def test_blocks_that_did_not_run_while_the_model_was_measured():
    run(2, _check_skipped_blocks)


def _heavy(budget=26 * MIB):
    """Its weights and optimizer state outweigh its activations."""
    return Loop(budget, hidden=8192)


def _check_late_state(how):
    loop = _heavy()
    if how == "unfrozen":
        loop.model.layers[:6].requires_grad_(False)
    loop.settle((1, 20), update=how not in ("skipped", "loaded"))
    loop.model.requires_grad_(True)
    if how == "loaded":
        other = _heavy()
        other.step((1, 12), check=False)
        loop.optimizer.load_state_dict(copy.deepcopy(other.optimizer.state_dict()))
    if how == "second optimizer":
        kept, loop.optimizer = loop.optimizer, torch.optim.SGD(loop.model.parameters(), momentum=0.9)
    gc.collect()
    reports = [loop.step((1, 20)) for _ in range(3)]
    assert reports[-1].memory_bytes["optimizer state"] > 8 * MIB * (1.5 if how == "second optimizer" and kept else 1)
    assert reports[-1].plan != Plan((BlockPlan("all"),) * 8, frugal=True)


@pytest.mark.parametrize("how", ["skipped", "loaded", "unfrozen", "second optimizer"])
def test_optimizer_state_that_appears_late(how):
    run(2, _check_late_state, how)


def _check_accumulation():
    loop = _heavy(36 * MIB)
    loop.settle((1, 12))
    for _ in range(2):
        report = loop.step((1, 12), (1, 12), (1, 12))
    assert any(block.reduce == "once" for block in report.plan.blocks)
    assert loop.step((1, 12), (1, 110), (1, 12)).memory_bytes["held gradients"] == 0
    loop.step((1, 12), (1, 110), (1, 12))


def test_accumulation_that_begins_later_and_a_larger_micro_batch_within_it():
    run(2, _check_accumulation)


class _GrowingMicroBatch(Wide):
    num_steps = 5

    def backward(self, model, step):
        for number, length in enumerate((6, 60 if step == 3 else 6, 6)):
            with no_sync(model, number < 2):
                loss = model(self.tokens(length))
                loss.backward()
        return loss


def _check_flush():
    with mock.patch.object(tuning, "_flush_local_sums", wraps=tuning._flush_local_sums) as flush:
        assert_parity(_GrowingMicroBatch(), memory_budget=32 * MIB)
    assert flush.call_count == 1


def test_a_change_of_plan_keeps_what_no_sync_held_back():
    run(2, _check_flush)


def _check_two_forwards():
    def step(second):
        (loop.loss((2, 64)) + loop.loss(second)).backward()
        loop.optimizer.step()
        loop.model.zero_grad()

    loop = Loop(8 * MIB)
    for second in [(2, 8)] * 3 + [(2, 64)]:
        step(second)
    with mock.patch.object(tuning, "StepProfiler") as measured:
        loop.check(lambda: step((2, 64)))
    assert not measured.called


def test_two_forward_passes_before_one_backward():
    run(2, _check_two_forwards)


def _check_evaluation():
    loop = _heavy()
    plan = loop.settle((1, 4)).plan
    assert any(block.weights == "resident" for block in plan.blocks)
    with torch.no_grad():
        loop.loss((1, 4))
        assert twinshard.report(loop.model).plan == plan
        loop.check(lambda: loop.loss((1, 160) if dist.get_rank() else (1, 4)))
    assert loop.step((1, 4)).plan == plan and (loop.num_plans, loop.num_measured) == (1, 2)


def test_a_large_evaluation_gets_the_memory_of_the_plan_and_gives_it_back():
    run(2, _check_evaluation)


def _check_autocast():
    loop = Loop(26 * MIB, hidden=8192)
    with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
        for length in (1, 1, 1, 12):  # Autocast's copies of the weights are saved, and do not grow with the batch.
            loop.step((1, length), check=length > 1)


def test_a_batch_that_fits_is_not_refused():
    run(2, _check_autocast)


class _Growing(Case):
    num_steps = 5

    def backward(self, model, step):
        loss = model(self.tokens(4 + 3 * step * dist.get_rank()))
        loss.backward()
        return loss


def test_growing_batches_change_no_result():
    run(2, _check_growing)


def _check_growing():
    assert_parity(_Growing(), memory_budget="auto")
