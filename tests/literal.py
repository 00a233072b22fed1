"""A reference implementation of the paper's equations, which uses the weights of an `SVCR`.

It materializes every z_ij and r_ij, and encodes every padding token. The tests compare svcr.model's results with it,
and the benchmarks use it as a baseline.
"""

import torch
from torch.nn import functional as F
from torchvision.ops import box_iou

from svcr.padding import PAD

MASKED_LOGIT = -1e9


def standardize(x, dtype):
    """Layer-normalize `x` in fp32, and convert it to `dtype`."""
    return F.layer_norm(x.float(), x.shape[-1:]).to(dtype)


def encode_text(text, tokens, subjects):
    """Return s and s_c, (sentences, d) each."""
    is_token = tokens != PAD
    x, _ = text.lstm(standardize(text.word_vectors[tokens.clamp(min=0)], text.project.weight.dtype))
    for layer in text.layers:
        q, k, v = (part.unflatten(-1, (layer.heads, -1)).transpose(1, 2) for part in layer.qkv(x).chunk(3, -1))
        attention = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~is_token[:, None, None], MASKED_LOGIT).softmax(-1)
        attended = layer.merge((attention @ v).transpose(1, 2).flatten(2))
        x = layer.norm1(x + F.dropout(attended, layer.dropout, text.training))
        x = layer.norm2(x + F.dropout(layer.feed_forward(x), layer.dropout, text.training))
    weights = (
        text.pool(x).masked_fill(words[..., None] == PAD, MASKED_LOGIT).softmax(1) for words in (tokens, subjects)
    )
    return [text.project((weight * x).sum(1)) for weight in weights]


def compute_anchors(router, images):
    """Return a_i as (B, K, d)."""
    detector, *experts = (standardize(features, images.boxes.dtype) for features in images.features)
    a = router.projections[0](detector)
    weights = torch.ones_like(a[:, 0, :1])
    if len(experts) > 1:
        mask = images.mask[..., None]
        weights = router.route((detector * mask).sum(1) / mask.sum(1)).softmax(-1)
    for index, expert in enumerate(experts):
        a = a + weights[:, index, None, None] * router.projections[index + 1](expert)
    x1, y1, x2, y2 = images.boxes.unbind(-1)
    w, h = x2 - x1, y2 - y1
    position_inputs = [x1, y1, x2, y2, (x1 + x2) / 2, (y1 + y2) / 2, w, h, (w * h).sqrt()]
    if "depth" in images.extras:
        position_inputs.append(images.extras["depth"])
    return a + router.position(2 * torch.stack(position_inputs, -1) - 1)


def compute_unary_objects(uor, a):
    """Return o_i as (B, K, d)."""
    p = uor.bases
    gamma = (a @ p.T / a.shape[-1] ** 0.5).softmax(-1)
    u = gamma @ p
    g = uor.gate(torch.cat([a, u], -1)).sigmoid()
    return g * u + (1 - g) * a


def compute_geometry(boxes):
    """Return geo_ij as (B, K, K, 8)."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    x, y, w, h = (x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1).clamp(min=1e-4), (y2 - y1).clamp(min=1e-4)
    dx, dy = x[:, None] - x[:, :, None], y[:, None] - y[:, :, None]
    theta = torch.atan2(dy, dx)
    iou = torch.stack([box_iou(image_boxes, image_boxes) for image_boxes in boxes]).nan_to_num()
    log_size_ratios = (w[:, None] / w[:, :, None]).log(), (h[:, None] / h[:, :, None]).log()
    return torch.stack([dx, dy, *log_size_ratios, torch.hypot(dx, dy), theta.cos(), theta.sin(), iou], -1)


def compute_relations(prr, a, boxes):
    """Return r_ij as (B, K, K, d)."""
    k = a.shape[1]
    a_i, a_j = a[:, :, None].expand(-1, -1, k, -1), a[:, None].expand(-1, k, -1, -1)
    z = torch.cat([a_i, a_j, F.layer_norm(prr.geometry(compute_geometry(boxes)), (32,))], -1)

    def apply_mlp(network):
        first_weight = torch.cat([network.for_i.weight, network.for_j.weight, network.for_geometry.weight], 1)
        return network.last(F.linear(z, first_weight, network.for_i.bias).relu())

    return apply_mlp(prr.gate).sigmoid() * apply_mlp(prr.relation)


def compute_pair_mask(mask):
    """Return (B, K, K): True where i and j are distinct, and neither is padding."""
    return mask[:, :, None] & mask[:, None] & ~torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)


def compute_relative_confidence(images):
    """Return c_i as (B, K)."""
    return (images.confidence / images.confidence.amax(1, keepdim=True)).clamp(min=1e-4)


def compute_scores(model, images, sentences, subjects, pattern="bkd,sd->bsk"):
    """Return o_i . s_c and r_ij . s. The default einsum `pattern` scores every sentence against every image."""
    s, s_c = encode_text(model.text, sentences, subjects)
    a = compute_anchors(model.router, images)
    o = compute_unary_objects(model.uor, a)
    r = compute_relations(model.prr, a, images.boxes)
    unary = torch.einsum(pattern, F.normalize(o, dim=-1), F.normalize(s_c, dim=-1)) / model.settings.temperature
    pair = torch.einsum(pattern.replace("k", "ij"), r, F.normalize(s, dim=-1))
    if unary.ndim == 2:
        unary, pair = unary[:, None], pair[:, None]
    if weight := model.settings.confidence_prior:
        prior = weight * compute_relative_confidence(images).log()[:, None]
        unary = unary + prior
        pair = pair + model.settings.pair_temperature * (prior[..., :, None] + prior[..., None, :])
    unary = unary.masked_fill(~images.mask[:, None], MASKED_LOGIT)
    return unary, pair.masked_fill(~compute_pair_mask(images.mask)[:, None], MASKED_LOGIT)


def compute_pair_score(pair):
    """Return pair_i as (B, S, K)."""
    return (pair.exp().sum(-1) + pair.exp().sum(-2)) / 2


def compute_losses(model, images, sentences, subjects, image_ids, recipe):
    """Return the paper's four losses by name."""
    unary, pair = compute_scores(model, images, sentences, subjects)
    diagonal = torch.arange(len(unary), device=unary.device)
    same_image = image_ids[:, None] == image_ids
    targets = torch.zeros_like(diagonal)

    def compute_info_nce(positive, negatives):
        negatives = negatives.masked_fill(same_image[..., None], MASKED_LOGIT).transpose(0, 1).flatten(1)
        return F.cross_entropy(torch.cat([positive[:, None], negatives], 1), targets)

    partner_counts = (images.mask.sum(-1) - 1)[:, None, None]
    pooled = (compute_pair_score(pair) / partner_counts).masked_fill(~images.mask[:, None], 1).log()
    pooled = pooled.masked_fill(~images.mask[:, None], MASKED_LOGIT)
    v_una = unary[diagonal, diagonal].softmax(-1)
    v_pair = (pooled[diagonal, diagonal] / recipe.consistency_temperature).softmax(-1)
    top_indices = v_una.topk(recipe.consistent_anchors).indices
    pooled = pooled / recipe.pair_temperature
    relative_confidence = compute_relative_confidence(images)
    bases = F.normalize(model.uor.bases, dim=-1)
    return {
        "L_una": compute_info_nce((unary[diagonal, diagonal] + relative_confidence.log()).logsumexp(-1), unary),
        "L_pair": compute_info_nce((pooled[diagonal, diagonal] + relative_confidence.log()).logsumexp(-1), pooled),
        "L_cons": -v_pair.gather(1, top_indices).sum(-1).log().mean(),
        "L_div": torch.linalg.matrix_norm(bases @ bases.T - torch.eye(len(bases), device=bases.device)) ** 2,
    }


def compute_fused_scores(model, unary, pair):
    """Return score_i as (B, S, K)."""
    weight = model.settings.pair_weight
    return weight * compute_pair_score(pair) + (1 - weight) * unary
