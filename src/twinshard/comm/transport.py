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
from twinshard.comm.links import Link, PairedLink
from twinshard.comm.messages import Fp8Message, Grid, Message, Places, fp8_wire
from twinshard.comm.shared import SharedLink, can_share
from twinshard.comm.stopwatch import Stopwatch
from twinshard.comm.streams import Event, Job, Memory
from twinshard.plan.buffers import split_scratch
from twinshard.plan.layout import Layout, lay_out
from twinshard.plan.operations import TRANSFERS, Lane
from twinshard.plan.routes import HostCopy, RouteName, choose_route, count_ranks_per_host
from twinshard.plan.steps import Collective, LinkName, Step, Transfer

_Value = TypeVar("_Value")
_Dtypes = Sequence[torch.dtype]
_Work = Mapping[str, Callable[[], object]]  # What each local step of one transfer does, other than a copy.


class Transport:
    """Owns one model's communication stream, links and scratch memory. All ranks of the mesh make it together.

    Each transfer is a job on that stream. The caller orders it against compute, and leaves its memory alone until
    it has waited for the event. All ranks must start the same transfers in the same order.
    """

    def __init__(self, mesh: DeviceMesh, *, route: RouteName, ranks_per_host: int | None, register: bool) -> None:
        self.device = groups.device_of(mesh)
        self._group = group = mesh.get_group(mesh.ndim - 1)
        self._agreements = Agreements(group)
        self._model = f"model {next(self._agreements.log.model_numbers)}"
        self._register = register
        self.stream = streams.new_stream(self.device, self._agreements.log.check)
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
        self._all_reduce_of = cache(self.route.all_reduce)

    @property
    def scratch_bytes(self) -> int:
        return sum(memory.nbytes for memory in self._scratch.values())

    @property
    def num_collectives(self) -> int:
        """How many collectives and agreements this rank has issued on the group, for all models."""
        return self._agreements.log.num_entries

    def warm_up(self, *, narrow_gradients: bool, narrow_partial_sums: bool) -> None:
        """Run each collective that the route will use. All ranks must call it, with the same arguments.

        NCCL allocates a connection's buffers on first use, outside torch's allocator. For a reduce-scatter that
        would be at the activations' peak, when torch's cache may hold all that the card has.
        The flags say what travels in a narrower dtype than it is summed in, which takes an all-to-all.
        """
        route, layout = self.route, lay_out([], 1, pack_below_bytes=0)
        narrowest = (2 if narrow_gradients else 4, 2 if narrow_partial_sums else 4)
        transfers = [route.all_gather(layout), route.all_gather(layout, "keep"), route.all_reduce(0)]
        # The norms' gradients always travel in fp32.
        transfers += [route.reduce_scatter(layout, *itemsizes, 4) for itemsizes in ((4, 4), narrowest)]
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
            self.stream.share(memory)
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
        self, layout: Layout, dtypes: _Dtypes, memory: torch.Tensor, lane: Lane, *, by_host: bool, fp8: Sequence[bool]
    ) -> Message:
        """Prepare transfers of `memory`, in two levels if `by_host`. It is valid until `generation` changes."""
        size, width = self.route.num_ranks, self.route.ranks_per_host if by_host else 1
        grid = Grid(size // width, width, *divmod(self.rank, width))
        wire = fp8_wire(layout, dtypes, fp8, size) if any(fp8) else layout
        with torch.inference_mode(False):
            stage = self.scratch("stage", self.route.stage_bytes(wire), lane)
            if any(fp8):
                return Fp8Message(layout, dtypes, memory, stage, grid, fp8)
            return Message(layout, dtypes, memory, stage, grid)

    def all_gather(
        self, name: str, message: Message, shards: Sequence[torch.Tensor], use: HostCopy, copy: torch.Tensor | None
    ) -> Event:
        """Fill the message's slots from all ranks' `shards`. `use` says whether to keep or read a host-local `copy`."""
        if use not in message.transfers:
            message.transfers[use] = self.route.all_gather(message.layout, use)
        places = message.places if copy is None else {**message.places, "host copy": [copy]}
        work: _Work = {"cast": partial(message.fill, shards), "unpack": message.unpack}
        kind = "regather" if use == "read" else "gather"
        return self._submit(kind, name, message.transfers[use], places, work, _addresses(message, copy))

    def reduce_scatter(
        self,
        name: str,
        message: Message,
        total: torch.Tensor,
        lane: Lane,
        *,
        partial_dtype: torch.dtype,
        then: Callable[[], object] | None,
    ) -> Event:
        """Sum this rank's chunks over all ranks into `total`, in its dtype, and run `then` on the stream.

        With two levels, the hosts' partial sums travel in `partial_dtype`.
        """
        if not message.layout.shard_bytes:  # All its parameters are empty.
            return self._submit("reduce", name, Transfer((), {}, 0, 0), {}, {})
        sizes, adds = (message.own[0].itemsize, partial_dtype.itemsize, total.itemsize), then is not None
        if (sizes, adds) not in message.transfers:
            message.transfers[sizes, adds] = self.route.reduce_scatter(message.layout, *sizes, accumulates=adds)
        transfer = message.transfers[sizes, adds]
        scratch = {key: self.scratch(key, size, lane) for key, size in transfer.scratch.items()}
        totals = [total[span] for span in message.spans]
        places: Places = {**message.typed_places, "total": totals, "inbox": [scratch["inbox"]]}
        if "partial" in scratch:
            places["partial"] = [sums := scratch["partial"].view(total.dtype)]
            places["narrowed"] = [scratch["stage"].view(partial_dtype)[: len(sums)]]
        work: _Work = {"pack": message.pack} | ({"accumulate": then} if then else {})
        return self._submit("reduce", name, transfer, places, work, _addresses(message, total, *scratch.values()))

    def all_reduce(self, name: str, tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> Event:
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
        self.stream.follow_compute()
        self._replica_agreements.log.record(f"all-reduce {name} of {self._model}")
        self._replica_agreements.log.track(event := self._submit("average", name, transfer, {"total": [flat]}, work))
        return event

    def wait(self, event: Event) -> None:
        """Hold later compute back until a transfer has ended."""
        label = self.stopwatch and self.stopwatch.switch(None)
        self.stream.wait(event)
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
        self, kind: str, name: str, transfer: Transfer, places: Places, work: _Work, memory: Memory = None
    ) -> Event:
        log = self._agreements.log
        job = self._execute(transfer, places, work, log.record(f"{TRANSFERS[kind]} {name} of {self._model}"))
        self.wire_bytes += transfer.sent_bytes
        self.inter_host_bytes += transfer.inter_host_bytes
        if self.stopwatch:
            job = self.stopwatch.timed((kind, name), job)
        with profiler_range(TRANSFERS[kind], name):
            event = self.stream.submit(job, memory)
        if kind in ("gather", "reduce"):  # The other kinds can end without some ranks of the process group.
            log.track(event)
        return event

    def _execute(self, transfer: Transfer, places: Places, work: _Work, tag: int) -> Job:
        for step in transfer.steps:
            if step.op == "copy":
                places[step.target][0].copy_(places[step.source][0])
            elif step.link is None:
                work[step.op]()
            elif step.op == "all-gather":
                yield from self._links[step.link].all_gather(places[step.target], tag)
            elif step.op == "all-reduce":
                yield from self._links[step.link].all_reduce(places[step.target][0])
            else:
                link = self._links[step.link]
                segments = [each if each.ndim == 2 else each.view(link.size, -1) for each in places[step.source]]
                inbox = places["inbox"][0].view(segments[0].dtype)
                yield from link.reduce_scatter(segments, places[step.target], inbox, tag)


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
