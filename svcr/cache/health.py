"""Detecting corrupt and missing cache files. `svcr cache verify` reports them, and extraction repairs them."""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from svcr import defaults
from svcr.cache.arrays import READER_THREAD_COUNT, ZARR_GROUP_METADATA, ModelArrays
from svcr.cache.schema import ROWS_PER_CHUNK, Manifest, ModelInfo
from svcr.cache.store import IMAGE_INDEX_FILE, MANIFEST_FILE, Cache, Split
from svcr.files import CorruptFileError, hash_file, read_with_checksum
from svcr.progress import track_progress

HEX_DIGIT_GLOB = "[0-9a-f]"
OPTIONAL_ZARR_FIELDS = ("attributes", "dimension_names", "storage_transformers")


def find_corrupt_files(read: Callable[..., object], *arguments: object) -> list[CorruptFileError]:
    """Call `read(*arguments)`, and return a list with the CorruptFileError that it raises, if any."""
    try:
        read(*arguments)
    except CorruptFileError as error:
        return [error.with_traceback(None)]
    return []


class RecoveredCache(Cache):
    """A cache that rebuilds a missing or corrupt manifest in memory, from its tables and model directories."""

    def _read_manifest(self) -> Manifest:
        if (self.root / MANIFEST_FILE).exists():
            with suppress(CorruptFileError):
                return super()._read_manifest()
        valid_digests = [
            digest for digest in self.list_stored_tables() if not find_corrupt_files(self.read_split_bytes, digest)
        ]
        return Manifest(
            splits={Split.parse(self.read_split_bytes(digest)).info.name: digest for digest in valid_digests},
            models=sorted(path.name for path in self.root.glob(f"models/{HEX_DIGIT_GLOB * 16}")),
        )

    def list_stored_tables(self) -> list[str]:
        """Return the digests of all tables on disk, oldest first, whether or not the manifest lists them."""
        paths = self.root.glob(f"splits/{HEX_DIGIT_GLOB * 64}.parquet")
        return [path.stem for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns)]


def find_corrupt_chunks(
    model: ModelArrays, chunk_indices: Iterable[int], array_names: Iterable[str]
) -> dict[int, list[CorruptFileError]]:
    """Verify these chunks of these arrays, and return the errors of each corrupt chunk by its index."""

    def verify_chunk(chunk_index: int) -> list[CorruptFileError]:
        return [error for name in array_names for error in find_corrupt_files(model.read_chunk, name, chunk_index)]

    chunk_indices = list(chunk_indices)
    with ThreadPoolExecutor(READER_THREAD_COUNT) as executor:
        results = zip(chunk_indices, executor.map(verify_chunk, chunk_indices), strict=True)
        return {chunk_index: errors for chunk_index, errors in results if errors}


def _parse_zarr_metadata(content: bytes) -> dict[str, Any]:
    """Parse a zarr.json and drop its empty optional fields, which differ between Zarr versions."""
    return {key: value for key, value in json.loads(content).items() if value or key not in OPTIONAL_ZARR_FIELDS}


def _read_zarr_metadata(path: Path) -> dict[str, Any]:
    try:
        return _parse_zarr_metadata(path.read_bytes())
    except (FileNotFoundError, ValueError, AttributeError):
        return {}


def find_stale_metadata(expected: dict[Path, bytes]) -> dict[Path, bytes]:
    """Return the entries of `expected` whose zarr.json is missing or has different values on disk."""
    return {
        path: content
        for path, content in expected.items()
        if _read_zarr_metadata(path) != _parse_zarr_metadata(content)
    }


def build_group_metadata(root: Path) -> dict[Path, bytes]:
    """Return the expected content, by path, of the zarr.json files of `root` and its models directory."""
    return {directory / "zarr.json": ZARR_GROUP_METADATA.encode() for directory in (root, root / "models")}


def find_corrupt_weights(model_directory: Path, info: ModelInfo) -> dict[Path, str]:
    """Return the expected digest, by path, of each stored weight file that is missing or corrupt."""
    digests = {model_directory / "weights" / name: digest for name, digest in info.weights.items()}
    return {path: digest for path, digest in digests.items() if not path.exists() or hash_file(path) != digest}


def find_unrecorded_files(model: ModelArrays) -> dict[Path, int]:
    """Return the chunk index, by path, of each corrupt record and of each chunk file without a valid record."""
    indices = {path: path.stem for path in (model.directory / "records").glob("*.json")}
    for array_name in model.info.arrays:
        indices |= {path: path.name.split(".")[1] for path in (model.directory / array_name).glob("c.*.0")}
    return {
        path: int(index) for path, index in indices.items() if index.isdecimal() and int(index) not in model.records
    }


def find_missing_chunks(model: ModelArrays) -> Iterator[CorruptFileError]:
    """Yield errors for each chunk that has no valid record: one for the record, and one for each missing chunk file.

    Chunk indices are consecutive and the Zarr shapes give their count, so even a fully deleted chunk is detected.
    """
    chunk_count = model.chunk_count
    for array_name in model.info.arrays:
        with suppress(KeyError, IndexError, TypeError):  # `find_stale_metadata` reports corrupt metadata
            row_count = _read_zarr_metadata(model.directory / array_name / "zarr.json")["shape"][0]
            chunk_count = max(chunk_count, int(row_count // ROWS_PER_CHUNK))
    for chunk_index in sorted({*range(chunk_count), *find_unrecorded_files(model).values()} - set(model.records)):
        yield CorruptFileError(model.get_record_path(chunk_index), "is missing or fails its checksum")
        paths = [model.get_chunk_path(array_name, chunk_index) for array_name in model.info.arrays]
        yield from (CorruptFileError(path, "is missing") for path in paths if not path.exists())


def _verify_model(model: ModelArrays) -> Iterator[CorruptFileError]:
    for errors in find_corrupt_chunks(model, model.records, model.info.arrays).values():
        yield from errors
    yield from find_missing_chunks(model)
    for path in [*find_stale_metadata(model.build_zarr_metadata()), *find_corrupt_weights(model.directory, model.info)]:
        yield CorruptFileError(path, "is missing or altered")


def verify_cache(cache: str | Path = defaults.CACHE_DIRECTORY) -> list[CorruptFileError]:
    """Read every file of a cache, and return an error for each one that is missing or corrupt."""
    return find_corrupt_files(Cache, cache) + _verify_contents(RecoveredCache(cache))


def _verify_contents(cache: RecoveredCache) -> list[CorruptFileError]:
    errors = [
        CorruptFileError(path, "is missing or altered")
        for path in find_stale_metadata(build_group_metadata(cache.root))
    ]
    if (cache.root / IMAGE_INDEX_FILE).exists():  # optional: it only saves time, and an imported cache has none
        errors += find_corrupt_files(read_with_checksum, cache.root / IMAGE_INDEX_FILE)
    for digest in sorted({*cache.manifest.splits.values(), *cache.list_stored_tables()}):
        errors += find_corrupt_files(cache.read_split_bytes, digest)
    for fingerprint in track_progress(cache.manifest.models, "Verifying", len(cache.manifest.models), "model"):
        errors += find_corrupt_files(cache.get_model, fingerprint) or _verify_model(cache.get_model(fingerprint))
    return errors
