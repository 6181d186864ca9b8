"""Keeps `generate` in step over ranks that need different numbers of forward passes.

Transformers' `synced_gpus` has a finished rank go on decoding. That overflows a static cache or a table of positions,
adds tokens to a cache that is returned, and misses the extra passes of guidance, drafts and chunked prefill.
Here the ranks agree on each pass instead, and a rank that does not need it joins its all-gathers and computes nothing.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from twinshard._torch import FSDP_MANAGED_FLAGS
from twinshard.checkpoint.state import running_state
from twinshard.engine.runtime import forward
from twinshard.engine.runtime.hooks import ModelState, ModuleHook

_local = threading.local()  # It has `turns` while this thread is generating.


def generate(model: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the stock method with no more forward passes than this rank needs. Every rank must call it."""
    state = running_state(model)
    if state is None or state.guard.is_inside():
        return stock(model, *args, **kwargs)
    if "synced_gpus" in kwargs:
        kwargs["synced_gpus"] = False
    # Transformers would capture CUDA graphs for a static cache, which take each weight to have an address of its own.
    changes = {FSDP_MANAGED_FLAGS[0]: False, "get_compiled_call": lambda *_: model.__call__}
    with ExitStack() as stack:
        stack.enter_context(replaced(model, changes))
        if hasattr(_local, "turns"):  # A wrapper's `generate` has called this one, or this model drafts for another.
            return stock(model, *args, **kwargs)
        assistant = kwargs.get("assistant_model")
        other = None if assistant is None else running_state(assistant)
        turns = _Turns(list(dict.fromkeys([state, other or state])))
        stack.enter_context(replaced(_local, {"turns": turns}))
        for each in turns.states:
            stack.enter_context(replaced(each, {"before_pass": turns.wait_for}))
        result = stock(model, *args, **kwargs)
        turns.wait_for(None)
        return result


class _Turns:
    """Decides which module the ranks call next. It is valid for one call of `generate`."""

    def __init__(self, states: list[ModelState]) -> None:
        self.states = states
        infos = [state.root.ready_info(keep_pinned=True) for state in states]
        self._transport = infos[0].engine.transport
        self._hooks = [hook for state in states for hook in state.root.below()]
        self._numbers = {hook: number for number, hook in enumerate(self._hooks, 1)}

    def wait_for(self, wanted: ModuleHook | None) -> None:
        """Join other ranks' passes until it is the turn of `wanted`, or with None until all ranks have finished."""
        own = 0 if wanted is None else self._numbers[wanted]
        while (number := self._agree(own)) != own:
            hook = self._hooks[number - 1]
            with torch.no_grad():
                _join(hook) if hook.model.guard.is_inside() else hook.model.run_pass(_join, hook)

    def _agree(self, own: int) -> int:
        """Return the lowest number that a rank has, apart from 0. Usually they have only one, and flags can say so."""
        width = len(self._hooks).bit_length()
        bits = [bool(own >> place & 1) for place in range(width)]
        anywhere = self._transport.agree("generate", [*bits, *[own > 0 and not bit for bit in bits]])()
        ones, zeros = anywhere[:width], anywhere[width:]
        if any(one and zero for one, zero in zip(ones, zeros, strict=True)):
            return min(filter(None, self._transport.collect(own)))
        return sum(one << place for place, one in enumerate(ones))


def _join(hook: ModuleHook) -> None:
    """A pass that skips every block still takes part in the collectives of the ranks that run them."""
    info = hook.ready_info()
    forward.begin_call(info, ((), {}))
    forward.end_call(info.engine, failed=False)


@contextmanager
def replaced(owner: object, values: dict[str, Any]) -> Iterator[None]:
    """Give an object other attributes for a while."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(before)
