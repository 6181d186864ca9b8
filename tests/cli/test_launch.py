"""The launcher: results, and one message for a failure."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

from twinshard import TwinshardError
from twinshard.cli.launch import launch


def _add_ranks(fault):
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1 and fault == "raise":
        raise ValueError("the real cause")
    if dist.get_rank() == 1 and fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    return total.item()


def test_an_exception_on_one_rank_is_the_only_error(capfd):
    with pytest.raises(TwinshardError, match=r"(?s)^rank 1 failed.*ValueError: the real cause$"):
        launch(_add_ranks, "raise", num_ranks=2)
    assert capfd.readouterr() == ("", "")


def test_a_killed_rank_is_named_and_not_the_broken_connection(capfd):
    with pytest.raises(TwinshardError, match="rank 1 was killed by SIGKILL"):
        launch(_add_ranks, "kill", num_ranks=2)
    assert capfd.readouterr() == ("", "")


def test_result():
    assert launch(_add_ranks, None, num_ranks=2) == 3
