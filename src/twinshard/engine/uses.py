"""A use of a unit: its whole weights stand in the modules, tied to one autograd node that takes their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from twinshard._torch import has_gradient_hooks, is_only_reference, make_dtensor, run_when_ready, will_accumulate
from twinshard.engine.buffers import Lease
from twinshard.engine.gradients import Gradients, Grads
from twinshard.engine.units import Form, Member, Unit
from twinshard.errors import TwinshardError


class Use:
    """The graph keeps this alive, so after `end` it holds no weights: that would pin their buffer."""

    def __init__(
        self,
        unit: Unit,
        lease: Lease | None,
        form: Form | None,
        gradients: Gradients,
        on_gradients: Callable[[Unit], None],
    ) -> None:
        """Without a `lease`, the shards are the whole weights. `form` describes the gradients, if any are wanted."""
        self.unit, self.lease, self.form, self.gradients, self.on_gradients = unit, lease, form, gradients, on_gradients
        self.num_holders = 0
        self._in_place = lease is None
        # `.data` gives each weight a version counter of its own, which gathers into the buffer do not bump.
        if lease is None:
            self.weights = {member: member.shard.detach() for member in unit.members}
        else:
            self.weights = {member: tensor.data for member, tensor in zip(unit.members, lease.tensors, strict=True)}
        self._installed: list[torch.Tensor] = []
        with torch.enable_grad():  # a model may switch gradients back on inside its forward
            if form is not None:
                outputs = _Weights.apply(self, *[member.parameter for member in form.members])
                self.weights.update(zip(form.members, outputs, strict=True))
                if unit.kind == "head":  # its gradient is the first to be complete, though its node is the oldest
                    run_when_ready(outputs[0].grad_fn)
            for member, weight in self.weights.items():
                if member.tensor_parallel:
                    whole = member.parameter
                    weight = DTensor.from_local(
                        weight, *member.tensor_parallel, shape=whole.shape, stride=whole.stride()
                    )
                self._installed.append(weight)
        for member, weight in zip(unit.members, self._installed, strict=True):
            for table, key in member.bindings:
                table[key] = weight

    def end(self) -> Member | None:
        """Put the shards back. Return a member whose gathered copy was written to, since that write is lost."""
        edited = None
        for (member, weight), installed in zip(self.weights.items(), self._installed, strict=True):
            if not self._in_place and weight._version:
                edited = member
            for table, key in member.bindings:
                if table.get(key) is not installed:
                    edited = member
                table[key] = member.parameter
        self.weights, self._installed, self.lease = {}, [], None
        return edited

    def differences(self, rank: int) -> list[bool]:
        """Which weights no longer equal this rank's shard. It sees `.data` edits too, but makes the host wait."""
        differences = []
        for member, weight in self.weights.items():
            shard = member.shard.to(weight.device, member.dtype).reshape(-1)
            own = weight.detach().reshape(-1)[rank * member.chunk_numel if member.shape else 0 :][: shard.numel()]
            differences.append(not torch.equal(own.view(torch.uint8), shard.view(torch.uint8)))
        return differences

    def slot(self, member: Member, dtype: torch.dtype) -> torch.Tensor | None:
        """The place in a reduce buffer where a member's gradient can be computed, if there is one."""
        if self._in_place or self.form is None or self.form.dtypes[0] != dtype or torch.is_grad_enabled():
            return None
        return self.gradients.slot(self, self.form, self.form.members.index(member))

    def backward(self, grads: Grads, accumulators: Sequence[Any]) -> Grads:
        assert self.form is not None
        members = self.form.members
        grads = [grad.to_dense() if grad is not None and grad.is_sparse else grad for grad in grads]
        if torch.is_grad_enabled():
            raise TwinshardError(
                f"The gradients of {self.unit.name} cannot be differentiated again, because they are summed over "
                "ranks. Use create_graph=True only for gradients of inputs, through torch.autograd.grad."
            )
        if self._in_place:
            return [
                grad if grad is None else self._as_shard(grad, member)
                for member, grad in zip(members, grads, strict=True)
            ]
        self.on_gradients(self.unit)
        wanted = [will_accumulate(node) for node in accumulators]
        grads = [None if wants is False else grad for grad, wants in zip(grads, wanted, strict=True)]
        if None in wanted or any(has_gradient_hooks(member.parameter) for member in members):
            return self.gradients.reduce_now(self, self.form, grads)
        self.gradients.contribute(self, self.form, grads)
        return [None] * len(members)

    def _as_shard(self, grad: torch.Tensor, member: Member) -> DTensor:
        if not (is_only_reference(grad) and grad.is_contiguous()) or self.gradients.divisor != 1:
            grad = (grad / self.gradients.divisor).contiguous()
        return make_dtensor(grad, member.parameter._spec)


class _Weights(torch.autograd.Function):
    """From the shards to the whole weights. Autograd runs it once all gradients of this use are there."""

    @staticmethod
    def forward(ctx: Any, use: Use, *parameters: torch.Tensor) -> tuple[torch.Tensor, ...]:
        assert use.form is not None
        ctx.use = use
        ctx.set_materialize_grads(False)
        return tuple([use.weights[member] for member in use.form.members])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.use.backward(grads, [node for node, _ in ctx.next_functions])
