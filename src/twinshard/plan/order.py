"""Predicts which blocks run next, from the order in which they ran last time. A miss loses only a prefetch."""

from collections.abc import Sequence
from itertools import pairwise

LOOKAHEAD = 8  # far enough to see past a run of resident blocks


class BlockOrder:
    """Remembers which block followed which, in each direction. All ranks visit the same, and so predict the same."""

    def __init__(self, blocks: Sequence[int]) -> None:
        """`None` stands for both the start and the end of a pass."""
        self._following: dict[bool, dict[int | None, int | None]] = {
            False: dict(pairwise([None, *blocks, None])),
            True: dict(pairwise([None, *reversed(blocks), None])),
        }
        self._last: dict[bool, int | None] = {False: None, True: None}

    def visit(self, block: int | None, *, backward: bool) -> None:
        """Note that `block` runs now, or with `None` that the pass has ended."""
        if block != self._last[backward]:
            self._following[backward][self._last[backward]] = block
            self._last[backward] = block

    def upcoming(self, *, backward: bool) -> tuple[int, ...]:
        following, block = self._following[backward], self._last[backward]
        blocks: list[int] = []
        while len(blocks) < LOOKAHEAD and (block := following.get(block)) is not None and block not in blocks:
            blocks.append(block)
        return tuple(blocks)
