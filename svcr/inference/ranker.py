"""The ranker: from features and sentences to a logit for each anchor, by a trained model, the guide, or their sum."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from svcr.device import Precision
from svcr.guide.scorer import Guide, GuideScores, RegionEmbeddings
from svcr.guide.sentences import ParsedSentences, PhraseBatch
from svcr.inference.features import Features
from svcr.model.fusion import find_related_anchors
from svcr.model.svcr import SVCR
from svcr.model.tensors import Batch, ImageEmbedding, Images
from svcr.padding import ABSENT
from svcr.runs.recipe import Recipe
from svcr.text.sentences import Tokens, find_readable_rows, tokenize
from svcr.text.vocabulary import UNREADABLE_ADVICE, Vocabulary

# In bf16, a near tie between two anchors could resolve differently for a sentence alone and in a batch.
INFERENCE_PRECISION: Precision = "fp32"
SENTENCE_BLOCK_SIZE = 32_768
MAX_SENTENCES_PER_ROW = 64
MAX_PAIR_SCORES = 1_000_000  # in one batch
IMAGE_COST = 32  # an image takes about as much memory as this many more sentences
VLM_ADVICE = "Reword them in English, or use a multilingual vlm, such as google/siglip2-base-patch16-224."
log = logging.getLogger(__name__)


class EncodedSentences(NamedTuple):
    """Sentences as the trained model (`tokens`) and the guide (`parsed`) read them. Either may be None."""

    tokens: Tokens | None
    parsed: ParsedSentences | None
    unreadable: dict[str, str]  # the reason, for each sentence that can't be read
    advice: str  # ends an error about them

    @property
    def truncated_count(self) -> int:
        return max(
            self.tokens.truncated_count if self.tokens else 0, int(self.parsed.is_truncated.sum()) if self.parsed else 0
        )

    def log_truncation(self, recipe: Recipe) -> None:
        if self.tokens:
            self.tokens.log_truncation(recipe)
        if self.parsed and (count := self.parsed.is_truncated.sum()):
            log.warning("%d phrases are too long for the vlm, which reads only their start", count)

    def gather_phrases(self, indices: np.ndarray, device: torch.device) -> PhraseBatch | None:
        return self.parsed.gather_batch(indices, device) if self.parsed else None

    def find_readable_rows(self, table: pd.DataFrame, skip_bad_phrases: bool, source: str = "") -> np.ndarray:
        """Return a flag for each row of `table`. Unless `skip_bad_phrases`, an unreadable row raises SvcrError."""
        return find_readable_rows(table, self.unreadable, skip_bad_phrases, source, self.advice)


class EncodedImages(NamedTuple):
    images: Images
    embedding: ImageEmbedding | None  # the trained model's
    regions: RegionEmbeddings | None  # the guide's


class Ranking(NamedTuple):
    """S sentences against the K anchors of each of B images."""

    logits: Tensor  # (B, S, K), and -inf for a missing anchor
    related: Tensor  # (B, S) the index of the other anchor in the best anchor's best pair, or -1
    guide_scores: GuideScores | None
    images: Images


Rankings = Iterator[tuple[np.ndarray, Ranking]]  # each with the (B, S) indices of its sentences


@dataclass
class Ranker:
    """A trained `model` with its `vocabulary`, the `guide`, or both."""

    recipe: Recipe
    model: SVCR | None = None
    vocabulary: Vocabulary | None = None
    guide: Guide | None = None

    def encode_sentences(self, texts: Sequence[str]) -> EncodedSentences:
        """Tokenize and parse `texts`. Unreadable ones are recorded, and raise no error here."""
        tokens, unreadable = None, {}
        if self.vocabulary:
            unreadable = self.vocabulary.find_unreadable(list(dict.fromkeys(texts)))
            tokens = tokenize(["a" if text in unreadable else text for text in texts], self.vocabulary, self.recipe)
        if not self.guide:
            return EncodedSentences(tokens, None, unreadable, UNREADABLE_ADVICE)
        parsed = self.guide.encode_sentences(texts)
        advice = UNREADABLE_ADVICE if unreadable else VLM_ADVICE
        return EncodedSentences(tokens, parsed, parsed.unreadable | unreadable, advice)

    def encode_image(self, batch: Batch) -> EncodedImages:
        """Do all the work that doesn't depend on a sentence."""
        images = Images.from_batch(batch)
        regions = self.guide.encode_image(images) if self.guide else None
        return EncodedImages(images, self.model.encode_image(images) if self.model else None, regions)

    def encode_text(self, sentences: EncodedSentences, indices: np.ndarray, device: torch.device) -> Sequence[Tensor]:
        """Return s and s_c, (len(indices), d) each, or nothing if there is no trained model."""
        if not (self.model and sentences.tokens):
            return ()
        return self.model.encode_text(*(token_ids[indices].to(device) for token_ids in sentences.tokens[:2]))

    def rank(self, encoded: EncodedImages, text: Sequence[Tensor], phrases: PhraseBatch | None) -> Ranking:
        """Score each image's own sentences. `text` is s and s_c, (B, S, d) each."""
        model, embedding = self.model, encoded.embedding
        guide_scores, terms = None, []
        if self.guide and encoded.regions and phrases:
            guide_scores = self.guide.score(encoded.regions, phrases)
            terms.append(guide_scores.logits)
        if model and embedding:
            scores = model.score(embedding, *text)
            fused = model.fuse(embedding, scores)
            fused = fused.to(torch.promote_types(fused.dtype, torch.float32))  # a plugin's may be in half precision
            terms.append(self.recipe.trained_weight * fused.clamp(min=ABSENT) if guide_scores else fused)
        logits = torch.stack(terms).sum(0).masked_fill(~encoded.images.mask[:, None], -torch.inf)
        best = logits.argmax(-1)
        if guide_scores:
            related = guide_scores.landmark.gather(-1, best[..., None])[..., 0]
        else:
            assert embedding
            related = find_related_anchors(embedding, scores, best, symmetric=self.recipe.fusion == "paper")
        return Ranking(logits, related, guide_scores, encoded.images)

    def rank_cached(self, features: Features, sentences: EncodedSentences) -> Rankings:
        """Rank every sentence of `features`, in batches of bounded memory."""
        device, anchor_count = features.device, features.anchor_count
        partner_count = anchor_count if self.guide else min(anchor_count, self.recipe.partners or anchor_count)
        by_image = np.argsort(features.image_indices, kind="stable")
        for block in np.split(by_image, range(SENTENCE_BLOCK_SIZE, len(by_image), SENTENCE_BLOCK_SIZE)):
            text = self.encode_text(sentences, block, device)
            image_indices = features.image_indices[block]
            grids = list(_build_grids(image_indices, MAX_PAIR_SCORES // (anchor_count * partner_count)))
            batch_indices = (
                torch.from_numpy(image_indices[grid[:, 0]]).to(features.loaded_arrays.storage_device) for grid in grids
            )
            for grid, batch in zip(grids, features.iterate_batches(batch_indices), strict=True):
                phrases = sentences.gather_phrases(block[grid], device)
                yield block[grid], self.rank(self.encode_image(batch), [vectors[grid] for vectors in text], phrases)


def _build_grids(image_indices: np.ndarray, max_cells: int) -> Iterator[np.ndarray]:
    """Yield (B, S) indices into the sorted `image_indices`, one image per row. A short row repeats its last index."""
    offsets = np.arange(len(image_indices)) - np.searchsorted(image_indices, image_indices)
    starts = np.flatnonzero(offsets % MAX_SENTENCES_PER_ROW == 0)
    lengths = np.diff(starts, append=len(image_indices))
    pending = np.argsort(-lengths, kind="stable")
    while len(pending):
        max_length = int(lengths[pending[0]])
        rows, pending = np.split(pending, [max(1, max_cells // (max_length + IMAGE_COST))])
        yield starts[rows, None] + np.minimum(np.arange(max_length), lengths[rows, None] - 1)
