"""Sorts the keyword arguments of `from_pretrained` into those for `shard` and the kinds that transformers takes."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from twinshard.api import shard
from twinshard.errors import TwinshardError

SHARD_OPTIONS = [name for name in inspect.signature(shard).parameters if name != "model"]
_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_CONSTRUCTOR = ("attn_implementation", "experts_implementation", "allow_all_kernels")
# These say where the weights go, or how to save memory on the way. Each rank reads its shards to its own device anyway.
_NEEDLESS = (
    *("device_map", "max_memory", "offload_folder", "offload_buffers", "offload_state_dict", "low_cpu_mem_usage"),
    *("disable_mmap", "weights_only", "tqdm_class", "_fast_init", "initialize"),
)
_REFUSED = (
    *("quantization_config", "load_in_4bit", "load_in_8bit", "gguf_file", "state_dict", "adapter_kwargs"),
    *("distributed_config", "device_mesh", "tp_plan", "tp_size", "use_kernels", "kernel_config", "fusion_config"),
)


class Arguments:
    """One call's arguments. What is left in `overrides` is for the config, or else for the model's constructor."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.overrides = rest = dict(given)

        def take(names: Iterable[str]) -> dict[str, Any]:
            return {name: value for name in names if (value := rest.pop(name, None)) is not None}

        take(_NEEDLESS)
        if refused := [name for name, value in take(_REFUSED).items() if value]:
            raise TwinshardError(
                f"twinshard.from_pretrained does not take {refused[0]}. Leave it out, or load the model with "
                "transformers and pass it to twinshard.shard."
            )
        self.shard, self.hub, self.constructor = take(SHARD_OPTIONS), take(_HUB), take(_CONSTRUCTOR)
        self.files = take(("variant", "use_safetensors"))
        self.code = {"trust_remote_code": False, **take(("trust_remote_code", "code_revision"))}
        self.key_mapping, self.generation_config = rest.pop("key_mapping", None), rest.pop("generation_config", None)
        self.ignore_mismatched_sizes = rest.pop("ignore_mismatched_sizes", False)
        self.output_loading_info = rest.pop("output_loading_info", False)
        dtype = next(iter(take(("dtype", "torch_dtype")).values()), "auto")
        self.dtype: Any = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
        if self.dtype != "auto" and not isinstance(self.dtype, torch.dtype):
            raise TwinshardError(f"dtype={dtype!r} is not a dtype. Pass one such as torch.bfloat16, or 'auto'.")
