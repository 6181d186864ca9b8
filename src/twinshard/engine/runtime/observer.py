"""The one interface through which anything outside the engine follows its passes, in order to measure or tune it."""

from collections.abc import Callable

import torch
from torch import nn

from twinshard.engine.runtime.linear import SavedMatmuls


class Observer:
    """This one ignores everything. An observer changes the engine only by setting `next_plan`."""

    def forward_begins(self, arguments: object) -> None:
        """No group is unsharded yet, so a plan that is set now applies to this pass."""

    def call_enters(self, module: nn.Module, arguments: object) -> SavedMatmuls | None:
        """What is returned gets to run the products of the call's linear layers."""

    def call_begins(self, module: nn.Module) -> Callable[[torch.Tensor], object] | None:
        """The module's weights are there. The returned function is shown each activation that it saves."""

    def call_ends(self, module: nn.Module, output: object) -> None:
        pass

    def backward_reaches(self, block: nn.Module | None) -> None:
        """Backward moves into a block, or with None out of one."""

    def backward_ends(self, *, syncing: bool) -> None:
        """`syncing` is False under `no_sync()`."""

    def optimizer_steps(self) -> None:
        pass
