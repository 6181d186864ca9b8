"""What NCCL needs of the collective link: connections made before the first step, and calls that it accepts."""

import weakref
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import twinshard
from tests.parity import engine_of, sharded, tokens
from tests.pool import DEVICE, run
from twinshard import _torch
from twinshard.comm import links, transport
from twinshard.comm.streams import finish
from twinshard.plan.choices import BlockPlan, Plan
from twinshard.plan.schedule import AllReduce, advance

BF16 = {"param_dtype": torch.bfloat16}
HOST_LOCAL = Plan((BlockPlan(weights="host-local"),) * 5)


@contextmanager
def recorded_collectives():
    """Yield the list of (collective, ranks, sizes) that the collective link runs, in groups that are not yet warm."""
    seen, members, connect = [], {}, links.Link._connect

    def noting(link, group, ranks):  # torch does not list our subgroups, so it cannot say who is in them
        connect(link, group, ranks)
        members[link._group] = tuple(dist.get_process_group_ranks(group)[rank] for rank in ranks)

    def spy(owner, name):
        function = getattr(owner, name)

        def record(*args, **kwargs):
            (group,) = (each for each in (*args, *kwargs.values()) if isinstance(each, dist.ProcessGroup))
            wholes = args[1 + (name == "reduce_scatter_grouped")] if owner is links else args[:1]
            seen.append((name, members[group], [whole.nbytes for whole in wholes]))
            return function(*args, **kwargs)

        return mock.patch.object(owner, name, record)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(transport, "link_type", return_value=links.Link))
        stack.enter_context(mock.patch.object(links.Link, "_connect", noting))
        stack.enter_context(mock.patch.object(links, "_warm", weakref.WeakKeyDictionary()))
        for owner, name in [(links, "all_gather_grouped"), (links, "reduce_scatter_grouped")]:
            stack.enter_context(spy(owner, name))
        for name in ("all_to_all_single", "all_reduce"):
            stack.enter_context(spy(dist, name))
        yield seen


def _check_warm_up(options, has_replicas):
    if has_replicas:
        options = {**options, "mesh": init_device_mesh(DEVICE, (2, 2))}
    with recorded_collectives() as seen:
        model = sharded(**options)
        warmed = list(seen)
        sharded(**options)
        assert seen == warmed
        seen.clear()
        model(tokens()).backward()
    seen, warmed = ([(name, ranks) for name, ranks, _ in each] for each in (seen, warmed))
    assert set(seen) <= set(warmed)
    # An all-to-all's connections are the costly ones, so none is made in vain.
    assert {each for each in warmed if each[0] == "all_to_all_single"} <= set(seen)
    return [name for name, _ in warmed]


@pytest.mark.parametrize(
    ("options", "has_replicas"),
    [
        ({}, False),
        (BF16, False),
        (BF16, True),
        ({**BF16, "ranks_per_host": 2, "plan": HOST_LOCAL}, False),
        ({"reduce_dtype": torch.bfloat16, "ranks_per_host": 2, "route": "two-level"}, False),
    ],
    ids=["fp32", "bf16", "replicas", "host-local", "bf16 partial sums"],
)
def test_a_step_uses_only_collectives_that_were_warmed_up_once_and_in_one_order(options, has_replicas):
    first, *others = run(4, _check_warm_up, options, has_replicas)
    assert all(other == first for other in others)


def _check_frozen():
    with recorded_collectives() as seen:
        model = torch.nn.Linear(4, 4, dtype=torch.bfloat16).requires_grad_(False)
        twinshard.shard(model, memory_budget="auto")
    assert {name for name, _, _ in seen} == {"all_gather_grouped", "reduce_scatter_grouped"}


def test_a_budget_warms_up_and_a_frozen_model_connects_no_all_to_all():
    run(2, _check_frozen)


def _check_what_nccl_refuses():
    link = links.Link(dist.group.WORLD, range(2))
    segment = torch.tensor([[1 + 2j], [3 + 4j]], device=DEVICE) * (dist.get_rank() + 1)
    total = segment.new_empty(1)
    with mock.patch.object(_torch, "_run", wraps=_torch._run) as collective:
        finish(link.reduce_scatter([segment], [total], total[:0], 0))
    assert not any(tensor.is_complex() for tensors in collective.call_args.args[2:] for tensor in tensors)
    finish(link.all_gather([], 0))
    return total.item()


def test_complex_gradients_travel_as_real_numbers_and_an_empty_group_sends_nothing():
    assert run(2, _check_what_nccl_refuses) == [3 + 6j, 9 + 12j]


class WithEmptyRoot(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.empty = torch.nn.Parameter(torch.zeros(0, 3))
        self.block = torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.block(x).sum() + self.empty.sum()


def _check_empty_group(options):
    with mock.patch.object(transport, "link_type", return_value=links.Link):
        model = twinshard.shard(WithEmptyRoot(), blocks=[torch.nn.Linear], **options)
    model(torch.ones(2, 4, device=DEVICE)).backward()
    assert model.empty.grad.shape == (0, 3)
    assert model.block.bias.grad.full_tensor().tolist() == [2] * 4


@pytest.mark.parametrize("options", [{}, {"route": "two-level", "ranks_per_host": 2}], ids=["grouped", "two-level"])
def test_a_group_of_empty_parameters_trains(options):
    run(4, _check_empty_group, options)


def _check_average_follows_compute():
    engine = engine_of(sharded(mesh=init_device_mesh(DEVICE, (2, 1))))
    stream, (_, (operation,)) = engine.transport.streams["network"], advance(engine.executor.state, AllReduce(0))
    gradient = torch.full((3,), float(dist.get_rank()), device=DEVICE)
    engine.transport.scratch("mean", gradient.nbytes)
    with mock.patch.dict(engine.transport.streams, network=(spy := mock.Mock(wraps=stream))):
        stream.wait(engine.transport.all_reduce("test", [gradient], torch.float32, operation))
    assert [name for name, _, _ in spy.mock_calls][:2] == ["follow_compute", "submit"]
    assert gradient.tolist() == [0.5] * 3


def test_the_replicas_all_reduce_waits_for_gradients_that_compute_has_only_queued():
    run(2, _check_average_follows_compute)


def _check_frugal_buffer():
    model = sharded(plan=Plan((BlockPlan(),) * 5, frugal=True))
    engine = engine_of(model)
    stream, take, wait, outer, alive = (
        engine.transport.streams["fabric"],
        engine.pool.take,
        engine.transport.wait,
        [],
        [],
    )

    def taking(resource, *args):
        view = take(resource, *args)
        if resource.kind == "outer":
            assert not any(call.args[0] is view.memory for call in share.mock_calls)
            outer.append(weakref.ref(view.memory))
        return view

    def waiting(*args):
        wait(*args)
        alive.extend(memory() is not None for memory in outer[:1])

    with (
        mock.patch.object(stream, "share", wraps=stream.share) as share,
        mock.patch.object(engine.pool, "take", taking),
        mock.patch.object(engine.transport, "wait", waiting),
    ):
        model(tokens()).backward()
    assert alive[0] and not alive[-1]


def test_the_heads_temporary_buffer_lives_until_compute_has_waited_and_needs_no_record_stream():
    run(2, _check_frugal_buffer)
