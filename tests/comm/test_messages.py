"""Packing moves exactly the right bytes, through calls that CUDA runs as one kernel."""

from unittest import mock

import pytest
import torch

from tests.pool import DEVICE
from twinshard._torch import TorchDispatchMode, foreach_copy_
from twinshard.comm.messages import Grid, Message
from twinshard.plan.layout import lay_out

GRIDS = [Grid(6, 1, 4, 0), Grid(3, 2, 2, 1)]
CHUNKS = {
    "aligned": [64, 32, 4096, 16],
    "gaps": [24, 0, 8, 4096, 40],
    "odd": [3, 16, 0, 4096, 1, 2],
    "many": [4, 12] * 100,
}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append((operator.overloadpacket.__name__, args, kwargs))
        return operator(*args, **(kwargs or {}))


def random_message(grid, chunks):
    layout = lay_out(chunks, 6, pack_below_bytes=4096 if grid.ranks_per_host == 1 else float("inf"))
    memory, stage = (
        torch.randint(256, (size,), dtype=torch.uint8, device=DEVICE)
        for size in (layout.size_bytes, 6 * layout.pack_bytes)
    )
    return Message(layout, [torch.uint8] * len(chunks), memory, stage, grid)


def pairs(message, memory, stage):
    """Each rank's chunk of each packed parameter: in its slot, and in the stage."""
    for slot in message.layout.slots:
        for rank in range(6 * slot.packed):
            host, local_rank = divmod(rank, message.grid.ranks_per_host)
            chunk = memory[slot.offset_bytes + rank * slot.chunk_bytes :][: slot.chunk_bytes]
            yield chunk, stage[local_rank, host, slot.shard_offset_bytes :][: slot.chunk_bytes]


@pytest.mark.parametrize("grid", GRIDS, ids=["one level", "two levels"])
@pytest.mark.parametrize("name", CHUNKS)
def test_packing_and_unpacking_move_each_chunk_and_nothing_else(grid, name):
    message = random_message(grid, CHUNKS[name])
    expected = torch.zeros_like(message.stage)
    for chunk, staged in pairs(message, message.memory, expected):
        staged.copy_(chunk)
    message.pack()
    assert torch.equal(message.stage, expected)

    message.stage.random_(256)
    expected = message.memory.clone()
    for chunk, staged in pairs(message, expected, message.stage):
        chunk.copy_(staged)
    message.unpack()
    assert torch.equal(message.memory, expected)


@pytest.mark.parametrize("grid", GRIDS, ids=["one level", "two levels"])
def test_packing_is_one_call_and_only_contiguous_tensors_are_split(grid):
    message = random_message(grid, CHUNKS["many"])
    message.pack()
    with Calls() as packing:
        message.pack()
    with Calls() as unpacking:
        message.unpack()
    assert [name for name, _, _ in packing.seen] == ["cat"]
    if grid.ranks_per_host == 1:
        ((name, (stage, *_), options),) = unpacking.seen
        assert name == "split_with_sizes_copy"
        assert all(tensor.is_contiguous() and tensor.dtype == stage.dtype for tensor in (stage, *options["out"]))
    else:
        assert "split_with_sizes_copy" not in [name for name, _, _ in unpacking.seen]


def test_a_foreach_copy_gets_lists_of_one_dtype_each():
    kinds = [(torch.bfloat16, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.int64, torch.int64)] * 3
    targets = [torch.zeros(2, dtype=dtype, device=DEVICE) for dtype, _ in kinds]
    sources = [torch.full((2,), number, dtype=dtype, device=DEVICE) for number, (_, dtype) in enumerate(kinds)]
    with mock.patch.object(torch, "_foreach_copy_", wraps=torch._foreach_copy_) as copy:
        foreach_copy_(targets, sources)
    assert [[len({each.dtype for each in tensors}) for tensors in call.args] for call in copy.mock_calls] == [
        [1, 1]
    ] * 3
    assert [target.tolist() for target in targets] == [[number] * 2 for number in range(9)]


def test_a_device_copies_bf16_as_integers_so_that_nans_keep_their_bits():
    target, source = torch.empty(2, 3, dtype=torch.bfloat16, device="meta")
    with mock.patch.object(torch, "_foreach_copy_") as copy:
        foreach_copy_([target], [source])
    assert [tensors[0].dtype for tensors in copy.call_args.args] == [torch.int16] * 2

    bits = torch.tensor([0x7FC0, 0x7FC1, -1], dtype=torch.int16, device=DEVICE)
    target = torch.zeros(3, dtype=torch.bfloat16, device=DEVICE)
    foreach_copy_([target], [bits.view(torch.bfloat16)])
    assert torch.equal(target.view(torch.int16), bits)
