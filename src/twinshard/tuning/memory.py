"""Counts the memory that a sharded model holds."""

from collections.abc import Iterable

import torch

from twinshard._torch import local_part, tree_leaves
from twinshard.engine.runtime.engine import Engine

_BUFFER_KINDS = {
    "gather": "gather buffers",
    "resident": "resident weights",
    "reduce": "reduce buffers",
    "outer": "reduce buffers",
    "sum": "held gradients",
}


def local_bytes(tensors: Iterable[object]) -> int:
    return sum(local_part(tensor).nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))


def optimizer_bytes(engine: Engine) -> int:
    states = [
        optimizer.state.get(parameter) for optimizer in engine.optimizers for parameter in engine.structure.params
    ]
    return local_bytes(tree_leaves(states))


def memory_by_kind(engine: Engine) -> dict[str, int]:
    parameters = engine.structure.params
    sizes = {
        "shards": local_bytes(parameters),
        "gradients": local_bytes(parameter.grad for parameter in parameters),
        "optimizer state": optimizer_bytes(engine),
    } | dict.fromkeys(_BUFFER_KINDS.values(), 0)
    for resource, buffer in engine.pool.buffers.items():
        sizes[_BUFFER_KINDS[resource.kind]] += buffer.memory.nbytes
    return sizes | {
        "host-local copies": local_bytes(engine.pool.host_copies.values()),
        "transfer scratch": engine.transport.scratch_bytes,
    }
