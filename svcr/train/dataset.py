"""The training set: images and sentences. True boxes are read only under `use_boxes`."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from svcr.boxes import match_anchors
from svcr.cache.schema import ModelInfo
from svcr.cache.store import Cache, Split
from svcr.data.sentences import BOX_COLUMNS
from svcr.data.splits import SplitName
from svcr.errors import SvcrError, format_list
from svcr.guide.config import GuideConfig
from svcr.guide.parsing import parse_phrase
from svcr.inference.cached import load_cached_guide
from svcr.inference.features import (
    GUIDE_COLUMNS,
    Columns,
    Features,
    LoadedArrays,
    choose_models,
    concatenate_splits,
    select_columns,
)
from svcr.inference.ranker import EncodedSentences, Ranker
from svcr.model.tensors import Batch
from svcr.padding import PAD
from svcr.runs.recipe import Recipe
from svcr.text.kinds import is_of_kind
from svcr.text.vocabulary import Vocabulary
from svcr.train.pseudo_queries import PseudoQueries

TEMPLATE_TOKEN_COUNT = 16  # reserved for a pseudo-query's template, which precedes the tail of a real sentence
ABSENT_QUANTILE = 0.05  # the fraction of training sentences whose `present` is below 0.5
# Evidence above the background's always means present, even if almost every training sentence scores higher.
MAX_PRESENT_THRESHOLD = 0.0
log = logging.getLogger(__name__)


def select_training_splits(cache: Cache, names: str | Sequence[str], use_boxes: bool = False) -> list[Split]:
    """Return the splits in `names`, or all the cache's training splits if it is empty, sorted by name.

    Raises:
        SvcrError: If `names` is empty, and the cache has no training split or they contain evaluation images.
    """
    requested_names = [str(name) for name in SplitName.parse_all(names)]
    selected_names = requested_names or cache.list_split_names(training=True)
    if not selected_names:
        raise SvcrError(f"{cache.root} has no train split. Extract one, or name the splits with --split.")
    splits = [cache.read_split(name, boxes=use_boxes) for name in sorted(selected_names)]
    if not requested_names:
        _check_evaluation_leaks(cache, splits)
    return splits


def _check_evaluation_leaks(cache: Cache, splits: Sequence[Split]) -> None:
    """Raise `SvcrError` if `splits` contain images of one of the cache's evaluation splits.

    This is common for a trainval split, and between the RefCOCO datasets. A dataset's own train split is exempt.
    """
    leaks = []
    for evaluation_name in cache.list_split_names(training=False):
        dataset_name = evaluation_name.partition("/")[0]
        checked_splits = [split for split in splits if split.info.name != f"{dataset_name}/train"]
        if not checked_splits:
            continue
        evaluation_images = set(cache.read_split(evaluation_name, boxes=False).table["image"])
        overlaps = {
            split.info.name: len(evaluation_images.intersection(split.table["image"])) for split in checked_splits
        }
        leaks += [f"{name} holds {count:,} images of {evaluation_name}" for name, count in overlaps.items() if count]
    if leaks:
        raise SvcrError(
            f"The cache's train splits include evaluation images:\n{format_list(leaks)}\n"
            "Select the training splits with --split, or remove a split with `svcr cache remove SPLIT`."
        )


class Corpus:
    """The sentences of `splits`, and every cached array that one of `recipes` reads.

    Loading is slow, so a study's runs share one corpus. All `recipes` must use the same detector.
    """

    def __init__(self, cache: Cache, splits: Sequence[Split], recipes: Sequence[Recipe], device: torch.device) -> None:
        self.cache = cache
        self.device = device
        self.sentences = concatenate_splits(splits)
        anchor_count = max(recipe.anchors for recipe in recipes)
        self.loaded_arrays = LoadedArrays(cache, map(self.select_columns, recipes), anchor_count, self.sentences)

    def select_features(self, recipe: Recipe) -> Features:
        """Return the view of the loaded arrays that `recipe` reads."""
        return Features(self.loaded_arrays, self.select_columns(recipe), recipe.anchors, self.device)

    def select_models(self, recipe: Recipe) -> list[ModelInfo]:
        """Return the frozen models that `recipe` uses, with the detector first."""
        return [model.info for model in choose_models(self.cache, recipe)]

    def select_columns(self, recipe: Recipe) -> Columns:
        """Return the cached arrays that `recipe` reads, by batch key."""
        return select_columns(self.select_models(recipe), recipe)


def group_rows(rows: np.ndarray, keys: np.ndarray, group_size: int, rng: np.random.Generator) -> np.ndarray:
    """Reorder shuffled `rows` into groups of `group_size` that share their `keys` where possible, in random order.

    A random negative image mostly lacks the sentence's noun, so contrasting with it teaches no word of position.
    """
    grouped_count = len(rows) // group_size * group_size
    groups = rows[np.argsort(keys[:grouped_count], kind="stable")].reshape(-1, group_size)
    return np.concatenate([rng.permutation(groups).ravel(), rows[grouped_count:]])


class TrainingSet:
    """A corpus encoded for one recipe, which yields each epoch's batches.

    Attributes:
        ranker: Has the vocabulary and the guide, but no model yet.
        unreadable_count: The number of sentences that `skip_bad_phrases` omits.
        no_detection_count: The number of sentences that are omitted because their image has no anchor.
        present_threshold: The guide's evidence at which `present` is 0.5, or None without a guide.
    """

    def __init__(
        self,
        corpus: Corpus,
        class_names: list[str],
        vocabulary: Vocabulary,
        recipe: Recipe,
        seed: int,
        guide_config: GuideConfig,
        skip_bad_phrases: bool = False,
    ) -> None:
        self.recipe = recipe
        self.features = corpus.select_features(recipe)
        device, texts = self.features.device, corpus.sentences["text"]
        guide = load_cached_guide(corpus.cache, corpus.select_models(recipe), recipe, guide_config, device)
        self.ranker = Ranker(recipe, None, vocabulary, guide)

        encoded = self.ranker.encode_sentences(texts.tolist())
        is_readable = encoded.find_readable_rows(corpus.sentences, skip_bad_phrases)
        self.unreadable_count = int((~is_readable).sum())
        encoded.log_truncation(recipe)
        assert encoded.tokens
        # Pseudo-queries and real sentences are encoded together, so they are padded to the same length.
        template_length = TEMPLATE_TOKEN_COUNT if recipe.practice else 0
        token_count = min(recipe.max_tokens, encoded.tokens.sentences.shape[1] + template_length)
        self.sentence_tokens, self.subject_tokens = (
            pad(token_ids, (0, token_count - token_ids.shape[1]), value=PAD).to(device)
            for token_ids in encoded.tokens[:2]
        )
        self.is_negated = None
        if not recipe.contrast_negations:
            self.is_negated = torch.tensor(is_of_kind(texts, "negation").to_numpy(), device=device)

        has_detection = self.features.get_array("mask")[self.features.image_indices, 0]
        self.no_detection_count = int((~has_detection).sum())
        usable_rows = np.flatnonzero(has_detection & is_readable)
        if len(np.unique(self.features.image_indices[usable_rows])) < 2:
            raise SvcrError("Training contrasts images, so it needs at least two in which something is detected.")
        refs = corpus.sentences["ref"].to_numpy()[usable_rows]
        self._rows_by_ref = usable_rows[np.argsort(refs, kind="stable")]
        _, self._ref_offsets, self._ref_row_counts = np.unique(np.sort(refs), return_index=True, return_counts=True)
        ref_count = len(self._ref_row_counts)
        self.batch_size = min(recipe.batch_size, ref_count)
        self.steps_per_epoch = ref_count // self.batch_size

        self._noun_ids = None
        if recipe.noun_group_size > 1:
            self._noun_ids, _ = pd.factorize(texts.map(lambda text: parse_phrase(text).noun))

        self.guide_probabilities = None
        self.present_threshold = None
        if guide:
            self.guide_probabilities, evidence = self._compute_guide_targets(encoded)
            # Every training sentence describes an object in its image, so a low quantile calibrates `present`.
            low_quantile = float(np.quantile(evidence[usable_rows], ABSENT_QUANTILE, method="lower"))
            self.present_threshold = min(low_quantile, MAX_PRESENT_THRESHOLD)
            columns = {name: column for name, column in self.features.columns.items() if name not in GUIDE_COLUMNS}
            self.features = replace(self.features, columns=columns)
        self.box_matches = self._match_true_boxes(corpus.sentences) if recipe.use_boxes else None
        self.pseudo_queries = None
        if recipe.practice:
            self.pseudo_queries = PseudoQueries(
                self.features, texts[is_readable].tolist(), class_names, vocabulary, recipe, seed, token_count
            )

    def _match_true_boxes(self, sentences: pd.DataFrame) -> Tensor:
        """Return (sentences, K) flags for the anchors that match each true box. A row without a box is all False."""
        matches = match_anchors(
            self.features.get_array("boxes")[self.features.image_indices], sentences[BOX_COLUMNS].to_numpy()
        )
        box_count = int(sentences["x1"].notna().sum())
        matched_count = int(matches.any(1).sum())
        log.info("  true boxes: %s, of which %s match an anchor and are used", f"{box_count:,}", f"{matched_count:,}")
        if not matched_count:
            raise SvcrError(
                "--use-boxes has no box to use: no true box in the training splits matches an anchor. "
                "If `svcr extract` reported that it omitted their boxes, correct the rows that it named."
            )
        return torch.from_numpy(matches).to(self.features.device)

    @torch.inference_mode()
    def _compute_guide_targets(self, sentences: EncodedSentences) -> tuple[Tensor, np.ndarray]:
        """Return the guide's probabilities (sentences, K) and its maximum evidence (sentences,).

        The guide is frozen, so one pass serves all epochs.
        """
        sentence_count = len(self.features.image_indices)
        probabilities = np.empty((sentence_count, self.recipe.anchors), np.float32)
        evidence = np.empty(sentence_count)
        for rows, ranking in self.ranker.rank_cached(self.features, sentences):
            assert ranking.guide_scores
            probabilities[rows] = ranking.logits.softmax(-1).nan_to_num().cpu().numpy()
            evidence[rows] = ranking.guide_scores.evidence.amax(-1).cpu().numpy()
        return torch.from_numpy(probabilities).to(self.features.device), evidence

    def iterate_batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield one epoch's batches: one random sentence of each ref, shuffled, without an incomplete last batch."""
        sampled_rows = rng.permutation(self._rows_by_ref[self._ref_offsets + rng.integers(self._ref_row_counts)])
        if self._noun_ids is not None:
            sampled_rows = group_rows(sampled_rows, self._noun_ids[sampled_rows], self.recipe.noun_group_size, rng)
        rows_by_step = sampled_rows[: self.steps_per_epoch * self.batch_size].reshape(-1, self.batch_size)
        images_by_step = self.features.image_indices[rows_by_step]
        # Copy the indices to the device once per epoch, instead of once per step.
        device_rows = torch.from_numpy(rows_by_step).to(self.features.device)
        device_images = torch.from_numpy(images_by_step).to(self.features.device)
        for step, batch in enumerate(
            self.features.iterate_batches(device_images.to(self.features.loaded_arrays.storage_device))
        ):
            rows = device_rows[step]
            batch["image"] = device_images[step]
            batch["sentences"] = self.sentence_tokens[rows]
            batch["subjects"] = self.subject_tokens[rows]
            if self.is_negated is not None:
                batch["negated"] = self.is_negated[rows]
            if self.guide_probabilities is not None:
                batch["guide"] = self.guide_probabilities[rows]
            if self.box_matches is not None:
                batch["right"] = self.box_matches[rows]
            if self.pseudo_queries:
                batch |= self.pseudo_queries.sample_batch(images_by_step[step], rng)
            yield batch
