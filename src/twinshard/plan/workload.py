"""A workload: what one rank's step costs in bytes and seconds, whether measured or estimated."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from twinshard.plan.operations import Topology
from twinshard.plan.partition import GroupKind

_Costs = TypeVar("_Costs", "GroupCost", "Workload")


@dataclass(frozen=True, kw_only=True)
class GroupCost:
    """What one parameter group costs one rank."""

    name: str = ""
    kind: GroupKind = "block"
    weight_bytes: int = 0  # unsharded
    gradient_bytes: int = 0  # unsharded, in the dtype that travels; 0 if the group is frozen
    sum_bytes: int = 0  # unsharded, as it is accumulated under `no_sync()`
    gradient_shard_bytes: int = 0
    num_buckets: int = 1  # of its gradients, which the simulator takes to be of equal size
    bucket_bytes: int = 0  # of the largest bucket
    # With two levels, the first two are the network's part, and the next two the fabric's.
    gather_seconds: float = 0.0
    reduce_seconds: float = 0.0  # of the reduce-scatters of all its buckets
    regather_seconds: float = 0.0
    local_reduce_seconds: float = 0.0
    average_seconds: float = 0.0  # of their all-reduces between replicas

    # The rest is for blocks, and for one micro-batch.
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0  # 0 if backward never reaches the block
    replay_seconds: float = 0.0
    cheap_replay_seconds: float = 0.0
    input_bytes: int = 0  # what stays when all is recomputed
    cheap_bytes: int = 0  # those and the outputs of linear layers
    activation_bytes: int = 0  # what stays when nothing is recomputed
    transient_bytes: int = 0  # what its backward needs beyond its activations


@dataclass(frozen=True, kw_only=True)
class Workload:
    """All that the planner and the simulator know of a step. It holds for one model, batch shape and cluster."""

    groups: tuple[GroupCost, ...]  # those outside the blocks, and then the blocks in order
    fixed_bytes: Mapping[str, int] = field(default_factory=dict)  # by kind, what no plan changes
    lane_bytes: int = 0  # the scratch that each reduce buffer beyond two brings with it

    # Compute and memory outside the blocks, which is mostly the head and the loss.
    head_forward_seconds: float = 0.0
    head_backward_seconds: float = 0.0
    head_activation_bytes: int = 0
    head_transient_bytes: int = 0
    lingering_bytes: int = 0  # alive all through backward: the model's outputs, and a tied weight's gradient

    optimizer_seconds: float = 0.0
    optimizer_transient_bytes: int = 0
    num_micro_batches: int = 1
    keeps_gradients: bool = False  # the gradient shards exist before backward starts
    uses_no_sync: bool = False
    ranks_per_host: int = 1  # more only on a two-level route
    topology: Topology = field(default_factory=Topology)
    interference: float = 0.1  # the share of a transfer's time that compute loses to it

    @property
    def blocks(self) -> tuple[GroupCost, ...]:
        return tuple(group for group in self.groups if group.kind == "block")

    def scaled(self, *, time: float, memory: float) -> "Workload":
        """The same model on a larger batch."""

        def scale(costs: _Costs, seconds: str, sizes: str) -> _Costs:
            changes = {f"{name}_seconds": getattr(costs, f"{name}_seconds") * time for name in seconds.split()}
            changes |= {f"{name}_bytes": int(getattr(costs, f"{name}_bytes") * memory) for name in sizes.split()}
            return replace(costs, **changes)

        names = ("forward backward replay cheap_replay", "input cheap activation transient")
        outer = scale(self, "head_forward head_backward", "head_activation head_transient lingering")
        return replace(outer, groups=tuple(scale(group, *names) for group in self.groups))
