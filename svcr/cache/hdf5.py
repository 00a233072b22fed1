"""`svcr cache export` and `import`: a whole cache as one HDF5 file. docs/extract.md describes the format."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel, TypeAdapter

from svcr import defaults
from svcr.cache import health
from svcr.cache.arrays import ModelArrays
from svcr.cache.schema import FORMAT_VERSION, ROWS_PER_CHUNK, ArrayName, Digest, ModelInfo, get_format_version
from svcr.cache.store import Cache, Split
from svcr.cache.writer import CacheWriter, open_cache_writer
from svcr.data.sentences import BOX_COLUMNS
from svcr.data.splits import SplitName
from svcr.errors import SvcrError
from svcr.files import CorruptFileError, check_output_path, open_atomic_writer, remove_temporary_files, require_format
from svcr.progress import track_progress

if TYPE_CHECKING:
    from h5py import Dataset, File

FORMAT_NAME = "svcr-cache"
KEY_DTYPE = "S32"
BLOCK_BYTES = 2**22
REQUIRED_COLUMNS = {"ref", "image", "path", "width", "height", "text", *BOX_COLUMNS}

# From version 1.10, HDF5 checksums its internal metadata.
HDF5_VERSIONS = ("v110", "v110")


class ExportedModel(BaseModel):
    """A model's entry in the `ArchiveIndex`: its description, row count and checksums."""

    info: ModelInfo
    rows: int
    keys_sha256: Digest
    arrays_sha256: dict[ArrayName, Digest]


class ArchiveIndex(BaseModel):
    """The `contents` dataset, which has the checksum of every other dataset."""

    splits: dict[str, Digest]
    models: list[ExportedModel]


def import_h5py() -> ModuleType:
    """Return the h5py module, which is optional. Raises SvcrError if it is not installed."""
    try:
        import h5py
    except ModuleNotFoundError:
        raise SvcrError(
            "`svcr cache export` and `import` need h5py, which svcr installs only on Python 3.14: it had no wheel "
            "for 3.15 when this version was released. Run `pip install h5py`, which without a wheel needs a compiler "
            "and HDF5's headers, or install svcr on Python 3.14. To move a cache, you can also copy its directory."
        ) from None
    return h5py


def read_blocks(dataset: "Dataset") -> Iterator[np.ndarray]:
    """Read `dataset` in consecutive slices of about BLOCK_BYTES each."""
    rows_per_block = max(1, BLOCK_BYTES * len(dataset) // max(1, dataset.nbytes))
    return (dataset[start : start + rows_per_block] for start in range(0, len(dataset), rows_per_block))


@contextmanager
def open_verified_archive(path: Path) -> Iterator["Archive"]:
    """Open an exported file and verify all of its checksums. Raises SvcrError if it is missing or invalid."""
    h5py = import_h5py()
    if not path.is_file():
        raise SvcrError(f"There is no file {path}. Pass a file that `svcr cache export` wrote.")
    with _translate_read_errors(path):
        file = h5py.File(path, "r")
    with file:
        with _translate_read_errors(path):
            archive = Archive(file)
        yield archive


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, KeyError, TypeError, ValueError) as error:
        raise SvcrError(
            f"{path} is corrupt, or is not from `svcr cache export`: {' '.join(str(error).split())[:300]}\n"
            "Nothing was imported. Copy or export it again."
        ) from None


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


class Archive:
    """An exported HDF5 file. The constructor verifies its structure and every checksum."""

    def __init__(self, file: "File") -> None:
        h5py = import_h5py()
        self.file = file
        has_format_name = np.array_equal(file.attrs.get("format"), FORMAT_NAME.encode())
        _require(has_format_name, f"its format attribute is not {FORMAT_NAME!r}")
        require_format(file.filename, "export", int(file.attrs["format_version"]), FORMAT_VERSION)
        link_name = file.visititems_links(lambda name, link: None if isinstance(link, h5py.HardLink) else name)
        _require(link_name is None, f"{link_name} is a link")
        index_dataset = self._verify_dataset("contents", bytes(file.attrs["contents_sha256"]).decode())
        self.index = ArchiveIndex.model_validate_json(index_dataset[:].tobytes())
        for name, digest in self.index.splits.items():
            self._verify_split(name, digest)
        for model in self.index.models:
            self._verify_model(model)

    def read_split_bytes(self, digest: str) -> bytes:
        """Return the content of the Parquet file whose SHA-256 is `digest`."""
        return self.file[f"splits/{digest}"][:].tobytes()

    def read_row_batches(self, model: ExportedModel) -> Iterator[tuple[list[str], dict[str, np.ndarray]]]:
        """Yield a model's keys and its rows by array name, in batches of CHUNK_IMAGES rows."""
        group = self.file[f"models/{model.info.fingerprint}"]
        arrays = {name: group[f"arrays/{name}"] for name in model.info.arrays}
        for start in range(0, model.rows, ROWS_PER_CHUNK):
            batch = slice(start, start + ROWS_PER_CHUNK)
            yield group["keys"][batch].astype(str).tolist(), {name: rows[batch] for name, rows in arrays.items()}

    def copy_weights(self, digest: str, target: Path) -> None:
        """Write the weight file whose SHA-256 is `digest` to `target`."""
        with target.open("wb") as file:
            file.writelines(block.data for block in read_blocks(self.file[f"weights/{digest}"]))

    def _verify_dataset(
        self, name: str, sha256: str, dtype: str = "uint8", shape: tuple[int, ...] | None = None
    ) -> "Dataset":
        dataset = self.file[name]
        _require(isinstance(dataset, import_h5py().Dataset), f"{name} is not a dataset")
        _require(
            not (dataset.external or dataset.is_virtual or dataset.chunks)
            and dataset.nbytes <= self.file.id.get_filesize(),
            f"{name} is not stored contiguously inside the file",
        )
        _require(
            dataset.dtype == dtype and dataset.shape == (shape or (dataset.size,)),
            f"{name} has the wrong shape or type",
        )
        hasher = hashlib.sha256()
        for block in read_blocks(dataset):
            hasher.update(block.data)
        _require(hasher.hexdigest() == sha256, f"{name} fails its checksum")
        return dataset

    def _verify_split(self, name: str, digest: str) -> None:
        self._verify_dataset(f"splits/{digest}", digest)
        split = Split.parse(self.read_split_bytes(digest))
        _require(
            split.info.name == name == str(SplitName.parse(name)) and set(split.table) >= REQUIRED_COLUMNS,
            f"splits/{digest} is not the table of {name}",
        )

    def _verify_model(self, model: ExportedModel) -> None:
        info = model.info
        group = f"models/{info.fingerprint}"
        detectors = [other.info.fingerprint for other in self.index.models if "boxes" in other.info.arrays]
        _require(info.of_phrases or (info.detector or info.fingerprint) in detectors, f"{info.label} has no boxes")
        keys = self._verify_dataset(f"{group}/keys", model.keys_sha256, KEY_DTYPE, (model.rows,))
        TypeAdapter(list[Digest]).validate_python(keys[:].astype(str).tolist())
        for name, spec in info.arrays.items():
            shape = (model.rows, *spec.shape)
            self._verify_dataset(f"{group}/arrays/{name}", model.arrays_sha256[name], spec.dtype, shape)
        for digest in info.weights.values():
            self._verify_dataset(f"weights/{digest}", digest)


def export_cache(file: str | Path, cache: str | Path = defaults.CACHE_DIRECTORY) -> None:
    """Write a cache's tables, arrays and stored weights to a new HDF5 file.

    Raises:
        SvcrError: `file` already exists, or the cache is missing or corrupt.
    """
    h5py = import_h5py()
    file = Path(file)
    store = Cache(cache)
    check_output_path(file, "Export to a new file.")
    remove_temporary_files(file)
    # h5py writes through a Python file object, so that a full disk raises a plain OSError.
    with (
        open_atomic_writer(file) as temporary_path,
        temporary_path.open("w+b") as stream,
        h5py.File(stream, "w", libver=HDF5_VERSIONS) as archive,
    ):
        for digest in store.manifest.splits.values():
            archive[f"splits/{digest}"] = np.frombuffer(store.read_split_bytes(digest), np.uint8)
        models = store.list_models()
        exported_models = [
            _export_model(model, archive) for model in track_progress(models, "Exporting", len(models), "model")
        ]
        index = ArchiveIndex(splits=store.manifest.splits, models=exported_models).model_dump_json().encode()
        archive["contents"] = np.frombuffer(index, np.uint8)
        archive.attrs["contents_sha256"] = np.bytes_(hashlib.sha256(index).hexdigest())
        archive.attrs["format"] = np.bytes_(FORMAT_NAME)
        archive.attrs["format_version"] = get_format_version(model.info for model in exported_models)


def _export_model(model: ModelArrays, archive: "File") -> ExportedModel:
    for error in health.find_missing_chunks(model):
        raise error
    for path in health.find_corrupt_weights(model.directory, model.info):
        raise CorruptFileError(path, "is missing or altered")
    group = archive.create_group(f"models/{model.info.fingerprint}")
    keys = np.array([key for record in model.records.values() for key in record.keys], KEY_DTYPE)
    group["keys"] = keys
    checksums = {}
    for name, spec in model.info.arrays.items():
        dataset = group.create_dataset(f"arrays/{name}", (len(keys), *spec.shape), spec.dtype)
        hasher = hashlib.sha256()
        start = 0
        for chunk_index, record in model.records.items():
            rows = model.read_chunk(name, chunk_index)[: len(record.keys)]
            dataset[start : start + len(rows)] = rows
            hasher.update(rows.data)
            start += len(rows)
        checksums[name] = hasher.hexdigest()
    for name, digest in model.info.weights.items():
        if f"weights/{digest}" not in archive:
            _export_file(model.directory / "weights" / name, archive, f"weights/{digest}")
    return ExportedModel(
        info=model.info,
        rows=len(keys),
        keys_sha256=hashlib.sha256(keys.data).hexdigest(),
        arrays_sha256=checksums,
    )


def _export_file(path: Path, archive: "File", name: str) -> None:
    dataset = archive.create_dataset(name, (path.stat().st_size,), np.uint8)
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            dataset[file.tell() - len(block) : file.tell()] = np.frombuffer(block, np.uint8)


def import_cache(file: str | Path, cache: str | Path = defaults.CACHE_DIRECTORY) -> None:
    """Merge an exported file into a new or existing cache. Valid rows that the cache already has are kept.

    Raises:
        SvcrError: `file` is missing or invalid, or the cache has a different split of the same name.
    """
    with open_verified_archive(Path(file)) as archive, open_cache_writer(cache) as store:
        table_digests = [
            digest
            for name, digest in archive.index.splits.items()
            if _should_import_split(store, name, archive, digest)
        ]
        new_infos = []
        for model in archive.index.models:
            existing = store.find_model(model.info.fingerprint)
            if existing is None:
                new_infos.append(model.info)
            else:
                store.drop_corrupt_chunks(existing)
            copiers = {digest: partial(archive.copy_weights, digest) for digest in model.info.weights.values()}
            store.put_weights(existing.info if existing else model.info, copiers)
        store.put_models(new_infos)
        for model in track_progress(archive.index.models, "Importing", len(archive.index.models), "model"):
            arrays = store.get_model(model.info.fingerprint)
            for keys, values in archive.read_row_batches(model):
                arrays.add_rows(keys, values)
            arrays.fill_chunk_gaps()
        store.put_splits(map(archive.read_split_bytes, table_digests))


def _should_import_split(store: CacheWriter, name: str, archive: Archive, digest: str) -> bool:
    """Return whether to store the archive's table. Raises SvcrError if it would replace different annotations."""
    if store.manifest.splits.get(name, digest) == digest:
        return True
    if store.read_split(name).has_same_rows(Split.parse(archive.read_split_bytes(digest))):
        return False
    raise SvcrError(
        f"{store.root} already has a split {name} with different annotations or images, so nothing was imported. "
        "Import into a new directory with --cache."
    )
