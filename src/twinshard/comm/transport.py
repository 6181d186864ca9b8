"""The one interface through which the engine moves weights and gradients. Routes and links lie behind it."""

import os
import socket
from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from twinshard._torch import foreach_copy_, profiler_range, registered_memory
from twinshard.comm import groups, launchers, streams
from twinshard.comm.agreement import Agreements
from twinshard.comm.links import Collective, Link, PairedLink
from twinshard.comm.messages import Fp8Message, Grid, Message, fp8_wire
from twinshard.comm.shared import SharedLink, can_share
from twinshard.comm.stopwatch import Stopwatch
from twinshard.comm.streams import Event, Job, Memory
from twinshard.plan.layout import Layout
from twinshard.plan.routes import RouteName, choose_route, count_ranks_per_host

_Value = TypeVar("_Value")


class Transport:
    """Each transfer is a job on the communication stream. The caller orders it against compute."""

    def __init__(self, mesh: DeviceMesh, *, route: RouteName, ranks_per_host: int | None, register: bool) -> None:
        self.device = groups.device_of(mesh)
        self._group = group = mesh.get_group(mesh.ndim - 1)
        self._voter = Agreements(group)
        self._model = f"model {next(self._voter.ledger.model_numbers)}"
        self._register = register
        self.stream = streams.new_stream(self.device, self._voter.ledger.check)
        self.wire_bytes = self.inter_host_bytes = 0
        self.generation = 0  # of the scratch memory, which messages view
        self.stopwatch: Stopwatch | None = None
        self._scratch: dict[str, torch.Tensor] = {}

        rank, size = group.rank(), group.size()
        if ranks_per_host is None:
            ranks_per_host = count_ranks_per_host(_hosts_of(group))
        self.rank = rank
        self._on_one_host = ranks_per_host == size
        self.num_host_peers = ranks_per_host - 1
        link = link_type(group, self.device)
        self.route = choose_route(route, size, ranks_per_host, paired=link is not Link)
        width = self.route.ranks_per_host
        self._has_lanes = link is not Link and width == 1
        self._flat_grid, self._grid = Grid(size, 1, rank, 0), Grid(size // width, width, *divmod(rank, width))
        shares = link is PairedLink and self._on_one_host and size > 1 and can_share(group)
        self._all = (SharedLink if shares else link)(group, range(size))
        self._within_host = link(group, range(rank - rank % width, rank - rank % width + width)) if width > 1 else None
        self._between_hosts = link(group, range(rank % width, size, width)) if width > 1 else self._all
        self.num_replicas = mesh.size(0) if mesh.ndim == 2 else 1
        self._replica_group = mesh.get_group(0)
        if self.num_replicas > 1:
            self._replica_voter = Agreements(mesh.get_group(0))
            self._replicas = link(mesh.get_group(0), range(self.num_replicas))

    @property
    def scratch_bytes(self) -> int:
        return sum(memory.nbytes for memory in self._scratch.values())

    @property
    def is_confirmed(self) -> bool:
        """Whether nothing has been issued since the last vote that ended."""
        return len(self._voter.ledger.recent) <= 1

    def warm_up(self, *, narrow_gradients: bool, narrow_partial_sums: bool) -> None:
        """Run each collective that the route will use. All ranks must call it, with the same arguments.

        NCCL allocates a connection's buffers on first use, outside torch's allocator. For a reduction that would
        be at the activations' peak, when torch's cache may hold all that the card has.
        The flags say what travels in a narrower dtype than it is summed in, which takes an all-to-all.
        """
        uses: list[tuple[Link, Collective]] = [(self._all, "all-gather")]
        levels = [(self._within_host or self._all, narrow_gradients)]
        levels += [(self._between_hosts, narrow_partial_sums)] if self._within_host else []
        for link, narrow in levels:
            # Host-local copies are gathered level by level, and the norms' gradients always travel in fp32.
            uses += [(link, "all-gather"), (link, "reduce-scatter")]
            uses += [(link, "all-to-all")] if narrow else []
        uses += [(self._replicas, "all-reduce")] if self.num_replicas > 1 else []
        for link, collective in uses:
            link.warm_up(collective, self.device)

    def allocate(self, size_bytes: int) -> torch.Tensor:
        """Static memory for transfers. Registered with NCCL, it is sent from in place."""
        with torch.inference_mode(False):
            memory = registered_memory(self._group, size_bytes, self.device) if self._register else None
            memory = self._all.allocate(size_bytes) if memory is None else memory
            if memory is None:
                memory = torch.empty(size_bytes, dtype=torch.uint8, device=self.device)
        self.stream.share(memory)
        return memory

    def scratch(self, name: str, size_bytes: int, lane: str = "") -> torch.Tensor:
        """Memory that only jobs touch, so that one of each name serves all units. It grows during the first step.

        Where jobs overlap, those in different lanes get different memory.
        """
        name += lane if self._has_lanes else ""
        if name not in self._scratch or self._scratch[name].nbytes < size_bytes:
            self._scratch[name] = self.allocate(size_bytes)
            self.generation += 1
        return self._scratch[name][:size_bytes]

    def lane_bytes(self, lane: str) -> int:
        """The scratch that one lane has to itself."""
        return sum(memory.nbytes for name, memory in self._scratch.items() if name.endswith(lane))

    def release_scratch(self) -> None:
        self._scratch.clear()
        self.generation += 1

    def message(
        self,
        layout: Layout,
        dtypes: Sequence[torch.dtype],
        memory: torch.Tensor,
        lane: str,
        *,
        by_host: bool,
        fp8: Sequence[bool] = (),
    ) -> Message:
        """Prepare transfers of `memory`, in two levels if `by_host`. It is good until `generation` changes."""
        grid, size = self._grid if by_host else self._flat_grid, self.route.num_ranks
        wire = fp8_wire(layout, dtypes, fp8, size) if any(fp8) else layout
        with torch.inference_mode(False):
            stage = self.scratch("stage", size * wire.pack_bytes, lane)
            if any(fp8):
                return Fp8Message(layout, dtypes, memory, stage, grid, fp8)
            return Message(layout, dtypes, memory, stage, grid)

    def all_gather(
        self, name: str, message: Message, shards: Sequence[torch.Tensor] | None, copy: torch.Tensor | None
    ) -> Event:
        """Gather `shards`, and keep in `copy` what crossed between hosts. Without shards, gather from `copy`."""
        within = self._within_host if message.grid.ranks_per_host > 1 else None

        def job(tag: int) -> Job:
            if shards is not None:
                message.fill(shards)
                yield from (self._between_hosts if within else self._all).all_gather(message.between_hosts, tag)
            if copy is not None:
                crossed = message.stage[message.grid.local_rank].view(-1)
                target, source = (crossed, copy) if shards is None else (copy, crossed)
                target.copy_(source)
            if within:
                yield from within.all_gather([message.stage.flatten(1)], tag)
            message.unpack()

        self._count(message, message.layout.shard_bytes * (shards is not None))
        return self._submit("gather" if shards is not None else "regather", name, job, _addresses(message, copy))

    def reduce_scatter(
        self,
        name: str,
        message: Message,
        total: torch.Tensor,
        lane: str,
        *,
        partial_dtype: torch.dtype,
        then: Callable[[], object] | None,
    ) -> Event:
        """Sum this rank's chunks over all ranks into `total`, in its dtype, and run `then` on the stream.

        With two levels, the hosts' partial sums travel in `partial_dtype`.
        """
        if not message.layout.shard_bytes:  # all its parameters are empty
            return self._submit("reduce", name, lambda tag: iter(()))
        dtype, within = message.own[0].dtype, self._within_host
        segments = message.typed_segments()
        sums = [
            total[start : start + segment.shape[1]] for start, segment in zip(message.starts, segments, strict=True)
        ]
        inbox_bytes = 0
        if within:
            rows = message.stage.flatten(1).view(dtype)
            partial = self.scratch("partial", rows.shape[1] * total.itemsize).view(total.dtype)
            # Once the host has summed its rows, the stage is free to hold the narrowed partial sums.
            narrow = message.stage.view(-1)[: partial.numel() * partial_dtype.itemsize]
            crossing = partial if partial_dtype == total.dtype else narrow.view(partial_dtype)
            segments = [crossing.view(message.grid.num_hosts, -1)]
            inbox_bytes = within.inbox_numel([rows.shape[1]], dtype != total.dtype) * dtype.itemsize
        sent_dtype = segments[0].dtype
        numel = self._between_hosts.inbox_numel([part.numel() for part in sums], sent_dtype != total.dtype)
        inbox = self.scratch("inbox", max(inbox_bytes, numel * sent_dtype.itemsize), lane)

        def job(tag: int) -> Job:
            message.pack()
            if within:
                yield from within.reduce_scatter([rows], [partial], inbox[:inbox_bytes].view(dtype), tag)
                if crossing is not partial:
                    crossing.copy_(partial)
            rest = inbox[: numel * sent_dtype.itemsize].view(sent_dtype) if numel else inbox
            yield from self._between_hosts.reduce_scatter(segments, sums, rest, tag)
            if then is not None:
                then()

        self._count(message, message.layout.shard_bytes // dtype.itemsize * sent_dtype.itemsize)
        return self._submit("reduce", name, job, _addresses(message, total, inbox))

    def all_reduce(self, name: str, tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> Event:
        """Average gradient shards over the replicas, in one message of `dtype`."""
        sizes = [tensor.numel() for tensor in tensors]
        flat = self.scratch("average", sum(sizes) * dtype.itemsize).view(dtype)

        def job(tag: int) -> Job:
            yield
            parts = [part.view(tensor.shape) for part, tensor in zip(flat.split(sizes), tensors, strict=True)]
            foreach_copy_(parts, tensors)
            self._replicas.all_reduce(flat)
            flat.div_(self.num_replicas)
            foreach_copy_(tensors, parts)

        sent = 2 * flat.nbytes * (self.num_replicas - 1) // self.num_replicas
        self.wire_bytes += sent
        self.inter_host_bytes += sent
        # Compute may only just have queued the zeros for a parameter without a gradient, which no schedule shows.
        self.stream.follow_compute()
        ledger = self._replica_voter.ledger
        ledger.record(f"average {name} of {self._model}")
        ledger.track(event := self._submit("average", name, job))
        return event

    def wait(self, event: Event) -> None:
        """Hold later compute back until a transfer has ended."""
        label = self.stopwatch and self.stopwatch.switch(None)
        self.stream.wait(event)
        if self.stopwatch:
            self.stopwatch.switch(label)

    def agree(self, label: str, flags: Sequence[bool] = ()) -> Callable[[], Sequence[bool]]:
        """Check that the ranks are in step. The returned function waits, and says which flags any rank has set."""
        return self._voter.agree(f"{label} of {self._model}", flags)

    def collect(self, value: _Value, *, replicas: bool = False) -> list[_Value]:
        """The value of every rank of this replica, or of all replicas."""
        values = groups.collect(value, self._group)
        return list(chain(*groups.collect(values, self._replica_group))) if replicas else values

    def agree_among_replicas(self, label: str, flags: Sequence[bool]) -> Sequence[bool]:
        return self._replica_voter.agree(f"{label} of {self._model}", flags)() if self.num_replicas > 1 else flags

    def _count(self, message: Message, crossing_chunk_bytes: int) -> None:
        num_hosts, ranks_per_host = message.grid[:2]
        crossing = (num_hosts - 1) * crossing_chunk_bytes
        self.wire_bytes += crossing + (ranks_per_host - 1) * num_hosts * message.layout.shard_bytes
        self.inter_host_bytes += 0 if self._on_one_host else crossing

    def _submit(self, verb: str, name: str, job: Callable[[int], Job], memory: Memory = None) -> Event:
        ledger = self._voter.ledger
        steps = job(ledger.record(f"{verb} {name} of {self._model}"))
        if self.stopwatch:
            steps = self.stopwatch.timed((verb, name), steps)
        with profiler_range(verb, name):
            event = self.stream.submit(steps, memory)
        if verb in ("gather", "reduce"):  # the others can end without some ranks of the group
            ledger.track(event)
        return event


def link_type(group: dist.ProcessGroup, device: torch.device) -> type[Link]:
    return PairedLink if device.type == "cpu" and "cpu:gloo" in dist.get_backend_config(group) else Link


def _addresses(message: Message, *others: torch.Tensor | None) -> Memory:
    return {tensor.data_ptr() for tensor in (message.memory, message.stage, *others) if tensor is not None} - {0}


def _hosts_of(group: dist.ProcessGroup) -> list[object]:
    """Torchrun says how many ranks it started on a host. Host names mislead in containers, so they come second.

    srun and mpirun may deal the ranks out to the hosts in turn, so there a count says nothing about who shares one.
    """
    task = launchers.scheduled_task()
    width = 0 if task else int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    ranks = dist.get_process_group_ranks(group)
    seen = groups.collect((width, (task and task.host) or socket.gethostname()), group)
    if width and all(other == width for other, _ in seen):
        return [rank // width for rank in ranks]
    return [name for _, name in seen]
