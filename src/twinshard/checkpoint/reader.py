"""Reads parts of a checkpoint's entries, in one process, without running code from it.

An entry is a named tensor or value. A record is one `torch.save` archive inside a data file:
it holds a whole value, or one box of a tensor.
"""

import ctypes
import hashlib
import io
import math
import os
import pickle
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

from twinshard.checkpoint.boxes import Box
from twinshard.checkpoint.metadata import METADATA_NAME, damaged, decode_metadata, is_checkpoint, new_checksum
from twinshard.errors import TwinshardError

_BLOCK_BYTES = 1 << 18
_NUM_VERIFIERS = 4


@dataclass(frozen=True)
class Record:
    """Where one `torch.save` archive lies in a data file, and which box of a tensor it holds, if any."""

    key: str
    file: str
    offset: int
    length: int
    box: Box | None


@dataclass(frozen=True)
class SavedValue:
    """One entry of a checkpoint, without its data. `shape` and `dtype` are None unless it is a tensor."""

    key: str
    shape: torch.Size | None
    dtype: torch.dtype | None


class Reader:
    """An open checkpoint. It owns file descriptors until its `with` block ends. `verify` records before reading."""

    def __init__(self, directory: Path) -> None:
        if not is_checkpoint(directory):
            raise TwinshardError(
                f"it is not a checkpoint: there is no {METADATA_NAME} in it. Either no save into it was completed, "
                "or the hidden file was left out of a copy. For Hugging Face weights, use from_pretrained."
            )
        contents = (directory / METADATA_NAME).read_bytes()
        self.directory = directory
        self.identity = hashlib.sha256(contents).digest()
        self.index, self.manifest = decode_metadata(contents)
        self.tree = self._build_tree()
        self._packed = set(self.manifest["packed"]) if self.manifest else set()
        self._overlaps: dict[object, dict[Box, int]] = {}
        self._descriptors: dict[str, int] = {}
        self._verified: set[tuple[str, int]] = set()

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *error: object) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _build_tree(self) -> dict[Any, Any]:
        """Nest the entries as they were saved. A list comes out as a dict with integer keys."""
        tree: dict[Any, Any] = {}
        for key, about in self.index.state_dict_metadata.items():
            *parents, leaf = (self.index.planner_data or {}).get(key, (key,))
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            if isinstance(about, TensorStorageMetadata):
                node[leaf] = SavedValue(key, about.size, about.properties.dtype)
            else:
                node[leaf] = SavedValue(key, None, None)
        return tree

    def check_sizes(self) -> None:
        """Raise if a data file is missing or cut short, whether or not its records are needed."""
        for name, about in (self.manifest or {}).get("files", {}).items():
            size_bytes = self._path(name).stat().st_size
            if size_bytes != about["size_bytes"]:
                raise damaged(f"{name!r} has {size_bytes} bytes instead of {about['size_bytes']}")

    def records(self, entry: SavedValue, box: Box | None = None) -> list[Record]:
        """Return the records that hold `box` of an entry, or all of it."""
        about = self.index.state_dict_metadata[entry.key]
        if not isinstance(about, TensorStorageMetadata):
            return [self._record(entry.key, None)]
        box = box or Box.whole(about.size)
        layout = (tuple((chunk.offsets, chunk.sizes) for chunk in about.chunks), box)
        if layout not in self._overlaps:  # This is slow with hundreds of ranks, and most tensors share a layout.
            parts = map(Box.of_chunk, about.chunks)
            self._overlaps[layout] = {part: numel for part in parts if (numel := (part & box).numel)}
        overlaps = self._overlaps[layout]
        if sum(overlaps.values()) != box.numel:
            raise damaged(f"a part of {entry.key!r} was never saved")
        return [self._record(entry.key, part) for part in overlaps]

    def is_packed(self, entry: SavedValue) -> bool:
        """Tell whether an entry is a tensor subclass, such as quantised optimizer state."""
        return entry.key in self._packed

    def records_to_restore(self, entry: SavedValue, box: Box | None) -> list[Record]:
        """Like `records`, but raise if that would cut up a packed entry."""
        records = self.records(entry, box)
        if self.is_packed(entry) and box and any(r.box != box for r in records):
            raise TwinshardError(
                f"{entry.key!r} is quantised shard by shard, so it loads only on the number of ranks that saved it. "
                "Resume on those, or load without the optimizer."
            )
        return records

    def same_records(self, first: SavedValue, second: SavedValue) -> bool:
        """Tell whether two entries were one tied weight."""
        places = [[(record.file, record.offset) for record in self.records(entry)] for entry in (first, second)]
        return places[0] == places[1]

    def _record(self, key: str, box: Box | None) -> Record:
        place = self.index.storage_data[MetadataIndex(key, None if box is None else box.offsets)]
        if getattr(place, "transform_descriptors", None):
            raise TwinshardError("the checkpoint is compressed by a torch extension. Save it without `_extensions`.")
        return Record(key, place.relative_path, place.offset, place.length, box)

    def _path(self, name: str) -> Path:
        if Path(name).name != name or not (self.directory / name).is_file():
            raise damaged(f"the data file {name!r} is not in its folder")
        return self.directory / name

    def _open(self, record: Record) -> "_FileRange":
        # Files stay open, so that what is read is what was verified, even if another job saves over it.
        if record.file not in self._descriptors:
            self._descriptors[record.file] = os.open(self._path(record.file), os.O_RDONLY)
        return _FileRange(self._descriptors[record.file], record.offset, record.length)

    def verify(self, records: Iterable[Record]) -> None:
        """Raise unless the records are as they were written."""
        fresh = {(record.file, record.offset): record for record in records}
        jobs = [(fresh[place], self._open(fresh[place])) for place in sorted(fresh.keys() - self._verified)]
        num_threads = min(_NUM_VERIFIERS, torch.get_num_threads() + 1)
        if len(jobs) < num_threads:
            self._verify_each(jobs)
        else:
            with ThreadPoolExecutor(num_threads) as threads:
                list(threads.map(self._verify_each, [jobs[first::num_threads] for first in range(num_threads)]))
        self._verified.update(fresh)

    def _verify_each(self, jobs: list[tuple[Record, "_FileRange"]]) -> None:
        for record, stream in jobs:
            if self.manifest is not None:
                intact = stream.checksum() == self.manifest["files"][record.file]["xxh3"][str(record.offset)]
            elif intact := _archive_is_intact(stream):
                self.load(record)  # A stock checkpoint may hold anything, so load it before the model changes.
            if not intact:
                raise damaged(f"{record.key!r} in {record.file!r} fails its checksum")

    def load(self, record: Record) -> Any:
        """Return what one record holds, on the host."""
        try:
            value = torch.load(self._open(record), map_location="cpu", weights_only=True)  # type: ignore[arg-type]
        except pickle.UnpicklingError as error:
            raise NeedsCodeError(
                f"{record.key!r} holds an object that only its own code can rebuild, and loading a checkpoint runs "
                "no code from it. If you trust its class, allow it with torch.serialization.add_safe_globals."
            ) from error
        if record.box is not None and getattr(value, "shape", None) != record.box.sizes:
            raise damaged(f"{record.key!r} does not have the shape that {METADATA_NAME} gives it")
        return value

    def read_into(self, entry: SavedValue, box: Box, out: torch.Tensor) -> None:
        """Fill `out` with a box of a tensor, holding one record in memory at a time."""
        for record in self.records(entry, box):
            assert record.box is not None
            common = record.box & box
            target, part = out[common.within(box).slices], common.within(record.box)
            start = self.manifest and self.manifest["files"][record.file]["elements"].get(str(record.offset))
            if start and entry.dtype is not None and part.sizes[1:] == record.box.sizes[1:]:
                skipped_bytes = part.offsets[0] * math.prod(part.sizes[1:]) * entry.dtype.itemsize
                self._read_rows(record, start - record.offset + skipped_bytes, entry.dtype, target)
            else:
                target.copy_(self.load(record)[part.slices])

    def _read_rows(self, record: Record, position: int, dtype: torch.dtype, target: torch.Tensor) -> None:
        """Read raw elements, straight into `target` if it is plain host memory."""
        is_plain = type(target) is torch.Tensor and target.is_cpu and target.is_contiguous() and target.dtype == dtype
        rows = target if is_plain else torch.empty(target.shape, dtype=dtype, device="cpu")
        stream = self._open(record)
        stream.seek(position)
        if stream.readinto((ctypes.c_char * rows.nbytes).from_address(rows.data_ptr())) != rows.nbytes:
            raise damaged(f"{record.key!r} in {record.file!r} is cut short")
        if not is_plain:
            target.copy_(rows)

    def read(self, entry: SavedValue, box: Box | None = None) -> Any:
        """Return a value, a whole tensor or a box of one, on the host."""
        records = self.records(entry, box)
        if entry.shape is None:
            return self.load(records[0])
        box = box or Box.whole(entry.shape)
        if [record.box for record in records] == [box]:
            return self.load(records[0])
        out = torch.empty(box.sizes, dtype=entry.dtype, device="cpu")
        self.read_into(entry, box, out)
        return out

    def read_verified(self, entry: SavedValue) -> Any:
        """Verify and read a whole entry."""
        self.verify(self.records(entry))
        return self.read(entry)


class NeedsCodeError(TwinshardError):
    """A record holds more than data."""


def _archive_is_intact(stream: "_FileRange") -> bool:
    """Check the CRCs that `torch.save` writes and `torch.load` ignores."""
    try:
        with zipfile.ZipFile(stream) as archive:
            return archive.testzip() is None
    except Exception:  # A broken archive raises almost anything.
        return False


class _FileRange(io.RawIOBase):
    """A stretch of an open file, as a file of its own. Threads may share the descriptor."""

    def __init__(self, descriptor: int, start: int, length: int) -> None:
        self._descriptor, self._start, self._length, self._position = descriptor, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._length)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._length - self._position, 0)]
        done = 0
        # One call reads at most 2 GiB.
        while done < len(view) and (count := os.preadv(self._descriptor, [view[done:]], self._start + self._position)):
            done += count
            self._position += count
        return done

    def checksum(self) -> str:
        checksum, block = new_checksum(), memoryview(bytearray(min(_BLOCK_BYTES, self._length)))
        while count := self.readinto(block):
            checksum.update(block[:count])
        return checksum.hexdigest()
