"""What srun and mpirun tell a process about its job, turned into the variables that torchrun would have set."""

import os
import re
import signal
import zlib
from dataclasses import dataclass

import torch.distributed as dist

from twinshard.errors import TwinshardError

# Schedulers and terminals ask a job to stop with these.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)

# The names of the rank, the number of ranks, and both again within the host. MPI comes first, because inside a Slurm
# allocation mpirun starts its daemons with srun, and their Slurm variables pass down to the ranks.
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
_PORTS = range(20000, 29400)  # below torchrun's ports, and below those that Linux hands out by itself


@dataclass(frozen=True)
class Task:
    """This process's place among several that srun or mpirun started. What the launcher does not say is None."""

    rank: int
    size: int
    local_rank: int | None
    local_size: int | None
    first_host: str | None = None  # where rank 0 runs
    host: str | None = None  # this task's, even inside a container


def scheduled_task() -> Task | None:
    """None if there is one task, or if the ranks are another launcher's, as under `srun torchrun`."""
    mpi, slurm = _mpi_task(), _slurm_task()
    # With --mpi=pmi2, srun sets two of MPICH's variables too.
    task = slurm or mpi if mpi is None or mpi.local_rank is None else mpi
    if task is None or task.size == 1:
        return None
    stated = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else map(_number, ("RANK", "WORLD_SIZE"))
    return task if all(a in (None, b) for a, b in zip(stated, (task.rank, task.size), strict=True)) else None


def count_ranks() -> int:
    """The size of the job, whether or not its process group has started."""
    if dist.is_initialized():
        return dist.get_world_size()
    return task.size if (task := scheduled_task()) else _number("WORLD_SIZE") or 1


def local_rank() -> int:
    """This rank's number within its host, or failing that within the job."""
    task = scheduled_task()
    rank = dist.get_rank() if dist.is_initialized() else _number("RANK")
    known = (_number("LOCAL_RANK"), task.local_rank if task else None, rank, 0)
    return next(each for each in known if each is not None)


def export_task() -> None:
    """Under srun or mpirun, set those of torchrun's variables that are missing, or refuse if the ranks cannot meet."""
    if (task := scheduled_task()) is None:
        return
    address = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if task.local_size == task.size else task.first_host)
    if address is None:
        raise TwinshardError(
            f"This is task {task.rank} of {task.size}, but nothing says where task 0 runs. Give every task that "
            "host's name in MASTER_ADDR, as with `mpirun -x MASTER_ADDR=HOST`, or start the job with torchrun."
        )
    job = "/".join(os.environ.get(name, "") for name in _JOB_VARIABLES)
    variables = {
        "RANK": task.rank,
        "WORLD_SIZE": task.size,
        "LOCAL_RANK": task.local_rank,
        "LOCAL_WORLD_SIZE": task.local_size,
        "MASTER_ADDR": address,
        "MASTER_PORT": _PORTS[zlib.crc32(job.encode()) % len(_PORTS)],  # jobs that share a host need different ones
    }
    os.environ.update({name: os.environ.get(name) or str(x) for name, x in variables.items() if x is not None})


def _number(name: str) -> int | None:
    return int(os.environ[name]) if os.environ.get(name) else None


def _mpi_task() -> Task | None:
    for names in _MPI_VARIABLES:
        rank, size, *local = map(_number, names)
        if rank is not None and size is not None:
            return Task(rank, size, local[0], local[1])
    return None


def _slurm_task() -> Task | None:
    # SLURM_NTASKS is the allocation's, and a batch script has it too. Only srun sets the step's variables.
    # With --pty, one task has a shell and the others have already ended.
    rank, size = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS")
    if rank is None or size is None or "SLURM_PTY_PORT" in os.environ:
        return None
    # "8(x2),4" means 8 tasks on each of two hosts, and 4 on a third.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    local_size = counts[_number("SLURM_NODEID") or 0] if counts else None
    # The first host of "gpu[07-09,12],big1" is gpu07. It runs task 0, unless a host file places the tasks.
    hosts = re.sub(r"\[(\w+)[^\]]*\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
    first_host = None if "arbitrary" in os.environ.get("SLURM_DISTRIBUTION", "") else hosts.split(",")[0] or None
    return Task(rank, size, _number("SLURM_LOCALID"), local_size, first_host, os.environ.get("SLURMD_NODENAME"))
