"""Parsers for JSON that references images by file name: COCO (captions, MDETR, svcr's labels) and Label Studio."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from math import nan
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from svcr.data.sentences import Sentence, convert_xywh_to_xyxy, encode_target_boxes


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: int = 0
    height: int = 0
    caption: str | None = None


class _Annotation(msgspec.Struct):
    image_id: int | str
    bbox: list[float] | None = None
    caption: str | None = None
    original_id: int | str | None = None  # in MDETR, identifies the object that several captions share


class _Coco(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation] = []


def parse_coco_sentences(content: dict[str, Any]) -> Iterator[Sentence]:
    """Yield a sentence for each captioned annotation and each captioned image. `bbox` values are not converted."""
    coco = msgspec.convert(content, _Coco, strict=False)
    images = {str(image.id): image for image in coco.images}
    annotations_by_image = defaultdict(list)
    for number, annotation in enumerate(coco.annotations, 1):
        if (image := images.get(str(annotation.image_id))) is None:
            raise ValueError(f"annotation {number} has image_id {annotation.image_id}, which is not in `images`")
        if annotation.caption is None:
            annotations_by_image[str(image.id)].append(annotation)
        else:
            origin = f"annotation {number}"
            size = (image.width, image.height)
            yield Sentence(origin, image.file_name, annotation.caption, *_get_box_values(annotation), origin, *size)
    for image_id, image in images.items():
        if image.caption is not None:
            origin = f"image {image_id}"
            objects = annotations_by_image[image_id]
            single_object = objects[0] if len(objects) == 1 else _Annotation(image_id)
            ref = origin if single_object.original_id is None else (image.file_name, single_object.original_id)
            target_count = len(objects) if coco.annotations else 1
            box = _get_box_values(single_object)
            size = (image.width, image.height)
            target_boxes = [convert_xywh_to_xyxy(target.bbox) for target in objects] if target_count > 1 else []
            yield Sentence(
                ref,
                image.file_name,
                image.caption,
                *box,
                origin,
                *size,
                target_count,
                encode_target_boxes(target_boxes),
            )


def _get_box_values(annotation: _Annotation) -> tuple[float, float, float, float]:
    x, y, width, height = annotation.bbox or [nan] * 4
    return x, y, width, height


def is_label_studio(content: list[Any]) -> bool:
    """Return whether the JSON array `content` is a Label Studio export."""
    return bool(content) and all(isinstance(task, dict) and {"data", "annotations"} <= set(task) for task in content)


def parse_label_studio_sentences(
    tasks: list[dict[str, Any]], directory: Path, for_evaluation: bool
) -> Iterator[Sentence]:
    """Yield a sentence for each text of each rectangle. A rectangle without text uses the text of its task.

    Args:
        tasks: The tasks of a Label Studio export.
        directory: The directory of the export, in which images are searched for.
        for_evaluation: Whether the sentences are for evaluation, which allows only one rectangle for a phrase.
    """
    url_paths_by_name: dict[str, str] = {}
    for number, task in enumerate(tasks, 1):
        origin = f"task {task.get('id', number)}"
        data = task["data"]
        if not (url := data.get("image") or data.get("img")):
            raise ValueError(f"{origin} has no data.image")
        url_path = unquote(re.sub(r".*\?d=|\?.*", "", url)).replace("\\", "/")
        name = _resolve_image_name(url_path, directory)
        if os.path.isfile(str(data.get("path"))):  # noqa: PTH113 (`svcr label` writes this field)
            name = data["path"]
        if url_paths_by_name.setdefault(name, url_path) != url_path:
            raise ValueError(
                f"{url_paths_by_name[name]} and {url_path} are both named {name}: "
                "put their directories next to the export"
            )
        annotations = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
        annotations = [annotation for annotation in annotations if annotation.get("ground_truth")] or annotations
        if len(annotations) > 1:
            raise ValueError(f"{origin} has {len(annotations)} annotations: keep one, or mark one as the ground truth")
        regions: dict[str, dict[str, Any]] = defaultdict(dict)
        for result in annotations[0]["result"] if annotations else []:
            regions[result.get("id")] |= result | result.get("value", {})
        rectangles = [region for region in regions.values() if "width" in region]
        task_texts = [text for region in regions.values() if "width" not in region for text in region.get("text", [])]
        task_texts = task_texts or [data[key] for key in ("text", "caption") if key in data][:1]
        # In a task for one phrase, each rectangle is a matching object, and no rectangle means that there is none.
        is_phrase_task = "text" in data and bool(task.get("predictions"))
        target_count = 0 if is_phrase_task and annotations and not rectangles else 1
        if is_phrase_task and for_evaluation and len(rectangles) > 1:
            raise ValueError(f"{origin} has several rectangles for one phrase, which only a training split allows")
        for index, region in enumerate(rectangles or [{}]):
            texts = region.get("text") or (task_texts if len(rectangles) <= 1 or is_phrase_task else [])
            if region.get("rotation") or region.get("image_rotation") or (region and not texts):
                raise ValueError(f"{origin} has a rectangle that is rotated or has no text")
            size = region.get("original_width", 0), region.get("original_height", 0)
            percents = [region[key] for key in ("x", "y", "width", "height") if region]
            box = convert_xywh_to_xyxy(
                [percent * side / 100 for percent, side in zip(percents, size * 2, strict=False)]
            )
            yield from (Sentence((number, index), name, text, *box, origin, *size, target_count) for text in texts)


def _resolve_image_name(url_path: str, directory: Path) -> str:
    """Return the longest suffix of `url_path` that is a file in `directory`, or else its last component."""
    candidates = [url_path.split("/", split_count)[-1] for split_count in range(url_path.count("/") + 1)]
    file_name = candidates[-1]
    candidates.append(re.sub(r"^[0-9a-f]{8}-", "", file_name))  # Label Studio adds this prefix to uploads
    return next((name for name in candidates if os.path.isfile(directory / name)), file_name)  # noqa: PTH113
