"""Writing to a cache. One process writes at a time, and readers never wait for it."""

import logging
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import numpy as np

from svcr import defaults
from svcr.cache import health
from svcr.cache.arrays import ModelArrays
from svcr.cache.schema import ROWS_PER_CHUNK, ModelInfo, get_format_version
from svcr.cache.store import MANIFEST_FILE, Cache, Split, select_model
from svcr.data.splits import SplitName
from svcr.errors import SvcrError, format_list
from svcr.files import (
    TEMPORARY_SUFFIX,
    CorruptFileError,
    check_output_path,
    check_stale_lock,
    open_atomic_writer,
    write_atomically,
    write_with_checksum,
)

LOCK_FILE = "svcr-cache.lock"
log = logging.getLogger(__name__)


@contextmanager
def open_cache_writer(root: str | Path) -> Iterator["CacheWriter"]:
    """Open or create the cache at `root` and hold its lock, waiting for any other writer to finish."""
    root = Path(root)
    root.mkdir(parents=True, exist_ok=True)
    check_output_path(root, "It is not a cache. Pass a new or empty directory as --cache.", _is_cache_or_empty)
    lock = filelock.FileLock(root / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        check_stale_lock(root / LOCK_FILE)
        log.info("Waiting for the process that holds %s to finish writing", root / LOCK_FILE)
        lock.acquire()
    try:
        writer = CacheWriter(root)
        writer.remove_orphan_files()
        yield writer
    finally:
        lock.release()


def _is_cache_or_empty(directory: Path) -> bool:
    names = {path.name for path in directory.iterdir()}
    return not names or MANIFEST_FILE in names or LOCK_FILE in names or any(directory.glob("models/*/records"))


class CacheWriter(health.RecoveredCache):
    """A writable cache, from `open_cache_writer`.

    Each file is written before the file that refers to it, so readers never see incomplete data.
    """

    def remove_orphan_files(self) -> None:
        """Delete a killed writer's temporary files, and restore the manifest and each model.json from each other."""
        for temporary_path in self.root.rglob(f"*{TEMPORARY_SUFFIX}"):
            temporary_path.unlink()
        for fingerprint, info in self.manifest.descriptions.items():
            if fingerprint in self.manifest.models and not self.find_model(fingerprint):
                log.info("Restoring the description of %s", info.label)
                write_with_checksum(self.get_model_directory(fingerprint) / "model.json", info.model_dump(mode="json"))
        self._save_manifest()
        self._restore_zarr_metadata(health.build_group_metadata(self.root))

    def _save_manifest(self) -> None:
        valid_models = filter(None, map(self.find_model, self.manifest.models))
        self.manifest.descriptions = {model.info.fingerprint: model.info for model in valid_models}
        self.manifest.format_version = get_format_version(self.manifest.descriptions.values())
        write_with_checksum(self.root / MANIFEST_FILE, self.manifest.model_dump(mode="json"))

    def _restore_zarr_metadata(self, expected: dict[Path, bytes]) -> None:
        for path, content in health.find_stale_metadata(expected).items():
            write_atomically(path, content)

    def put_splits(self, files: Iterable[bytes]) -> None:
        """Store Parquet files from `encode_split`, replacing any split of the same name."""
        for content in files:
            split = Split.parse(content)
            name = split.info.name
            with suppress(CorruptFileError):
                if name in self.manifest.splits and not self.read_split(name).has_same_rows(split):
                    log.info("%s has changed since it was cached: replacing its table", name)
            write_atomically(self.get_split_path(split.digest), content)
            self.manifest.splits[name] = split.digest
        self.save_splits()

    def save_splits(self) -> None:
        """Write the manifest, and then delete the tables that it no longer lists."""
        self._save_manifest()
        for digest in set(self.list_stored_tables()) - set(self.manifest.splits.values()):
            self.get_split_path(digest).unlink()

    def put_models(self, infos: Sequence[ModelInfo]) -> None:
        """Store model descriptions with a single manifest write, so that readers see all of the models or none."""
        for info in infos:
            write_with_checksum(self.get_model_directory(info.fingerprint) / "model.json", info.model_dump(mode="json"))
            self._models.pop(info.fingerprint, None)
            self.drop_corrupt_chunks(self.get_model(info.fingerprint))  # chunks can remain after model.json is lost
            if info.fingerprint not in self.manifest.models:
                self.manifest.models.append(info.fingerprint)
        self._save_manifest()

    def put_weights(self, info: ModelInfo, copiers: Mapping[str, Callable[[Path], object]]) -> None:
        """Store a model's weight files that are missing or corrupt in the cache.

        Args:
            info: The model.
            copiers: By file digest, a function that writes that file to a path. A file without one is skipped.
        """
        for path, digest in health.find_corrupt_weights(self.get_model_directory(info.fingerprint), info).items():
            if digest in copiers:
                with open_atomic_writer(path) as temporary_path:
                    copiers[digest](temporary_path)

    def repair_models(self, models: Sequence[ModelArrays], images: Sequence[str], split_names: Collection[str]) -> None:
        """Drop corrupt chunks before an extraction, so that it computes their rows again.

        Chunks that only other splits use are not verified, so a small split is cheap to add to a large cache.

        Args:
            models: A detector, followed by any of its experts.
            images: The image digests of the splits to extract.
            split_names: The names of those splits.
        """
        self.drop_corrupt_chunks(models[0], array_names=["boxes"])  # the experts' keys are computed from the boxes
        other_images = [
            image
            for name, digest in self.manifest.splits.items()
            if name not in split_names and not health.find_corrupt_files(self.read_split_bytes, digest)
            for image in self.read_split(name, boxes=False).table["image"].unique().tolist()
        ]
        for model, rows, other_rows in zip(
            models, self.locate_rows(models, images), self.locate_rows(models, other_images), strict=True
        ):
            self.drop_corrupt_chunks(model, np.setdiff1d(other_rows // ROWS_PER_CHUNK, rows // ROWS_PER_CHUNK).tolist())

    def drop_corrupt_chunks(
        self, model: ModelArrays, unread: Iterable[int] = (), array_names: Sequence[str] = ()
    ) -> None:
        """Delete corrupt chunks and chunks without a valid record, and update the Zarr metadata to match.

        Args:
            model: The model to verify.
            unread: Indices of chunks to keep without verifying them.
            array_names: The arrays to verify. If empty, all are verified.
        """
        chunk_indices = sorted(set(model.records) - set(unread))
        corrupt_chunks = health.find_corrupt_chunks(model, chunk_indices, array_names or model.info.arrays)
        for chunk_index, errors in corrupt_chunks.items():
            log.info("%s Its images now count as missing.", errors[0])
            model.drop_chunk(chunk_index)
        for path in health.find_unrecorded_files(model):
            path.unlink()
        self._restore_zarr_metadata(model.build_zarr_metadata())

    def remove_models(self, fingerprints: Sequence[str]) -> None:
        """Remove models from the manifest, and then delete their directories."""
        self.manifest.models = [fingerprint for fingerprint in self.manifest.models if fingerprint not in fingerprints]
        self._save_manifest()
        for directory in filter(Path.exists, map(self.get_model_directory, fingerprints)):
            shutil.rmtree(directory)


def remove_model(model: str, cache: str | Path = defaults.CACHE_DIRECTORY) -> list[str]:
    """Delete a model from a cache, with a detector's experts and any text tower that no remaining `vlm` uses.

    Args:
        model: The model's name, source or fingerprint.
        cache: The cache directory.

    Returns:
        The labels of the deleted models.
    """
    Cache(cache)  # raises if there is no cache, whereas `open_cache_writer` would create one
    with open_cache_writer(cache) as store:
        valid_models = list(filter(None, map(store.find_model, store.manifest.models)))
        infos = [arrays.info for arrays in valid_models]
        # A model with a corrupt model.json has no name, so its fingerprint is its label.
        labels = {fingerprint: fingerprint for fingerprint in store.manifest.models}
        labels |= {info.fingerprint: info.label for info in infos}
        if model in labels:
            selected = model
        elif model and any(info.matches_name(model) for info in infos):
            selected = select_model(valid_models, model, "model", "`svcr cache remove`").info.fingerprint
        else:
            raise SvcrError(f"{cache} has no model {model!r}. Choose from:\n{format_list(list(labels.values()))}")
        to_remove = [selected, *(info.fingerprint for info in infos if info.detector == selected)]
        required_towers = {info.phrases for info in infos if info.fingerprint not in to_remove}
        orphan_towers = {info.phrases for info in infos if info.fingerprint in to_remove} - required_towers
        to_remove += [fingerprint for fingerprint in labels if fingerprint in orphan_towers]
        store.remove_models(to_remove)
        return [labels[fingerprint] for fingerprint in to_remove]


def remove_split(split: str, cache: str | Path = defaults.CACHE_DIRECTORY) -> list[str]:
    """Delete a split's table, and return a list with its name. The rows of its images stay in the cache for reuse."""
    name = str(SplitName.parse(split))
    if name not in (available := Cache(cache).list_split_names()):
        raise SvcrError(f"{cache} has no split {name}. Choose from:\n{format_list(available)}")
    with open_cache_writer(cache) as store:
        store.manifest.splits.pop(name, None)
        store.save_splits()
    return [name]
