"""Evaluation of a split against the literal equations, and a `Predictor`'s time for each additional phrase."""

from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import torch
import toy

import svcr
from benchmarks.baselines.equations import create_autocast, predict_literally
from benchmarks.context import BenchmarkContext, SectionResult, compare_with_baseline
from benchmarks.inputs.caches import VAL, get_sentence_source
from benchmarks.profiling import profile_workload
from benchmarks.timing import Workload, measure_interleaved, measure_seconds
from benchmarks.training import train_short_run
from svcr.evaluation.command import evaluate_split
from svcr.inference.cached import CachedPredictor
from svcr.inference.ranker import INFERENCE_PRECISION
from svcr.text.sentences import tokenize


def run_section(context: BenchmarkContext) -> SectionResult:
    precisions = context.precisions
    with context.create_temp_directory() as temp_directory:
        run = train_short_run(context, temp_directory / "run")
        predictors = [CachedPredictor(run, device=str(context.device), precision=precision) for precision in precisions]
        split = predictors[0].cache.read_split(VAL)
        sentence_count = len(split.table)
        sample = split.table.sample(context.select_size(quick=16, cpu=256, gpu=sentence_count), random_state=0)
        svcr_workloads = [partial(evaluate_split, predictor, split) for predictor in predictors]
        literal_workloads = [_build_literal_evaluation(predictor, sample) for predictor in predictors]
        usages = [profile_workload(workload) for workload in svcr_workloads]
        for workload in literal_workloads:  # warm-up
            workload()
        durations = measure_interleaved([*svcr_workloads, *literal_workloads], context.round_count, context.device)
        phrase_seconds = _measure_phrase_seconds(context, temp_directory, sample["text"].tolist()[:50])

    svcr_durations, literal_durations = durations[: len(precisions)], durations[len(precisions) :]
    literal_seconds = {
        precision: seconds * sentence_count / len(sample)
        for precision, seconds in zip(precisions, literal_durations, strict=True)
    }
    rows = [
        {
            "case": f"{sentence_count:,} sentences, {split.table['image'].nunique():,} images",
            "precision": precision,
            "ms": 1e3 * seconds,
            "peak MB": usage.peak_bytes / 1e6,
            "% of peak rate": context.compute_percent_of_peak(usage.flop_count, seconds),
        }
        | compare_with_baseline(seconds, "literal", literal_seconds)
        for precision, seconds, usage in zip(precisions, svcr_durations, usages, strict=True)
    ]
    rows.append(
        {"case": "Predictor, each further phrase", "precision": INFERENCE_PRECISION, "ms": 1e3 * phrase_seconds}
    )
    note = (
        f"The sentences are {get_sentence_source(context)}. svcr's time includes reading the cache, tokenizing and "
        f"the metrics. The literal baseline's excludes them, and is extrapolated from {len(sample):,} sentences."
    )
    return SectionResult(rows, [note])


def _build_literal_evaluation(predictor: CachedPredictor, table: pd.DataFrame) -> Workload:
    recipe, device = predictor.recipe, predictor.device
    features = predictor.load_features(table)
    features.loaded_arrays.move_to_device(device)
    sentences, subjects, _ = tokenize(table["text"].tolist(), predictor.ranker.vocabulary, recipe, recipe.max_tokens)
    tensors = (
        torch.from_numpy(features.image_indices).to(features.loaded_arrays.storage_device),
        sentences.to(device),
        subjects.to(device),
    )
    batches = list(zip(*(tensor.split(recipe.batch_size) for tensor in tensors), strict=True))

    def evaluate_batches() -> None:
        with create_autocast(predictor.precision, device):
            for image_indices, *tokens in batches:
                predict_literally(predictor.ranker.model, features.gather_batch(image_indices), *tokens)

    return evaluate_batches


def _measure_phrase_seconds(context: BenchmarkContext, temp_directory: Path, phrases: list[str]) -> float:
    """Return the median seconds of `find`. Toy frozen models suffice, because they run only in `embed`."""
    data_directory = temp_directory / "data"
    device = str(context.device)
    recipe = context.load_recipe(epochs=1)
    toy.write_split(data_directory, "toy/train", 4)
    extraction = toy.extract_features(
        data_directory, temp_directory / "cache", "toy/train", anchors=recipe.anchors, device="cpu"
    )
    run = svcr.train_model(cache=extraction.cache, recipe=recipe, out=temp_directory / "toy-run", device=device)
    predictor = svcr.Predictor(run, models=[toy.SquareDetector(), toy.CentreColourExpert()], device=device)
    image = predictor.embed(toy.render_scene({(0, 0): "red", (1, 2): "blue"}, np.random.default_rng(0)))
    return median(measure_seconds(partial(image.find, phrase), context.device) for phrase in phrases)
