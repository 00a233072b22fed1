"""Test-time augmentation for detectors.

A detector has low confidence in objects outside its training classes. Averaging over several views of the image
ranks those objects above spurious boxes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from PIL import ImageOps
from PIL.Image import Image
from torch import Tensor

from svcr.boxes import compute_iou
from svcr.extract.detectors import selection
from svcr.extract.frozen import Anchors, Detector
from svcr.extract.resize import limit_size

QUARTER_SIDE = 0.62  # as a fraction of the image's side, so that the quarters overlap
EDGE_MARGIN = 0.008  # as a fraction of a quarter's side: a box this close to an inner edge is truncated


class View(NamedTuple):
    """The input of one detector pass. `corner` and `side` are its crop window, as fractions of the image."""

    number: int  # the lowest value of `--views` that includes it. Passes with the same number form one view
    corner: tuple[float, float] = (0, 0)
    side: float = 1
    upside_down: bool = False


# The original image, then with autocontrast: the whole image, that flipped vertically, and its four quarters.
VIEWS = [
    View(1),
    View(2),
    View(3, upside_down=True),
    *(View(4, (x, y), QUARTER_SIDE) for x in (0, 1 - QUARTER_SIDE) for y in (0, 1 - QUARTER_SIDE)),
]


def build_views(detector: Detector) -> list[View]:
    """Return the passes that `detector.views` selects."""
    return [view for view in VIEWS if view.number <= detector.views]


def prepare_views(detector: Detector, image: Image) -> Tensor:
    """Return (passes, ...): the detector's input for each of `build_views(detector)`."""
    image = limit_size(image) if detector.views > 1 else image
    inputs = [detector.prepare(image)]
    for _, (x, y), side, upside_down in build_views(detector)[1:]:
        window = x * image.width, y * image.height, min(x + side, 1) * image.width, min(y + side, 1) * image.height
        augmented = ImageOps.autocontrast(image.resize(image.size, box=window), cutoff=1)
        inputs.append(detector.prepare(ImageOps.flip(augmented) if upside_down else augmented))
    return torch.stack(inputs)


def merge_views(detections: Sequence[Anchors], image_size: tuple[int, int], count: int) -> Anchors:
    """Merge the anchors of one image's passes. An anchor's confidence becomes its mean over the views.

    Args:
        detections: The detector's result for each input from `prepare_views`.
        image_size: The original image's (width, height).
        count: The maximum number of anchors to return.
    """
    views = VIEWS[: len(detections)]
    detections = [_map_to_image(anchors, view, image_size) for anchors, view in zip(detections, views, strict=True)]
    boxes, confidence, classes, features = (
        torch.cat(tensors) for tensors in zip(*(vars(anchors).values() for anchors in detections), strict=True)
    )
    if not len(boxes):
        return detections[0]
    boxes_per_view = [0] * views[-1].number
    for anchors, view in zip(detections, views, strict=True):
        boxes_per_view[view.number - 1] += len(anchors.boxes)
    match_confidence = (compute_iou(boxes[:, None], boxes) > selection.NMS_IOU) * confidence
    best_per_view = [columns.amax(1) for columns in match_confidence.split(boxes_per_view, 1) if columns.numel()]
    # A box's original confidence breaks the tie among the views' boxes for one object.
    mean_confidence = (torch.stack(best_per_view).sum(0) / len(boxes_per_view)).lerp(confidence, 1e-3)
    confidence, index = selection.select_by_nms(boxes[None], mean_confidence[None], count)
    boxes, classes, features = (selection.gather_rows(values[None], index) for values in (boxes, classes, features))
    return selection.split_by_image(boxes, confidence, classes, features)[0]


def _map_to_image(anchors: Anchors, view: View, image_size: tuple[int, int]) -> Anchors:
    """Convert a pass's boxes to the original image's coordinates, dropping those that a quarter's edge truncates."""
    if view.upside_down:
        x1, y1, x2, y2 = anchors.boxes.unbind(-1)
        height = image_size[1]
        return replace(anchors, boxes=torch.stack([x1, height - y2, x2, height - y1], -1))
    if view.side == 1:
        return anchors
    scale, corner = anchors.boxes.new_tensor(image_size * 2), anchors.boxes.new_tensor(view.corner * 2)
    relative = anchors.boxes / scale
    is_truncated = torch.where(corner[:2] > 0, relative[:, :2] < EDGE_MARGIN, relative[:, 2:] > 1 - EDGE_MARGIN).any(-1)
    mapped = replace(anchors, boxes=(corner + view.side * relative).clamp(max=1) * scale)
    return Anchors(*(tensor[~is_truncated] for tensor in vars(mapped).values()))
