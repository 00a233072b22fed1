"""The guide: a logit for each anchor from a frozen vision-language model and rules about boxes. Nothing is trained.

Alone it is `zero-shot`, and `guided` adds it to SVCR. docs/predict.md has the formula.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from svcr.boxes import MIN_SIDE, compute_area
from svcr.errors import SvcrError
from svcr.guide import spatial
from svcr.guide.config import GuideConfig, Term
from svcr.guide.sentences import EmbedPhrases, ParsedSentences, PhraseBatch, parse_sentences
from svcr.model.cues import normalize_class_scores
from svcr.model.layers import disable_autocast
from svcr.model.tensors import Images
from svcr.padding import ABSENT


class RegionEmbeddings(NamedTuple):
    """What the guide computes once for each image. A match is linear, so an anchor's two embeddings are summed."""

    vectors: Tensor  # (B, K, D)
    background_logits: Tensor  # (B, K) the match with the background phrases
    prior_logits: Tensor  # (B, K) that an anchor is mentioned at all
    class_probabilities: Tensor  # (B, K, classes)
    images: Images


class GuideScores(NamedTuple):
    """Each field is (B, S, K)."""

    logits: Tensor  # that the sentence refers to this anchor and not to another
    evidence: Tensor  # that the anchor is of the described kind. Unlike `logits`, it is comparable across images
    instance_logits: Tensor  # `evidence`, less penalties for low confidence and for a wrong position
    landmark: Tensor  # the index of the anchor that best completes the sentence's relation, or -1


class Guide:
    """Scores S sentences against the K anchors of each of B images.

    Args:
        embed_phrases: The text tower, or a cache of its results.
        background: (phrases, D) embeddings of `list_background_phrases`, on the device that will be used.
        class_count: How many of those, from the first, are the detector's classes.
        terms: The terms that are enabled.
        config: Their weights.
    """

    def __init__(
        self,
        embed_phrases: EmbedPhrases,
        background: Tensor,
        class_count: int,
        terms: Collection[Term],
        config: GuideConfig,
    ) -> None:
        self.embed_phrases, self.terms, self.config = embed_phrases, frozenset(terms), config
        self.background = background.float()
        self.mean_embedding = self.background.mean(0)
        self.class_embeddings = normalize(self.background[:class_count] - self.mean_embedding, dim=-1)

    def encode_sentences(self, texts: Sequence[str]) -> ParsedSentences:
        """Parse `texts` and embed their parts."""
        return parse_sentences(texts, self.embed_phrases, self.background.shape[1])

    def encode_image(self, images: Images) -> RegionEmbeddings:
        """Combine each anchor's crop and pooled embeddings, which `images.extras` holds as `crops` and `vlm`."""
        config, crops = self.config, images.extras.get("crops")
        total_weight, uses_pooled = 1 + config.pooled_weight, "pooled" in self.terms
        pooled_weights = torch.full_like(images.confidence, total_weight)
        prior_logits = torch.zeros_like(pooled_weights)
        sources = []  # (B, K, D) embeddings with their (B, K) weights
        if crops is not None and "crops" in self.terms:
            has_crop, pooled_weight = crops.any(-1), config.pooled_weight * uses_pooled
            sources.append((crops.float(), (total_weight - pooled_weight) * has_crop))
            pooled_weights = pooled_weights.masked_fill(has_crop, pooled_weight)
            prior_logits += (config.uncropped_logit if pooled_weight else config.unembedded_logit) * ~has_crop
        elif "crops" in self.terms and not uses_pooled:
            raise SvcrError("This vlm was extracted with --crops 0, so guide_terms must include `pooled`.")
        sources.append((images.extras["vlm"].float(), pooled_weights * uses_pooled))
        if "prominence" in self.terms:
            area_penalty = (config.prominent_area / compute_area(images.boxes, MIN_SIDE)).log1p()
            prior_logits += config.confidence_weight * images.confidence.clamp(min=1e-6).log() - area_penalty
        vectors = torch.stack([weights[..., None] * embeddings for embeddings, weights in sources]).sum(0)
        background = [weights * self._match_background(embeddings) for embeddings, weights in sources]
        return RegionEmbeddings(
            vectors=config.cosine_scale * vectors,
            background_logits=torch.stack(background).sum(0),
            prior_logits=prior_logits.masked_fill(~images.mask, ABSENT),
            class_probabilities=normalize_class_scores(images),
            images=images,
        )

    def score(self, regions: RegionEmbeddings, phrases: PhraseBatch) -> GuideScores:
        """Score each image's own sentences."""
        config, images, parts = self.config, regions.images, phrases.parts.float()
        with disable_autocast(parts):
            description, subject, landmark, negated = self._match_parts(regions, parts).unbind(2)
            subject_class, landmark_class, best_class_similarity = self._match_classes(regions, parts[:, :, 1:3])
            evidence = config.description_weight * description + config.subject_weight * subject + subject_class
            appearance_logits = evidence + regions.prior_logits[:, None]
            logits = appearance_logits + config.negation_weight * ("negation" in self.terms) * negated
            logits = self._add_position_terms(logits, images.boxes, phrases)
            landmark_logits = config.description_weight * landmark + landmark_class
            logits, landmark_index = self._add_relation_term(logits, landmark_logits, images, phrases)

        # Without the bonus, the class name "person" matches worse than the background phrase "man", and seems absent.
        evidence = evidence + config.known_class_bonus * best_class_similarity
        rule_logits = logits - appearance_logits
        rule_penalty = 2 * (rule_logits - rule_logits.gather(-1, logits.argmax(-1, keepdim=True))).clamp(max=0)
        log_confidence = images.confidence.clamp(min=1e-9).log()[:, None]
        instance_logits = evidence + rule_penalty + config.instance_confidence_weight * log_confidence
        has_description = parts[:, :, 0].any(-1, keepdim=True)
        evidence = evidence.where(has_description, -ABSENT)  # "the left one" is present if any anchor is
        mask = images.mask[:, None]
        return GuideScores(logits, evidence.where(mask, ABSENT), instance_logits.where(mask, ABSENT), landmark_index)

    def _match_background(self, embeddings: Tensor) -> Tensor:
        with disable_autocast(embeddings):
            matches = self.config.cosine_scale * embeddings @ self.background.T
        if "background" not in self.terms:
            return matches.mean(-1)
        return (matches / self.config.background_temperature).logsumexp(-1) * self.config.background_temperature

    def _match_parts(self, regions: RegionEmbeddings, parts: Tensor) -> Tensor:
        """Return (B, S, parts, K) matches relative to the background, and 0 for a part that a sentence lacks."""
        background = parts.any(-1, keepdim=True) * regions.background_logits[:, None, None]
        return torch.einsum("bspd,bkd->bspk", parts, regions.vectors) - background

    def _match_classes(self, regions: RegionEmbeddings, nouns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the subject's and the landmark's (B, S, K) class logits, and the subject's best class similarity.

        A noun that the detector lacks is about equally similar to every class, so its logits are near 0.
        """
        centred = nouns.any(-1, keepdim=True) * normalize(nouns - self.mean_embedding, dim=-1)
        similarity = centred @ self.class_embeddings.T
        best_similarity, is_enabled = similarity.amax(-1, keepdim=True), "class" in self.terms
        class_logits = self.config.class_weight * is_enabled * (similarity - best_similarity)
        logits = torch.einsum("bspc,bkc->bspk", class_logits, regions.class_probabilities)
        return logits[:, :, 0], logits[:, :, 1], is_enabled * best_similarity[:, :, 0]

    def _add_position_terms(self, logits: Tensor, boxes: Tensor, phrases: PhraseBatch) -> Tensor:
        config, ordinal = self.config, phrases.ordinal[..., None]
        has_direction = phrases.directions.any(-1, keepdim=True)
        if "order" in self.terms and has_direction.any():
            preceding_count = spatial.count_preceding_objects(boxes, phrases.directions, logits, config)
            penalty = torch.where(ordinal > 0, config.ordinal_penalty, config.superlative_penalty)
            logits = logits - has_direction * penalty * (preceding_count - ordinal).abs()
        if "position" in self.terms:
            logits = logits + (ordinal == 0) * spatial.compute_position_logits(boxes, phrases.directions, config)
        return logits

    def _add_relation_term(
        self, logits: Tensor, landmark_logits: Tensor, images: Images, phrases: PhraseBatch
    ) -> tuple[Tensor, Tensor]:
        """Also return each anchor's best landmark. A landmark may be small, so its prior is only its confidence."""
        config, has_relation = self.config, phrases.relation.any(-1, keepdim=True)
        if "relation" not in self.terms or not has_relation.any():
            return logits, torch.full_like(logits, -1, dtype=torch.long)
        position_logits = spatial.compute_position_logits(images.boxes, phrases.landmark_directions, config)
        landmark_logits = landmark_logits + position_logits / 2
        landmark_logits += config.confidence_weight * images.confidence.log()[:, None].clamp(min=ABSENT)
        pairs = spatial.score_relations(images.boxes, phrases.relation, landmark_logits.softmax(-1), config)
        floor = config.missing_landmark_probability
        landmark_index = pairs.argmax(-1).where(has_relation & (pairs.amax(-1) > floor), -1)
        return logits + config.relation_weight * has_relation * (pairs.sum(-1) + floor).log(), landmark_index
