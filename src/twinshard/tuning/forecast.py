"""A forecast: the engine's plan for an estimated workload, what the simulator makes of it, and the report of both."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from twinshard.plan.choices import Plan
from twinshard.plan.hardware import Hardware
from twinshard.plan.simulator import Prediction, simulate
from twinshard.plan.sizes import format_bytes
from twinshard.plan.workload import Workload
from twinshard.tuning.dry_run import Profile
from twinshard.tuning.traffic import Sharding

_NOTABLE_SHARE = 0.1  # A share of the step's time.


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """One job on hardware that is not there. It is immutable, and simulates its step when first asked."""

    name: str
    profile: Profile
    hardware: Hardware
    sharding: Sharding
    workload: Workload
    plan: Plan
    budget_bytes: int

    @cached_property
    def prediction(self) -> Prediction:
        return simulate(self.workload, self.plan)

    @property
    def fits(self) -> bool:
        return self.prediction.peak_bytes <= self.budget_bytes

    @property
    def mfu(self) -> float:
        flops = self.profile.useful_flops * self.workload.num_micro_batches
        return flops / self.hardware.peak_flops / self.prediction.seconds

    @property
    def title(self) -> str:
        batch, num_micro_batches = self.profile.batch, self.workload.num_micro_batches
        tokens = " x ".join(f"{count:,}" for count in (num_micro_batches, batch.num_rows, batch.seq_len) if count > 1)
        return f"{self.name} on {self.sharding.num_ranks:,} x {self.hardware.name}, {tokens or 1} tokens on each"

    def seconds_by_kind(self) -> dict[str, float]:
        """What the compute stream does in a step."""
        spans = [span for span in self.prediction.spans if span.stream == "compute"]
        busy: Counter[str] = Counter()
        for span in spans:
            busy[span.kind] += span.end_seconds - span.start_seconds  # type: ignore[assignment]
        num_drawn = sum(span.kind == "forward" and span.group is None for span in spans)
        repeats = self.workload.num_micro_batches / num_drawn
        seconds = {
            "forward and backward": (busy["forward"] + busy["backward"]) * repeats,
            "recomputation": busy["recompute"] * repeats,
            "optimizer": busy["optimizer"],
            "waiting for transfers": self.prediction.wait_seconds,
        }
        return seconds | {"slowed by transfers": max(self.prediction.seconds - sum(seconds.values()), 0)}

    def bottleneck(self) -> str:
        seconds, notable = self.seconds_by_kind(), _NOTABLE_SHARE * self.prediction.seconds
        if seconds["waiting for transfers"] > notable:
            one_host = self.sharding.num_ranks <= self.hardware.cluster.ranks_per_host
            link = "the links within the host" if one_host else "the network"
            return f"{link}. More tokens on each GPU would hide more of the transfers."
        if seconds["recomputation"] > notable:
            return "memory, which forces recomputation. Smaller micro-batches or more GPUs would spare some."
        return "compute."

    def __str__(self) -> str:
        prediction, cluster, batch = self.prediction, self.hardware.cluster, self.profile.batch
        num_hosts = cluster.count_hosts(range(self.sharding.num_ranks))
        num_tokens = self.sharding.num_ranks * self.workload.num_micro_batches * batch.num_rows * batch.seq_len
        links = f"{cluster.fabric_gbps:,.0f} Gbit/s within a host"
        if num_hosts > 1:
            links += f"; {num_hosts} hosts with {cluster.host_gbps:,g} Gbit/s each, {cluster.host_us:g} us a hop"
        rows = {
            "job": f"{self.title} (simulated)",
            "model": f"{self.profile.num_parameters / 1e9:.3g} billion parameters in {len(self.plan.blocks)} blocks",
            "links": links,
            "fits": f"{'yes' if self.fits else 'no'}: {format_bytes(prediction.peak_bytes)} at the peak, "
            f"in a budget of {format_bytes(self.budget_bytes)}",
            "memory": _table({kind: format_bytes(size) for kind, size in prediction.peak_by_kind.items() if size}),
            "plan": str(self.plan),
        }
        if self.fits:
            times = {kind: f"{seconds:.3f} s" for kind, seconds in self.seconds_by_kind().items()}
            rows["step"] = (
                f"{prediction.seconds:.3f} s, {num_tokens / prediction.seconds:,.0f} tokens/s, MFU {self.mfu:.1%}\n"
                + _table(times)
            )
            rows["bottleneck"] = self.bottleneck()
        return "\n".join(f"{name:12}{text}".replace("\n", "\n" + " " * 12) for name, text in rows.items())


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:22}{text:>11}" for name, text in rows.items())
