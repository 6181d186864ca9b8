"""Counts the memory that a sharded model holds, and has NCCL take its own before the first step."""

from collections.abc import Iterable

import torch

from twinshard._torch import tree_leaves
from twinshard.engine.engine import Engine
from twinshard.engine.units import sum_dtype
from twinshard.transport import groups

_BUFFER_KINDS = {
    "gather": "gather buffers",
    "resident": "resident weights",
    "reduce": "reduce buffers",
    "outer": "reduce buffers",
    "sum": "held gradients",
}


def local_bytes(tensors: Iterable[object]) -> int:
    return sum(
        getattr(tensor, "_local_tensor", tensor).nbytes for tensor in tensors if isinstance(tensor, torch.Tensor)
    )


def optimizer_bytes(engine: Engine) -> int:
    states = [
        optimizer.state.get(parameter) for optimizer in engine.optimizers for parameter in engine.structure.members
    ]
    return local_bytes(tree_leaves(states))


def warm_up_links(engine: Engine) -> None:
    """Connect all that the model's transfers will use. All ranks must call it, after comparing their options."""
    if engine.in_place:
        return
    options = engine.options
    dtypes = {form.dtypes[0] for unit in engine.units for form in unit.gradients(options.reduce_dtype)}
    # Ranks that froze different parameters get their error from the first pass, so they must not part ways here.
    (narrow,) = groups.maximum([any(dtype != sum_dtype(dtype) for dtype in dtypes)], options.mesh)
    engine.transport.warm_up(
        narrow_gradients=bool(narrow), narrow_partial_sums=bool(narrow) and options.reduce_dtype == torch.bfloat16
    )


def memory_by_kind(engine: Engine) -> dict[str, int]:
    parameters = engine.structure.members
    sizes = {
        "shards": local_bytes(parameters),
        "gradients": local_bytes(parameter.grad for parameter in parameters),
        "optimizer state": optimizer_bytes(engine),
    } | dict.fromkeys(_BUFFER_KINDS.values(), 0)
    for resource, buffer in engine.executor.buffers.items():
        sizes[_BUFFER_KINDS[resource.kind]] += buffer.memory.nbytes
    return sizes | {
        "host-local copies": local_bytes(engine.executor.host_copies.values()),
        "transfer scratch": engine.transport.scratch_bytes,
    }
