"""Turns a model's profile and a description of the hardware into the workload that a real run would measure."""

from dataclasses import replace

from twinshard.plan.buffers import split_scratch
from twinshard.plan.hardware import Hardware, KernelCost
from twinshard.plan.sizes import OVERHEAD
from twinshard.plan.workload import Workload
from twinshard.tuning.dry_run import Profile
from twinshard.tuning.traffic import Sharding, Traffic

# Passes over a shard's bytes at the end of a step: 2 to divide, 3 to clip, and 7 for fused AdamW.
_OPTIMIZER_PASSES = 12
_OPTIMIZER_KERNELS = 3  # for each parameter


def estimate(profile: Profile, hardware: Hardware, sharding: Sharding, *, num_micro_batches: int = 1) -> Workload:
    """For a loop like that of `twinshard train`: fp32 shards, `no_sync()`, clipping and fused AdamW."""
    traffic = Traffic(hardware, sharding, profile.batch.dtype, accumulates=num_micro_batches > 1)
    groups = [traffic.cost(group) for group in profile.groups]
    for number, block in enumerate(profile.blocks, len(groups) - len(profile.blocks)):
        groups[number] = replace(
            groups[number],
            forward_seconds=hardware.seconds(block.forward),
            backward_seconds=hardware.seconds(block.backward),
            replay_seconds=hardware.seconds(block.replay),
            cheap_replay_seconds=hardware.seconds(block.cheap_replay),
            **block.sizes,  # type: ignore[arg-type]
        )
    shard_bytes = sum(group.gradient_shard_bytes for group in groups)
    num_kernels = _OPTIMIZER_KERNELS * sum(len(group.shapes) for group in profile.groups)
    scratch_bytes, lane_bytes = split_scratch(traffic.scratch)
    return Workload(
        groups=tuple(groups),
        fixed_bytes={
            "shards": shard_bytes,
            "optimizer state": 2 * shard_bytes,
            "transfer scratch": scratch_bytes,
            "other": profile.buffer_bytes,
            OVERHEAD: traffic.overhead_bytes(),
        },
        lane_bytes=lane_bytes,
        head_forward_seconds=hardware.seconds(profile.outside.forward),
        head_backward_seconds=hardware.seconds(profile.outside.backward),
        head_activation_bytes=profile.outside.sizes["activation_bytes"],
        head_transient_bytes=profile.outside.sizes["transient_bytes"],
        lingering_bytes=profile.tied_bytes,
        optimizer_seconds=hardware.seconds(KernelCost(0, _OPTIMIZER_PASSES * shard_bytes, num_kernels)),
        num_micro_batches=num_micro_batches,
        uses_no_sync=num_micro_batches > 1,
        ranks_per_host=traffic.route.ranks_per_host,
        topology=traffic.route.topology,
        interference=hardware.interference,
    )
