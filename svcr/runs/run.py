"""A run: the self-contained directory that one training writes. docs/train.md describes the format."""

import json
import logging
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self

import tomli_w
import torch
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, load_file, save
from torch import Tensor

from svcr import defaults
from svcr.cache.schema import ModelInfo, SplitInfo, is_model_file
from svcr.cache.store import Cache
from svcr.device import Precision
from svcr.errors import SvcrError
from svcr.files import (
    TEMPORARY_SUFFIX,
    CorruptFileError,
    hash_file,
    hash_json,
    link_or_copy,
    read_required_file,
    read_with_checksum,
    require_format,
    write_atomically,
    write_with_checksum,
)
from svcr.guide.config import GuideConfig
from svcr.model.fusion import PairCalibration
from svcr.runs.migration import (
    FORMAT_VERSION,
    find_format_1_defaults,
    find_removed_settings,
    migrate_checkpoint,
    migrate_record,
    migrate_settings,
    migrate_weights,
)
from svcr.runs.recipe import BUILT_IN_RECIPES_DIRECTORY, ModelClasses, Recipe, read_toml
from svcr.text.vocabulary import TOKENIZER_FILE, VECTORS_FILE, Vocabulary

RECORD_FILE = "run.json"
RECIPE_FILE = "recipe.toml"
METRICS_FILE = "metrics.jsonl"
IMAGES_FILE = "training-images.txt"
WEIGHTS_FILE = "weights.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
CHECKSUMS_FILE = "checksums.json"
LOCK_FILE = "training.lock"
FROZEN_DIRECTORY = "frozen"
INITIAL_FILES = (
    RECIPE_FILE,
    IMAGES_FILE,
    TOKENIZER_FILE,
    VECTORS_FILE,
)  # written before the first epoch, and never changed
LATEST_RUN_PATH = Path(defaults.RUNS_DIRECTORY, "latest.txt")
log = logging.getLogger(__name__)

History = list[dict[str, float]]  # each epoch's metrics


class TrainedSplit(SplitInfo):
    """A split that a run used, with the digest of its content and its number of sentences."""

    digest: str
    sentences: int


class PluginRecord(BaseModel):
    """The names and source digest of a run's plugin classes. Their code and import paths are never stored."""

    names: list[str]
    digest: str


class InitialRun(BaseModel):
    """The run that provided the initial weights, with `--from`."""

    run: str  # its directory
    weights: str  # the SHA-256 digest of its weights file
    kept_best_on: list[str]


class StoredRecipe(Recipe):
    """The unvalidated settings of a plugin's recipe, for reading a run without that plugin."""

    model_config = ConfigDict(extra="allow")


class RunRecord(BaseModel):
    """The content of run.json. The field names are its keys."""

    format_version: int = FORMAT_VERSION
    svcr_version: str
    seed: int
    precision: Precision  # of training's matrix products
    cache: str  # an absolute path
    cache_from_run: str = ""  # relative to the run's directory, so it stays valid if the project is copied
    splits: list[TrainedSplit]
    models: list[ModelInfo]  # the detector, then the experts
    unreadable: int = 0  # the number of sentences that --skip-bad-phrases omitted
    boxes: int = 0  # the number of true boxes used in training, including those of the initial run
    own_code: PluginRecord | None = None
    started_from: InitialRun | None = None
    keep_best: list[TrainedSplit] = []  # the splits whose true boxes select the saved epoch
    least_evidence: float | None = None  # the guide's evidence at which `present` is 0.5
    guide_config: GuideConfig = Field(default_factory=GuideConfig)

    def get_resume_key(self) -> list[object]:
        """Return the fields that must be equal for a run to resume. Paths and svcr's version may differ."""
        initial_weights_digest = self.started_from.weights if self.started_from else None
        return [self.seed, self.splits, self.models, self.own_code, initial_weights_digest, self.keep_best]


class Run:
    """A finished or unfinished run: the directory that `train_model` writes.

    A `Run` is path-like, so `evaluate`, `label`, `write_report` and `Predictor` accept it. A run of an earlier format
    is converted as it is read, and its files are not changed.

    Args:
        folder: The run's directory.

    Attributes:
        folder: The run's directory, as a `Path`.
        recipe: The settings that it was trained with. Frozen models are named by fingerprint.
        record: Its seed, precision, cache, splits, frozen models and provenance, from run.json.
        removed_settings: The settings of an earlier format that it used, and that training no longer supports.

    Raises:
        SvcrError: If `folder` is not a run, has a newer format, or has a corrupt run.json or recipe.toml.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        if not (self.folder / RECORD_FILE).is_file():
            raise SvcrError(f"{self.folder} is not a run: it has no {RECORD_FILE}. Create one with `svcr train`.")
        content = read_with_checksum(self.folder / RECORD_FILE)
        require_format(self.folder, "run", content["format_version"], FORMAT_VERSION)
        self.record = RunRecord(**migrate_record(content))
        if self.finished:
            self._verify_files(RECIPE_FILE)
        _, stored_values = read_toml(self.folder / RECIPE_FILE, BUILT_IN_RECIPES_DIRECTORY, "recipe")
        self.removed_settings = find_removed_settings(stored_values)
        values = migrate_settings(stored_values)
        self.recipe = StoredRecipe.model_construct(**values) if self.record.own_code else Recipe.load("paper", values)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __fspath__(self) -> str:
        return str(self.folder)

    @classmethod
    def create(
        cls,
        directory: Path,
        record: RunRecord,
        recipe: Recipe,
        vocabulary: Vocabulary,
        images: Sequence[str],
        cache: Cache,
    ) -> Self:
        """Write the files of a new, unfinished run to `directory`.

        Args:
            directory: The locked output directory.
            record: The content of run.json, which is written last.
            recipe: The resolved recipe.
            vocabulary: The tokenizer and word vectors.
            images: The digests of the training images.
            cache: The source of the weights of frozen models that were given by path.
        """
        write_atomically(directory / IMAGES_FILE, "\n".join(images))  # first, for `contains_only_initial_files`
        write_atomically(directory / RECIPE_FILE, tomli_w.dumps(recipe.values()))
        vocabulary.save(directory)
        for model in record.models:
            for name, digest in model.weights.items():
                # An old cache lists every file of a model's directory, including those that loading does not need.
                if "/" in name and not is_model_file(name.rpartition("/")[2]):
                    continue
                source = cache.get_model_directory(model.fingerprint) / "weights" / name
                _require_digest(source, digest)
                link_or_copy(source, directory / FROZEN_DIRECTORY / model.fingerprint / name)
        write_with_checksum(directory / RECORD_FILE, record.model_dump(mode="json"))
        return cls(directory)

    def matches_training(self, record: RunRecord, recipe: Recipe) -> bool:
        """Return whether this run has the inputs in `record` and `recipe`, ignoring paths and precision."""
        recipe = self.apply_format_defaults(recipe)
        return self.record.get_resume_key() == record.get_resume_key() and self.recipe.values() == recipe.values()

    def apply_format_defaults(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with the defaults of this run's format, so that the original command still resumes it."""
        if self.record.format_version > 1:
            return recipe
        recipe = recipe.model_copy(update=find_format_1_defaults(recipe.values(), self.recipe.values()))
        if self.recipe.get_trained_relations() == recipe.get_trained_relations():
            return recipe.model_copy(update={"relations": self.recipe.relations})
        return recipe

    @property
    def finished(self) -> bool:
        """Whether training has completed and the weights are saved."""
        return (self.folder / CHECKSUMS_FILE).exists()

    @property
    def metrics(self) -> History:
        """A dict for each completed epoch.

        Its keys are `epoch` (from 1), `seconds`, the means `gradient_norm` and `L_*`, and the name of each validation
        split, whose value is the accuracy as a percentage.
        """
        path = self.folder / METRICS_FILE
        try:
            history = [json.loads(line) for line in read_required_file(path).splitlines()]
            TypeAdapter(History).validate_python(history, strict=True)
            expected_count = self.recipe.epochs if self.finished else len(history)
            if [entry.get("epoch") for entry in history] == list(range(1, expected_count + 1)):
                return history
        except ValueError:
            pass
        raise CorruptFileError(path, "does not contain one JSON object of numbers for each epoch")

    @property
    def kept_epoch(self) -> int:
        """The epoch whose weights were saved, counted from 1: the best with `keep_best`, and otherwise the last."""
        return find_best_epoch(self.metrics, self.record.keep_best) if self.record.keep_best else self.recipe.epochs

    @property
    def kept_best_on(self) -> list[str]:
        """The names of the splits whose true boxes selected the saved epoch of this run, or of its initial run."""
        inherited_names = self.record.started_from.kept_best_on if self.record.started_from else []
        return sorted({*inherited_names, *(split.name for split in self.record.keep_best)})

    @cached_property
    def training_images(self) -> frozenset[str]:
        """The digests of the images that this run or its initial run was trained on."""
        return frozenset((self.folder / IMAGES_FILE).read_text().split())

    def locate_cache(self) -> Path:
        """Return the cache that it was trained from, or that cache's copy if the whole project was copied.

        If neither exists, return the default cache path.
        """
        recorded_path, run_directory = Path(self.record.cache), self.folder.resolve()
        if self.record.cache_from_run:
            candidates = [Path(os.path.normpath(run_directory / self.record.cache_from_run))]
        elif run_directory.is_relative_to(recorded_path.parent):
            candidates = []
        else:  # without a relative path, look for a copy of the cache in the nearest parent directories
            candidates = [parent / recorded_path.name for parent in run_directory.parents[:3]]
        caches = [path for path in dict.fromkeys([*candidates, recorded_path]) if (path / "models").is_dir()]
        if len(caches) > 1 and not self.record.cache_from_run:
            raise SvcrError(f"The cache of {self.folder} is either {caches[0]} or {caches[-1]}. Name it with --cache.")
        return caches[0] if caches else Path(defaults.CACHE_DIRECTORY)

    def locate_frozen_weights(self, model: ModelInfo) -> Path | None:
        """Return the path of the run's copy of `model`, or None unless the user gave that model by path."""
        return model.locate_stored_weights(self.folder / FROZEN_DIRECTORY / model.fingerprint)

    def read_weights(self) -> tuple[dict[str, Tensor], PairCalibration]:
        """Return the verified state dict of a finished run, and the calibration of its pair scores."""
        if not self.finished:
            raise SvcrError(f"{self.folder} has not finished training. The same `svcr train` command resumes it.")
        self._verify_files(WEIGHTS_FILE, *INITIAL_FILES)
        return migrate_weights(load_file(self.folder / WEIGHTS_FILE), self.removed_settings)

    def resolve_classes(self, plugin_classes: ModelClasses) -> ModelClasses:
        """Return the model and recipe classes to load this run with.

        Raises:
            SvcrError: If the run was trained with plugin classes, and `plugin_classes` has different names.
        """
        plugin_record = self.record.own_code
        if plugin_record is None:
            if plugin_classes.names:
                log.warning(
                    "%s was trained without %s, so that plugin is ignored. To use it, train with --from.",
                    self.folder,
                    " and ".join(plugin_classes.names),
                )
            return ModelClasses()
        if plugin_record.names != plugin_classes.names:
            class_names = " and ".join(plugin_record.names)
            raise SvcrError(
                f"{self.folder} was trained with your own {class_names}, and a run stores no code. "
                "Pass the file that defines them: --plugin FILE.py, or plugins=[...] in Python."
            )
        if plugin_record.digest != plugin_classes.digest:
            log.warning(
                "The plugin's source has changed since %s was trained. The current source is used.", self.folder
            )
        return plugin_classes

    def is_safe_to_overwrite(self) -> bool:
        """Return whether training stopped in its first epoch, as it does when a plugin has a bug."""
        return contains_only_initial_files({path.name for path in self.folder.iterdir()} - {RECORD_FILE, LOCK_FILE})

    def write_metrics(self, history: History) -> None:
        """Replace metrics.jsonl with `history`."""
        write_atomically(self.folder / METRICS_FILE, "".join(f"{json.dumps(entry)}\n" for entry in history))

    def write_checkpoint(self, state: dict[str, Tensor], history: History) -> None:
        """Replace the checkpoint with the trainer's `state` after the epochs in `history`."""
        state = _copy_to_cpu(state)
        metadata = {"history": json.dumps(history), "checksum": self._hash_checkpoint(state, history)}
        write_atomically(self.folder / CHECKPOINT_FILE, save(state, metadata))

    def read_checkpoint(self) -> tuple[dict[str, Tensor], History]:
        """Return the verified state and history of the last checkpoint. Both are empty if there is none."""
        path = self.folder / CHECKPOINT_FILE
        if not path.exists():
            return {}, []
        # The tensors are read into memory, because Windows cannot replace a memory-mapped file.
        with suppress(SafetensorError, FileNotFoundError, KeyError, ValueError), safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            state, history = load(path.read_bytes()), json.loads(metadata["history"])
            if metadata["checksum"] == self._hash_checkpoint(state, history):
                return migrate_checkpoint(state), history
        raise SvcrError(f"{self.folder} is corrupt, so it can't resume. Delete {path} to restart its training.")

    def finish(self, weights: dict[str, Tensor]) -> None:
        """Save `weights`, mark the run as finished, and delete its checkpoint and temporary files."""
        write_atomically(self.folder / WEIGHTS_FILE, save(_copy_to_cpu(weights)))
        write_with_checksum(self.folder / CHECKSUMS_FILE, self._hash_files(WEIGHTS_FILE, *INITIAL_FILES))
        for path in [self.folder / CHECKPOINT_FILE, *self.folder.rglob(f"*{TEMPORARY_SUFFIX}")]:
            path.unlink(missing_ok=True)

    def _hash_checkpoint(self, state: dict[str, Tensor], history: History) -> str:
        """Return a checksum of everything that resuming reads."""
        crcs = {name: zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data) for name, tensor in state.items()}
        return hash_json([crcs, history, self._hash_files(*INITIAL_FILES)])

    def _hash_files(self, *names: str) -> dict[str, str]:
        return {name: hash_file(self.folder / name) for name in names}

    def _verify_files(self, *names: str) -> None:
        digests = read_with_checksum(self.folder / CHECKSUMS_FILE)
        for name in names:
            _require_digest(self.folder / name, digests[name])


def find_best_epoch(history: History, splits: Sequence[TrainedSplit]) -> int:
    """Return the epoch with the highest mean accuracy on `splits`. Ties go to the later epoch."""
    best_entry = max(reversed(history), key=lambda entry: sum(entry[split.name] for split in splits))
    return int(best_entry["epoch"])


def contains_only_initial_files(filenames: set[str]) -> bool:
    """Return whether an interrupted `Run.create` could have left `filenames`, so that overwriting loses nothing."""
    complete_files = {name for name in filenames if not name.endswith(TEMPORARY_SUFFIX)}
    return not complete_files or (
        IMAGES_FILE in complete_files and complete_files <= {*INITIAL_FILES, FROZEN_DIRECTORY}
    )


def _require_digest(path: Path, digest: str) -> None:
    if not path.is_file() or hash_file(path) != digest:
        raise CorruptFileError(path, "is missing or modified")


def _copy_to_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous CPU copies, because safetensors rejects tensors that share memory."""
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}


def record_latest_run(directory: Path) -> None:
    """Make `directory` the run that commands use by default."""
    with suppress(OSError):  # a read-only working directory must not fail a finished training
        is_in_working_directory = directory.resolve().is_relative_to(Path.cwd())
        write_atomically(LATEST_RUN_PATH, os.path.relpath(directory) if is_in_working_directory else str(directory))


def find_latest_run() -> Path:
    """Return the directory that `record_latest_run` stored, or raise `SvcrError` if it is not a run."""
    if not LATEST_RUN_PATH.is_file():
        raise SvcrError("No training has finished in this directory. Name a run, or create one with `svcr train`.")
    directory = LATEST_RUN_PATH.read_text(encoding="utf-8", errors="replace").strip("\r\n")
    # Unlike os.path, Path raises an error on some invalid names.
    if not os.path.isfile(os.path.join(directory, RECORD_FILE)):  # noqa: PTH113, PTH118
        raise SvcrError(f"{LATEST_RUN_PATH} names {directory[:200]!r}, which is not a run. Name a run explicitly.")
    return Path(directory)
