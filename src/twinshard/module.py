"""What a sharded module can do: FSDP2's `FSDPModule` methods, which other libraries call, and `no_sync`."""

import copy
import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, NoReturn, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, UnshardHandle

from twinshard._torch import FSDP_MANAGED_FLAGS, fsdp_state_of, is_split_pipeline_backward, set_fsdp_state, stock_call
from twinshard.engine.params.loading import prepare_state_dict
from twinshard.engine.runtime import forward
from twinshard.engine.runtime.build import ShardConfig, follow_reshard_options
from twinshard.engine.runtime.fsdp_state import FSDPStateStandIn
from twinshard.engine.runtime.hooks import ModuleHook
from twinshard.errors import TwinshardError


def configure(module: nn.Module, config: ShardConfig) -> ModuleHook:
    """Record how a module is sharded, and make it an `FSDPModule`, which is what other libraries look for."""
    hook = ModuleHook.install(module)
    hook.config = config
    if not isinstance(module, ShardedModule):
        module.__class__ = _sharded_class(cast(Any, type(module)))
        set_fsdp_state(module, FSDPStateStandIn(module))
    return hook


def make_root(hook: ModuleHook) -> None:
    """Make a module the root of a sharded model, and set the flags by which transformers recognises FSDP."""
    hook.become_root()
    for module in hook.module.modules():
        if hasattr(type(module), "generate") or (module is hook.module and hook.config and not hook.config.is_drop_in):
            vars(module).update(dict.fromkeys(FSDP_MANAGED_FLAGS, True))
    # Hugging Face models have methods of their own that must know of shards. Only such models load that plug-in.
    if any(hasattr(type(module), "save_pretrained") for module in hook.module.modules()):
        importlib.import_module("twinshard.hf.stock").adapt(hook)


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
        self._reshard_model()
        # A copy of an `nn.Parameter` has no gradient. Torch would try to copy a DTensor's, and fail on a view.
        memo.update({id(each.grad): None for each in cast(nn.Module, self).parameters() if each.grad is not None})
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
        self._reshard_model()
        if (engine := self._hook.model.engine) is not None and engine.is_idle:
            engine.checker.confirm_alone()  # A GPU may not have told us yet that the last step lost a write.
        return super().state_dict(*args, **kwargs)  # type: ignore[misc]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        """Torch calls this before it loads the submodules, also when it loads a wrapper around this module."""
        self._reshard_model()
        if root := self._hook.model.root.config:
            assign = metadata.get("assign_to_params_buffers", False)
            prepare_state_dict(cast(nn.Module, self), state_dict, prefix, root.options, assign=assign)
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)  # type: ignore[misc]

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._reshard_model()  # The gradients belong to the shards, which unsharded weights would hide.
        super().zero_grad(*args, **kwargs)  # type: ignore[misc]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._reshard_model()
        # This skips `FSDPModule._apply`, which reads FSDP2's state. The next pass picks up the new shards.
        return super(FSDPModule, self)._apply(*args, **kwargs)  # type: ignore[misc]

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """All-gather this module's weights, and keep them unsharded until `reshard` or the next forward."""
        if self._hook.model.full_params is None:
            forward.pin(self._hook.ready_info(keep_pinned=True))
        return UnshardHandle() if async_op else None

    def reshard(self) -> None:
        """Undo this module's `unshard`. As in FSDP2, its submodules stay as they are."""
        if (hook := ModuleHook.of(cast(nn.Module, self))) and hook.info is not None:
            hook.model.reshard(hook.module)

    def _reshard_model(self) -> None:
        if (hook := ModuleHook.of(cast(nn.Module, self))) and hook.info is not None:
            hook.model.reshard()

    def reset_iter_state(self) -> None:
        self._reshard_model()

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
            follow_reshard_options(state.engine, state.configs())

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        root = self._hook.model.root
        if root.config is not None and root.config.options.register_buffers != enable:
            root.config.options = replace(root.config.options, register_buffers=enable)
            root.become_root()

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """This changes nothing, but it is how a pipeline stage announces each backward."""
        if is_split_pipeline_backward(inspect.currentframe().f_back):  # type: ignore[union-attr]
            raise TwinshardError(
                "torch.distributed.pipelining's zero-bubble and DualPipeV schedules split backward into an input half "
                "and a weight half, which twinshard does not support. Use ScheduleInterleaved1F1B or Schedule1F1B."
            )

    set_reshard_after_backward = set_unshard_in_backward = set_post_optim_event = _hint
    set_modules_to_forward_prefetch = set_modules_to_backward_prefetch = _set_unshard_async_op = _hint
    set_force_sum_reduction_for_comms = set_reduce_scatter_max_input_buffers = _hint
    set_separate_reduce_scatter_group = set_symm_mem_for_comm = _hint
    set_custom_all_gather = _refusal("set_custom_all_gather", "Remove the call; `route` chooses among ours.")
    set_custom_reduce_scatter = _refusal("set_custom_reduce_scatter", "Remove the call; `route` chooses among ours.")
    set_all_reduce_hook = _refusal("set_all_reduce_hook", "Change the `.grad` shards after backward instead.")

    def _get_fsdp_state(self) -> Any:
        return fsdp_state_of(cast(nn.Module, self))
