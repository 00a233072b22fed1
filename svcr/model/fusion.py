"""Pool each anchor's pair scores into pair_i, and fuse the unary and pair branches into one score."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from svcr.model.layers import logsumexp
from svcr.model.tensors import ImageEmbedding, Pairs, Scores
from svcr.padding import ABSENT

LOG2_E = math.log2(math.e)
MAX_EXPONENT = 500  # exp(500) is well within fp64's range
MIN_PAIR_MASS = 1e-30  # relative to the best pair's, so that the gradient of its log is finite in fp32


class PairCalibration(NamedTuple):
    """How the paper's fusion computes pair_i. Only migrated runs differ from the defaults."""

    normalize_counts: bool = True  # use `compute_normalized_pair_sums` instead of `compute_log_pair_sums`
    log_scale: float = 0.0  # added to log pair_i


class _PairExpSum(torch.autograd.Function):
    """`pairs.sum_per_anchor(exp(pair_scores - max_score))`. Autograd would allocate five more (B, S, K, m) tensors."""

    @staticmethod
    def forward(ctx: Any, pair_scores: Tensor, max_score: Tensor, pairs: Pairs) -> Tensor:
        mass = (pair_scores - max_score).mul_(LOG2_E).exp2_()  # on a CPU, exp is slow where it underflows
        ctx.save_for_backward(mass)
        ctx.pairs = pairs
        return pairs.sum_per_anchor(mass)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (mass,) = ctx.saved_tensors
        return ctx.pairs.broadcast_to_pairs(grad).mul_(mass).mul_(math.log(2)).mul_(LOG2_E), None, None


def compute_log_pair_sums(pair_scores: Tensor, pairs: Pairs) -> Tensor:
    """Return log pair_i as (B, S, K), from the (B, S, K, m) `pair_scores` r_ij . s.

        pair_i = (sum_j exp(r_ij . s) + sum_j exp(r_ji . s)) / 2

    An anchor that is in no pair gets `ABSENT`.
    """
    max_score = pair_scores.detach().amax((2, 3), keepdim=True)
    masses = _PairExpSum.apply(pair_scores, max_score, pairs)
    return ((masses / 2).clamp(min=MIN_PAIR_MASS).log() + max_score[..., 0]).where(_count_pairs(pairs) > 0, ABSENT)


def compute_log_pair_means(pair_scores: Tensor, pairs: Pairs) -> Tensor:
    """Return log pair_i with means instead of sums. The losses use it, so that more anchors give no advantage."""
    return compute_log_pair_sums(pair_scores, pairs) - _count_pairs(pairs).clamp(min=0.5).log()


def compute_normalized_pair_sums(pair_scores: Tensor, pairs: Pairs) -> Tensor:
    """Return log pair_i, rescaled to the image's mean pair count. Counts differ only if `partners` prunes pairs."""
    counts = _count_pairs(pairs).to(pair_scores.dtype)
    mean_count = counts.sum(-1, keepdim=True) / (counts > 0).sum(-1, keepdim=True).clamp(min=1)
    return compute_log_pair_means(pair_scores, pairs) + mean_count.clamp(min=0.5).log()


def _count_pairs(pairs: Pairs) -> Tensor:
    """Return (B, 1, K): half the number of ordered pairs that contain each anchor, which is pair_i at zero scores."""
    return pairs.sum_per_anchor(pairs.mask[:, None].float()) / 2


def fuse_by_paper_formula(unary_scores: Tensor, log_pair: Tensor, pair_weight: float) -> Tensor:
    """Return the paper's inference score as (B, S, K).

        score_i = lambda * pair_i + (1 - lambda) * (o_i . s_c)

    If exp would overflow, all of a sentence's scores are divided by one constant, which preserves their order.

    Args:
        unary_scores: (B, S, K) o_i . s_c, in fp64.
        log_pair: (B, S, K) log pair_i, in fp64.
        pair_weight: lambda.
    """
    if pair_weight == 0:
        return unary_scores
    excess = (log_pair.amax(-1, keepdim=True) - MAX_EXPONENT).clamp(min=0)
    return pair_weight * (log_pair - excess).exp() + (1 - pair_weight) * unary_scores * (-excess).exp()


def compute_directed_logits(scores: Scores, pair_weight: float = 0.5) -> Tensor:
    """Return the (B, S, K) logits of `fusion="directed"`, in which lambda is `pair_weight`.

        logit_i = 2 * (lambda * log sum_j exp(r_ij . s) + (1 - lambda) * (o_i . s_c))

    A pair counts only for its first anchor, which distinguishes the subject from the landmark. Without a pair
    branch, the logits are o_i . s_c.
    """
    if scores.pair is None:
        return scores.unary
    pair_logits = logsumexp(scores.pair)
    fused = 2 * scores.unary.lerp(pair_logits.where(pair_logits > ABSENT / 2, 0), pair_weight)
    return fused.where(scores.unary > ABSENT / 2, ABSENT)


def find_related_anchors(embedding: ImageEmbedding, scores: Scores, best_indices: Tensor, symmetric: bool) -> Tensor:
    """Return (B, S) indices of the other anchor in each selected anchor's best pair, or -1 if it is in no pair.

    `best_indices` (B, S) are the selected anchors. If `symmetric`, they can be j as well as i in a pair.
    """
    if scores.pair is None or embedding.pairs is None:
        return torch.full_like(best_indices, -1)
    selected = best_indices[..., None, None]
    j = embedding.pairs.partner[:, None]
    i = torch.arange(j.shape[2], device=j.device)[:, None]
    has_selected = i == selected
    if symmetric:
        has_selected = has_selected | (j == selected)
    best_score, pair_index = scores.pair.where(has_selected, ABSENT).flatten(2).max(-1, keepdim=True)
    related_indices = (i + j - selected).flatten(2).gather(-1, pair_index)
    return related_indices.where(best_score > ABSENT, -1)[..., 0]
