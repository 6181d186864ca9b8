"""One call of a module that brings units into use."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from twinshard._torch import has_hooks, pop_saved_tensor_hooks, profiler_range, push_saved_tensor_hooks, uncompiled
from twinshard.engine import linear
from twinshard.engine.engine import Engine
from twinshard.engine.recompute import recomputed
from twinshard.engine.saved import Saver
from twinshard.engine.units import Member
from twinshard.errors import TwinshardError


class Site(NamedTuple):
    """A module's place in its engine."""

    engine: Engine
    module: nn.Module
    name: str
    units: frozenset[int]
    has_blocks: bool  # is a block or contains one
    weight: Member | None  # if it is a plain `nn.Linear`

    @property
    def expected_units(self) -> frozenset[int] | None:
        """What a call will probably need. None stands for all units."""
        return None if self.has_blocks and self.module not in self.engine.choices else self.units


class Call:
    """From its construction until `close`, the site's weights are whole and autograd saves through a `Saver`."""

    @uncompiled(callees=True)
    def __init__(self, site: Site, tape: linear.Tape | None) -> None:
        self.site, engine = site, site.engine
        engine.hold(site.units, prefetch=site.has_blocks)
        try:
            saver = Saver(site.name, engine.uses, partial(engine.resume, engine.thread))
            saver.on_save = engine.observer.call_begins(site.module)
            push_saved_tensor_hooks(saver.pack, saver.unpack)
        except BaseException:
            engine.release(site.units)
            raise
        self._outer_tape, engine.tape = engine.tape, tape

    @uncompiled(callees=True)
    def close(self, output: object, *, failed: bool) -> None:
        engine = self.site.engine
        engine.tape = self._outer_tape
        pop_saved_tensor_hooks()
        engine.observer.call_ends(self.site.module, output)
        engine.release(self.site.units, check=not failed)


@uncompiled(callees=False)
def call(site: Site, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    engine, failed = site.engine, True
    engine.begin_call((args, kwargs), site.expected_units)
    try:
        choice = engine.choices.get(site.module)
        gauge = engine.observer.call_enters(site.module, (args, kwargs))
        if choice is None or choice.recompute == "nothing" or not torch.is_grad_enabled():
            output = _run(site, method, args, kwargs, gauge or engine.tape)
        else:
            tape = gauge or (linear.Tape() if choice.recompute == "cheap" else None)
            output = recomputed(site.module, partial(_run, site, method), args, kwargs, tape)
        failed = False
        return output
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" not in str(error) or isinstance(error, TwinshardError):
            raise
        raise TwinshardError(
            f"{site.name} used a shard where it needs a whole tensor. A block's parameters are whole only while the "
            "block or one of its submodules is being called. Read them in there, or leave that block out of `blocks`."
            f"\n{error}"
        ) from error
    finally:
        engine.end_call(failed=failed)


@uncompiled(callees=False)
def _run(site: Site, method: Callable[..., Any], args: Any, kwargs: Any, tape: linear.Tape | None) -> Any:
    opened, output, failed = Call(site, tape), None, True
    try:
        with profiler_range("forward", site.name):
            output = method(*args, **kwargs)
        failed = False
        return output
    finally:
        opened.close(output, failed=failed)


@uncompiled(callees=True)
def call_linear(site: Site, member: Member, x: Any) -> torch.Tensor | None:
    """Run a linear layer whose unit is in use, or return None if it must take the stock path."""
    engine, module = site.engine, site.module
    if not torch.is_grad_enabled() or type(module) is not nn.Linear or "forward" in vars(module) or has_hooks(module):
        return None
    use, weight = engine.uses[engine.structure.unit_of[member].number], module._parameters.get("weight")
    if weight is None or weight is not use.weights[member] or not linear.takes(x, weight):
        return None
    if engine.tape is None and (engine.in_place or not weight.requires_grad):
        return None
    return linear.linear(x, weight, module._parameters.get("bias"), use, member, engine.tape)
