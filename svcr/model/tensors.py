"""The model's inputs and outputs.

In shapes, B counts images, K anchors per image, S sentences per image and m partners per anchor. d is the model's
`width`. An image with fewer than K detections is padded.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

EXTRAS = ("depth", "classes", "colour", "vlm", "crops")  # the optional per-anchor keys of a batch

Batch = dict[str, Tensor]  # docs/python.md lists its keys


@dataclass(frozen=True)
class Widths:
    """The widths of the cached inputs, from which a model sizes its first layers.

    Attributes:
        features: The width of each tensor in `Images.features`.
        extras: The width of each tensor in `Images.extras`, by name. That of `depth` is 1.
    """

    features: list[int]
    extras: dict[str, int] = field(default_factory=dict)


class Images(NamedTuple):
    """The frozen models' outputs for a batch of images.

    Attributes:
        features: (B, K, width) tensors: the detector's, then each expert's.
        boxes: (B, K, 4) x1, y1, x2, y2, in fractions of the image's width and height.
        mask: (B, K) True for a detected anchor, and False for padding.
        confidence: (B, K) the detector's confidence, from 0 to 1.
        extras: (B, K, ...) tensors by name: those of `depth`, `classes`, `colour`, `vlm` and `crops` that are in use.
    """

    features: list[Tensor]
    boxes: Tensor
    mask: Tensor
    confidence: Tensor
    extras: dict[str, Tensor]

    @classmethod
    def from_batch(cls, batch: Batch) -> Self:
        """Select the image tensors of `batch`, and convert its boxes from pixels to fractions."""
        return cls(
            features=[values for name, values in batch.items() if name.startswith("features.")],
            boxes=batch["boxes"] / batch["size"].tile(2)[:, None],
            mask=batch["mask"],
            confidence=batch["confidence"],
            extras={name: batch[name] for name in EXTRAS if name in batch},
        )


class Pairs(NamedTuple):
    """The ordered pairs (i, j) that PRR scores. Each anchor i has m partners j.

    Attributes:
        partner: (B, K, m) the index j. If m = K, the partners are all the anchors, in order.
        mask: (B, K, m) False where i or j is padding, or i equals j.
    """

    partner: Tensor
    mask: Tensor

    def gather_partners(self, values: Tensor) -> Tensor:
        """Return (B, K, m, ...): for each pair, anchor j's entry in the (B, K, ...) `values`."""
        image_count, anchor_count, partner_count = self.partner.shape
        if partner_count == anchor_count:
            return values[:, None].expand(image_count, anchor_count, *values.shape[1:])
        flat_indices = self.partner + anchor_count * torch.arange(image_count, device=values.device)[:, None, None]
        return values.flatten(0, 1).index_select(0, flat_indices.flatten()).unflatten(0, self.partner.shape)

    def sum_per_anchor(self, values: Tensor) -> Tensor:
        """Return (B, S, K): the sum of the (B, S, K, m) `values` over the pairs in which an anchor is i or j."""
        if values.shape[-1] == values.shape[-2]:
            return values.sum(-1) + values.sum(-2)
        flat_values = values.flatten(2)
        return values.sum(-1).scatter_add(2, self.partner.flatten(1)[:, None].expand_as(flat_values), flat_values)

    def broadcast_to_pairs(self, values: Tensor) -> Tensor:
        """Return (B, S, K, m): i's plus j's entry in the (B, S, K) `values`. It is the adjoint of `sum_per_anchor`."""
        if self.partner.shape[-1] == self.partner.shape[-2]:
            return values[..., None] + values[..., None, :]
        values_j = values.gather(2, self.partner.flatten(1)[:, None].expand(-1, values.shape[1], -1))
        return values_j.unflatten(2, self.partner.shape[1:]).add_(values[..., None])


class ImageEmbedding(NamedTuple):
    """The result of `SVCR.encode_image`. It depends on no sentence, so one serves any number of queries.

    Attributes:
        images: The inputs.
        anchors: (B, K, d) a_i.
        objects: (B, K, d) o_i, which have unit length if `similarity` is "cosine".
        pairs: The pairs to score, or None unless `relations` is "prr".
    """

    images: Images
    anchors: Tensor
    objects: Tensor
    pairs: Pairs | None


class Scores(NamedTuple):
    """The result of `SVCR.score`, for S sentences against each of B images. Padding scores `ABSENT`, which is -1e9.

    Attributes:
        unary: (B, S, K) o_i . s_c, divided by `temperature` if `similarity` is "cosine".
        pair: (B, S, K, m) r_ij . s, in the order of `Pairs.partner`, or None if the embedding has no pairs.
    """

    unary: Tensor
    pair: Tensor | None


class Output(NamedTuple):
    """The result of `SVCR.forward` on a training batch, in which sentence b describes image b.

    Attributes:
        embedding: The encoded images.
        s: (B, d) the sentences.
        s_c: (B, d) their subject chunks.
        scores: Every sentence against every image, so S = B. `scores.pair` is None if no loss needs it.
        negatives: (images, sentences) True where an image is a valid negative for a sentence.
        pseudo_scores: Each image against its own pseudo-queries, or None if `practice` is 0.
    """

    embedding: ImageEmbedding
    s: Tensor
    s_c: Tensor
    scores: Scores
    negatives: Tensor
    pseudo_scores: Scores | None
