"""Box geometry, for NumPy arrays and torch tensors alike. A box is x1, y1, x2, y2 on the last axis.

`torchvision.ops` is not used, because importing it takes longer than a prediction. Tests compare the two.
"""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

IOU_THRESHOLD = 0.5  # a predicted box is correct above it
MIN_SIDE = 1e-4  # of a box in fractions of its image, so that an empty anchor has a finite log size


def compute_area[Array: (np.ndarray, "Tensor")](boxes: Array, min_side: float = 0) -> Array:
    """Return the (...) areas of (..., 4) `boxes`, with each side at least `min_side`."""
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=min_side).prod(-1)


def compute_centres_and_sizes[Array: (np.ndarray, "Tensor")](boxes: Array) -> tuple[Array, Array]:
    """Return the (..., 2) centres, and the (..., 2) widths and heights, of `boxes` in fractions of the image."""
    top_left, bottom_right = boxes[..., :2], boxes[..., 2:]
    return (top_left + bottom_right) / 2, (bottom_right - top_left).clip(min=MIN_SIDE)


def compute_intersection[Array: (np.ndarray, "Tensor")](first: Array, second: Array) -> Array:
    """Return the area that two broadcast (..., 4) arrays of boxes share."""
    sides = first[..., 2:].clip(max=second[..., 2:]) - first[..., :2].clip(min=second[..., :2])
    return sides.clip(min=0).prod(-1)


def compute_iou[Array: (np.ndarray, "Tensor")](first: Array, second: Array) -> Array:
    """Return the IoU of two broadcast (..., 4) arrays of boxes. It is NaN where a box is NaN."""
    intersection = compute_intersection(first, second)
    return intersection / (compute_area(first, MIN_SIDE) + compute_area(second, MIN_SIDE) - intersection)


def compute_nesting(boxes: "Tensor") -> "Tensor":
    """Return (B, K, K) for (B, K, 4) `boxes`: the fraction of the smaller of two boxes that lies in the larger."""
    area = compute_area(boxes, MIN_SIDE)
    return compute_intersection(boxes[:, :, None], boxes[:, None]) / area[:, :, None].minimum(area[:, None])


def compute_exact_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return `compute_iou` in float64, for boxes in pixels that are compared with `IOU_THRESHOLD`."""
    return compute_iou(first.astype(np.float64), second.astype(np.float64))


def match_anchors(anchors: np.ndarray, true_boxes: np.ndarray) -> np.ndarray:
    """Return (sentences, K) flags: which of the (sentences, K, 4) `anchors` match the (sentences, 4) `true_boxes`."""
    return compute_exact_iou(anchors, true_boxes[:, None]) > IOU_THRESHOLD


def suppress_duplicates(order: "Tensor", is_duplicate: "Tensor") -> "Tensor":
    """Run greedy suppression under any criterion.

    Args:
        order: (B, S, K) indices of each image's boxes, best first, for each of S rankings.
        is_duplicate: (B, K, K) flags, True where box i suppresses box j. The diagonal is False.

    Returns:
        (B, S, K) flags, True for each box that a better surviving box suppresses.
    """
    suppressed = is_duplicate.new_zeros(order.shape)
    for index in order.unbind(-1):
        duplicates = is_duplicate.gather(1, index[..., None].expand_as(order))
        suppressed |= duplicates & ~suppressed.gather(-1, index[..., None])
    return suppressed
