"""A script: the order of a pass's collectives, which all ranks follow even if they run different blocks.

NCCL matches collectives by their order alone. So a rank that skips a block must still take part in its all-gather and
reduce-scatter, at the same place as the ranks that run it. The script says where that is, with no message. All ranks
hold equal scripts, because they change them only by what they have agreed on.
"""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

# A step that no rank has taken for this many passes is dropped, so that a block which nobody runs costs nothing.
# Each time that this proves hasty, the script waits longer.
_PATIENCES = (2, 16, 128)

StepKind = Literal["all-gather", "reduce-scatter", "reduce-scatter for hooks", "reduce-scatter for the caller"]


class Step(NamedTuple):
    """Unsharding some groups, or handing in one bucket of a group's gradients, and all that decides the collectives."""

    kind: StepKind
    groups: tuple[int, ...]
    pinned: tuple[int, ...] = ()  # The groups that stay unsharded meanwhile.
    prefetch: bool = False
    bucket: int = 0


class Script:
    """The steps that any rank took in the recent passes of one kind, in an order that suits them all."""

    def __init__(self, *, backward: bool) -> None:
        self.steps: list[Step] = []
        self.is_backward = backward
        self._num_idle_passes: list[int] = []
        self._dropped: set[Step] = set()
        self._patiences = list(_PATIENCES)

    def first(self, steps: Collection[Step]) -> Step:
        """Which of these would come first if the blocks ran in the order in which the model registers them."""
        if self.is_backward:
            return max(steps, key=lambda step: (max(step.groups), step.kind == "all-gather", step))
        return min(steps, key=lambda step: (max(step.groups), step))

    def note_taken(self, taken: Sequence[bool]) -> None:
        """End a pass in which the ranks, between them, took these of the steps and needed no other."""
        idle = [0 if is_taken else count + 1 for count, is_taken in zip(self._num_idle_passes, taken, strict=True)]
        self._num_idle_passes = [count for count in idle if count <= self._patiences[0]]
        if len(self._num_idle_passes) < len(idle):
            kept = [step for step, count in zip(self.steps, idle, strict=True) if count <= self._patiences[0]]
            self._dropped |= set(self.steps) - set(kept)
            self.steps = kept

    def learn(self, traces: Collection[Sequence[Step]]) -> None:
        """End a pass in which some rank needed a step that the script lacked. `traces` has what each rank took."""
        if len(self._patiences) > 1 and any(step in self._dropped for trace in traces for step in trace):
            del self._patiences[0]
        steps = self._merged([self.steps, *traces])
        # A model that shuffles its blocks would otherwise end up with every order in its script.
        if len(steps) > len(set(steps)) + max(map(len, traces)):
            steps = self._merged(traces)
        self.steps, self._num_idle_passes, self._dropped = steps, [0] * len(steps), self._dropped - set(steps)

    def _merged(self, sequences: Collection[Sequence[Step]]) -> list[Step]:
        """A short sequence of which each given one is a subsequence."""
        stacks, merged = [list(reversed(sequence)) for sequence in sequences if sequence], []
        while stacks:
            heads = {stack[-1] for stack in stacks}
            # A step that another sequence has yet to reach can wait for it, and is then taken once for both.
            due = [head for head in heads if all(stack[-1] == head or head not in stack for stack in stacks)]
            merged.append(step := self.first(due or heads))
            for stack in stacks:
                if stack[-1] == step:
                    stack.pop()
            stacks = [stack for stack in stacks if stack]
        return merged
