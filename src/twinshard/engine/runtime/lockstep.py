"""Keeps the ranks' collectives in one order while they run different blocks, as a VLM does on a text-only batch.

A rank that skips steps of the script *stands in* for them: it joins their collectives, computes nothing, and sends
zeros for gradients. A rank that needs a step which the rest of the script lacks stands in for all of that rest, and
so reaches the agreement that ends every pass. There it asks for its step, and the ranks go on one agreed step at a
time until none asks for more. The first pass of each kind runs that way, and the next has the script that it taught.
"""

import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from twinshard.comm.transport import Transport
from twinshard.plan.script import Script, Step

_Value = TypeVar("_Value", bound=Hashable)
_MAX_SCRIPTS = 1024


class Scripts:
    """A model's scripts for one direction, by the kind of pass."""

    def __init__(self, transport: Transport, *, backward: bool) -> None:
        self._transport, self._backward = transport, backward
        self._scripts: dict[str, Script] = {}

    def begin(self, kind: str, stand_in: Callable[[Step], object]) -> "Lockstep":
        """`kind` must be the same on all ranks. They get an error if it is not."""
        script = self._scripts.pop(kind) if kind in self._scripts else Script(backward=self._backward)
        self._scripts[kind] = script  # The least recently used come first.
        if len(self._scripts) > _MAX_SCRIPTS:
            del self._scripts[next(iter(self._scripts))]
        return Lockstep(script, kind, stand_in, self._transport)


class Lockstep:
    """One rank's way through one pass. A pass that fails just drops it, and leaves the script as it was."""

    def __init__(self, script: Script, kind: str, stand_in: Callable[[Step], object], transport: Transport) -> None:
        self._script, self._kind, self._stand_in = script, kind, stand_in
        self._transport, self.is_backward = transport, script.is_backward
        # Replicas all-reduce each bucket as it is reduce-scattered, so in backward they too must keep one order.
        self._replicas = self.is_backward and transport.num_replicas > 1
        self._is_alone = transport.route.num_ranks == 1 and not self._replicas
        self._position = 0
        self._taken = [False] * len(script.steps)
        self._trace: list[Step] = []
        self._left_script = False

    def reach(self, step: Step) -> None:
        """Return once it is the turn of `step`, which the caller must then take."""
        if self._is_alone:
            return
        self._trace.append(step)
        try:
            position = self._script.steps.index(step, self._position)
        except ValueError:
            position = None
        if position is None:
            self._negotiate(step, False)
        else:
            self._stand_in_until(position)
            self._taken[position], self._position = True, position + 1

    def end(self, flag: bool = False) -> bool:
        """Stand in until all ranks have finished the pass. Return whether any of them has set `flag`."""
        if self._is_alone:
            return flag
        flag, *taken = self._negotiate(None, flag)
        if self._left_script:
            self._script.learn(self._distinct("learn", tuple(self._trace), ())[0])
        else:
            self._script.note_taken(taken)
        return flag

    def _stand_in_until(self, position: int) -> None:
        for step in self._script.steps[self._position : position]:
            self._stand_in(step)
        self._position = position

    def _negotiate(self, wanted: Step | None, flag: bool) -> Sequence[bool]:
        """Go on until the ranks agree on the step that this one wants, or with None until none wants any."""
        self._stand_in_until(len(self._script.steps))
        while True:
            wishes, flags = self._distinct("end", wanted, [flag, *self._taken])
            steps = [step for step in wishes if step is not None]
            self._left_script |= bool(steps)
            if not steps or (step := self._script.first(steps)) == wanted:
                return flags
            self._stand_in(step)

    def _distinct(self, verb: str, value: _Value, flags: Sequence[bool]) -> tuple[set[_Value], Sequence[bool]]:
        """The values that any rank has, and the flags that any has set. Equal values take only their checksums."""
        label, checksum = f"{verb} {self._kind}", zlib.crc32(repr(value).encode())
        bits = [bool(checksum >> place & 1) for place in range(32)]
        own = [*bits, *[not bit for bit in bits]]
        anywhere = self._transport.agree(label, [*own, *flags])()
        if self._replicas:
            anywhere = self._transport.agree_among_replicas(label, anywhere)
        is_unanimous = list(anywhere[: len(own)]) == own
        values = {value} if is_unanimous else set(self._transport.collect(value, replicas=self._replicas))
        return values, anywhere[len(own) :]
