"""`svcr report`: load or compute the evaluations, render the template, and write the page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from svcr.cache.checks import validate_split_sources
from svcr.cache.store import MANIFEST_FILE, Cache, Split
from svcr.data.sentences import BOX_COLUMNS
from svcr.errors import SvcrError
from svcr.evaluation.command import evaluate
from svcr.evaluation.result import Evaluation
from svcr.files import check_output_path, write_atomically
from svcr.inference.spec import InferenceSpec, resolve_cached_spec
from svcr.plugins import Plugin
from svcr.report.gallery import build_evaluation_gallery, build_label_gallery
from svcr.report.labels import (
    MAX_GALLERY_LABELS,
    attach_image_digests,
    find_labels_file,
    predict_unscorable_labels,
    read_labels,
)
from svcr.report.sections import (
    build_input_settings,
    build_recipe_settings,
    build_run_names,
    compute_metrics_by_kind,
    compute_metrics_by_share_kept,
    list_split_caveats,
    render_training_charts,
)
from svcr.runs.run import Run

RUN_COLOURS = ["#2f6fed", "#f0761a"]
LABEL_COLOUR = "#ff1f8f"  # contrasts with sky, water and grass
SIGNATURE = "<!doctype html><!-- svcr report -->"  # starts every report, and marks the file as safe to replace

templates = Environment(loader=PackageLoader("svcr.report", "assets"), autoescape=True, undefined=StrictUndefined)
templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
templates.filters["format_count"] = "{:,}".format
templates.filters["format_percent"] = "{:.1f}".format


class ReportEvaluations(NamedTuple):
    """The evaluations that a report shows."""

    by_split: dict[str, list[Evaluation]]  # one for each run, all of identical sentences
    unshared_splits: list[str]  # splits that only one of two runs was scored on


def write_report(
    run: str | Path | Run,
    other: str | Path | Run | None = None,
    *,
    out: str | Path | None = None,
    cache: str | Path | None = None,
    plugins: Plugin | Sequence[Plugin] = (),
) -> Path:
    """Write a self-contained HTML page about a run, a comparison of two runs, or labels.

    A run whose evaluation is missing or stale is evaluated first, and the result is saved in RUN/eval. A single run
    with no split to score gets a page of its predicted labels instead. The page embeds thumbnails of the images.

    Args:
        run: A `Run`, its directory, "zero-shot", or labels from `svcr.label`: a JSONL or CSV file, or a YOLO directory.
        other: A second run, which is compared with `run` on the splits that both were scored on.
        out: The HTML file to write. By default, RUN/report.html, or the labels file with the suffix .html. An earlier
            report is replaced.
        cache: The cache to evaluate from. By default, the one that the run was scored from or trained on.
        plugins: Files, modules or classes that define a run's model or recipe. Only evaluation needs them.

    Returns:
        The path of the page.

    Raises:
        SvcrError: If `out` exists and is not a report, if the labels are invalid or are combined with `other`, or if
            the two runs share no split or were scored on different versions of one.
    """
    if labels_file := find_labels_file(run):
        if other is not None:
            raise SvcrError(f"{run} holds labels, and only runs can be compared.")
        out = _check_report_path(out or labels_file.with_suffix(".html"))
        write_atomically(out, _render_labels_page(read_labels(labels_file), Path(run).name))
        return out
    specs = [resolve_cached_spec(argument, cache) for argument in (run, other) if argument is not None]
    out = _check_report_path(out or specs[0].directory / "report.html")
    if other is None and (labels := predict_unscorable_labels(specs[0], cache, plugins)) is not None:
        write_atomically(out, _render_labels_page(labels, build_run_names(specs)[0]))
    else:
        write_atomically(out, _render_runs_page(specs, collect_evaluations(specs, cache, plugins)))
    return out


def _render_runs_page(specs: Sequence[InferenceSpec], evaluations: ReportEvaluations) -> str:
    run_names = build_run_names(specs)
    by_split = evaluations.by_split
    histories = [spec.run.metrics if spec.run else [] for spec in specs]
    return _render_page(
        "page.html",
        build_evaluation_gallery(list(by_split.values()), run_names),
        colours=RUN_COLOURS,
        splits=by_split,
        unshared_splits=evaluations.unshared_splits,
        caveats={split: list_split_caveats(results, run_names) for split, results in by_split.items()},
        metrics_by_kind=[compute_metrics_by_kind(results) for results in by_split.values()],
        metrics_by_share_kept=[compute_metrics_by_share_kept(results) for results in by_split.values()],
        charts=render_training_charts(histories, RUN_COLOURS[: len(specs)]),
        input_settings=build_input_settings(specs),
        recipe_settings=build_recipe_settings(specs),
    )


def _render_labels_page(labels: pd.DataFrame, name: str) -> str:
    gallery_labels = attach_image_digests(labels.nsmallest(MAX_GALLERY_LABELS, "score"))
    thresholds = [tenths / 10 for tenths in range(10)]
    return _render_page(
        "labels.html",
        build_label_gallery(gallery_labels, name),
        splits=gallery_labels["split"].unique().tolist(),
        colours=[LABEL_COLOUR],
        label_count=len(labels),
        given_count=int(labels["given"].sum()) if "given" in labels else 0,
        image_count=labels["path"].nunique(),
        counts_by_min_score={min_score: int((labels["score"] >= min_score).sum()) for min_score in thresholds},
    )


def _render_page(template_name: str, gallery: dict[str, Any], **variables: Any) -> str:
    return templates.get_template(template_name).render(
        signature=SIGNATURE,
        gallery=gallery,
        run_names=gallery["runNames"],
        is_comparison=len(gallery["runNames"]) > 1,
        has_true_boxes="trueBoxes" in gallery,
        **variables,
    )


def _check_report_path(path: str | Path) -> Path:
    check_output_path(Path(path), "Name a new .html file with --out.", _is_report)
    return Path(path)


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE.encode()


def collect_evaluations(specs: Sequence[InferenceSpec], cache: str | Path | None, plugins: Plugin) -> ReportEvaluations:
    """Load the saved evaluations of one or two runs, after computing those that are missing or stale.

    A run without evaluations is scored on the other run's splits, or else on the default splits.
    """
    evaluations_by_run = [Evaluation.load_all(spec.directory / "eval") for spec in specs]
    saved_splits = [split for evaluations in evaluations_by_run for split in evaluations]
    for spec, evaluations in zip(specs, evaluations_by_run, strict=True):
        new_results = [] if evaluations else evaluate(spec, saved_splits, cache=cache, plugins=plugins)
        for saved in evaluations.values():
            if cache_root := _find_cache_with_changed_split(spec, saved, cache):
                new_results += evaluate(
                    spec, saved.split, cache=cache_root, plugins=plugins, skip_bad_phrases=bool(saved.left_out)
                )
        if new_results:  # reload them, so that both runs' tables have the same JSON rounding
            evaluations |= Evaluation.load_all(spec.directory / "eval")

    split_names = dict.fromkeys(split for evaluations in evaluations_by_run for split in evaluations)
    by_split = {
        split: [evaluations[split] for evaluations in evaluations_by_run]
        for split in split_names
        if all(split in evaluations for evaluations in evaluations_by_run)
    }
    if not by_split:
        raise SvcrError(
            f"The two runs were scored on different splits ({', '.join(split_names)}). "
            "Run `svcr eval` on both with the same --split."
        )
    for split, results in by_split.items():
        first_table, *other_tables = (result.predictions[["image", "text", *BOX_COLUMNS]] for result in results)
        if not all(first_table.equals(table) for table in other_tables):
            raise SvcrError(
                f"The two runs were scored on different versions of {split}. "
                "Run `svcr eval` on both with the same --cache."
            )
    return ReportEvaluations(by_split, [split for split in split_names if split not in by_split])


def _find_cache_with_changed_split(
    spec: InferenceSpec, evaluation: Evaluation, cache: str | Path | None
) -> Path | None:
    """Return the cache to evaluate from again if its version of the split differs from `evaluation`'s, or else None."""
    used_other_cache = evaluation.cache not in ("", spec.cache) and Path(evaluation.cache).is_dir()
    root = Path(cache or (evaluation.cache if used_other_cache else spec.locate_cache()))
    if not (root / MANIFEST_FILE).exists() or evaluation.split not in (store := Cache(root)).list_split_names():
        return None
    if not {model.fingerprint for model in spec.frozen_models} <= set(store.manifest.models):
        return None
    # A changed image is not an error here, because the page shows it as a blank frame.
    split = validate_split_sources(store, store.read_split(evaluation.split), images=False)
    if _has_same_sentences(evaluation, split.select_scorable()):
        return None
    if not (cache or used_other_cache or evaluation.cache == spec.cache):
        raise SvcrError(
            f"{spec.directory} was scored on another version of {evaluation.split} than {root} has. Give the cache "
            "that it was scored from to --cache, or score it again with `svcr eval`."
        )
    return root


def _has_same_sentences(evaluation: Evaluation, split: Split) -> bool:
    if evaluation.table_digest:
        return evaluation.table_digest == split.scoring_digest
    # Evaluations from earlier releases have no digest.
    scored, current = evaluation.predictions, split.table
    has_same_rows = all(scored[column].tolist() == current[column].tolist() for column in ("image", "text"))
    return has_same_rows and np.allclose(scored[BOX_COLUMNS], current[BOX_COLUMNS])
