"""Keeps a model to one pass at a time. Its modules hold one set of gathered weights, which threads cannot share."""

import inspect
import threading
import time
from threading import get_ident
from types import FrameType
from typing import NoReturn

from twinshard._torch import graph_task_id, saved_tensor_hooks_in_force, uncompiled
from twinshard.errors import TwinshardError

# Autograd's device thread lets go of a failed backward a moment after the caller has seen the error.
_LET_GO_SECONDS = 1.0


class Guard:
    """Knows which threads are in the model's forward and backward pass. Its `ModelState` owns it.

    Python delivers Ctrl-C at calls and loops, never between two attribute accesses. So whoever began a forward pass
    ends it by resetting `forward_thread` in a `finally` block, and not through a method.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.forward_thread: int | None = None
        self.backward_thread: int | None = None
        # Torch does not tell us if a method from `register_fsdp_forward_method` raises, so its frame is kept here.
        self.method_frame: FrameType | None = None

    @uncompiled(callees=True)
    def is_inside(self) -> bool:
        """Whether the caller is running within a pass, rather than starting one."""
        if self.forward_thread == get_ident() and (self.method_frame is None or _is_running(self.method_frame)):
            return True
        return graph_task_id() != -1

    @uncompiled(callees=True)
    def begin_forward(self) -> None:
        own, deadline = (None, get_ident()), time.monotonic() + _LET_GO_SECONDS
        while self.backward_thread not in own and time.monotonic() < deadline:
            time.sleep(0.001)
        with self._lock:
            if self.forward_thread not in own or self.backward_thread not in own:
                refuse_second_thread()
            self.forward_thread, self.method_frame = own[1], None

    def begin_backward(self) -> None:
        """A backward that a forward started may run on another thread, but inherits our saved-tensor hooks."""
        with self._lock:
            if self.forward_thread not in (None, get_ident()) and saved_tensor_hooks_in_force() is None:
                refuse_second_thread()
            self.backward_thread = get_ident()


def refuse_second_thread() -> NoReturn:
    raise TwinshardError(
        "Another thread is running a forward or backward pass of this model, and they would overwrite each other's "
        "gathered weights. Let the threads take turns under a lock, in the same order on all ranks."
    )


def _is_running(wanted: FrameType) -> bool:
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is not None
