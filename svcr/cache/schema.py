"""The schemas of a cache's metadata files. docs/extract.md describes the format."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, StringConstraints

FORMAT_VERSION = 2
ROWS_PER_CHUNK = 32  # rows per chunk
MIN_FINGERPRINT_PREFIX_LENGTH = 6
COLOUR, VLM = "colour", "vlm"
CONFIG_FILE_PATTERN = r"(preprocessor_|tokenizer_)?config\.json|(tokenizer|special_tokens_map)\.json"
WEIGHT_FILE_PATTERN = r"(model.*\.safetensors|pytorch_model.*\.bin)(\.index\.json)?"


def is_model_file(name: str) -> bool:
    """Return whether a file in a model's directory is needed to run the model, unlike notes or optimizer state."""
    return bool(re.fullmatch(f"{CONFIG_FILE_PATTERN}|{WEIGHT_FILE_PATTERN}", name))


def _reject_reserved_name(array_name: str) -> str:
    if array_name in ("records", "weights"):
        raise ValueError("that name is reserved for a directory of the cache")
    return array_name


# These values become file names. The patterns prevent path traversal by an untrusted cache.
Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16,64}$")]
ArrayName = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]*$"), AfterValidator(_reject_reserved_name)]
RelativePath = Annotated[str, StringConstraints(pattern=r"^[^./\\:\x00][^/\\:\x00]*(/[^./\\:\x00][^/\\:\x00]*)*$")]


class ArraySpec(BaseModel, frozen=True):
    """The row shape and data type of one cached array."""

    shape: tuple[int, ...]  # of one image's row, anchors first
    dtype: Literal["float16", "float32", "bool"]


class ModelInfo(BaseModel, frozen=True):
    """The description of a frozen model, as stored in caches and runs."""

    fingerprint: Digest
    name: str
    source: str
    options: dict[str, Any]
    identity: dict[str, Any]
    anchors: int
    detector: Digest | None = None  # for an expert, the fingerprint of the detector whose boxes it pooled
    of_phrases: bool = False  # True for a text tower, which has a row per phrase instead of per image
    class_names: list[str] = []
    leak_free: bool = False
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"  # of the network during extraction
    built_in: bool = True  # False for a user-defined class
    commit: str = ""  # of a hub model
    code: str = ""  # for a user-defined subclass of a built-in model, a digest of its source
    arrays: dict[ArrayName, ArraySpec] = {}
    weights: dict[RelativePath, Digest] = {}  # local weight files, copied to weights/

    @property
    def label(self) -> str:
        """The name used in messages, such as `dinov2=facebook/dinov2-small (a49321a4)`."""
        source = f"={self.source}" if self.source and not self.is_detector else ""
        return f"{self.name}{source} ({self.fingerprint[:8]})"

    @property
    def is_detector(self) -> bool:
        """Whether the model is neither an expert nor a text tower."""
        return self.detector is None and not self.of_phrases

    @property
    def is_cue(self) -> bool:
        """Whether the model is an expert that a recipe reads by name instead of through the router."""
        return (self.detector is not None and self.name == COLOUR) or self.phrases is not None

    @property
    def phrases(self) -> str | None:
        """The fingerprint of a `vlm` expert's text tower, or None for any other model."""
        return self.identity.get("phrases") if self.name == VLM else None

    def locate_stored_weights(self, directory: Path) -> Path | None:
        """Return the model's weight file or directory inside `directory`, a copy of `weights`. None if it has none."""
        return directory / next(iter(self.weights)).split("/")[0] if self.weights else None

    def matches_name(self, name: str) -> bool:
        """Return whether `name` is the model's name, its source, `name=source`, or a prefix of its fingerprint."""
        matches_fingerprint = len(name) >= MIN_FINGERPRINT_PREFIX_LENGTH and self.fingerprint.startswith(name)
        matches_source = name == self.source and not self.of_phrases
        return matches_fingerprint or matches_source or name in (self.name, f"{self.name}={self.source}")


def get_format_version(models: Iterable[ModelInfo]) -> int:
    """Return the oldest cache format that can store `models`. Format 2 only adds text towers."""
    return 2 if any(model.of_phrases for model in models) else 1


class ChunkRecord(BaseModel):
    """The keys and checksums of one chunk. It is written after the chunk of every array, and marks them complete."""

    chunk: int
    keys: list[Digest]  # one for each filled row
    crc32c: dict[ArrayName, int]


class SplitInfo(BaseModel):
    """The metadata stored in a split's Parquet file."""

    name: str
    partition: str
    left_out: int  # sentences dropped because they or their images were unusable


class Sources(BaseModel):
    """The annotation files and box options that a split was extracted from, used to detect changes."""

    cache: str  # the cache's path at extraction
    files: dict[str, Digest]  # by path
    box_format: str | None = None
    box_unit: str | None = None


class Manifest(BaseModel):
    """The index of a cache: the table digest of each split by name, and the fingerprint of each model."""

    format_version: int = FORMAT_VERSION
    splits: dict[str, Digest] = {}
    models: list[Digest] = []
    descriptions: dict[Digest, ModelInfo] = {}  # a backup of each model.json
