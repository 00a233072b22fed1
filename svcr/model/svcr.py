"""The complete model. Every variant in the ablations is this model with other settings."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from svcr.model.cues import Cues
from svcr.model.fusion import (
    PairCalibration,
    compute_directed_logits,
    compute_log_pair_means,
    compute_log_pair_sums,
    compute_normalized_pair_sums,
    fuse_by_paper_formula,
)
from svcr.model.geometry import select_pairs
from svcr.model.layers import disable_autocast
from svcr.model.losses import (
    compute_anchor_loss,
    compute_box_loss,
    compute_consistency_loss,
    compute_diversity_loss,
    compute_guide_loss,
    compute_log_relative_confidence,
    compute_pseudo_query_loss,
    compute_refclip_loss,
    select_diagonal,
)
from svcr.model.prr import PRR
from svcr.model.router import Router
from svcr.model.settings import ModelSettings
from svcr.model.tensors import Batch, ImageEmbedding, Images, Output, Scores, Widths
from svcr.model.text import TextEncoder, drop_words
from svcr.model.uor import UOR
from svcr.padding import ABSENT, PAD

# The weight of the model's logits in L_box, where the guide's is 1. `trained_weight` affects only inference.
GUIDED_LOGIT_WEIGHT = 0.5


class SVCR(nn.Module):
    """Scores an image's anchors against sentences. A plugin can subclass it and override any public method.

    Training calls `forward` and then `losses`. Inference calls `encode_image`, `encode_text`, `score` and `fuse`.
    In shapes, B counts images, K anchors per image and S sentences per image, and d is `settings.width`.

    Args:
        settings: The recipe, including any settings that a plugin adds.
        widths: The widths of the cached features.
        word_vectors: (vocabulary size, word width) frozen word vectors. They are not part of the state dict.

    Attributes:
        settings: The `settings` argument.
        progress: A scalar tensor for schedules: the fraction of training steps that are complete, from 0 to 1.
        cuda_graph: Whether a GPU may replay training steps from a CUDA graph. A replay runs no Python code, so a
            subclass must set this itself: an inherited value is ignored.
        pair_calibration: How `fuse` computes pair_i. Loading a migrated run replaces it.
    """

    progress: Tensor
    cuda_graph = True
    pair_calibration = PairCalibration()

    def __init__(self, settings: ModelSettings, widths: Widths, word_vectors: Tensor) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("progress", torch.ones(()), persistent=False)
        self.text = TextEncoder(settings, word_vectors)
        self.router = Router(settings, widths)
        self.cues = Cues(settings, widths)
        self.uor = UOR(settings.width, settings.bases) if settings.uor else None
        self.prr = PRR(settings.width) if settings.relations != "none" else None

    def encode_image(self, images: Images) -> ImageEmbedding:
        """Compute all that is independent of the sentence: the anchors a_i, the objects o_i and the pairs."""
        anchors = self.cues(self.router(images), images)
        objects = anchors if self.uor is None else self.uor(anchors)
        pairs = None
        if self.prr is not None:
            pairs = select_pairs(images, self.settings.partners)
            if self.settings.relations == "urr":
                objects = objects + self.prr.average_relations(anchors, images.boxes, pairs)
                pairs = None
        if self.settings.similarity == "cosine":
            objects = normalize(objects.float(), dim=-1)
        return ImageEmbedding(images, anchors, objects, pairs)

    def encode_text(self, sentences: Tensor, subjects: Tensor) -> tuple[Tensor, Tensor]:
        """Encode sentences and their subject chunks.

        Args:
            sentences: (sentences, length) token ids, padded with `PAD`, which is -1.
            subjects: The subject chunks' token ids, of the same shape. If `subject_encoding` is "pooled", they are
                `sentences` with `PAD` outside the chunk.

        Returns:
            s and s_c, (sentences, d) each. s_c equals s if `alignment` is "flat" or the chunk is empty.
        """
        if self.settings.alignment == "flat":
            (s,) = self.text(sentences)
            return s, s
        # A chunk is empty if `word_dropout` removed it, or if it lies beyond `max_tokens`.
        uses_sentence = (sentences == subjects).all(1, keepdim=True) | (subjects == PAD).all(1, keepdim=True)
        if self.settings.subject_encoding == "pooled":
            s, s_c = self.text(sentences, subjects != PAD)
        else:
            s, s_c = self.text(torch.cat([sentences, subjects.masked_fill(uses_sentence, PAD)]))[0].chunk(2)
        return s, s.where(uses_sentence, s_c)

    def score(self, embedding: ImageEmbedding, s: Tensor, s_c: Tensor) -> Scores:
        """Compute the unary scores o_i . s_c and the pair scores r_ij . s.

        If `similarity` is "cosine", s and s_c are scaled to unit length, and unary scores are divided by `temperature`.
        `confidence_prior` adds each anchor's log confidence to both.

        Args:
            embedding: The result of `encode_image`.
            s: (B, S, d) sentences for each image, or (1, S, d) sentences for all images.
            s_c: Their subject chunks, of the same shape.
        """
        if self.settings.similarity == "cosine":
            s = normalize(s, dim=-1)
            s_c = normalize(s_c, dim=-1) / self.settings.temperature
        images, pair_prior = embedding.images, None
        with disable_autocast(s_c):
            unary = s_c @ embedding.objects.float().mT
        if self.settings.confidence_prior:
            prior = self.settings.confidence_prior * compute_log_relative_confidence(images.confidence)
            unary = unary + prior[:, None]
            pair_prior = self.settings.pair_temperature * prior  # L_pair divides by it
        unary = unary.masked_fill(~images.mask[:, None], ABSENT)
        if self.prr is None or embedding.pairs is None:
            return Scores(unary, None)
        return Scores(unary, self.prr.score_pairs(embedding.anchors, images.boxes, embedding.pairs, s, pair_prior))

    def fuse(self, embedding: ImageEmbedding, scores: Scores) -> Tensor:
        """Combine the two branches for inference. With the default `fusion`, this is the paper's formula:

            score_i = lambda * pair_i + (1 - lambda) * (o_i . s_c)

        Returns:
            (B, S, K) logits, with -inf for padding. Their argmax is the answer, and their softmax is its confidence.
        """
        settings, calibration = self.settings, self.pair_calibration
        if settings.fusion == "directed":
            fused = compute_directed_logits(scores, settings.pair_weight)
        elif self.prr is not None and scores.pair is not None and embedding.pairs is not None:
            pool_pairs = compute_normalized_pair_sums if calibration.normalize_counts else compute_log_pair_sums
            log_pair = pool_pairs(scores.pair.double(), embedding.pairs) + calibration.log_scale
            fused = fuse_by_paper_formula(scores.unary.double(), log_pair, settings.pair_weight)
        else:
            fused = scores.unary
        return fused.masked_fill(~embedding.images.mask[:, None], -torch.inf)

    def forward(self, batch: Batch) -> Output:
        """Score every sentence of a training batch against every image, and each image's own pseudo-queries.

        In `batch`, sentence b describes image b. docs/python.md lists its keys.
        """
        settings = self.settings
        embedding = self.encode_image(Images.from_batch(batch))
        sentences, subjects = batch["sentences"], batch["subjects"]
        batch_size = len(sentences)
        if self.training and settings.word_dropout:
            sentences, subjects = drop_words(sentences, subjects, settings.word_dropout)
        if "pseudo_sentences" in batch:
            sentences = torch.cat([sentences, batch["pseudo_sentences"]])
            subjects = torch.cat([subjects, batch["pseudo_subjects"]])
        s, s_c = self.encode_text(sentences, subjects)

        needs_pairs = settings.loss_pair or settings.loss_cons or settings.contrast_fused or settings.fusion == "paper"
        contrast_embedding = embedding if needs_pairs else embedding._replace(pairs=None)
        scores = self.score(contrast_embedding, s[None, :batch_size], s_c[None, :batch_size])
        pseudo_scores = None
        if "pseudo_sentences" in batch:
            pseudo_s, pseudo_s_c = (text[batch_size:].unflatten(0, (batch_size, -1)) for text in (s, s_c))
            pseudo_scores = self.score(embedding, pseudo_s, pseudo_s_c)

        negative_mask = batch["image"][:, None] != batch["image"]  # an image can occur twice in a batch
        if "negated" in batch:
            # An image of "the boy not in red" usually contains a boy in red, whose score the contrast would raise.
            negative_mask &= ~batch["negated"]
        return Output(embedding, s[:batch_size], s_c[:batch_size], scores, negative_mask, pseudo_scores)

    def losses(self, batch: Batch, output: Output) -> dict[str, Tensor]:
        """Compute the terms of the training loss.

            L = L_una + L_pair + L_div + L_cons

        Recipes other than the paper's can add L_guide, L_box and L_practice.

        Args:
            batch: The argument of `forward`.
            output: Its result.

        Returns:
            Each enabled term by name, as a scalar that is already multiplied by its weight. Training sums them.
        """
        settings, scores, pairs = self.settings, output.scores, output.embedding.pairs
        confidence = batch["guide" if settings.positive == "guide" else "confidence"]
        logits = compute_directed_logits(scores) if settings.contrast_fused else scores.unary
        losses = {}
        if settings.positive == "hard":
            losses["L_una"] = compute_refclip_loss(logits, output.negatives)
        else:
            losses["L_una"] = compute_anchor_loss(logits, confidence, output.negatives)
        if scores.pair is not None and pairs is not None and (settings.loss_pair or settings.loss_cons):
            log_pair = compute_log_pair_means(scores.pair, pairs)
            if settings.loss_pair:
                # The temperature applies after pooling, so that every pair keeps receiving a gradient. Otherwise the
                # first discriminative pair takes all of it, and for "the A next to the B" that is a pair of two A's.
                loss = compute_anchor_loss(log_pair / settings.pair_temperature, confidence, output.negatives)
                losses["L_pair"] = settings.loss_pair * loss
            if settings.loss_cons:
                top_k, temperature = settings.consistent_anchors, settings.consistency_temperature
                loss = compute_consistency_loss(
                    select_diagonal(scores.unary), select_diagonal(log_pair), top_k, temperature
                )
                losses["L_cons"] = settings.loss_cons * loss
        if self.uor is not None and settings.loss_div:
            losses["L_div"] = settings.loss_div * compute_diversity_loss(self.uor.bases)
        if settings.loss_guide:
            loss = compute_guide_loss(select_diagonal(compute_directed_logits(scores)), batch["guide"])
            losses["L_guide"] = settings.loss_guide * loss
        if "right" in batch:
            loss = compute_box_loss(self._compute_supervised_logits(batch, output), batch["right"])
            losses["L_box"] = settings.loss_box * loss
        if output.pseudo_scores is not None:
            loss = compute_pseudo_query_loss(output.pseudo_scores, batch["pseudo_anchors"])
            losses["L_practice"] = settings.loss_practice * loss
        return losses

    def _compute_supervised_logits(self, batch: Batch, output: Output) -> Tensor:
        """Return L_box's (B, K) logits: each sentence on its own image, from both branches and any guide."""
        unary, pair = output.scores
        scores = Scores(select_diagonal(unary)[:, None], None if pair is None else select_diagonal(pair)[:, None])
        if self.settings.fusion == "directed":
            logits = compute_directed_logits(scores)[:, 0]
        elif scores.pair is not None and output.embedding.pairs is not None:
            # The paper's fusion exponentiates pair scores, so L_box uses the sum of the branches' logits instead.
            logits = (scores.unary + compute_log_pair_means(scores.pair, output.embedding.pairs).clamp(min=-100))[:, 0]
        else:
            logits = scores.unary[:, 0]
        if "guide" not in batch:
            return logits
        return GUIDED_LOGIT_WEIGHT * logits + batch["guide"].clamp(min=1e-20).log()
