"""Predictions on cached features, for `eval`, `label` and `--val`. No frozen model runs here."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from svcr.cache.schema import ModelInfo
from svcr.cache.store import Cache
from svcr.device import choose_device, choose_precision, use_precision
from svcr.errors import SvcrError
from svcr.guide.background import list_background_phrases
from svcr.guide.config import GuideConfig
from svcr.guide.scorer import Guide
from svcr.inference.decoder import DecodeOptions, Predictions, Queries
from svcr.inference.features import Column, Features, LoadedArrays, select_columns
from svcr.inference.ranker import INFERENCE_PRECISION, EncodedSentences
from svcr.inference.spec import InferenceSpec, RunArgument, resolve_cached_spec
from svcr.progress import report_progress
from svcr.runs.recipe import ModelClasses, Recipe

IMAGE_BLOCK_SIZE = 512  # so that memory doesn't grow with the number of images' features


def load_cached_guide(
    cache: Cache, frozen_models: Sequence[ModelInfo], recipe: Recipe, config: GuideConfig, device: torch.device
) -> Guide | None:
    """Return a guide that reads phrase embeddings from `cache`, or None if `recipe` has no guide."""
    if not recipe.guide:
        return None
    embed_phrases, class_names = partial(cache.read_phrase_embeddings, frozen_models[-1]), frozen_models[0].class_names
    background = torch.from_numpy(embed_phrases(list_background_phrases(class_names))["features"][:, 0])
    return Guide(embed_phrases, background.to(device), len(class_names), recipe.guide_terms, config)


class CachedPredictor:
    """A run or zero-shot, and a cache that holds the features of its frozen models.

    Its methods take a table of sentences with the columns `image` (a digest), `width`, `height` and `text`.
    """

    def __init__(
        self,
        run: RunArgument | InferenceSpec,
        cache: str | Path | None = None,
        overrides: Mapping[str, Any] | None = None,
        device: str = "auto",
        precision: str = "auto",
        classes: ModelClasses | None = None,
    ) -> None:
        self.spec = resolve_cached_spec(run, cache, overrides)
        self.device = choose_device(device)
        self.precision = choose_precision(precision, self.device, INFERENCE_PRECISION)
        self.ranker = self.spec.load_ranker(self.device, classes or ModelClasses(), overrides)
        self.recipe, self.cache = self.ranker.recipe, Cache(cache or self.spec.locate_cache())
        self._check_cached_models()
        frozen_models, config = self.spec.frozen_models, self.spec.guide_config
        self.columns = select_columns(frozen_models, self.recipe)
        self.ranker.guide = load_cached_guide(self.cache, frozen_models, self.recipe, config, self.device)

    def _check_cached_models(self) -> None:
        for model in self.spec.frozen_models:
            if model.fingerprint not in self.cache.manifest.models:
                available = ", ".join(other.info.label for other in self.cache.list_models()) or "none"
                raise SvcrError(
                    f"{self.spec.directory} was trained on features from {model.label} {model.options}, and "
                    f"{self.cache.root} has other models: {available}. Extract with the run's models and options."
                )

    def load_features(self, table: pd.DataFrame, with_classes: bool = False) -> Features:
        """Read the features of `table`'s images. They stay in host memory, since each is used about once."""
        columns = dict(self.columns)
        if with_classes:
            columns["classes"] = Column(columns["boxes"].model, "classes")
        arrays = LoadedArrays(self.cache, [columns], self.recipe.anchors, table)
        return Features(arrays, columns, self.recipe.anchors, self.device)

    def predict(
        self, table: pd.DataFrame, sentences: EncodedSentences, features: Features, options: DecodeOptions
    ) -> Predictions:
        """Predict for all of `table` at once. `sentences` and `features` are its own, row for row."""
        queries = Queries(table["text"].tolist(), features.image_indices, features.get_array("boxes"))
        if "classes" in features.columns:
            class_names = self.spec.frozen_models[0].class_names
            queries = queries._replace(class_scores=features.get_array("classes"), class_names=class_names)
        with use_precision(self.precision, self.device):
            return self.spec.decoder.decode(self.ranker.rank_cached(features, sentences), queries, options)

    def predict_in_blocks(self, table: pd.DataFrame, options: DecodeOptions) -> pd.DataFrame:
        """Return `Predictions.to_frame()` for a table of any size. The column `sentence` holds `table`'s index."""
        frames = []
        with report_progress("Labelling", len(table), "phrase") as advance:
            for block in self._split_blocks(table):
                sentences = self.ranker.encode_sentences(block["text"].tolist())
                frame = self.predict(block, sentences, self.load_features(block, with_classes=True), options).to_frame()
                frames.append(frame.assign(sentence=block.index[frame["sentence"]]))
                advance(len(block))
        return pd.concat(frames).sort_values("sentence", kind="stable", ignore_index=True)

    def _split_blocks(self, table: pd.DataFrame) -> Iterator[pd.DataFrame]:
        """Group by image in the cache's order, so that each of its chunks is read about once."""
        image_indices, digests = pd.factorize(table["image"])
        cache_rows = self.cache.get_model(self.spec.frozen_models[0].fingerprint).find_rows(digests.tolist())
        ranks = np.argsort(np.argsort(cache_rows, kind="stable"))
        return (block for _, block in table.groupby(ranks[image_indices] // IMAGE_BLOCK_SIZE))
