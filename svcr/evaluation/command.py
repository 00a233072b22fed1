"""`svcr eval`: score a run on cached splits, and save every prediction."""

import json
import logging
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from svcr.boxes import IOU_THRESHOLD, compute_area, compute_exact_iou, match_anchors
from svcr.cache.checks import require_matching_boxes, validate_split_sources
from svcr.cache.store import Cache, Split
from svcr.data.sentences import BOX_COLUMNS
from svcr.data.splits import SplitName
from svcr.errors import SvcrError
from svcr.evaluation.grec import compute_grec_scores
from svcr.evaluation.result import PREDICTED_BOX_COLUMNS, RELATED_BOX_COLUMNS, Evaluation
from svcr.inference.cached import CachedPredictor
from svcr.inference.decoder import DecodeOptions, Predictions
from svcr.inference.features import Features
from svcr.inference.spec import InferenceSpec, RunArgument
from svcr.plugins import Plugin
from svcr.runs.recipe import ModelClasses, format_setting
from svcr.text.kinds import classify_sentences

log = logging.getLogger(__name__)


def evaluate(
    run: RunArgument | InferenceSpec,
    splits: str | Sequence[str] = (),
    *,
    cache: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    plugins: Plugin | Sequence[Plugin] = (),
    skip_bad_phrases: bool = False,
    device: str = "auto",
    precision: str = "auto",
) -> list[Evaluation]:
    """Score a run, and save its predictions.

    Args:
        run: A `Run`, its directory, or "zero-shot".
        splits: Names such as "refcoco/val". By default, every split with true boxes that is not for training.
        cache: The cache's directory. By default, the one that the run was trained on.
        overrides: Settings that only inference reads, such as {"lambda": 0.3}.
        out: The output directory, by default RUN/eval. With `overrides`, results go to a subdirectory.
        plugins: Files, modules or classes that define the run's model or recipe.
        skip_bad_phrases: Omit and count unreadable sentences, which are otherwise an error.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "auto", "fp32", "bf16" or "fp16".

    Returns:
        One result for each split.
    """
    predictor = CachedPredictor(run, cache, overrides, device, precision, ModelClasses.from_plugins(plugins))
    spec, store = predictor.spec, predictor.cache
    log.info("Scoring on %s, in %s, from the cache %s", predictor.device, predictor.precision, store.root)
    training_splits = {split.name for split in spec.run.record.splits} if spec.run else set()
    selected = select_scorable_splits(store, splits, training_splits)
    require_matching_boxes(store.get_model(spec.frozen_models[0].fingerprint), selected)
    results = [evaluate_split(predictor, split, skip_bad_phrases=skip_bad_phrases) for split in selected]

    # zero-shot's detector and vlm already select its directory.
    changed_keys = sorted(set(overrides or ()) - {"detector", "vlm"})
    settings = predictor.recipe.values()
    subdirectory = ",".join(f"{key}={format_setting(settings.get(key))}" for key in changed_keys)
    output_directory = Path(out or spec.directory / "eval") / subdirectory
    for result in results:
        result.save(output_directory)
    log.info("Predictions are in %s", output_directory)
    return results


def select_scorable_splits(cache: Cache, names: str | Sequence[str], excluded: Container[str] = ()) -> list[Split]:
    """Return the named splits, or else all with true boxes that are neither for training nor `excluded`."""
    splits = [cache.read_split(str(name)) for name in SplitName.parse_all(names)]
    if not splits:
        candidates = [cache.read_split(name) for name in cache.list_split_names(training=False) if name not in excluded]
        splits = [split for split in candidates if not split.missing_box_mask.any()]
        if skipped := [split.info.name for split in candidates if split.missing_box_mask.any()]:
            log.info("Not scoring %s: some sentences have no true box", ", ".join(skipped))
    if not splits:
        raise SvcrError(
            f"{cache.root} has no split with true boxes to score. Extract one, such as a val with x1,y1,x2,y2."
        )
    return [validate_split_sources(cache, split).select_scorable() for split in splits]


def evaluate_split(
    predictor: CachedPredictor, split: Split, features: Features | None = None, skip_bad_phrases: bool = False
) -> Evaluation:
    """Score one split from `select_scorable_splits`. Pass the split's `features` if they are already loaded."""
    spec, run = predictor.spec, predictor.spec.run
    sentences = predictor.ranker.encode_sentences(split.table["text"].tolist())
    is_readable = sentences.find_readable_rows(split.table, skip_bad_phrases, split.info.name)
    features = features or predictor.load_features(split.table)
    table = _compare_with_truth(
        split.table, predictor.predict(split.table, sentences, features, DecodeOptions()), features
    )
    if predictor.recipe.guide_terms != spec.recipe.guide_terms:  # `present` is calibrated only for the run's terms
        table = table.drop(columns="present")
    table = table[is_readable].reset_index(drop=True)

    is_correct = table["correct"]
    image_digests = set(table["image"])
    breakdown: dict[str, dict[str, float | None]] = {
        str(kind): {
            "sentences": int(rows.sum()),
            "accuracy": _compute_percentage(is_correct[rows]) if rows.any() else None,
        }
        for kind, rows in classify_sentences(table["text"]).items()
    }
    return Evaluation(
        split=split.info.name,
        partition=split.info.partition,
        sentences=len(table),
        accuracy=_compute_percentage(is_correct),
        ceiling=_compute_percentage(table["covered"]),
        text_blind=_compute_percentage(table["text_blind_correct"]),
        no_anchor=_compute_percentage(~table["covered"]),
        wrong_anchor=_compute_percentage(table["covered"] & ~is_correct),
        images=len(image_digests),
        trained_on_images=len(image_digests & run.training_images) if run else 0,
        official=SplitName.parse(split.info.name).is_complete(table["ref"].nunique(), len(table)),
        left_out=split.info.left_out + int((~is_readable).sum()),
        training_left_out=run.record.unreadable + sum(info.left_out for info in run.record.splits) if run else 0,
        detector=spec.frozen_models[0].name,
        leak_free=spec.frozen_models[0].leak_free,
        breakdown=breakdown,
        predictions=table,
        kept_best_on=run.kept_best_on if run else [],
        cut=sentences.truncated_count,
        other_targets=0 if split.other_targets is None else len(split.other_targets),
        generalised=_evaluate_grec(predictor, split),
        training_boxes=run.record.boxes if run else 0,
        vlm=next((model.source for model in spec.frozen_models if model.phrases), ""),
        cache=str(predictor.cache.root.resolve()),
        table_digest=split.scoring_digest,
    )


def _compare_with_truth(sentences: pd.DataFrame, predictions: Predictions, features: Features) -> pd.DataFrame:
    """Return `sentences` with the columns of a saved evaluation. `predictions` has one row for each."""
    anchors, true_boxes = features.get_array("boxes")[features.image_indices], sentences[BOX_COLUMNS].to_numpy()
    table = sentences.drop(columns=["origin", "targets", "target_boxes"], errors="ignore")
    table[PREDICTED_BOX_COLUMNS], table[RELATED_BOX_COLUMNS] = predictions.anchors.boxes, predictions.related.boxes
    table["score"] = predictions.anchors.scores
    if predictions.present is not None:
        table["present"] = predictions.present
    table["iou"] = compute_exact_iou(predictions.anchors.boxes, true_boxes)
    table["correct"] = table["iou"] > IOU_THRESHOLD
    is_match = match_anchors(anchors, true_boxes)
    table["covered"] = is_match.any(1)
    prominence = features.get_array("confidence")[features.image_indices] * compute_area(anchors)
    table["text_blind_correct"] = is_match[np.arange(len(table)), prominence.argmax(1)]
    return table


def _evaluate_grec(predictor: CachedPredictor, split: Split) -> dict[str, float | None]:
    """Return gRefCOCO's metrics over all sentences, or nothing if each has exactly one target."""
    if split.other_targets is None or split.other_targets.empty:
        return {}
    if "target_boxes" not in split.other_targets:
        log.warning("To score the phrases of %s that have several targets, extract it again", split.info.name)
        return {}
    table = pd.concat([split.table, split.other_targets], ignore_index=True)
    sentences = predictor.ranker.encode_sentences(table["text"].tolist())
    options = DecodeOptions(all_instances=True, exclusive_classes=False)  # the metric treats sentences independently
    predicted = (
        predictor.predict(table, sentences, predictor.load_features(table), options)
        .to_frame()
        .dropna(subset=BOX_COLUMNS)
    )
    boxes, rows_by_sentence = predicted[BOX_COLUMNS].to_numpy(), predicted.groupby("sentence").indices
    pairs = [
        (
            boxes[rows_by_sentence.get(index, [])],
            [[getattr(row, column) for column in BOX_COLUMNS]]
            if row.targets == 1
            else json.loads(row.target_boxes or "[]"),
        )
        for index, row in enumerate(table.itertuples())
        if row.text not in sentences.unreadable
    ]
    return compute_grec_scores(pairs)


def _compute_percentage(flags: pd.Series) -> float:
    return 100 * float(flags.mean())
