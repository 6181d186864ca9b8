"""It starts under srun and mpirun, and beside the user's own groups."""

import os
import socket
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import twinshard
from tests.pool import DEVICE, Pool
from twinshard.comm import groups, launchers, transport
from twinshard.launch import is_rank

SRUN = {
    "SLURM_PROCID": "9",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_LOCALID": "3",
    "SLURM_NODEID": "2",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "gpu[07-08,12]-a,big1",
}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, "9 20 3 4 gpu07-a"),
        (SRUN | {"PMI_RANK": "9", "PMI_SIZE": "20", "MASTER_ADDR": "head"}, "9 20 3 4 head"),
        (SRUN | MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "1 2 1 2 127.0.0.1"),
        (SRUN | {"RANK": "72", "WORLD_SIZE": "160"}, "72 160"),  # srun torchrun
        (SRUN | {"SLURM_PTY_PORT": "1"}, ""),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, ""),  # sbatch without srun
    ],
)
def test_the_launchers_variables(variables, expected):
    with mock.patch.dict(os.environ, variables, clear=True), mock.patch.object(dist, "is_initialized", bool):
        assert is_rank() == bool(expected)
        assert [os.environ[name] for name in NAMES if name in os.environ] == expected.split()


def test_tasks_that_cannot_meet_are_refused():
    with mock.patch.dict(os.environ, MPIRUN, clear=True), mock.patch.object(dist, "is_initialized", bool):
        assert launchers.count_ranks() == 2
        with pytest.raises(twinshard.TwinshardError, match="MASTER_ADDR"):
            groups.start_ranks()


@pytest.mark.parametrize(
    ("backend", "expected"),
    [("gloo", "cpu"), ("cpu:gloo", "cpu"), ("nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cuda")],
)
def test_the_users_backend_decides_the_device_on_a_host_with_gpus(backend, expected):
    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, current_device=lambda: 1),
        mock.patch.object(dist, "is_initialized", return_value=True),
        mock.patch.object(dist, "get_backend_config", return_value=str(dist.BackendConfig(backend))),
    ):
        assert groups.start_ranks().type == expected


def _under_srun(port):
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    for name in NAMES:
        del os.environ[name]
    os.environ.update(SLURM_PROCID=str(rank), SLURM_STEP_NUM_TASKS="4", SLURM_STEP_TASKS_PER_NODE="2(x2)")
    os.environ.update(SLURM_STEP_NODELIST="localhost", SLURMD_NODENAME=f"host{rank % 2}", MASTER_PORT=str(port))
    launchers.export_task()
    groups.start_world("cpu:gloo")  # the Gloo half of a job on GPUs
    dist.all_reduce(total := torch.ones(1))
    assert total == 4 and os.environ["TORCH_GLOO_LAZY_INIT"] == "1"
    assert transport._hosts_of(dist.group.WORLD) == ["host0", "host1"] * 2

    # Subgroups, after one of the user's that only some ranks are in.
    dist.new_group([0, 1])
    parent = dist.new_group([0, 1, 2], timeout=timedelta(hours=2))
    if rank in (1, 2):
        dist.all_reduce(total, group=(group := groups.subgroup(parent, [1, 2])))
        assert total == 8 and groups.timeout_of(group) == timedelta(hours=2)
    if rank in (0, 1):  # torch names this after the number of groups that each rank is in
        dist.barrier(dist.new_group([0, 1], use_local_synchronization=True))
    dist.barrier()


@pytest.mark.skipif(DEVICE != "cpu", reason="it starts a group of its own")
def test_a_job_forms_under_srun_and_subgroups_leave_the_users_alone():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with Pool(4) as pool:
        pool.run(_under_srun, port, seconds=60)
