"""`svcr cache info`: a summary of a cache's contents and completeness."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from svcr import defaults
from svcr.boxes import match_anchors
from svcr.cache.arrays import ModelArrays, compute_phrase_keys
from svcr.cache.schema import ModelInfo
from svcr.cache.store import Cache, Split
from svcr.data.sentences import BOX_COLUMNS
from svcr.display import format_megabytes, format_table
from svcr.files import get_directory_size

REPORTED_ANCHOR_COUNTS = (1, 2, 4, 8, 12, 17, 24, 32, 64, 128, 256, 512)  # the values of K for ceilings
SENTENCE_BATCH_SIZE = 50_000


@dataclass
class CachedModel:
    """The summary of one cached model."""

    label: str
    fingerprint: str
    detector: str | None  # for an expert, the fingerprint of the detector whose boxes it pooled
    options: dict[str, Any]
    precision: str
    anchors: int
    rows: int
    size: int  # in bytes


@dataclass
class CachedSplit:
    """The summary of one cached split. `images`, `sentences` and `left_out` are counts."""

    split: str
    images: int
    sentences: int
    left_out: int
    missing: dict[str, int]  # by model label, the number of images or phrases without a row
    ceilings: dict[str, dict[int, float]]  # by detector label and then by K, in percent


@dataclass
class CacheInfo:
    """The result of `cache_info`. `str()` formats it as tables."""

    cache: Path
    size: int  # in bytes
    models: list[CachedModel]  # each detector, followed by its experts; then the text towers
    splits: list[CachedSplit]

    def __str__(self) -> str:
        models = [
            {
                "model": f"+ {model.label}" if model.detector else model.label,
                "options": " ".join(f"{key}={value}" for key, value in model.options.items() if value is not None),
                "precision": model.precision,
                "anchors": model.anchors,
                "rows": model.rows,
                "size": format_megabytes(model.size),
            }
            for model in self.models
        ]
        splits = [
            {
                "split": split.split,
                "images": split.images,
                "sentences": split.sentences,
                "left out": split.left_out,
                "features": _format_completeness(split.missing),
            }
            for split in self.splits
        ]
        ceilings = [
            {"ceiling (%)": split.split, "detector": label} | {f"K={k}": value for k, value in ceiling_by_k.items()}
            for split in self.splits
            for label, ceiling_by_k in split.ceilings.items()
        ]
        tables = [format_table(rows) for rows in (models, splits, ceilings) if rows]
        return "\n\n".join([f"{self.cache} ({format_megabytes(self.size)})", *tables])


def _format_completeness(missing: dict[str, int]) -> str:
    descriptions = [f"{label} lacks {count:,}" for label, count in missing.items() if count]
    return "; ".join(descriptions) or ("complete" if missing else "none")


def cache_info(cache: str | Path = defaults.CACHE_DIRECTORY) -> CacheInfo:
    """Return a cache's models, splits, completeness, size and ceilings, without reading any features."""
    store = Cache(cache)
    model_groups = [[detector, *store.list_experts(detector)] for detector in store.list_detectors()]
    towers = [model for model in store.list_models() if model.info.of_phrases]
    return CacheInfo(
        cache=store.root,
        size=store.compute_size(),
        models=[
            *(_summarize_model(model) for group in model_groups for model in group),
            *map(_summarize_model, towers),
        ],
        splits=[_summarize_split(store, name, model_groups) for name in store.list_split_names()],
    )


def _summarize_model(model: ModelArrays) -> CachedModel:
    info = model.info
    return CachedModel(
        label=info.label,
        fingerprint=info.fingerprint,
        detector=info.detector,
        options=info.options,
        precision=info.precision,
        anchors=info.anchors,
        rows=sum(len(record.keys) for record in model.records.values()),
        size=get_directory_size(model.directory),
    )


def _summarize_split(store: Cache, name: str, model_groups: list[list[ModelArrays]]) -> CachedSplit:
    """Each of `model_groups` is a detector followed by its experts."""
    split = store.read_split(name)
    images = split.table["image"].unique().tolist()
    missing, ceilings = {}, {}
    for group in model_groups:
        detector = group[0]
        for model, rows in zip(group, store.locate_rows(group, images), strict=True):
            missing[model.info.label] = int((rows < 0).sum())
        for vlm in (model.info for model in group if model.info.phrases):
            if missing_count := _count_missing_phrases(store, vlm, detector.info, split):
                missing[f"the phrases of {vlm.label}"] = missing_count
        if (percentages := compute_ceilings(detector, split)) is not None:
            anchor_counts = [*(k for k in REPORTED_ANCHOR_COUNTS if k < len(percentages)), len(percentages)]
            ceilings[detector.info.label] = {k: float(percentages[k - 1]) for k in anchor_counts}
    return CachedSplit(name, len(images), len(split.table), split.info.left_out, missing, ceilings)


def _count_missing_phrases(store: Cache, vlm: ModelInfo, detector: ModelInfo, split: Split) -> int:
    from svcr.guide.background import list_required_phrases  # deferred, because it imports torch

    phrases = list_required_phrases(detector.class_names, split.table["text"].unique())
    tower = store.find_model(str(vlm.phrases))
    return int((tower.find_rows(compute_phrase_keys(phrases)) < 0).sum()) if tower else len(phrases)


def compute_ceilings(detector: ModelArrays, split: Split) -> np.ndarray | None:
    """Compute the highest accuracy that the detector's anchors allow on `split`, for each anchor count K.

    Returns:
        An (anchors,) array whose entry K - 1 is the percentage of true boxes that one of the first K anchors matches.
        None if the split has no true box, or if the detector has no row for an image that has one.
    """
    table = split.table.dropna(subset=BOX_COLUMNS)
    rows = detector.find_rows(table["image"].tolist())
    if table.empty or (rows < 0).any():
        return None
    unique_rows, image_indices = np.unique(rows, return_inverse=True)
    anchors = detector.read_rows("boxes", unique_rows)
    true_boxes = table[BOX_COLUMNS].to_numpy()
    covered_counts = np.zeros(detector.info.anchors)
    for start in range(0, len(table), SENTENCE_BATCH_SIZE):
        batch = slice(start, start + SENTENCE_BATCH_SIZE)
        matches = match_anchors(anchors[image_indices[batch]], true_boxes[batch])
        covered_counts += np.logical_or.accumulate(matches, axis=1).sum(0)
    return 100 * covered_counts / len(table)
