"""One pool of worker processes per world size, so that a distributed test costs milliseconds.

    def _check(size):            # a module-level function; it runs on every rank
        assert ...

    def test_something():
        run(2, _check, 7)        # returns each rank's result

Under `pytest -m gpu`, or with TWINSHARD_TEST_DEVICE=cuda, the ranks run over NCCL. They share cards if need be.
"""

import atexit
import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

DEVICE = os.environ.get("TWINSHARD_TEST_DEVICE", "cpu")
# twinshard starts a job on GPUs with a backend for each device. Many scripts start their own, with a plain name.
BACKEND, PLAIN_BACKEND = ("cpu:gloo,cuda:nccl", "nccl") if DEVICE == "cuda" else ("cpu:gloo", "gloo")
if DEVICE == "cuda":
    _context = multiprocessing.get_context("spawn")  # an import may start CUDA, which does not survive a fork
else:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _context = multiprocessing.get_context("forkserver")
    _context.set_forkserver_preload(["tests.preload"])
_pools = {}


def _serve(rank, size, backend, store, pipe):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size), LOCAL_RANK=str(rank))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        os.environ.update(NCCL_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank % torch.cuda.device_count()))
        if torch.cuda.device_count() < size:  # NCCL lets ranks share a card if it takes them for separate hosts
            os.environ.update(NCCL_HOSTID=f"test-{rank}", NCCL_NET="Socket")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.backends.cudnn.allow_tf32 = False  # it would round far beyond the tests' tolerances
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size)
    while True:
        function, args, kwargs = pipe.recv()
        try:
            pipe.send((True, function(*args, **kwargs)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Pool:
    """Ranks that stay alive between calls. Make one of your own for a test that breaks the process group."""

    def __init__(self, size, backend=BACKEND):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.workers = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            worker = _context.Process(target=_serve, args=(rank, size, backend, f"{self.folder.name}/store", theirs))
            worker.start()
            theirs.close()
            self.pipes.append(ours)
            self.workers.append(worker)
        atexit.register(self.close)

    def run(self, function, *args, seconds=180, may_die=False, **kwargs):
        """Return each rank's result. With `may_die`, that of a rank that died is None."""
        for pipe in self.pipes:
            pipe.send((function, args, kwargs))
        results, deadline = {}, time.monotonic() + seconds
        while waiting := [pipe for rank, pipe in enumerate(self.pipes) if rank not in results]:
            ready = wait(waiting, deadline - time.monotonic())
            assert ready, f"only ranks {sorted(results)} answered within {seconds} s"
            rank = self.pipes.index(ready[0])
            try:
                passed, results[rank] = ready[0].recv()
            except (EOFError, ConnectionError):
                passed, results[rank] = may_die, None
            assert passed, f"rank {rank} failed:\n{results[rank] or 'its process died'}"
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for worker in self.workers:
            worker.kill()
            worker.join()
        self.folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


def run(size, function, *args, backend=BACKEND, **kwargs):
    """Call `function(*args, **kwargs)` on every rank of the shared pool, and return the results by rank."""
    if (size, backend) not in _pools:
        if DEVICE == "cuda":
            close_pools()  # idle ranks would hold memory on the card, where a budget counts it
        _pools[size, backend] = Pool(size, backend)
    try:
        return _pools[size, backend].run(function, *args, **kwargs)
    except BaseException:
        _pools.pop((size, backend)).close()  # a failure can leave messages in flight
        raise


def close_pools():
    while _pools:
        _pools.popitem()[1].close()
