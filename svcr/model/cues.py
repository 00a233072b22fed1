"""The cues that `plus` adds to each anchor: its class, its colours, and its rank among objects of the same class."""

import torch
from torch import Tensor, nn

from svcr.boxes import compute_centres_and_sizes, compute_intersection
from svcr.model.geometry import BOX_FEATURE_COUNT, compute_box_features
from svcr.model.layers import build_mlp, disable_autocast, standardize
from svcr.model.settings import ModelSettings
from svcr.model.tensors import Images, Widths

PEER_FEATURE_COUNT = 17
HIDDEN_WIDTH = 256


class Cues(nn.Module):
    """The projections that `class_cue`, `colour_cue` and `peer_cue` enable."""

    def __init__(self, settings: ModelSettings, widths: Widths) -> None:
        super().__init__()
        width = settings.width
        self.classes = nn.Linear(widths.extras["classes"], width, bias=False) if settings.class_cue else None
        self.colour = build_mlp(widths.extras["colour"], HIDDEN_WIDTH, width) if settings.colour_cue else None
        peer_input_width = PEER_FEATURE_COUNT + BOX_FEATURE_COUNT
        self.peers = build_mlp(peer_input_width, HIDDEN_WIDTH, width) if settings.peer_cue else None

    def forward(self, anchors: Tensor, images: Images) -> Tensor:
        """Return the (B, K, d) `anchors` plus the enabled cues, or unchanged if there are none."""
        cues = []
        if self.classes is not None:
            cues.append(self.classes(normalize_class_scores(images)))
        if self.colour is not None:
            cues.append(self.colour(4 * images.extras["colour"].float().sqrt() - 0.6))
        if self.peers is not None:
            cues.append(self.peers(torch.cat([compute_peer_features(images), compute_box_features(images.boxes)], -1)))
        # Standardizing each cue weights them equally. Standardizing the sum keeps later gates from saturating.
        return standardize(sum(map(standardize, cues), anchors)) if cues else anchors


def normalize_class_scores(images: Images) -> Tensor:
    """Return the detector's (B, K, classes) scores, scaled to sum to 1 for each anchor."""
    scores = images.extras["classes"].float()
    return scores / scores.sum(-1, keepdim=True).clamp(min=1e-6)


def compute_peer_features(images: Images) -> Tensor:
    """Return (B, K, 17) features that compare each anchor with its peers, the other objects of its class.

    The four coordinates are x, y, size and the bottom edge. The features are, in order: soft counts of the peers with
    a larger value of each (4), with a smaller value (4) and in total (1); the mean offset to the peers (4); and the
    anchor's duplicate score, relative confidence, confidence and log area (4).
    """
    boxes, confidence = images.boxes, images.confidence
    classes = normalize_class_scores(images)
    centre, size = compute_centres_and_sizes(boxes)
    area = size.prod(-1)
    with disable_autocast(classes):
        class_similarity = (classes @ classes.mT).sqrt()  # (B, i, j)
    containment = compute_intersection(boxes[:, :, None], boxes[:, None]) / area[..., None]  # of i's area, in j
    is_more_confident = confidence[:, None] > confidence[..., None]  # j than i
    duplicate_score = (class_similarity * is_more_confident * ((containment - 0.6) / 0.3).clamp(0, 1)).amax(-1)
    relative_confidence = confidence / confidence.amax(1, keepdim=True).clamp(min=1e-9)
    objectness = (2.5 * relative_confidence - 0.25).clamp(0, 1) * (1 - duplicate_score)

    off_diagonal = 1 - torch.eye(boxes.shape[1], device=boxes.device)
    size_weights = (3 * area[:, None] / area[..., None]).clamp(max=1)  # a much smaller j counts less
    peer_weights = class_similarity * off_diagonal * objectness[:, None] * size_weights
    coordinates = torch.stack([*centre.unbind(-1), area.sqrt(), boxes[..., 3]], -1)  # (B, K, 4)
    offsets = coordinates[:, None] - coordinates[:, :, None]  # (B, i, j, 4)
    larger_count = (peer_weights[..., None] * (30 * offsets).sigmoid()).sum(2)
    peer_count = peer_weights.sum(-1, keepdim=True)
    mean_offset = (peer_weights[..., None] * offsets).sum(2) / (peer_count + 0.5)
    count_features = torch.cat([larger_count, peer_count - larger_count, peer_count], -1).log1p() * 2 - 1
    anchor_features = torch.stack(
        [2 * duplicate_score - 1, 2 * relative_confidence - 1, 2 * confidence - 1, (area + 1e-3).log() / 2 + 1.5], -1
    )
    return torch.cat([count_features, 4 * mean_offset, anchor_features], -1)
