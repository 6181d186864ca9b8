"""The launcher: results, and one message for a failure."""

import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from twinshard import TwinshardError
from twinshard.launch import launch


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


FAILS_ONCE = """
import os, sys, time, torch
from twinshard import TwinshardError
from twinshard.api import start_ranks
from twinshard.launch import launch

def job(is_restart):
    time.sleep(is_restart * int(os.environ["RANK"]) / 2)  # rank 0 could find the dead rank's address meanwhile
    total = torch.ones((), device=start_ranks())
    torch.distributed.all_reduce(total)
    if not is_restart:
        raise TwinshardError("the same mistake on every rank")
    return total.item()

try:
    print("total", launch(job, os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"))
except TwinshardError as error:
    sys.exit(str(error))
"""


def test_under_torchrun_an_error_is_shown_once_and_a_restart_connects(tmp_path):
    (script := tmp_path / "job.py").write_text(FAILS_ONCE)
    options = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 1"
    command = [sys.executable, "-m", "torch.distributed.run", *options.split(), script]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=90)
    assert (done.returncode, done.stdout.count("2.0"), done.stderr.count("the same mistake")) == (0, 2, 1)


def test_result():
    assert launch(_add_ranks, None, num_ranks=2) == 3
