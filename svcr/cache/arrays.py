"""The arrays of one frozen model: append-only Zarr chunks, each with a record of its keys and checksums."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from io import FileIO
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from svcr.cache.schema import ROWS_PER_CHUNK, ChunkRecord, ModelInfo
from svcr.errors import SvcrError
from svcr.files import CorruptFileError, read_required_file, read_with_checksum, write_atomically, write_with_checksum

READER_THREAD_COUNT = 4
CRC32C_BYTES = 4  # Zarr appends the checksum to each chunk file
ZARR_GROUP_METADATA = json.dumps({"zarr_format": 3, "node_type": "group", "attributes": {}})


def compute_expert_keys(images: Sequence[str], boxes: Iterable[np.ndarray]) -> list[str]:
    """Return each image's row key in an expert's arrays, which also depends on the boxes that the expert pooled.

    Args:
        images: Image digests.
        boxes: For each image, the detector's (anchors, 4) float32 boxes.
    """
    return [
        hashlib.sha256(image.encode() + image_boxes.tobytes()).hexdigest()[:32]
        for image, image_boxes in zip(images, boxes, strict=True)
    ]


def compute_phrase_keys(phrases: Iterable[str]) -> list[str]:
    """Return each phrase's row key in a text tower's arrays."""
    return [hashlib.sha256(phrase.encode(errors="surrogatepass")).hexdigest()[:32] for phrase in phrases]


class ModelArrays:
    """The cached output of one frozen model, with one row per key.

    A detector's key is the image digest. Other keys come from `compute_expert_keys` or `compute_phrase_keys`.
    Zarr encodes the chunk files, but they are read without it, because Zarr returns zeros for a missing chunk.
    """

    def __init__(self, directory: Path, info: ModelInfo) -> None:
        self.directory = directory
        self.info = info

    @cached_property
    def records(self) -> dict[int, ChunkRecord]:
        """The records of complete chunks, sorted by chunk index. A chunk with a corrupt record is omitted."""
        records = {}
        for path in (self.directory / "records").glob("*.json"):
            try:
                record = ChunkRecord(**read_with_checksum(path))
            except CorruptFileError:
                continue
            if path == self.get_record_path(record.chunk):
                records[record.chunk] = record
        return dict(sorted(records.items()))

    @cached_property
    def _row_by_key(self) -> dict[str, int]:
        return {
            key: chunk_index * ROWS_PER_CHUNK + offset
            for chunk_index, record in self.records.items()
            for offset, key in enumerate(record.keys)
        }

    @cached_property
    def _free_chunk_indices(self) -> Iterator[int]:
        return (chunk_index for chunk_index in itertools.count() if chunk_index not in self.records)

    @property
    def chunk_count(self) -> int:
        """The length of the arrays in chunks: the highest recorded chunk index plus 1."""
        return next(reversed(self.records), -1) + 1

    def find_rows(self, keys: Sequence[str]) -> np.ndarray:
        """Return the row index of each key, or -1 for a key that is not stored."""
        return np.array([self._row_by_key.get(key, -1) for key in keys], dtype=np.int64)

    def get_record_path(self, chunk_index: int) -> Path:
        """Return the path of a chunk's `ChunkRecord`."""
        return self.directory / "records" / f"{chunk_index}.json"

    def get_chunk_path(self, array_name: str, chunk_index: int) -> Path:
        """Return the path of a chunk file, which Zarr names by its index along every axis."""
        trailing_indices = ".0" * len(self.info.arrays[array_name].shape)
        return self.directory / array_name / f"c.{chunk_index}{trailing_indices}"

    def read_chunk(self, array_name: str, chunk_index: int) -> np.ndarray:
        """Return one chunk as a read-only (CHUNK_IMAGES, anchors, ...) array, including its zero padding.

        Raises:
            CorruptFileError: The chunk file is missing, has the wrong size, or fails its checksum.
        """
        path = self.get_chunk_path(array_name, chunk_index)
        spec = self.info.arrays[array_name]
        shape = (ROWS_PER_CHUNK, *spec.shape)
        payload_bytes = int(np.prod(shape)) * np.dtype(spec.dtype).itemsize
        content = read_required_file(path)
        if len(content) != payload_bytes + CRC32C_BYTES:
            raise CorruptFileError(path, f"has {len(content):,} bytes instead of {payload_bytes + CRC32C_BYTES:,}")
        payload = np.frombuffer(content, np.uint8, payload_bytes)
        stored_checksum = int.from_bytes(content[payload_bytes:], "little")
        if not google_crc32c.value(payload) == stored_checksum == self.records[chunk_index].crc32c.get(array_name):
            raise CorruptFileError(path, "fails its checksum")
        return payload.view(spec.dtype).reshape(shape)

    def read_rows(self, array_name: str, rows: np.ndarray, anchor_count: int | None = None) -> np.ndarray:
        """Read rows of one array, verifying the checksum of every chunk that contains one.

        Args:
            array_name: A key of `info.arrays`.
            rows: Row indices from `find_rows`, none of them -1.
            anchor_count: How many leading anchors of each row to return. None returns all.

        Returns:
            A (len(rows), anchor_count, ...) array.
        """
        spec = self.info.arrays[array_name]
        values = np.empty((len(rows), anchor_count or spec.shape[0], *spec.shape[1:]), spec.dtype)
        order = np.argsort(rows)
        chunk_indices, starts = np.unique(rows[order] // ROWS_PER_CHUNK, return_index=True)

        def copy_from_chunk(chunk_index: int, output_indices: np.ndarray) -> None:
            chunk = self.read_chunk(array_name, chunk_index)
            values[output_indices] = chunk[rows[output_indices] % ROWS_PER_CHUNK, :anchor_count]

        with ThreadPoolExecutor(READER_THREAD_COUNT) as executor:
            list(executor.map(copy_from_chunk, chunk_indices.tolist(), np.split(order, starts[1:])))
        return values

    def add_rows(self, keys: Sequence[str], values: Mapping[str, np.ndarray]) -> None:
        """Store the rows whose keys are new. The caller must hold the cache's lock.

        Args:
            keys: One key per row.
            values: A (len(keys), anchors, ...) array for each name in `info.arrays`.
        """
        shapes = {name: rows.shape[1:] for name, rows in values.items()}
        expected_shapes = {name: spec.shape for name, spec in self.info.arrays.items()}
        if shapes != expected_shapes:
            raise SvcrError(
                f"{self.info.label} returned rows of shape {shapes}, but its cached rows have shape {expected_shapes}. "
                "If the model has changed, change the value that its identity() returns."
            )
        new_indices = np.flatnonzero(self.find_rows(keys) < 0)
        for start in range(0, len(new_indices), ROWS_PER_CHUNK):
            indices = new_indices[start : start + ROWS_PER_CHUNK]
            chunk_keys = [keys[index] for index in indices.tolist()]
            self._write_chunk(chunk_keys, {name: rows[indices] for name, rows in values.items()})

    def fill_chunk_gaps(self) -> None:
        """Write an empty chunk at each unused chunk index, so that a gap in the indices always means data loss."""
        while len(self.records) < self.chunk_count:
            self._write_chunk([], {name: np.zeros((0, *spec.shape)) for name, spec in self.info.arrays.items()})

    def _write_chunk(self, keys: Sequence[str], values: Mapping[str, np.ndarray]) -> None:
        """Write up to CHUNK_IMAGES rows at the lowest free chunk index, and then their record."""
        chunk_index = next(self._free_chunk_indices)
        chunk_count = max(chunk_index + 1, self.chunk_count)
        checksums = {}
        for array_name in self.info.arrays:
            files = self._encode_zarr_files(array_name, chunk_count, chunk_index, values[array_name])
            for file_name, content in files.items():
                write_atomically(self.directory / array_name / file_name, content)
            chunk_content = files[self.get_chunk_path(array_name, chunk_index).name]
            checksums[array_name] = int.from_bytes(chunk_content[-CRC32C_BYTES:], "little")
        record = ChunkRecord(chunk=chunk_index, keys=list(keys), crc32c=checksums)
        write_with_checksum(self.get_record_path(chunk_index), record.model_dump())
        self._row_by_key.update({key: chunk_index * ROWS_PER_CHUNK + offset for offset, key in enumerate(keys)})
        self.records[chunk_index] = record
        if chunk_index < chunk_count - 1:
            self.records = dict(sorted(self.records.items()))

    def drop_chunk(self, chunk_index: int) -> None:
        """Delete a chunk's record, so that its rows count as missing and its index can be reused."""
        self.get_record_path(chunk_index).unlink(missing_ok=True)
        for key in self.records[chunk_index].keys:
            self._row_by_key.pop(key, None)
        del self.records[chunk_index]
        vars(self).pop("_free_chunk_indices", None)

    def build_zarr_metadata(self) -> dict[Path, bytes]:
        """Return the expected content, by path, of the zarr.json files that Zarr needs to open these arrays."""
        files = {self.directory / "zarr.json": ZARR_GROUP_METADATA.encode()}
        for array_name in self.info.arrays:
            metadata = self._encode_zarr_files(array_name, self.chunk_count)["zarr.json"]
            files[self.directory / array_name / "zarr.json"] = bytes(metadata)
        return files

    def _encode_zarr_files(
        self, array_name: str, chunk_count: int, chunk_index: int = 0, values: np.ndarray | None = None
    ) -> dict[str, memoryview]:
        """Return, by file name, the metadata for `chunk_count` chunks and, if `values` is given, its chunk file."""
        import zarr  # only writers need it, and it is slow to import
        from zarr.codecs import Crc32cCodec

        spec = self.info.arrays[array_name]
        files: dict[str, Any] = {}
        array = zarr.create_array(
            files,
            shape=(chunk_count * ROWS_PER_CHUNK, *spec.shape),
            chunks=(ROWS_PER_CHUNK, *spec.shape),
            dtype=spec.dtype,
            compressors=Crc32cCodec(),
            chunk_key_encoding={"name": "default", "separator": "."},
            config={"write_empty_chunks": True},
        )
        if values is not None:
            array.blocks[chunk_index] = np.pad(values, [(0, ROWS_PER_CHUNK - len(values))] + [(0, 0)] * len(spec.shape))
        return {name: memoryview(content.as_numpy_array()) for name, content in files.items()}


class DiskRows:
    """Rows of one array that are read from disk on demand.

    The constructor verifies each chunk once. Chunks are uncompressed, so each later row is one small read.

    Args:
        model: The model that has the array.
        array_name: A key of `model.info.arrays`.
        rows: Row indices from `model.find_rows`, none of them -1.
        anchor_count: How many leading anchors of each row to read.
    """

    def __init__(self, model: ModelArrays, array_name: str, rows: np.ndarray, anchor_count: int) -> None:
        spec = model.info.arrays[array_name]
        self.rows = rows
        self.dtype = np.dtype(spec.dtype)
        self.shape = (anchor_count, *spec.shape[1:])
        self.row_bytes = int(np.prod(spec.shape)) * self.dtype.itemsize
        chunk_indices = np.unique(rows // ROWS_PER_CHUNK).tolist()
        self.chunk_paths = {index: model.get_chunk_path(array_name, index) for index in chunk_indices}

        def verify_chunk(chunk_index: int) -> tuple[int, int]:
            with _open_chunk_file(self.chunk_paths[chunk_index]) as file:
                version = _get_file_version(file)  # before the checksum, so that any later write is detected
            model.read_chunk(array_name, chunk_index)
            return version

        with ThreadPoolExecutor(READER_THREAD_COUNT) as executor:
            self.chunk_versions = dict(zip(chunk_indices, executor.map(verify_chunk, chunk_indices), strict=True))

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        """Read `rows[indices]` as a (len(indices), anchor_count, ...) array.

        Raises:
            CorruptFileError: A chunk file was deleted or modified after it was verified.
        """
        values = np.empty((len(indices), *self.shape), self.dtype)
        for buffer, row in zip(values, self.rows[indices].tolist(), strict=True):
            chunk_index, offset = divmod(row, ROWS_PER_CHUNK)
            with _open_chunk_file(self.chunk_paths[chunk_index]) as file:
                file.seek(offset * self.row_bytes)
                bytes_read = file.readinto(buffer.data)
                if bytes_read != buffer.nbytes or _get_file_version(file) != self.chunk_versions[chunk_index]:
                    raise CorruptFileError(self.chunk_paths[chunk_index], "changed while it was in use")
        return values


def _open_chunk_file(path: Path) -> FileIO:
    try:
        return FileIO(path)
    except FileNotFoundError:
        raise CorruptFileError(path, "is missing") from None


def _get_file_version(file: FileIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
