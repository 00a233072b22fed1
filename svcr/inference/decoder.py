"""The decoder: the only place where logits become boxes. `predict`, `label`, `eval` and `--val` all call it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from svcr import defaults
from svcr.boxes import MIN_SIDE, compute_area, compute_iou, compute_nesting, suppress_duplicates
from svcr.data.sentences import BOX_COLUMNS
from svcr.guide.config import GuideConfig
from svcr.guide.parsing import parse_phrase
from svcr.inference.ranker import Ranking, Rankings
from svcr.model.tensors import Images
from svcr.padding import ABSENT

MIN_INSTANCE_SCORE = 0.5


@dataclass(frozen=True)
class DecodeOptions:
    all_instances: bool = False  # every object that matches a sentence, and not only the best
    alternatives: int = 0  # without `all_instances`: how many runners-up follow the best box
    exclusive_classes: bool = True  # with `all_instances` and the guide: a box keeps only its best noun
    min_present: float = defaults.MIN_PRESENT  # with `all_instances` and the guide: the minimum for each box


class Queries(NamedTuple):
    """N sentences, and the K anchors of the images that they ask about."""

    texts: Sequence[str]
    image_indices: np.ndarray  # (N,)
    boxes: np.ndarray  # (images, K, 4) x1, y1, x2, y2 in pixels
    class_scores: np.ndarray | None = None  # (images, K, classes), if predictions are to have labels
    class_names: Sequence[str] = ()


class AnchorSelection(NamedTuple):
    """One anchor, or none, for each row of `Predictions`."""

    boxes: np.ndarray  # (rows, 4) x1, y1, x2, y2 in pixels, and NaN where there is none
    scores: np.ndarray  # (rows,) from 0 to 1
    labels: np.ndarray | None  # (rows,) the detector's class names


@dataclass(frozen=True)
class Predictions:
    """One row for each box, ordered by sentence and then best first. A sentence with no box has one row of NaN."""

    sentence_indices: np.ndarray  # (rows,)
    anchors: AnchorSelection
    related: AnchorSelection  # the other anchor in the best pair of the sentence's best anchor
    present: np.ndarray | None  # (rows,) from 0 to 1, that the sentence's object is in the image. It needs the guide

    def to_frame(self) -> pd.DataFrame:
        """Return the columns `sentence`, `score` and x1 to y2, and `label` and `present` where they are known."""
        columns = {"sentence": self.sentence_indices, "score": self.anchors.scores}
        columns |= dict(zip(BOX_COLUMNS, self.anchors.boxes.T, strict=True))
        optional = {"label": self.anchors.labels, "present": self.present}
        return pd.DataFrame(columns | {name: values for name, values in optional.items() if values is not None})


@dataclass(frozen=True)
class Decoder:
    config: GuideConfig
    present_threshold: float | None  # the guide's evidence at which `present` is 0.5. None without the guide

    @torch.inference_mode()
    def decode(self, rankings: Rankings, queries: Queries, options: DecodeOptions) -> Predictions:
        """Select each sentence's boxes. `rankings` must cover every sentence of `queries`."""
        shape = len(queries.texts), queries.boxes.shape[1]
        scores, evidence = np.zeros(shape), np.zeros(shape, np.float32)
        order, related = np.zeros(shape, int), np.zeros(shape[0], int)
        anchor_counts = np.zeros(shape[0], int)
        for indices, ranking in rankings:
            if options.all_instances:
                scores[indices] = self._score_instances(ranking, options.min_present).cpu().numpy()
            else:
                scores[indices] = ranking.logits.softmax(-1).nan_to_num().cpu().numpy()
                order[indices] = ranking.logits.argsort(dim=-1, descending=True, stable=True).cpu().numpy()
            related[indices] = ranking.related.cpu().numpy()
            anchor_counts[indices] = ranking.images.mask.sum(-1, keepdim=True).cpu().numpy()
            if ranking.guide_scores:
                evidence[indices] = ranking.guide_scores.evidence.cpu().numpy()

        if options.all_instances:
            if options.exclusive_classes and self.present_threshold is not None:
                scores *= _find_best_nouns(evidence, scores > MIN_INSTANCE_SCORE, queries)
            order, box_counts = np.argsort(-scores, axis=1, kind="stable"), (scores > MIN_INSTANCE_SCORE).sum(1)
        else:
            box_counts = anchor_counts.clip(max=1 + options.alternatives)
        sentences, ranks = np.nonzero(np.arange(shape[1]) < box_counts.clip(min=1)[:, None])
        anchors = np.where(box_counts[sentences] > 0, order[sentences, ranks], -1)

        related[anchor_counts == 0] = -1

        present = None
        if self.present_threshold is not None:
            margin = evidence.max(1).astype(float) - self.present_threshold
            present = ((1 + np.tanh(margin / 2)) / 2)[sentences]  # a sigmoid that can't overflow
        return Predictions(
            sentence_indices=sentences,
            anchors=_select_anchors(queries, scores, sentences, anchors),
            related=_select_anchors(queries, scores, sentences, related[sentences]),
            present=present,
        )

    def _score_instances(self, ranking: Ranking, min_present: float) -> Tensor:
        """Return (B, S, K) scores from 0 to 1, that each anchor is a distinct object that matches the sentence."""
        if ranking.guide_scores and self.present_threshold is not None:
            threshold = self.present_threshold + float(torch.tensor(min_present).double().logit(1e-12))
            logits = self._penalize_parts_and_groups(ranking.guide_scores.instance_logits, ranking.images)
            relative_logits = logits - logits.amax(-1, keepdim=True) + self.config.instance_margin
            scores = torch.minimum(logits - threshold, relative_logits).sigmoid()
        else:  # a softmax can't express absence, so the best anchor always counts
            probabilities = ranking.logits.softmax(-1).nan_to_num()
            relative_logits = (probabilities / probabilities.amax(-1, keepdim=True).clamp(min=1e-30)).log()
            scores = (relative_logits + self.config.trained_instance_margin).sigmoid().float()

        is_certain = ranking.images.confidence > self.config.certain_confidence
        is_duplicate = compute_nesting(ranking.images.boxes) > self.config.duplicate_nesting
        is_duplicate &= ~(is_certain[:, :, None] & is_certain[:, None])
        is_duplicate.diagonal(dim1=1, dim2=2).fill_(False)
        order = scores.argsort(dim=-1, descending=True, stable=True)
        return scores.masked_fill(suppress_duplicates(order, is_duplicate), 0)

    def _penalize_parts_and_groups(self, logits: Tensor, images: Images) -> Tensor:
        """A face matches "man in sunglasses", and a shoal matches "fish", as well as the object itself does."""
        boxes, confidence, classes = images.boxes, images.confidence, images.extras["classes"].argmax(-1)
        area = compute_area(boxes, MIN_SIDE)
        containment = compute_nesting(boxes) * (area[:, :, None] > area[:, None])  # (B, i, j) of j in a larger i
        is_certain = confidence[:, :, None] > self.config.certain_confidence
        is_more_confident = is_certain & (confidence[:, :, None] > 1.5 * confidence[:, None])
        is_part = ((containment > 0.9) & is_more_confident & (classes[:, :, None] == classes[:, None])).any(1)
        logits = logits.masked_fill(is_part[:, None], ABSENT)

        is_member = (containment > 0.8) & (compute_iou(boxes[:, :, None], boxes[:, None]) < 0.4)
        is_match = (logits - logits.amax(-1, keepdim=True) + self.config.instance_margin - 1).sigmoid()
        return logits - (is_match @ is_member.float().mT - 0.5).clamp(0, 2)


def _find_best_nouns(evidence: np.ndarray, is_selected: np.ndarray, queries: Queries) -> np.ndarray:
    """Return (N, K) flags: whether, of the nouns asked of its image, a sentence's has the anchor's highest evidence."""
    parses = list(map(parse_phrase, queries.texts))
    nouns = np.array([parse.noun for parse in parses], object)
    # Evidence ignores these constraints, so "man on the left" must not take the right box from "guy on the right".
    is_constrained = np.array(
        [any((parse.directions, parse.ordinal, parse.relation, parse.negated)) for parse in parses]
    )
    evidence = np.where(is_constrained[:, None] & ~is_selected, -np.inf, evidence)
    is_best, has_noun = np.ones(evidence.shape, bool), nouns != ""
    image_indices = queries.image_indices[has_noun]
    by_noun = pd.DataFrame(evidence[has_noun]).groupby([image_indices, nouns[has_noun]]).transform("max")
    is_best[has_noun] = by_noun == by_noun.groupby(image_indices).transform("max")
    return is_best


def _select_anchors(
    queries: Queries, scores: np.ndarray, sentences: np.ndarray, anchors: np.ndarray
) -> AnchorSelection:
    """`sentences` and `anchors` are indices of equal length. An anchor of -1 is none."""
    images, exists, labels = queries.image_indices[sentences], anchors >= 0, None
    if queries.class_scores is not None:
        labels = np.array(queries.class_names, object)[queries.class_scores[images, anchors].argmax(-1)]
    boxes = np.where(exists[:, None], queries.boxes[images, anchors], np.nan)
    return AnchorSelection(boxes, np.where(exists, scores[sentences, anchors], 0), labels)
