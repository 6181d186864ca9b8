"""`from_pretrained`: build a model without weights, shard it, and read each rank's own rows."""

import copy
import logging
import os
import re
from typing import Any

import torch
import transformers
from torch import nn
from transformers.initialization import meta_device_safe_creation_ops

from twinshard._torch import buffer_table, local_part, make_dtensor, spec_of
from twinshard.api import shard, start_ranks
from twinshard.checkpoint import is_checkpoint
from twinshard.checkpoint.boxes import Box
from twinshard.checkpoint.configs import SOURCE_FACTS
from twinshard.checkpoint.ranks import HostGroup
from twinshard.checkpoint.saving import idle_ranks
from twinshard.checkpoint.state import missing_names, some, tied_names
from twinshard.comm.groups import device_of
from twinshard.engine.params.shards import bindings_of, replace
from twinshard.errors import TwinshardError
from twinshard.hf.arguments import Arguments
from twinshard.hf.conversions import WeightSources
from twinshard.hf.files import WeightFiles, find_file

logger = logging.getLogger(__name__)

# Old files hold these buffers, which models now compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.(attn|attention)\.(masked_)?bias$")


def from_pretrained(
    name_or_dir: str | os.PathLike[str], *, model_class: Any = None, config: Any = None, **kwargs: Any
) -> Any:
    """Return a sharded transformers model, in eval mode as transformers returns it. Call it on every rank.

    Args:
        model_class: a model class or an Auto class. By default, the class that was saved. If given, a head that the
            files lack is initialised; any other missing weight is an error.
        config: a transformers config, or the name of one, to use instead of the saved one.
        kwargs: the options of `twinshard.shard`, and the arguments of transformers' `from_pretrained`, such as `dtype`,
            `revision` or `num_labels`. With `param_dtype`, trainable weights are held in fp32.
    """
    name, arguments = os.fspath(name_or_dir), Arguments(kwargs)
    start_ranks()
    ranks, task = idle_ranks(), f"load the model {name!r}"
    loading = ranks.run_on_all(task, lambda: _begin(name, model_class, config, arguments, ranks))
    for differing in ranks.all_gather(ranks.run_on_all(task, loading.find_untied)):
        loading.untie(differing)
    new_weights = ranks.broadcast(ranks.run_on_all(task, loading.init_unstored))
    model = shard(loading.model, initialize=False, **arguments.shard)
    ranks.run_on_all(task, lambda: loading.fill(new_weights, offload=arguments.shard.get("offload", False)))
    return (model.eval(), loading.info) if arguments.output_loading_info else model.eval()


def _begin(name: str, model_class: Any, config: Any, arguments: Arguments, ranks: HostGroup) -> "_Loading":
    hub = arguments.hub
    if config is None or isinstance(config, str | os.PathLike):
        config, unused = _find_config(os.fspath(config or name), arguments)
    else:
        config, unused = copy.deepcopy(config), arguments.overrides
        config.update({key: value for key, value in unused.items() if hasattr(config, key)})
        unused = {key: value for key, value in unused.items() if not hasattr(config, key)}
    if getattr(config, "quantization_config", None):
        raise TwinshardError("its weights are quantised, and cannot be sharded. Use an unquantised release of it.")
    files = WeightFiles(name, hub, **arguments.files)
    dtype = (config.dtype or files.main_dtype) if arguments.dtype == "auto" else arguments.dtype
    try:
        model = build_empty(config, model_class, name, arguments.code, dtype=dtype, **arguments.constructor, **unused)
    except TypeError as error:
        if unknown := [key for key in unused if repr(key) in str(error)]:
            raise TwinshardError(
                f"neither twinshard.shard, nor the model or its config, takes {some(unknown)}. Check the spelling."
            ) from error
        raise
    if arguments.generation_config is not None:
        model.generation_config = copy.deepcopy(arguments.generation_config)
    elif model.can_generate() and find_file(name, "generation_config.json", hub):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    # Checkpoints carry these facts, so they must never include the token.
    place = {key: os.fspath(hub[key]) for key in ("revision", "subfolder", "cache_dir") if key in hub}
    vars(model)[SOURCE_FACTS] = {"source_dtype": str(files.main_dtype).removeprefix("torch."), "source_options": place}
    sources = WeightSources(model, files, arguments.key_mapping)
    may_add_head = model_class is not None
    return _Loading(model, sources, ranks, may_add_head=may_add_head, may_resize=arguments.ignore_mismatched_sizes)


def _find_config(name: str, arguments: Arguments) -> tuple[Any, dict[str, Any]]:
    """Return the config, and the overrides that it has no use for."""
    if not os.path.exists(name) and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise TwinshardError("there is no such folder. Pass the folder that holds config.json, or a name on the hub.")
    if not os.path.isfile(name) and not find_file(name, "config.json", arguments.hub):
        if is_checkpoint(name):
            raise TwinshardError("it is a checkpoint. Use twinshard.load, or convert it with `twinshard export`.")
        raise TwinshardError("it has no config.json. For an adapter, load its base model, and add it with PEFT.")
    given = arguments.hub | arguments.code | arguments.overrides
    config, unused = transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **given)
    return config, {key: value for key, value in unused.items() if key in arguments.overrides}


def build_empty(config: Any, model_class: Any, name: str, code: dict[str, Any], **options: Any) -> Any:
    """Return a model on the meta device, with the dtypes that transformers would give its weights.

    `code` has `trust_remote_code`, and may have `code_revision`.
    """
    config = copy.deepcopy(config)
    config.name_or_path = name
    if model_class is None and not (code["trust_remote_code"] and hasattr(config, "auto_map")):
        model_class = getattr(transformers, (config.architectures or [""])[0], None)
    model_class = model_class or transformers.AutoModelForCausalLM
    with torch.device("meta"), meta_device_safe_creation_ops():
        if hasattr(model_class, "from_config"):
            model = model_class.from_config(config, **code, **options)
        else:
            model = model_class._from_config(config, **options)
    for key, tensor in model.state_dict(keep_vars=True).items():
        if stays_fp32(model, key, model.config.dtype) and tensor.is_floating_point():
            tensor.data = tensor.data.float()
    return model


def stays_fp32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Tell whether the model asks for this weight in fp32 when the rest are in `dtype`."""
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in model._get_dtype_plan(dtype))


class _Loading:
    """The steps from a model on the meta device to a loaded one. Making one checks names and shapes."""

    def __init__(
        self, model: Any, sources: WeightSources, ranks: HostGroup, *, may_add_head: bool, may_resize: bool
    ) -> None:
        self.model, self.sources, self.ranks = model, sources, ranks
        state = model.state_dict()
        optional = [*(model._keys_to_ignore_on_load_missing or ()), r"\.num_batches_tracked$"]
        missing = _unmatched(missing_names(model, state, sources.shapes), optional)
        shapes = [(name, shape, state[name].shape) for name, shape in sources.shapes.items() if name in state]
        mismatched = [(name, stored, wanted) for name, stored, wanted in shapes if stored != wanted]
        for name, stored, wanted in mismatched:
            if not may_resize:
                raise TwinshardError(
                    f"{name!r} is {list(stored)} in its files and {list(wanted)} by its config. Use the config that "
                    "belongs to the weights, or pass ignore_mismatched_sizes=True to start it from random values."
                )
            del sources.shapes[name]
        if lacking := [name for name in missing if not (may_add_head and self._is_head(name))]:
            raise TwinshardError(
                f"its files lack {some(lacking)}. Use the config that belongs to the weights; "
                "for a new head, name the model_class."
            )
        unused = _unmatched(sources.unused, [*(model._keys_to_ignore_on_load_unexpected or ()), *_OBSOLETE])
        self.info: dict[str, Any] = {"missing_keys": set(missing), "unexpected_keys": set(unused)}
        self.info |= {"mismatched_keys": set(mismatched), "error_msgs": []}
        if ranks.rank == 0 and (new := [*missing, *(name for name, *_ in mismatched)]):
            logger.warning("The files have no values that fit %s, which start from random ones.", some(new))
        if ranks.rank == 0 and unused:
            logger.warning("%s has no use for %s in the files.", type(model).__name__, some(unused))

    def _stored(self, names: list[str]) -> list[str]:
        return [name for name in names if name in self.sources.shapes]

    def _is_head(self, name: str) -> bool:
        if ".pooler." in f".{name}":
            return True
        if self.model.can_generate():  # a random language-model head is a broken download, not a new task
            return False
        return self.model.base_model is not self.model and not name.startswith(f"{self.model.base_model_prefix}.")

    def find_untied(self) -> list[str]:
        """Name the weights that the config ties but the files store differently. Each rank compares its share."""
        differing = []
        for first, *others in filter(None, map(self._stored, tied_names(self.model))):
            box = Box.whole(self.sources.shapes[first]).row_share(self.ranks.rank, self.ranks.size)
            for other in others if box.numel else ():
                if not torch.equal(self.sources.read(first, box), self.sources.read(other, box)):
                    differing.append(other)
        return differing

    def untie(self, names: list[str]) -> None:
        """Keep both weights, as transformers does."""
        for name in names:
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, copy.deepcopy(self.model.get_parameter(name)))
            ties = self.model.all_tied_weights_keys
            self.model.all_tied_weights_keys = {
                alias: ties[alias] for alias in ties if name not in (alias, ties[alias])
            }

    @torch.no_grad()
    def init_unstored(self) -> dict[str, torch.Tensor]:
        """Compute or read the buffers, and return values for the weights that the files lack.

        The model's initialiser runs while the stored weights are still on the meta device, where it cannot harm them.
        """
        model, new = self.model, {}
        for names in tied_names(model):
            param = model.get_parameter(names[0])
            if self._stored(names):
                param._is_hf_initialized = True
            else:
                torch.utils.swap_tensors(param, nn.Parameter(_unset(param), param.requires_grad))
                new[names[0]] = param
        for module in model.modules():
            table = buffer_table(module)
            table.update({key: _unset(old) for key, old in table.items() if old is not None})
        model.initialize_weights()
        buffers = dict(model.named_buffers())
        for name in self._stored(list(buffers)):
            buffers[name].copy_(self.sources.read(name, Box.whole(buffers[name].shape)))
        if unset := [name for name, value in (buffers | new).items() if value.isnan().any()]:
            raise TwinshardError(f"{some(unset)} are neither in its files nor set by _init_weights. Set them there.")
        values = {name: param.detach() for name, param in new.items()}
        for param in new.values():
            torch.utils.swap_tensors(param, nn.Parameter(torch.empty_like(param, device="meta"), param.requires_grad))
        return values

    @torch.no_grad()
    def fill(self, new_weights: dict[str, torch.Tensor], *, offload: bool) -> None:
        """Give each shard its memory and its rows."""
        bindings = bindings_of(self.model)
        for names in tied_names(self.model):
            param = self.model.get_parameter(names[0])
            box, stored = Box.held(param), self._stored(names)
            device = device_of(param.device_mesh)  # the mesh may be of CPUs on a host that has GPUs
            place, pinned = "cpu" if offload else device, offload and device.type == "cuda"
            local = torch.empty(local_part(param).shape, dtype=param.dtype, device=place, pin_memory=pinned)
            if box.numel:
                local.copy_(self.sources.read(stored[0], box) if stored else new_weights[names[0]][box.slices])
            replace(param, nn.Parameter(make_dtensor(local, spec_of(param)), param.requires_grad), bindings[param])


def _unset(tensor: torch.Tensor) -> torch.Tensor:
    """Return host memory for a meta tensor, filled so that it shows if nothing sets it."""
    if not tensor.is_meta:
        return tensor
    return torch.full(tensor.shape, torch.nan if tensor.is_floating_point() else 0, dtype=tensor.dtype, device="cpu")


def _unmatched(names: list[str], patterns: Any) -> list[str]:
    return [name for name in names if not any(re.search(pattern, name) for pattern in patterns)]
