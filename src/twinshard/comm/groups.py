"""Process groups: starting the first one, deriving others, and moving values between ranks during set-up."""

import atexit
import contextlib
import hashlib
import os
import resource
import socket
from collections.abc import Sequence
from datetime import timedelta
from functools import cache, partial
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from twinshard._torch import backend_timeout, default_store, new_unlisted_group, shut_down_unlisted_groups
from twinshard.comm import calls, launchers
from twinshard.comm.channel import Channel
from twinshard.comm.rendezvous import Meeting, interface_of, meet, outward_address
from twinshard.errors import RankMismatchError, TwinshardError

_Value = TypeVar("_Value")

atexit.register(shut_down_unlisted_groups)


def start_ranks(timeout: timedelta | None = None) -> torch.device:
    """Start the process group if none exists, under torchrun, srun, mpirun or alone, and return this rank's device."""
    started = dist.is_initialized()
    if not started:
        launchers.export_task()
    if torch.cuda.is_available() and (not started or _backends(None).get("cuda", "gloo") != "gloo"):
        # A script that has chosen a device keeps it. A task that Slurm has bound to one GPU sees only that one.
        if torch.cuda.current_device() == 0:
            torch.cuda.set_device(launchers.local_rank() % torch.cuda.device_count())
        device = torch.device("cuda", torch.cuda.current_device())
    else:
        device = torch.device("cpu")
    if not started:
        # Gloo is there on GPUs for the collectives of offloaded shards, such as their norm's.
        start_world("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout)
    return device


def start_world(backend: str, timeout: timedelta | None = None) -> None:
    """Start the default group from torchrun's variables. Gloo's settings stay, because later groups inherit Gloo."""
    shut_down_unlisted_groups()
    if launchers.count_ranks() == 1 and os.environ.get("RANK", "0") == "0":
        return dist.init_process_group(backend, timeout=timeout, store=dist.HashStore(), rank=0, world_size=1)
    if missing := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise TwinshardError(f"This process is one rank of several, but lacks {', '.join(missing)}. Use torchrun.")
    if os.environ["RANK"] == "0" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        # With no torchrun to serve the store, this process does, and every rank connects to it.
        with contextlib.suppress(ValueError):  # macOS refuses its own hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    patience = timeout or dist.default_pg_timeout
    shared, rank, size = next(dist.rendezvous("env://", timeout=patience))
    meeting = meet(shared, "world", rank, size, patience)
    if meeting.address and not outward_address(socket.gethostname()) and (name := interface_of(meeting.address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)  # or else Gloo would listen on loopback
    if backend != "gloo":
        # Or else Gloo connects every rank to every other. CPU ranks need that, but beside NCCL it runs only rings.
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    dist.init_process_group(backend, timeout=timeout, store=meeting.store, rank=rank, world_size=size)


def default_mesh() -> DeviceMesh:
    device = start_ranks()
    return _world_mesh(dist.group.WORLD, device.type)


def device_of(mesh: DeviceMesh) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if mesh.device_type == "cuda" else torch.device("cpu")


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """How long the user lets a collective of this group wait. It is the only clock that may end a job."""
    return backend_timeout(group) or dist.default_pg_timeout


def _backends(group: dist.ProcessGroup | None) -> dict[str, str]:
    """The backend for each type of device, however the user spelled it: "gloo", "cpu:gloo" or "cpu:gloo,cuda:nccl"."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


# The world group is part of each key below, because a program may destroy it and start another.


@cache
def _world_mesh(world: object, device_type: str) -> DeviceMesh:
    return init_device_mesh(device_type, (dist.get_world_size(),))


@cache
def _subgroup(world: object, ranks: tuple[int, ...], backend: str, timeout: timedelta) -> dist.ProcessGroup:
    name = _name(f"{backend}-{timeout.total_seconds():g}", ranks)
    store = default_store() if "fake" in backend else _meet(name, ranks, timeout).store
    return new_unlisted_group(ranks, backend, store, name, timeout)


def subgroup(group: dist.ProcessGroup, members: Sequence[int]) -> dist.ProcessGroup:
    """The group of the given ranks of `group`, with its timeout and without its Gloo half. Only they need call this.

    Torch does not list it, so use it for collectives alone: `dist.get_backend` and the like do not know it.
    """
    ranks = dist.get_process_group_ranks(group)
    backend = next((each for each in _backends(group).values() if each != "gloo"), "gloo")
    # On Gloo a thread issues our collectives, so those of the main thread would come in another order on each rank.
    if len(members) == group.size() and (backend != "gloo" or group.size() == 1):
        return group
    return _subgroup(dist.group.WORLD, tuple(ranks[member] for member in members), backend, timeout_of(group))


@cache
def channel_of(
    group: dist.ProcessGroup, purpose: str = "training", patience: timedelta = timedelta()
) -> Channel | None:
    """The channel among a group's ranks, which all make the first call together. None if there is nobody to ask.

    Each purpose has sockets of its own. A call waits for the group's timeout, or for `patience` if that is longer.
    """
    if group.size() == 1 or "fake" in dist.get_backend_config(group):
        return None
    ranks, timeout = dist.get_process_group_ranks(group), partial(_longer_timeout, group, patience)
    name = _name(purpose, ranks)
    # Meeting takes all ranks. If some never come, then one of those who did has such a rank next to it.
    call, calls.num_begun[name] = calls.Call(name, 1, ranks[(group.rank() + 1) % len(ranks)]), 1
    try:
        return Channel(_meet(name, ranks, timeout(), call), group.rank(), len(ranks), timeout, name, ranks)
    except (RuntimeError, OSError) as error:
        raise RankMismatchError(
            f"Rank {dist.get_rank()} could not connect to the other ranks: {error}\n"
            "A rank has died, or did not make this call, which every rank must make. If neither, set "
            "GLOO_SOCKET_IFNAME to a network interface on which the hosts reach each other."
        ) from error


def _longer_timeout(group: dist.ProcessGroup, patience: timedelta) -> timedelta:
    return max(timeout_of(group), patience)


def _name(kind: str, ranks: Sequence[int]) -> str:
    return f"twinshard-{kind}-{hashlib.sha256(str(list(ranks)).encode()).hexdigest()[:16]}"


def _meet(name: str, ranks: Sequence[int], timeout: timedelta, call: calls.Call | None = None) -> Meeting:
    return meet(default_store(), name, ranks.index(dist.get_rank()), len(ranks), timeout, call)


def collect(value: _Value, group: dist.ProcessGroup) -> list[_Value]:
    """Every rank's value."""
    channel = channel_of(group)
    return [value] * group.size() if channel is None else channel.broadcast(channel.gather(value))


def broadcast_(tensor: torch.Tensor, mesh: DeviceMesh) -> None:
    """Give a contiguous tensor the value that it has on the first rank of the mesh."""
    for group in mesh.get_all_groups():
        if group.size() > 1 and tensor.numel():
            dist.broadcast(tensor.view(-1).view(torch.uint8), group=group, group_src=0)


def maximum(values: Sequence[float], mesh: DeviceMesh) -> list[float]:
    """Each value's maximum over the ranks of the mesh."""
    largest = [float(value) for value in values]
    for group in mesh.get_all_groups():
        if (channel := channel_of(group)) is not None:
            largest = channel.broadcast(channel.reduce(largest, lambda ours, theirs: list(map(max, ours, theirs))))
    return largest
