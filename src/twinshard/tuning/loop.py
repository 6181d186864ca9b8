"""Follows the user's training loop: where its steps end, which graphs wait for backward, and what it keeps alive."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch

from twinshard.engine.runtime.engine import Engine
from twinshard.tuning.batches import BatchSize, Input, inputs_of


class Habits(NamedTuple):
    """What a loop has done so far that a plan must allow for. A change in any of them calls for a new plan."""

    keeps_gradients: bool = False  # A forward pass has begun while gradients existed.
    starts_with_gradients: bool = False  # A whole step has, as after `zero_grad(set_to_none=False)`.
    uses_no_sync: bool = False  # A step that is over has used it.
    num_optimizers: int = 0  # All that have ever stepped.
    num_states: int = 0  # The entries in their state.


class TrainingLoop:
    """One rank's view of the loop around one engine. Other ranks may see it differently."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._root = engine, next(iter(engine.structure.names))
        self.habits = Habits()
        self.num_micro_batches = 1  # The most in any step that is over.
        self.is_between_steps = False
        self._num_passes, self._used_no_sync, self._stepped = 0, False, False  # In this step.
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._waiting: list[tuple[Callable[[], object], list[Input]]] = []  # Weak references to graphs.
        self._latest: list[Input] | None = None  # The inputs of the last forward pass, until it joins those.

    @property
    def has_waiting_graphs(self) -> bool:
        return bool(self._waiting)

    def forward_begins(self, arguments: object) -> BatchSize:
        """Return the batch that will wait for backward once this pass, which has gradients, is over."""
        engine, habits, parameters = self._engine, self.habits, self._engine.structure.params
        has_gradients = any(parameter.grad is not None for parameter in parameters)
        # A step that GradScaler skips ends without the optimizer, when the gradients are cleared.
        self.is_between_steps = self._num_passes > 0 and (self._stepped or not has_gradients)
        self.habits = Habits(
            habits.keeps_gradients or has_gradients,
            habits.starts_with_gradients or (has_gradients and self.is_between_steps),
            habits.uses_no_sync or (self._used_no_sync and self.is_between_steps),
            habits.num_optimizers,
            sum(sum(map(len, optimizer.state.values())) for optimizer in engine.optimizers),
        )
        if self.is_between_steps:
            self.num_micro_batches = max(self.num_micro_batches, self._num_passes)
            self._num_passes, self._used_no_sync = 0, False
        if self._latest is not None:
            self._waiting.append((engine.weights.latest_graph, self._latest))
        self._waiting = [(graph, inputs) for graph, inputs in self._waiting if graph() is not None]
        self._latest, self._stepped = inputs_of(arguments), False
        trained = bytes(parameter.requires_grad for parameter in parameters)
        autocast = torch.is_autocast_enabled(engine.transport.device.type)
        context = (trained, self._root.training, autocast, len(self._waiting))
        return BatchSize.of([*(each for _, inputs in self._waiting for each in inputs), *self._latest], context)

    def forward_refused(self) -> None:
        self._latest = None

    def backward_ends(self, *, syncing: bool) -> None:
        self._waiting, self._latest = [], None
        self._num_passes += 1
        self._used_no_sync |= not syncing

    def optimizer_steps(self) -> bool:
        """Return whether this optimizer steps for the first time."""
        self._stepped, known = True, len(self._optimizers)
        self._optimizers |= self._engine.optimizers
        if is_new := len(self._optimizers) > known:
            self.habits = self.habits._replace(num_optimizers=self.habits.num_optimizers + 1)
        return is_new
