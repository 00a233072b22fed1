"""The writer of YOLO data sets for ultralytics: images, a label file for each image, and data.yaml."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from PIL import ExifTags, Image

from svcr import defaults
from svcr.data.images import open_image
from svcr.data.sentences import BOX_COLUMNS
from svcr.data.splits import SplitName
from svcr.extract.masks import Rle, decode_mask
from svcr.labels.formats import encode_jsonl
from svcr.progress import track_progress

VAL_FRACTION = 0.1
MIN_CONTOUR_FRACTION = 0.01  # of the area of a mask's largest contour. Smaller contours are noise from SAM


def write_yolo(labels: pd.DataFrame, class_names: Sequence[str], directory: Path) -> None:
    """Write `labels` as a YOLO data set in the empty `directory`. A class's id is its index in `class_names`."""
    class_ids = {name: class_id for class_id, name in enumerate(class_names)}
    val_digests = _select_val_images(labels)

    def write_image(rows: pd.DataFrame) -> tuple[str, str]:
        """Write one image and its label file. Return its digest, and the copy's path relative to `directory`."""
        digest, path = rows["image"].iloc[0], Path(rows["path"].iloc[0])
        split = "val" if digest in val_digests else "train"
        # The digest separates images of the same name, and ultralytics mishandles dots in a stem.
        stem = f"{path.stem[:80].replace('.', '_')}-{digest[:8]}"
        copy_path = _copy_upright_image(path, directory / "images" / split / stem)
        lines = [
            " ".join([str(class_ids[row["class"]]), *(f"{value:.6f}" for value in _compute_coordinates(row))])
            for row in rows.to_dict("records")
        ]
        (directory / "labels" / split / f"{stem}.txt").write_text("".join(f"{line}\n" for line in lines))
        return digest, copy_path.relative_to(directory).as_posix()

    for subdirectory in ("images", "labels"):
        for split in ("train", "val"):
            (directory / subdirectory / split).mkdir(parents=True)
    rows_by_image = labels.groupby("image", sort=False)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(write_image, (rows for _, rows in rows_by_image))
        copy_paths = dict(track_progress(results, "Copying", len(rows_by_image), "image"))
    config = {
        "train": "images/train",
        "val": "images/val" if val_digests else "images/train",
        "names": dict(enumerate(class_names)),
    }
    header = "# Model-labelled by svcr. So is val, on which a score says only how well these labels were learned.\n"
    (directory / "data.yaml").write_text(header + yaml.safe_dump(config, sort_keys=False), "utf-8")
    (directory / defaults.YOLO_LABELS_FILE_NAME).write_bytes(
        encode_jsonl(labels.assign(path=labels["image"].map(copy_paths), original=labels["path"]))
    )


def _select_val_images(labels: pd.DataFrame) -> set[str]:
    """Return the image digests of the non-training splits, or `VAL_FRACTION` of all if that would be none or all."""
    is_training = labels["split"].map({name: SplitName.parse(name).is_training for name in labels["split"].unique()})
    non_training_digests = set(labels["image"][~is_training])
    digests = sorted(set(labels["image"]))
    if 0 < len(non_training_digests) < len(digests):
        return non_training_digests
    val_count = min(len(digests) - 1, max(1, round(VAL_FRACTION * len(digests))))
    return set(digests[:val_count])


def _copy_upright_image(source: Path, target_stem: Path) -> Path:
    """Copy an image, converting it to an upright JPEG if necessary, and return the copy's path.

    A link would be unsafe, because ultralytics rewrites JPEGs that it considers corrupt.
    """
    with Image.open(source) as image:
        is_compatible = image.mode in ("RGB", "L") and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        suffix = {"JPEG": ".jpg", "PNG": ".png"}.get(image.format or "") if is_compatible else None
    target = target_stem.with_suffix(suffix or ".jpg")
    if suffix:
        shutil.copyfile(source, target)
    else:
        open_image(source).save(target, quality=95)
    return target


def _compute_coordinates(row: dict) -> np.ndarray:
    """Return the box as cx, cy, w, h, or the mask as a flattened polygon, in fractions of the image size."""
    x1, y1, x2, y2 = (row[column] for column in BOX_COLUMNS)
    if "mask" not in row:
        points = np.array([[(x1 + x2) / 2, (y1 + y2) / 2], [x2 - x1, y2 - y1]])
    elif len(points := convert_mask_to_polygon(row["mask"])) < 3:  # a data set can't mix polygons and boxes
        points = np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]])
    return (points / (row["width"], row["height"])).clip(0, 1).flatten()


def convert_mask_to_polygon(rle: Rle) -> np.ndarray:
    """Return the mask's outline as (points, 2) x, y in pixels. An empty mask has no points.

    YOLO allows one polygon for each object, so further components and holes are joined to it by zero-width edges.
    """
    import cv2
    from scipy.spatial import KDTree

    contours, _ = cv2.findContours(np.ascontiguousarray(decode_mask(rle)), cv2.RETR_LIST, cv2.CHAIN_APPROX_TC89_KCOS)
    contours = sorted(contours, key=cv2.contourArea, reverse=True)
    polygon = contours[0][:, 0] if contours else np.zeros((0, 2))
    for contour in contours[1:]:
        if cv2.contourArea(contour) > MIN_CONTOUR_FRACTION * cv2.contourArea(contours[0]):
            distances, nearest_indices = KDTree(polygon).query(contour[:, 0])
            start_index = distances.argmin()
            join_index = nearest_indices[start_index]
            points = np.roll(contour[:, 0], -start_index, 0)
            polygon = np.concatenate([polygon[: join_index + 1], points, points[:1], polygon[join_index:]])
    return polygon + 0.5  # pixel centres
