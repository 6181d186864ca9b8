"""Initialises a model that was built on the meta device, one block at a time, to the same weights at any world size."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from twinshard._torch import buffer_table, parameter_table
from twinshard.comm import groups
from twinshard.engine.params import shards
from twinshard.errors import TwinshardError
from twinshard.options import Options

# New tensors are filled with NaN, or with this byte, so that we can tell if no initialiser has written to them.
_BLANK_BYTE = 0xA5


def initialize(
    model: nn.Module, blocks: Collection[nn.Module], blank: Collection[torch.Tensor], options: Options
) -> None:
    """Materialise and initialise the `blank` tensors, and shard the parameters among them. The others are kept.

    A module's initialiser may also set its descendants' weights, as GPT-2's does. So for each block in turn,
    and then for the rest, all initialisers at or above it run while every other tensor is on the meta device.
    """
    device, bindings = groups.device_of(options.mesh), shards.bindings_of(model)
    names = dict((*model.named_parameters(), *model.named_buffers()))
    slots: dict[torch.Tensor, list[tuple[dict[str, Any], str]]] = {tensor: [] for tensor in names.values()}
    table: dict[str, Any]
    for module in model.modules():
        for table in (parameter_table(module), buffer_table(module)):
            for key, tensor in table.items():
                if tensor is not None:
                    slots[tensor].append((table, key))
    seed = int(shards.from_first_rank(torch.randint(2**62, (), device="cpu"), options.mesh))

    def bind(tensor: torch.Tensor, place: torch.device | str) -> torch.Tensor:
        """Register an empty full tensor in all the places of `tensor`, so that tied weights stay tied."""
        stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device=place)
        if isinstance(tensor, nn.Parameter):
            stand_in = nn.Parameter(stand_in, tensor.requires_grad)
        for table, key in slots[tensor]:
            table[key] = stand_in
        return stand_in

    waiting = {tensor: name for name, tensor in names.items() if tensor in blank}
    parts = [(part, [*part.parameters(), *part.buffers()]) for part in (*blocks, model)]
    values: dict[torch.Tensor, torch.Tensor] = {}
    try:
        for tensor in slots:
            bind(tensor, "meta")
        for number, (part, tensors) in enumerate(parts):
            tensors = [tensor for tensor in tensors if tensor in waiting and tensor not in values]
            for tensor in tensors:
                _mark_blank(bind(tensor, device))
            # Every rank draws the same full weights, and keeps its shard. The user's generators are left as they were.
            with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
                torch.default_generator.manual_seed(seed + number)
                if device.type == "cuda":
                    torch.cuda.manual_seed(seed + number)
                for run in _initializers(model, part, blocks if part is model else (), None) if tensors else ():
                    run()
            for tensor in tensors:
                table, key = slots[tensor][0]  # An initialiser may have registered a new tensor there.
                values[tensor] = _finish(waiting[tensor], tensor, table[key].detach(), options)
                bind(tensor, "meta")
    finally:
        # Put the originals back first, so that an initialiser that raises leaves the model as it was.
        for tensor, places in slots.items():
            for table, key in places:
                table[key] = tensor
    for tensor, value in values.items():
        if isinstance(tensor, nn.Parameter):
            shards.replace(tensor, value, bindings[tensor])  # type: ignore[arg-type]
        else:
            for table, key in slots[tensor]:
                table[key] = value


def _mark_blank(tensor: torch.Tensor) -> None:
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.detach().fill_(torch.nan)
    else:
        tensor.detach().view(-1).view(torch.uint8).fill_(_BLANK_BYTE)


def _is_blank(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    # An initialiser may draw the blank byte too, so only a tensor with nothing else counts.
    return bool((tensor.contiguous().view(-1).view(torch.uint8) == _BLANK_BYTE).all())


def _finish(name: str, tensor: torch.Tensor, value: torch.Tensor, options: Options) -> torch.Tensor:
    """Check an initialised full `value`, and return what takes the place of `tensor`: a shard, or the buffer."""
    if value.numel() and _is_blank(value):
        raise TwinshardError(
            f"{name} is on the meta device, and nothing initialises all of it. Give its module a reset_parameters() "
            "method, or pass initialize=False and load the weights."
        )
    if not isinstance(tensor, nn.Parameter):
        return value
    if isinstance(tensor, DTensor):
        value = shards.own_part(value, tensor.device_mesh, tensor.placements)
    return shards.make_shard(tensor, options, master=shards.needs_master(tensor, options), source=value)


def _initializers(
    module: nn.Module, part: nn.Module, skipped: Collection[nn.Module], recipe: Callable[[nn.Module], None] | None
) -> Iterator[Callable[[], None]]:
    """The initialisers of `part`, its descendants and its ancestors, with children before their parents.

    `recipe` is the `_init_weights` of the nearest transformers model, which that library applies to every module.
    """
    recipe = getattr(module, "_init_weights", None) if hasattr(type(module), "_init_weights") else recipe
    for child in module.children():
        if child not in skipped and (module is part or any(inner is part for inner in child.modules())):
            yield from _initializers(child, child if module is part else part, skipped, recipe)
    for name in ("reset_parameters", "_reset_parameters"):
        if hasattr(type(module), name):
            yield getattr(module, name)
    if recipe is not None:
        yield lambda: recipe(module)
