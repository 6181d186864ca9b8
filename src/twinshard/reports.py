"""`report`: what a sharded model holds, sends and waits for."""

from dataclasses import dataclass

from torch import nn

from twinshard.engine.runtime.hooks import state_of
from twinshard.plan.choices import Plan
from twinshard.plan.sizes import format_bytes
from twinshard.tuning.budget import BudgetTuner
from twinshard.tuning.memory import memory_by_kind


@dataclass(frozen=True)
class Report:
    """One rank's figures. The counters run from the call of `shard`."""

    num_ranks: int
    route: str
    plan: Plan
    memory_bytes: dict[str, int]  # What is held now, by kind.
    wire_bytes: int  # What this rank has sent.
    inter_host_bytes: int  # The share of it that was addressed to other hosts.
    wait_seconds: float  # How long compute has stood still, waiting for a collective.
    num_escapes: int  # The buffers that were given up because a tensor still aliased them.
    budget_bytes: int | None = None
    predicted_peak_bytes: int | None = None
    predicted_seconds: float | None = None  # For the forward and backward passes of one step.

    def __str__(self) -> str:
        rows = {"ranks": f"{self.num_ranks}, {self.route} route", "plan": str(self.plan)}
        rows |= {kind: format_bytes(size) for kind, size in self.memory_bytes.items() if size}
        if self.budget_bytes is not None:
            rows["budget"] = format_bytes(self.budget_bytes)
        if self.predicted_peak_bytes is not None and self.predicted_seconds is not None:
            rows["predicted"] = f"{format_bytes(self.predicted_peak_bytes)} at the peak, {self.predicted_seconds:.3f} s"
        rows["sent"] = f"{format_bytes(self.wire_bytes)}, {format_bytes(self.inter_host_bytes)} of it between hosts"
        rows["waited"] = f"{self.wait_seconds:.3f} s"
        if self.num_escapes:
            rows["escapes"] = f"{self.num_escapes} (the model keeps gathered weights beyond their block)"
        width = max(map(len, rows)) + 2
        return "\n".join(f"{name:{width}}{text}".replace("\n", "\n" + " " * width) for name, text in rows.items())


def report(model: nn.Module) -> Report:
    """Describe a sharded model on this rank. It sends nothing, so one rank may call it alone."""
    state = state_of(model)
    engine = state.engine or state.root.ready_info().engine
    transport, tuner = engine.transport, engine.observer if isinstance(engine.observer, BudgetTuner) else None
    prediction = tuner.prediction if tuner else None
    return Report(
        num_ranks=engine.options.mesh.size(),
        route=transport.route.name,
        plan=engine.next_plan or engine.plan,
        memory_bytes=memory_by_kind(engine),
        wire_bytes=transport.wire_bytes,
        inter_host_bytes=transport.inter_host_bytes,
        wait_seconds=transport.wait_seconds,
        num_escapes=engine.pool.num_escapes,
        budget_bytes=tuner.budget_bytes if tuner else None,
        predicted_peak_bytes=prediction.peak_bytes if prediction else None,
        predicted_seconds=prediction.seconds if prediction else None,
    )
