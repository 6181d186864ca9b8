"""Writes one rank's data file, and commits all ranks' files as a checkpoint.

A save never touches a file of the previous one. Its data files have new names, and renaming
`.metadata` into place switches from the old checkpoint to the new.

Two jobs may save into one folder, and cluster file systems may have no locks. So a save creates its *draft* of
`.metadata` before any data, and can commit only by renaming that file. Deleting a draft thus cancels its save for good.
"""

import contextlib
import os
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType

from twinshard._torch import checkpoint_record_place, local_part
from twinshard.checkpoint.boxes import Box, covers_once, is_first_holder
from twinshard.checkpoint.metadata import METADATA_NAME, encode_metadata, new_checksum
from twinshard.checkpoint.state import as_data, serialize
from twinshard.errors import TwinshardError

_BLOCK_BYTES = 1 << 19
_MAX_HEADER_BYTES = 1 << 12
_WRITEBACK_BYTES = 1 << 24


@dataclass
class DataFile:
    """The table of contents of one rank's data file. Rank 0 gathers these, and makes `.metadata` from them."""

    name: str
    plan: SavePlan
    size_bytes: int = 0
    places: dict[MetadataIndex, tuple[int, int]] = field(default_factory=dict)  # offset and length
    checksums: dict[int, str] = field(default_factory=dict)  # by offset
    elements: dict[int, int] = field(default_factory=dict)  # by offset, where in the file a tensor's raw bytes start
    packed: set[str] = field(default_factory=set)  # keys of tensor subclasses, which cannot be cut up


class RankWriter:
    """Holds the records that this rank saves, until `write` has run once.

    Without `snapshot` it borrows the live shards. With it, it owns a copy in host memory that training cannot change.
    """

    def __init__(self, state: dict[str, Any], extra: object, *, rank: int, snapshot: bool) -> None:
        planner = DefaultSavePlanner(flatten_sharded_tensors=False)
        planner.set_up_planner(state)
        plan, values = planner.create_local_plan(), planner.state_dict
        items = [item for item in plan.items if _writes(item, values[item.index.fqn], rank)]
        items.append(WriteItem(MetadataIndex(f"extra.{rank}"), WriteItemType.BYTE_IO))
        values = {**values, f"extra.{rank}": extra}
        paths = {**plan.planner_data, f"extra.{rank}": ("extra", str(rank))}
        plan = SavePlan(items, planner_data={item.index.fqn: paths[item.index.fqn] for item in items})
        self.data_file = DataFile(f"rank-{rank}-{secrets.token_hex(6)}.distcp", plan)
        self._records: dict[object, tuple[torch.Tensor | bytes, list[MetadataIndex]]] = {}
        for item in items:
            self._add(item, values[item.index.fqn], snapshot)

    def _add(self, item: WriteItem, value: Any, snapshot: bool) -> None:
        key = item.index.fqn
        if item.type == WriteItemType.BYTE_IO:
            name = "extra" if key.startswith("extra.") else key
            self._records[key] = serialize(as_data(value, name)), [item.index]
        elif type(tensor := local_part(value)) is not torch.Tensor:
            self.data_file.packed.add(key)
            self._records[key] = serialize(tensor) if snapshot else tensor, [item.index]
        else:
            memory = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            if memory not in self._records:  # Tied weights share one record.
                self._records[memory] = _on_host(tensor, copy=True) if snapshot else tensor, []
            self._records[memory][1].append(item.index)

    def write(self, directory: Path) -> DataFile:
        """Write the data file and sync it, letting go of each record as it is written."""
        data_file = self.data_file
        try:
            with open(directory / data_file.name, "xb") as file:
                sink = _ChecksummedFile(file)
                for name in list(self._records):
                    contents, indexes = self._records.pop(name)
                    offset = data_file.size_bytes
                    data_file.checksums[offset] = sink.write_record(contents)
                    if sink.elements_start is not None:
                        data_file.elements[offset] = sink.elements_start
                    data_file.size_bytes = file.tell()
                    data_file.places.update(dict.fromkeys(indexes, (offset, data_file.size_bytes - offset)))
                sync(file)
        finally:
            self._records.clear()
        return data_file


def _writes(item: WriteItem, value: object, rank: int) -> bool:
    if item.tensor_data is not None and 0 in item.tensor_data.chunk.sizes:
        return rank == 0 and 0 in item.tensor_data.size  # An empty tensor needs an entry, unlike an empty shard.
    return is_first_holder(value, rank)


def _on_host(tensor: torch.Tensor, *, copy: bool) -> torch.Tensor:
    if type(tensor) is not torch.Tensor:
        return tensor
    # torch.save writes the whole storage of a view.
    copy = copy or tensor.untyped_storage().nbytes() != tensor.nbytes or not tensor.is_contiguous()
    return tensor.resolve_conj().resolve_neg().to("cpu", copy=copy, memory_format=torch.contiguous_format)


class _ChecksummedFile:
    """Wraps an open file for `torch.save`, and checksums each record as it passes through."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._checksum, self._num_dirty_bytes = file, new_checksum(), 0
        self._error: OSError | None = None
        self._elements_bytes: int | None = None
        self.elements_start: int | None = None

    def write_record(self, contents: torch.Tensor | bytes) -> str:
        """Append one record, and return its checksum."""
        self._checksum.reset()
        # torch.save hands over a tensor's elements in one call. Those of a large one cannot be taken for a header.
        is_large = type(contents) is torch.Tensor and contents.nbytes > _MAX_HEADER_BYTES
        self._elements_bytes, self.elements_start = contents.nbytes if is_large else None, None  # type: ignore[union-attr]
        if isinstance(contents, bytes):
            self.write(contents)
        else:
            torch.save(_on_host(contents, copy=False), self)  # type: ignore[arg-type]
        if self._error is not None:
            raise self._error
        return self._checksum.hexdigest()

    def write(self, data: Any) -> int:
        view = memoryview(data)
        try:
            if len(view) == self._elements_bytes:
                self.elements_start = self._file.tell()
            for start in range(0, 0 if self._error else len(view), _BLOCK_BYTES):
                self._write_block(view[start : start + _BLOCK_BYTES])
        except OSError as error:  # If this were raised inside torch.save, it would come out as "unexpected pos".
            self._error = error.with_traceback(None)  # The traceback holds a view of torch's memory.
        return len(view)

    def _write_block(self, block: memoryview) -> None:
        self._checksum.update(block)
        self._num_dirty_bytes += self._file.write(block)
        if self._num_dirty_bytes >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # Linux starts writing dirty pages at this hint and keeps them, so the disk works while we write on.
            start = self._file.tell() - self._num_dirty_bytes
            os.posix_fadvise(self._file.fileno(), start, self._num_dirty_bytes, os.POSIX_FADV_DONTNEED)
            self._num_dirty_bytes = 0

    def flush(self) -> None:
        """Do nothing: the file is synced once, at its end."""


def new_draft(directory: Path) -> Path:
    """Begin a save. No rank may write its data file before this."""
    (draft := directory / f"{METADATA_NAME}.{secrets.token_hex(6)}.tmp").touch(exist_ok=False)
    return draft


def commit(draft: Path, data_files: list[DataFile], description: dict[str, Any] | None) -> None:
    """Make the ranks' files the directory's checkpoint, and delete the one that it held."""
    directory, metadata = draft.parent, draft.with_name(METADATA_NAME)
    try:
        _check_files(directory, data_files)
        with open(draft, "r+b") as file:
            file.write(_encode(data_files, description))
            sync(file)
        sync_path(directory)
        os.replace(draft, metadata)
    except Exception:
        is_cancelled = not draft.exists()
        # Over NFS, a rename can succeed and still report an error.
        if metadata.is_file() and data_files[0].name.encode() in metadata.read_bytes():
            raise
        remove([draft, *(directory / data_file.name for data_file in data_files)])
        if is_cancelled:
            raise TwinshardError("another job has saved there meanwhile. Give each job its own folder.") from None
        raise
    sync_path(directory)  # The rename must be on disk before the old files are deleted.
    sync_path(directory.parent)
    _remove_unused(directory)


def _remove_unused(directory: Path) -> None:
    """The order matters: once the drafts are gone, no file that was listed before can become part of a checkpoint."""
    found = list(directory.glob("*.distcp"))
    with contextlib.suppress(OSError):  # If a draft stays, so must the data. The next save tries again.
        for draft in directory.glob(f"{METADATA_NAME}*.tmp"):
            draft.unlink(missing_ok=True)
        index = (directory / METADATA_NAME).read_bytes()
        remove([path for path in found if path.name.encode() not in index])


def _check_files(directory: Path, data_files: list[DataFile]) -> None:
    for rank, data_file in enumerate(data_files):
        path = directory / data_file.name
        if not path.is_file() or path.stat().st_size != data_file.size_bytes:
            raise TwinshardError(
                f"rank 0 does not see the file that rank {rank} wrote. "
                "Give every rank the same folder, on a file system that they all share."
            )


def _index(plans: list[SavePlan]) -> Metadata:
    """What the stock planner makes. Its check of the shards compares all pairs of them where a matrix is wide."""
    # Copies of a mesh, as beside tensor parallelism, write the same shards. Those count once.
    items = {item.index: item for plan in plans for item in plan.items}
    _, index = create_default_global_save_plan([SavePlan(list(items.values()))], rewrite_index_hints=False)
    for key, entry in index.state_dict_metadata.items():
        if isinstance(entry, TensorStorageMetadata) and not covers_once(entry.size, [*map(Box.of_chunk, entry.chunks)]):
            raise TwinshardError(
                f"the ranks' shards of {key!r} overlap or leave a gap. Save the same model on every rank."
            )
    index.planner_data = {key: path for plan in plans for key, path in plan.planner_data.items()}
    return index


def _encode(data_files: list[DataFile], description: dict[str, Any] | None) -> bytes:
    index = _index([data_file.plan for data_file in data_files])
    index.storage_data = {
        item: checkpoint_record_place(data_file.name, offset, length)
        for data_file in data_files
        for item, (offset, length) in data_file.places.items()
    }
    manifest = {
        "world_size": len(data_files),
        "files": {
            data_file.name: {
                "size_bytes": data_file.size_bytes,
                "xxh3": data_file.checksums,
                "elements": data_file.elements,
            }
            for data_file in data_files
        },
        "packed": sorted(set().union(*(data_file.packed for data_file in data_files))),
        "pretrained": description,
    }
    return encode_metadata(index, manifest)


def refuse_url(directory: str | os.PathLike[str]) -> None:
    """Raise rather than make a local folder called "s3:", which would go with the machine."""
    if "://" in os.fspath(directory):
        raise TwinshardError("that is a URL. Write to a mounted file system, and upload from there.")


def sync(file: BinaryIO) -> None:
    """Return once the file's contents would survive a power cut."""
    file.flush()
    os.fsync(file.fileno())


def sync_path(path: Path) -> None:
    """Do the same for a closed file, or for the names in a directory."""
    # Some file systems cannot sync a directory, and a parent may not be readable.
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(paths: Iterable[Path]) -> None:
    """Delete files that nothing refers to. One that stays does no harm, and the next save tries again."""
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
