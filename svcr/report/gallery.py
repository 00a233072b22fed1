"""The JSON data of assets/gallery.js. It is columnar: each list has an entry per sentence, or per image."""

import base64
import io
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd

from svcr.boxes import IOU_THRESHOLD, compute_exact_iou
from svcr.data.files import read_bytes
from svcr.data.image_inspection import hash_image
from svcr.data.images import MAX_IMAGE_BYTES, open_image
from svcr.data.sentences import BOX_COLUMNS
from svcr.evaluation.result import PREDICTED_BOX_COLUMNS, RELATED_BOX_COLUMNS, Evaluation
from svcr.progress import track_progress
from svcr.text.kinds import classify_sentences

OUTCOME_TITLES = {"right": "Right", "wrong-anchor": "Wrong anchor", "no-anchor": "No anchor"}
MAX_TOTAL_THUMBNAIL_PIXELS = 150_000_000  # thumbnails shrink as their number grows
MAX_THUMBNAIL_SIDE = 512
log = logging.getLogger(__name__)


def build_evaluation_gallery(evaluations: Sequence[Sequence[Evaluation]], run_names: Sequence[str]) -> dict[str, Any]:
    """Return the gallery data of one or two runs. `evaluations` is indexed by split, and then by run."""
    run_tables = [
        pd.concat([result.predictions.assign(split=result.split) for result in results], ignore_index=True)
        for results in zip(*evaluations, strict=True)
    ]
    return _build_shared_columns(run_tables, run_names) | {
        "trueBoxes": _serialize_boxes(run_tables[0][BOX_COLUMNS]),
        "runs": [
            _build_prediction_columns(table, PREDICTED_BOX_COLUMNS) | _build_outcome_columns(table)
            for table in run_tables
        ],
        "disagreements": _find_disagreements(run_tables[0], run_tables[-1]).astype(int).tolist(),
    }


def build_label_gallery(labels: pd.DataFrame, name: str) -> dict[str, Any]:
    """Return the gallery data of `labels`, as a single run called `name` that has no true boxes."""
    labels = labels.reset_index(drop=True)
    run_columns = _build_prediction_columns(labels, BOX_COLUMNS) | {"label": labels["label"].tolist()}
    return _build_shared_columns([labels], [name]) | {"runs": [run_columns]}


def _build_shared_columns(run_tables: Sequence[pd.DataFrame], run_names: Sequence[str]) -> dict[str, Any]:
    """Return the data about images and sentences, which is the same for every run."""
    sentences = run_tables[0]
    images = pd.concat(run_tables).groupby("image", sort=False)
    # The "mixed" order has every image's first sentence, then every image's second, and interleaves the splits.
    index_in_image = sentences.groupby(["split", "image"]).cumcount()
    by_index_in_image = sentences.assign(index_in_image=index_in_image).sort_values("index_in_image", kind="stable")
    mixed_ranks = by_index_in_image.groupby("split").cumcount().sort_index()
    return {
        "runNames": run_names,
        "thumbnails": create_thumbnails(images["path"].unique().to_dict()),
        "imageNames": [
            f"{PureWindowsPath(path).name} ({digest[:8]})" for digest, path in images["path"].first().items()
        ],
        "imageSizes": images[["width", "height"]].first().to_numpy().tolist(),
        "imageIndices": pd.factorize(sentences["image"])[0].tolist(),
        "splits": sentences["split"].tolist(),
        "texts": sentences["text"].tolist(),
        "mixedRanks": mixed_ranks.tolist(),
        "kinds": {kind: mask.astype(int).tolist() for kind, mask in classify_sentences(sentences["text"]).items()},
        "outcomeTitles": OUTCOME_TITLES,
    }


def _build_prediction_columns(table: pd.DataFrame, box_columns: list[str]) -> dict[str, Any]:
    scores = table.filter(["score", "present"]).dropna(axis="columns").astype(float).round(3)
    return {"box": _serialize_boxes(table[box_columns]), **scores.to_dict("list")}


def _build_outcome_columns(table: pd.DataFrame) -> dict[str, Any]:
    correct, wrong_anchor, no_anchor = OUTCOME_TITLES
    return {
        "relatedBox": _serialize_boxes(table[RELATED_BOX_COLUMNS]),
        "iou": table["iou"].fillna(0).round(3).tolist(),
        "outcome": np.select([table["correct"], table["covered"]], [correct, wrong_anchor], no_anchor).tolist(),
    }


def _find_disagreements(first: pd.DataFrame, second: pd.DataFrame) -> pd.Series:
    """Flag the sentences where two runs predict different objects, or only one run is correct."""
    boxes = first[PREDICTED_BOX_COLUMNS].to_numpy(), second[PREDICTED_BOX_COLUMNS].to_numpy()
    are_both_missing = np.isnan(boxes).all(axis=(0, 2))
    is_same_object = (compute_exact_iou(*boxes) > IOU_THRESHOLD) | are_both_missing
    return (first["correct"] != second["correct"]) | ~is_same_object


def _serialize_boxes(table: pd.DataFrame) -> list[list[float] | None]:
    boxes = table.to_numpy(float).round(1)
    return [None if np.isnan(box[0]) else box for box in boxes.tolist()]


def encode_data_url(media_type: str, content: bytes) -> str:
    """Return `content` as a base64 data URL."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def create_thumbnails(paths_by_digest: dict[str, Sequence[str]]) -> list[str | None]:
    """Return a WebP data URL for each digest, or None if none of its paths still has that content."""
    max_side = min(MAX_THUMBNAIL_SIDE, int(np.sqrt(MAX_TOTAL_THUMBNAIL_PIXELS / len(paths_by_digest))))
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(_create_thumbnail, paths_by_digest, paths_by_digest.values(), repeat(max_side))
        urls = list(track_progress(results, "Thumbnails", len(paths_by_digest), "image"))
    if missing_count := urls.count(None):
        log.info("%d of %d images are missing or changed, and get blank frames", missing_count, len(urls))
    return urls


def _create_thumbnail(expected_digest: str, paths: Sequence[str], max_side: int) -> str | None:
    for path in paths:
        try:
            content = read_bytes(Path(path), MAX_IMAGE_BYTES)
        except (OSError, ValueError):
            continue
        if hash_image(content) == expected_digest:
            image = open_image(content)
            image.thumbnail((max_side, max_side))
            stream = io.BytesIO()
            image.save(stream, "WEBP", quality=60, method=2)
            return encode_data_url("image/webp", stream.getvalue())
    return None
