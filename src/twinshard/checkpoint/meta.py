"""Gives memory to a model that was sharded on the meta device, and keeps the buffers that no checkpoint holds."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from twinshard._torch import buffer_table, non_persistent_buffers
from twinshard.comm.groups import device_of
from twinshard.engine.params.initialize import initialize
from twinshard.engine.params.shards import place_buffers
from twinshard.engine.runtime.hooks import state_of
from twinshard.options import Options


def allocate(model: nn.Module) -> None:
    """Make room for a whole state dict, whose values are undefined until it is loaded. Call it on every rank."""
    options = _options_of(model)
    with keeping_unsaved_buffers(model):
        nn.Module.to_empty(model, device="cpu" if options.offload else device_of(options.mesh))
    place_buffers(model, options.mesh, from_first=False)


@contextmanager
def keeping_unsaved_buffers(model: nn.Module) -> Iterator[None]:
    """Around `to_empty`, which would leave garbage in non-persistent buffers such as rotary frequencies.

    Those that are on the meta device are first computed, by their modules' initialisers.
    """
    slots = [(buffer_table(module), key) for module in model.modules() for key in non_persistent_buffers(module)]
    slots = [(table, key) for table, key in slots if table.get(key) is not None]
    if blank := {table[key] for table, key in slots if table[key].is_meta}:
        with torch.random.fork_rng([]):
            initialize(model, (), blank, _options_of(model))
    values = [table[key] for table, key in slots]
    yield
    for (table, key), value in zip(slots, values, strict=True):
        table[key] = value.to(table[key].device)


def _options_of(model: nn.Module) -> Options:
    state = state_of(model)
    return state.configs()[state.root.module].options
