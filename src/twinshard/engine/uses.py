"""A use of a unit: its whole weights stand in the modules, tied to the autograd nodes that take their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from twinshard._torch import (
    gradient_references,
    graph_task_id,
    has_gradient_hooks,
    make_dtensor,
    run_when_ready,
    unshared_gradient_references,
    will_accumulate,
)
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
        forms: Sequence[Form],
        gradients: Gradients,
        on_gradients: Callable[[Form], None],
    ) -> None:
        """Without a `lease`, the shards are the whole weights. `forms` are the parts of the gradient."""
        self.unit, self.lease, self.forms = unit, lease, forms
        self._gradients, self._on_gradients = gradients, on_gradients
        self.num_holders = 0
        self.in_place = lease is None
        self._progress = (-1, 0)  # a backward pass, and the last part that it has reduced
        # `.data` gives each weight a version counter of its own, which gathers into the buffer do not bump.
        if lease is None:
            self.weights = {member: member.shard.detach() for member in unit.members}
        else:
            self.weights = {member: tensor.data for member, tensor in zip(unit.members, lease.tensors, strict=True)}
        self._installed: list[torch.Tensor] = []
        with torch.enable_grad():  # a model may switch gradients back on inside its forward
            link = None
            for form in forms:
                link, *outputs = _Weights.apply(self, form, link, *[member.parameter for member in form.members])
                self.weights.update(zip(form.members, outputs, strict=True))
                # Autograd would leave these older nodes until the end of the block, or for the head of the model.
                if form.part or unit.kind == "head":
                    run_when_ready(link.grad_fn)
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
            if not self.in_place and weight._version:
                edited = member
            for table, key in member.bindings:
                if table.get(key) is not installed:
                    edited = member
                table[key] = member.parameter
        self.weights, self._installed, self.lease = {}, [], None
        return edited

    def slot(self, member: Member, dtype: torch.dtype) -> torch.Tensor | None:
        """The place in a reduce buffer where a member's gradient can be computed, if there is one."""
        form = next(form for form in self.forms if member in form.members)
        if self.in_place or form.dtypes[0] != dtype or torch.is_grad_enabled():
            return None
        return self._gradients.slot(self, form, form.members.index(member))

    def backward(self, form: Form, grads: Grads, accumulators: Sequence[Any], references: Sequence[object]) -> Grads:
        grads = [grad.to_dense() if grad is not None and grad.is_sparse else grad for grad in grads]
        if torch.is_grad_enabled():
            raise TwinshardError(
                f"The gradients of {self.unit.name} cannot be differentiated again, because they are summed over "
                "ranks. Use create_graph=True only for gradients of inputs, through torch.autograd.grad."
            )
        if self.in_place:
            return self._as_shards(form, grads, references)
        self._on_gradients(form)
        # Parts are reduced from last to first on every rank, also on one whose graph does not reach the last.
        task, part = graph_task_id(), form.part or 0
        reduced = self._progress[1] if self._progress[0] == task else len(self.forms)
        for skipped in reversed(self.forms[part + 1 : reduced]):
            self._gradients.contribute(self, skipped, [None] * len(skipped.members))
        self._progress = (task, part)

        wanted = [will_accumulate(node) for node in accumulators]
        grads = [None if wants is False else grad for grad, wants in zip(grads, wanted, strict=True)]
        if None in wanted or any(has_gradient_hooks(member.parameter) for member in form.members):
            return self._gradients.reduce_now(self, form, grads)
        self._gradients.contribute(self, form, grads)
        return [None] * len(grads)

    def _as_shards(self, form: Form, grads: Grads, references: Sequence[object]) -> Grads:
        """A gradient is copied only if it shares its memory, as those of the terms of a sum do."""
        divisor, unshared = self._gradients.divisor, unshared_gradient_references(form.members[0].shard.device)
        shards: list[DTensor | None] = []
        for member, grad, counts in zip(form.members, grads, references, strict=True):
            if grad is not None and (divisor != 1 or counts not in unshared):
                grad = grad / divisor
            shards.append(None if grad is None else make_dtensor(grad.contiguous(), member.parameter._spec))
        return shards


class _Weights(torch.autograd.Function):
    """From the shards of one part to its whole weights. Autograd runs it once all their gradients are there.

    An empty tensor links each part to the one before, which therefore runs after it.
    """

    @staticmethod
    def forward(ctx: Any, use: Use, form: Form, link: object, *parameters: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.use, ctx.form = use, form
        ctx.set_materialize_grads(False)
        weights = [use.weights[member] for member in form.members]
        return weights[0].new_empty(0), *weights

    @staticmethod
    def backward(ctx: Any, link: None, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        references = gradient_references(grads) if ctx.use.in_place else ()
        accumulators = [node for node, _ in ctx.next_functions[-len(grads) :]]
        return None, None, None, *ctx.use.backward(ctx.form, grads, accumulators, references)
