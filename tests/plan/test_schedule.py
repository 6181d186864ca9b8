import random

import pytest

from tests.plan.verifier import first_fault
from twinshard.plan.operations import Topology
from twinshard.plan.order import BlockOrder
from twinshard.plan.schedule import AllReduce, Drop, Finish, ReduceScatter, State, Unshard, Verify, WriteGrads, advance

BLOCKS = range(1, 7)
TWO_LEVELS = Topology(two_levels=True)


class Run:
    def __init__(self, **state):
        self.state, self.steps = State(**state), []

    def __call__(self, trigger):
        self.state, operations = advance(self.state, trigger)
        self.steps.append((trigger, operations))
        return operations

    def transfers(self, kind):
        return [operation for _, operations in self.steps for operation in operations if operation.kind == kind]


def plain_step(run):
    order, root = BlockOrder(BLOCKS), frozenset({0})
    run(Drop(frozenset({0, *BLOCKS})))
    run(Unshard((0,), order.upcoming(backward=False)))
    for block in BLOCKS:
        order.visit(block, backward=False)
        run(Unshard((block,), order.upcoming(backward=False), root))
    for block in reversed(BLOCKS):
        order.visit(block, backward=True)
        run(Unshard((block,), order.upcoming(backward=True), root))
        run(ReduceScatter(block, run(WriteGrads(block))[0].buffer))
    run(Finish())
    return run


def random_run(seed, topology):
    lots = random.Random(seed)

    def some(groups, most):
        return lots.sample(sorted(groups), lots.randint(0, min(most, len(groups))))

    run, in_use = (
        Run(topology=topology, resident=frozenset(some(BLOCKS, 2)), host_local=frozenset(some(BLOCKS, 3))),
        set(),
    )
    for _ in range(60):
        group, draw = lots.choice(BLOCKS), lots.random()
        if draw < 0.55:
            pinned = frozenset(some(in_use, 3))
            run(Unshard((group,), tuple(some(BLOCKS, 4)), pinned))
            in_use = pinned | {group}
        elif draw < 0.62:
            run(Verify())
        elif draw < 0.85:
            run(
                ReduceScatter(
                    group,
                    run(WriteGrads(group, lots.choice(["next", "bucket", "outer", "sum"]), lots.randrange(3)))[
                        0
                    ].buffer,
                )
            )
            if topology.has_replicas:
                run(AllReduce(group))
        else:
            run(Finish())
            run(Drop(frozenset(some(set(BLOCKS) - in_use, 6))))
    run(Finish())
    return run


def test_alternate_blocks_use_alternate_buffers_and_the_last_two_are_not_gathered_again():
    gathers = plain_step(Run(resident=frozenset({0}))).transfers("gather")
    assert [operation.group for operation in gathers] == [0, 1, 2, 3, 4, 5, 6, 4, 3, 2, 1]
    assert all(operation.buffer == ("gather", (operation.group - 1) % 2, 0) for operation in gathers[1:])


def test_each_gather_is_issued_before_the_block_ahead_of_it_runs():
    run = plain_step(Run(resident=frozenset({0})))
    for trigger, operations in run.steps[2:]:
        if isinstance(trigger, Unshard):
            assert all(operation.group != trigger.groups[0] for operation in operations if operation.is_transfer)


def test_host_local_copies_serve_the_second_gather():
    run = plain_step(plain_step(Run(topology=TWO_LEVELS, resident=frozenset({0}), host_local=frozenset(BLOCKS))))
    assert [operation.group for operation in run.transfers("gather")] == [0, *BLOCKS] * 2
    assert [operation.group for operation in run.transfers("regather")] == [0, *BLOCKS, 4, 3, 2, 1] * 2
    # Backward's all-gathers stay on the fabric, and wait for no reduce-scatter between the hosts.
    assert not any(wait.stream == "network" for operation in run.transfers("regather")[-4:] for wait in operation.waits)


def test_one_block_crosses_the_network_while_the_one_before_crosses_the_fabric():
    run = plain_step(Run(topology=TWO_LEVELS, resident=frozenset({0})))
    for trigger, operations in run.steps[3:6]:
        (block,) = trigger.groups
        transfers = [(each.access.stream, each.group) for each in operations if each.is_transfer]
        assert transfers == [("fabric", block + 1), ("network", block + 2)]


def test_groups_in_use_spill_rather_than_evict():
    run = Run()
    for group in (1, 2, 3):
        run(Unshard((group,), (4,), frozenset(range(1, group))))
    assert len({run.state.buffer_of(group) for group in (1, 2, 3)} - {None}) == 3


@pytest.mark.parametrize(
    "topology",
    [Topology(), TWO_LEVELS, Topology("fabric", has_replicas=True), Topology("network", True, True)],
    ids=str,
)
def test_any_triggers_are_ordered_safely(topology):
    for seed in range(150):
        assert first_fault(random_run(seed, topology).steps) is None, seed


def test_removing_any_wait_from_a_step_is_caught():
    steps = plain_step(plain_step(Run(resident=frozenset({0})))).steps
    assert first_fault(steps) is None
    waits = [(i, j) for i, (_, operations) in enumerate(steps) for j, op in enumerate(operations) if op.waits]
    assert len(waits) > 50
    for i, j in waits:
        trigger, operations = steps[i]
        weakened = (*operations[:j], operations[j]._replace(waits=()), *operations[j + 1 :])
        assert first_fault([*steps[:i], (trigger, weakened)]) is not None, f"{operations[j]} needs no wait"


def test_the_order_of_the_last_pass_is_predicted():
    order = BlockOrder([1, 2, 3])
    for block in (3, 1, None):
        order.visit(block, backward=False)
    assert order.upcoming(backward=False) == (3, 1)
    assert order.upcoming(backward=True) == (3, 2, 1)
