"""Memory that the other CPU ranks of a host can map. All of it lies in one anonymous file for each process.

Such a file ignores the size of /dev/shm, and no crash can leave it behind. One for each allocation would use up the
process's file descriptors, since a model may have thousands of buffers.
"""

import ctypes
import mmap
import os
import threading
import weakref
from collections import defaultdict
from functools import cache

import torch

from twinshard.errors import TwinshardError
from twinshard.plan.layout import round_up

Extent = tuple[int, int]  # The offset and the size of an allocation in the file. An offset never changes its size.

# Python's own mmap keeps a copy of the descriptor for each mapping, and torch's cannot start at an offset.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Arena:
    """Owns this process's file, for as long as the process lives. The pages of a freed tensor go back to the system."""

    def __init__(self) -> None:
        self.descriptor, self._owner = os.memfd_create("twinshard"), os.getpid()
        self.extents: dict[int, Extent] = {}  # Of the live allocations, by address.
        # Freed offsets are used again, by size. Or else the other ranks would collect mappings without end.
        self._freed: dict[int, list[int]] = defaultdict(list)
        self._end, self._lock = 0, threading.Lock()

    def allocate(self, size_bytes: int) -> torch.Tensor:
        with self._lock:
            if not self._freed[size_bytes]:
                os.ftruncate(self.descriptor, end := self._end + round_up(size_bytes, mmap.PAGESIZE))
                self._freed[size_bytes].append(self._end)
                self._end = end
            extent = (self._freed[size_bytes].pop(), size_bytes)
        memory = map_extent(self.descriptor, extent, self)
        self.extents[memory.data_ptr()] = extent
        return memory

    def free(self, address: int) -> None:
        """It takes no lock, because the garbage collector may call it in the middle of `allocate`."""
        offset, size_bytes = self.extents.pop(address)
        if os.getpid() == self._owner:  # In a forked child the pages are still the parent's.
            _libc.madvise(address, size_bytes, mmap.MADV_REMOVE)
            self._freed[size_bytes].append(offset)


@cache
def _arena_of(process: int) -> Arena:
    return Arena()


def own_arena() -> Arena:
    """A forked child gets another, so that it never hands out its parent's offsets."""
    return _arena_of(os.getpid())


def map_extent(descriptor: int, extent: Extent, arena: Arena | None = None) -> torch.Tensor:
    """The bytes of an extent. They stay mapped until the tensor's storage is freed, and `arena` is then told."""
    offset, size_bytes = extent
    address = _libc.mmap(None, size_bytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, offset)
    if address == -1:
        raise TwinshardError(
            f"Cannot map {size_bytes:,} bytes of shared memory: {os.strerror(ctypes.get_errno())}. "
            "Raise `ulimit -v` or vm.max_map_count, or keep fewer blocks resident."
        )
    pages = (ctypes.c_uint8 * size_bytes).from_address(address)
    weakref.finalize(pages, _unmap, address, size_bytes, arena).atexit = False
    return torch.frombuffer(pages, dtype=torch.uint8)


def _unmap(address: int, size_bytes: int, arena: Arena | None) -> None:
    if arena is not None:
        arena.free(address)
    _libc.munmap(address, size_bytes)
