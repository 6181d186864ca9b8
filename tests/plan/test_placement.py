from math import prod

import pytest

from twinshard.plan.layout import lay_out
from twinshard.plan.placement import Chunking, choose_shard_dim


@pytest.mark.parametrize(
    ("shape", "num_ranks", "dim"),
    [
        ((8, 28672, 4096), 8, 0),
        ((8, 28672, 4096), 16, 1),
        ((160, 3072, 5120), 64, 1),
        ((60, 2816, 2048), 8, 0),
        ((50257, 768), 1024, 0),
        ((1, 197, 768), 8, 2),
        ((3, 1001), 4, 1),
        ((3, 3, 3), 4, 0),
        ((3,), 8, 0),
        ((0, 8), 4, 0),
        ((), 4, 0),
    ],
)
def test_rows_are_kept_unless_another_dimension_divides_much_better(shape, num_ranks, dim):
    assert choose_shard_dim(shape, num_ranks) == dim


def test_an_excluded_dimension_is_the_last_resort():
    assert choose_shard_dim((8, 5), 4, excluded=[0]) == 1
    assert choose_shard_dim((8,), 4, excluded=[0]) == 0


@pytest.mark.parametrize("num_ranks", [8, 16, 32, 64, 128, 256, 1024])
def test_fused_experts_need_no_padding(num_ranks):
    for shape in ((8, 28672, 4096), (8, 4096, 14336), (8, 4096)):
        assert Chunking.of(shape, choose_shard_dim(shape, num_ranks), num_ranks).chunk_size * num_ranks == prod(shape)


def test_only_interleaved_chunks_leave_the_path_that_needs_no_copy():
    chunks = [Chunking.of(shape, dim, 4) for shape, dim in (((8, 64), 0), ((1, 512), 1), ((2, 256), 1))]
    assert [slot.packed for slot in lay_out(chunks, 4, pack_below_bytes=0).slots] == [False, False, True]
