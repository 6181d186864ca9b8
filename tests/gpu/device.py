"""Checks of what only a device has: its own queue, graphs and an allocator. On a CPU each has its nearest likeness."""

import gc
import re
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch

import twinshard
from tests.adversary import late_comparisons
from tests.gpu.common import ON_GPU, OPTIMIZERS
from tests.optimizers import local, optimizer_pair, write_unseen
from tests.parity import Block, Case, engine_of, sharded, tokens
from tests.pool import DEVICE
from twinshard.comm import streams
from twinshard.plan.sizes import OVERHEAD

MIB = 2**20


class _Short(Case):
    """CUDA blocks a host that has queued about a thousand launches, so a step must make fewer."""

    def build(self):
        net = super().build()
        del net.blocks[3:]
        return net


@contextmanager
def _host_may_not_wait():
    if not ON_GPU:
        with ExitStack() as stack:  # these are the ways in which the engine waits for a stream on a GPU
            for name in ("drain", "seconds"):
                stack.enter_context(mock.patch.object(streams.ThreadStream, name, side_effect=AssertionError(name)))
            device = stack.enter_context(late_comparisons())
            yield
        assert device.pending and not device.num_waits
        return
    # torch's debug mode names the line of most waits, but misses those for events. So the device is also kept busy
    # with some seconds of cycles, and a host that has waited in any way finds them ended.
    torch.cuda.synchronize()
    torch.cuda._sleep(3 * 10**9)
    awake = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not awake.query(), "the host waited for the device"
    torch.cuda.synchronize()


def a_step_never_waits_for_the_device(folder):
    """A model's first steps check themselves, and may wait."""
    data = tokens()
    for name, options in zip(OPTIMIZERS, [{}, {"resident": 2, "recompute": 1}], strict=True):
        model = sharded(_Short(), param_dtype=torch.bfloat16, **options)
        optimizer = optimizer_pair(name)[0](model.parameters())

        def step(model=model, optimizer=optimizer):
            (loss := model(data)).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        losses = [step() for _ in range(5)]
        with _host_may_not_wait():
            last = step()
        assert last < losses[0]


def _recorded_update(weights, gradients):
    """Return a function that takes a step of SGD without torch's knowledge: on a GPU, by replaying a graph."""
    if not ON_GPU:
        return lambda: [write_unseen(w, w.add(g, alpha=-0.1)) for w, g in zip(weights, gradients, strict=True)]
    torch._foreach_add_(weights, gradients, alpha=0.0)  # a kernel is loaded by its first launch
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch._foreach_add_(weights, gradients, alpha=-0.1)
    return graph.replay


def an_update_replayed_from_a_graph(folder):
    data = torch.arange(12, device=DEVICE).view(2, 6)  # the same on all ranks, so that the mean gradient is each one's

    def losses(model):
        weights = [local(parameter).data for parameter in model.parameters()]
        gradients, seen = [torch.zeros_like(weight) for weight in weights], []
        for step in range(4):
            (loss := model(data)).backward()
            torch._foreach_copy_(gradients, [local(parameter.grad) for parameter in model.parameters()])
            if step == 0:  # the capture meets whatever threads a model in training has
                update = _recorded_update(weights, gradients)
            update()
            model.zero_grad()
            seen.append(loss.item())
        return seen

    torch.manual_seed(0)
    expected = losses(Case().build().to(DEVICE))
    assert expected[-1] < expected[0] - 0.1
    for options in ({}, {"resident": True}):
        assert losses(sharded(route="grouped", **options)) == pytest.approx(expected, rel=1e-4)


class _Wide(Case):
    def block(self):
        return Block(4000)


def _peak_bytes(model, step):
    """The most that torch's allocator held during a step, and what CUDA and NCCL hold outside it."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() + engine_of(model).observer.workload.fixed_bytes[OVERHEAD]
    held = sum(twinshard.report(model).memory_bytes.values())
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return held + torch.tensor(changes).cumsum(0).max().item()


def the_budget_holds(folder):
    """With room for two and a half blocks' activations above the least budget, some blocks keep theirs, and it fits."""
    data = tokens(8192 if ON_GPU else 64)
    block_bytes = data.numel() * 4000 * 4

    def trained(name, budget):
        gc.collect()  # earlier models would count against the budget
        if ON_GPU:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        model = sharded(_Wide(), memory_budget=budget)
        optimizer = optimizer_pair(name)[0](model.parameters())

        def step():
            model(data).backward()
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(3):
            step()
        return _peak_bytes(model, step), twinshard.report(model)

    def least_bytes(name):
        with pytest.raises(twinshard.TwinshardError, match="No plan fits") as caught:
            trained(name, MIB)
        return int(re.search(r"(\d+)MiB:", str(caught.value))[1]) * MIB

    for name in OPTIMIZERS:
        budget = least_bytes(name) + 5 * block_bytes // 2
        peak_bytes, report = trained(name, budget)
        assert peak_bytes <= budget, f"{name}: a peak of {peak_bytes:,} bytes\n{report}"
        assert 0 < sum(block.recompute == "nothing" for block in report.plan.blocks) < 5, f"{name}:\n{report}"


DEVICE_CHECKS = [a_step_never_waits_for_the_device, an_update_replayed_from_a_graph, the_budget_holds]
