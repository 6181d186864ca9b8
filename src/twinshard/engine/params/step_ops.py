"""The calls that clipping and optimizers make for every parameter at every step, which must stay cheap.

A write to shards that are split alike goes straight to their local tensors. That skips DTensor's dispatch, and so pays
for the `__torch_function__` that brought the call here.
"""

from collections import defaultdict
from contextlib import suppress
from math import inf
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from twinshard._torch import local_tensor, placements_of
from twinshard.engine.params import whole
from twinshard.engine.params.op_kinds import Op
from twinshard.engine.params.ops import SOURCE, UNHANDLED, Call, Source, is_alike, on_one_mesh, partial_max_norm, run

_Args = tuple[Any, ...]


def run_pointwise(op: Op, args: _Args, kwargs: dict[str, Any]) -> Any:
    """Only for a shard with numbers and shards like it, and without gradients."""
    first, parts = args[0], []
    for each in args:
        if isinstance(each, torch.Tensor):
            if not is_alike(each, first):
                return UNHANDLED
            each = local_tensor(each)
        parts.append(each)
    if whole.is_partial(first) or (kwargs and any(isinstance(each, torch.Tensor) for each in kwargs.values())):
        return UNHANDLED
    if not op.writes:
        with suppress(NotImplementedError):  # DTensor has no rule for this function.
            return UNHANDLED if op.name == "where" else op.func(*args, **kwargs)
        return UNHANDLED
    op.func(*parts, **kwargs)
    increment_version(first)
    Source.num_writes += 1
    return first


def run_foreach(op: Op, args: _Args, kwargs: dict[str, Any]) -> Any:
    """One call for each mesh, one for plain tensors, and one for each position at which the lists mix them."""
    Source.num_writes += op.writes
    if op.name == "_foreach_norm":
        return _norms(Call(op, args, kwargs))
    lists = [each for each in args if isinstance(each, list | tuple) and each and isinstance(each[0], torch.Tensor)]
    if op.name.startswith("_fused_") and not isinstance(lists[-1][0], DTensor) and not lists[-1][0].ndim:
        lists = lists[:-1] or lists  # The step counts are plain.
    if all(issubclass(kind, DTensor) for each in lists for kind in set(map(type, each))) and on_one_mesh(lists[0]):
        return _on_one_mesh(op, args, kwargs, lists)

    def pick(indices: list[int]) -> _Args:
        return tuple([each[i] for i in indices] if isinstance(each, list | tuple) and each else each for each in args)

    results: dict[int, Any] = {}
    by_mesh: dict[object, list[int]] = defaultdict(list)
    for index, row in enumerate(zip(*lists, strict=True)):
        meshes = {each.device_mesh if isinstance(each, DTensor) else None for each in row}
        if len(meshes) == 1 and not any(SOURCE in vars(each) for each in row):
            by_mesh[meshes.pop()].append(index)
        else:
            single = Op.of(getattr(torch.Tensor, op.name.removeprefix("_foreach_")))
            row = tuple(each[0] if isinstance(each, list) else each for each in pick([index]))
            results[index] = run(Call(single, row, kwargs))
    for indices in by_mesh.values():
        results.update(zip(indices, op.func(*pick(indices), **kwargs) or (), strict=False))
    return None if op.writes else [results[index] for index in sorted(results)]


def _on_one_mesh(op: Op, args: _Args, kwargs: dict[str, Any], lists: list[Any]) -> Any:
    placements = list(map(placements_of, lists[0]))
    if (
        not op.writes
        or op.name.startswith("_amp_")  # DTensor tells all ranks of an infinity that one has found.
        or torch.is_grad_enabled()
        or whole.is_partial(lists[0][0])
        or any(isinstance(each, DTensor) for each in (*args, *kwargs.values()))
        or any(list(map(placements_of, each)) != placements for each in lists[1:])
    ):
        return op.func(*args, **kwargs)
    parts = {id(each): list(map(local_tensor, each)) for each in lists}
    op.func(*(parts.get(id(each), each) for each in args), **kwargs)
    increment_version(lists[0])
    return args[0]


def _norms(call: Call) -> Any:
    """Clipping adds the norms up in one collective, later. Any other caller gets them complete, also in one."""
    order = call.args[1] if len(call.args) > 1 else call.kwargs.get("ord", 2)
    if call.needs_grad or call.others or order <= 0 or not on_one_mesh(call.shards):
        single = Op.of(torch.linalg.vector_norm)
        return [run(Call(single, (tensor, order), {"dtype": call.kwargs.get("dtype")})) for tensor in call.tensors]
    norms = call.run() if order < inf else list(map(partial_max_norm, call.shards))
    if whole.is_called_from(whole.CLIPPING):
        return norms
    stacked: Any = torch.stack(norms)
    whole.expect_all_ranks(stacked, call.op.name)
    return [each.to(norm.dtype) for each, norm in zip(whole.gather(stacked), norms, strict=True)]
