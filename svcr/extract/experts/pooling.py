"""Averaging a grid of values inside boxes."""

import torch
from torch import Tensor


def pool_boxes(grid: Tensor, boxes: Tensor) -> Tensor:
    """Return the mean of the cells under each box, weighted by each cell's area of overlap with the box.

    Args:
        grid: (images, rows, columns, width).
        boxes: (images, anchors, 4) x1, y1, x2, y2 as fractions of the image.

    Returns:
        (images, anchors, width) in fp32. It is zero for an empty box.
    """
    x1, y1, x2, y2 = boxes.float().unbind(-1)
    row_weights = _compute_interval_coverage(y1, y2, grid.shape[1])
    column_weights = _compute_interval_coverage(x1, x2, grid.shape[2])
    return torch.einsum("par,prcw,pac->paw", row_weights, grid.float(), column_weights)


def compute_cell_coverage(boxes: Tensor, cell_count: int) -> Tensor:
    """Return (..., cell_count, cell_count): the fraction of each box (..., 4) in each cell of a square grid."""
    x1, y1, x2, y2 = boxes.float().unbind(-1)
    row_weights = _compute_interval_coverage(y1, y2, cell_count)
    column_weights = _compute_interval_coverage(x1, x2, cell_count)
    return row_weights[..., :, None] * column_weights[..., None, :]


def _compute_interval_coverage(start: Tensor, end: Tensor, cell_count: int) -> Tensor:
    """Return (..., cell_count): the fraction of each interval in each of the equal cells of [0, 1]."""
    edges = torch.linspace(0, 1, cell_count + 1, device=start.device)
    overlap = edges.clamp(start[..., None], end[..., None]).diff()
    return overlap / overlap.sum(dim=-1, keepdim=True).clamp(min=1e-12)
