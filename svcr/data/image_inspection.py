"""Hashing and validation of every image before any model runs, so that all errors are reported together."""

import hashlib
import logging
import os
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import nan
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from svcr.data.boxes import resolve_boxes
from svcr.data.files import describe_error, read_bytes
from svcr.data.images import MAX_IMAGE_BYTES, validate_image
from svcr.data.sentences import BOX_COLUMNS, Annotations
from svcr.errors import SvcrError, format_list
from svcr.files import get_file_stamp
from svcr.progress import track_progress

log = logging.getLogger(__name__)


class ImageFile(NamedTuple):
    """The content digest, size in pixels and file stamp of a valid image file."""

    digest: str
    width: int  # Upright, after any EXIF rotation.
    height: int
    stamp: str  # Changes whenever the file is written, even if its modification time is restored.


def hash_image(content: bytes) -> str:
    """Return the digest of an image file's bytes, which identifies the image in the cache."""
    return hashlib.sha256(content).hexdigest()[:32]


def inspect_images(paths: Sequence[str], known: Mapping[str, ImageFile]) -> tuple[dict[str, ImageFile], dict[str, str]]:
    """Hash and validate the images at `paths`, in parallel.

    Args:
        paths: Image files. Duplicates are read once.
        known: Earlier results by path. A file whose stamp is unchanged is not read again.

    Returns:
        The valid files by path, and the error message for each other path.
    """
    files = {}
    errors = {}
    pending_stamps = {}
    for path in dict.fromkeys(paths):
        try:
            stamp = get_file_stamp(path)
        except (OSError, ValueError) as error:
            errors[path] = describe_error(error)
            continue
        if path in known and known[path].stamp == stamp:
            files[path] = known[path]
        else:
            pending_stamps[path] = stamp

    with ThreadPoolExecutor(min(16, 2 * (os.cpu_count() or 1))) as pool:
        results = zip(pending_stamps, pool.map(_inspect_image, pending_stamps, pending_stamps.values()), strict=True)
        for path, result in track_progress(results, "Checking images", len(pending_stamps), "image"):
            if isinstance(result, ImageFile):
                files[path] = result
            else:
                errors[path] = result
    return files, errors


def _inspect_image(path: str, stamp: str) -> ImageFile | str:
    try:
        content = read_bytes(Path(path), MAX_IMAGE_BYTES)
        return ImageFile(hash_image(content), *validate_image(content), stamp)
    except Exception as error:  # Pillow's decoders raise many exception types for a corrupt file.
        return describe_error(error)


def attach_images[Key: Hashable](
    splits: Mapping[Key, Annotations],
    files: Mapping[str, ImageFile],
    image_errors: Mapping[str, str],
    skip_bad_images: bool,
) -> dict[Key, Annotations]:
    """Add each row's image digest (`image`) and actual size, and convert its box to corners in pixels.

    Args:
        splits: The annotations to complete, by split name.
        files: The valid images from `inspect_images`.
        image_errors: The error messages from `inspect_images`.
        skip_bad_images: Whether to drop the rows of unusable images, and count them in `left_out`, instead of raising.

    Raises:
        SvcrError: Lists all unusable images and invalid boxes. It is always raised if a split would be empty.
    """
    attached = {}
    box_errors = []
    all_unusable: dict[str, str] = {}
    for key, split in splits.items():
        table = split.table
        unusable = _find_unusable_images(table, files, image_errors)
        all_unusable |= unusable
        usable_rows = table[~table["path"].isin(unusable)].reset_index(drop=True)
        row_files = [files[path] for path in usable_rows["path"].tolist()]
        usable_rows = usable_rows.assign(
            ref=pd.factorize(usable_rows["ref"])[0],
            image=[file.digest for file in row_files],
            width=[file.width for file in row_files],
            height=[file.height for file in row_files],
        )
        try:
            usable_rows[BOX_COLUMNS] = resolve_boxes(usable_rows, split)
        except SvcrError as error:
            if split.needs_boxes:
                box_errors.append(f"{key}: {error}")
            elif not split.is_published:
                log.info("%s: ignoring all boxes, which affects only --use-boxes. %s", key, error)
                usable_rows[BOX_COLUMNS] = nan
        attached[key] = replace(split, table=usable_rows, left_out=split.left_out + len(table) - len(usable_rows))

    messages = []
    empty_splits = ", ".join(str(key) for key, split in attached.items() if split.table.empty)
    if empty_splits or (all_unusable and not skip_bad_images):
        advice = (
            f"No rows of {empty_splits} would remain, so --skip-bad-images does not apply. Supply the images, or "
            "correct their paths or annotated sizes; `svcr download` fetches those of the RefCOCO datasets."
            if empty_splits
            else "Restore these files, or pass --skip-bad-images to skip their sentences."
        )
        lines = format_list([f"{path}: {reason}" for path, reason in all_unusable.items()])
        messages.append(f"{len(all_unusable):,} of the images cannot be used:\n{lines}\n{advice}")
    messages += box_errors
    if messages:
        raise SvcrError("\n\n".join(messages))
    return attached


def _find_unusable_images(
    table: pd.DataFrame, files: Mapping[str, ImageFile], image_errors: Mapping[str, str]
) -> dict[str, str]:
    unusable = {}
    for path, width, height in table[["path", "width", "height"]].drop_duplicates().itertuples(index=False):
        if path in image_errors:
            unusable[path] = image_errors[path]
        elif mismatch := describe_size_mismatch((files[path].width, files[path].height), (width, height)):
            unusable[path] = mismatch
    return unusable


def describe_size_mismatch(actual_size: tuple[int, int], annotated_size: tuple[int, int]) -> str | None:
    """Return an error message if the two (width, height) sizes differ. An annotated size of (0, 0) means unknown."""
    if annotated_size in (actual_size, (0, 0)):
        return None
    return "it is {} x {}, but its annotations say {} x {}".format(*actual_size, *annotated_size)
