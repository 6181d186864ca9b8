"""Makes a Hugging Face model's own methods work once it is sharded. `shard` and `fully_shard` load this file for them.

The methods are set on the instances, so they also serve a model that `merge_and_unload` has taken out of its wrapper.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from twinshard.checkpoint.collect import FullTensors
from twinshard.checkpoint.configs import active_adapters
from twinshard.checkpoint.meta import keeping_unsaved_buffers
from twinshard.checkpoint.stand_in import allow_lone_export, with_full_tensors
from twinshard.checkpoint.state import clean_name, running_state, tied_names
from twinshard.engine.params import shards
from twinshard.engine.runtime.engine import engines
from twinshard.engine.runtime.hooks import ModuleHook
from twinshard.hf.generation import generate

# The arguments of transformers' `save_pretrained` that writing one tensor at a time can honour.
_STREAMED = {"max_shard_size", "safe_serialization", "save_function"}


def adapt(root: ModuleHook) -> None:
    """Override the methods of the modules below `root`. A method that the user has set on an instance stays."""
    assert root.config is not None
    for module in (hook.module for hook in root.below()):
        kind = type(module)
        if hasattr(kind, "generate") and (hasattr(kind, "save_pretrained") or hasattr(kind, "generation_config")):
            _override(module, generate)
        if hasattr(kind, "resize_token_embeddings"):
            _override(module, resize_token_embeddings)
            _override(module, to_empty)
        if hasattr(kind, "save_pretrained"):
            _override(module, save_pretrained)
            if root.config.options.mesh.size() == dist.get_world_size():
                allow_lone_export(module)


def _override(module: nn.Module, ours: Callable[..., Any]) -> None:
    """The method keeps the stock signature, which callers inspect. A deep copy gets it bound to itself."""
    stock = getattr(type(module), ours.__name__)
    method = functools.wraps(stock)(lambda self, *args, **kwargs: ours(self, stock, *args, **kwargs))
    vars(module).setdefault(ours.__name__, MethodType(method, module))


def save_pretrained(model: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Write the files of the stock method, through the first rank."""
    given = kwargs.get("state_dict")
    if given is not None and not given:
        return None  # `Accelerator.get_state_dict` gives the weights to the first rank alone.
    if not any(isinstance(each, DTensor) for each in (model.parameters() if given is None else given.values())):
        return stock(model, *args, **kwargs)
    names = list(inspect.signature(stock).parameters)[1:]
    options = dict(zip(names, args, strict=False)) | kwargs
    directory = options.pop(names[0])
    options = {name: value for name, value in options.items() if name != "is_main_process" and value is not None}
    has_adapters = bool(active_adapters(model)) and not options.get("push_to_hub")
    is_plain = stock.__module__ == "transformers.modeling_utils" and options.keys() <= _STREAMED
    if given is None and (has_adapters or is_plain):
        from transformers.utils.hub import convert_file_size_to_int

        from twinshard.hf.export import Export

        size_bytes = convert_file_size_to_int(options.get("max_shard_size", "50GB"))
        return Export(directory, None, "loaded", size_bytes, companions=None, peft_options=options).of_model(model)

    def write_whole(full: FullTensors) -> Any:
        state = full.fetch_all(tied_names(model))
        if given is not None:
            return stock(model, directory, **options | {"state_dict": state})
        with _holding(model, state):
            return stock(model, directory, **options)

    return with_full_tensors(f"save the model to {str(directory)!r}", model, write_whole, given)


@contextmanager
def _holding(model: nn.Module, state: dict[str, Any]) -> Iterator[None]:
    """Put whole weights in the place of the shards."""
    bindings = shards.bindings_of(model)
    whole = {p: nn.Parameter(state[clean_name(name)], p.requires_grad) for name, p in model.named_parameters()}
    try:
        for parameter, replacement in whole.items():
            _bind(replacement, bindings[parameter])
        yield
    finally:
        for parameter in whole:
            _bind(parameter, bindings[parameter])


def _bind(parameter: nn.Parameter, bindings: list[shards.Binding]) -> None:
    for table, key in bindings:
        table[key] = parameter


def resize_token_embeddings(model: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Resize whole copies of the embeddings alone, and shard those. The new rows are the first rank's."""
    if state := running_state(model):
        state.reshard()
    bindings = shards.bindings_of(root := state.root.module if state else model)
    params = [param for engine in list(engines) for param in engine.structure.params.values()]
    # An encoder and a decoder may have their own embeddings, and a head may have a bias outside its module.
    size = model.get_input_embeddings().weight.shape[0]
    layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    layers += [layer for layer in model.modules() if isinstance(layer, nn.Embedding) and layer.num_embeddings == size]
    # transformers resizes through `.data`, which no shard and no parameter of `gathered` allows.
    copies = {
        old: nn.Parameter((old.full_tensor() if isinstance(old, DTensor) else old).detach().clone(), old.requires_grad)
        for old in dict.fromkeys(parameter for layer in layers for parameter in layer.parameters())
    }
    for old, copy in copies.items():
        _bind(copy, bindings[old])
    try:
        return stock(model, *args, **kwargs)
    finally:
        now = shards.bindings_of(root)
        for old, copy in copies.items():
            table, key = bindings[old][0]
            if copy.shape == old.shape and len(now.get(copy, ())) == len(bindings[old]):
                _bind(old, bindings[old])
            else:  # An optimizer that still holds the old shard then raises, rather than train nothing.
                held = [each.parameter for each in params if any(t is table and k == key for t, k in each.bindings)]
                shards.replacements.update(dict.fromkeys([old, *held], copy))
        for new, places in shards.bindings_of(root).items():
            if state and new not in bindings:  # `gathered` shards new parameters as it ends.
                options = state.configs()[root].options
                source = shards.from_first_rank(new, options.mesh)
                shards.replace(new, shards.make_shard(new, options, master=False, source=source), places)


def to_empty(model: Any, stock: Callable[..., Any], **kwargs: Any) -> Any:
    """As stock, but the buffers that `load_state_dict` does not fill keep their values."""
    if not kwargs.get("recurse", True) or running_state(model) is None:
        return stock(model, **kwargs)
    with keeping_unsaved_buffers(model):
        return stock(model, **kwargs)
