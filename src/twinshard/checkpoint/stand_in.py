"""Lets the first rank export a model's weights alone, as scripts for DDP do: `if rank == 0: model.save_pretrained()`.

The first rank posts a request in the rendezvous store. A rank that makes the same call needs no more than that. On
a rank that has gone on instead, a thread finds the request, and sends the shards in the main thread's place.

The shards must then be those of the moment of the call. So the thread acts only while its rank waits in a collective
that the first rank has not reached, and only if both have counted the same writes. If not, the first rank raises.
"""

import atexit
import contextlib
import json
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import count
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from twinshard._torch import default_store, parameter_table
from twinshard.checkpoint.collect import FullTensors
from twinshard.checkpoint.ranks import HostGroup
from twinshard.checkpoint.saving import idle_ranks
from twinshard.checkpoint.state import clean_name, model_state, running_state
from twinshard.comm import calls
from twinshard.comm.health.stacks import main_thread_frames
from twinshard.comm.streams import stop_thread
from twinshard.engine.params.ops import Source
from twinshard.engine.runtime.engine import Engine
from twinshard.errors import TwinshardError

T = TypeVar("T")
TICK_SECONDS = 1.0
_LOOKS_PER_TICK = 64  # This bounds the requests to the store, by all ranks together.
_stand_ins: dict[object, "_StandIn"] = {}  # There is one for each default process group.


class _Moment(NamedTuple):
    """How far a rank has got. Ranks that are at the same line of a script have equal moments."""

    num_writes: int  # to sharded tensors
    num_steps: int  # of optimizers


class _Answer(NamedTuple):
    """A rank's reply to a request."""

    stands_in: bool
    moment: _Moment | None  # It is None if a thread cannot reach the shards.


def allow_lone_export(model: nn.Module) -> None:
    """Call it on every rank of the job, for the same models in the same order."""
    if dist.group.WORLD not in _stand_ins and (ranks := idle_ranks(report=False)).size > 1:
        _stand_ins[dist.group.WORLD] = _StandIn(ranks)
    if stand_in := _stand_ins.get(dist.group.WORLD):
        stand_in.add(model)


def with_full_tensors(
    task: str, model: nn.Module, action: Callable[[FullTensors], T], state: Mapping[str, Any] | None = None
) -> T | None:
    """Run `action` on rank 0, with access to the model's state dict or to `state`. Other ranks may call this too."""
    with meeting(task, model if state is None else None) as ranks:
        if ranks is None:
            return None
        return FullTensors(ranks, ranks.run_on_all(task, lambda: state or model_state(model))).run(task, action)


@contextlib.contextmanager
def meeting(task: str, model: nn.Module | None = None) -> Iterator[HostGroup | None]:
    """Wait until all ranks have made this call, or have a thread that stands in for the export of `model`.

    Give None if this rank's thread has done that already, because the rank was held up in an earlier collective.
    """
    stand_in = _stand_ins.get(dist.group.WORLD)
    with contextlib.nullcontext() if stand_in is None else calls.answered_by_threads():
        yield idle_ranks() if stand_in is None else stand_in.meet(task, model)


class _StandIn:
    """Owns this rank's thread, until the process exits. It keeps no model alive."""

    def __init__(self, ranks: HostGroup) -> None:
        self._store = dist.PrefixStore(f"twinshard/{ranks.broadcast(secrets.token_hex(8))}", default_store())
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._numbers, self._world = count(), dist.group.WORLD
        self._lock = threading.Lock()  # Only one thread at a time answers a request.
        self._served: tuple[str, _Moment] | None = None
        if ranks.rank != 0:
            stopped, seconds = threading.Event(), TICK_SECONDS * max(1, ranks.size / _LOOKS_PER_TICK)
            thread = threading.Thread(target=self._watch, args=(stopped, seconds), name="twinshard export", daemon=True)
            thread.start()
            atexit.register(stop_thread, thread, stopped.set)

    def add(self, model: nn.Module) -> None:
        if model not in self._models.values():
            self._models[next(self._numbers)] = model
        _clock().restart()

    def meet(self, task: str, model: nn.Module | None) -> HostGroup | None:
        with self._lock:
            served, self._served = self._served, None
            if model is not None and served == (task, _clock().now()):
                return None
            ranks = idle_ranks()
            if ranks.rank == 0:
                number = next((number for number, each in self._models.items() if each is model), None)
                with contextlib.suppress(RuntimeError):  # Ranks that all make the call do not need the store.
                    self._store.set("request", json.dumps([task, number, self._num_collectives()]))
            self._answer(ranks, task, _Answer(False, _clock().now()))
            return ranks

    def _answer(self, ranks: HostGroup, task: str, own: _Answer) -> None:
        answers, problem = ranks.gather(own), None
        if ranks.rank == 0:
            with contextlib.suppress(RuntimeError):
                self._store.delete_key("request")
            if any(
                not isinstance(each, _Answer) or (each.stands_in and each != (True, own.moment)) for each in answers
            ):
                problem = (
                    f"Cannot {task}: the other ranks have gone on without making this call, and their shards cannot be "
                    "read as they were. Nothing was written. Make the call on every rank: only the first one writes."
                )
        if problem := ranks.broadcast(problem):
            raise TwinshardError(problem)

    def _num_collectives(self) -> dict[str, int]:
        engines = {str(number): _engine_of(model) for number, model in list(self._models.items())}
        return {number: engine.transport.num_collectives for number, engine in engines.items() if engine is not None}

    def _watch(self, stopped: threading.Event, seconds: float) -> None:
        seen: Any = None
        while not stopped.wait(seconds) and self._world is dist.group.WORLD:
            try:
                before, seen = seen, self._num_collectives()
                # A rank that is issuing collectives sends nothing to the store.
                if seen and seen == before and self._store.check(["request"]):
                    self._consider_request()
            except dist.DistError:  # The store's host has gone, or the job is ending.
                return
            except RuntimeError:  # The first rank raises it too, or the main thread was changing the model.
                continue

    def _consider_request(self) -> None:
        with self._lock:
            if self._store.check(["request"]):  # The main thread may have answered it meanwhile.
                task, number, theirs = json.loads(self._store.get("request"))
                is_ahead = any(ours > theirs.get(key, ours) for key, ours in self._num_collectives().items())
                if is_ahead or any(each.file.endswith("distributed_c10d.py") for each in main_thread_frames()[:3]):
                    self._serve(task, self._models.get(number))

    def _serve(self, task: str, model: nn.Module | None) -> None:
        ranks, clock = idle_ranks(), _clock()
        moment, state = clock.now(), {} if model is None else _shards_of(model)
        device = next((shard.device for shard in state.values() if shard.is_cuda), None)
        can_read = model is not None and (device is None or clock.marked == moment)
        self._answer(ranks, task, _Answer(True, moment if can_read else None))
        with contextlib.ExitStack() as stack:
            if device is not None:
                # The main thread's stream is stuck behind the collective, so copy on another, after the last write.
                stack.enter_context(torch.cuda.stream(stream := torch.cuda.Stream(device)))
                stream.wait_event(clock.event)
            ranks.run_on_all(task, lambda: None)  # The first rank takes its state dict here.
            FullTensors(ranks, state, lambda: clock.now() == moment).run(task, lambda _: None)
        self._served = task, moment


class _Clock:
    """Counts this process's writes to shards. On CUDA, `event` follows all the writes up to the moment `marked`."""

    def __init__(self) -> None:
        self._num_steps = self._first_write = 0
        self.marked: _Moment | None = None
        self.event: Any = None
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))

    def now(self) -> _Moment:
        return _Moment(Source.num_writes - self._first_write, self._num_steps)

    def restart(self) -> None:
        """Forget what the ranks have done on their own before they all got here."""
        self._num_steps, self._first_write = 0, Source.num_writes
        self.mark()

    def mark(self) -> None:
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            self.event, self.marked = torch.cuda.current_stream().record_event(), self.now()

    def _after_step(self, *step: object) -> None:
        self._num_steps += 1
        self.mark()


_clock = cache(_Clock)


def _engine_of(model: nn.Module) -> Engine | None:
    return state.engine if (state := running_state(model)) else None


def _shards_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters by name. If the main thread is within a forward pass, modules hold unsharded weights."""
    engine = _engine_of(model)
    in_use = [param for number in engine.weights.in_use for param in engine.groups[number].params] if engine else []
    shards = {(id(table), key): param.parameter for param in in_use for table, key in param.bindings}
    return {
        clean_name(f"{path}.{key}".lstrip(".")): shards.get((id(parameter_table(module)), key), value)
        for path, module in model.named_modules(remove_duplicate=False)
        for key, value in parameter_table(module).items()
        if value is not None
    }
