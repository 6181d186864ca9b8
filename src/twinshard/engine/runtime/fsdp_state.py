"""What torch's own functions find where they look for a module's `FSDPState`."""

import inspect
from typing import Any

from torch import nn

from twinshard.engine.runtime import forward
from twinshard.engine.runtime.hooks import ModuleHook, state_of
from twinshard.engine.runtime.reduction import Reduction


class FSDPStateStandIn:
    """Serves `register_fsdp_forward_method`, `share_comm_ctx` and pipelining, and owns the method calls under way.

    Torch does not call `_post_forward` if the method raises. So the guard keeps the method's frame, to tell whether it
    still runs, and the next outermost call clears what is left.
    """

    # Torch finds no streams to share between models, and no parameter groups to drive one by one.
    _comm_ctx = _fsdp_param_group = None
    _fsdp_param_groups = all_states = ()

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._calls: list[tuple[ModuleHook, forward.UnshardedScope, bool]] = []  # The flag marks the outermost call.

    @property
    def _state_ctx(self) -> object:
        return self

    def _root_post_backward_final_callback(self) -> None:
        """A pipeline stage runs every backward with gradient sync off, and then calls this to finish the gradients."""
        state = state_of(self._module)
        state.reshard()
        if (engine := state.engine) is not None and not engine.weights.uses_shards:
            engine.accumulation.discard_cleared_sums(engine.checker)
            state.run_pass(lambda: Reduction(engine).end(failed=False))

    def _pre_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        state = state_of(module)
        if state.full_params is not None:
            return args, kwargs
        hook = ModuleHook.install(module)
        if is_outermost := not state.guard.is_inside():
            self._calls.clear()
            state.begin_pass()
            state.guard.method_frame = inspect.currentframe().f_back  # type: ignore[union-attr]
        info = hook.ready_info()
        forward.begin_call(info, (args, kwargs))
        self._calls.append((hook, forward.UnshardedScope(info, None), is_outermost))
        return hook.cast_inputs((args, kwargs))

    def _post_forward(self, module: object, args: Any, output: Any) -> Any:
        if not self._calls:
            return output
        hook, scope, is_outermost = self._calls.pop()
        try:
            scope.close(output, failed=False)
        finally:
            forward.end_call(scope.info.engine, failed=False)
        if is_outermost:
            hook.model.guard.forward_thread = hook.model.guard.method_frame = None
        return hook.cast_output(output)
