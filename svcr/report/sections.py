"""The data of the page's sections: accuracy tables, training charts, and each run's inputs and settings."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from svcr import __version__
from svcr.cache.schema import ModelInfo
from svcr.evaluation.result import KEPT_PERCENTAGES, Evaluation, list_caveats
from svcr.inference.spec import ZERO_SHOT_SETTINGS, InferenceSpec
from svcr.report.gallery import encode_data_url
from svcr.runs.recipe import BUILT_IN_RECIPES_DIRECTORY, Recipe, format_setting
from svcr.runs.run import History, Run
from svcr.text.kinds import classify_sentences

# Matches a path up to its last separator. It skips a hub name, whose slash follows a word character.
_DIRECTORY_PATTERN = re.compile(r"(?<![\w.-])(?:~|\.\.?|[A-Za-z]:)?[/\\](?:.*[/\\])?")
_SETTING_DESCRIPTIONS = {field.alias or name: field.description for name, field in Recipe.model_fields.items()}


class Metrics(NamedTuple):
    """The `Evaluation` metrics of the same names, in percent, for a subset of the sentences."""

    accuracy: float
    ceiling: float
    text_blind: float


class KindMetrics(NamedTuple):
    """The metrics of one kind of sentence in one split."""

    sentence_count: int
    run_metrics: list[Metrics]  # one for each run, or empty if there are no sentences


def compute_metrics_by_kind(evaluations: Sequence[Evaluation]) -> dict[str, KindMetrics]:
    """Return the metrics of each kind of sentence. `evaluations` has each run's result on one split."""
    metrics_by_kind = {}
    for kind, mask in classify_sentences(evaluations[0].predictions["text"]).items():
        run_metrics = [_compute_metrics(result.predictions[mask]) for result in evaluations] if mask.any() else []
        metrics_by_kind[str(kind)] = KindMetrics(int(mask.sum()), run_metrics)
    return metrics_by_kind


def compute_metrics_by_share_kept(evaluations: Sequence[Evaluation]) -> dict[int, list[tuple[Metrics, float]]]:
    """Map each of `KEPT_PERCENTAGES` to the metrics and minimum score of each run's most confident predictions.

    `evaluations` has each run's result on one split.
    """
    metrics_by_percent = {}
    for percent in KEPT_PERCENTAGES:
        kept_tables = [result.select_most_confident(percent) for result in evaluations]
        metrics_by_percent[percent] = [(_compute_metrics(table), table["score"].min()) for table in kept_tables]
    return metrics_by_percent


def _compute_metrics(predictions: pd.DataFrame) -> Metrics:
    return Metrics(*100 * predictions[["correct", "covered", "text_blind_correct"]].mean())


def list_split_caveats(evaluations: Sequence[Evaluation], run_names: Sequence[str]) -> list[str]:
    """Return the caveats of one split. A caveat that applies to only one run is prefixed with that run's name."""
    caveats_by_run = [list(list_caveats(evaluation.summary())) for evaluation in evaluations]
    shared_caveats = [caveat for caveat in caveats_by_run[0] if all(caveat in caveats for caveats in caveats_by_run)]
    return shared_caveats + [
        f"{run_name}: {caveat}"
        for run_name, caveats in zip(run_names, caveats_by_run, strict=True)
        for caveat in caveats
        if caveat not in shared_caveats
    ]


def render_training_charts(histories: Sequence[History], colours: Sequence[str]) -> dict[str, str]:
    """Return an SVG data URL for each validation split's accuracy and each loss, with a line for each run."""
    metric_names = dict.fromkeys(name for history in histories for epoch in history for name in epoch)
    split_names = [name for name in metric_names if "/" in name]
    loss_names = [name for name in metric_names if name.startswith("L_")]
    return {name: _render_chart(name, histories, colours) for name in split_names + loss_names}


def _render_chart(metric_name: str, histories: Sequence[History], colours: Sequence[str]) -> str:
    figure = Figure(figsize=(3.2, 2.1), layout="constrained")
    axes = figure.subplots()
    for history, colour in zip(histories, colours, strict=True):
        if points := [(epoch["epoch"], epoch[metric_name]) for epoch in history if metric_name in epoch]:
            axes.plot(*zip(*points, strict=True), color=colour, linewidth=2, marker="o", markersize=3)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelcolor="#5b6472")
    axes.grid(axis="y", color="#e4e7ec")
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", transparent=True, metadata={"Date": None})
    return encode_data_url("image/svg+xml", stream.getvalue())


class SettingRow(NamedTuple):
    """One row of a settings table."""

    name: str
    values: list[str]  # one for each run
    is_different: bool  # whether the runs' values differ
    description: str | None


def redact_directories(text: str) -> str:
    """Replace the directories of a local path in `text` with an ellipsis, since a report may be shared."""
    return _DIRECTORY_PATTERN.sub("…/", text)


def build_run_names(specs: Sequence[InferenceSpec]) -> list[str]:
    """Return each run's display name: its directory's name, with as many parents as it takes to make it unique."""
    directories = [spec.directory.resolve() for spec in specs]
    names = [
        (spec.run and _build_study_run_name(spec.run)) or directory.name
        for spec, directory in zip(specs, directories, strict=True)
    ]
    if len(set(names)) == len(set(directories)):
        return names
    return [directory.relative_to(os.path.commonpath(directories)).as_posix() for directory in directories]


def _build_study_run_name(run: Run) -> str | None:
    """Describe a study's run, whose directory name is a hash, by its differences from the nearest built-in recipe.

    Return None for any other run.
    """
    if not re.fullmatch(r"[0-9a-f]{16}-seed\d+", run.folder.resolve().name):
        return None
    settings = {key: value for key, value in run.recipe.values().items() if key not in ("detector", "experts", "vlm")}
    differences_by_recipe = {}
    for path in sorted(BUILT_IN_RECIPES_DIRECTORY.glob("*.toml")):
        recipe_settings = Recipe.load(path).values()
        differences_by_recipe[path.stem] = [
            f"{key}={format_setting(value)}" for key, value in settings.items() if recipe_settings.get(key) != value
        ]
    recipe_name, differences = min(differences_by_recipe.items(), key=lambda item: len(item[1]))
    experts = "+".join(model.name for model in run.record.models[1:] if not model.is_cue) or "no expert"
    return ", ".join([recipe_name, *map(redact_directories, differences), experts, f"seed {run.record.seed}"])


def build_input_settings(specs: Sequence[InferenceSpec]) -> list[SettingRow]:
    """Return the rows that describe each run's training data, frozen models, seed and svcr version."""
    return _build_setting_rows([_describe_inputs(spec) for spec in specs], {})


def build_recipe_settings(specs: Sequence[InferenceSpec]) -> list[SettingRow]:
    """Return a row for each recipe setting. Those that differ between the runs come first."""
    rows = _build_setting_rows([_get_recipe_values(spec) for spec in specs], _SETTING_DESCRIPTIONS)
    return sorted(rows, key=lambda row: not row.is_different)


def _get_recipe_values(spec: InferenceSpec) -> dict[str, Any]:
    settings = spec.recipe.values()
    if spec.run:
        return settings | spec.run.removed_settings
    return {key: value for key, value in settings.items() if key in ZERO_SHOT_SETTINGS}


def _describe_inputs(spec: InferenceSpec) -> dict[str, Any]:
    detector, *experts = spec.frozen_models
    models = {
        "detector": _format_model(detector),
        "experts": [_format_model(expert) for expert in experts if not expert.is_cue],
        "cues": [_format_model(expert) for expert in experts if expert.is_cue],
    }
    if spec.run is None:
        return {"trained on": [], **models, "true boxes seen": 0, "svcr": __version__}
    record = spec.run.record
    optional_inputs = {}
    if parent := record.started_from:
        optional_inputs["started from"] = f"{Path(parent.run).name} ({parent.weights[:8]})"
    if plugin := record.own_code:
        optional_inputs["own code"] = f"{', '.join(plugin.names)} ({plugin.digest[:8]})"
    if selection_splits := ", ".join(split.name for split in record.keep_best):
        optional_inputs["kept epoch"] = f"{spec.run.kept_epoch}, the best on {selection_splits}"
    return {
        **optional_inputs,
        "trained on": [f"{split.name} ({split.sentences:,} sentences)" for split in record.splits],
        **models,
        "true boxes seen": record.boxes,
        "seed": record.seed,
        "svcr": record.svcr_version,
    }


def _format_model(model: ModelInfo) -> str:
    source = Path(model.source).name if model.weights else model.source
    return model.model_copy(update={"source": source}).label


def _build_setting_rows(
    settings_by_run: Sequence[Mapping[str, Any]], descriptions: Mapping[str, str | None]
) -> list[SettingRow]:
    rows = []
    for name in dict.fromkeys(name for settings in settings_by_run for name in settings):
        values = [settings.get(name, "unset") for settings in settings_by_run]
        rows.append(SettingRow(name, list(map(_format_value, values)), values[0] != values[-1], descriptions.get(name)))
    return rows


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_value, value)) or "none"
    return str(value).lower() if isinstance(value, bool) else redact_directories(str(value))
