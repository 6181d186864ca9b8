"""Process groups: starting the first one, deriving others, and moving values between ranks during set-up."""

import os
import secrets
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from twinshard._torch import backend_timeout

_Value = TypeVar("_Value")


def start_ranks(timeout: timedelta | None = None) -> torch.device:
    """Start the process group if none exists, with or without torchrun, and return this rank's device."""
    started = dist.is_initialized()
    if torch.cuda.is_available() and (not started or dist.get_backend() != "gloo"):
        # A script that has chosen a device keeps it.
        if torch.cuda.current_device() == 0:
            rank = os.environ.get("LOCAL_RANK", dist.get_rank() if started else os.environ.get("RANK", 0))
            torch.cuda.set_device(int(rank) % torch.cuda.device_count())
        device = torch.device("cuda", torch.cuda.current_device())
    else:
        device = torch.device("cpu")
    if not started:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timeout, **_rendezvous())
    return device


def _rendezvous() -> dict[str, Any]:
    if "RANK" not in os.environ:
        return {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return {}
    # Torchrun keeps its store across restarts, where the addresses of dead ranks would be found again. Its count
    # of restarts differs between hosts, so rank 0 names this attempt, in answer to each rank's own token.
    shared, rank, size = next(dist.rendezvous("env://"))
    store: Any = dist.PrefixStore("twinshard", shared)
    token = secrets.token_hex(8)
    store.set(f"asks/{rank}", token)
    while rank == 0:
        askers = store.multi_get([f"asks/{other}" for other in range(size)])
        store.multi_set([f"answer/{asker.decode()}" for asker in askers], [token] * size)
        if store.add(f"{token}/joined", 0) == size - 1:
            break
        time.sleep(0.05)
    attempt = store.get(f"answer/{token}").decode()
    store.add(f"{attempt}/joined", 1)
    return {"store": dist.PrefixStore(attempt, shared), "rank": rank, "world_size": size}


def default_mesh() -> DeviceMesh:
    device = start_ranks()
    return _world_mesh(dist.group.WORLD, device.type)


def device_of(mesh: DeviceMesh) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if mesh.device_type == "cuda" else torch.device("cpu")


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """How long the user lets a collective of this group wait. It is the only clock that may end a job."""
    return backend_timeout(group) or dist.default_pg_timeout


# The world group is part of each key below, because a program may destroy it and start another.


@cache
def _world_mesh(world: object, device_type: str) -> DeviceMesh:
    return init_device_mesh(device_type, (dist.get_world_size(),))


@cache
def _subgroup(world: object, ranks: tuple[int, ...], backend: str | None) -> dist.ProcessGroup:
    return dist.new_group(list(ranks), backend=backend, use_local_synchronization=True)


def subgroup(group: dist.ProcessGroup, members: Sequence[int]) -> dist.ProcessGroup:
    """The group of the given ranks of `group`. Only they need call this."""
    if len(members) == group.size():
        return group
    return _subgroup(dist.group.WORLD, tuple(dist.get_global_rank(group, member) for member in members), None)


def host_group(group: dist.ProcessGroup) -> dist.ProcessGroup | None:
    """The same ranks over Gloo, so that hosts can talk without waiting for a GPU. None if there is nobody to ask."""
    backend = str(dist.get_backend_config(group))
    if group.size() == 1 or "fake" in backend:
        return None
    if "gloo" in backend:
        return group
    return _subgroup(dist.group.WORLD, tuple(dist.get_process_group_ranks(group)), "gloo")


def collect(value: _Value, group: dist.ProcessGroup) -> list[_Value]:
    """Every rank's value."""
    values = [value] * group.size()
    if (hosts := host_group(group)) is not None:
        dist.all_gather_object(values, value, group=hosts)
    return values


def broadcast_(tensor: torch.Tensor, mesh: DeviceMesh) -> None:
    """Give a contiguous tensor the value that it has on the first rank of the mesh."""
    for group in mesh.get_all_groups():
        if group.size() > 1 and tensor.numel():
            dist.broadcast(tensor.view(-1).view(torch.uint8), group=group, group_src=0)


def maximum(values: Sequence[float], mesh: DeviceMesh) -> list[float]:
    """Each value's maximum over the ranks of the mesh."""
    tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
    for group in mesh.get_all_groups():
        if (hosts := host_group(group)) is not None:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=hosts)
    return tensor.tolist()
