"""What a sharded module can do: FSDP2's `FSDPModule` methods, which other libraries call, and `no_sync`."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, NoReturn, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, UnshardHandle
from torch.distributed.tensor import DTensor

from twinshard.engine import shards
from twinshard.engine.assembly import Mark, follow_marks
from twinshard.engine.calls import Call
from twinshard.engine.entries import Entry, root_entry
from twinshard.errors import TwinshardError


def mark(module: nn.Module, marking: Mark) -> Entry:
    entry = Entry.install(module)
    entry.mark = marking
    if not isinstance(module, ShardedModule):
        module.__class__ = _sharded_class(cast(Any, type(module)))
    return entry


def make_root(entry: Entry) -> None:
    entry.become_root()
    for module in entry.module.modules():
        # Transformers reads the first flag to keep `generate` in step over ranks, and dynamo then wants the second.
        if hasattr(type(module), "generate") or (
            module is entry.module and entry.mark and entry.mark.is_block is False
        ):
            vars(module).update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=True)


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
    """It keeps the original's names, because transformers writes them into configs and looks up conversions by them."""
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "_unsharded_class": original}
    return type(original)(original.__name__, (ShardedModule, original), names)


def _hint(self: object, *args: object, **kwargs: object) -> None:
    """Accepted and not needed: it tunes a part of FSDP2 that twinshard schedules by itself, and changes no result."""


def _refusal(name: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
        raise TwinshardError(f"{name} is not supported, because twinshard runs its own collectives. {remedy}")

    return refuse


class ShardedModule(FSDPModule):
    _unsharded_class: type
    _orig_cls_mro_index = 3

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
    def _entry(self) -> Entry:
        return Entry.install(cast(nn.Module, self))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Say that more micro-batches follow. The plan decides whether that saves any traffic."""
        switches = self._entry.root.switches
        before, switches.syncing = switches.syncing, False
        try:
            yield
        finally:
            switches.syncing = before

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile what is inside the entry, so that `fullgraph=True` works."""
        self._entry.compiled = torch.compile(partial(nn.Module._call_impl, cast(nn.Module, self)), *args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.reshard()
        if (engine := self._entry.engine) is not None and engine.is_idle and engine.checks.has_failed(wait=True):
            raise TwinshardError(engine.checks.take_failure(lambda own: [own]))  # A GPU had not told us yet.
        return super().state_dict(*args, **kwargs)  # type: ignore[misc]

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Takes shards, or whole tensors that every rank has."""
        self.reshard()
        root, state_dict = self._entry.root.mark, copy.copy(state_dict)
        for name, parameter in cast(nn.Module, self).named_parameters(remove_duplicate=False):
            value = state_dict.get(name)
            whole = (
                isinstance(value, torch.Tensor) and not isinstance(value, DTensor) and value.shape == parameter.shape
            )
            if whole and root and shards.is_sharded(parameter, root.options.mesh):
                state_dict[name] = shards.shard_like(value.detach(), parameter, root.options.mesh)  # type: ignore[index, union-attr, arg-type]
        return super().load_state_dict(state_dict, *args, **kwargs)  # type: ignore[misc]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.reshard()
        return super(FSDPModule, self)._apply(*args, **kwargs)  # type: ignore[misc]

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Have this module's weights whole until `reshard` or the next forward."""
        if self._entry.root.override is None:
            site = self._entry.ready_site(keep_unsharded=True)
            site.engine.unshard(site.units)
        return UnshardHandle() if async_op else None

    def reshard(self) -> None:
        if (entry := Entry.of(cast(nn.Module, self))) and entry.site is not None:
            entry.reshard()

    def reset_iter_state(self) -> None:
        self.reshard()

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        switches = self._entry.root.switches
        switches.syncing = switches.averaging = requires_gradient_sync

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        self._entry.root.switches.averaging = requires_all_reduce

    def set_reduce_scatter_unused_params(self, reduce_scatter_unused_params: bool, *, recurse: bool = True) -> None:
        self._entry.root.switches.zero_unused = reduce_scatter_unused_params

    def set_gradient_divide_factor(self, factor: float) -> None:
        """FSDP2 takes a factor for each module. Here all must have the same by the time of backward."""
        root = self._entry.root
        marks = root.marks()
        if self._entry.mark is not None:
            self._entry.mark.divide_factor = factor
        by_module = root.mark is not None and root.mark.is_block is None
        factors = {each.divide_factor for each in marks.values()} if by_module else {factor}
        root.switches.divide_factors = frozenset(factors)

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        root = self._entry.root
        if root.mark is not None and root.mark.is_block is not None:
            return  # the plan given to `shard` stays in force
        for entry in self._entry.below() if recurse else [self._entry]:
            if entry.mark is not None:
                entry.mark.options = replace(entry.mark.options, reshard_after_forward=reshard_after_forward)
        if root.engine is not None:
            follow_marks(root.engine, root.marks())

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        root = self._entry.root
        if root.mark is not None and root.mark.options.register_buffers != enable:
            root.mark.options = replace(root.mark.options, register_buffers=enable)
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
    """What torch's `register_fsdp_forward_method` calls before and after a method."""

    def __init__(self) -> None:
        self._calls: list[tuple[Entry, Call, bool]] = []  # The flag says whether the call is the outermost.

    def _pre_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        root = root_entry(module)
        if root.override is not None:
            return args, kwargs
        entry = Entry.install(module)
        if is_outermost := not root.guard.is_inside():
            self._calls.clear()
            entry.begin_pass()
            root.guard.method_frame = sys._getframe(1)
        site = entry.ready_site()
        site.engine.begin_call((args, kwargs), site.expected_units)
        self._calls.append((entry, Call(site, None), is_outermost))
        return entry.cast_inputs((args, kwargs))

    def _post_forward(self, module: object, args: Any, output: Any) -> Any:
        if not self._calls:
            return output
        entry, call, is_outermost = self._calls.pop()
        try:
            call.close(output, failed=False)
        finally:
            call.site.engine.end_call(failed=False)
        if is_outermost:
            entry.root.guard.forward_thread = entry.root.guard.method_frame = None
        return entry.cast_output(output)
