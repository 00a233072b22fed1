"""Generated annotations with the format and size of RefCOCO's original files, which are mostly segmentations."""

import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.context import BenchmarkContext
from benchmarks.inputs.caches import IMAGE_SIZE, QUICK_SIZE, DatasetSize
from benchmarks.inputs.sentences import REFCOCO_MEAN_WORDS, generate_sentences

REFCOCO_SIZE = DatasetSize(19_994, 50_000, 142_210)
OBJECTS_PER_REF = 4
POLYGON_POINT_COUNT = 30
INSTANCES_BYTES = 120_000_000


def ensure_annotation_directory(context: BenchmarkContext, scale: int = 1) -> Path:
    """Return a data directory whose annotations are `scale` times the size of RefCOCO's."""
    size = DatasetSize(*(scale * count for count in context.select_size(quick=QUICK_SIZE, cpu=REFCOCO_SIZE)))

    def write_annotations(data_directory: Path) -> None:
        (data_directory / "refcoco").mkdir()
        _write_instances(data_directory / "refcoco/instances.json", size)
        (data_directory / "refcoco/refs(unc).p").write_bytes(pickle.dumps(_generate_refs(size), protocol=2))

    return context.ensure_input_directory(f"annotations-x{scale}", write_annotations)


def _write_instances(path: Path, size: DatasetSize) -> None:
    width, height = IMAGE_SIZE
    images = [
        {"id": index, "file_name": f"{index}.jpg", "width": width, "height": height} for index in range(size.images)
    ]
    polygon = np.random.default_rng(0).uniform(100, height, 2 * POLYGON_POINT_COUNT).round(2).tolist()
    common_fields = json.dumps(
        {"segmentation": [polygon], "area": 30000.5, "iscrowd": 0, "bbox": [9.5, 20.5, 200.5, 150.5]}
    )
    object_count = OBJECTS_PER_REF * size.refs
    with path.open("w") as file:
        file.write(f'{{"images": {json.dumps(images)}, "annotations": [')
        for index in range(object_count):
            image_id = index * size.images // object_count
            separator = ", " if index else ""
            file.write(f'{separator}{common_fields[:-1]}, "image_id": {image_id}, "id": {index}}}')
        file.write("]}")


def _generate_refs(size: DatasetSize) -> list[dict[str, Any]]:
    refs: list[dict[str, Any]] = [
        {
            "ref_id": index,
            "ann_id": OBJECTS_PER_REF * index,
            "image_id": index * size.images // size.refs,
            "split": "train" if index < 0.85 * size.refs else "val",
            "sentences": [],
        }
        for index in range(size.refs)
    ]
    for index, text in enumerate(generate_sentences(size.sentences, REFCOCO_MEAN_WORDS)):
        sentence = {"sent_id": index, "sent": text, "raw": text.capitalize(), "tokens": text.split()}
        refs[index % size.refs]["sentences"].append(sentence)
    return refs
