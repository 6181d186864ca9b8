"""What a group's transfers cost: the exchanges and copies that the transport makes on a route, one after another."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import torch

from twinshard.comm.messages import fp8_wire
from twinshard.errors import TwinshardError
from twinshard.plan.hardware import Effort, Hardware
from twinshard.plan.layout import Layout, lay_out, split_into_buckets
from twinshard.plan.network import Pattern
from twinshard.plan.routes import RouteName, choose_route
from twinshard.plan.sizes import estimate_overhead_bytes
from twinshard.plan.workload import GroupCost
from twinshard.tuning.dry_run import Parameters

_FP32_BYTES = 4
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
    """Prices groups one by one, and notes the scratch memory that the largest of them needs."""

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
        self.route = choose_route(sharding.route, size, min(width, size), paired=hardware.uses_gloo)
        self.num_hosts = hardware.cluster.count_hosts(range(size))  # of one replica
        self.scratch: Counter[str] = Counter()

    def cost(self, group: Parameters) -> GroupCost:
        """The fields of the group's cost that do not depend on its compute."""
        size, cost = self.route.num_ranks, GroupCost(name=group.name, kind=group.kind)
        chunks = [-(-shape[0] // size) * shape[1:].numel() if shape else 1 for shape in group.shapes]
        cost = replace(cost, gradient_shard_bytes=sum(chunks) * _FP32_BYTES)
        if self._sharding.num_ranks == 1 and self._dtype == torch.float32:  # the shards are the weights
            return cost
        below = math.inf if group.kind == "norms" else self.route.pack_below_bytes

        def layout(numels: list[int], dtype: torch.dtype) -> Layout:
            return lay_out([numel * dtype.itemsize for numel in numels], size, pack_below_bytes=below)

        weights, dtype = layout(chunks, self._dtype), self._sharding.reduce_dtype or self._dtype
        spans = split_into_buckets(
            [numel * dtype.itemsize for numel in chunks], pack_below_bytes=below if group.kind == "block" else math.inf
        )
        parts, sums = ([layout(chunks[s.start : s.stop], each) for s in spans] for each in (dtype, torch.float32))
        # The norms' gradients are summed on each rank first.
        sent, dtype = (sums, torch.float32) if group.kind == "norms" else (parts, dtype)
        return replace(
            self._with_gathers(cost, group, weights),
            weight_bytes=weights.size_bytes,
            num_buckets=len(parts),
            bucket_bytes=max(part.size_bytes for part in parts),
            gradient_bytes=sum(part.size_bytes for part in parts),
            sum_bytes=sum(part.size_bytes for part in sums),
            reduce_seconds=sum(self._reduce(part, dtype) for part in sent),
            average_seconds=sum(map(self._average, sums)),
        )

    def overhead_bytes(self) -> int:
        """What a rank holds outside torch's allocator."""
        if not self._hardware.num_channels:
            return 0
        narrow = (self._sharding.reduce_dtype or self._dtype) != torch.float32
        return estimate_overhead_bytes(
            self.route,
            num_replicas=self._sharding.num_replicas,
            num_peers=(self.route.num_ranks // self.num_hosts - 1) * narrow,
            num_channels=self._hardware.num_channels,
        )

    def _with_gathers(self, cost: GroupCost, group: Parameters, layout: Layout) -> GroupCost:
        route, itemsize = self.route, self._dtype.itemsize
        shard_numel = layout.shard_bytes // itemsize
        fill_bytes, unpack_bytes = shard_numel * (_FP32_BYTES + itemsize), 2 * route.num_ranks * layout.pack_bytes
        if self._sharding.gather_dtype and group.kind == "block":
            lossy = [len(shape) > 1 for shape in group.shapes]
            layout = fp8_wire(layout, [self._dtype] * len(lossy), lossy, route.num_ranks)
            fill_bytes = _FP8_ENCODING_PASSES * _FP32_BYTES * shard_numel
            unpack_bytes = _FP8_DECODING_BYTES * route.num_ranks * shard_numel
        stage_bytes = route.num_ranks * layout.pack_bytes
        self._need("stage", stage_bytes)
        within = self._exchange("ring", [stage_bytes], route.ranks_per_host, 1)
        by_host = within + self._exchange("ring", _messages(layout, route.num_hosts), route.num_hosts)
        at_once = self._exchange("ring", _messages(layout, route.num_ranks), route.num_ranks)
        sending, keeping = by_host if route.two_level_gathers else at_once, 2 * stage_bytes // route.ranks_per_host
        return replace(
            cost,
            gather_seconds=self._copy(fill_bytes) + sending + self._copy(unpack_bytes),
            keep_copy_seconds=by_host - sending + self._copy(keeping),
            regather_seconds=self._copy(keeping) + within + self._copy(unpack_bytes),
        )

    def _reduce(self, layout: Layout, dtype: torch.dtype) -> float:
        route = self.route
        self._need("stage", route.num_ranks * layout.pack_bytes)
        seconds = self._copy(2 * route.num_ranks * layout.pack_bytes)
        messages, total_bytes = _messages(layout, route.num_ranks), layout.shard_bytes // dtype.itemsize * _FP32_BYTES
        if route.ranks_per_host > 1:
            seconds += self._reduce_scatter(messages, dtype, route.ranks_per_host, 1)
            partial_bytes, dtype = route.num_hosts * total_bytes, self._sharding.reduce_dtype or torch.float32
            self._need("partial", partial_bytes)
            messages = [partial_bytes // _FP32_BYTES * dtype.itemsize]
            seconds += self._copy((partial_bytes + messages[0]) * (dtype != torch.float32))
        if self._accumulates:
            self._need("total", total_bytes)
            seconds += self._copy(3 * total_bytes)
        return seconds + self._reduce_scatter(messages, dtype, route.num_hosts, self.num_hosts)

    def _reduce_scatter(self, messages: list[int], dtype: torch.dtype, num_ranks: int, num_hosts: int) -> float:
        """Rows narrower than their fp32 sum go straight to their owner, since a ring would round at every hop."""
        if dtype == torch.float32:
            return self._exchange("ring", messages, num_ranks, num_hosts)
        self._need("inbox", max(messages))
        summing = self._copy(sum(messages) + sum(messages) // num_ranks // dtype.itemsize * _FP32_BYTES)
        return self._exchange("all-to-all", messages, num_ranks, num_hosts) + summing

    def _average(self, sums: Layout) -> float:
        sharding, size = self._sharding, self.route.num_ranks
        if sharding.num_replicas == 1:
            return 0.0
        self._need("average", sums.shard_bytes)
        num_hosts = self._hardware.cluster.count_hosts(range(0, sharding.num_ranks, size))
        sending = self._exchange("tree", [sums.shard_bytes], sharding.num_replicas, num_hosts)
        return sending + self._copy(6 * sums.shard_bytes)

    def _exchange(self, pattern: Pattern, messages: list[int], num_ranks: int, num_hosts: int | None = None) -> float:
        """Each message of a grouped call pays the latency again."""
        cost = self._hardware.cluster.cost
        return sum(cost(pattern, size, num_ranks, num_hosts or self.num_hosts).seconds for size in messages)

    def _copy(self, moved_bytes: int) -> float:
        return self._hardware.seconds(Effort(moved_bytes=moved_bytes, num_kernels=bool(moved_bytes)))

    def _need(self, name: str, size_bytes: int) -> None:
        self.scratch[name] = max(self.scratch[name], size_bytes)


def _messages(layout: Layout, num_ranks: int) -> list[int]:
    """The whole size of each: one for every large parameter, and one for the pack."""
    chunks = [slot.chunk_bytes for slot in layout.slots if not slot.packed] + [layout.pack_bytes]
    return [num_ranks * size for size in chunks if size]
