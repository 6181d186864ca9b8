"""How ranks find each other through the rendezvous store: under which keys, and at which network address."""

import contextlib
import fcntl
import ipaddress
import secrets
import socket
import struct
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from twinshard.comm.calls import Call, waiting

_SIOCGIFADDR = 0x8915  # Linux's request for the IPv4 address of an interface


@dataclass(frozen=True)
class Meeting:
    """What a set of ranks has agreed on. It serves to set up one group."""

    store: dist.Store  # empty, and theirs alone
    address: str | None  # at which the others can reach this host, unless the store cannot tell


def meet(shared: dist.Store, name: str, rank: int, size: int, timeout: timedelta, call: Call | None = None) -> Meeting:
    """Wait for all `size` ranks that call this with the same name. Each makes a fixed number of requests.

    Torchrun keeps its store across restarts, where the addresses of dead ranks would be found again. Its count of
    restarts differs between hosts, so rank 0 names this attempt, in answer to each rank's own token.

    A host's name may resolve to loopback, so the route to the store says which of its addresses the others can reach.
    The store's own host may know the store only by such a name, so rank 0 passes on how another host sees it.

    Given the `call` that it belongs to, the watchdog can see this wait and cancel it.
    """
    store: Any = dist.PrefixStore(f"twinshard/{name}", shared)
    token, cancelled = secrets.token_hex(8), threading.Event()

    def cancel() -> None:
        """Nothing interrupts a wait on the store, so supply its keys, over a connection that the wait does not hold."""
        cancelled.set()
        other = store.clone()
        other.set(f"answer/{token}", "")
        for absent in range(size if rank == 0 else 0):
            other.compare_set(f"asks/{absent}", "", "absent ")

    store.set(f"asks/{rank}", f"{token} {_store_address(shared)}")
    with waiting(call, cancel) if call else contextlib.nullcontext():
        if rank == 0:
            _answer(store, token, size, timeout, cancelled)
        store.wait([f"answer/{token}"], timeout)
    if cancelled.is_set():
        raise dist.DistStoreError("The others are waiting for this rank elsewhere.")
    attempt, _, target = store.get(f"answer/{token}").decode().partition(" ")
    store.add(f"{attempt}/joined", 1)
    return Meeting(dist.PrefixStore(attempt, shared), _address_towards(target) if target else None)


def _answer(store: Any, attempt: str, size: int, timeout: timedelta, cancelled: threading.Event) -> None:
    """A question may be left from an earlier attempt, so go on answering until every rank has read its answer."""
    keys, answered = [f"asks/{rank}" for rank in range(size)], set[str]()
    deadline, pause = time.monotonic() + timeout.total_seconds(), 0.001
    store.wait(keys, timeout)
    while not cancelled.is_set():
        asks = dict(ask.decode().split(" ") for ask in store.multi_get(keys))
        if new := asks.keys() - answered:
            answer = f"{attempt} {next(filter(None, asks.values()), '')}"
            store.multi_set([f"answer/{token}" for token in new], [answer] * len(new))
            answered |= new
        time.sleep(pause := min(2 * pause, 0.5))
        if store.add(f"{attempt}/joined", 0) >= size - 1:
            return
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"Not all of {size} ranks came within the process group's timeout, {timeout}.")


def _store_address(store: Any) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return outward_address(store.host) if isinstance(store, dist.TCPStore) else ""


def outward_address(host: str) -> str:
    """An address of `host` that means the same on other hosts, IPv4 if possible. Empty if the name gives none."""
    try:
        found = [ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(host, None)]
    except socket.gaierror:
        return ""
    usable = [each for each in found if not (each.is_loopback or each.is_link_local or each.is_unspecified)]
    return str(min(usable, key=lambda each: each.version, default=""))


def _address_towards(target: str) -> str:
    with socket.socket(socket.AF_INET6 if ":" in target else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((target, 1))  # this looks up the route, and sends nothing
        return probe.getsockname()[0]


def interface_of(address: str) -> str | None:
    """The name of the network interface that has this IPv4 address."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None
