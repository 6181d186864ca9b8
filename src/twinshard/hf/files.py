"""The weight files of a Hugging Face model, read a slice at a time and written a tensor at a time."""

import json
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import safe_open
from transformers.utils import cached_file

from twinshard.checkpoint.boxes import Box
from twinshard.checkpoint.ranks import as_bytes
from twinshard.errors import TwinshardError

WEIGHTS, PICKLED_WEIGHTS = "model.safetensors", "pytorch_model.bin"
INDEX = f"{WEIGHTS}.index.json"

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_BLOCK_NUMEL = 1 << 22


def find_file(name: str, filename: str, hub: dict[str, Any]) -> str | None:
    """Return the local path of a file of a folder or a hub model, or None if it has no such file.

    `hub` has transformers' arguments for downloads, such as `revision`.
    """
    return cached_file(name, filename, **hub, _raise_exceptions_for_missing_entries=False)


class WeightFiles:
    """An index of the tensors in a model's files, with their shapes and dtypes in `meta`. It keeps no file open."""

    def __init__(self, name: str, hub: dict[str, Any], variant: str = "", use_safetensors: bool | None = None) -> None:
        self.meta: dict[str, torch.Tensor] = {}
        self._paths: dict[str, str] = {}
        formats = [each for each in (WEIGHTS, PICKLED_WEIGHTS) if use_safetensors in (None, each == WEIGHTS)]
        for path in _find_weights(name, hub, formats, variant):
            try:
                found = _list_tensors(path)
            except Exception as error:  # each format has its own kinds
                raise TwinshardError(f"{path!r} cannot be read ({error}). Download or copy it again.") from error
            self.meta.update(found)
            self._paths.update(dict.fromkeys(found, path))

    @property
    def main_dtype(self) -> torch.dtype:
        """The floating-point dtype of most of the elements."""
        counts = Counter({torch.float32: 0})
        for tensor in self.meta.values():
            counts[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
        return counts.most_common(1)[0][0]

    def read(self, key: str, box: Box | None = None) -> torch.Tensor:
        """Return a tensor or a box of it, mapped from its file.

        The file is mapped afresh each time, because pages that were read count as this process's
        memory for as long as the mapping lives.
        """
        path, slices = self._paths[key], box.slices if box else ()
        if not path.endswith(".safetensors"):
            return _map_pickle(path)[key][slices]
        with safe_open(path, framework="pt") as file:
            return file.get_slice(key)[slices] if slices else file.get_tensor(key)


def _find_weights(name: str, hub: dict[str, Any], formats: list[str], variant: str) -> list[str]:
    def varied(filename: str) -> str:
        stem, _, suffix = filename.rpartition(".")
        return f"{stem}.{variant}.{suffix}" if variant else filename

    for filename in formats:
        if path := find_file(name, varied(filename), hub):
            return [path]
        if index := find_file(name, varied(f"{filename}.index.json"), hub):
            parts = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
            paths = {part: find_file(name, part, hub) for part in parts}
            if missing := [part for part, path in paths.items() if path is None]:
                raise TwinshardError(f"its index names {missing[0]!r}, which is missing. Download or copy it again.")
            return [path for path in paths.values() if path]
    raise TwinshardError(
        f"it has no {varied(formats[0])}. For new weights, build it on the meta device and call twinshard.shard."
    )


def _map_pickle(path: str) -> dict[str, torch.Tensor]:
    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)


def _list_tensors(path: str) -> dict[str, torch.Tensor]:
    if not path.endswith(".safetensors"):
        return {key: tensor.to("meta") for key, tensor in _map_pickle(path).items()}
    with safe_open(path, framework="pt") as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (it is not a dict)
        return {
            key: torch.empty(part.get_shape(), dtype=_DTYPES[part.get_dtype()], device="meta")
            for key, part in slices.items()
        }


def write_weights(
    directory: Path,
    meta: dict[str, torch.Tensor],
    tensors: Iterable[tuple[str, torch.Tensor]],
    *,
    max_file_bytes: float,
) -> None:
    """Write `tensors`, which may come in any order, with the dtypes that `meta` gives them.

    safetensors' own writer needs a whole file's tensors at once. The format is a JSON header and then raw bytes,
    so with the headers written first, one tensor in memory is enough.
    """
    files = _split(meta, max_file_bytes)
    places: dict[str, tuple[BinaryIO, int]] = {}
    with ExitStack() as stack:
        for name, contents in files.items():
            file: BinaryIO = stack.enter_context(open(directory / name, "wb"))
            places.update({key: (file, offset) for key, offset in _write_header(file, contents).items()})
        for key, tensor in tensors:
            file, offset = places.pop(key)
            assert tensor.shape == meta[key].shape, key
            file.seek(offset)
            file.writelines(_blocks(tensor, meta[key].dtype))
            del tensor  # Otherwise it would stay in memory while the next one is fetched.
    assert not places, f"nothing was written for {sorted(places)}"
    if len(files) > 1:
        weight_map = {key: name for name, contents in files.items() for key in contents}
        sizes = {"total_size": sum(tensor.nbytes for tensor in meta.values())}
        (directory / INDEX).write_text(json.dumps({"metadata": sizes, "weight_map": weight_map}, indent=2))


def _blocks(tensor: torch.Tensor, dtype: torch.dtype) -> Iterator[memoryview]:
    for block in tensor.reshape(-1).split(_BLOCK_NUMEL) if tensor.numel() else ():
        yield as_bytes(block.to(dtype).contiguous()).numpy().data


def _split(meta: dict[str, torch.Tensor], max_file_bytes: float) -> dict[str, dict[str, torch.Tensor]]:
    parts: list[dict[str, torch.Tensor]] = [{}]
    size_bytes = 0
    for key, tensor in meta.items():
        if parts[-1] and size_bytes + tensor.nbytes > max_file_bytes:
            parts.append({})
            size_bytes = 0
        parts[-1][key] = tensor
        size_bytes += tensor.nbytes
    if len(parts) == 1:
        return {WEIGHTS: parts[0]}
    return {f"model-{number:05}-of-{len(parts):05}.safetensors": part for number, part in enumerate(parts, 1)}


def _write_header(file: BinaryIO, meta: dict[str, torch.Tensor]) -> dict[str, int]:
    """Return where in the file each tensor belongs."""
    header, starts, end = {}, {}, 0
    for key, tensor in sorted(meta.items(), key=lambda item: -item[1].itemsize):  # wide types first: all stay aligned
        starts[key], end = end, end + tensor.nbytes
        header[key] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [starts[key], end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    return {key: 8 + len(text) + start for key, start in starts.items()}
