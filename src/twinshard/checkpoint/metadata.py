"""The `.metadata` file: torch's pickled index of a checkpoint, followed by our manifest.

It names every other file and holds every checksum, so replacing it commits a save in one step.
Stock readers stop at the end of the pickle and never see the manifest.
"""

import hashlib
import io
import json
import os
import pickle
import re
import struct
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import xxhash
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta

from twinshard.errors import TwinshardError

FORMAT_VERSION = 1
METADATA_NAME = ".metadata"
_MAGIC = b"TWINSHRD"
_FOOTER = struct.Struct("<Q32s8s")  # the manifest's length, the SHA-256 of pickle and manifest, the magic
_WRITER = "twinshard"

# The checksum of a record. CRC-32 alone would take nearly as long as a stock load from the page cache.
new_checksum = xxhash.xxh3_64

# Unpickling may call these with any arguments, so only classes that hold data and run no code belong here.
_ALLOWED = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "collections": {"OrderedDict"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def is_checkpoint(directory: str | os.PathLike[str]) -> bool:
    """Tell whether a save into `directory` has ever completed. `load` checks its contents."""
    return Path(directory, METADATA_NAME).is_file()


def find_checkpoints(
    folder: Path, prefix: str = "step-", is_complete: Callable[[Path], bool] = is_checkpoint
) -> dict[int, Path]:
    """Return the complete checkpoints named `prefix` and a step number, by step. The latest comes last."""
    matches = {path: re.fullmatch(r"\d+", path.name.removeprefix(prefix)) for path in folder.glob(f"{prefix}*")}
    return dict(sorted((int(step[0]), path) for path, step in matches.items() if step and is_complete(path)))


def damaged(what: str) -> TwinshardError:
    """Return the error for a checkpoint that is not as it was written."""
    return TwinshardError(f"the checkpoint is damaged: {what}. Copy it again, or load an earlier one.")


def encode_metadata(index: Metadata, manifest: dict[str, Any]) -> bytes:
    """Return the contents of `.metadata`."""
    index.version = "1.0.0"  # torch's format version, as opposed to ours
    index.storage_meta = StorageMeta(modules=[_WRITER])
    text = json.dumps({"version": FORMAT_VERSION, **manifest}).encode()
    body = pickle.dumps(index, protocol=4) + text
    return body + _FOOTER.pack(len(text), hashlib.sha256(body).digest(), _MAGIC)


def decode_metadata(contents: bytes) -> tuple[Metadata, dict[str, Any] | None]:
    """Return the index and the manifest. A checkpoint written by stock torch has no manifest."""
    manifest = _decode_manifest(contents) if contents.endswith(_MAGIC) else None
    try:
        index = _IndexUnpickler(io.BytesIO(contents)).load()
        ours = index.storage_meta is not None and _WRITER in getattr(index.storage_meta, "modules", ())
    except TwinshardError:
        raise
    except Exception as error:  # A broken pickle raises almost anything.
        raise damaged(f"{METADATA_NAME} cannot be parsed ({error!r})") from error
    if ours and manifest is None:  # A cut-off file must not pass for a stock one, which has no checksums.
        raise damaged(f"the end of {METADATA_NAME} is missing or altered")
    return index, manifest


def _decode_manifest(contents: bytes) -> dict[str, Any]:
    body, footer = contents[: -_FOOTER.size], contents[-_FOOTER.size :].rjust(_FOOTER.size)
    length, digest, _ = _FOOTER.unpack(footer)
    if hashlib.sha256(body).digest() != digest:
        raise damaged(f"{METADATA_NAME} fails its checksum")
    try:
        manifest = json.loads(body[-length:])
    except ValueError as error:
        raise damaged(f"the manifest in {METADATA_NAME} cannot be parsed") from error
    if manifest["version"] != FORMAT_VERSION:
        raise TwinshardError(
            f"the checkpoint has format version {manifest['version']!r}, and this twinshard reads version "
            f"{FORMAT_VERSION}. Upgrade twinshard."
        )
    return manifest


class _IndexUnpickler(pickle.Unpickler):
    """Reads the index, and refuses every class that an index does not need."""

    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED.get(module, ()) or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            return PurePosixPath
        raise TwinshardError(
            f"{METADATA_NAME} asks to run {module + '.' + name!r}, and loading a checkpoint runs no code from it. "
            "It is damaged, or was not written by twinshard or by torch's FileSystemWriter."
        )
