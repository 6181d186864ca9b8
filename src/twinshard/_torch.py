"""Every private torch name that twinshard uses, the differences between torch versions, and what we rely on in CUDA.

What follows was read in the source of torch and NCCL, because no run on a CPU can show it.

Kernels, in torch's aten/src/ATen/native:
- A foreach call is one kernel only if all its tensors are dense, on one device and pairwise of equal shape and
  strides, and each list has one dtype. Otherwise it is one call for each tensor. In 2.11, only a copy may have
  another dtype in each list (ForeachUtils.h, cuda/ForeachBinaryOpList.cu).
- Foreach and fused kernels skip empty tensors and take any alignment. They write through `const_data_ptr()`, so a
  storage does not learn of the write (cuda/MultiTensorApply.cuh).
- A foreach copy widens bf16 and fp16 to fp32 and narrows them again (cuda/ForeachFunctors.cuh).
- `cat(out=)` is one kernel for every 64 inputs or more, strided ones too, and moves strided ones an element at a time
  (cuda/Shape.cu).
- `split_with_sizes_copy(out=)` is one kernel if all tensors are dense. It then takes them to be contiguous, so a
  transposed one would get wrong values, on CUDA only (cuda/TensorShape.cu).
- `sum(dtype=float32, out=)` reads bf16 and fp16 as they are. Only a CPU widens them first (ReduceOpsUtils.h).
- A copy to or from the host waits for the current stream, unless it is `non_blocking`. It then casts on the device,
  in a temporary. Freed pinned memory is not reused until the copy has ended, but nothing stops the host from reading
  or writing it meanwhile (cuda/Copy.cu).
- Pinned sizes are rounded up to a power of two (../core/CachingHostAllocator.h).

Collectives, in torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp:
- With `asyncOp` off they run on the current stream and return no work. They neither record that stream nor keep
  their tensors alive, so the caller must. `all_to_all_single` and `all_reduce` with `async_op=False` do the same.
- They hand raw pointers to NCCL, so an all-gather from a row of its own output is NCCL's in-place form.
- A coalesced call is one NCCL group. Its lists must not be empty, and NCCL has no complex dtypes.
- Without `device_id`, a group's first collective makes its communicator, and registered memory needs that first.
  Registered memory comes from a private pool of torch's allocator.

NCCL, in src/enqueue.cc:
- It connects an algorithm, such as ring or tree, when the size of a message first selects it. It connects every
  channel of a peer on the first send of any size. Both block the host, and allocate outside torch's allocator.

Autograd, in torch/csrc/autograd/engine.cpp:
- A node with CUDA outputs runs on that device's thread, not the caller's, under the stream of its forward.
- Final callbacks run on the thread that ends the pass. If the pass reached a CUDA leaf, they run under the streams
  that were current at `backward()`, which have waited for the leaves' streams.
"""

import inspect
import pickle
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import cache
from itertools import product
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.distributed._composable.contract import STATE_KEY
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard
from torch.distributed.utils import _apply_to_tensors
from torch.optim.optimizer import _foreach_supported_types as optimizer_foreach_types
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["DTensorSpec", "FakeTensorMode", "TorchDispatchMode", "is_fake", "tree_leaves", "tree_map_only"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Tensors

foreach_add_ = torch._foreach_add_
foreach_div_ = torch._foreach_div_
has_storage = torch._C._has_storage
apply_to_tensors = (
    _apply_to_tensors  # FSDP2 finds the tensors in its inputs and outputs with this, dataclasses included.
)
innermost_function_mode = torch.overrides._get_current_function_mode
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")


def foreach_copy_(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy with one kernel for each pair of dtypes. A list of mixed dtypes would take one for each tensor."""
    alike: dict[object, tuple[list[torch.Tensor], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in zip(targets, sources, strict=True):
        if target.dtype is source.dtype and target.itemsize == 2 and not target.is_cpu:
            # CUDA would pass them through fp32, which changes a NaN's bits, and copies are compared bit for bit.
            target, source = target.view(torch.int16), source.view(torch.int16)
        lists = alike[target.dtype, source.dtype]
        lists[0].append(target)
        lists[1].append(source)
    for lists in alike.values():
        torch._foreach_copy_(*lists, non_blocking=True)


def num_references(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


@cache
def counts_references(device: torch.device) -> bool:
    """Whether reference counts show aliases on this device. If not, every tensor is taken to have one."""
    memory = torch.empty(8, dtype=torch.uint8, device=device)
    storage = memory.untyped_storage()[0:8]
    tensor = memory.new_empty(0).set_(storage)
    alone, counts = num_references(storage), []
    for make in (torch.Tensor.detach, torch.Tensor.data.__get__, lambda tensor: tensor[1:]):  # type: ignore[attr-defined]
        alias = make(tensor)
        counts.append(num_references(storage))
        del alias
    return min(counts) > alone == num_references(storage) and tensor.data_ptr() == memory.data_ptr()


def gradient_references(grads: Sequence[Any]) -> list[tuple[int, ...]]:
    """Count all that holds each gradient, its memory or its base. Call it first thing in a function's `backward`."""

    def count(tensor: Any) -> tuple[int, ...]:
        if tensor is None or not has_storage(tensor):
            return ()
        return tensor._use_count(), sys.getrefcount(tensor), num_references(tensor.untyped_storage())

    return [(*count(grad), *count(getattr(grad, "_base", None))) for grad in grads]


@cache
@torch.inference_mode(False)
@torch.enable_grad()
def unshared_gradient_references(device: torch.device) -> frozenset[tuple[int, ...]]:
    """What `gradient_references` gives on this device for a gradient that only autograd holds, if that can be told."""
    seen: list[tuple[int, ...]] = []
    kept: list[torch.Tensor] = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        @staticmethod
        def backward(ctx: Any, *grads: torch.Tensor) -> None:
            seen.extend(gradient_references(grads))

    keepers = (None, kept.append, lambda grad: kept.append(grad.detach()), lambda grad: kept.append(grad[1:]))
    for keep, is_view in product(keepers, (False, True)):
        x = torch.ones(2, 2, device=device, requires_grad=True)
        y = Probe.apply(x).t() if is_view else Probe.apply(x)
        if keep:
            y.register_hook(keep)
        torch.autograd.grad(y.neg(), x, torch.ones_like(x), allow_unused=True)
    return frozenset(seen[:2]).difference(seen[2:])


# DTensors

# Unlike `to_local()`, this is the very tensor that the DTensor holds, with no autograd node.
local_tensor: Callable[[torch.Tensor], torch.Tensor] = attrgetter("_local_tensor")
spec_of: Callable[[torch.Tensor], DTensorSpec] = attrgetter("_spec")
mesh_of: Callable[[torch.Tensor], DeviceMesh] = attrgetter("_spec.mesh")
placements_of: Callable[[torch.Tensor], tuple[Placement, ...]] = attrgetter("_spec.placements")


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """The elements of any tensor that are on this rank, without a copy and outside autograd."""
    return (local_tensor(tensor) if isinstance(tensor, DTensor) else tensor).detach()


def make_spec(mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size, dtype: torch.dtype) -> DTensorSpec:
    stride = torch.empty(shape, device="meta").stride()
    return DTensorSpec(mesh, tuple(placements), tensor_meta=TensorMeta(shape, stride, dtype))


def make_dtensor(local: torch.Tensor, spec: DTensorSpec) -> DTensor:
    """Wrap without autograd, a device move or the constructor's bookkeeping, each of which costs more than this."""
    return DTensor.__new__(DTensor, local, spec, requires_grad=False)


def replace_data(tensor: DTensor, value: DTensor) -> None:
    """`tensor.data = value`, which by itself gives a DTensor the metadata of `value` and not its elements."""
    torch.Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]
    tensor._local_tensor, tensor._spec = value._local_tensor, value._spec


without_torch_function = torch._C.DisableTorchFunctionSubclass


def allow_foreach(subclass: type[torch.Tensor]) -> None:
    """Optimizers and clipping choose their foreach kernels by exact type, from two lists that DTensor joins too."""
    optimizer_foreach_types.append(subclass)
    torch.utils._foreach_utils._foreach_supported_types.append(subclass)


def join_meshes(outer: DeviceMesh, inner: DeviceMesh) -> DeviceMesh:
    return DeviceMesh._concatenate([outer, inner])


def strided_shard(split_factor: int, dim: int = 0) -> Placement:
    return _StridedShard(dim, split_factor=split_factor)


# Autograd

graph_task_id = torch._C._current_graph_task_id
BACKWARD_FUNCTION = "_engine_run_backward"  # the innermost frame of a thread that waits for autograd


def call_after_backward(callback: Callable[[], None]) -> None:
    """A backward that fails drops the callback without calling it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_has_inputs() -> bool:
    """Whether the running backward is `autograd.grad`, or was given `inputs`."""
    return not torch.autograd._is_checkpoint_valid()


def saved_tensor_hooks_in_force() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


push_saved_tensor_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = torch._C._autograd._pop_saved_tensors_default_hooks


def will_accumulate(node: Any) -> bool | None:
    """Whether this backward adds to a leaf's `.grad`. None if `autograd.grad` wants that gradient returned."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return None


def has_gradient_hooks(parameters: Iterable[torch.Tensor]) -> bool:
    with without_torch_function():  # Each attribute would otherwise cost a call of the parameter's class.
        return any(each._backward_hooks or each._post_accumulate_grad_hooks for each in parameters)


def gradient_hook_tables(parameter: torch.Tensor) -> list[dict[int, Any]]:
    return [table for table in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks) if table]


def is_in_function_forward() -> bool:
    """Whether the forward of an `autograd.Function` is running. Like inference mode, it switches forward AD off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def move_gradient_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    """The tables themselves move, so that the handles which users hold can still remove their hooks."""
    if source._backward_hooks:
        target._backward_hooks, source._backward_hooks = source._backward_hooks, None
    if source._post_accumulate_grad_hooks:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks


def run_when_ready(node: Any) -> None:
    """Autograd runs the newest node first. Make this one the newest."""
    node._set_sequence_nr(2**62)


# Modules, the compiler and the profiler

# A module's own tables. Writing to them skips `__setattr__`, which takes only an `nn.Parameter` for a parameter.
parameter_table: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffer_table: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_buffers")
child_table: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_modules")
non_persistent_buffers: Callable[[torch.nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
MODULE_BUFFERS = "_buffers"
# What every module has in its `__dict__`, but for its mode and its buffers: tables of parameters, children and hooks.
MODULE_TABLES = frozenset(vars(torch.nn.Module())) - {"training", MODULE_BUFFERS}

# `Module.__call__` runs this attribute, which runs the hooks and `forward`.
CALL_ATTRIBUTE = "_call_impl"
# Transformers reads the first to keep `generate` in step over the ranks, and dynamo then wants the second.
FSDP_MANAGED_FLAGS = ("_is_fsdp_managed_module", "_fsdp_use_orig_params")


def set_fsdp_state(module: torch.nn.Module, state: object) -> None:
    """Have torch's `fully_shard.state(module)` return `state`. Pipelining calls that."""
    vars(module).setdefault(STATE_KEY, {})[inspect.unwrap(fully_shard)] = state


fsdp_state_of: Callable[[torch.nn.Module], Any] = fully_shard.state  # type: ignore[attr-defined]


def is_split_pipeline_backward(caller: FrameType | None) -> bool:
    """Whether `caller` is a pipeline stage that is about to run only the input half or the weight half of backward."""
    if caller is None or caller.f_code.co_name != "backward_maybe_with_nosync":
        return False
    return caller.f_locals.get("backward_type") != "full"


def take_compiled_call(module: torch.nn.Module) -> Callable[..., Any] | None:
    """Remove and return what `module.compile()` has made."""
    return vars(module).pop("_compiled_call_impl", None)


def compiled_inner(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module that `torch.compile` has wrapped in this one, if it has."""
    return child_table(module).get("_orig_mod")


def has_hooks(module: torch.nn.Module) -> bool:
    own = module._forward_pre_hooks or module._forward_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or torch.nn.modules.module._has_any_global_hook())


def uncompiled(*, callees: bool) -> Callable[[_Function], _Function]:
    """Keep torch.compile out of a function's frame, and optionally its callees', at no cost per call."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)

    def mark(function: _Function) -> _Function:
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
        return function

    return mark


@uncompiled(callees=False)
def stock_call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module as its class would, whatever the instance has as its `CALL_ATTRIBUTE`."""
    return type(module)._call_impl(module, *args, **kwargs)


current_compiler = eval_frame.get_eval_frame_callback


@uncompiled(callees=False)
def with_compiler(compiler: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` under an earlier `current_compiler()`. A checkpoint switches torch.compile off inside it."""
    before = eval_frame.set_eval_frame(compiler)
    try:
        return function(*args)
    finally:
        eval_frame.set_eval_frame(before)


def is_tracing() -> bool:
    """Whether the compiler, or anything else, is running the code on fake tensors."""
    return torch._C._get_dispatch_mode(_FAKE_MODE) is not None


_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


def graph_break() -> None:
    torch._dynamo.graph_break()


_NO_RANGE = nullcontext()


def profiler_range(verb: str, name: str) -> AbstractContextManager[Any]:
    if torch.autograd.profiler._is_profiler_enabled:
        return torch.profiler.record_function(f"twinshard::{verb} {name}")
    return _NO_RANGE


# Collectives

# Torch 2.13 renamed these two methods, and deprecated the old names.
_ALL_GATHER, _REDUCE_SCATTER = (
    ("allgather_into_tensor_coalesced", "reduce_scatter_tensor_coalesced")
    if torch.__version__ < (2, 13)  # type: ignore[operator]
    else ("all_gather_single_coalesced", "reduce_scatter_single_coalesced")
)


def _run(collective: Callable[..., Any], options: Any, *tensors: Sequence[torch.Tensor]) -> None:
    options.asyncOp = False
    if tensors[0] and (work := collective(*tensors, options)) is not None:
        work.wait()


def all_gather_grouped(group: Any, wholes: Sequence[torch.Tensor], parts: Sequence[torch.Tensor]) -> None:
    _run(getattr(group, _ALL_GATHER), torch._C._distributed_c10d.AllgatherOptions(), wholes, parts)


def reduce_scatter_grouped(group: Any, parts: Sequence[torch.Tensor], wholes: Sequence[torch.Tensor]) -> None:
    if parts and parts[0].is_complex():
        parts, wholes = ([torch.view_as_real(tensor).view(-1) for tensor in each] for each in (parts, wholes))
    _run(getattr(group, _REDUCE_SCATTER), dist.ReduceScatterOptions(), parts, wholes)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def backend_timeout(group: dist.ProcessGroup) -> timedelta | None:
    """The timeout of the backend that moves a group's weights. A backend written in Python has none."""
    devices = sorted(group._device_types, key=lambda device: device.type == "cpu")
    options = getattr(group._get_backend(devices[0]), "options", None) if devices else None
    return getattr(options, "_timeout", None)


class GlooCollective(NamedTuple):
    """An unfinished collective."""

    group: str
    number: int  # among the group's collectives, from 1
    kind: str  # "barrier", "all_reduce" or "all_gather", or empty for any other
    needs_all_ranks: bool  # a broadcast, for one, can end on some ranks before the others have joined it
    thread: int
    lines: set[tuple[str, int]]  # the stack that issued it


def gloo_history(ignored_threads: Container[int | None]) -> tuple[dict[str, int], list[GlooCollective]]:
    """The number of each group's latest collective where it is known, and the collectives that have not ended.

    Gloo's sequence number counts sends and receives too, so only its flight recorder can be compared between ranks.
    That holds the last 2,000 collectives by default. NCCL has another recorder, whose dump queries CUDA events.
    """
    world, dump = dist.distributed_c10d._world, torch._C._distributed_c10d._dump_fr_trace  # type: ignore[attr-defined]
    # The parts of a split group may share a name.
    keys = {
        name: f"{name}/{min(world.pg_group_ranks.get(group) or [0])}" for group, name in world.pg_names.copy().items()
    }
    entries = pickle.loads(dump(True, True, False)).get("entries", [])
    issued = dict.fromkeys(keys.values(), 0) if not entries or entries[0]["record_id"] == 0 else {}
    unfinished = []
    for entry in entries:
        group, thread = keys.get(entry["process_group"][0], ""), int(entry["thread_id"])
        if group and thread not in ignored_threads:
            issued[group] = max(issued.get(group, 0), entry["collective_seq_id"])
        if not entry["retired"]:
            name, sizes = entry["profiling_name"], entry["input_sizes"]
            kind = next(
                (each for each in ("barrier", "all_reduce", "all_gather") if name.startswith(f"gloo:{each}")), ""
            )
            needs_all = bool(kind) and all(map(all, sizes))
            lines = {(frame["filename"], frame["line"]) for frame in entry["frames"]}
            unfinished.append(GlooCollective(group, entry["collective_seq_id"], kind, needs_all, thread, lines))
    return issued, unfinished


def lazy_gloo(
    store: dist.Store, rank: int, size: int, timeout: timedelta, *, interface: str, address: str | None
) -> Any:
    """A bare Gloo backend that connects two ranks at their first message. It listens on `interface`, else on
    `address`, else where the host's name resolves to."""
    gloo: Any = dist.ProcessGroupGloo
    where = {"interface": interface} if interface else {"hostname": address} if address else None
    options = gloo._Options()
    options._devices = [gloo.create_device(**where, lazy_init=True) if where else gloo.create_default_device(True)]
    options._timeout, options._threads = timeout, 1
    return gloo(store, rank, size, options)


_unlisted_groups: dict[dist.ProcessGroup, object] = {}  # with the default group that each was made under


def new_unlisted_group(
    ranks: Sequence[int], backend: str, store: dist.Store, name: Any, timeout: timedelta
) -> dist.ProcessGroup:
    """A group that only its members make, and that leaves no trace in torch's tables.

    `new_group` cannot do that. It names a group after the number of groups that this rank has made or is in, which
    differs between ranks, and which every further group changes. With `device_id` it also splits the default
    group's communicator, which all ranks of the job must do together.
    """
    c10d: Any = dist.distributed_c10d
    world, tables = c10d._get_default_group(), c10d._world
    device, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks), ranks.index(world.rank()), list(ranks), c10d.Backend(backend), store, name, timeout=timeout
        )
    finally:
        world.bound_device_id = device
    del tables.pg_map[group], tables.pg_names[group], tables.pg_backend_config[group]
    del tables.tags_to_pg[tables.pg_to_tag.pop(group)]
    tables.tags_to_pg[""].remove(group)
    _unlisted_groups[group] = world
    return group


def shut_down_unlisted_groups() -> None:
    """Do what `destroy_process_group` would have done, for the groups whose default group it has destroyed."""
    for group, world in list(_unlisted_groups.items()):
        if world is not dist.group.WORLD:
            del _unlisted_groups[group]
            group.shutdown()


def abort_process_groups() -> None:
    # An abort waits for the device, where another communicator's kernel may be stuck, so they must all run at once.
    for group in list(_unlisted_groups):
        del _unlisted_groups[group]
        threading.Thread(target=group.abort, name="twinshard abort", daemon=True).start()
    dist.distributed_c10d._abort_process_group()


def registered_memory(group: dist.ProcessGroup, size_bytes: int, device: torch.device) -> torch.Tensor | None:
    """Memory that the backend has registered with the network, if it can. The group must have run a collective."""
    backend = group._get_backend(device)
    if size_bytes and backend.supports_tensor_alloc(device):
        return backend.allocate_tensor(size_bytes, dtype=torch.uint8, device=device)
    return None


# Checkpoints


def checkpoint_record_place(file: str, offset: int, length: int) -> Any:
    """Where a record lies, as the class that stock readers expect in `.metadata`."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo  # slow to import

    return _StorageInfo(file, offset, length)


# Benchmarks


def spin_current_stream(num_cycles: int) -> None:
    """Keep the current CUDA stream busy, with a single thread."""
    torch.cuda._sleep(num_cycles)


# Dry runs

mutates_arguments: Callable[[Any], bool] = attrgetter("_schema.is_mutable")


def fake_tensor(like: torch.Tensor, mode: FakeTensorMode) -> torch.Tensor:
    """A CPU tensor with no memory. Unlike a meta tensor, it gets the fused attention kernel."""
    with mode:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")


def dismantle_fsdp1(model: torch.nn.Module) -> None:
    """A failed step leaves hooks and views on the flat parameters, in cycles through C++ that are never collected."""
    for module in model.modules():
        if (handle := vars(module).get("_handle")) is not None:
            attributes = vars(handle.flat_param)
            if "_post_backward_hook_state" in attributes:
                attributes["_post_backward_hook_state"][-1].remove()
            attributes.clear()
