"""Layers and tensor functions that several modules share."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import layer_norm


def build_mlp(input_width: int, hidden_width: int, output_width: int) -> nn.Sequential:
    """Return two linear layers with a ReLU between them."""
    return nn.Sequential(nn.Linear(input_width, hidden_width), nn.ReLU(), nn.Linear(hidden_width, output_width))


def standardize(vectors: Tensor) -> Tensor:
    """Return `vectors` in fp32, with zero mean and unit variance along the last axis."""
    return layer_norm(vectors.float(), vectors.shape[-1:])


def apply_dropout(x: Tensor, probability: float, training: bool) -> Tensor:
    """Apply dropout with 16 random bits per value. On a CPU, torch's dropout spends most of its time drawing more."""
    if not training or not probability:
        return x
    word_count = -(-x.numel() // 4)  # an int64 supplies four values
    bits = torch.empty(word_count, dtype=torch.int64, device=x.device).random_(-(2**63), None)
    keep_mask = bits.view(torch.int16)[: x.numel()].view(x.shape) >= int(probability * 2**16) - 2**15
    return x * (keep_mask / (1 - probability))


def disable_autocast(tensor: Tensor) -> torch.autocast:
    """Return a context without autocast on `tensor`'s device, for matrix products that need full precision."""
    return torch.autocast(tensor.device.type, enabled=False)


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is True, or 0 if it is all False."""
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        probabilities = x.softmax(-1)
        ctx.save_for_backward(probabilities)
        return x.amax(-1) - probabilities.amax(-1).log()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (probabilities,) = ctx.saved_tensors
        return grad[..., None] * probabilities


def logsumexp(x: Tensor) -> Tensor:
    """Return `x.logsumexp(-1)`. On a CPU, torch's is five times slower on `ABSENT` values, because exp underflows."""
    return _LogSumExp.apply(x)
