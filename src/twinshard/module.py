"""What a sharded module can do: FSDP2's `FSDPModule` methods, which other libraries call, and `no_sync`."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, NoReturn, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, UnshardHandle
from torch.distributed.tensor import DTensor

from twinshard._torch import FSDP_MANAGED_FLAGS, stock_call
from twinshard.engine.params import shards
from twinshard.engine.runtime import forward
from twinshard.engine.runtime.build import ShardConfig, fsdp2_plan
from twinshard.engine.runtime.hooks import ModuleHook, state_of
from twinshard.errors import TwinshardError


def configure(module: nn.Module, config: ShardConfig) -> ModuleHook:
    """Record how a module is sharded, and make it an `FSDPModule`, which is what other libraries look for."""
    hook = ModuleHook.install(module)
    hook.config = config
    if not isinstance(module, ShardedModule):
        module.__class__ = _sharded_class(cast(Any, type(module)))
    return hook


def make_root(hook: ModuleHook) -> None:
    """Make a module the root of a sharded model, and set the flags by which transformers recognises FSDP."""
    hook.become_root()
    for module in hook.module.modules():
        if hasattr(type(module), "generate") or (module is hook.module and hook.config and not hook.config.is_drop_in):
            vars(module).update(dict.fromkeys(FSDP_MANAGED_FLAGS, True))


def refuse_stock_fsdp(model: nn.Module) -> None:
    for name, module in model.named_modules():
        wrapper = isinstance(
            module, torch.distributed.fsdp.FullyShardedDataParallel | nn.parallel.DistributedDataParallel
        )
        if wrapper or (isinstance(module, FSDPModule) and not isinstance(module, ShardedModule)):
            raise TwinshardError(
                f"{name or 'The model'} is already managed by PyTorch's FSDP or DDP. Remove that wrapping: "
                "twinshard takes its place."
            )


@cache
def _sharded_class(original: type) -> type:
    """The subclass keeps the original's name, which transformers writes into configs and looks conversions up by."""
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "_unsharded_class": original}
    return type(original)(original.__name__, (ShardedModule, original), names)


def _hint(self: object, *args: object, **kwargs: object) -> None:
    """This setting is ignored. It changes no result, and tunes a part of FSDP2 that twinshard schedules by itself."""


def _refusal(name: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
        raise TwinshardError(f"{name} is not supported, because twinshard runs its own collectives. {remedy}")

    return refuse


class ShardedModule(FSDPModule):
    """Mixed into the class of the root and of each block. It owns no state, which is all in the module's hook.

    The private names that it defines override those of `FSDPModule` and `nn.Module`.
    """

    _unsharded_class: type
    _orig_cls_mro_index = 3  # Where torch finds the user's class: after the subclass, this class and `FSDPModule`.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(model)(config)`, and slicing a container, make ordinary modules."""
        return cls._unsharded_class(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self.reshard()
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TwinshardError("A sharded module cannot be pickled. Use twinshard.save or twinshard.save_pretrained.")

    @property
    def _hook(self) -> ModuleHook:
        return ModuleHook.install(cast(nn.Module, self))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients over micro-batches. The plan decides which blocks put off their reduce-scatter."""
        sync = self._hook.model.grad_sync
        before, sync.reduce_scatter = sync.reduce_scatter, False
        try:
            yield
        finally:
            sync.reduce_scatter = before

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile what is inside our hook, so that `fullgraph=True` works."""
        self._hook.compiled = torch.compile(partial(stock_call, cast(nn.Module, self)), *args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.reshard()
        if (engine := self._hook.model.engine) is not None and engine.is_idle:
            engine.checker.confirm_alone()  # A GPU may not have told us yet that the last step lost a write.
        return super().state_dict(*args, **kwargs)  # type: ignore[misc]

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load DTensors, or full tensors that every rank has."""
        self.reshard()
        root, state_dict = self._hook.model.root.config, copy.copy(state_dict)
        for name, parameter in cast(nn.Module, self).named_parameters(remove_duplicate=False):
            value = state_dict.get(name)
            is_alike = isinstance(value, DTensor) and value.placements == getattr(parameter, "placements", None)
            whole = isinstance(value, torch.Tensor) and not is_alike and value.shape == parameter.shape
            if whole and root and shards.is_sharded(parameter, root.options.mesh):
                state_dict[name] = shards.shard_like(value.detach(), parameter, root.options.mesh)  # type: ignore[index, union-attr, arg-type]
        return super().load_state_dict(state_dict, *args, **kwargs)  # type: ignore[misc]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.reshard()
        # This skips `FSDPModule._apply`, which reads FSDP2's state. The next pass picks up the new shards.
        return super(FSDPModule, self)._apply(*args, **kwargs)  # type: ignore[misc]

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """All-gather this module's weights, and keep them unsharded until `reshard` or the next forward."""
        if self._hook.model.full_params is None:
            forward.pin(self._hook.ready_info(keep_pinned=True))
        return UnshardHandle() if async_op else None

    def reshard(self) -> None:
        if (hook := ModuleHook.of(cast(nn.Module, self))) and hook.info is not None:
            hook.model.reshard()

    def reset_iter_state(self) -> None:
        self.reshard()

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        sync = self._hook.model.grad_sync
        sync.reduce_scatter = sync.all_reduce = requires_gradient_sync

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        self._hook.model.grad_sync.all_reduce = requires_all_reduce

    def set_reduce_scatter_unused_params(self, reduce_scatter_unused_params: bool, *, recurse: bool = True) -> None:
        self._hook.model.grad_sync.zero_unused = reduce_scatter_unused_params

    def set_gradient_divide_factor(self, factor: float) -> None:
        """FSDP2 takes a factor for each module. Here all must have the same by the time of backward."""
        state = self._hook.model
        configs = state.configs()
        if self._hook.config is not None:
            self._hook.config.divide_factor = factor
        by_module = configs[state.root.module].is_drop_in
        factors = {config.divide_factor for config in configs.values()} if by_module else {factor}
        state.grad_sync.divide_factors = frozenset(factors)

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        state = self._hook.model
        if state.root.config is not None and not state.root.config.is_drop_in:
            return  # The plan given to `shard` stays in force.
        for hook in self._hook.below() if recurse else [self._hook]:
            if hook.config is not None:
                hook.config.options = replace(hook.config.options, reshard_after_forward=reshard_after_forward)
        if state.engine is not None:
            state.engine.next_plan = fsdp2_plan(state.engine, state.configs())

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        root = self._hook.model.root
        if root.config is not None and root.config.options.register_buffers != enable:
            root.config.options = replace(root.config.options, register_buffers=enable)
            root.become_root()

    set_is_last_backward = set_reshard_after_backward = set_unshard_in_backward = set_post_optim_event = _hint
    set_modules_to_forward_prefetch = set_modules_to_backward_prefetch = _set_unshard_async_op = _hint
    set_force_sum_reduction_for_comms = set_reduce_scatter_max_input_buffers = _hint
    set_separate_reduce_scatter_group = set_symm_mem_for_comm = _hint
    set_custom_all_gather = _refusal("set_custom_all_gather", "Remove the call; `route` chooses among ours.")
    set_custom_reduce_scatter = _refusal("set_custom_reduce_scatter", "Remove the call; `route` chooses among ours.")
    set_all_reduce_hook = _refusal("set_all_reduce_hook", "Change the `.grad` shards after backward instead.")

    def _get_fsdp_state(self) -> Any:
        return vars(self).setdefault("_twinshard_methods", _ForwardMethods())


class _ForwardMethods:
    """Stands in for FSDP2's state in `register_fsdp_forward_method`, and owns the method calls that are under way.

    Torch does not call `_post_forward` if the method raises. So the guard keeps the method's frame, to tell whether it
    still runs, and the next outermost call clears what is left.
    """

    def __init__(self) -> None:
        self._calls: list[tuple[ModuleHook, forward.UnshardedScope, bool]] = []  # The flag marks the outermost call.

    def _pre_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        state = state_of(module)
        if state.full_params is not None:
            return args, kwargs
        hook = ModuleHook.install(module)
        if is_outermost := not state.guard.is_inside():
            self._calls.clear()
            state.begin_pass()
            state.guard.method_frame = inspect.currentframe().f_back  # type: ignore[union-attr]
        info = hook.ready_info()
        forward.begin_call(info, (args, kwargs))
        self._calls.append((hook, forward.UnshardedScope(info, None), is_outermost))
        return hook.cast_inputs((args, kwargs))

    def _post_forward(self, module: object, args: Any, output: Any) -> Any:
        if not self._calls:
            return output
        hook, scope, is_outermost = self._calls.pop()
        try:
            scope.close(output, failed=False)
        finally:
            forward.end_call(scope.info.engine, failed=False)
        if is_outermost:
            hook.model.guard.forward_thread = hook.model.guard.method_frame = None
        return hook.cast_output(output)
