"""The class of parameters and gradients: a DTensor that reads and writes like the whole tensor that it stands for.

A stock DTensor drops writes to its rows, gives `.item()` of one rank's share of a sum, and refuses to meet a plain
tensor. Here what is right on the shards alone stays there, which covers an optimizer's step. Anything else is computed
whole at once, on every rank, so that a single rank may read the result later. `ops` decides which is which.

The classes override `__torch_function__` alone. Torch 2.11 ignores a DTensor subclass's `__torch_dispatch__`, and
later versions would leave their fast path for it. In a compiled graph, operations keep their stock meaning.
"""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from twinshard._torch import (
    allow_foreach,
    gradient_hook_tables,
    is_tracing,
    local_tensor,
    make_dtensor,
    replace_data,
    spec_of,
    uncompiled,
    without_torch_function,
)
from twinshard.engine.params import ops, step_ops, whole
from twinshard.engine.params.op_kinds import Kind, Op
from twinshard.errors import TwinshardError

_GRAD: Any = torch.Tensor.grad


@uncompiled(callees=True)
def _torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    op, kwargs = Op.of(func), kwargs or {}
    if op.kind is Kind.BY_TYPE:
        return _call_as_stock(ops.Call(op, args, kwargs))
    with without_torch_function():
        if op.kind is Kind.METADATA:
            return func(*args, **kwargs)
        if is_tracing():
            # A partial result that leaves the graph is then completed when it is read. One that needs a gradient
            # must stay stock, because the compiled backward expects a gradient of its class.
            result = func(*args, **kwargs)
            return result if getattr(result, "requires_grad", True) else adopt(result)
        if op.kind is Kind.FOREACH:
            results = step_ops.run_foreach(op, args, kwargs)
            return results if op.writes else _adopt_results(results, ops.tensors_in(args))
        if args and type(args[0]) is ShardedTensor:
            if op.kind is Kind.SAME_LAYOUT:
                return adopt(func(*args, **kwargs))
            if op.kind is Kind.POINTWISE and not torch.is_grad_enabled():
                result = step_ops.run_pointwise(op, args, kwargs)
                if result is not ops.UNHANDLED:
                    return adopt(result)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not op.is_initializer):
            return _adopt_results(ops.run(call := ops.Call(op, args, kwargs)), call.tensors)


def _adopt_results(result: Any, arguments: Iterable[torch.Tensor]) -> Any:
    """Give our classes to the tensors that a call has made."""
    plain: set[int] | None = None
    for tensor in result if isinstance(result, list | tuple) else [result]:
        if type(adopt(tensor)) is torch.Tensor:
            if plain is None:
                plain = {id(each) for each in arguments if not isinstance(each, DTensor | WholeTensor)}
            if not plain or ops.SOURCE in vars(tensor):
                tensor.__class__ = WholeTensor
    return result


class ShardedTensor(DTensor):
    """A parameter, a gradient, or what was computed from them element by element. It holds what a DTensor holds."""

    __slots__ = ()
    __torch_function__: Any = classmethod(_torch_function)

    # Optimizers read these for every parameter, and `__torch_function__` would cost them a Python call each time.
    dtype = property(attrgetter("_local_tensor.dtype"))
    device = property(attrgetter("_local_tensor.device"))
    is_sparse = property(attrgetter("_local_tensor.is_sparse"))

    @property
    @uncompiled(callees=True)
    def grad(self) -> Any:
        """Autograd and the engine make stock DTensors, which become ours as they are read."""
        with without_torch_function():
            grad = _GRAD.__get__(self)
        return adopt(grad) if type(grad) is DTensor else grad

    @grad.setter
    @uncompiled(callees=True)
    def grad(self, value: Any) -> None:
        with without_torch_function():
            _GRAD.__set__(self, value if value is None else _laid_out_like(self, value, ".grad"))

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    @uncompiled(callees=True)
    def data(self) -> Any:
        """Writes to it must not bump the shard's version, which on a lone rank autograd checks."""
        with without_torch_function():
            return adopt(make_dtensor(local_tensor(self).data, spec_of(self)))

    @data.setter
    @uncompiled(callees=True)
    def data(self, value: Any) -> None:
        """It takes new memory and leaves the old as it is, since `backup = weight.data` may still hold that."""
        with without_torch_function(), torch.no_grad():
            replace_data(self, whole.wrap(local_tensor(_laid_out_like(self, value, ".data")), spec_of(self)))
        ops.Source.num_writes += 1

    @uncompiled(callees=True)
    def full_tensor(self, *, grad_placements: Any = None) -> torch.Tensor:
        """Its gradient is averaged over the ranks. DTensor would keep each rank's own rows of that rank's gradient."""
        with without_torch_function():
            if grad_placements is None:
                return whole.gather(self)
            return super().full_tensor(grad_placements=grad_placements)

    @staticmethod
    def __tensor_unflatten__(*args: Any, **kwargs: Any) -> Any:
        """Compiled code checks that its inputs have the class that it was traced with."""
        return adopt(DTensor.__tensor_unflatten__(*args, **kwargs))

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        return super().register_hook(_Hook(hook))

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> Any:
        return super().register_post_accumulate_grad_hook(_Hook(hook))


class WholeTensor(torch.Tensor):
    """An ordinary tensor that was computed from shards alone, such as a norm or a row. Every rank has all of it.

    If it is a view, writes to it reach the shard. Together with any other tensor, it gives a plain one.
    """

    __slots__ = ()
    __torch_function__: Any = classmethod(_torch_function)

    def full_tensor(self, *, grad_placements: Any = None) -> torch.Tensor:
        """Scripts for FSDP2 call this or `to_local` on a norm."""
        copy = self.clone()
        copy.__class__ = torch.Tensor
        return copy

    to_local = full_tensor


allow_foreach(ShardedTensor)


def adopt(value: Any) -> Any:
    """Make a stock DTensor one of ours, in place. Anything else is returned as it is."""
    if type(value) is DTensor:
        value.__class__ = ShardedTensor
    return value


def adopt_parameter(parameter: torch.Tensor) -> None:
    """Like `adopt`, and the gradient hooks that it has already get our class too."""
    for table in gradient_hook_tables(adopt(parameter)):
        table.update({key: _Hook(hook) for key, hook in table.items() if not isinstance(hook, _Hook)})


class _Hook:
    """Hands a user's hook our class, and shards a whole gradient that it returns."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook = hook

    def __call__(self, tensor: DTensor) -> Any:
        result = self._hook(adopt(tensor))
        with without_torch_function():
            return result if result is None else _laid_out_like(tensor, result, "A hook's result")


def _laid_out_like(shard: DTensor, value: torch.Tensor, what: str) -> Any:
    if ops.is_alike(value, shard):
        return value
    if value.shape != shard.shape:
        raise TwinshardError(
            f"{what} has shape {tuple(value.shape)}, but the sharded tensor has {tuple(shard.shape)}. "
            "To change a parameter's shape, assign a new nn.Parameter inside twinshard.gathered()."
        )
    if isinstance(value, DTensor):
        whole.expect_all_ranks(value, what)
        value = whole.gather(value)
    elif source := vars(value).get(ops.SOURCE):
        source.refresh(what, before_write=False)
    return whole.scatter(value, shard)


def _call_as_stock(call: ops.Call) -> Any:
    """Give the arguments torch's own classes for the call. So a pickle names none of ours, and loads anywhere."""
    name, first = call.op.name, call.tensors[0]
    if name == "__format__" and isinstance(first, DTensor) and not first.ndim:
        return format(first.item(), *call.args[1:])
    ours = {id(each): (each, type(each)) for each in call.tensors if type(each) in (ShardedTensor, WholeTensor)}
    source = vars(first).pop(ops.SOURCE, None)
    try:
        if source and name != "backward":
            with without_torch_function():
                source.refresh(name, before_write=False)
        for tensor, kind in ours.values():
            tensor.__class__ = kind.__bases__[0]
        result = call.run()
    finally:
        for tensor, kind in ours.values():
            tensor.__class__ = kind
        if source:
            vars(first)[ops.SOURCE] = source
    if name in ("grad", "__deepcopy__"):
        for tensor in ops.tensors_in([result]):
            adopt(tensor)
    return result
