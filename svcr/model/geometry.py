"""Features of boxes and of box pairs, and the selection of PRR's pairs. Boxes are in fractions of the image."""

import torch
from torch import Tensor

from svcr.boxes import compute_centres_and_sizes, compute_iou
from svcr.model.tensors import Images, Pairs
from svcr.padding import ABSENT

BOX_FEATURE_COUNT = 9
PAIR_FEATURE_COUNT = 8

DISTANCE_PENALTY = 4.0  # a partner that is 0.25 further away needs e times the confidence


def compute_box_features(boxes: Tensor) -> Tensor:
    """Return (..., 9): the corners, centre, size and square root of the area, each scaled to [-1, 1]."""
    centre, size = compute_centres_and_sizes(boxes)
    return 2 * torch.cat([boxes, centre, size, size.prod(-1, keepdim=True).sqrt()], -1) - 1


def compute_pair_geometry(boxes_i: Tensor, boxes_j: Tensor) -> Tensor:
    """Return geo_ij as (..., 8), for (..., 4) boxes that broadcast against each other.

        geo_ij = [dx, dy, log(w_j/w_i), log(h_j/h_i), distance, cos(theta), sin(theta), IoU]

    (dx, dy) is the offset from i's centre to j's, `distance` is its length, and theta is its angle.
    """
    centre_i, size_i = compute_centres_and_sizes(boxes_i)
    centre_j, size_j = compute_centres_and_sizes(boxes_j)
    offset = centre_j - centre_i
    distance = offset.norm(dim=-1, keepdim=True)
    iou = compute_iou(boxes_i, boxes_j)[..., None]
    theta = torch.atan2(offset[..., 1:], offset[..., :1])
    return torch.cat([offset, (size_j / size_i).log(), distance, theta.cos(), theta.sin(), iou], -1)


def select_pairs(images: Images, partner_count: int | None) -> Pairs:
    """Pair each anchor with the `partner_count` most confident and nearest others, or with all if it is None."""
    mask = images.mask
    image_count, anchor_count = mask.shape
    indices = torch.arange(anchor_count, device=mask.device)
    if partner_count is None or partner_count >= anchor_count:
        partner = indices.expand(image_count, anchor_count, anchor_count)
    else:
        centres, _ = compute_centres_and_sizes(images.boxes)
        log_confidence = images.confidence.clamp(min=1e-9).log().masked_fill(~mask, ABSENT)
        relevance = (
            torch.cdist(centres, centres, compute_mode="donot_use_mm_for_euclid_dist")
            .mul_(-DISTANCE_PENALTY)
            .add_(log_confidence[:, None])
        )
        relevance.diagonal(dim1=1, dim2=2).fill_(2 * ABSENT)
        partner = relevance.topk(partner_count).indices
    pairs = Pairs(partner, partner != indices[:, None])
    return pairs._replace(mask=mask[..., None] & pairs.gather_partners(mask) & pairs.mask)
