"""Selecting anchors from a detector's candidate boxes, for a whole batch at once."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from svcr.extract.frozen import Anchors

AnchorRule = Literal["nms", "grid"]

NMS_IOU = 0.6
REJECTED = -1.0  # the confidence of a candidate that can't be an anchor


def describe_rule(rule: AnchorRule) -> dict[str, object]:
    """Return the entries of a detector's `identity()` that describe `rule`."""
    return {"rule": rule, "iou": NMS_IOU} if rule == "nms" else {"rule": rule}


def convert_to_corners(centre: Tensor, size: Tensor) -> Tensor:
    """Return (..., 4) x1, y1, x2, y2 for boxes with this (..., 2) `centre` and `size`."""
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def scale_to_original(boxes: Tensor, windows: Sequence[Sequence[int]], sizes: Sequence[tuple[int, int]]) -> Tensor:
    """Convert boxes from input coordinates to the original images' pixels, and clip them.

    Args:
        boxes: (images, n, 4) x1, y1, x2, y2.
        windows: The x1, y1, x2, y2 of each image within its input, in the units of `boxes`.
        sizes: Each original image's (width, height).
    """
    geometry = torch.tensor([[*window, *size] for window, size in zip(windows, sizes, strict=True)])
    geometry = geometry.to(boxes.device, torch.float32, non_blocking=True)
    start, end, size = geometry.view(-1, 3, 1, 2).repeat(1, 1, 1, 2).unbind(1)
    return ((boxes - start) / (end - start)).clamp_(0, 1) * size


def reject_empty_boxes(boxes: Tensor, confidence: Tensor) -> Tensor:
    """Return `confidence`, with `REJECTED` for boxes without area. NaN is kept, so that it is reported later."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.where((x2 <= x1) | (y2 <= y1), REJECTED, confidence)


def select_by_nms(boxes: Tensor, confidence: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Select the first `count` boxes that class-agnostic non-maximum suppression keeps.

    torchvision's NMS runs to completion, one image at a time. Stopping at `count` is linear in the number of
    candidates, so no confidence threshold is needed, and a GPU never synchronizes with the host.

    Args:
        boxes: (images, n, 4) x1, y1, x2, y2.
        confidence: (images, n).
        count: The number of boxes to select.

    Returns:
        The confidence and the index of each box, (images, count) each. If fewer remain, the rest are `REJECTED`.
    """
    remaining = reject_empty_boxes(boxes, confidence)
    x1, y1, x2, y2 = boxes.unbind(-1)
    # With x2 and y2 negated, one maximum intersects two boxes. IoU > t iff overlap > t/(1+t) * (area1 + area2).
    table = torch.stack([x1, y1, -x2, -y2, (x2 - x1) * (y2 - y1) * (NMS_IOU / (1 + NMS_IOU))], dim=1)
    edges, threshold_area = table[:, :4], table[:, 4]
    selected = []
    for _ in range(count):
        best_confidence, index = remaining.max(dim=1, keepdim=True)
        selected.append((best_confidence, index))
        selected_box = table.gather(2, index[:, None].expand(-1, 5, -1))  # (images, 5, 1)
        intersection = torch.maximum(edges, selected_box[:, :4])
        sides = (intersection[:, :2] + intersection[:, 2:]).clamp_(max=0)  # minus the overlap's width and height
        remaining.masked_fill_(sides[:, 0] * sides[:, 1] >= threshold_area + selected_box[:, 4], REJECTED)
    confidences, indices = zip(*selected, strict=True)
    return torch.cat(confidences, dim=1), torch.cat(indices, dim=1)


def select_best_cells(boxes: Tensor, objectness: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Select the most confident box of each of the `count` cells with the highest mean objectness.

    Args:
        boxes: (images, cells x boxes per cell, 4) x1, y1, x2, y2.
        objectness: (images, cells, boxes per cell).
        count: The maximum number of cells to select.

    Returns:
        Each cell's mean objectness and its box's index in `boxes`, (images, min(count, cells)) each.
    """
    _, cell_count, boxes_per_cell = objectness.shape
    best_objectness, box_index = reject_empty_boxes(boxes, objectness.flatten(1)).view_as(objectness).max(dim=2)
    mean = torch.where(best_objectness != REJECTED, objectness.mean(dim=2), REJECTED)
    confidence, cell_index = mean.topk(min(count, cell_count), dim=1)
    return confidence, cell_index * boxes_per_cell + box_index.gather(1, cell_index)


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """Return the rows `index` (images, count) of `values` (images, n, width), as (images, count, width)."""
    return values.gather(1, index[..., None].expand(-1, -1, values.shape[-1]))


def split_by_image(boxes: Tensor, confidence: Tensor, classes: Tensor, features: Tensor) -> list[Anchors]:
    """Split (images, count, ...) tensors into each image's `Anchors`, without the trailing `REJECTED` rows."""
    counts = (confidence != REJECTED).sum(dim=1).tolist()
    return [
        Anchors(boxes[row, :count], confidence[row, :count], classes[row, :count], features[row, :count])
        for row, count in enumerate(counts)
    ]
