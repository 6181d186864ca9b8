"""A causal LM's head and loss, computed one slice of the vocabulary at a time.

The model's own `forward` still runs. Its head returns a placeholder that records what is done to the logits,
such as scaling or soft-capping, until they reach `cross_entropy`. Any other use computes them in full, so an
unknown model costs memory, and never gets another loss than its own.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twinshard.errors import TwinshardError

Model = TypeVar("Model", bound=nn.Module)
Step = Callable[[Tensor], Tensor]

# Slices that stay in a CPU's cache, or that keep a GPU's matrix units busy.
_CPU_CHUNK_BYTES, _GPU_CHUNK_BYTES = 8 << 20, 128 << 20
_HOOKS_ATTRIBUTE = "_twinshard_chunked_head"
_ELEMENTWISE = {"mul", "__mul__", "__rmul__", "div", "__truediv__", "tanh", "sigmoid", "float", "to", "contiguous"}


def chunked_loss(model: Model, *, chunk_bytes: int | None = None) -> Model:
    """Make a transformers causal LM compute `loss` without holding all its logits. In place.

    A call with `labels=` returns the same loss and gradients as before, and no `logits`; other calls do not
    change. Each slice has about `chunk_bytes` of fp32 logits. Call it before or after `shard`, or PEFT.
    """
    causal_lm: Any = model
    if hasattr(causal_lm, "peft_config") and hasattr(causal_lm, "get_base_model"):
        causal_lm = causal_lm.get_base_model()
    head = causal_lm.get_output_embeddings() if hasattr(causal_lm, "get_output_embeddings") else None
    if head is None:
        raise TwinshardError(f"{type(model).__name__} has no language-model head. Pass a transformers causal LM.")
    if (hooks := vars(causal_lm).get(_HOOKS_ATTRIBUTE)) is None:
        hooks = vars(causal_lm)[_HOOKS_ATTRIBUTE] = _HeadHooks()
        causal_lm.register_forward_pre_hook(hooks.before_model, with_kwargs=True)
        causal_lm.register_forward_hook(hooks.after_model, prepend=True, always_call=True)
        head.register_forward_pre_hook(hooks.before_head)
        head.register_forward_hook(hooks.after_head, prepend=True)
    hooks.chunk_bytes = chunk_bytes
    return model


class _HeadHooks:
    """Runs the head on no tokens, and replaces its output with a placeholder. Its state lasts for one forward."""

    chunk_bytes: int | None = None
    has_labels = False
    hidden: Tensor | None = None

    def before_model(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.has_labels = kwargs.get("labels") is not None

    def before_head(self, head: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        # An adapter or a quantised weight computes more than `linear(hidden, weight, bias)`.
        plain = type(head).forward is nn.Linear.forward and type(head.weight) in (Tensor, nn.Parameter)
        if not (self.has_labels and plain and len(args) == 1):
            return None
        self.hidden = args[0]
        return (args[0][:0],)

    def after_head(self, head: nn.Linear, args: tuple[Any, ...], empty: Tensor) -> Tensor | None:
        hidden, self.hidden = self.hidden, None
        if hidden is None:
            return None
        # The empty output has the dtype that autocast chose.
        operands = [None if tensor is None else tensor.to(empty.dtype) for tensor in (hidden, head.weight, head.bias)]
        like = torch.empty(*hidden.shape[:-1], empty.shape[-1], dtype=empty.dtype, device="meta")
        chunk_bytes = self.chunk_bytes or (_CPU_CHUNK_BYTES if hidden.is_cpu else _GPU_CHUNK_BYTES)
        return _Logits.make(operands, (), like, chunk_bytes)

    def after_model(self, model: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        had_labels, self.has_labels, self.hidden = self.has_labels, False, None
        if had_labels and isinstance(output, Mapping):
            return type(output)(**{key: value for key, value in output.items() if not isinstance(value, _Logits)})
        if had_labels and isinstance(output, tuple):
            return tuple(None if isinstance(value, _Logits) else value for value in output)
        return None


class _Logits(Tensor):
    """Stands for `steps(linear(*operands))`, in the shape and dtype of `like`."""

    operands: list[Any]
    steps: tuple[Step, ...]
    like: Tensor
    chunk_bytes: int
    whole: Tensor | None

    @staticmethod
    def make(operands: list[Any], steps: tuple[Step, ...], like: Tensor, chunk_bytes: int) -> "_Logits":
        logits = operands[0].new_empty(0).as_subclass(_Logits)
        vars(logits).update(operands=operands, steps=steps, like=like, chunk_bytes=chunk_bytes, whole=None)
        return logits

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], _Logits) and args[0].whole is None:
            result = args[0].defer(function, args[1:], kwargs)
            if result is not None:
                return result
        return function(*_computed(args), **{key: _computed(value) for key, value in kwargs.items()})

    def defer(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of `function(self, ...)`, or None if it takes the whole logits."""
        name = function.__name__
        if function is F.cross_entropy:
            return self.cross_entropy(*args, **kwargs)
        if name == "__get__" and function.__self__.__name__ == "device":
            return self.operands[0].device
        if name in ("size", "dim") or (name == "__get__" and function.__self__.__name__ in ("shape", "dtype", "ndim")):
            return function(self.like, *args, **kwargs)
        if not all(isinstance(value, int | float | torch.dtype) for value in (*args, *kwargs.values())):
            return None

        def step(logits: Tensor) -> Tensor:
            return function(logits, *args, **kwargs)

        if name in _ELEMENTWISE:
            return _Logits.make(self.operands, (*self.steps, step), step(self.like), self.chunk_bytes)
        if name in ("view", "reshape") and args == (-1, self.like.shape[-1]):
            return _Logits.make(self.operands, self.steps, step(self.like), self.chunk_bytes)
        return None

    def cross_entropy(
        self, target: Tensor, *, ignore_index: int, reduction: str, label_smoothing: float, **others: Any
    ) -> Tensor | None:
        usual = not label_smoothing and reduction != "none" and all(value is None for value in others.values())
        if not usual or self.like.dim() != 2 or target.shape != self.like.shape[:1]:
            return None
        if self.like.dtype not in (torch.float32, torch.float64) or 4 * self.like.numel() <= self.chunk_bytes:
            return None
        hidden, weight, bias = self.operands
        counted = target != ignore_index
        target = target.where(counted, 0)
        # The lookup fails on a label outside the vocabulary, as `cross_entropy` does. The slices would miss it.
        counted = counted & counted.new_ones(len(weight)).index_select(0, target)
        width = max(1, self.chunk_bytes // (4 * len(target)))
        width = width // 64 * 64 or width  # aligned matrices multiply faster
        losses = _SlicedCrossEntropy.apply(hidden.flatten(0, -2), weight, bias, target, self.steps, width)
        total = losses.where(counted, 0).sum()
        return total if reduction == "sum" else total / counted.sum()


def _computed(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_computed(item) for item in value)
    if not isinstance(value, _Logits):
        return value
    if value.whole is None:
        value.whole = _apply(value.steps, F.linear(*value.operands)).view(value.like.shape)
    return value.whole


def _apply(steps: tuple[Step, ...], logits: Tensor) -> Tensor:
    for step in steps:
        logits = step(logits)
    return logits


def _slices(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, width: int
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Each slice of the vocabulary, the head's output there, each target's column, and whether it is in the slice."""
    for start in range(0, len(weight), width):
        words = slice(start, start + width)
        raw = F.linear(hidden, weight[words], None if bias is None else bias[words])
        column = (target - start).clamp(0, raw.shape[1] - 1)
        yield words, raw, column[:, None], (column + start == target)[:, None]


class _SlicedCrossEntropy(torch.autograd.Function):
    """Each token's loss. Backward computes the logits again.

    Slices of the vocabulary, not of the tokens, let each row of the weight's gradient come from one product.
    Summing it over slices of tokens would take an fp32 copy of the head, which can outweigh the logits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        steps: tuple[Step, ...],
        width: int,
    ) -> Tensor:
        normaliser = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
        chosen = torch.zeros_like(normaliser)
        for _, raw, column, inside in _slices(hidden, weight, bias, target, width):
            logits = _apply(steps, raw)
            normaliser = normaliser.logaddexp(logits.logsumexp(1, keepdim=True))
            chosen = logits.gather(1, column).where(inside, chosen)
        ctx.save_for_backward(hidden, weight, bias, target, normaliser)
        ctx.steps, ctx.width = steps, width
        return (normaliser - chosen).squeeze(1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, target, normaliser = ctx.saved_tensors
        grad_hidden = torch.zeros_like(hidden, dtype=normaliser.dtype)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for words, raw, column, inside in _slices(hidden, weight, bias, target, ctx.width):
            with torch.enable_grad():
                logits = _apply(ctx.steps, raw.requires_grad_())
            grad = (logits - normaliser).exp_().scatter_add_(1, column, -inside.to(logits.dtype))
            (grad,) = torch.autograd.grad(logits, raw, grad.mul_(grad_losses[:, None]))
            grad_hidden += grad @ weight[words]
            if grad_weight is not None:
                torch.mm(grad.T, hidden, out=grad_weight[words])
            if grad_bias is not None:
                grad_bias[words] = grad.sum(0)
        return grad_hidden.to(hidden.dtype), grad_weight, grad_bias, None, None, None
