"""Unary object representation (UOR): each anchor, gated with its reconstruction from N learned bases."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from svcr.model.layers import build_mlp


class UOR(nn.Module):
    """The unary branch. `bases` (N, d) holds the p_j, and `gate` is the MLP of g_i."""

    def __init__(self, width: int, basis_count: int) -> None:
        super().__init__()
        self.bases = nn.Parameter(nn.init.orthogonal_(torch.empty(basis_count, width), gain=width**0.5))
        self.gate = build_mlp(2 * width, width, width)

    def forward(self, a: Tensor) -> Tensor:
        """Return the objects o_i of the anchors a_i. Both are (B, K, d).

        gamma_ij = softmax_j(a_i . p_j / sqrt(d))
        u_i = sum_j gamma_ij p_j
        g_i = sigmoid(MLP([a_i, u_i]))
        o_i = g_i * u_i + (1 - g_i) * a_i
        """
        width = a.shape[-1]
        gamma = linear(a, self.bases / width**0.5).float().softmax(-1)  # (B, K, N)
        u = gamma @ self.bases

        # The first layer's weights for u are applied to the N bases, instead of to the B x K vectors u_i.
        first_layer, later_layers = cast(nn.Linear, self.gate[0]), self.gate[1:]
        weight_a, weight_u = first_layer.weight.split(width, dim=1)
        g = later_layers(linear(a, weight_a, first_layer.bias) + gamma @ linear(self.bases, weight_u)).sigmoid()
        return torch.lerp(a.to(u.dtype), u, g)
