"""A process group of which only the first rank exists. Its collectives take the modelled link's time.

The other ranks are taken to hold what this one holds. Each collective is one pass over its memory, as in NCCL,
however many ranks there are. So values stay finite and of a plausible size, and losses mean nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from twinshard.api import start_ranks
from twinshard.bench.wires import Wires
from twinshard.plan.network import Cluster, Pattern

Tensors = Sequence[torch.Tensor]
_BACKEND = "fake_link"  # "fake" tells the engine that there is nobody to agree with


@contextmanager
def emulated_ranks(num_ranks: int, cluster: Cluster) -> Iterator[Wires]:
    """Make this process the first of `num_ranks`."""
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    wires = Wires(cluster, device)

    def create(options: Any, backend_options: object) -> StubGroup:
        return StubGroup(options.global_ranks_in_group or range(num_ranks), wires)

    dist.Backend.register_backend(_BACKEND, create, extended_api=True, devices=["cpu", "cuda"])
    dist.init_process_group(_BACKEND, store=dist.HashStore(), rank=0, world_size=num_ranks)
    try:
        start_ranks()
        yield wires
    finally:
        dist.destroy_process_group()


class _Issued(dist.Work):
    """The current stream already waits for the collective."""

    def wait(self, timeout: object = None) -> bool:
        return True


class StubGroup(dist.ProcessGroup):
    """One process group of the emulated job. It is valid inside `emulated_ranks`."""

    def __init__(self, ranks: Sequence[int], wires: Wires) -> None:
        super().__init__(0, len(ranks))  # type: ignore[call-arg]
        self._wires, self._num_ranks, self._num_hosts = wires, len(ranks), wires.cluster.count_hosts(ranks)
        self._name = ""

    # torch looks these up by their C++ names. Without them it would ask a backend, and this group has none.

    def getBackendName(self) -> str:
        return _BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def all_gather_single_coalesced(self, wholes: Tensors, parts: Tensors, options: object = None) -> Any:
        return self._run("ring", wholes, partial(self._each, _repeat, wholes, parts))

    def reduce_scatter_single_coalesced(self, parts: Tensors, wholes: Tensors, options: object = None) -> Any:
        return self._run("ring", wholes, partial(self._each, _average, wholes, parts))

    def all_gather_single(self, whole: torch.Tensor, part: torch.Tensor, options: object = None) -> Any:
        return self.all_gather_single_coalesced([whole], [part])

    def reduce_scatter_single(self, part: torch.Tensor, whole: torch.Tensor, options: object = None) -> Any:
        return self.reduce_scatter_single_coalesced([part], [whole])

    def all_to_all_single(self, received: torch.Tensor, sent: torch.Tensor, *splits_and_options: object) -> Any:
        return self._run("all-to-all", [sent], lambda: received.copy_(sent))

    def allgather(self, chunks: Any, parts: Any, options: object = None) -> Any:
        """FSDP1 gathers into a list on a CPU."""
        whole = parts[0].expand(self._num_ranks, *parts[0].shape)
        return self._run("ring", [whole], lambda: [chunk.copy_(parts[0]) for chunk in chunks[0]])

    def allreduce(self, tensors: Tensors, options: object = None) -> Any:  # type: ignore[override]
        return self._run("tree", tensors, int)

    def broadcast(self, tensors: Tensors, options: object = None) -> Any:  # type: ignore[override]
        return self._run("ring", tensors, int)

    def barrier(self, opts: object = None) -> Any:
        return _Issued()

    # The names in torch 2.11 and 2.12.
    allgather_into_tensor_coalesced: Any = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced: Any = reduce_scatter_single_coalesced
    _allgather_base: Any = all_gather_single
    _reduce_scatter_base: Any = reduce_scatter_single
    alltoall_base: Any = all_to_all_single

    def _run(self, pattern: Pattern, wholes: Tensors, copy: Callable[[], object]) -> dist.Work:
        """NCCL does not merge the operations of a grouped call, so each pays the latency."""
        cost = self._wires.cluster.cost
        costs = [cost(pattern, whole.nbytes, self._num_ranks, self._num_hosts) for whole in wholes]
        with torch.no_grad():
            self._wires.carry(costs, copy, between_hosts=self._num_hosts > 1)
        return _Issued()

    def _each(self, move: Callable[[torch.Tensor, torch.Tensor], None], wholes: Tensors, parts: Tensors) -> None:
        # NCCL's writes do not bump the version counters that autograd checks. Those through `.data` do not either.
        for whole, part in zip(wholes, parts, strict=True):
            move(whole.data.view(self._num_ranks, part.numel()), part.data.view(-1))


def _repeat(rows: torch.Tensor, part: torch.Tensor) -> None:
    if part.data_ptr() == rows.data_ptr():
        rows = rows[1:]
    # A broadcast copy moves one element for each thread, so bytes would be slower than another contender's bf16.
    if part.numel() and not (part.nbytes % 8 or part.data_ptr() % 8 or rows.data_ptr() % 8):
        rows, part = rows.view(torch.int64), part.view(torch.int64)
    rows.copy_(part)


def _average(rows: torch.Tensor, part: torch.Tensor) -> None:
    torch.mean(rows, 0, out=part)
