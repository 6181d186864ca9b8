"""Entries: every module with parameters is called through one, which has its weights whole for the call.

An entry stands in the module's `_call_impl`. So it encloses the user's hooks, whenever they were
registered, and it leaves `forward` and the module's class to other libraries.
"""

import copy
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any, Self

import torch
from torch import nn

from twinshard._torch import graph_break, pop_saved_tensor_hooks, saved_tensor_hooks_in_force, tree_map_only, uncompiled
from twinshard.engine.assembly import Mark, assemble
from twinshard.engine.blocks import has_parameters
from twinshard.engine.calls import Site, call, call_linear
from twinshard.engine.engine import Engine
from twinshard.engine.gradients import Switches
from twinshard.engine.guard import Guard
from twinshard.engine.linear import is_large
from twinshard.engine.saved import Saver
from twinshard.errors import TwinshardError

Method = Callable[..., Any]


class Entry:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.mark: Mark | None = None  # on the modules that were sharded by name: the root and the blocks
        self.root: Entry = self
        self.compiled: Method | None = None
        self.switches = Switches()  # the root's are the model's
        self.guard = Guard()  # likewise
        self.override: Callable[[Method, Any, Any], Any] | None = None  # the root's, while the model is gathered
        self.attach(None)

    def attach(self, site: Site | None) -> None:
        """Without a site, the next call builds an engine."""
        self.site = site
        self._opens_units = site is None or site.has_blocks or self.mark is not None
        self._is_large = bool(site and site.weight and not site.engine.in_place and is_large(site.weight.shape))

    @classmethod
    def of(cls, module: nn.Module) -> "Entry | None":
        entry = vars(module).get("_call_impl")
        return entry if isinstance(entry, Entry) else None

    @classmethod
    def install(cls, module: nn.Module) -> "Entry":
        entry = cls.of(module) or vars(module).setdefault("_call_impl", cls(module))
        # `module.compile()` bound the call that this replaces, so run it from in here.
        entry.compiled = vars(module).pop("_compiled_call_impl", None) or entry.compiled
        return entry

    def below(self) -> Iterator["Entry"]:
        """This entry and those of its submodules, made if need be. A module on another mesh is another model."""
        # Where `torch.compile` has wrapped a block, gathering around the wrapper keeps the graph inside it whole.
        inner = Entry.of(self.module._orig_mod) if "_orig_mod" in self.module._modules else None  # type: ignore[arg-type]
        if inner and inner.mark and inner.mark.is_block:
            self.mark, inner.mark = inner.mark, None
        yield self
        assert self.root.mark is not None
        for child in self.module.children():
            if has_parameters(child):
                entry = Entry.install(child)
                if entry.mark is None or entry.mark.options.mesh == self.root.mark.options.mesh:
                    entry.root = self.root
                    yield from entry.below()

    def become_root(self) -> None:
        self.root = self
        for entry in self.below():
            entry.attach(None)

    def marks(self) -> dict[nn.Module, Mark]:
        return {entry.module: entry.mark for entry in self.root.below() if entry.mark is not None}

    @uncompiled(callees=True)
    def ready_site(self, *, keep_unsharded: bool = False) -> Site:
        """Build the model's engine if it has none, or if the model has changed shape. All ranks do so together."""
        if self.site is not None:
            engine = self.site.engine
            if not keep_unsharded:
                engine.reshard()
            if not engine.is_idle or not engine.structure.is_outdated():
                return self.site
        root = self.root
        self.attach(None)
        sites = assemble(root.module, root.marks(), root.switches, root.guard)
        for entry in root.below():
            entry.attach(sites[entry.module])
        if self.site is None:
            raise TwinshardError(
                f"This {type(self.module).__name__} is no longer part of a sharded model. Call twinshard.shard on it."
            )
        return self.site

    @property
    def engine(self) -> Engine | None:
        return self.root.site.engine if self.root.site else None

    @uncompiled(callees=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if not self._opens_units:
                return type(self.module)._call_impl(self.module, *args, **kwargs)
            graph_break()
        site = self.site
        is_inside = self.root.guard.is_inside()
        if self._opens_units or site is None or not site.units <= site.engine.held:
            return self._enter(args, kwargs) if is_inside else self._forward_pass(args, kwargs)
        if not is_inside and not site.units <= site.engine.unsharded:  # They are another thread's, or were left behind.
            return self._forward_pass(args, kwargs)
        if site.weight is not None and (self._is_large or site.engine.tape) and len(args) == 1 and not self.compiled:
            output = call_linear(site, site.weight, args[0])
            if output is not None:
                return output
        return self._call_module(*args, **kwargs)

    @uncompiled(callees=False)
    def _call_module(self, *args: Any, **kwargs: Any) -> Any:
        if self.compiled is not None:
            return self.compiled(*args, **kwargs)
        return type(self.module)._call_impl(self.module, *args, **kwargs)

    @uncompiled(callees=False)
    def _forward_pass(self, args: Any, kwargs: Any) -> Any:
        """The outermost call. However it ends, it leaves the shards in their modules, and the model free."""
        guard, thread, hooks = self.root.guard, get_ident(), saved_tensor_hooks_in_force()
        try:
            self.begin_pass()
            if (
                self is self.root
                and self.mark
                and self.mark.is_block is None
                and self.mark.options.mesh.device_type != "cpu"
            ):
                args, kwargs = _moved((args, kwargs), self.mark.options.mesh.device_type)
            return self._enter(args, kwargs)
        except BaseException:
            if guard.forward_thread == thread:
                self.abandon_pass(hooks)
            raise
        finally:
            if guard.forward_thread == thread:
                guard.forward_thread = None

    @uncompiled(callees=True)
    def begin_pass(self) -> None:
        self.root.guard.begin_forward()
        if self.engine is not None:
            # A method from `register_fsdp_forward_method` that raised has left its hooks.
            while (hooks := saved_tensor_hooks_in_force()) and Saver.belongs_to(hooks, self.engine.uses):
                pop_saved_tensor_hooks()
            self.engine.recover()

    @uncompiled(callees=True)
    def reshard(self) -> None:
        """Make sure that the modules hold their shards, unless this is called from within a pass."""
        guard, thread = self.root.guard, get_ident()
        if not guard.is_inside():
            try:
                self.begin_pass()
            finally:
                if guard.forward_thread == thread:
                    guard.forward_thread = None
        if self.engine is not None:
            self.engine.reshard()

    @uncompiled(callees=True)
    def abandon_pass(self, hooks: object) -> None:
        """`hooks` are the saved-tensor hooks that were in force before the pass."""
        while saved_tensor_hooks_in_force() not in (hooks, None):
            pop_saved_tensor_hooks()
        if self.engine is not None and self.root.override is None:
            self.engine.recover(always=True)

    @uncompiled(callees=False)
    def _enter(self, args: Any, kwargs: Any) -> Any:
        args, kwargs = self.cast_inputs((args, kwargs))
        if self.root.override is not None:
            return self.cast_output(self.root.override(self._call_module, args, kwargs))
        return self.cast_output(call(self.ready_site(), self._call_module, args, kwargs))

    @uncompiled(callees=True)
    def cast_inputs(self, inputs: Any) -> Any:
        options = self.mark and self.mark.options
        return _cast(inputs, options.param_dtype) if options and options.param_dtype and options.cast_inputs else inputs

    @uncompiled(callees=True)
    def cast_output(self, output: Any) -> Any:
        dtype = self.mark and self.mark.options.output_dtype
        return _cast(output, dtype) if dtype else output

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy of a part, such as a head, works once it is put into the model."""
        twin = memo[id(self)] = type(self)(memo[id(self.module)])
        twin.root = copy.deepcopy(self.root, memo) if id(self.root.module) in memo else self.root
        twin.mark = copy.deepcopy(self.mark, memo)
        return twin

    def __reduce__(self) -> Any:
        raise TwinshardError("A part of a sharded model cannot be pickled. Save its state_dict() instead.")


def root_entry(model: nn.Module) -> Entry:
    """The root of the sharded model that `model` is, belongs to, or wraps."""
    entry = next((entry for module in model.modules() if (entry := Entry.of(module))), None)
    if entry is None:
        raise TwinshardError(f"This {type(model).__name__} is not sharded. Call twinshard.shard(model) first.")
    return entry.root


@uncompiled(callees=True)
def _moved(tree: Any, device: str) -> Any:
    """Scripts rely on FSDP2's root to move their inputs to the current GPU."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree)
