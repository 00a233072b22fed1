"""Predictions on new images: embed an image once, and query it many times."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched, chain
from math import nan
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL.Image import Image

from svcr.cache.schema import ModelInfo
from svcr.data.images import open_image
from svcr.data.sentences import BOX_COLUMNS, MAX_SENTENCE_CHARACTERS
from svcr.device import choose_device, choose_precision, use_precision
from svcr.errors import SvcrError
from svcr.extract.choice import drop_none_values
from svcr.extract.frozen import Detector, FrozenModel
from svcr.extract.masks import Segmenter
from svcr.extract.optimization import BuiltinNetwork, load_model
from svcr.extract.pipeline import Pipeline, Rows
from svcr.extract.plan import complete_model_info
from svcr.guide.background import list_background_phrases
from svcr.guide.scorer import Guide
from svcr.guide.sentences import memoize_embeddings
from svcr.inference.answer import Answer, build_candidate
from svcr.inference.decoder import DecodeOptions, Predictions, Queries
from svcr.inference.drawing import draw_answers
from svcr.inference.features import select_columns
from svcr.inference.loading import resolve_frozen_models
from svcr.inference.ranker import INFERENCE_PRECISION, Rankings
from svcr.inference.spec import RunArgument
from svcr.plugins import Plugin, load_plugins
from svcr.runs.recipe import ModelClasses

ImageSource = str | Path | Image | np.ndarray
IMAGE_BATCH_SIZE = 8
log = logging.getLogger(__name__)


class Predictor:
    """A trained run, or "zero-shot", with its frozen models loaded.

    Args:
        run: A `Run`, its directory, or "zero-shot".
        models: The run's detector and experts, if they are defined in your own Python.
        plugins: Files, modules or classes that define the run's model, recipe, detector or experts.
        masks: Whether each answer gets a mask.
        mask_model: The hub name or directory of the SAM that makes them. It implies `masks`.
        detector: For zero-shot, a detector's name, path or instance.
        vlm: For zero-shot, the hub name or directory of a SigLIP or CLIP.
        crops: For zero-shot, how many anchors the vlm embeds from their own crop.
        views: For zero-shot, how many views of each image the detector gets, from 1 to 4.
        thorough: For zero-shot, raise the defaults of `crops` and `views` as `--all` does.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "auto", "fp32", "bf16" or "fp16".
    """

    def __init__(
        self,
        run: RunArgument,
        *,
        models: Sequence[FrozenModel] = (),
        plugins: Plugin | Sequence[Plugin] = (),
        masks: bool = False,
        mask_model: str | None = None,
        detector: str | Path | Detector | None = None,
        vlm: str | Path | None = None,
        crops: int | None = None,
        views: int | None = None,
        thorough: bool = False,
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        self.device = choose_device(device)
        self.precision = choose_precision(precision, self.device, INFERENCE_PRECISION)
        plugin_objects = [*load_plugins(plugins), *models]
        choices = drop_none_values(detector=detector, vlm=vlm, crops=crops, views=views)
        self.spec, frozen_models = resolve_frozen_models(run, plugin_objects, choices, all_instances=thorough)
        self.ranker = self.spec.load_ranker(self.device, ModelClasses.from_plugins(plugin_objects))
        self.segmenter = Segmenter(mask_model) if masks or mask_model else None

        infos = self.spec.frozen_models
        notes = [self._load_frozen_model(*pair, precision) for pair in zip(frozen_models, infos, strict=True)]
        if self.ranker.model:
            notes.append(f"the trained model in {self.precision}")
        if self.segmenter:
            notes.append(f"{self.segmenter.name} in {load_model(self.segmenter, self.device, precision, None)}")
        log.info("Predicting on %s: %s", self.device, ", ".join(filter(None, notes)))
        self.pipeline = Pipeline(frozen_models[0], frozen_models[1:], infos[0].anchors, self.device)
        self.class_names = infos[0].class_names or frozen_models[0].class_names
        if self.ranker.recipe.guide:
            self.ranker.guide = self._load_guide(frozen_models[-1])

    def _load_frozen_model(self, model: FrozenModel, info: ModelInfo, precision: str) -> str:
        """Return a description of its precision for the log, which is empty for the user's own model."""
        if info.arrays:  # use the cache's precision, or the boxes would differ from those that `eval` chose among
            actual, cached = load_model(model, self.device, "auto", info.precision), info.precision
        else:
            actual = cached = load_model(model, self.device, precision, None)
        warning = "" if actual == cached else f" (its cache was in {cached}, so boxes can differ)"
        return f"{info.name} in {actual}{warning}" if isinstance(model, BuiltinNetwork) else ""

    def _load_guide(self, vlm: Any) -> Guide:
        tower = vlm.create_text_tower()
        load_model(tower, self.device, vlm.precision, None)
        background = torch.from_numpy(tower.embed_background(list_background_phrases(self.class_names)))
        terms, config = self.ranker.recipe.guide_terms, self.spec.guide_config
        return Guide(memoize_embeddings(tower.embed), background.to(self.device), len(self.class_names), terms, config)

    def embed(self, image: ImageSource) -> "EmbeddedImage":
        """Run the frozen models on a path, a PIL image or a (height, width, 3) uint8 RGB array."""
        return next(self.embed_each([image]))

    def embed_each(self, images: Iterable[ImageSource]) -> Iterator["EmbeddedImage"]:
        """Yield `embed` of each image. They run in batches, which is faster than one by one."""
        for sources in batched(images, IMAGE_BATCH_SIZE):
            decoded = list(map(open_image, sources))
            outputs = self.pipeline.run(decoded, lambda image: image)
            for index, image in enumerate(decoded):
                rows = [{name: array[index, None] for name, array in arrays.items()} for arrays in outputs]
                yield EmbeddedImage(self, image, rows)

    def predict(
        self,
        images: ImageSource | Sequence[ImageSource] | pd.DataFrame,
        texts: str | Sequence[str] = (),
        all: bool = False,
        exclusive: bool = True,
    ) -> pd.DataFrame:
        """Find each of `texts` in each image, or answer each row of a data frame with `image` and `text`.

        `all` and `exclusive` are as in `EmbeddedImage.find_each`.

        Returns:
            One row for each answer: the input's columns, then x1 to y2 in pixels, `score` and `label`, and `present`
            and `mask` where they apply. With `all`, a phrase that matches nothing has no row.
        """
        table, sources, image_indices = _build_query_table(images, texts)
        phrases = table["text"].tolist()
        if not phrases or any(not isinstance(text, str) for text in phrases):
            raise SvcrError("Give at least one image and one phrase, and every phrase as text.")

        results = []
        rows_by_image = pd.Series(image_indices).groupby(image_indices).indices
        for index, image in enumerate(self.embed_each(sources)):
            rows = rows_by_image[index]
            answers = image.find_each([phrases[row] for row in rows], all=all, alternatives=0, exclusive=exclusive)
            results += [(row, answer) for row in rows for answer in answers[phrases[row]]]
        results.sort(key=lambda result: result[0])

        table = table.iloc[[row for row, _ in results]]
        cells = [
            (*(answer.box or [nan] * 4), answer.score, answer.label, answer.present, answer.mask)
            for _, answer in results
        ]
        output = pd.DataFrame(cells, table.index, [*BOX_COLUMNS, "score", "label", "present", "mask"])
        output = output.drop(
            columns=[name for name, source in [("present", self.ranker.guide), ("mask", self.segmenter)] if not source]
        )
        renamed = {name: f"input_{name}" for name in output if name in table}
        table = table.drop(columns=list(renamed.values()), errors="ignore").rename(columns=renamed)
        return pd.concat([table, output], axis=1)


def _build_query_table(
    images: ImageSource | Sequence[ImageSource] | pd.DataFrame, texts: str | Sequence[str]
) -> tuple[pd.DataFrame, list[ImageSource], np.ndarray]:
    """Return a table of `image` and `text`, the images to embed, and each row's index among those images."""
    if not isinstance(images, pd.DataFrame):
        sources = [images] if isinstance(images, ImageSource) else list(images)
        texts = [texts] if isinstance(texts, str) else texts
        image_indices = np.arange(len(sources)).repeat(len(texts))
        names = [str(source) if isinstance(source, str | Path) else index for index, source in enumerate(sources)]
        table = pd.DataFrame({"image": [names[index] for index in image_indices], "text": [*texts] * len(sources)})
        return table, sources, image_indices
    if texts or not {"image", "text"} <= set(images):
        raise SvcrError("A data frame needs the columns image and text, and takes no further phrases.")
    keys = [str(source) if isinstance(source, str | Path) else id(source) for source in images["image"]]
    sources = list(dict(zip(keys, images["image"], strict=True)).values())
    return images, sources, pd.factorize(np.array(keys, object))[0]


class EmbeddedImage:
    """An image whose frozen models have run. `Predictor.embed` makes one, and each query then takes milliseconds."""

    @torch.inference_mode()
    def __init__(self, predictor: Predictor, image: Image, rows: list[Rows]) -> None:
        self.predictor, self.image = predictor, image
        recipe, frozen_models = predictor.ranker.recipe, predictor.spec.frozen_models
        infos = [complete_model_info(*pair, "fp32") for pair in zip(frozen_models, rows, strict=True)]
        arrays = {info.fingerprint: model_rows for info, model_rows in zip(infos, rows, strict=True)}
        batch = {
            name: torch.tensor(arrays[model][array][:, : recipe.anchors], device=predictor.device)
            for name, (model, array) in select_columns(infos, recipe).items()
        }
        batch["size"] = torch.tensor([image.size], device=predictor.device)
        with use_precision(predictor.precision, predictor.device):
            self._encoded = predictor.ranker.encode_image(batch)
        self._boxes, self._class_scores = (rows[0][name][:, : recipe.anchors] for name in ("boxes", "classes"))

    def find(self, text: str, alternatives: int = 2) -> Answer:
        """Return the box that `text` refers to, with up to `alternatives` runners-up."""
        return self.find_each([text], alternatives=alternatives)[text][0]

    def find_all(self, text: str) -> list[Answer]:
        """Return each object that matches `text`, best first. There may be none."""
        return self.find_each([text], all=True)[text]

    def find_each(
        self, texts: Sequence[str], *, all: bool = False, alternatives: int = 2, exclusive: bool = True
    ) -> dict[str, list[Answer]]:
        """Answer several phrases.

        Args:
            texts: The phrases.
            all: Return every object that matches a phrase, as `find_all` does. Otherwise each gets one, as from `find`.
            alternatives: Without `all`, the number of runners-up in each answer.
            exclusive: With `all` and the guide, a box that matches several nouns goes only to the best of them.
        """
        if alternatives < 0:
            raise SvcrError(f"alternatives must be 0 or more, not {alternatives}.")
        texts = [texts] if isinstance(texts, str) else list(texts)
        if invalid := [text for text in texts if not isinstance(text, str) or not text.strip()]:
            raise SvcrError(f"A phrase must be a string that is not blank, but one is {invalid[0]!r:.80}.")
        predictor, texts = self.predictor, list(dict.fromkeys(texts))
        queries = Queries(texts, np.zeros(len(texts), int), self._boxes, self._class_scores, predictor.class_names)
        options = DecodeOptions(all_instances=all, alternatives=alternatives, exclusive_classes=exclusive)
        predictions = predictor.spec.decoder.decode(self._rank(texts), queries, options)
        answers = {}
        for index, text in enumerate(texts):
            answers[text] = _build_answers(
                text, predictions, np.flatnonzero(predictions.sentence_indices == index), all
            )
            if predictor.segmenter and (all or not answers[text][0].is_absent):
                answers[text] = self._add_masks(predictor.segmenter, answers[text])
        return answers

    def _rank(self, texts: Sequence[str]) -> Rankings:
        """One text at a time, so that rounding doesn't depend on the other texts."""
        ranker, device, first = self.predictor.ranker, self.predictor.device, np.zeros((1, 1), int)
        for index, text in enumerate(texts):
            sentence = ranker.encode_sentences([" ".join(text.split())[:MAX_SENTENCE_CHARACTERS]])
            for reason in sentence.unreadable.values():
                raise SvcrError(f"The model can't read the phrase {text[:80]!r}: it {reason}.\n{sentence.advice}")
            sentence.log_truncation(ranker.recipe)
            with use_precision(self.predictor.precision, device):
                vectors = [part[None] for part in ranker.encode_text(sentence, first[0], device)]
                ranking = ranker.rank(self._encoded, vectors, sentence.gather_phrases(first, device))
            yield first + index, ranking

    def _add_masks(self, segmenter: Segmenter, answers: list[Answer]) -> list[Answer]:
        if not (boxes := [answer.box for answer in answers if answer.box]):
            return answers
        masks = segmenter.predict_masks(self._mask_embedding, self.image.size, boxes)
        return [replace(answer, mask=mask) for answer, mask in zip(answers, masks, strict=True)]

    @cached_property
    def _mask_embedding(self) -> torch.Tensor:
        assert self.predictor.segmenter
        return self.predictor.segmenter.encode_image(self.image)

    def draw(self, answers: Sequence[Answer] | Mapping[str, list[Answer]], path: str | Path | None = None) -> Image:
        """Return a copy of the image with each phrase's answers in its own colour, and save it to any `path`.

        `answers` is a list, or the result of `find_each`.
        """
        if isinstance(answers, Mapping):
            answers = list(chain.from_iterable(answers.values()))
        return draw_answers(self.image, answers, path)


def _build_answers(text: str, predictions: Predictions, rows: np.ndarray, all_instances: bool) -> list[Answer]:
    """`rows` are those of `predictions` that belong to `text`."""
    present = None if predictions.present is None else float(predictions.present[rows[0]])
    candidates = [candidate for row in rows if (candidate := build_candidate(predictions.anchors, row))]
    if all_instances:
        return [Answer(text, item.box, item.score, item.label, None, [], present) for item in candidates]
    if not candidates:
        return [Answer(text, None, 0.0, None, None, [], present)]
    best, *alternatives = candidates
    related = build_candidate(predictions.related, rows[0])
    return [Answer(text, best.box, best.score, best.label, related, alternatives, present)]
