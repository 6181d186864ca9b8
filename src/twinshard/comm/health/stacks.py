"""Where the main thread is, and which collective blocks it, as another thread sees them."""

import faulthandler
import linecache
import os
import re
import threading
from pathlib import Path
from typing import NamedTuple

import torch

from twinshard._torch import GlooCollective

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def main_thread_frames() -> list[Frame]:
    """The innermost first. `sys._current_frames` would make objects of frames that `torch.compile` then frees."""
    try:
        with open(os.memfd_create("stacks"), "rb") as memory:
            faulthandler.dump_traceback(memory)
            memory.seek(0)
            threads = memory.read().decode("unicode_escape", errors="replace").split("\n\n")
    except (AttributeError, OSError):  # not on Linux, or out of descriptors
        return []
    own = "".join(text for text in threads if f"{threading.main_thread().ident:016x}" in text.partition("\n")[0])
    return [Frame(file, int(line), name) for file, line, name in re.findall(r'File "(.*)", line (\d+) in (.*)', own)]


def users_frame(frames: list[Frame]) -> Frame | None:
    """The innermost frame outside torch and twinshard."""
    return next((frame for frame in frames if not frame.file.startswith(_LIBRARIES)), None)


def blocking_collectives(frames: list[Frame], collectives: list[GlooCollective]) -> list[GlooCollective]:
    """If the main thread surely cannot go on until one of its collectives ends, those that it may be waiting for.

    An unfinished collective alone shows nothing, because it may be asynchronous. The thread must also be inside
    torch's wait, called from the line that issued one. Every member of the group must be needed to end them.
    """
    user = users_frame(frames)
    unfinished = [each for each in collectives if each.thread == threading.main_thread().ident]
    is_waiting = any(frame.function == "wait_tensor" for frame in frames) or any(
        frame.file.endswith("distributed_c10d.py") and ".wait()" in frame.source for frame in frames[:1]
    )
    if is_waiting and user and any(user[:2] in each.lines for each in unfinished):
        return unfinished if all(each.needs_all_ranks for each in unfinished) else []
    return []
