"""`svcr ablate`: validate a study, train and score the trials that have no result yet, and compare the variants."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from svcr import defaults
from svcr.ablation.definition import StudyDefinition, expand_variants, format_changes, get_recipe_name
from svcr.ablation.plan import Score, Trial, choose_splits, hash_svcr_source, plan_trials
from svcr.ablation.results import (
    add_published_accuracies,
    build_summary_table,
    build_trial_table,
    require_published_names,
)
from svcr.ablation.tables import (
    OUTPUT_FILES,
    build_directory_name,
    build_notes,
    claim_output_directory,
    format_summary,
    write_outputs,
)
from svcr.ablation.worker import Worker, is_trained, release_features
from svcr.cache.store import Cache, Split
from svcr.cluster import Cluster
from svcr.device import check_precision, choose_device, choose_precision, parse_device
from svcr.errors import SvcrError
from svcr.plugins import Plugin
from svcr.runs.recipe import ModelClasses, Recipe
from svcr.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)


@dataclass
class Ablation:
    """The result of `ablate`. `str()` formats it as tables."""

    folder: Path
    results: pd.DataFrame = field(repr=False)  # one row per variant, seed and split
    summary: pd.DataFrame = field(repr=False)  # one row per variant and split
    notes: list[str]
    failures: list[str]

    def __str__(self) -> str:
        return f"{format_summary(self.summary, self.notes)}\n\nIn {self.folder}: {', '.join(OUTPUT_FILES)}"


def ablate(
    study: str | Path,
    splits: str | Sequence[str] = (),
    *,
    cache: str | Path = defaults.CACHE_DIRECTORY,
    recipe: str | Path | Recipe | None = None,
    overrides: Mapping[str, Any] | None = None,
    seeds: int = 3,
    out: str | Path | None = None,
    plugins: Plugin | Sequence[Plugin] = (),
    skip_bad_phrases: bool = False,
    device: str = "auto",
    precision: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
) -> Ablation:
    """Train each variant of a study with each seed, score the runs, and write the tables and plots.

    Runs and scores that an earlier call finished are reused. A failed run is listed in `Ablation.failures`, and
    doesn't stop the other runs.

    Args:
        study: The name of a built-in study, or the path of a TOML file.
        splits: Training splits are trained on together, and the others are scored. If no split of one kind is
            given, all cached splits of that kind are used.
        cache: The cache directory.
        recipe: Replaces the study's recipe, for the rows that don't set one.
        overrides: Settings for every row that doesn't set them itself.
        seeds: The number of seeds, counting from 0.
        out: The output directory, with the runs in `out/runs`. The default is `studies/<study>`.
        plugins: Files or classes that define a subclass of `SVCR` or `Recipe`.
        skip_bad_phrases: Skip unreadable phrases instead of failing.
        device: A torch device name, or "auto".
        precision: "fp32", "bf16", "fp16" or "auto".
        workers: The number of local Dask workers. None runs every trial in this process.
        scheduler: The address of a Dask scheduler to use instead of local workers.
    """
    if seeds < 1:
        raise SvcrError("--seeds must be at least 1.")
    cluster = Cluster(workers, scheduler, device)
    check_precision(precision)
    if not (workers or scheduler):  # report an unusable GPU once, instead of in every run
        cluster = Cluster(device=str(choose_device(device)))
    if not scheduler:  # resolve "auto" now, so that runs in different precisions are never mixed
        precision = choose_precision(precision, parse_device(cluster.device), preferred="bf16")
    definition = StudyDefinition.read(study)
    store = Cache(cache)
    require_published_names([*definition.published.values(), *definition.also_published])
    model_classes = ModelClasses.from_plugins(plugins, recipe)
    variants = expand_variants(definition, store, recipe, overrides or {}, model_classes.recipe)
    use_boxes = any(variant.use_boxes for variant in variants.recipes.values())
    train_splits, eval_splits = choose_splits(store, splits, use_boxes)

    changes = dict(overrides or {})
    if recipe:
        changes["recipe"] = get_recipe_name(recipe)
    directory = Path(
        out or Path(defaults.STUDIES_DIRECTORY, Path(study).stem, build_directory_name(format_changes(changes)))
    )
    # Studies in the default directory share their runs, because most of them include the unchanged recipe.
    runs_directory = Path(out or defaults.STUDIES_DIRECTORY, "runs").resolve()
    trials = plan_trials(variants, seeds, store, train_splits, eval_splits, runs_directory, precision, model_classes)
    configuration = [
        variants.recipe_name,
        *filter(None, variants.shared_changes.split(", ")),
        *model_classes.names,
        *(split.info.name for split in train_splits),
    ]
    directory = claim_output_directory(directory, configuration, seeds)
    errors = run_trials(trials, store, train_splits, cluster, precision, model_classes, skip_bad_phrases)

    scores = {trial.score_path: Score.read(trial.score_path) for trial in trials}
    results = build_trial_table(trials, scores, errors, variants, train_splits)
    summary = build_summary_table(trials, scores, variants.baseline)
    summary = add_published_accuracies(summary, definition, variants, store, train_splits, eval_splits)
    plugin_names = " and ".join(model_classes.names)
    recipe_note = ", with ".join(filter(None, [variants.recipe_name, variants.shared_changes, plugin_names]))
    notes = [f"Recipe: {recipe_note}.", *build_notes(results, summary, scores.values()), *variants.notes]
    write_outputs(directory, results, summary, notes)
    failed_rows = results[results["status"] == "failed"].itertuples()
    failures = dict.fromkeys(f"{row.variant}, seed {row.seed}: {row.error}" for row in failed_rows)
    return Ablation(directory, results, summary, notes, list(failures))


def run_trials(
    trials: Sequence[Trial],
    cache: Cache,
    train_splits: Sequence[Split],
    cluster: Cluster,
    precision: str,
    model_classes: ModelClasses,
    skip_bad_phrases: bool,
) -> dict[Path, str]:
    """Train and score the trials that have no stored score. Return each failure's message, by `Trial.score_path`."""
    pending_trials = {trial.score_path: trial for trial in trials if Score.read(trial.score_path) is None}
    jobs: dict[Path, list[Trial]] = defaultdict(list)
    # Sort by detector, because a process keeps only one detector's features in memory.
    for trial in sorted(pending_trials.values(), key=lambda trial: (trial.recipe.detector, trial.seed)):
        jobs[trial.run_directory].append(trial)
    untrained_recipes = [job[0].recipe for job in jobs.values() if not is_trained(job[0])]
    run_count = len({trial.run_directory for trial in trials})
    log.info("%d of %d runs to train, and %d evaluations to do", len(untrained_recipes), run_count, len(pending_trials))
    if not jobs:
        return {}

    for source in {recipe.word_vectors for recipe in untrained_recipes}:
        Vocabulary.from_source(source, train_splits[0].table["text"].tolist())  # fail early, and download only once
    split_names = [split.info.name for split in train_splits]
    worker = Worker(
        cache.root.resolve(),
        cache.manifest,
        split_names,
        untrained_recipes,
        cluster.task_device,
        precision,
        model_classes,
        skip_bad_phrases,
        hash_svcr_source(),
    )
    errors: dict[Path, str] = {}
    try:
        for finished_count, job_errors in enumerate(cluster.run(worker, jobs.values(), cleanup=release_features), 1):
            errors |= job_errors
            log.info("Run %d of %d %s", finished_count, len(jobs), "failed" if job_errors else "is scored")
    finally:
        release_features()
    return errors
