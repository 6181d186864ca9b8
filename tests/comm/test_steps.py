"""The simulator prices exactly the collectives that a real step runs, and the counters and the scratch agree."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.comm.test_routes import Even
from tests.comm.test_warm_up import BF16, HOST_LOCAL, recorded_collectives
from tests.parity import engine_of, over, sharded, tokens
from tests.pool import DEVICE, run
from twinshard.plan.buffers import split_scratch
from twinshard.plan.hardware import GPUS
from twinshard.plan.network import Cluster, Cost
from twinshard.plan.simulator import simulate
from twinshard.plan.workload import Workload
from twinshard.tuning.dry_run import GroupShapes
from twinshard.tuning.traffic import Sharding, Traffic

# For each call to the backend: the kind of transfer that makes it, and how the network model sees it.
CALLS = {
    "all_gather_grouped": ("gather", "ring"),
    "reduce_scatter_grouped": ("reduce", "ring"),
    "all_to_all_single": ("reduce", "all-to-all"),
    "all_reduce": ("average", "tree"),
}


@dataclass(frozen=True, kw_only=True)
class Counting(Cluster):
    """Its seconds are the count or the bytes of one sort of operation, so that the simulator adds those up."""

    chosen: tuple = ()
    counts_bytes: bool = False
    sorts: set = field(default_factory=set)

    def cost(self, pattern, size_bytes, num_ranks, num_hosts):
        self.sorts.add(sort := (pattern, num_ranks, num_hosts))
        return Cost((sort == self.chosen) * (size_bytes if self.counts_bytes else 1), 0)


def _price(engine, options, cluster, **changes):
    hardware = replace(GPUS["a100"], memory_bytes_per_second=math.inf, kernel_seconds=0, cluster=cluster, **changes)
    names = options.keys() & {"route", "reduce_dtype", "gather_dtype"}
    sharding = Sharding(
        num_ranks=4, num_replicas=engine.transport.num_replicas, **{name: options[name] for name in names}
    )
    traffic = Traffic(hardware, sharding, options.get("param_dtype", torch.float32), accumulates=False)
    groups = [GroupShapes(each.name, each.kind, tuple(param.shape for param in each.params)) for each in engine.groups]
    costs = tuple(replace(traffic.cost(group), backward_seconds=1) for group in groups)
    return traffic, Workload(groups=costs, topology=traffic.route.topology)


def _simulated(engine, options, cluster):
    totals = defaultdict(lambda: [0, 0])
    _price(engine, options, cluster)
    for sort in list(cluster.sorts):
        for counts_bytes in (False, True):
            _, workload = _price(engine, options, replace(cluster, chosen=sort, counts_bytes=counts_bytes))
            for span in simulate(workload, engine.plan).spans:
                if span.stream != "compute":
                    totals[span.kind.replace("regather", "gather").removeprefix("local_"), *sort][counts_bytes] += (
                        span[4] - span[3]
                    )
    return {key: [round(each) for each in total] for key, total in totals.items() if round(total[0])}


def _train(model, before_last_step=int):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        before = before_last_step()
        model(tokens()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return before


def _compare(options, has_replicas):
    cluster = Counting(ranks_per_host=options["ranks_per_host"])
    with recorded_collectives() as seen:
        model = sharded(Even(), **options, **{"mesh": init_device_mesh(DEVICE, (2, 2))} if has_replicas else {})
        engine = engine_of(model)
        transport = engine.transport
        _, sent_bytes = _train(model, lambda: (seen.clear(), transport.wire_bytes))
    real, sent = defaultdict(lambda: [0, 0]), Counter()
    for name, ranks, sizes in seen:
        total = real[*CALLS[name], len(ranks), cluster.count_hosts(ranks)]
        total[:] = total[0] + len(sizes), total[1] + sum(sizes)
        sent[name] += sum(sizes) * (len(ranks) - 1) * (1 + (name == "all_reduce")) // len(ranks)
    assert transport.wire_bytes - sent_bytes == sent.total()
    if dist.get_rank() == 0:  # which the simulator stands for
        assert _simulated(engine, options, cluster) == real
        assert _price(engine, options, cluster)[0].scratch.total() == transport.scratch_bytes


CASES = {
    "flat": {"ranks_per_host": 4, "route": "flat"},
    "grouped": {"ranks_per_host": 4, "route": "grouped", **BF16},
    "two-level": {"ranks_per_host": 2, "route": "two-level", **BF16},
    "two-level in fp32": {"ranks_per_host": 2, "route": "two-level", "reduce_dtype": torch.bfloat16},
    "host-local": {"ranks_per_host": 2, "plan": HOST_LOCAL},
    "bf16 partial sums": {"ranks_per_host": 2, "reduce_dtype": torch.bfloat16},
    "fp8": {"ranks_per_host": 2, "gather_dtype": torch.float8_e4m3fn, "plan": HOST_LOCAL, **BF16},
    "replicas": {"ranks_per_host": 2, "route": "grouped", **BF16},
}


@pytest.mark.parametrize("name", CASES)
def test_the_simulators_operations_and_bytes_are_those_of_a_real_step(name):
    run(4, _compare, CASES[name], name == "replicas")


def _compare_lanes():
    options = {"ranks_per_host": 1, "route": "grouped", **BF16}
    with over("sockets"):
        _train(model := sharded(Even(), **options))
    traffic, _ = _price(engine_of(model), options, Cluster(ranks_per_host=1), uses_gloo=True)
    return split_scratch(traffic.scratch), engine_of(model).transport.split_scratch()


@pytest.mark.skipif(DEVICE != "cpu", reason="NCCL's transfers do not overlap")
def test_the_simulator_gives_each_of_gloos_lanes_its_scratch():
    (fixed_bytes, lane_bytes), (real_fixed_bytes, real_lane_bytes) = run(4, _compare_lanes)[0]
    assert lane_bytes == real_lane_bytes > 0
    assert real_fixed_bytes <= fixed_bytes <= real_fixed_bytes + lane_bytes
