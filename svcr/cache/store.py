"""Reading a cache: its splits and its models, and selecting a model by name."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from svcr.cache.arrays import ModelArrays, compute_expert_keys, compute_phrase_keys
from svcr.cache.schema import FORMAT_VERSION, Manifest, ModelInfo, Sources, SplitInfo
from svcr.data.image_inspection import ImageFile
from svcr.data.sentences import BOX_COLUMNS
from svcr.data.splits import SplitName
from svcr.errors import SvcrError, format_list
from svcr.files import (
    CorruptFileError,
    get_directory_size,
    hash_json,
    read_required_file,
    read_with_checksum,
    require_format,
)

MANIFEST_FILE = "svcr-cache.json"
IMAGE_INDEX_FILE = "seen-files.json"


@dataclass
class Split:
    """The annotation table of one cached split."""

    info: SplitInfo
    digest: str  # SHA-256 of the Parquet file
    table: pd.DataFrame  # one row per sentence: ref, image, path, width, height, text, and BOX or NaN
    sources: Sources | None = None
    other_targets: pd.DataFrame | None = None  # sentences removed from `table` for having several targets or none

    @cached_property
    def training_digest(self) -> str:
        """A digest of the columns that training reads, which exclude boxes and paths."""
        return hash_json(self.table[["ref", "image", "text"]].to_dict("list"))

    @cached_property
    def scoring_digest(self) -> str:
        """A digest of the columns that scoring reads, which exclude paths."""
        return hash_json(self.table[["image", "text", *BOX_COLUMNS]].to_dict("list"))

    def get_training_digest(self, use_boxes: bool) -> str:
        """Return `training_digest`, extended to cover the true boxes if `use_boxes`."""
        return hash_json([self.training_digest, self.scoring_digest]) if use_boxes else self.training_digest

    def has_same_rows(self, other: "Split") -> bool:
        """Return whether both splits have the same metadata and rows, ignoring file locations."""
        table, other_table = (split.table.drop(columns=["path", "origin"], errors="ignore") for split in (self, other))
        return self.info == other.info and table.equals(other_table)

    @property
    def missing_box_mask(self) -> pd.Series:
        """A boolean mask of the sentences that have one target but no true box."""
        return self.table["x1"].isna() & (self.table.get("targets", 1) == 1)

    def select_scorable(self) -> "Split":
        """Return the split with only its single-target sentences in `table`, and the rest in `other_targets`.

        Raises:
            SvcrError: A single-target sentence has no true box, or no sentence has a single target.
        """
        if boxless_count := int(self.missing_box_mask.sum()):
            raise SvcrError(
                f"{boxless_count:,} of the {len(self.table):,} sentences of {self.info.name} have no true box, so it "
                "can't be scored. Give it the columns x1,y1,x2,y2 or bbox, or predict its boxes with `svcr label`."
            )
        table = self.table.dropna(subset=BOX_COLUMNS).reset_index(drop=True)
        if table.empty:
            raise SvcrError(f"No sentence of {self.info.name} has exactly one target, so it can't be scored.")
        return replace(self, table=table, other_targets=self.table[self.table["x1"].isna()])

    @classmethod
    def parse(cls, content: bytes, boxes: bool = True) -> Self:
        """Decode the Parquet file `content`. With `boxes=False`, the columns of true boxes are skipped."""
        file = pq.ParquetFile(pa.BufferReader(content))
        columns = [
            column for column in file.schema_arrow.names if boxes or column not in [*BOX_COLUMNS, "target_boxes"]
        ]
        info = SplitInfo.model_validate_json(file.schema_arrow.metadata[b"svcr"])
        sources = file.schema_arrow.metadata.get(b"svcr-sources")
        table = file.read(columns).to_pandas()
        if "origin" not in table:  # the row's position in its annotation file; early caches lack this column
            table["origin"] = "sentence " + pd.RangeIndex(1, len(table) + 1).astype(str)
        return cls(info, hashlib.sha256(content).hexdigest(), table, sources and Sources.model_validate_json(sources))


def encode_split(info: SplitInfo, frame: pd.DataFrame, sources: Sources | None = None) -> bytes:
    """Return the content of a split's Parquet file, which `Split.parse` decodes."""
    table = pa.Table.from_pandas(frame, preserve_index=False)
    metadata = {"svcr": info.model_dump_json()}
    if sources:
        metadata["svcr-sources"] = sources.model_dump_json()
    sink = pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata(metadata), sink)
    return sink.getvalue().to_pybytes()


class Cache:
    """A snapshot of a cache directory. Reading takes no lock and writes nothing."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.manifest = self._read_manifest()
        self._models: dict[str, ModelArrays] = {}

    def _read_manifest(self) -> Manifest:
        if not (self.root / MANIFEST_FILE).exists() and not any(self.root.glob("models/*/records")):
            raise SvcrError(f"There is no cache at {self.root}. Run `svcr extract`, or pass its directory as --cache.")
        content = read_with_checksum(self.root / MANIFEST_FILE)
        require_format(self.root, "cache", content["format_version"], FORMAT_VERSION)
        return Manifest(**content)

    def read_image_index(self) -> dict[str, ImageFile]:
        """Return the image files of earlier extractions, by path. They only save time, so corruption is ignored."""
        try:
            return {path: ImageFile(*file) for path, file in read_with_checksum(self.root / IMAGE_INDEX_FILE).items()}
        except CorruptFileError:
            return {}

    def compute_size(self) -> int:
        """Return the total size of the cache's files, in bytes."""
        return get_directory_size(self.root)

    def list_split_names(self, training: bool | None = None) -> list[str]:
        """Return the names of the training splits (True), the other splits (False), or all splits (None)."""
        return [name for name in self.manifest.splits if training in (None, SplitName.parse(name).is_training)]

    def get_split_path(self, digest: str) -> Path:
        """Return the path of the Parquet file whose SHA-256 is `digest`."""
        return self.root / "splits" / f"{digest}.parquet"

    def read_split(self, name: str, boxes: bool = True) -> Split:
        """Read the split `name`, such as `refcoco/val`. With `boxes=False`, the true boxes are not decoded."""
        name = str(SplitName.parse(name))
        if name not in self.manifest.splits:
            available = ", ".join(self.manifest.splits) or "none"
            raise SvcrError(f"{self.root} has no split {name}; it has {available}. Run `svcr extract --split {name}`.")
        return Split.parse(self.read_split_bytes(self.manifest.splits[name]), boxes)

    def read_split_bytes(self, digest: str) -> bytes:
        """Return the content of a split's Parquet file, verified against `digest`."""
        content = read_required_file(self.get_split_path(digest))
        if hashlib.sha256(content).hexdigest() != digest:
            raise CorruptFileError(self.get_split_path(digest), "fails its checksum")
        return content

    def get_model_directory(self, fingerprint: str) -> Path:
        """Return the directory of a model's description, arrays and stored weights."""
        return self.root / "models" / fingerprint

    def get_model(self, fingerprint: str) -> ModelArrays:
        """Return a model's arrays. Raises CorruptFileError if its model.json is missing or corrupt."""
        if fingerprint not in self._models:
            directory = self.get_model_directory(fingerprint)
            info = ModelInfo(**read_with_checksum(directory / "model.json"))
            if info.fingerprint != fingerprint:
                raise CorruptFileError(directory / "model.json", "describes another model")
            self._models[fingerprint] = ModelArrays(directory, info)
        return self._models[fingerprint]

    def find_model(self, fingerprint: str) -> ModelArrays | None:
        """Return a model's arrays, or None if it is not in the manifest or its model.json is missing or corrupt."""
        try:
            return self.get_model(fingerprint) if fingerprint in self.manifest.models else None
        except CorruptFileError:
            return None

    def list_models(self) -> list[ModelArrays]:
        """Return every detector, expert and text tower, in manifest order."""
        return [self.get_model(fingerprint) for fingerprint in self.manifest.models]

    def list_detectors(self) -> list[ModelArrays]:
        """Return the detectors, in manifest order."""
        return [model for model in self.list_models() if model.info.is_detector]

    def list_experts(self, detector: ModelArrays) -> list[ModelArrays]:
        """Return the experts that pooled the boxes of `detector`."""
        return [model for model in self.list_models() if model.info.detector == detector.info.fingerprint]

    def locate_rows(self, models: Sequence[ModelArrays], images: Sequence[str]) -> list[np.ndarray]:
        """Find the row of each image in each model.

        Args:
            models: A detector, followed by any of its experts.
            images: Image digests.

        Returns:
            For each model, (len(images),) row indices, with -1 for a missing image.
        """
        detector, *experts = models
        detector_rows = detector.find_rows(images)
        keys = [""] * len(images)
        cached_indices = np.flatnonzero(detector_rows >= 0) if experts else np.zeros(0, int)
        cached_images = [images[index] for index in cached_indices.tolist()]
        boxes = detector.read_rows("boxes", detector_rows[cached_indices])
        for index, key in zip(cached_indices, compute_expert_keys(cached_images, boxes), strict=True):
            keys[index] = key
        return [detector_rows, *(expert.find_rows(keys) for expert in experts)]

    def require_rows(self, models: Sequence[ModelArrays], images: Sequence[str]) -> list[np.ndarray]:
        """Return `locate_rows(models, images)`. Raises SvcrError if any model lacks any image."""
        rows_by_model = self.locate_rows(models, images)
        for model, rows in zip(models, rows_by_model, strict=True):
            if missing_count := int((rows < 0).sum()):
                raise SvcrError(
                    f"{self.root} lacks {model.info.label} for {missing_count:,} of {len(images):,} images: its "
                    "extraction is unfinished, was for other splits, or has lost a file. "
                    "Run `svcr extract` for these splits with that model."
                )
        return rows_by_model

    def read_phrase_embeddings(self, vlm: ModelInfo, phrases: Sequence[str]) -> dict[str, np.ndarray]:
        """Return each array of the text tower of `vlm`, with one row per phrase. Raises SvcrError if one is missing."""
        tower = self.get_model(vlm.phrases) if vlm.phrases in self.manifest.models else None
        rows = tower.find_rows(compute_phrase_keys(phrases)) if tower else np.full(len(phrases), -1)
        if tower is None or (rows < 0).any():
            raise SvcrError(
                f"{self.root} lacks {vlm.label} for {int((rows < 0).sum()):,} of {len(phrases):,} phrases: its "
                "extraction is unfinished, was for other splits, or has lost a file. "
                "Run `svcr extract` for these splits with that model."
            )
        return {name: tower.read_rows(name, rows) for name in tower.info.arrays}


def select_model(models: Sequence[ModelArrays], name: str | None, role: str, option: str) -> ModelArrays:
    """Return the only model that matches `name`.

    Args:
        models: The candidates.
        name: A value for `ModelInfo.matches_name`. None matches every model.
        role: What error messages call the model, such as "detector".
        option: The option that error messages suggest, such as "--set detector=NAME".

    Raises:
        SvcrError: No model matches, or more than one does.
    """
    matches = [model for model in models if name is None or model.info.matches_name(name)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        labels = [f"{model.info.label} {model.info.options}" for model in matches]
        raise SvcrError(
            f"More than one {role} matches. Choose by name or fingerprint with {option}:\n{format_list(labels)}"
        )
    available = ", ".join(model.info.label for model in models) or "none"
    raise SvcrError(f"The cache has no {role} {name or ''}; it has {available}. Add it with `svcr extract`.")
