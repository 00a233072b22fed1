"""Pseudo-queries: sentences generated from the detector's output, so each one's target anchor is known.

The idea is from Pseudo-Q (Jiang et al., CVPR 2022). No true box or category is read. Recipes call them `practice`.
"""

from collections.abc import Sequence
from random import Random

import numpy as np
import pandas as pd
import torch

from svcr.guide.background import normalize_class_names
from svcr.inference.features import Features
from svcr.model.tensors import Batch
from svcr.runs.recipe import Recipe
from svcr.text.kinds import is_of_kind
from svcr.text.sentences import find_subject_by_rule, tokenize
from svcr.text.vocabulary import Vocabulary
from svcr.train.templates import DetectedObject, PseudoQueryGenerator, find_objects

TOTAL_POOL_SIZE = 150_000  # pseudo-queries over all images, subject to the per-image bounds
MIN_POOL_SIZE, MAX_POOL_SIZE = 8, 64  # per image
NO_ANCHOR = -1  # the target in an image without objects


def compute_pool_size(image_count: int) -> int:
    """Return the number of pseudo-queries to generate for each image."""
    return min(max(TOTAL_POOL_SIZE // image_count, MIN_POOL_SIZE), MAX_POOL_SIZE)


def generate_pseudo_queries(
    objects: Sequence[DetectedObject], count: int, tails: Sequence[str], recipe: Recipe, rng: Random
) -> tuple[list[str], list[int]]:
    """Return `count` sentences about one image's `objects`, and the index of each sentence's target anchor.

    Each sentence ends with one of `tails` with probability `recipe.practice_tails`.
    """
    generator = PseudoQueryGenerator(rng, recipe.practice_kinds)
    sentences, anchors = [], []
    for _ in range(count):
        sentence, anchor = generator.generate_query(objects) if objects else ("nothing", NO_ANCHOR)
        if tails and rng.random() < recipe.practice_tails:
            sentence += rng.choice(tails)
        sentences.append(sentence)
        anchors.append(anchor)
    return sentences, anchors


def collect_neutral_tails(sentences: Sequence[str]) -> list[str]:
    """Return the text after the subject of each real sentence that cannot contradict a template.

    These tails teach the model that an object named later in a sentence is not its target.
    """
    texts = pd.Series(sentences, dtype=str)
    neutral_sentences = texts[~is_of_kind(texts, "position", "colour", "negation")].tolist()
    return [tail for sentence in neutral_sentences if (tail := sentence.removeprefix(find_subject_by_rule(sentence)))]


class PseudoQueries:
    """A pool of tokenized pseudo-queries for each image. Pools are generated lazily, so training starts at once."""

    def __init__(
        self,
        features: Features,
        real_sentences: list[str],
        class_names: list[str],
        vocabulary: Vocabulary,
        recipe: Recipe,
        seed: int,
        token_count: int,
    ) -> None:
        self.vocabulary = vocabulary
        self.recipe = recipe
        self.seed = seed
        self.device = features.device
        self.class_names = normalize_class_names(class_names)
        self.tails = collect_neutral_tails(real_sentences)
        self.boxes = features.get_array("boxes") / np.tile(features.get_array("size"), 2)[:, None]
        self.confidence = features.get_array("confidence")
        self.class_scores = features.get_array("classes")
        self.colour_fractions = features.get_array("colour")

        image_count = len(self.boxes)
        self.pool_size = compute_pool_size(image_count)
        self.is_generated = np.zeros(image_count, bool)
        self.target_anchors = np.zeros((image_count, self.pool_size), np.int64)
        self.sentence_tokens, self.subject_tokens = np.zeros((2, image_count, self.pool_size, token_count), np.int64)

    def sample_batch(self, image_indices: np.ndarray, rng: np.random.Generator) -> Batch:
        """Sample P = `recipe.practice` pseudo-queries, with replacement, for each of B images.

        Returns:
            `pseudo_sentences` and `pseudo_subjects`, (B * P, token_count) token ids, and `pseudo_anchors`, (B, P).
        """
        if missing_images := np.unique(image_indices[~self.is_generated[image_indices]]).tolist():
            self._generate_pools(missing_images)
        query_indices = rng.integers(self.pool_size, size=(len(image_indices), self.recipe.practice))
        selection = image_indices[:, None], query_indices
        batch = {
            "pseudo_sentences": torch.from_numpy(self.sentence_tokens[selection]).flatten(0, 1),
            "pseudo_subjects": torch.from_numpy(self.subject_tokens[selection]).flatten(0, 1),
            "pseudo_anchors": torch.from_numpy(self.target_anchors[selection]),
        }
        return {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}

    def _generate_pools(self, image_indices: list[int]) -> None:
        texts = []
        for index in image_indices:
            objects = find_objects(
                self.boxes[index],
                self.confidence[index],
                self.class_scores[index],
                self.colour_fractions[index],
                self.class_names,
            )
            rng = Random(f"{self.seed} {index}")  # seeded per image, so a resumed run generates the same sentences
            sentences, anchors = generate_pseudo_queries(objects, self.pool_size, self.tails, self.recipe, rng)
            self.target_anchors[index] = anchors
            texts += sentences
        tokens = tokenize(texts, self.vocabulary, self.recipe, self.sentence_tokens.shape[-1])
        self.sentence_tokens[image_indices], self.subject_tokens[image_indices] = (
            token_ids.view(len(image_indices), self.pool_size, -1) for token_ids in tokens[:2]
        )
        self.is_generated[image_indices] = True
