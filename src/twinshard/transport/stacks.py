"""Where the main thread is, as another thread sees it."""

import faulthandler
import re
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import torch

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


class Frame(NamedTuple):
    file: str
    line: str
    function: str

    @property
    def is_in_library(self) -> bool:
        """In torch or twinshard."""
        return self.file.startswith(_LIBRARIES)


def main_thread_frames() -> list[Frame]:
    """The innermost first. `sys._current_frames` would make objects of frames that `torch.compile` then frees."""
    with tempfile.TemporaryFile() as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        threads = file.read().decode("unicode_escape", errors="replace").split("\n\n")
    own = "".join(text for text in threads if f"{threading.main_thread().ident:016x}" in text.partition("\n")[0])
    return [Frame(*found) for found in re.findall(r'File "(.*)", line (\S+) in (.*)', own)]
