"""CPU ranks share any number of buffers through a few file descriptors, and give freed pages back."""

import os
import resource
import sys

import pytest
import torch
from torch import nn

import twinshard
from tests.parity import whole
from tests.pool import DEVICE, run
from twinshard.comm.arena import Arena, map_extent

pytestmark = pytest.mark.skipif(DEVICE != "cpu" or sys.platform != "linux", reason="CPU ranks on Linux share memory")


def test_freed_pages_go_back_and_their_place_is_used_again():
    arena = Arena()
    kept, freed = arena.allocate(5000).fill_(1), arena.allocate(2**20).fill_(2)
    extent, view = arena.extents[freed.data_ptr()], freed[7:]
    theirs = map_extent(arena.descriptor, extent)
    del freed
    assert view[0] == theirs[-1] == 2
    del view
    assert os.fstat(arena.descriptor).st_blocks * 512 < 2**18
    again = arena.allocate(2**20).fill_(3)
    assert arena.extents[again.data_ptr()] == extent and theirs.eq(3).all() and kept.eq(1).all()
    os.close(arena.descriptor)


def _more_resident_blocks_than_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 40, limits[1]))
    try:
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(80)))
        for block in model:
            nn.init.eye_(block.weight)
        twinshard.shard(model, blocks=[nn.Linear], resident=80)
        model(torch.ones(1, 2)).sum().backward()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    return whole(model[0].weight.grad).tolist()


def test_resident_blocks_need_no_descriptors():
    assert run(2, _more_resident_blocks_than_descriptors) == [[[1, 1], [1, 1]]] * 2
