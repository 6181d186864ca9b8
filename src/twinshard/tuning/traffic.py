"""What a parameter group's transfers cost: the prices of the steps that the transport would execute, added up."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch

from twinshard.comm.fp8 import wire_layout
from twinshard.errors import TwinshardError
from twinshard.plan.buffers import NUM_BUFFERS, partial_sums, reduce_target
from twinshard.plan.hardware import Hardware, KernelCost
from twinshard.plan.layout import Layout, lay_out, split_into_buckets
from twinshard.plan.network import Pattern
from twinshard.plan.operations import Lane, Resource
from twinshard.plan.placement import Chunking, choose_shard_dim
from twinshard.plan.routes import RouteName, choose_route
from twinshard.plan.sizes import estimate_overhead_bytes
from twinshard.plan.steps import LinkName, Transfer
from twinshard.plan.workload import GroupCost
from twinshard.tuning.dry_run import GroupShapes

_FP32_BYTES = 4
_PATTERNS: dict[str, Pattern] = {"all-to-all": "all-to-all", "all-reduce": "tree"}  # The others are rings.
_FP8_ENCODING_PASSES = 10  # over the fp32 shard
_FP8_DECODING_BYTES = 19  # moved for each weight: widen to fp32, scale, and narrow


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """The ranks, and the options of `shard` that change their traffic."""

    num_ranks: int
    num_replicas: int = 1
    route: RouteName = "auto"
    reduce_dtype: torch.dtype | None = None
    gather_dtype: torch.dtype | None = None


class Traffic:
    """Prices one model's parameter groups one by one. `scratch` grows to what the largest so far has needed."""

    def __init__(self, hardware: Hardware, sharding: Sharding, dtype: torch.dtype, *, accumulates: bool) -> None:
        self._hardware, self._sharding, self._dtype, self._accumulates = hardware, sharding, dtype, accumulates
        width, size = hardware.cluster.ranks_per_host, sharding.num_ranks // sharding.num_replicas
        if sharding.num_ranks % sharding.num_replicas:
            raise TwinshardError(
                f"{sharding.num_ranks} GPUs do not divide into {sharding.num_replicas} replicas. Change --replicas."
            )
        if sharding.num_ranks > width and (sharding.num_ranks % width or (size % width and width % size)):
            raise TwinshardError(
                f"{sharding.num_ranks} GPUs, {size} to a replica, do not fill hosts of {width} evenly. "
                "Change --gpus or --ranks-per-host."
            )
        paired, num_replicas = hardware.uses_gloo, sharding.num_replicas
        route = choose_route(sharding.route, size, min(width, size), paired=paired, num_replicas=num_replicas)
        self.route = replace(route, shares_memory=paired and route.on_one_host)
        self._num_hosts = {link: hardware.cluster.count_hosts(self.route.members(link)) for link in get_args(LinkName)}
        self.scratch: Counter[tuple[str, Lane]] = Counter()

    def cost(self, group: GroupShapes) -> GroupCost:
        """The fields of the group's cost that do not depend on its compute."""
        size, cost = self.route.num_ranks, GroupCost(name=group.name, kind=group.kind)
        chunkings = [Chunking.of(shape, choose_shard_dim(shape, size), size) for shape in group.shapes]
        chunks = [each.chunk_size for each in chunkings]
        cost = replace(cost, gradient_shard_bytes=sum(chunks) * _FP32_BYTES)
        if self._sharding.num_ranks == 1 and self._dtype == torch.float32:  # the shards are the weights
            return cost
        below = math.inf if group.kind == "norms" else self.route.pack_below_bytes

        def layout(span: range, dtype: torch.dtype) -> Layout:
            return lay_out([chunkings[index].in_bytes(dtype.itemsize) for index in span], size, pack_below_bytes=below)

        weights, dtype = layout(range(len(chunks)), self._dtype), self._sharding.reduce_dtype or self._dtype
        spans = split_into_buckets(
            [numel * dtype.itemsize for numel in chunks], pack_below_bytes=below if group.kind == "block" else math.inf
        )
        numels = [chunks[span.start : span.stop] for span in spans]
        buckets, sums = ([layout(span, kind) for span in spans] for kind in (dtype, torch.float32))
        # The norms' gradients are summed on each rank first, and so travel in fp32.
        sent, dtype = (sums, torch.float32) if group.kind == "norms" else (buckets, dtype)
        sizes = (dtype.itemsize, (self._sharding.reduce_dtype or torch.float32).itemsize, _FP32_BYTES)
        reductions = [self.route.reduce_scatter(bucket, *sizes, accumulates=self._accumulates) for bucket in sent]
        means = [self.route.all_reduce(sum(each) * _FP32_BYTES) for each in numels if self.route.num_replicas > 1]
        return replace(
            self._with_gathers(cost, group, weights),
            weight_bytes=weights.size_bytes,
            num_buckets=len(buckets),
            bucket_bytes=max(bucket.size_bytes for bucket in buckets),
            gradient_bytes=sum(bucket.size_bytes for bucket in buckets),
            sum_bytes=sum(bucket.size_bytes for bucket in sums),
            reduce_seconds=sum(self.price(each, self._lanes(group, "reduce")) for each in reductions),
            local_reduce_seconds=sum(self._within_host(group, bucket, dtype.itemsize) for bucket in sent),
            average_seconds=sum(map(self.price, means)),
        )

    def price(self, transfer: Transfer, lanes: Sequence[Lane] = (None,), **moved_bytes: int) -> float:
        """The seconds of a transfer's steps, one after another. `moved_bytes` replaces what the named steps move."""
        for lane in lanes:
            self.scratch |= Counter({(name, lane): size for name, size in transfer.scratch.items()})
        seconds = 0.0
        for step in transfer.steps:
            if moved := moved_bytes.get(step.op, step.moved_bytes):
                seconds += self._hardware.seconds(KernelCost(moved_bytes=moved, num_kernels=1))
            if step.link:
                size, num_hosts = len(self.route.members(step.link)), self._num_hosts[step.link]
                pattern = _PATTERNS.get(step.op, "ring")
                # NCCL does not merge the operations of a grouped call, so each pays the latency again.
                for row_bytes in step.row_bytes:
                    whole_bytes = row_bytes if pattern == "tree" else size * row_bytes
                    seconds += self._hardware.cluster.cost(pattern, whole_bytes, size, num_hosts).seconds
        return seconds

    def overhead_bytes(self) -> int:
        """What a rank holds outside torch's allocator."""
        if not self._hardware.num_channels:
            return 0
        narrow = (self._sharding.reduce_dtype or self._dtype) != torch.float32
        return estimate_overhead_bytes(
            self.route,
            num_replicas=self._sharding.num_replicas,
            num_peers=(self.route.num_ranks // self._num_hosts["all"] - 1) * narrow,
            num_channels=self._hardware.num_channels,
        )

    def _with_gathers(self, cost: GroupCost, group: GroupShapes, layout: Layout) -> GroupCost:
        route, itemsize = self.route, self._dtype.itemsize
        numel = layout.shard_bytes // itemsize
        moved = {"cast": numel * (_FP32_BYTES + itemsize)}
        if self._sharding.gather_dtype and group.kind == "block":
            lossy = [len(shape) > 1 for shape in group.shapes]
            layout = wire_layout(layout, [self._dtype] * len(lossy), lossy, route.num_ranks)
            moved["cast"] = _FP8_ENCODING_PASSES * _FP32_BYTES * numel
            moved["unpack"] = _FP8_DECODING_BYTES * route.num_ranks * numel
        cost = replace(cost, gather_seconds=self.price(route.all_gather(layout), self._lanes(group, "gather"), **moved))
        if route.ranks_per_host == 1:
            return cost
        self.scratch |= Counter({(f"slice {number}", None): route.slice_bytes(layout) for number in range(NUM_BUFFERS)})
        return replace(cost, regather_seconds=self.price(route.local_all_gather(layout), [None], **moved))

    def _within_host(self, group: GroupShapes, bucket: Layout, itemsize: int) -> float:
        """The seconds of the first level of a reduce-scatter, if it has two."""
        if self.route.ranks_per_host == 1:
            return 0.0
        size_bytes = self.route.slice_bytes(bucket) // itemsize * _FP32_BYTES
        numbers = partial_sums(reduce_target(group.kind, 1, frugal=False))
        self.scratch |= Counter({(f"partial {number}", None): size_bytes for number in numbers})
        return self.price(self.route.local_reduce_scatter(bucket, itemsize, _FP32_BYTES))

    def _lanes(self, group: GroupShapes, kind: Literal["gather", "reduce"]) -> Sequence[Lane]:
        """A block may come to use either of two buffers, so it counts in both of their lanes."""
        takes_turns = self.route.has_lanes and group.kind == "block"
        return [Resource(kind, number) for number in range(NUM_BUFFERS)] if takes_turns else [None]
