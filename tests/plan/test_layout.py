import random
from itertools import pairwise

from twinshard.plan.layout import MAX_BUCKETS, lay_out, split_into_buckets
from twinshard.plan.routes import choose_route, count_ranks_per_host


def test_slots_are_aligned_and_never_overlap():
    lots = random.Random(0)
    for _ in range(200):
        sizes, num_ranks = [lots.choice([0, 2, 36, 1000, 4100]) for _ in range(lots.randint(1, 9))], lots.randint(1, 5)
        layout = lay_out(sizes, num_ranks, pack_below_bytes=lots.choice([0, 100, float("inf")]))
        assert all(slot.offset_bytes % 256 == 0 and slot.shard_offset_bytes % 16 == 0 for slot in layout.slots)
        whole = [(slot.offset_bytes, slot.chunk_bytes * num_ranks) for slot in layout.slots] + [(layout.size_bytes, 0)]
        own = [(slot.shard_offset_bytes, slot.chunk_bytes) for slot in layout.slots] + [(layout.shard_bytes, 0)]
        for places in (whole, own):
            assert all(start + size <= following for (start, size), (following, _) in pairwise(sorted(places)))
        assert all(
            (slot.shard_offset_bytes < layout.pack_bytes) == slot.packed for slot in layout.slots if slot.chunk_bytes
        )

        buckets = split_into_buckets(sizes, pack_below_bytes=100)
        assert [index for bucket in buckets for index in bucket] == list(range(len(sizes)))
        assert len(buckets) <= MAX_BUCKETS


def test_a_llama_block_is_reduced_in_four_parts_unless_it_is_packed():
    sizes = [9, 3, 3, 9, 24, 24, 24]
    assert split_into_buckets(sizes, pack_below_bytes=2) == [range(4), range(4, 5), range(5, 6), range(6, 7)]
    assert split_into_buckets(sizes, pack_below_bytes=float("inf")) == [range(7)]


def test_two_levels_need_equal_hosts_of_consecutive_ranks():
    assert [count_ranks_per_host(hosts) for hosts in ("aabb", "abab", "aab", "aaaa", "aabbaa")] == [2, 1, 1, 4, 1]
    assert [choose_route("auto", 16, width, paired=False).name for width in (1, 8, 16)] == [
        "grouped",
        "two-level",
        "grouped",
    ]
