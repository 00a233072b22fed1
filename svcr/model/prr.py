"""Pairwise relational representation (PRR): a vector r_ij for each ordered pair of anchors.

Neither z_ij nor r_ij is materialized, because both have K^2 rows per image.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from svcr.model.geometry import PAIR_FEATURE_COUNT, compute_pair_geometry
from svcr.model.layers import build_mlp, standardize
from svcr.model.tensors import Pairs
from svcr.padding import ABSENT

GEOMETRY_WIDTH = 32
MAX_TILE_ELEMENTS = 600_000  # of the hidden layer on a CPU, so that a tile fits in the processor's cache


class PairMLP(nn.Module):
    """A two-layer MLP of z_ij. Its first layer is stored as one block for each part of z_ij."""

    def __init__(self, width: int, hidden_width: int, output_width: int) -> None:
        super().__init__()
        self.for_i = nn.Linear(width, hidden_width)
        self.for_j = nn.Linear(width, hidden_width, bias=False)
        self.for_geometry = nn.Linear(GEOMETRY_WIDTH, hidden_width, bias=False)
        self.last = nn.Linear(hidden_width, output_width)

    def iter_hidden_tiles(
        self, a: Tensor, geometry: Tensor, pairs: Pairs, *extra_tensors: Tensor
    ) -> Iterator[tuple[Tensor, ...]]:
        """Compute the hidden layer in tiles of a few images.

            z_ij = [a_i, a_j, MLP(geo_ij)]
            hidden_ij = relu(W z_ij + b) = relu(for_i(a_i) + for_j(a_j) + for_geometry(MLP(geo_ij)))

        Args:
            a: (B, K, d) the anchors.
            geometry: (B, K, m, GEOMETRY_WIDTH) MLP(geo_ij).
            pairs: The partners j of each anchor i.
            *extra_tensors: (B, ...) tensors to split into the same tiles.

        Yields:
            The tile's (images, K, m, hidden_width) activations, followed by its rows of each extra tensor.
        """
        elements_per_image = pairs.partner[0].numel() * self.last.in_features
        tile_size = max(1, MAX_TILE_ELEMENTS // elements_per_image) if a.is_cpu else len(a)
        tensors = self.for_i(a), self.for_j(a), geometry, *pairs, *extra_tensors
        tiles = zip(*(tensor.split(tile_size) for tensor in tensors), strict=True)
        for term_i, term_j, geo, partner, mask, *extra_rows in tiles:
            term_j = Pairs(partner, mask).gather_partners(term_j)
            yield self.for_geometry(geo).add_(term_i[:, :, None]).add_(term_j).relu_(), *extra_rows


class PRR(nn.Module):
    """The pair branch. `geometry` is the MLP of geo_ij, `gate` is MLP_gate, and `relation` is MLP_rel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.geometry = build_mlp(PAIR_FEATURE_COUNT, GEOMETRY_WIDTH, GEOMETRY_WIDTH)
        self.gate = PairMLP(width, width // 4, 1)
        self.relation = PairMLP(width, width, width)

    def score_pairs(self, a: Tensor, boxes: Tensor, pairs: Pairs, s: Tensor, prior: Tensor | None = None) -> Tensor:
        """Return r_ij . s as (B, S, K, m), with `ABSENT` for masked pairs.

            r_ij = sigmoid(MLP_gate(z_ij)) * MLP_rel(z_ij)

        The gate is a scalar, so MLP_rel's last layer (W, b) is applied to the sentence instead of to each pair:

            r_ij . s = gate_ij * (hidden_ij . W^T s + b . s)

        Args:
            a: (B, K, d) the anchors.
            boxes: (B, K, 4) their boxes, in fractions of the image.
            pairs: The pairs to score.
            s: (B, S, d) sentences for each image, or (1, S, d) sentences for all images.
            prior: (B, K). If given, prior_i + prior_j is added to the score of each pair.
        """
        geometry = self._encode_geometry(boxes, pairs)
        last_layer = self.relation.last
        projected_s = linear(s, last_layer.weight.T).expand(len(a), -1, -1)
        tiles = self.relation.iter_hidden_tiles(a, geometry, pairs, projected_s)
        ungated = torch.cat([(hidden.flatten(1, 2) @ queries.mT).mT for hidden, queries in tiles])  # (B, S, K x m)
        ungated = ungated.float().add_((s * last_layer.bias).sum(-1, keepdim=True))
        gate = self._compute_gate(a, geometry, pairs).flatten(1)[:, None]
        mask = pairs.mask.flatten(1)[:, None]
        bias = ABSENT * ~mask
        if prior is not None:
            bias = bias + (prior[:, :, None] + pairs.gather_partners(prior)).flatten(1)[:, None] * mask
        return torch.addcmul(bias, ungated, gate * mask).unflatten(2, pairs.partner.shape[1:])

    def average_relations(self, a: Tensor, boxes: Tensor, pairs: Pairs) -> Tensor:
        """Return the mean of r_ij over j as (B, K, d), which URR adds to o_i."""
        geometry = self._encode_geometry(boxes, pairs)
        last_layer = self.relation.last
        weights = self._compute_gate(a, geometry, pairs) * pairs.mask / pairs.mask.sum(-1, keepdim=True).clamp(min=1)
        tiles = self.relation.iter_hidden_tiles(a, geometry, pairs, weights)
        pooled = torch.cat([(tile_weights[:, :, None] @ hidden)[:, :, 0] for hidden, tile_weights in tiles])
        return linear(pooled, last_layer.weight) + weights.sum(-1, keepdim=True) * last_layer.bias

    def _encode_geometry(self, boxes: Tensor, pairs: Pairs) -> Tensor:
        """Return MLP(geo_ij) as (B, K, m, GEOMETRY_WIDTH)."""
        encoded = self.geometry(compute_pair_geometry(boxes[:, :, None], pairs.gather_partners(boxes)))
        # Without standardization, the much wider a_i and a_j dominate z_ij, and relations are learned slowly.
        return standardize(encoded).to(encoded.dtype)

    def _compute_gate(self, a: Tensor, geometry: Tensor, pairs: Pairs) -> Tensor:
        """Return gate_ij = sigmoid(MLP_gate(z_ij)) as (B, K, m)."""
        logits = [self.gate.last(hidden) for (hidden,) in self.gate.iter_hidden_tiles(a, geometry, pairs)]
        return torch.cat(logits)[..., 0].float().sigmoid()
