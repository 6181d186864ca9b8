"""No write to a shard or a gathered copy goes unseen, whichever kernel makes it and whatever interrupts a pass."""

import ctypes
import itertools
import sys
import threading
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import register_fsdp_forward_method

import twinshard
from tests.adversary import adversarial_streams, late_comparisons, recorded_operations
from tests.engine import structures
from tests.parity import DEPTH, WIDTH, Block, Case, Net, assert_parity, engine_of, over, sharded, tokens, whole
from tests.pool import DEVICE, run
from twinshard import TwinshardError, _torch
from twinshard.engine.runtime import backward, buffers
from twinshard.plan.choices import BlockPlan, Plan

HOST_LOCAL = {"ranks_per_host": 2, "plan": Plan((BlockPlan(weights="host-local"),) * DEPTH)}
HOLDING = Plan((BlockPlan(reduce="once"),) * DEPTH)


def scale_unseen(tensor, factor):
    """Write as CUDA's foreach and fused kernels do, which leave no trace on the tensor that the model holds."""
    local = getattr(tensor, "_local_tensor", tensor)
    if local.is_cuda:
        torch._foreach_mul_([local.data], factor)
    elif local.numel():
        address = torch._C._data_address(local) + local.storage_offset() * local.itemsize
        np.ctypeslib.as_array((ctypes.c_float * local.numel()).from_address(address))[:] *= factor


def gathers(work):
    with recorded_operations() as issued:
        work()
    return [operation.group for operation in issued if operation.kind == "gather"]


@torch.no_grad()
def _check_reuse(options):
    model, fresh = sharded(**options).requires_grad_(False), sharded(**options).requires_grad_(False)
    for each in (fresh, model):
        assert gathers(lambda: model(tokens())) or each is model
    assert not gathers(lambda: model(tokens()))
    for name in ("blocks.1.up.weight", "blocks.4.norm.weight", "head.weight"):
        for each in (model, fresh):
            if dist.get_rank() == 1:
                scale_unseen(each.get_parameter(name), -2)
        assert len(gathers(lambda: model(tokens()))) == 1
    assert model(tokens()) == fresh(tokens())


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {"resident": True}),
        (2, {"resident": True, "offload": True, "param_dtype": torch.bfloat16}),
        (3, {"resident": True, "gather_dtype": torch.float8_e4m3fn}),
        (4, HOST_LOCAL),
        (4, HOST_LOCAL | {"gather_dtype": torch.float8_e4m3fn, "param_dtype": torch.bfloat16}),
    ],
    ids=["resident", "offload", "fp8", "host-local", "host-local fp8"],
)
def test_copies_are_reused_until_one_rank_writes_a_shard(size, options):
    run(size, _check_reuse, options)


def train(model, num_steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(num_steps):
        model(tokens()).backward()
        optimizer.step()
        optimizer.zero_grad()


def _check_no_wait(options):
    with late_comparisons() as device:
        model = sharded(**options)
        train(model, 3)
        before = device.num_waits
        train(model, 3)
    assert device.num_waits == before > 0


@pytest.mark.parametrize("options", [{}, {"resident": True, "recompute": 2}], ids=str)
def test_a_plain_step_never_waits_for_a_comparison(options):
    run(2, _check_no_wait, options)


def _check_late_writes(when):
    """The device is behind, so the error comes at the first vote after it has caught up."""
    with late_comparisons() as device:
        model = sharded(resident=True)
        train(model, 4)
        if when == "during forward":
            with model.blocks[2].up.register_forward_pre_hook(lambda up, _: scale_unseen(up.weight[-1], 2)):
                loss = model(tokens())
        else:
            loss = model(tokens())
            scale_unseen(model.blocks[2].up.weight, 1 + dist.get_rank())
        loss.backward()
        device.pending.clear()
        with pytest.raises(TwinshardError, match=rf"blocks\.2\.up\.weight was changed {when}"):
            train(model, 1)
        model.zero_grad()
        train(model, 1)


@pytest.mark.parametrize("when", ["during forward", "between a forward pass and its backward"])
def test_a_write_that_first_happens_late_is_raised_on_all_ranks(when):
    run(2, _check_late_writes, when)


def _check_last_step():
    with late_comparisons():
        model = sharded()
        train(model, 4)
        with model.blocks[2].up.register_forward_pre_hook(lambda up, _: scale_unseen(up.weight, 2)):
            train(model, 1)
        with pytest.raises(TwinshardError, match="was changed during forward"):
            model.state_dict()


def test_a_write_in_the_last_step_is_raised_before_the_weights_are_read():
    run(2, _check_last_step)


def _check_gathered():
    model = sharded(param_dtype=torch.bfloat16)
    head, embed = whole(model.head.weight), whole(shard := model.embed.weight)
    with twinshard.gathered(model), torch.no_grad():
        before = model(tokens())
        scale_unseen(model.head.weight, 2)
        assert model(tokens()) != before
        scale_unseen(shard, 4)
    assert torch.equal(whole(model.head.weight), 2 * head) and torch.equal(whole(model.embed.weight), 4 * embed)


def test_unseen_edits_inside_gathered_are_used_and_kept():
    run(2, _check_gathered)


def _check_held(factor, has_gradients):
    model = sharded(plan=HOLDING)
    if has_gradients:
        model(tokens()).backward()
    with model.no_sync():
        model(tokens()).backward()
    scale_unseen(model.blocks[1].up.weight.grad, factor)
    with pytest.raises(TwinshardError, match=r"blocks\.1\.up\.weight and its block were changed while no_sync"):
        model(tokens()).backward()


@pytest.mark.parametrize(("factor", "has_gradients"), [(0, False), (0.5, False), (0.5, True)])
def test_unseen_edits_of_a_gradient_that_is_held_back_are_refused(factor, has_gradients):
    run(2, _check_held, factor, has_gradients)


class Counting(nn.Module):
    def __init__(self, initialised):
        super().__init__()
        self.layer, self.initialised = nn.Linear(2, 2), initialised
        self.register_buffer("counts", torch.empty(3, dtype=torch.long))

    def reset_parameters(self):
        if self.initialised:
            torch._foreach_zero_([self.counts])


def _check_initialisation():
    with torch.device("meta"):
        model, blank = Counting(True), Counting(False)
    assert twinshard.shard(model).counts.tolist() == [0, 0, 0]
    with pytest.raises(TwinshardError, match="counts is on the meta device"):
        twinshard.shard(blank)


def test_initialisation_is_judged_by_content():
    run(2, _check_initialisation)


def _check_without_reference_counts():
    device = torch.empty(0, device=DEVICE).device
    assert _torch.counts_references(device) and len(_torch.unshared_gradient_references(device)) == 2
    with mock.patch.object(_torch, "num_references", lambda storage: 1):
        assert not _torch.counts_references.__wrapped__(device)
        assert not _torch.unshared_gradient_references.__wrapped__(device)
    with (
        mock.patch.object(buffers, "num_references", lambda storage: 1),
        mock.patch.object(buffers, "counts_references", lambda device: False),
        mock.patch.object(backward, "unshared_gradient_references", lambda device: ()),
    ):
        for name, case in vars(structures).items():
            if name.islower() and isinstance(case, type) and issubclass(case, Case):
                assert_parity(case())


@pytest.mark.parametrize("size", [1, 2])
def test_results_stay_right_where_reference_counts_tell_nothing(size):
    run(size, _check_without_reference_counts)


def _check_kept_gradient():
    model, kept, addresses = sharded(), [], []

    def watch(layer, _):
        layer.weight.register_hook(kept.append if layer is model.head else lambda g: addresses.append(g.data_ptr()))

    for layer in (model.head, model.blocks[0].up):
        layer.register_forward_pre_hook(watch)
    model(tokens()).backward()
    assert addresses == [model.blocks[0].up.weight.grad.to_local().data_ptr()]
    model.zero_grad(set_to_none=False)
    assert kept[0].any()


def test_a_lone_rank_copies_just_the_gradients_that_a_hook_has_kept():
    run(1, _check_kept_gradient)


def _check_interrupts():
    """Ctrl-C at every seventh call into twinshard of a step, which is then taken again."""

    def step(model):
        loss = model(tokens())
        loss.backward()
        return loss

    def interrupt(frame, event, argument):
        if event == "call" and frame.f_globals["__name__"].startswith("twinshard") and next(calls) == when:
            raise KeyboardInterrupt

    torch.manual_seed(0)
    plain = Net().to(DEVICE)
    model = sharded(route="grouped", resident=[2], recompute=1)
    for when in itertools.count(0, 7):
        for each in (plain, model):
            for parameter in each.parameters():
                scale_unseen(parameter, 0.5 if when % 2 else 2)
        calls = itertools.count()
        with suppress(KeyboardInterrupt):
            try:
                sys.setprofile(interrupt)
                step(model)
            finally:
                sys.setprofile(None)
        assert _torch.saved_tensor_hooks_in_force() is None and torch.is_grad_enabled()
        for each in (plain, model):
            each.zero_grad()
        torch.testing.assert_close(step(model), step(plain), msg=f"interrupted at call {when}")
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.to_local(), theirs.grad, msg=f"interrupted at call {when}")
        if next(calls) <= when:
            return when


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_point_leaves_the_next_step_right():
    assert run(1, _check_interrupts)[0] > 200


class Encoder(Net):
    def encode(self, tokens, fail):
        x = self.blocks[0](self.embed(tokens))
        if fail:
            raise KeyError
        return self.head(x).sum()


def _check_late_failure():
    """On a GPU, autograd's thread can hold a failed pass while the caller already clears the gradients."""
    model, held, stock = sharded(), [], backward.call_after_backward
    model(tokens()).backward()
    expected = [whole(parameter.grad).clone() for parameter in model.parameters()]
    with (
        mock.patch.object(backward, "call_after_backward", lambda end: (held.append(end), stock(end))),
        model.blocks[1].register_full_backward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        model(tokens()).backward()
    model.zero_grad()
    (thread := threading.Thread(target=held.clear)).start()
    thread.join()
    model(tokens()).backward()
    torch.testing.assert_close([whole(parameter.grad) for parameter in model.parameters()], expected)


def test_a_failed_backward_that_ends_after_zero_grad_leaves_no_gradient():
    run(2, _check_late_failure)


def _check_unused_prefetch():
    with over("collectives"), adversarial_streams(), torch.no_grad():
        model = sharded(route="two-level", **HOST_LOCAL)
        expected = model(tokens())
        model.blocks[0](torch.ones(1, WIDTH, device=DEVICE))  # Nothing waits for its prefetch of the next block.
        engine_of(model).next_plan = Plan((BlockPlan(),) * DEPTH)
        assert all(torch.equal(model(tokens()), expected) for _ in range(3))


def test_a_new_plan_waits_for_a_prefetch_that_nothing_used():
    run(4, _check_unused_prefetch, seconds=40)


def _check_failed_method():
    model = twinshard.shard(Encoder(), resident=True)
    register_fsdp_forward_method(model, "encode")
    head, before = model.head.weight, model.encode(tokens(), False).item()
    with pytest.raises(KeyError):
        model.encode(tokens(), True)
    scale_unseen(head, 2)
    assert model.encode(tokens(), False).item() == 2 * before
    assert model.head.weight is head and _torch.saved_tensor_hooks_in_force() is None


def test_a_registered_method_that_raised_leaves_nothing_stale():
    run(2, _check_failed_method)


def _check_second_thread(during):
    outcomes = []

    def attempt(work):
        try:
            work()
        except TwinshardError as error:
            outcomes.append(str(error))

    def intrude(*_):
        if not outcomes:
            outcomes.append("Another thread")
            for work in (lambda: model(tokens()), lambda: model.head(hidden), model.state_dict, other.backward):
                thread = threading.Thread(target=attempt, args=(work,))
                thread.start()
                thread.join()

    class Intruded(Block):
        def forward(self, x):
            if during == "forward" and other is not None:
                intrude()
            elif other is not None:
                x.register_hook(intrude)
            return super().forward(x)

    case, other, made = Case(), None, []
    case.block = Intruded
    model, hidden = sharded(case, route="grouped"), torch.ones(1, 10, device=DEVICE)
    thread = threading.Thread(target=lambda: made.append(model(tokens())))
    thread.start()
    thread.join()
    model(tokens()).backward()
    expected = [whole(parameter.grad) for parameter in model.parameters()]
    model.zero_grad()
    (other,) = made
    with mock.patch("twinshard.engine.runtime.guard._LET_GO_SECONDS", 0):
        model(tokens()).backward()
    assert len(outcomes) == 5 and all(outcome.startswith("Another thread") for outcome in outcomes)
    assert all(torch.equal(whole(p.grad), grad) for p, grad in zip(model.parameters(), expected, strict=True))


@pytest.mark.parametrize("during", ["forward", "backward"])
def test_a_second_thread_is_refused_and_the_first_is_not_disturbed(during):
    if during == "backward" and DEVICE == "cuda":
        pytest.skip("a hook that waits for another backward would block autograd's one thread for the device")
    run(1, _check_second_thread, during)
