"""`load`: match a checkpoint with a model, verify it on all ranks, and only then change anything."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from twinshard._torch import local_part
from twinshard.checkpoint.boxes import Box
from twinshard.checkpoint.configs import conflicts
from twinshard.checkpoint.meta import allocate
from twinshard.checkpoint.optimizers import OptimizerLoad
from twinshard.checkpoint.reader import NeedsCodeError, Reader, Record
from twinshard.checkpoint.saving import idle_ranks
from twinshard.checkpoint.state import (
    Optimizers,
    as_list,
    clean_name,
    missing_names,
    model_state,
    running_state,
    some,
    tied_names,
    unwrapped,
)
from twinshard.checkpoint.tree import entries, find_model, rebuild
from twinshard.errors import TwinshardError

logger = logging.getLogger(__name__)


def load(directory: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Restore a checkpoint in place, at any world size, and return its `extra`. Call it on every rank.

    Each rank gets the `extra` that the same rank saved; a rank that did not exist then gets rank 0's.
    A damaged checkpoint, or one of another model, raises on every rank before anything is changed.
    A model that was sharded on the meta device gets its memory here.
    """
    ranks, task = idle_ranks(), f"load {os.fspath(directory)!r}"
    with ExitStack() as stack:
        reader = ranks.run_on_all(task, lambda: stack.enter_context(Reader(Path(directory))))
        if len(set(ranks.all_gather(reader.identity))) > 1:
            raise TwinshardError(f"Cannot {task}: the ranks see different checkpoints. Give them all the same folder.")

        def verify() -> tuple[list[Any], Any]:
            if ranks.rank == 0:
                reader.check_sizes()
            module = unwrapped(model)
            weights = _ModelLoad(reader, module)
            loads: list[Any] = [weights]
            if optimizer is not None:
                loads.append(OptimizerLoad(reader, module, as_list(optimizer)))
            reader.verify(record for part in loads for record in part.records())
            weights.check_ties()
            return loads, _read_extra(reader, ranks.rank, weights.beside)

        loads, extra = ranks.run_on_all(task, verify)
        ranks.run_on_all(f"finish loading {os.fspath(directory)!r}", lambda: [part.apply() for part in loads])
    return extra


class _ModelLoad:
    """The model's side of one load, valid while `reader` is open. Making one checks names and shapes."""

    def __init__(self, reader: Reader, model: nn.Module) -> None:
        self.reader, self.model = reader, model
        self.state = model_state(model, may_be_meta=running_state(model) is not None)
        self.saved, self.beside = find_model(reader.tree, self.state)
        self.ties = [[name for name in names if name in self.saved] for names in tied_names(model)]
        repeats = {name for names in self.ties for name in names[1:]}
        self._check_match()
        self.boxes = {
            name: Box.held(value)
            for name, value in self.state.items()
            if name in self.saved and name not in repeats and not _is_extra_state(name)
        }

    def _check_match(self) -> None:
        problems = conflicts((self.reader.manifest or {}).get("pretrained"), self.model)
        # An empty dict leaves no entry.
        needed = [name for name, value in self.state.items() if not isinstance(value, dict) or value]
        if missing := missing_names(self.model, needed, self.saved):
            problems.append(f"it lacks {some(missing)}")
        if unexpected := [name for name in self.saved if name not in self.state]:
            problems.append(f"the model lacks {some(unexpected)}")
        for name, value in self.state.items():
            shape = getattr(self.saved.get(name), "shape", None)
            if name in self.saved and not _is_extra_state(name) and shape != value.shape:
                problems.append(f"{name!r} is {list(shape or ())} in it and {list(value.shape)} in the model")
                break
        if problems:
            raise TwinshardError(f"it is of another model: {'; '.join(problems)}. Build the model as it was saved.")

    def records(self) -> Iterator[Record]:
        for name, node in self.saved.items():
            box = None if _is_extra_state(name) else Box.held(self.state[name])
            for entry in entries(node):
                yield from self.reader.records_to_restore(entry, box)

    def check_ties(self) -> None:
        """Raise if the model has one weight where the checkpoint has two: one of them would be lost."""
        for first, *others in filter(None, self.ties):
            for other in others:
                pair, box = (self.saved[first], self.saved[other]), self.boxes[first]
                if self.reader.same_records(*pair):
                    continue
                if not torch.equal(self.reader.read(pair[0], box), self.reader.read(pair[1], box)):
                    raise TwinshardError(
                        f"it is of another model: {first!r} and {other!r} differ in it, and are tied in the model. "
                        "Build the model with untied weights."
                    )

    @torch.no_grad()
    def apply(self) -> None:
        if any(parameter.is_meta for parameter in self.model.parameters()):
            allocate(self.model)
            self.state = model_state(self.model)
        for name, box in self.boxes.items():
            self.reader.read_into(self.saved[name], box, local_part(self.state[name]))
        for name, node in self.saved.items():
            if _is_extra_state(name):
                self.state[name] = rebuild(node, self.reader.read)
        # Tensors are in place already, unless a state-dict hook made copies of them.
        state = self.model.state_dict()
        for name in state:
            state[name] = self.state[clean_name(name)]
        self.model.load_state_dict(state)


def _is_extra_state(name: str) -> bool:
    """Tell whether a module's `get_extra_state` made this entry, in which case it may be anything."""
    return name.rpartition(".")[2] == "_extra_state"


def _read_extra(reader: Reader, rank: int, beside_model: dict[Any, Any]) -> Any:
    if reader.manifest is not None:
        saved = reader.tree["extra"]
        return reader.read_verified(saved.get(str(rank), saved["0"]))
    # Of a stock checkpoint: whatever lies beside the model and the optimizer.
    others = {name: node for name, node in beside_model.items() if not OptimizerLoad.fits(node)}
    return dict(_readable(others, reader)) or None


def _readable(nodes: dict[Any, Any], reader: Reader) -> Iterator[tuple[Any, Any]]:
    for name, node in nodes.items():
        if any(len(reader.records(entry)) > 1 for entry in entries(node)):
            logger.warning("The checkpoint's %r is sharded, and is left out of `extra`.", name)
            continue
        try:
            yield name, rebuild(node, reader.read_verified)
        except NeedsCodeError as error:
            logger.warning("The checkpoint's %r is left out of `extra`: %s", name, error)
