"""The one interface through which the engine moves weights and gradients. It executes the steps of `plan/routes.py`."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from twinshard._torch import foreach_copy_, profiler_range, registered_memory
from twinshard.comm import groups, launchers, streams
from twinshard.comm.agreement import Agreements
from twinshard.comm.fp8 import wire_layout
from twinshard.comm.links import Link, PairedLink
from twinshard.comm.messages import Fp8Message, Grid, Message, Places
from twinshard.comm.shared import SharedLink, can_share
from twinshard.comm.slices import HostSlice
from twinshard.comm.stopwatch import Stopwatch
from twinshard.comm.streams import Event, Job, Memory
from twinshard.plan.buffers import NUM_BUFFERS, partial_sums, split_scratch
from twinshard.plan.layout import Layout, lay_out
from twinshard.plan.operations import TRANSFERS, Lane, Operation, StreamName
from twinshard.plan.routes import RouteName, choose_route, count_ranks_per_host
from twinshard.plan.steps import Collective, LinkName, Step, Transfer

_Value = TypeVar("_Value")
_Dtypes = Sequence[torch.dtype]
_Work = Mapping[str, Callable[[], object]]  # What each local step of one transfer does, other than a copy.


class Transport:
    """Owns one model's communication streams, links and scratch memory. All ranks of the mesh make it together.

    Each transfer is a job on its link's stream. The caller orders it against compute, and leaves its memory alone until
    it has waited for the event. All ranks must start the same transfers in the same order.
    """

    def __init__(self, mesh: DeviceMesh, *, route: RouteName, ranks_per_host: int | None, register: bool) -> None:
        self.device = groups.device_of(mesh)
        self._group = group = mesh.get_group(mesh.ndim - 1)
        self._agreements = Agreements(group)
        self._model = f"model {next(self._agreements.log.model_numbers)}"
        self._register = register
        self.wire_bytes = self.inter_host_bytes = 0
        self.generation = 0  # It changes whenever scratch memory is replaced, which makes all messages stale.
        self.stopwatch: Stopwatch | None = None
        self._scratch: dict[tuple[str, Lane], torch.Tensor] = {}

        self.rank, size = group.rank(), group.size()
        if ranks_per_host is None:
            ranks_per_host = count_ranks_per_host(_hosts_of(group))
        self.num_host_peers, self.num_replicas = ranks_per_host - 1, mesh.size(0) if mesh.ndim == 2 else 1
        link = link_type(group, self.device)
        shares = link is PairedLink and ranks_per_host == size > 1 and can_share(group)
        chosen = choose_route(route, size, ranks_per_host, paired=link is not Link, num_replicas=self.num_replicas)
        self.route = replace(chosen, shares_memory=shares)
        self._links: dict[LinkName | None, Link] = {"all": (SharedLink if shares else link)(group, range(size))}
        if self.route.ranks_per_host > 1:
            for name in ("within host", "between hosts"):
                self._links[name] = link(group, self.route.members(name, self.rank))
        self._replica_group = mesh.get_group(0)
        if self.num_replicas > 1:
            self._replica_agreements = Agreements(self._replica_group)
            self._links["replicas"] = Link(self._replica_group, range(self.num_replicas))
        self.streams = {
            name: streams.new_stream(self.device, self._agreements.log.check) for name in self.route.topology.streams
        }
        self._all_reduce_of = cache(self.route.all_reduce)

    @property
    def scratch_bytes(self) -> int:
        return sum(memory.nbytes for memory in self._scratch.values())

    @property
    def num_collectives(self) -> int:
        """How many collectives and agreements this rank has issued on the group, for all models."""
        return self._agreements.log.num_entries

    @property
    def wait_seconds(self) -> float:
        """How long compute has stood still for transfers."""
        return sum(stream.wait_seconds for stream in self.streams.values())

    def warm_up(self, *, narrow_gradients: bool, narrow_partial_sums: bool) -> None:
        """Run each collective that the route will use. All ranks must call it, with the same arguments.

        NCCL allocates a connection's buffers on first use, outside torch's allocator. For a reduce-scatter that
        would be at the activations' peak, when torch's cache may hold all that the card has.
        The flags say what travels in a narrower dtype than it is summed in, which takes an all-to-all.
        """
        route, layout = self.route, lay_out([], 1, pack_below_bytes=0)
        narrowest = (2 if narrow_gradients else 4, 2 if narrow_partial_sums else 4)
        transfers = [route.all_gather(layout), route.local_all_gather(layout), route.all_reduce(0)]
        # The norms' gradients always travel in fp32.
        transfers += [route.reduce_scatter(layout, *itemsizes, 4) for itemsizes in ((4, 4), narrowest)]
        transfers += [route.local_reduce_scatter(layout, itemsize, 4) for itemsize in (4, narrowest[0])]
        # The user's own collectives, such as the one for clipping, run among all ranks on any route.
        for step in chain([Step("all-gather", "all")], *(transfer.steps for transfer in transfers)):
            if step.link in self._links:
                self._links[step.link].warm_up(cast(Collective, step.op), self.device)

    def allocate(self, size_bytes: int, *, ordered: bool = False) -> torch.Tensor:
        """Static memory for transfers. Registered with NCCL, it is sent from in place.

        Memory is `ordered` if compute uses it first, and has waited for its last transfer by the time it is freed.
        CUDA's allocator can then reuse it at once. Any other waits until the device has caught up with the host.
        """
        with torch.inference_mode(False):
            memory = registered_memory(self._group, size_bytes, self.device) if self._register else None
            memory = self._links["all"].allocate(size_bytes) if memory is None else memory
            if memory is None:
                memory = torch.empty(size_bytes, dtype=torch.uint8, device=self.device)
        if not ordered:
            for stream in self.streams.values():
                stream.share(memory)
        return memory

    def scratch(self, name: str, size_bytes: int, lane: Lane = None) -> torch.Tensor:
        """Memory that only jobs touch, so one of each name serves all parameter groups. It grows in the first step.

        Where jobs overlap, those in different lanes get different memory.
        """
        key = (name, lane if self.route.has_lanes else None)
        if key not in self._scratch or self._scratch[key].nbytes < size_bytes:
            self._scratch[key] = self.allocate(size_bytes)
            self.generation += 1
        return self._scratch[key][:size_bytes]

    def split_scratch(self) -> tuple[int, int]:
        """The scratch bytes that every plan needs, and those that each reduce buffer beyond two brings with it."""
        return split_scratch({key: memory.nbytes for key, memory in self._scratch.items()})

    def release_scratch(self) -> None:
        """Jobs in flight keep the memory that they use alive."""
        self._scratch.clear()
        self.generation += 1

    def message(
        self, layout: Layout, dtypes: _Dtypes, memory: torch.Tensor, lane: Lane, lossy: Sequence[bool]
    ) -> Message:
        """Prepare transfers of `memory`. The message is valid until `generation` changes."""
        route = self.route
        grid = Grid(route.num_hosts, route.ranks_per_host, *divmod(self.rank, route.ranks_per_host))
        with torch.inference_mode(False):
            stage = self.scratch("stage", route.stage_bytes(wire_layout(layout, dtypes, lossy, route.num_ranks)), lane)
            if any(lossy):
                return Fp8Message(layout, dtypes, memory, stage, grid, lossy)
            return Message(layout, dtypes, memory, stage, grid)

    def slice_memory(self, number: int, size_bytes: int) -> torch.Tensor:
        """One of the two slices that take turns. Ask for the same size each time, since growing loses the contents."""
        return [self.scratch(f"slice {each}", size_bytes) for each in range(NUM_BUFFERS)][number]

    def all_gather(self, name: str, message: Message, shards: Sequence[torch.Tensor], operation: Operation) -> Event:
        """Fill the message's slots from all ranks' `shards`, on a route with one level."""
        transfer = _cached(message, self.route.all_gather)
        work: _Work = {"cast": partial(message.fill, shards), "unpack": message.unpack}
        return self._submit(operation, name, transfer, message.places, work, _addresses(message))

    def all_gather_between_hosts(
        self, name: str, target: HostSlice, shards: Sequence[torch.Tensor], operation: Operation
    ) -> Event:
        transfer = _cached(target, self.route.all_gather)
        places: Places = {"slice": [target.rows] if target.rows.numel() else []}
        event = self._submit(operation, name, transfer, places, {"cast": partial(target.fill, shards)})
        target.log_entry = self.num_collectives
        return event

    def all_gather_within_host(self, name: str, source: HostSlice, message: Message, operation: Operation) -> Event:
        transfer = _cached(message, self.route.local_all_gather)
        places: Places = {**message.places, "slice columns": source.columns}
        event = self._submit(operation, name, transfer, places, {"unpack": message.unpack})
        self._agreements.log.track(event, source.log_entry)
        return event

    def reduce_scatter(
        self,
        name: str,
        message: Message,
        total: torch.Tensor,
        operation: Operation,
        *,
        partial_dtype: torch.dtype,
        then: Callable[[], object] | None,
    ) -> Event:
        """Sum this rank's chunks over all ranks into `total`, in its dtype, and run `then` on the stream.

        With two levels this is called for each, and the hosts' partial sums travel in `partial_dtype`.
        """
        assert operation.buffer is not None
        if not message.layout.shard_bytes:  # All its parameters are empty.
            return self._submit(operation, name, Transfer((), {}, 0, 0), {}, {})
        route, itemsize = self.route, message.own[0].itemsize
        if operation.kind == "local_reduce":
            transfer = _cached(message, route.local_reduce_scatter, itemsize, total.itemsize)
        else:
            sizes = (itemsize, partial_dtype.itemsize, total.itemsize)
            transfer = _cached(message, route.reduce_scatter, *sizes, then is not None)
        scratch = {key: self.scratch(key, size, operation.buffer.lane) for key, size in transfer.scratch.items()}
        inbox = [memory for key, memory in scratch.items() if key.startswith("inbox")]
        places: Places = {"segments": message.typed_segments, "inbox": inbox}
        if operation.between is None:
            places["total"] = [total[span] for span in message.spans]
        else:
            size_bytes = route.num_hosts * total.nbytes
            buffers = [self.scratch(f"partial {each}", size_bytes) for each in partial_sums(operation.buffer.kind)]
            sums = buffers[operation.between.number].view(total.dtype).view(route.num_hosts, -1)
            places |= {"partial": [sums], "total": [total]}
            if operation.kind == "local_reduce":
                places |= message.places_in(sums, scratch.get("pack sums"))
            elif "narrowed" in scratch:
                places["narrowed"] = [scratch["narrowed"].view(partial_dtype).view_as(sums)]
        work: _Work = {"pack": message.pack} | ({"accumulate": then} if then else {})
        memory = None if operation.between else _addresses(message, total, *scratch.values())
        return self._submit(operation, name, transfer, places, work, memory)

    def all_reduce(self, name: str, tensors: Sequence[torch.Tensor], dtype: torch.dtype, operation: Operation) -> Event:
        """Average gradient shards over the replicas of HSDP, in one message of `dtype`."""
        sizes = [tensor.numel() for tensor in tensors]
        transfer = self._all_reduce_of(sum(sizes) * dtype.itemsize)
        flat = self.scratch("mean", transfer.scratch["mean"]).view(dtype)
        parts = [part.view(tensor.shape) for part, tensor in zip(flat.split(sizes), tensors, strict=True)]
        work: _Work = {
            "pack": partial(foreach_copy_, parts, tensors),
            "divide": partial(flat.div_, self.num_replicas),
            "unpack": partial(foreach_copy_, tensors, parts),
        }
        # Compute may only just have queued the zeros for a parameter without a gradient, which no schedule shows.
        self.streams[operation.access.stream].follow_compute()
        self._replica_agreements.log.record(f"all-reduce {name} of {self._model}")
        self._replica_agreements.log.track(event := self._submit(operation, name, transfer, {"total": [flat]}, work))
        return event

    def drain(self) -> None:
        """Block the host until compute, and the transfers that it has waited for, use no host memory any more."""
        for stream in self.streams.values():
            stream.drain()

    def wait(self, stream: StreamName, event: Event) -> None:
        """Hold later compute back until a transfer has ended."""
        label = self.stopwatch and self.stopwatch.switch(None)
        self.streams[stream].wait(event)
        if self.stopwatch:
            self.stopwatch.switch(label)

    def agree(self, label: str, flags: Sequence[bool] = ()) -> Callable[[], Sequence[bool]]:
        """Check that the ranks are in step. The returned function waits, and says which flags any rank has set."""
        return self._agreements.agree(f"{label} of {self._model}", flags)

    def agree_among_replicas(self, label: str, flags: Sequence[bool]) -> Sequence[bool]:
        return self._replica_agreements.agree(f"{label} of {self._model}", flags)() if self.num_replicas > 1 else flags

    def collect(self, value: _Value, *, replicas: bool = False) -> list[_Value]:
        """The value of every rank of this replica, or of all replicas."""
        values = groups.collect(value, self._group)
        return list(chain(*groups.collect(values, self._replica_group))) if replicas else values

    def _submit(
        self, operation: Operation, name: str, transfer: Transfer, places: Places, work: _Work, memory: Memory = None
    ) -> Event:
        log, kind = self._agreements.log, operation.kind
        job = self._execute(transfer, places, work, log.record(f"{TRANSFERS[kind]} {name} of {self._model}"))
        self.wire_bytes += transfer.sent_bytes
        self.inter_host_bytes += transfer.inter_host_bytes
        if self.stopwatch:
            job = self.stopwatch.timed((kind, name), job)
        with profiler_range(TRANSFERS[kind], name):
            event = self.streams[operation.access.stream].submit(job, memory)
        if kind == "reduce" or (kind == "gather" and not operation.between):  # The others can end without some ranks.
            log.track(event)
        return event

    def _execute(self, transfer: Transfer, places: Places, work: _Work, tag: int) -> Job:
        for step in transfer.steps:
            if step.op == "copy":
                foreach_copy_(places[step.target], places[step.source])
            elif step.link is None:
                work[step.op]()
            elif step.op == "all-gather":
                yield from self._links[step.link].all_gather(places[step.target], tag)
            elif step.op == "all-reduce":
                yield from self._links[step.link].all_reduce(places[step.target][0])
            else:
                link = self._links[step.link]
                segments = places[step.source]
                inbox = places["inbox"][0].view(segments[0].dtype)
                yield from link.reduce_scatter(segments, places[step.target], inbox, tag)


def _cached(views: Message | HostSlice, steps_for: Callable[..., Transfer], *args: int) -> Transfer:
    """The route's steps for the layout of some views, which keep them."""
    if (key := (steps_for.__name__, args)) not in views.transfers:
        views.transfers[key] = steps_for(views.layout, *args)
    return views.transfers[key]


def link_type(group: dist.ProcessGroup, device: torch.device) -> type[Link]:
    return PairedLink if device.type == "cpu" and "cpu:gloo" in dist.get_backend_config(group) else Link


def _addresses(message: Message, *others: torch.Tensor) -> Memory:
    return {tensor.data_ptr() for tensor in (message.memory, message.stage, *others)} - {0}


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
