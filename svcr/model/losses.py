"""The terms of L = L_una + L_pair + L_div + L_cons, and the optional ones. `SVCR.losses` weights them.

In a batch, sentence b describes image b. `negative_mask` (images, sentences) is True where an image is a valid
negative for a sentence. Each loss is a scalar.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from svcr.model.fusion import compute_directed_logits
from svcr.model.layers import compute_masked_mean, disable_autocast, logsumexp
from svcr.model.tensors import Scores
from svcr.padding import ABSENT


def compute_anchor_loss(logits: Tensor, confidence: Tensor, negative_mask: Tensor) -> Tensor:
    """Return L_una or L_pair: InfoNCE of the anchors of a sentence's image against those of the other images.

        L_una, L_pair = -log(P / (P + N))
        P = sum_i c_i exp(logit_i)    over the anchors of the sentence's image: the pseudo-positive
        N = sum_i exp(logit_i)        over the anchors of its negative images

    Args:
        logits: (images, sentences, K). They are o_i . s_c for L_una, and for L_pair `compute_log_pair_means` of
            r_ij . s, divided by `pair_temperature`.
        confidence: (images, K). c_i is this divided by the image's maximum.
        negative_mask: (images, sentences).
    """
    positive_logits = logsumexp(select_diagonal(logits) + compute_log_relative_confidence(confidence))
    return compute_info_nce(positive_logits, logsumexp(logits), negative_mask)


def compute_log_relative_confidence(confidence: Tensor) -> Tensor:
    """Return log c_i as (B, K): the log of each anchor's `confidence` over its image's maximum."""
    return (confidence / confidence.amax(1, keepdim=True).clamp(min=1e-9)).clamp(min=1e-4).log()


def compute_refclip_loss(logits: Tensor, negative_mask: Tensor) -> Tensor:
    """Return RefCLIP's L_una: InfoNCE of the best anchor of a sentence's image against each other image's best two."""
    top_logits = logits.topk(2).values
    return compute_info_nce(select_diagonal(top_logits)[:, 0], top_logits.logsumexp(-1), negative_mask)


def compute_diversity_loss(bases: Tensor) -> Tensor:
    """Return L_div = |B B^T - I|_F^2, where B is the (N, d) `bases`, each scaled to unit length."""
    unit_bases = normalize(bases, dim=-1)
    with disable_autocast(unit_bases):
        return (unit_bases @ unit_bases.T - torch.eye(len(bases), device=bases.device)).square().sum()


def compute_consistency_loss(unary_scores: Tensor, log_pair: Tensor, top_k: int, temperature: float) -> Tensor:
    """Return L_cons, which moves the pair branch's probability onto the unary branch's `top_k` anchors.

        L_cons = -log sum_{i in TopK(v_una)} v_pair(i)
        v_una = softmax(unary_scores)        v_pair = softmax(log_pair / temperature)

    `unary_scores` and `log_pair` are (B, K), for each sentence on its own image. Images without pairs are ignored.
    """
    # With all K anchors selected, the loss would be constantly zero.
    top_indices = unary_scores.topk(min(top_k, unary_scores.shape[1] - 1)).indices
    log_v_pair = (log_pair / temperature).log_softmax(-1)
    return compute_masked_mean(-logsumexp(log_v_pair.gather(1, top_indices)), log_pair.amax(1) > ABSENT / 2)


def compute_pseudo_query_loss(scores: Scores, target_indices: Tensor) -> Tensor:
    """Return L_practice: cross-entropy on the pseudo-queries' (B, S) target anchors. Negative indices are ignored."""
    log_probabilities = compute_directed_logits(scores).log_softmax(-1)
    target_log_probabilities = log_probabilities.gather(-1, target_indices.clamp(min=0)[..., None])[..., 0]
    return compute_masked_mean(-target_log_probabilities, target_indices >= 0)


def compute_guide_loss(logits: Tensor, guide_probabilities: Tensor) -> Tensor:
    """Return L_guide: the cross-entropy of `logits` against `guide_probabilities`. Both are (B, K)."""
    return -(guide_probabilities * logits.log_softmax(-1)).sum(-1).mean()


def compute_box_loss(logits: Tensor, is_match: Tensor) -> Tensor:
    """Return L_box: -log of the total probability of the anchors that match the true box.

    `logits` and `is_match` are (B, K). Sentences without a matching anchor are ignored.
    """
    return compute_masked_mean(-logsumexp(logits.log_softmax(-1).masked_fill(~is_match, ABSENT)), is_match.any(-1))


def compute_info_nce(positive_logits: Tensor, negative_logits: Tensor, negative_mask: Tensor) -> Tensor:
    """Return the mean over sentences of -log(exp(positive) / (exp(positive) + sum exp(negative))).

    `positive_logits` is (sentences,) and `negative_logits` is (images, sentences). `ABSENT` positives are ignored.
    """
    log_negative_sum = negative_logits.masked_fill(~negative_mask, ABSENT).logsumexp(0)
    losses = torch.logaddexp(positive_logits, log_negative_sum) - positive_logits
    return compute_masked_mean(losses, ~(positive_logits < ABSENT / 2))  # not >=, which would hide NaN


def select_diagonal(scores: Tensor) -> Tensor:
    """Return each sentence's (B, ...) scores on its own image, from (B, B, ...) `scores`."""
    return scores.diagonal().movedim(-1, 0)
