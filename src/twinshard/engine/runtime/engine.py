"""The engine of one model: the parts that all its passes share, and the plan that they follow."""

import weakref
from contextlib import suppress
from typing import Protocol

import torch

from twinshard._torch import unshared_gradient_references
from twinshard.comm.transport import Transport
from twinshard.engine.params.structure import Structure
from twinshard.engine.runtime.accumulation import Accumulation, GradSync
from twinshard.engine.runtime.buffers import BufferPool
from twinshard.engine.runtime.checks import Checker
from twinshard.engine.runtime.executor import Executor
from twinshard.engine.runtime.guard import Guard
from twinshard.engine.runtime.linear import SavedMatmuls
from twinshard.engine.runtime.lockstep import Lockstep, Scripts
from twinshard.engine.runtime.observer import Observer
from twinshard.engine.runtime.weights import Weights
from twinshard.errors import RankMismatchError
from twinshard.options import Options
from twinshard.plan.choices import Plan
from twinshard.plan.schedule import Finish, GroupSet

engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class RunningPass(Protocol):
    lockstep: Lockstep

    def end(self, *, failed: bool, late: bool = False) -> None: ...


class Engine:
    """Owns all that lasts from one pass to the next. It is valid for as long as its `structure` is.

    It runs no pass itself: `forward.py` and `backward.py` do, and note here that they are running.
    """

    def __init__(
        self, structure: Structure, transport: Transport, options: Options, grad_sync: GradSync, guard: Guard
    ) -> None:
        self.structure, self.groups, self.transport, self.options = structure, structure.groups, transport, options
        self.grad_sync, self.guard = grad_sync, guard
        self.pool = BufferPool(transport)
        self.executor = Executor(self.groups, transport, self.pool, fp8=options.gather_dtype is not None)
        self.checker = Checker(self.groups, self.executor, transport)
        uncast = all(param.dtype == param.shard.dtype and not param.extension for param in structure.params.values())
        uses_shards = options.mesh.size() == 1 and uncast and not options.offload and options.route == "auto"
        self.weights = Weights(structure, self.executor, self.checker, options.reduce_dtype, uses_shards=uses_shards)
        if uses_shards:
            # Probe autograd's reference counts now. The probe runs a backward, which must not nest in the model's.
            unshared_gradient_references(transport.device)
        self.accumulation = Accumulation()
        self.forward_scripts, self.backward_scripts = (
            Scripts(transport, backward=False),
            Scripts(transport, backward=True),
        )
        self.forward_checksum = 0  # Of the kinds of the forward passes that have made a graph since the last backward.
        self.observer = Observer()
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.plan = Plan(())
        self.next_plan: Plan | None = None  # It is adopted when the next forward pass begins.
        # The modules with `reshard_after_forward=False`, whose groups the user may read between forward and backward.
        self.stay_unsharded: dict[torch.nn.Module, GroupSet] = {}

        self.call_depth = 0  # The module calls that have begun and not ended.
        self.forward_lockstep: Lockstep | None = None
        self.backward: RunningPass | None = None
        self.thread = -1  # Of the running forward pass, or of the one that the running backward pass belongs to.
        self.saved_matmuls: SavedMatmuls | None = None  # Of the block that is running.
        self.adopt(options.plan_for(len(structure.blocks)))
        engines.add(self)

    @property
    def is_idle(self) -> bool:
        return not self.call_depth and self.backward is None and not self.weights.by_user

    @property
    def lockstep(self) -> Lockstep:
        """That of the innermost pass that is running."""
        lockstep = self.forward_lockstep if self.backward is None else self.backward.lockstep
        assert lockstep is not None, "no pass is running"
        return lockstep

    def adopt(self, plan: Plan) -> None:
        """Every rank must adopt the same plan at the same point, while no group is unsharded."""
        self.executor.run(Finish())
        self.pool.free(lambda resource: resource.kind == "sum" and resource not in self.accumulation.local_sums)
        if plan.frugal != self.plan.frugal:
            self.free_memory()
        self.choices = dict(zip(self.structure.blocks, plan.blocks, strict=True))
        chosen = {group.number: self.choices[block] for block, group in self.structure.group_of_block.items()}
        outer = {group.number for group in self.groups if group.kind != "block"}
        two_levels = self.transport.route.ranks_per_host > 1
        self.executor.arrange(
            frozenset(outer | {number for number, choice in chosen.items() if choice.weights == "resident"}),
            frozenset(number for number, choice in chosen.items() if choice.weights == "host-local" and two_levels),
        )
        # These groups sum their unsharded gradients on this rank under `no_sync()`.
        self.accumulating = frozenset(number for number, choice in chosen.items() if choice.reduce == "once")
        self.plan, self.next_plan = plan, None

    def free_memory(self) -> None:
        """Give back the buffers until the next pass, except those that gradients are being accumulated in."""
        if self.is_idle:
            self.executor.discard(lambda resource: resource.kind != "sum")
            self.transport.release_scratch()

    def reset(self) -> None:
        """Undo whatever a pass has left. Ctrl-C can stop any of our own clean-up halfway."""
        self.weights.reset()
        self.call_depth, self.saved_matmuls, self.forward_lockstep = 0, None, None
        with suppress(RankMismatchError):  # The caller is already raising an error.
            self.executor.run(Finish())
