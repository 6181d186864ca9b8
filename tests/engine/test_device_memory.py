"""The budget covers the whole card, whoever else is on it. The device's figures are made up, the rest is real."""

from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import twinshard
from tests.engine.test_budget import Job, num_kept
from tests.parity import engine_of, sharded
from tests.pool import DEVICE, run
from twinshard.plan.sizes import OVERHEAD
from twinshard.tuning import device

GIB, MIB = 2**30, 2**20
EXPECTED = 768 * MIB + 2 * 448 * MIB  # the context, one ring and one peer


def pretend(*, uuid=None, overhead=GIB, others=0, reserved=lambda rank: 0, ranks_on_card=None, limit=80 * GIB):
    """An 80 GiB card. `others` is what other processes hold."""

    def read(_):
        rank = dist.get_rank()
        used = others + sum(overhead + reserved(each) for each in ranks_on_card or [rank])
        return device.MemoryStats(uuid or f"card {rank}", 80 * GIB, 80 * GIB - used, reserved(rank), 0, 0, limit)

    return mock.patch.object(device, "read_device", read)


def survey(budget, mesh=None, **figures):
    engine = engine_of(sharded(mesh=mesh))
    with pretend(**figures):
        return device.DeviceMemory(engine.transport, engine.options.mesh).budget_and_overhead(budget)


def _check_surveys():
    def cached(rank):
        return (10 + 20 * rank) * GIB

    assert survey("auto", reserved=cached) == (72 * GIB, GIB)
    assert survey("70GiB", overhead=3 * GIB, reserved=cached) == (70 * GIB, 3 * GIB)
    assert survey("1TiB") == (80 * GIB, GIB)
    assert survey("auto", limit=19 * GIB) == (18 * GIB, GIB)

    # Another process's memory is not charged to this rank, and is not planned with either.
    assert survey("10GiB", others=50 * GIB) == (10 * GIB, EXPECTED)
    assert survey(0.25, others=50 * GIB) == (20 * GIB, EXPECTED)
    assert survey("70GiB", others=50 * GIB) == (29 * GIB + EXPECTED, EXPECTED)
    assert survey("auto", others=50 * GIB) == (int(0.9 * (29 * GIB + EXPECTED)), EXPECTED)

    # Ranks on one card get equal shares, however much each has cached so far.
    together = {"uuid": "one", "ranks_on_card": [0, 1], "reserved": cached}
    assert survey("auto", **together) == (36 * GIB, GIB)
    assert survey("70GiB", **together) == (40 * GIB, GIB)
    assert survey("auto", init_device_mesh(DEVICE, (2, 1)), **together) == (36 * GIB, GIB)


def test_a_rank_gets_its_share_of_the_card_and_is_charged_its_own_overhead():
    run(2, _check_surveys)


def _check_plans():
    def report_with(budget, **figures):
        with pretend():
            job = Job(memory_budget=budget)
        with pretend(**figures):  # which changed after the model was sharded
            return job.steps(3), engine_of(job.model).observer.workload

    roomy, workload = report_with(2 * GIB)
    assert workload.fixed_bytes[OVERHEAD] == GIB < roomy.predicted_peak_bytes
    assert num_kept(roomy) == 5

    # The worst rank decides. It has half of the room for activations and buffers that the fastest plan takes.
    fixed_bytes = sum(workload.fixed_bytes.values())
    overhead = 3 * GIB - (roomy.predicted_peak_bytes + fixed_bytes) // 2
    tight, workload = report_with(2 * GIB, overhead=overhead if dist.get_rank() else GIB)
    assert workload.fixed_bytes[OVERHEAD] == overhead
    assert num_kept(tight) < 5 and tight.predicted_peak_bytes <= 2 * GIB

    crowded, _ = report_with("auto", others=70 * GIB * dist.get_rank())
    assert crowded.budget_bytes == int(0.9 * (9 * GIB + EXPECTED))
    with pytest.raises(twinshard.TwinshardError, match=r"No plan fits in 1.0 GiB.*CUDA and NCCL 1.0 GiB"):
        report_with(GIB)
    return tight.plan


def test_what_nccl_holds_leaves_less_for_the_plan_on_all_ranks():
    first, second = run(2, _check_plans)
    assert first == second
