"""Planning tasks for the rows that a cache lacks, and writing their results. Only the coordinating process writes."""

import copy
import logging
import re
import shutil
import sys
import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import ValidationError
from tqdm import tqdm

from svcr.cache.arrays import compute_expert_keys
from svcr.cache.schema import ModelInfo, Sources, SplitInfo, is_model_file
from svcr.cache.store import encode_split
from svcr.cache.writer import CacheWriter
from svcr.data.sentences import Annotations
from svcr.data.splits import SplitName
from svcr.device import Precision
from svcr.errors import SvcrError
from svcr.extract.frozen import FrozenModel
from svcr.extract.optimization import BuiltinNetwork
from svcr.extract.pipeline import Rows
from svcr.extract.task import ImageTask, TaskResult, build_model_info
from svcr.files import hash_file

log = logging.getLogger(__name__)


class ExtractionPlan:
    """Which of `models` (the detector first) must run on which images of `splits`.

    Attributes:
        infos: The record of each of `models`.
        images: The digests of the distinct images.
        paths: The path of each of `images`.
        rows: (images, models) the index of each valid row in the cache, or -1. `repair_and_locate_rows` fills it.
        stored_precisions: The precision of each model's cached results, by fingerprint.
    """

    def __init__(
        self,
        store: CacheWriter,
        models: Sequence[FrozenModel],
        anchor_count: int,
        precision: str,
        splits: dict[SplitName, Annotations],
        sources: dict[SplitName, Sources],
    ) -> None:
        self.store = store
        self.models = models
        self.precision = precision
        self.splits = splits
        self.sources = sources
        detector_info = build_model_info(models[0], anchor_count)
        self.infos = [detector_info, *(build_model_info(expert, anchor_count, detector_info) for expert in models[1:])]
        self.stored_precisions = get_stored_precisions(store, self.infos, models, precision)

        # Sorted by aspect ratio, so that a task's inputs have few distinct shapes and batch well.
        images = pd.concat([split.table for split in splits.values()]).drop_duplicates("image")
        images = images.iloc[np.argsort((images["width"] / images["height"]).to_numpy(), kind="stable")]
        self.images, self.paths = images["image"].tolist(), images["path"].tolist()
        self.rows = np.full((len(self.images), len(self.infos)), -1)

    @property
    def missing_image_count(self) -> int:
        """The number of images on which at least one model must run."""
        return int((self.rows < 0).any(1).sum())

    def repair_and_locate_rows(self) -> None:
        """Delete corrupt chunks, so that their images are recomputed, and fill `rows` from the remaining chunks."""
        lookups = [self.store.find_model(info.fingerprint) for info in self.infos]
        cached_models = [model for model in lookups if model]
        if lookups[0]:
            self.store.repair_models(cached_models, self.images, [str(name) for name in self.splits])
            rows = self.store.locate_rows(cached_models, self.images)
            self.rows[:, [model is not None for model in lookups]] = np.stack(rows, 1)
        else:
            for expert in cached_models:
                self.store.drop_corrupt_chunks(expert)

    def generate_tasks(self, images_per_task: int, device: str, batch_size: int | None) -> Iterator[ImageTask]:
        """Yield tasks for the missing rows. All images of a task lack the same models."""
        job_id = uuid.uuid4().hex
        # Loading mutates a model, and the caller's instance must stay cheap to pickle.
        models = [(info, copy.copy(model)) for info, model in zip(self.infos, self.models, strict=True)]
        missing_masks, image_groups = np.unique(self.rows < 0, axis=0, return_inverse=True)
        for group, missing_mask in enumerate(missing_masks):
            missing_models = [model for model, is_missing in zip(models, missing_mask, strict=True) if is_missing]
            if not missing_models:
                continue
            group_indices = np.flatnonzero(image_groups == group)
            for start in range(0, len(group_indices), images_per_task):
                indices = group_indices[start : start + images_per_task]
                boxes = None
                if not missing_mask[0]:  # the detector's rows are cached
                    boxes = self.store.get_model(self.infos[0].fingerprint).read_rows("boxes", self.rows[indices, 0])
                images = [(self.images[index], self.paths[index]) for index in indices]
                yield ImageTask(
                    job_id, device, self.precision, self.stored_precisions, missing_models, images, boxes, batch_size
                )


def get_stored_precisions(
    store: CacheWriter, infos: Sequence[ModelInfo], models: Sequence[FrozenModel], requested_precision: str
) -> dict[str, Precision]:
    """Return the precision of the cached results of each model whose precision can vary, by fingerprint.

    Raises:
        SvcrError: `requested_precision` is neither "auto" nor that of the cached results.
    """
    precisions = {}
    for info, model in zip(infos, models, strict=True):
        if isinstance(model, BuiltinNetwork) and not model.fp32_only and (cached := store.find_model(info.fingerprint)):
            precisions[info.fingerprint] = cached.info.precision
            if requested_precision not in ("auto", cached.info.precision):
                raise SvcrError(
                    f"{store.root} holds {info.label} in {cached.info.precision}. To extract it in "
                    f"{requested_precision}, use a new --cache, or first run `svcr cache remove {info.fingerprint}`. "
                    f"To continue in {cached.info.precision}, omit --precision."
                )
    return precisions


class ResultWriter:
    """Writes the results of a plan's tasks to the cache, in any order."""

    def __init__(self, store: CacheWriter, plan: ExtractionPlan) -> None:
        self.store = store
        self.plan = plan
        self._is_metadata_written = False
        self._logged_messages: set[str] = set()

    def write_result(self, result: TaskResult) -> None:
        """Append one task's rows to each model's arrays."""
        self._log_device(result)
        self._write_metadata(result)
        for fingerprint, arrays in result.rows.items():
            model = self.store.get_model(fingerprint)
            keys = compute_expert_keys(result.images, result.boxes) if model.info.detector else result.images
            model.add_rows(keys, arrays)

    def finalize_cache(self) -> None:
        """Complete the cache after the last result. It must be called even if there were no tasks."""
        self._write_metadata(None)
        for info in self.plan.infos:
            self.store.get_model(info.fingerprint).fill_chunk_gaps()

    def _log_device(self, result: TaskResult) -> None:
        """Log each device and its precisions once. Workers select their own, so only a result has them."""
        labels = [
            f"{info.name} in {result.precisions[info.fingerprint]}" if isinstance(model, BuiltinNetwork) else info.name
            for info, model in zip(self.plan.infos, self.plan.models, strict=True)
            if info.fingerprint in result.rows
        ]
        if (message := f"Extracting on {result.device}: {', '.join(labels)}") not in self._logged_messages:
            self._logged_messages.add(message)
            with tqdm.external_write_mode(sys.stderr):
                log.info("%s", message)

    def _write_metadata(self, result: TaskResult | None) -> None:
        """Register the models and splits in the cache, once a first result shows that the models work.

        From then on, training rejects these splits until all their rows exist, so it never uses a partial split.
        """
        if self._is_metadata_written:
            return
        new_infos = []
        for info, model in zip(self.plan.infos, self.plan.models, strict=True):
            files = _list_local_weight_files(model)
            digests = {name: hash_file(path) for name, path in files.items()}
            if cached := self.store.find_model(info.fingerprint):
                info = cached.info
            else:
                assert result is not None  # a new model is in every task
                info = complete_model_info(
                    info,
                    result.rows[info.fingerprint],
                    result.precisions[info.fingerprint],
                    class_names=[] if info.detector else result.class_names,
                    weights=digests,
                )
                new_infos.append(info)
            self.store.put_weights(
                info, {digests[name]: partial(shutil.copyfile, path) for name, path in files.items()}
            )
        self.store.put_models(new_infos)
        self.store.put_splits(
            encode_split(
                SplitInfo(name=str(name), partition=split.partition, left_out=split.left_out),
                split.table,
                self.plan.sources[name],
            )
            for name, split in self.plan.splits.items()
            if name in self.plan.sources
        )
        self._is_metadata_written = True


def _list_local_weight_files(model: FrozenModel) -> dict[str, Path]:
    """Return the files of `model.local_weights()`, by their relative paths in the cache."""
    weights = model.local_weights()
    if weights is None:
        return {}
    if not weights.is_dir():
        return {_sanitize_filename(weights.name): weights}
    files = sorted(path for path in weights.iterdir() if path.is_file() and is_model_file(path.name))
    return {f"{_sanitize_filename(weights.name)}/{_sanitize_filename(path.name)}": path for path in files}


def _sanitize_filename(name: str) -> str:
    return re.sub(r"^\.|[\\:]", "_", name)


def complete_model_info(info: ModelInfo, rows: Rows, precision: Precision, **fields: object) -> ModelInfo:
    """Return `info` with what is known only after the model has run: its arrays, its precision and other `fields`.

    Raises:
        SvcrError: The cache can't store an array or a weights file under its name.
    """
    arrays = {name: {"shape": array.shape[1:], "dtype": array.dtype.name} for name, array in rows.items()}
    fields |= {"arrays": arrays, "precision": precision}
    try:
        return ModelInfo.model_validate(dict(info) | fields)
    except ValidationError as error:
        details = error.errors()[0]
        raise SvcrError(f"{info.name} can't be cached. Rename {details['input']!r}: {details['msg']}.") from None
