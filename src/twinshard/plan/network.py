"""The network model: what one collective costs on a cluster's links."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Pattern = Literal["ring", "all-to-all", "tree"]


# From NCCL's own model, in src/graph/tuning.cc: a hop between hosts, and a step, a rank and the bandwidth of PAT.
_NCCL_HOP_US, _PAT_STEP_US, _PAT_RANK_US, _PAT_EFFICIENCY = 14.0, 4.0, 2.8, 0.75


class Cost(NamedTuple):
    seconds: float
    inter_host_bytes: float  # that leave one host, whose ranks all do the same


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """The links between GPUs. The defaults describe hosts of eight A100s, for planning and for emulation alike.

    The network's two are fitted to published runs by benchmarks/validate_published.py, so a hop includes the wait for
    the slowest rank. The fabric's are assumed.
    """

    ranks_per_host: int = 8
    host_gbps: float = 732.0  # the network of one host, in each direction, shared by its ranks
    fabric_gbps: float = 1920.0  # of one rank, within its host
    host_us: float = 143.0  # for one hop
    fabric_us: float = 1.0

    def count_hosts(self, ranks: Sequence[int]) -> int:
        return len({rank // self.ranks_per_host for rank in ranks})

    def cost(self, pattern: Pattern, size_bytes: int, num_ranks: int, num_hosts: int) -> Cost:
        """One operation in a group. The size is that of the whole tensor: an all-gather's output, for example.

        A ring enters and leaves each host once. An all-to-all sends all pieces straight to their owners, at once.
        A tree is an all-reduce, which passes over the data twice in few hops.
        With one rank on each host, NCCL may replace a ring by parallel aggregated trees (PAT), which take few hops
        and reach less bandwidth. It chooses by the latency that it assumes, not by the real one.
        """
        num_local = num_ranks // num_hosts
        num_groups = self.ranks_per_host / num_local  # that run side by side on a host, and share its network
        piece_bytes = size_bytes / num_ranks
        if pattern == "all-to-all":
            within, crossing = (num_local - 1) * piece_bytes, num_local * (num_ranks - num_local) * piece_bytes
        else:
            passing = (num_ranks - 1) * piece_bytes * (2 if pattern == "tree" else 1)
            within, crossing = passing * (num_local > 1), passing * (num_hosts > 1)
        depth = math.ceil(math.log2(num_hosts))
        if pattern == "tree":
            near_hops, far_hops = 2 * (num_local - 1), 2 * depth
        elif pattern == "all-to-all":
            near_hops, far_hops = int(num_ranks > num_hosts == 1), int(num_hosts > 1)
        else:
            near_hops, far_hops = num_ranks - num_hosts, num_hosts - 1
        crossing *= num_groups
        sending = max(within / self.fabric_gbps, crossing / self.host_gbps) * 8e-9
        if pattern == "ring" and num_local == 1:
            pat = sending / _PAT_EFFICIENCY + num_ranks * _PAT_RANK_US * 1e-6
            if pat + depth * _PAT_STEP_US * 1e-6 < sending + far_hops * _NCCL_HOP_US * 1e-6:
                sending, far_hops = pat, depth
        return Cost(sending + (near_hops * self.fabric_us + far_hops * self.host_us) * 1e-6, crossing)
