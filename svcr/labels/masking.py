"""Segmentation masks for labels. They are cached on disk, so a resumed or repeated job computes only new ones."""

import uuid
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from svcr.cluster import Cluster
from svcr.data.sentences import BOX_COLUMNS
from svcr.extract.masks import Rle, Segmenter
from svcr.extract.task import Job, build_model_info, get_loaded_model, read_verified_image, release_models
from svcr.files import CorruptFileError, get_user_cache_directory, read_with_checksum, write_with_checksum
from svcr.progress import track_progress

BoxesByKey = dict[str, list[float]]  # each box's key is `str(box)`


@dataclass
class MaskTask(Job):
    """The boxes to segment in one image."""

    segmenter: Segmenter
    image: tuple[str, str]  # digest and path
    boxes: BoxesByKey


def run_mask_task(task: MaskTask) -> tuple[str, dict[str, Rle]]:
    """Segment `task.boxes` on a worker. Return the image's digest, and the masks by box key."""
    segmenter = get_loaded_model(build_model_info(task.segmenter, 0), task.segmenter, task)
    image = read_verified_image(task.image)
    masks = segmenter.predict_masks(segmenter.encode_image(image), image.size, list(task.boxes.values()))
    return task.image[0], dict(zip(task.boxes, masks, strict=True))


def compute_masks(labels: pd.DataFrame, segmenter: Segmenter, cluster: Cluster, precision: str) -> list[Rle]:
    """Return a compressed RLE mask for each row of `labels`, which has `image` (a digest), `path` and a box."""
    cache_directory = get_user_cache_directory() / "masks" / f"{build_model_info(segmenter, 0).fingerprint}-{precision}"
    job_id = uuid.uuid4().hex
    boxes = labels[BOX_COLUMNS].to_numpy().tolist()
    boxes_by_digest: dict[str, BoxesByKey] = {}
    for digest, box in zip(labels["image"], boxes, strict=True):
        boxes_by_digest.setdefault(digest, {})[str(box)] = box
    masks = {digest: _read_cached_masks(cache_directory / f"{digest}.json") for digest in boxes_by_digest}
    paths = dict(zip(labels["image"], labels["path"], strict=True))
    tasks = [
        MaskTask(job_id, cluster.task_device, precision, {}, segmenter, (digest, paths[digest]), uncached_boxes)
        for digest, image_boxes in boxes_by_digest.items()
        if (uncached_boxes := {key: box for key, box in image_boxes.items() if key not in masks[digest]})
    ]
    if tasks:
        with closing(cluster.run(run_mask_task, tasks, cleanup=release_models)) as results:
            for digest, new_masks in track_progress(results, "Masks", len(tasks), "image"):
                masks[digest] |= new_masks
                write_with_checksum(cache_directory / f"{digest}.json", masks[digest])
    return [masks[digest][str(box)] for digest, box in zip(labels["image"], boxes, strict=True)]


def _read_cached_masks(path: Path) -> dict[str, Rle]:
    """Return one image's masks by box key. A missing or corrupt file counts as empty."""
    with suppress(CorruptFileError):
        return read_with_checksum(path)
    return {}
