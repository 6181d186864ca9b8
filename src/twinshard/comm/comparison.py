"""Compares tensors bit for bit, without making the host wait for a GPU until it asks for the answer."""

from collections.abc import Iterable, Sequence
from math import gcd
from typing import Any, Protocol

import torch

Pairs = Iterable[tuple[torch.Tensor, torch.Tensor]]
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Comparison(Protocol):
    def is_ready(self) -> bool:
        """Whether `differences` would return at once."""

    def differences(self) -> Sequence[bool]:
        """For each pair, whether it differs in any bit."""


def compare(pairs: Pairs, device: torch.device) -> Comparison:
    """Start comparing at least one pair of flat tensors. A generator's temporaries live one at a time."""
    return _QueuedComparison(pairs) if device.type == "cuda" else _FinishedComparison(pairs)


def unequal(pairs: Pairs) -> torch.Tensor:
    """One flag for each pair, on their device. `torch.equal` would block the host until the device has caught up."""
    return torch.stack([torch.ne(*_as_words(*pair)).any() for pair in pairs])


def widest_word(*sizes_bytes: Any) -> torch.dtype:
    """The widest integer dtype that divides all the given sizes and offsets."""
    return _WORDS[gcd(max(_WORDS), *sizes_bytes)]


class _FinishedComparison:
    """On a CPU there is no device to wait for."""

    def __init__(self, pairs: Pairs) -> None:
        self._differences = [not torch.equal(*_as_words(*pair)) for pair in pairs]

    def is_ready(self) -> bool:
        return True

    def differences(self) -> Sequence[bool]:
        return self._differences


class _QueuedComparison:
    """It runs on the current stream, after all writes that were queued there, and reports into pinned memory."""

    def __init__(self, pairs: Pairs) -> None:
        flags = unequal(pairs)
        self._flags = flags.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(flags.device).record_event()

    def is_ready(self) -> bool:
        return self._copied.query()

    def differences(self) -> Sequence[bool]:
        self._copied.synchronize()
        return self._flags.tolist()


def _as_words(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As integers, a NaN equals itself. The widest that the addresses allow are the fastest."""
    if not first.numel():
        return first, second
    size = first.itemsize
    word = widest_word(first.nbytes, first.storage_offset() * size, second.storage_offset() * size)
    return first.view(word), second.view(word)
