"""A forward pass: the module calls that unshard parameter groups, of which the outermost begins and ends the pass."""

import zlib
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import nn

from twinshard._torch import (
    graph_task_id,
    has_hooks,
    parameter_table,
    pop_saved_tensor_hooks,
    profiler_range,
    push_saved_tensor_hooks,
    uncompiled,
)
from twinshard.engine.params.group import ShardedParam
from twinshard.engine.runtime import linear
from twinshard.engine.runtime.backward import BackwardPass, gradient_sink, unshard_for_backward
from twinshard.engine.runtime.engine import Engine
from twinshard.engine.runtime.recompute import recomputed
from twinshard.engine.runtime.saved import SavedTensorHooks
from twinshard.errors import TwinshardError
from twinshard.plan.schedule import Finish, GroupSet


class ModuleInfo(NamedTuple):
    """What an engine knows of one module."""

    engine: Engine
    module: nn.Module
    name: str
    groups: GroupSet  # They are unsharded while it runs.
    has_blocks: bool  # It is a block, or contains one.
    linear_weight: ShardedParam | None  # If it is a plain `nn.Linear`.


@uncompiled(callees=False)
def call(info: ModuleInfo, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run a module's call with its groups unsharded, and under an activation checkpoint if the plan says so."""
    engine, failed = info.engine, True
    begin_call(info, (args, kwargs))
    try:
        choice = engine.choices.get(info.module)
        measuring = engine.observer.call_enters(info.module, (args, kwargs))
        if choice is None or choice.recompute == "nothing" or not torch.is_grad_enabled():
            output = _run(info, method, args, kwargs, measuring or engine.saved_matmuls)
        else:
            matmuls = measuring or (linear.SavedMatmuls() if choice.recompute == "cheap" else None)
            output = recomputed(info.module, partial(_run, info, method), args, kwargs, matmuls)
        failed = False
        return output
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" not in str(error) or isinstance(error, TwinshardError):
            raise
        raise TwinshardError(
            f"{info.name} used a shard where it needs a whole tensor. A block's parameters are whole only while the "
            "block or one of its submodules is being called. Read them in there, or leave that block out of `blocks`."
            f"\n{error}"
        ) from error
    finally:
        end_call(engine, failed=failed)


@uncompiled(callees=True)
def begin_call(info: ModuleInfo, arguments: object) -> None:
    """A call within backward is a recomputation. Otherwise the outermost one begins a forward pass."""
    engine = info.engine
    if graph_task_id() != -1:
        BackwardPass.running(engine, None)
    elif not engine.call_depth:
        engine.thread = get_ident()
        if engine.is_idle:
            if arguments is not None:
                engine.observer.forward_begins(arguments)
            if engine.next_plan is not None:
                engine.adopt(engine.next_plan)
        # A loop that calls the blocks one by one must not pay for comparing the whole model each time.
        is_local = not info.has_blocks or info.module in engine.choices
        engine.checker.before_forward(engine.weights.in_use, info.groups if is_local else None)
        makes_graph = arguments is not None and torch.is_grad_enabled()
        kind = f"forward of {info.name}" + " without gradients" * (not makes_graph)
        engine.forward_lockstep = engine.forward_scripts.begin(kind, engine.weights.all_gather)
        if makes_graph:
            engine.forward_checksum = zlib.crc32(kind.encode(), engine.forward_checksum)
    engine.call_depth += 1


@uncompiled(callees=True)
def end_call(engine: Engine, *, failed: bool) -> None:
    engine.call_depth -= 1
    if engine.call_depth or engine.backward is not None:
        return
    lockstep, engine.forward_lockstep = engine.forward_lockstep, None
    if lockstep is not None and not failed:
        engine.checker.after_forward(lockstep.end)
        engine.weights.order.visit(None, backward=False)
    engine.executor.run(Finish())
    if engine.is_idle:
        engine.executor.shrink_to_two_buffers()
        if not engine.structure.blocks and (engine.options.reshard_after_forward or not torch.is_grad_enabled()):
            engine.free_memory()
    if engine.options.offload:
        engine.transport.drain()  # Queued copies still read the pinned shards, which the user may now write.


def pin(info: ModuleInfo) -> None:
    """Keep a module's groups unsharded outside any pass, as `FSDPModule.unshard` does."""
    engine, weights = info.engine, info.engine.weights
    begin_call(info, None)
    try:
        weights.unshard(info.groups, gradient_sink(engine), engine.lockstep, prefetch=False)
        weights.hold_for_user(info.module, info.groups, gradient_sink(engine))
        weights.reshard(info.groups)
    finally:
        end_call(engine, failed=False)


@uncompiled(callees=True)
def stay_unsharded(engine: Engine) -> None:
    """With `reshard_after_forward=False`, FSDP2 leaves the weights in the modules until backward. Nothing is sent."""
    current = engine.executor.kept() & engine.executor.state.resident - engine.checker.unverified
    for module, groups in engine.stay_unsharded.items():
        if groups <= current or engine.weights.uses_shards:
            engine.weights.hold_for_user(module, groups, gradient_sink(engine))


class UnshardedScope:
    """From its construction until `close`, a module's groups are unsharded, and autograd saves through our hooks."""

    @uncompiled(callees=True)
    def __init__(self, info: ModuleInfo, matmuls: linear.SavedMatmuls | None) -> None:
        self.info, engine = info, info.engine
        engine.weights.unshard(info.groups, gradient_sink(engine), engine.lockstep, prefetch=info.has_blocks)
        try:
            unshard_again = partial(unshard_for_backward, engine, engine.thread)
            hooks = SavedTensorHooks(info.name, engine.weights.unsharded, unshard_again)
            hooks.on_save = engine.observer.call_begins(info.module)
            push_saved_tensor_hooks(hooks.pack, hooks.unpack)
        except BaseException:
            engine.weights.reshard(info.groups)
            raise
        self._outer_matmuls, engine.saved_matmuls = engine.saved_matmuls, matmuls

    @uncompiled(callees=True)
    def close(self, output: object, *, failed: bool) -> None:
        engine = self.info.engine
        engine.saved_matmuls = self._outer_matmuls
        pop_saved_tensor_hooks()
        engine.observer.call_ends(self.info.module, output)
        engine.weights.reshard(self.info.groups, check=not failed and engine.backward is None)


@uncompiled(callees=False)
def _run(
    info: ModuleInfo, method: Callable[..., Any], args: Any, kwargs: Any, matmuls: linear.SavedMatmuls | None
) -> Any:
    scope, output, failed = UnshardedScope(info, matmuls), None, True
    try:
        with profiler_range("forward", info.name):
            output = method(*args, **kwargs)
        failed = False
        return output
    finally:
        scope.close(output, failed=failed)


@uncompiled(callees=True)
def call_linear(info: ModuleInfo, param: ShardedParam, x: Any, *, casts: bool) -> torch.Tensor | None:
    """Run an `nn.Linear` of an unsharded group through `linear.py`, or return None if it must take the stock path."""
    engine, module = info.engine, info.module
    if not torch.is_grad_enabled() or type(module) is not nn.Linear or "forward" in vars(module) or has_hooks(module):
        return None
    unsharded, table = engine.weights.unsharded[engine.structure.group_of[param].number], parameter_table(module)
    weight = table.get("weight")
    if weight is None or weight is not unsharded.weights[param]:
        return None
    if casts and type(x) is torch.Tensor and x.itemsize > weight.itemsize and x.is_floating_point():
        x = x.to(weight.dtype)
    if not linear.takes(x, weight):
        return None
    if engine.saved_matmuls is None and (unsharded.uses_shards or not weight.requires_grad):
        return None
    return linear.linear(x, weight, table.get("bias"), unsharded, param, engine.saved_matmuls)
