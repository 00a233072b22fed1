"""Extraction tasks, which run the same way in this process and on a Dask worker."""

import threading
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import cast

import numpy as np
import torch
from PIL.Image import Image

from svcr.cache.schema import ModelInfo
from svcr.data.image_inspection import hash_image
from svcr.data.images import open_image
from svcr.device import Precision, choose_device
from svcr.errors import SvcrError
from svcr.extract.frozen import Detector, Expert, FrozenModel, hash_subclass
from svcr.extract.optimization import load_model
from svcr.extract.phrases import TextTower
from svcr.extract.pipeline import Pipeline, Rows, build_out_of_memory_error
from svcr.files import hash_json
from svcr.plugins import is_user_defined


def build_model_info(model: FrozenModel, anchor_count: int, detector: ModelInfo | None = None) -> ModelInfo:
    """Return a model's record, whose fingerprint covers everything that determines its output. Nothing is loaded.

    Args:
        model: A detector, an expert or another frozen model.
        anchor_count: The number of anchors stored for each image.
        detector: For an expert, the record of the detector whose boxes it pools.
    """
    identity = model.identity()
    code_digest = hash_subclass(model)
    context = [model.name, detector.fingerprint] if detector else [anchor_count]
    views = {"views": model.views} if isinstance(model, Detector) and model.views > 1 else {}
    return ModelInfo(
        fingerprint=hash_json([identity | views, *context, *filter(None, [code_digest])])[:16],
        name=model.name,
        source=model.source,
        options=model.options() | views,
        identity=identity,
        anchors=anchor_count,
        detector=detector.fingerprint if detector else None,
        leak_free=isinstance(model, Detector) and model.leak_free,
        built_in=not is_user_defined(type(model)),
        commit=model.get_hub_commit(),
        code=code_digest,
    )


@dataclass
class Job:
    """The fields that all tasks of one job share."""

    job_id: str  # tasks with the same id share their loaded models
    device: str
    precision: str
    stored_precisions: dict[str, Precision]  # of the cached results, by fingerprint


@dataclass
class ImageTask(Job):
    """Images on which to run a detector, experts or both."""

    models: list[tuple[ModelInfo, FrozenModel]]  # those whose rows these images lack, any detector first
    images: list[tuple[str, str]]  # digest and path
    boxes: np.ndarray | None  # (images, anchors, 4) in pixels, if the detector is not among `models`
    batch_size: int | None


@dataclass
class PhraseTask(Job):
    """Phrases for a text tower to embed."""

    info: ModelInfo
    tower: TextTower
    phrases: list[str]


@dataclass
class TaskResult:
    """The result of an `ImageTask`."""

    images: list[str]  # digests
    boxes: np.ndarray  # (images, anchors, 4) in pixels
    rows: dict[str, Rows]  # by fingerprint
    class_names: list[str]  # empty if no detector ran
    device: str
    precisions: dict[str, Precision]  # by fingerprint


class _LoadedModels:
    """The models that this process has loaded for one job."""

    def __init__(self, device: str) -> None:
        self.device = choose_device(device)
        self.precisions: dict[str, Precision] = {}
        self._models: dict[str, FrozenModel] = {}
        self._pipelines: dict[tuple[str, ...], Pipeline] = {}

    def get_pipeline(self, task: ImageTask) -> Pipeline:
        key = tuple(info.fingerprint for info, _ in task.models)
        if key not in self._pipelines:
            models = [self.get_model(info, model, task) for info, model in task.models]
            self._pipelines[key] = Pipeline(
                models[0] if isinstance(models[0], Detector) else None,
                [model for model in models if isinstance(model, Expert)],
                task.models[0][0].anchors,
                self.device,
                task.batch_size,
            )
        return self._pipelines[key]

    def get_model(self, info: ModelInfo, model: FrozenModel, job: Job) -> FrozenModel:
        if info.fingerprint not in self._models:
            if model.identity() != info.identity:
                raise SvcrError(
                    f"{info.label} is not the same on this worker as where the job was planned. "
                    "Give every worker the same weights and the same version of svcr."
                )
            try:
                stored_precision = job.stored_precisions.get(info.fingerprint)
                self.precisions[info.fingerprint] = load_model(model, self.device, job.precision, stored_precision)
            except torch.OutOfMemoryError:
                raise build_out_of_memory_error(model) from None
            self._models[info.fingerprint] = model
        return self._models[info.fingerprint]


_load_lock = threading.Lock()


@lru_cache(maxsize=2)  # two jobs can share a cluster, and the models of killed jobs are eventually evicted
def _get_job_models(job_id: str, device: str) -> _LoadedModels:
    return _LoadedModels(device)


def release_models() -> None:
    """Free every model that tasks have loaded in this process."""
    _get_job_models.cache_clear()
    torch.cuda.empty_cache()


def run_task(task: ImageTask) -> TaskResult:
    """Run the task's models on its images. The first task of a job in each process loads them."""
    with _load_lock:
        job_models = _get_job_models(task.job_id, task.device)
        pipeline = job_models.get_pipeline(task)
    rows = pipeline.run(task.images, read_verified_image, task.boxes)
    return TaskResult(
        images=[digest for digest, _ in task.images],
        boxes=rows[0]["boxes"] if task.boxes is None else task.boxes,
        rows={info.fingerprint: arrays for (info, _), arrays in zip(task.models, rows, strict=True)},
        class_names=list(pipeline.detector.class_names) if pipeline.detector else [],
        device=str(job_models.device),
        precisions={info.fingerprint: job_models.precisions[info.fingerprint] for info, _ in task.models},
    )


def get_loaded_model[Model: FrozenModel](info: ModelInfo, model: Model, job: Job) -> Model:
    """Return this process's loaded instance of `model`, loading it on the first call for `job`."""
    with _load_lock:
        return cast(Model, _get_job_models(job.job_id, job.device).get_model(info, model, job))


def run_phrase_task(task: PhraseTask) -> tuple[list[str], Rows, Precision]:
    """Return the task's phrases, their rows, and the precision that the text tower ran in."""
    tower = get_loaded_model(task.info, task.tower, task)
    try:
        return task.phrases, tower.embed(task.phrases), tower.precision
    except torch.OutOfMemoryError:
        raise build_out_of_memory_error(tower) from None


def read_verified_image(image: tuple[str, str]) -> Image:
    """Decode the image with this (digest, path). Raise SvcrError if the file is unreadable or has another digest."""
    expected_digest, path = image
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise SvcrError(f"{path} can't be read ({error.strerror}). Every worker needs it at that path.") from None
    if hash_image(content) != expected_digest:
        raise SvcrError(f"{path} changed during the extraction. Run the same command again.")
    return open_image(content)
