"""Rules for words of position, order, size and relation.

S sentences are scored against each of B images with K anchors. `boxes` are (B, K, 4), in fractions of the image.
"""

import torch
from torch import Tensor

from svcr.boxes import compute_centres_and_sizes, compute_iou, compute_nesting
from svcr.guide.config import GuideConfig

DIRECTIONS = ("left", "right", "top", "bottom", "middle", "near", "far", "large", "small", "tall", "short")
RELATIONS = (*DIRECTIONS, "beside")  # "above the dog" means further towards the top than the dog


def compute_position_features(boxes: Tensor) -> Tensor:
    """Return (B, K, DIRECTIONS): each box's coordinate along each direction. A nearer box is larger and ends lower."""
    centre, size = compute_centres_and_sizes(boxes)
    (x, y), area, height = centre.unbind(-1), size.prod(-1), size[..., 1]
    middle = -(x - 0.5).abs() - (y - 0.5).abs() / 2
    near, large = boxes[..., 3] + area.sqrt() / 2, area.log() / 8
    return torch.stack([-x, x, -y, y, middle, near, -near, large, -large, height, -height], -1)


def compute_position_logits(boxes: Tensor, directions: Tensor, config: GuideConfig) -> Tensor:
    """Return (B, S, K) logits that increase along the `directions` (B, S, DIRECTIONS) that each sentence names."""
    return (directions * boxes.new_tensor(config.direction_weights)) @ compute_position_features(boxes).mT


def count_preceding_objects(boxes: Tensor, directions: Tensor, logits: Tensor, config: GuideConfig) -> Tensor:
    """Return (B, S, K) soft counts of the matching objects that lie further along `directions` than each anchor.

    An anchor matches if its `logits` (B, S, K) are near the best. Of two boxes on one object, only the better counts.
    """
    is_duplicate = ((compute_nesting(boxes) - 0.6) / 0.3).clamp(0, 1)[:, None]  # (B, 1, i, j)
    is_match = (3 + (logits - logits.amax(-1, keepdim=True)) / 2).sigmoid()
    is_better = logits[..., None, :] > logits[..., None]
    is_match = is_match * (1 - (is_duplicate * is_better * is_match[..., None, :]).amax(-1))
    position = directions @ compute_position_features(boxes).mT
    precedes = ((position[..., None, :] - position[..., None]) / config.position_tolerance).sigmoid()
    return (precedes * (1 - is_duplicate) * is_match[..., None, :]).sum(-1)


def score_relations(boxes: Tensor, relation: Tensor, landmark_probabilities: Tensor, config: GuideConfig) -> Tensor:
    """Return (B, S, i, j): how well "i RELATION j" holds, times the probability that j is the landmark.

    `relation` is one-hot (B, S, RELATIONS), and `landmark_probabilities` is (B, S, K).
    """
    first, second = boxes[:, :, None], boxes[:, None]
    gap = torch.maximum(second[..., :2] - first[..., 2:], first[..., :2] - second[..., 2:]).amax(-1).clamp(min=0)
    centre_distance = (compute_centres_and_sizes(first)[0] - compute_centres_and_sizes(second)[0]).abs().sum(-1)
    proximity = (-(gap + 0.3 * centre_distance) / config.relation_distance).exp()
    proximity = proximity * (1 - compute_iou(first, second)).square()
    position = relation[..., :-1] @ compute_position_features(boxes).mT
    is_ordered = ((position[..., None] - position[..., None, :]) / config.position_tolerance).sigmoid()
    return proximity[:, None] * is_ordered.maximum(relation[..., -1:, None]) * landmark_probabilities[..., None, :]
