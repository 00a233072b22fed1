"""Checks that a cached split is usable: its source files are unchanged, and its true boxes match the anchors."""

import glob
import logging
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from svcr.boxes import compute_exact_iou, match_anchors
from svcr.cache.arrays import READER_THREAD_COUNT, ModelArrays
from svcr.cache.schema import Sources
from svcr.cache.store import Cache, Split
from svcr.data.boxes import BOX_ENCODINGS, BOX_UNITS, MIN_BOXES_TO_INFER_ENCODING, BoxEncoding
from svcr.data.discovery import PRIMARY_TABLE_SUFFIXES, SECONDARY_TABLE_SUFFIXES
from svcr.data.sentences import BOX_COLUMNS
from svcr.errors import SvcrError, format_list
from svcr.files import get_file_stamp, hash_file

MAX_SAMPLED_SENTENCES = 500
MIN_COVERAGE = 0.05  # coverage is the fraction of true boxes that some anchor matches
MIN_COVERAGE_GAIN = 0.4  # a box encoding that adds this much coverage shows that the stored one is wrong
log = logging.getLogger(__name__)


def validate_split_sources(cache: Cache, split: Split, images: bool = True) -> Split:
    """Check that a split's source files have not changed since extraction.

    Absent files are not an error, so that a cache works on a machine without the data.

    Args:
        cache: The cache that contains `split`.
        split: The split to check.
        images: Whether to check the image files as well as the annotation files.

    Returns:
        `split`, with updated image paths if the data was moved or copied together with the cache.

    Raises:
        SvcrError: A checked file has changed.
    """
    advice = f"Run `svcr extract --split {split.info.name}` again, with the same --data and --cache."
    if split.sources:
        source_files = locate_source_files(cache, split.sources)
        for path, digest in zip(source_files, split.sources.files.values(), strict=True):
            if _is_superseded(path) or (path.is_file() and hash_file(path) != digest):
                raise SvcrError(f"{path} has changed since {split.info.name} was extracted into {cache.root}. {advice}")
        if source_files != list(map(Path, split.sources.files)):  # the project was moved or copied
            split = replace(split, table=_relocate_images(cache, split.sources, split.table))
    if images and (changed := _find_changed_images(cache, split.table)):
        raise SvcrError(
            f"These images of {split.info.name} have changed since it was extracted:\n{format_list(changed)}\n{advice}"
        )
    return split


def _is_superseded(path: Path) -> bool:
    """Return whether extraction would now read a table with the same stem and another suffix instead of `path`."""
    siblings = path.parent.glob(f"{glob.escape(path.stem)}.*")
    suffixes = {sibling.suffix.lower() for sibling in siblings if sibling.stem == path.stem}
    if not path.is_file():
        return not suffixes.isdisjoint(PRIMARY_TABLE_SUFFIXES + SECONDARY_TABLE_SUFFIXES)
    return path.suffix.lower() in SECONDARY_TABLE_SUFFIXES and not suffixes.isdisjoint(PRIMARY_TABLE_SUFFIXES)


def _relocate_path(cache: Cache, sources: Sources, path: str) -> Path:
    """Return the path that is relative to `cache.root` as `path` was relative to the cache at extraction."""
    with suppress(ValueError):  # `path` is on another drive
        return Path(os.path.normpath(cache.root.resolve() / os.path.relpath(path, sources.cache)))
    return Path(path)


def _relocate_images(cache: Cache, sources: Sources, table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with the image paths of a moved project. Images outside the project may not have moved."""
    project_directory = os.path.commonpath([sources.cache, *sources.files])
    new_paths = {}
    for old_path in table["path"].unique():
        new_path = _relocate_path(cache, sources, old_path)
        has_moved = Path(old_path).is_relative_to(project_directory) or new_path.is_file()
        new_paths[old_path] = str(new_path) if has_moved else old_path
    return table.assign(path=table["path"].map(new_paths))


def locate_source_files(cache: Cache, sources: Sources) -> list[Path]:
    """Return the annotation files' paths, preferring files that were moved or copied together with the cache."""
    relocated = [_relocate_path(cache, sources, path) for path in sources.files]
    return relocated if relocated[0].is_file() else list(map(Path, sources.files))


def _find_changed_images(cache: Cache, table: pd.DataFrame) -> list[str]:
    """Return the paths whose content differs from the table's digest. A file with an unchanged stamp is not read."""
    seen_files = cache.read_image_index()
    unverified_digests = {}
    for path, digest in dict(zip(table["path"].tolist(), table["image"].tolist(), strict=True)).items():
        with suppress(OSError):
            seen_file = seen_files.get(path)
            if seen_file is None or (seen_file.digest, seen_file.stamp) != (digest, get_file_stamp(path)):
                unverified_digests[path] = digest

    def has_changed(path: str) -> bool:
        with suppress(OSError):
            return not hash_file(Path(path)).startswith(unverified_digests[path])
        return False

    paths = list(filter(os.path.isfile, unverified_digests))
    with ThreadPoolExecutor(READER_THREAD_COUNT) as executor:
        return [path for path, changed in zip(paths, executor.map(has_changed, paths), strict=True) if changed]


def find_missing_images(cache: Cache, split: Split) -> list[str]:
    """Return the image paths that no longer exist, or none if the split's whole data is absent from this machine."""
    paths = split.table["path"].unique().tolist()
    missing = [path for path in paths if not Path(path).is_file()]
    if len(missing) == len(paths) and not (split.sources and locate_source_files(cache, split.sources)[0].is_file()):
        log.info("The source files of %s were not found, so its images keep their extraction paths", split.info.name)
        return []
    return missing


def require_matching_boxes(detector: ModelArrays, splits: Sequence[Split]) -> None:
    """Check on a sample of each split that its true boxes match the detector's anchors.

    If almost none match, a score would measure an error in the annotations instead of the model.

    Raises:
        SvcrError: Coverage is below MIN_COVERAGE, or another box encoding adds at least MIN_COVERAGE_GAIN.
    """
    for split in splits:
        table = split.table[:: math.ceil(len(split.table) / MAX_SAMPLED_SENTENCES)]
        rows = detector.find_rows(table["image"].tolist())
        if (rows < 0).any():  # `Cache.require_rows` reports these when the features are read
            continue
        anchors = detector.read_rows("boxes", rows)
        true_boxes = table[BOX_COLUMNS].to_numpy()
        coverage = match_anchors(anchors, true_boxes).any(1).mean()
        if coverage > 1 - MIN_COVERAGE_GAIN:
            continue
        image_sizes = table[["width", "height"]].to_numpy()
        stated_unit = (split.sources and split.sources.box_unit) or "pixel"
        best_boxes, best_encoding = _find_best_encoding(anchors, true_boxes, image_sizes, stated_unit)
        best_coverage = match_anchors(anchors, best_boxes).any(1).mean()
        # With few boxes, low coverage may only mean that the detector missed those objects.
        has_few_boxes = len(np.unique(true_boxes, axis=0)) < MIN_BOXES_TO_INFER_ENCODING
        has_stated_format = split.sources and split.sources.box_format
        if best_coverage >= coverage + MIN_COVERAGE_GAIN and not (has_few_boxes and has_stated_format):
            advice = (
                f"With another box encoding, {best_coverage:.0%} would match. "
                f"Extract it again with {best_encoding}, or with the correct values of those options."
            )
        elif coverage < MIN_COVERAGE and not has_few_boxes:
            advice = "Check their --box-format and --box-unit, and that the detector suits these objects."
        else:
            continue
        raise SvcrError(
            f"Only {coverage:.0%} of the true boxes of {split.info.name} match any anchor, so it is not scored. "
            f"{advice}"
        )


def _find_best_encoding(
    anchors: np.ndarray, true_boxes: np.ndarray, image_sizes: np.ndarray, stated_unit: str
) -> tuple[np.ndarray, BoxEncoding]:
    """Decode the annotation file's numbers with every box encoding, and return the best boxes and their encoding."""
    # The file's numbers are not stored, so encode the boxes again as xyxy, xywh and cxcywh in `stated_unit`.
    scale = BOX_UNITS[stated_unit]
    top_left, bottom_right = np.split(true_boxes * scale / np.tile(image_sizes, 2) if scale else true_boxes, 2, 1)
    box_sizes = bottom_right - top_left
    possible_numbers = [
        np.hstack([top_left, bottom_right]),
        np.hstack([top_left, box_sizes]),
        np.hstack([(top_left + bottom_right) / 2, box_sizes]),
    ]
    candidates = [
        (encoding.convert_to_corners(numbers, image_sizes), encoding)
        for numbers in possible_numbers
        for encoding in BOX_ENCODINGS
    ]

    def compute_mean_iou(boxes: np.ndarray) -> float:
        return np.nan_to_num(compute_exact_iou(anchors, boxes[:, None])).max(1).mean()

    # Compare IoU instead of coverage: with few boxes, a wrong encoding can match as many as the correct one.
    return max(candidates, key=lambda candidate: compute_mean_iou(candidate[0]))
