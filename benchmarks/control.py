"""The control traffic of one rank, for `scale.py`. The code is the real one; the other ranks and Gloo are stand-ins."""

import itertools
import sys
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from twinshard.checkpoint import writer
from twinshard.comm import channel, rendezvous
from twinshard.comm.health import watchdog

HEADER = ["ranks", "sockets", "requests at start", "on rank 0", "requests when idle", "calls to index a matrix"]
TIMEOUT = timedelta(minutes=1)


def count_sockets(rank, size):
    """Gloo opens one for each peer, and reads that peer's address from the store."""
    gloo = mock.Mock()
    gloo.recv.side_effect = lambda tensors, *_: (tensors[0].zero_(), mock.Mock())[1]
    with mock.patch.object(channel, "lazy_gloo", return_value=gloo):
        ours = channel.Channel(rendezvous.Meeting(None, None), rank, size, lambda: TIMEOUT)
    ours.stream(torch.ones(1, dtype=torch.uint8), lambda *_: None)  # along the tree, as every exchange of a save
    return len({call.args[1] for call in gloo.send.call_args_list + gloo.recv.call_args_list})


def count_start_requests(rank, size):
    store = mock.Mock()
    store.multi_get.return_value = [f"{other} ".encode() for other in range(size)]
    store.get.return_value, store.add.return_value = b"attempt ", size - 1
    with mock.patch.object(dist, "PrefixStore", lambda *_: store), mock.patch.object(rendezvous, "_store_address", str):
        rendezvous.meet(store, "training", rank, size, TIMEOUT)
    return len(store.method_calls) + 1 + count_sockets(rank, size)  # Gloo also posts this rank's address


def count_idle_requests(size, num_ticks=600):
    """The watchdog's, while no rank does anything for ten minutes of its ticks."""
    store, ticks = mock.Mock(), itertools.count()
    store.add.side_effect = itertools.count(1)  # so another rank always posts later, and judges
    ledger = SimpleNamespace(ranks=range(size), store_prefix="", num_entries=0, recent=[], failure=None, awaited=dict)
    with (
        mock.patch.multiple(dist, PrefixStore=lambda *_: store, get_rank=int),
        mock.patch.object(watchdog, "default_store"),
        mock.patch.object(watchdog.stacks, "main_thread_frames", list),
    ):
        patrol = watchdog._Patrol(ledger, watchdog.TICK_SECONDS)
        patrol.stopped = SimpleNamespace(wait=lambda _: next(ticks) >= num_ticks, is_set=bool)
        patrol._watch(0)
    return len(store.method_calls)


def count_index_calls(size, shape=(8192, 28672)):
    """Rank 0's calls to check and index the shards of one of Llama 3 70B's wide matrices."""
    rows, plans, counter = shape[0] // size, [], itertools.count()
    for rank in range(size):
        chunk = ChunkStorageMetadata(torch.Size((rank * rows, 0)), torch.Size((rows, shape[1])))
        data = TensorWriteData(chunk, TensorProperties(), torch.Size(shape))
        item = WriteItem(MetadataIndex("weight", chunk.offsets), WriteItemType.SHARD, tensor_data=data)
        plans.append(SavePlan([item], planner_data={"weight": ("weight",)}))
    sys.setprofile(lambda frame, event, argument: event.endswith("call") and next(counter))
    writer._index(plans)
    sys.setprofile(None)
    return next(counter)


def row(size):
    sockets = max(count_sockets(rank, size) for rank in (0, 1, size // 2, size - 1))
    starts = [count_start_requests(rank, size) for rank in (1, 0)]
    return [f"{count:,}" for count in (size, sockets, *starts, count_idle_requests(size), count_index_calls(size))]
