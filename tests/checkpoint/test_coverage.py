"""A save refuses shards that do not cover a tensor exactly once."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from twinshard import TwinshardError
from twinshard.checkpoint import writer
from twinshard.checkpoint.boxes import Box, covers_once

_pairs = st.tuples(st.integers(0, 2), st.integers(0, 2))


@settings(deadline=None)
@given(st.lists(st.builds(Box, _pairs, _pairs), max_size=4))
@example([Box((0, 0), (1, 2)), Box((1, 0), (1, 1)), Box((1, 1), (1, 1))])
@example([Box((0, 0), (1, 2)), Box((0, 0), (2, 1))])  # the right volume
def test_against_counting(boxes):
    counts = torch.zeros(4, 4)
    counts[:2, :2] = -1
    for box in boxes:
        counts[box.slices] += 1
    assert covers_once((2, 2), boxes) == (not counts.any())


def test_a_gap_is_refused(tmp_path):
    data_file = writer.RankWriter({"weight": torch.ones(4, 4)}, None, rank=0, snapshot=False).write(tmp_path)
    data_file.plan.items[0].tensor_data.chunk.sizes = torch.Size((3, 4))
    with pytest.raises(TwinshardError, match="'weight' overlap or leave a gap"):
        writer.commit(writer.new_draft(tmp_path), [data_file], None)
    assert not list(tmp_path.iterdir())
