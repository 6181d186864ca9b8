"""Runs a transformers model forward and backward on tensors without memory, to learn what each block costs."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from twinshard._torch import FakeTensorMode, fake_tensor, parameter_table, tree_leaves
from twinshard.engine.params.blocks import find_blocks
from twinshard.engine.params.shards import bindings_of
from twinshard.engine.params.structure import group_parameters
from twinshard.engine.runtime.recompute import tensors_in
from twinshard.errors import TwinshardError
from twinshard.plan.hardware import KernelCost
from twinshard.plan.partition import GroupKind
from twinshard.tuning.activations import ActivationCounter, large_linear_weights, stored_bytes
from twinshard.tuning.models import blank, flops_per_token
from twinshard.tuning.recorder import FusedAttentionDropout, Recorder, total

# The first block is also charged for what all blocks share, such as the rotary tables, so a second one must run.
_NUM_RUN_OF_A_KIND = 2


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One rank's micro-batch, and how it is computed."""

    seq_len: int
    num_rows: int = 1
    dtype: torch.dtype = torch.bfloat16
    # Installs a loss that never holds all the logits, such as `twinshard.hf.loss.chunked_loss`.
    chunked_loss: Callable[[nn.Module], object] | None = None
    on_cpu: bool = False


class GroupShapes(NamedTuple):
    """The shapes in one parameter group."""

    name: str
    kind: GroupKind
    shapes: tuple[torch.Size, ...]


class BlockProfile(NamedTuple):
    """What a block costs, or everything outside the blocks. The keys of `sizes` are fields of `GroupCost`."""

    forward: KernelCost
    backward: KernelCost
    replay: KernelCost
    cheap_replay: KernelCost
    sizes: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What one micro-batch asks of any hardware."""

    batch: Batch
    groups: tuple[GroupShapes, ...]  # In the engine's order.
    blocks: tuple[BlockProfile, ...]
    outside: BlockProfile
    tied_bytes: int
    buffer_bytes: int
    useful_flops: float  # As `twinshard train` counts them for its MFU.

    @property
    def num_parameters(self) -> int:
        return sum(shape.numel() for group in self.groups for shape in group.shapes)


def profile(shape: Any, batch: Batch) -> Profile:
    """`shape` is a transformers config."""
    try:
        return _DryRun(shape, batch).profile()
    except Exception as error:  # The model's own code runs here, and may raise anything.
        raise TwinshardError(
            f"this {shape.model_type} model cannot run without weights ({type(error).__name__}: {error}). "
            "Check its config, or measure it with `twinshard bench`."
        ) from error


class _DryRun:
    """Owns a model without weights, which it patches and so can run only once.

    The recorder's phases are pairs of a block, or None outside the blocks, and what it does. A block with the same
    shapes as two that have run is skipped, and is given the costs of the second.
    """

    def __init__(self, shape: Any, batch: Batch) -> None:
        build = partial(AutoModelForCausalLM.from_config, shape, dtype=batch.dtype, trust_remote_code=False)
        self._model: Any = blank(build, torch.device("cpu"))
        self._batch, self._recorder, self._blocks = batch, Recorder(), find_blocks(self._model)
        self._run_as: dict[nn.Module, nn.Module] = {}
        self._kinds: dict[Hashable, list[nn.Module]] = defaultdict(list)
        self._replays: dict[nn.Module | None, KernelCost] = defaultdict(KernelCost)
        self._running: nn.Module | None = None
        self._latest: Any = None  # The output of the last block that ran.

    def profile(self) -> Profile:
        model, batch = self._model, self._batch
        tied = [parameter for parameter, bindings in bindings_of(model).items() if len(bindings) > 1]
        groups = tuple(
            GroupShapes(group.name, group.kind, tuple(parameter.shape for parameter in group.parameters))
            for group in group_parameters(model, self._blocks)
        )
        useful_flops = flops_per_token(model, batch.seq_len)
        self._step()
        costs = {block: self._block(block) for block in set(self._run_as.values())}
        tied_bytes = sum(parameter.nbytes for parameter in tied)
        return Profile(
            batch=batch,
            groups=groups,
            blocks=tuple(costs[self._run_as[block]] for block in self._blocks),
            outside=self._outside(tied_bytes),
            tied_bytes=tied_bytes,
            buffer_bytes=sum(buffer.nbytes for buffer in model.buffers()),
            useful_flops=useful_flops * batch.seq_len * batch.num_rows,
        )

    def _step(self) -> None:
        model, batch, mode = self._model, self._batch, FakeTensorMode(allow_non_fake_inputs=True)
        head = model.get_output_embeddings()
        head.register_forward_pre_hook(lambda _, args: _ToMeta.apply(*args, head.weight.detach(), mode))
        for parameter, bindings in bindings_of(model).items():
            fake = nn.Parameter(fake_tensor(parameter, mode))
            for table, key in bindings:
                table[key] = parameter if table is parameter_table(head) else fake
        self._counter = ActivationCounter((*model.parameters(), *model.buffers()))
        for block in self._blocks:
            block.forward = partial(self._call_block, block, block.forward)
            for layer in (each for each in block.modules() if type(each) is nn.Linear):
                layer.forward = partial(self._call_linear, layer.forward)  # type: ignore[method-assign]
        if batch.chunked_loss:
            batch.chunked_loss(model)
        # Tokens, positions and masks are real, so the model takes the branches that it takes in training.
        tokens = torch.zeros(batch.num_rows, batch.seq_len, dtype=torch.long)
        self._recorder.phase = (None, "embedding")
        with self._recorder:
            with (
                nullcontext() if batch.on_cpu else FusedAttentionDropout(),
                torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor),
            ):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            self._latest, self._recorder.phase = None, (None, "backward")
            loss.backward()
        self._recorder.phase = None

    def _call_block(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs = tensors_in((args, kwargs))
        alike = self._kinds[(*(p.shape for p in block.parameters()), None, *(tensor.shape for tensor in inputs))]
        if len(alike) == _NUM_RUN_OF_A_KIND:
            self._run_as[block] = alike[-1]
            return self._latest
        if not self._run_as:
            self._on_gradient(inputs, (None, "embedding"))
        alike.append(block)
        self._running = self._run_as[block] = block
        for tensor in inputs:
            self._counter.count(block, "input", tensor)
        self._recorder.phase = (block, "forward")
        self._latest = forward(*args, **kwargs)
        self._running, self._recorder.phase = None, (None, "forward")
        self._counter.sizes[block, "output"] = self._on_gradient(tree_leaves(self._latest), (block, "backward"))
        return self._latest

    def _call_linear(self, forward: Callable[..., Any], *args: Any) -> torch.Tensor:
        before = self._recorder.efforts[self._recorder.phase]
        output = forward(*args)
        spared, phase = self._recorder.efforts[self._recorder.phase], (self._running, "linear")
        self._recorder.efforts[phase] = total(self._recorder.efforts[phase], spared, _minus(before))
        self._counter.sizes[self._running, "linear"] += output.nbytes
        return output

    def _on_gradient(self, values: list[Any], phase: Hashable) -> int:
        """Enter `phase` when backward reaches the first of `values`, the hidden states. Return their size."""
        hidden = next(value for value in values if isinstance(value, torch.Tensor) and value.requires_grad)
        hidden.register_hook(lambda _: setattr(self._recorder, "phase", phase))
        return hidden.nbytes

    def _save(self, tensor: torch.Tensor) -> torch.Tensor:
        self._counter.count(self._running, "saved", tensor)
        # A recomputation stops once it has the last tensor that was saved.
        self._replays[self._running] = self._recorder.efforts[self._running, "forward"]
        return tensor

    def _block(self, block: nn.Module) -> BlockProfile:
        recorder, sizes = self._recorder, self._counter.sizes
        forward = recorder.efforts[block, "forward"]
        rise, _ = recorder.rise_bytes((block, "backward"), without=_direct_gradients(block))
        cheap = total(forward, _minus(recorder.efforts[block, "linear"]))
        stored = stored_bytes(sizes, block) | {"transient_bytes": sizes[block, "output"] + rise}
        return BlockProfile(forward, recorder.efforts[block, "backward"], self._replays[block], cheap, stored)

    def _outside(self, tied_bytes: int) -> BlockProfile:
        recorder = self._recorder
        direct = (
            [] if self._batch.chunked_loss or tied_bytes else _direct_gradients(self._model.get_output_embeddings())
        )
        most, left = recorder.rise_bytes((None, "forward"))
        rise, _ = recorder.rise_bytes((None, "backward"), without=direct)
        return BlockProfile(
            recorder.efforts[None, "forward"],
            total(recorder.efforts[None, "backward"], recorder.efforts[None, "embedding"]),
            KernelCost(),
            KernelCost(),
            {
                "activation_bytes": self._counter.sizes[None, "saved"],
                "transient_bytes": max(max(most - left, rise) - tied_bytes, 0),  # A tied gradient counts as lingering.
            },
        )


class _ToMeta(torch.autograd.Function):
    """The chunked loss takes plain tensors only, so the head runs on the meta device."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, like: torch.Tensor, mode: FakeTensorMode) -> torch.Tensor:
        ctx.mode = mode
        return like.new_empty(hidden.shape, dtype=hidden.dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return fake_tensor(grad, ctx.mode), None, None


def _direct_gradients(module: nn.Module) -> list[torch.Tensor]:
    return [weight.grad for weight in large_linear_weights(module) if weight.grad is not None]


def _minus(effort: KernelCost) -> KernelCost:
    return KernelCost(*(-amount for amount in effort))
