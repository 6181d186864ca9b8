"""The hook through which every module with parameters is called, and the state that one model's hooks share.

FSDP registers forward hooks. Ours takes the place of the module's whole call instead. So it encloses the user's
hooks, whenever they were registered, and it leaves `forward` and the module's class to other libraries.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import Any, Self

import torch
from torch import nn

from twinshard._torch import (
    CALL_ATTRIBUTE,
    FSDP_MANAGED_FLAGS,
    apply_to_tensors,
    compiled_inner,
    graph_break,
    pop_saved_tensor_hooks,
    saved_tensor_hooks_in_force,
    stock_call,
    take_compiled_call,
    uncompiled,
)
from twinshard.engine.params.blocks import has_parameters
from twinshard.engine.params.full import FullParams
from twinshard.engine.runtime import casts
from twinshard.engine.runtime.accumulation import GradSync
from twinshard.engine.runtime.build import ShardConfig, build_engine
from twinshard.engine.runtime.engine import Engine
from twinshard.engine.runtime.forward import ModuleInfo, call, call_linear, stay_unsharded
from twinshard.engine.runtime.guard import Guard
from twinshard.engine.runtime.linear import is_large
from twinshard.engine.runtime.saved import SavedTensorHooks
from twinshard.errors import TwinshardError


class ModelState:
    """One sharded model, from its root module down. It outlives the engine, which is rebuilt when the model changes."""

    def __init__(self, root: "ModuleHook") -> None:
        self.root, self.grad_sync, self.guard = root, GradSync(), Guard()
        self.full_params: FullParams | None = None  # While the model is inside `gathered`.
        self.before_pass: Callable[[ModuleHook], None] = lambda hook: None  # `generate` waits here for its turn.

    @property
    def engine(self) -> Engine | None:
        return self.root.info.engine if self.root.info else None

    def configs(self) -> dict[nn.Module, ShardConfig]:
        return {hook.module: hook.config for hook in self.root.below() if hook.config is not None}

    def build_engine(self) -> None:
        infos = build_engine(self.root.module, self.configs(), self.grad_sync, self.guard)
        for hook in self.root.below():
            hook.attach(infos[hook.module])

    @uncompiled(callees=True)
    def begin_pass(self) -> None:
        """Take the model for this thread, and undo what an interrupted pass has left."""
        self.guard.begin_forward()
        if (engine := self.engine) is not None:
            while SavedTensorHooks.in_force(engine.weights.unsharded):
                pop_saved_tensor_hooks()
            if engine.backward is not None:  # It has failed, and autograd has not let go of it yet.
                engine.backward.end(failed=True, late=True)
            if engine.call_depth or engine.weights.unsharded.keys() != engine.weights.by_user:
                engine.reset()

    @uncompiled(callees=False)
    def run_pass(self, work: Callable[..., Any], *args: Any) -> Any:
        """However `work` ends, this leaves the shards in their modules, and the model free for another thread."""
        guard, thread, hooks = self.guard, get_ident(), saved_tensor_hooks_in_force()
        try:
            self.begin_pass()
            return work(*args)
        except BaseException:
            if guard.forward_thread == thread:
                self._abandon_pass(hooks)
            raise
        finally:
            if guard.forward_thread == thread:
                guard.forward_thread = None

    def reshard(self, only: nn.Module | None = None) -> None:
        """Make sure that the modules hold their shards, or `only` one, unless a pass that is running calls this."""
        if (engine := self.engine) is not None:
            release = engine.weights.reshard_user_groups
            release(only) if self.guard.is_inside() else self.run_pass(release, only)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Put full parameters in the modules, and take the hooks out, so that the model runs as if unsharded."""
        self.reshard()
        engine = self.root.ready_info().engine
        if not engine.is_idle:
            raise TwinshardError("gathered() cannot start inside a forward or backward pass. Enter it between passes.")
        engine.checker.confirm("enter gathered()", wait=True)
        full = FullParams(engine.structure.params.values())
        # With a `param_dtype`, the root and the blocks keep their hooks, which cast the weights and the activations.
        casting = [
            hook
            for hook in (self.root.below() if full.to_cast or engine.options.param_dtype else ())
            if (hook.info and hook.info.has_blocks) or isinstance(hook.module, nn.RNNBase)
        ]
        removed = [(hook.module, CALL_ATTRIBUTE) for hook in set(self.root.below()) - {self.root, *casting}]
        # Without this flag, `generate` does not keep the ranks in step.
        removed += [(module, FSDP_MANAGED_FLAGS[0]) for module in self.root.module.modules()]
        values = [(module, name, vars(module).pop(name)) for module, name in removed if name in vars(module)]
        try:
            self.full_params = full
            with full.installed():
                yield
        finally:
            self.full_params = None
            for module, name, value in values:
                vars(module)[name] = value
        full.write_back(engine.options.mesh, engine.transport)

    @uncompiled(callees=True)
    def _abandon_pass(self, hooks_before: object) -> None:
        while saved_tensor_hooks_in_force() not in (hooks_before, None):
            pop_saved_tensor_hooks()
        casts.switch_casts(False)
        if self.engine is not None and self.full_params is None:
            self.engine.reset()


class ModuleHook:
    """Stands in for one module's call, from `shard` until the module is freed."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.config: ShardConfig | None = None  # The root and the blocks have one.
        self.model = ModelState(self)
        self.compiled: Callable[..., Any] | None = None
        self._stock_call = partial(stock_call, module)
        self.attach(None)

    @classmethod
    def of(cls, module: nn.Module) -> "ModuleHook | None":
        hook = vars(module).get(CALL_ATTRIBUTE)
        return hook if isinstance(hook, ModuleHook) else None

    @classmethod
    def install(cls, module: nn.Module) -> "ModuleHook":
        hook = cls.of(module) or vars(module).setdefault(CALL_ATTRIBUTE, cls(module))
        # `module.compile()` bound the call that this replaces, so run it from in here.
        hook.compiled = take_compiled_call(module) or hook.compiled
        return hook

    def attach(self, info: ModuleInfo | None) -> None:
        """Without `info`, the next call builds an engine."""
        self.info = info
        self._always_unshards = info is None or info.has_blocks or self.config is not None
        weight = info.linear_weight if info and not info.engine.weights.uses_shards else None
        self._is_large_linear = weight is not None and is_large(weight.shape)
        root = self.model.root.config if info else None
        self._param_dtype = root.options.param_dtype if root and not root.is_drop_in else None
        self._has_other_buffers = False
        if info and self._param_dtype:
            self._has_other_buffers = casts.has_other_buffers(self.module, self._param_dtype, info.engine.choices)

    def below(self) -> Iterator["ModuleHook"]:
        """This hook and those of its submodules, made if need be. A module on another mesh is another model."""
        # Where `torch.compile` has wrapped a block, unsharding around the wrapper keeps the graph inside it whole.
        wrapped = compiled_inner(self.module)
        inner = None if wrapped is None else ModuleHook.of(wrapped)
        if inner and inner.config and inner.config.is_block:
            self.config, inner.config = inner.config, None
        yield self
        assert self.model.root.config is not None
        for child in self.module.children():
            if has_parameters(child):
                hook = ModuleHook.install(child)
                if hook.config is None or hook.config.options.mesh == self.model.root.config.options.mesh:
                    hook.model = self.model
                    yield from hook.below()

    def become_root(self) -> None:
        if self.model.root is not self:
            self.model = ModelState(self)
        for hook in self.below():
            hook.attach(None)

    @uncompiled(callees=True)
    def ready_info(self, *, keep_pinned: bool = False) -> ModuleInfo:
        """Build the model's engine if it has none, or if the model has changed shape. All ranks do so together."""
        if self.info is not None:
            engine = self.info.engine
            if not keep_pinned:
                engine.weights.reshard_user_groups()
            if not engine.is_idle or not engine.structure.is_outdated():
                return self.info
        self.attach(None)
        self.model.build_engine()
        if self.info is None:
            raise TwinshardError(
                f"This {type(self.module).__name__} is no longer part of a sharded model. Call twinshard.shard on it."
            )
        return self.info

    @uncompiled(callees=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A block, or any module whose groups are not unsharded yet, unshards them. The outermost begins the pass."""
        if torch.compiler.is_compiling():
            if not self._always_unshards:
                return stock_call(self.module, *args, **kwargs)
            graph_break()
        info, is_inside = self.info, self.model.guard.is_inside()
        if info is None or self._always_unshards or not info.groups <= info.engine.weights.in_use:
            if is_inside:
                return self._unshard_and_call(args, kwargs)
            return self.model.run_pass(self._outermost_call, args, kwargs)
        if not is_inside and not info.groups <= info.engine.weights.by_user:  # Another thread has unsharded them.
            return self.model.run_pass(self._outermost_call, args, kwargs)
        # This is the usual case: a layer within a block, whose weights the block's call has unsharded.
        weight = info.linear_weight
        if weight and (self._is_large_linear or info.engine.saved_matmuls) and len(args) == 1 and not self.compiled:
            output = call_linear(info, weight, args[0], casts=self._param_dtype is not None)
            if output is not None:
                return output
        return self._call_module(*args, **kwargs)

    @uncompiled(callees=False)
    def _call_module(self, /, *args: Any, **kwargs: Any) -> Any:
        method = self.compiled or self._stock_call
        if self._param_dtype is None or not self.needs_casts(args, kwargs):
            return method(*args, **kwargs)
        if isinstance(self.module, nn.RNNBase):  # It checks the dtype of its inputs before it runs any operation.
            args, kwargs = casts.cast_floats((args, kwargs), next(self.module.parameters()).dtype)
        was_on = casts.switch_casts(True)
        try:
            return method(*args, **kwargs)
        finally:
            casts.switch_casts(was_on)

    @uncompiled(callees=False)
    def _outermost_call(self, args: Any, kwargs: Any) -> Any:
        """Scripts rely on FSDP2's root to move their inputs to the current GPU."""
        self.model.before_pass(self)
        config = self.config if self is self.model.root else None
        if config and config.is_drop_in and config.options.mesh.device_type != "cpu":
            args, kwargs = _converted((args, kwargs), config.options.mesh.device_type)
        output = self._unshard_and_call(args, kwargs)
        engine = self.model.engine if config and self.model.full_params is None else None
        if engine and engine.stay_unsharded and torch.is_grad_enabled():
            stay_unsharded(engine)
        return output

    @uncompiled(callees=False)
    def _unshard_and_call(self, args: Any, kwargs: Any) -> Any:
        # The casts of an enclosing call would slow down the engine's own operations, and a block that needs none.
        were_on = casts.switch_casts(False)
        try:
            args, kwargs = self.cast_inputs((args, kwargs))
            if self.model.full_params is not None:
                return self.cast_output(self.model.full_params.call(self._call_module, args, kwargs))
            return self.cast_output(call(self.ready_info(), self._call_module, args, kwargs))
        finally:
            casts.switch_casts(were_on)

    @uncompiled(callees=True)
    def needs_casts(self, args: Any, kwargs: Any) -> bool:
        """Whether a call can meet floating-point tensors that the module's weights do not match."""
        dtype = self._param_dtype
        if dtype is None:
            return False
        return (
            self._has_other_buffers
            or casts.has_other_floats(args, dtype)
            or casts.has_other_floats(kwargs.values(), dtype)
        )

    @uncompiled(callees=True)
    def cast_inputs(self, inputs: Any) -> Any:
        """FSDP2's casts, which only the drop-in makes."""
        options = self.config.options if self.config and self.config.is_drop_in else None
        return (
            _converted(inputs, options.param_dtype)
            if options and options.param_dtype and options.cast_inputs
            else inputs
        )

    @uncompiled(callees=True)
    def cast_output(self, output: Any) -> Any:
        dtype = self.config and self.config.options.output_dtype
        return _converted(output, dtype) if dtype else output

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy of a part, such as a head, works once it is put into the model."""
        twin, root = type(self)(memo[id(self.module)]), self.model.root
        memo[id(self)] = twin
        twin.model = copy.deepcopy(root, memo).model if id(root.module) in memo else self.model
        twin.config = copy.deepcopy(self.config, memo)
        return twin

    def __reduce__(self) -> Any:
        raise TwinshardError("A part of a sharded model cannot be pickled. Save its state_dict() instead.")


def state_of(model: nn.Module) -> ModelState:
    """The state of the sharded model that `model` is, belongs to, or wraps."""
    hook = next((hook for module in model.modules() if (hook := ModuleHook.of(module))), None)
    if hook is None:
        raise TwinshardError(f"This {type(model).__name__} is not sharded. Call twinshard.shard(model) first.")
    return hook.model


@uncompiled(callees=True)
def _converted(tree: Any, to: Any) -> Any:
    """Move all tensors in `tree` to a device, or cast its floating-point tensors to a dtype."""
    moves = not isinstance(to, torch.dtype)
    return apply_to_tensors(lambda each: each.to(to) if moves or each.is_floating_point() else each, tree)
