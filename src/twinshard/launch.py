"""Run a function on every rank: in processes started here, or in those that torchrun, srun or mpirun started.

Either way, when one rank fails all of them end, and the error that came first is shown once.
"""

import contextlib
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext, start_processes

from twinshard.comm.launchers import STOP_SIGNALS, export_task, scheduled_task
from twinshard.errors import TwinshardError

Result = TypeVar("Result")

_ERROR_KEY = "twinshard/first-error"
_NUM_ERRORS_KEY = "twinshard/num-errors"
_POLL_SECONDS = 0.05
_RECORD_SECONDS = 10.0
_EXIT_SECONDS = 20
_MAX_CPU_RANKS = 64
# A failed rank stays this long, so that the cause is seen before the broken connections that it leaves.
_LINGER_SECONDS = 1.0


def is_rank() -> bool:
    """Whether a launcher made this process one rank of a job. If so, torchrun's variables are now set."""
    export_task()
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def check_num_ranks(wanted: int | None, actual: int) -> None:
    if wanted not in (None, actual):
        raise TwinshardError(f"--ranks is {wanted}, but the job has {actual}. Leave it out under torchrun.")


def launch(function: Callable[..., Result], *args: Any, num_ranks: int | None = None) -> Result:
    """Call `function(*args)` on every rank, and return rank 0's result; under torchrun, this rank's.

    By default there is a rank for every GPU, or else two CPU processes. The function and its arguments must
    pickle. It starts the process group itself, from the environment. Stop signals are passed on to the ranks,
    which may take as long as they need; a second Ctrl-C kills them.
    """
    if is_rank():
        check_num_ranks(num_ranks, int(os.environ["WORLD_SIZE"]))
        return _join_job(function, args)
    num_gpus = torch.cuda.device_count()
    num_ranks = num_ranks or num_gpus or 2
    if 0 < num_gpus < num_ranks:
        raise TwinshardError(f"--ranks is {num_ranks}, but this host has {num_gpus} GPUs. Use torchrun for more hosts.")
    if num_ranks > max(num_gpus, _MAX_CPU_RANKS):
        raise TwinshardError(f"--ranks is {num_ranks}, and the limit is {_MAX_CPU_RANKS} on a host without GPUs.")

    # The store has no authentication, so it listens on the loopback alone.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    for name in ("torch.distributed.elastic.multiprocessing.api", "torch.multiprocessing.spawn"):
        logging.getLogger(name).setLevel(logging.CRITICAL)  # They would report the failure again.
    handlers = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, signal.SIGQUIT)}
    ignored = [number for number, handler in handlers.items() if handler == signal.SIG_IGN]  # As under nohup.
    with tempfile.TemporaryDirectory(prefix="twinshard-") as logs:
        try:
            ranks = start_processes(
                name="twinshard",
                entrypoint=_run_rank,
                args=dict.fromkeys(range(num_ranks), (function, args, os.getpid(), ignored)),
                envs={rank: _environment(rank, num_ranks, port) for rank in range(num_ranks)},
                logs_specs=DefaultLogsSpecs(logs),
            )
        except OSError as error:
            advice = "They need free space in /dev/shm and in the temporary directory, and free process slots."
            raise TwinshardError(f"The ranks could not be started: {error.strerror}. {advice}") from error
        try:
            return _supervise(ranks, store, ignored)
        finally:
            ranks.close(signal.SIGKILL)
            for number, handler in handlers.items():
                signal.signal(number, handler)


def _environment(rank: int, num_ranks: int, port: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(num_ranks),
        "LOCAL_WORLD_SIZE": str(num_ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        **{name: os.environ.get(name, loopback) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")},
    }


def _supervise(ranks: PContext, store: dist.Store, ignored: list[signal.Signals]) -> Any:
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        insists = number == signal.SIGINT and number in received
        received.append(number)
        for pid in ranks.pids().values():
            try:
                os.kill(pid, signal.SIGKILL if insists else number)
            except ProcessLookupError:
                continue

    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN if number in ignored else pass_on)
    while True:
        # Read first: if a rank's death caused the error, the poll that follows sees that death.
        failed = store.check([_ERROR_KEY])
        time.sleep(_POLL_SECONDS)
        result = ranks.wait(0)
        if result is not None or failed:
            break
    if result is not None and not result.is_failed():
        return result.return_values[0]
    for rank, failure in result.failures.items() if result else ():
        if failure.exitcode < 0 and received:
            raise SystemExit(128 + received[0])
        if failure.exitcode < 0:
            hint = " The host may be out of memory." if failure.exitcode == -signal.SIGKILL else ""
            raise TwinshardError(f"rank {rank} was killed by {failure.signal_name()}.{hint}")
        if not store.check([_ERROR_KEY]):
            raise TwinshardError(f"rank {rank} exited with status {failure.exitcode}.")
    raise TwinshardError(store.get(_ERROR_KEY).decode())


def _run_rank(
    function: Callable[..., Result], args: tuple[Any, ...], launcher_pid: int, ignored: list[signal.Signals]
) -> Result | None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Otherwise Ctrl-C prints a traceback for each rank.
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    _exit_with_launcher(launcher_pid)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["WORLD_SIZE"])))
    store = _launcher_store()
    try:
        result = _call(function, args)
    except Exception as error:
        _record_error(store, _describe(error))
        time.sleep(_LINGER_SECONDS)
        os._exit(1)  # A normal exit would wait for collectives that never end.
    return result if os.environ["RANK"] == "0" else None


def _join_job(function: Callable[..., Result], args: tuple[Any, ...]) -> Result:
    if dist.is_torchelastic_launched():
        _exit_with_launcher(os.getppid())
    # Without a store that outlives the ranks, each tells its own error.
    store = _launcher_store() if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else dist.HashStore()
    store.delete_key(_NUM_ERRORS_KEY)  # torchrun keeps its store across restarts.
    try:
        return _call(function, args)
    except Exception as error:
        if dist.is_torchelastic_launched() or scheduled_task():
            signal.alarm(_EXIT_SECONDS)  # A normal exit may wait for collectives that never end.
        if _record_error(store, description := _describe(error)):
            raise TwinshardError(description) from None
        time.sleep(_LINGER_SECONDS)
        os._exit(1)


def _call(function: Callable[..., Result], args: tuple[Any, ...]) -> Result:
    result = function(*args)
    if dist.is_initialized():
        dist.barrier()  # A rank that left early would look like a failure to the others.
        dist.destroy_process_group()
    return result


def _launcher_store() -> dist.Store:
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def _describe(error: Exception) -> str:
    if isinstance(error, TwinshardError) or (isinstance(error, OSError) and error.filename):
        return str(error)
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):  # torch has no type of its own for this.
        return f"rank {os.environ['RANK']} ran out of host memory. Choose a smaller model or batch. {error}"
    if isinstance(error, RuntimeError) and "by peer" in str(error):  # Gloo has no type of its own for this.
        return f"rank {os.environ['RANK']} lost its connection to another rank. See that rank's log. Gloo says: {error}"
    return f"rank {os.environ['RANK']} failed:\n{traceback.format_exc().rstrip()}"


def _record_error(store: dist.Store, description: str) -> bool:
    """Record an error, and say whether it is the job's first. Without the store, nobody else will tell."""
    is_later = threading.Event()

    def record() -> None:
        with contextlib.suppress(dist.DistError):
            if store.add(_NUM_ERRORS_KEY, 1) == 1:
                store.set(_ERROR_KEY, description.encode(errors="backslashreplace").decode())
            else:
                is_later.set()

    thread = threading.Thread(target=record, daemon=True)  # The store blocks if the network is cut.
    thread.start()
    thread.join(_RECORD_SECONDS)
    return not is_later.is_set()


def _exit_with_launcher(launcher_pid: int) -> None:
    """A rank that outlived a killed launcher would hold its GPU, and write into the run that resumes it."""

    def watch() -> None:
        while os.getppid() == launcher_pid:
            time.sleep(4 * _POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="twinshard-launcher-watch", daemon=True).start()
