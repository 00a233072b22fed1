"""A study's scores as DataFrames, with confidence intervals for differences and the published accuracies."""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from svcr.ablation.definition import StudyDefinition, Variants
from svcr.ablation.plan import Score, Trial
from svcr.cache.schema import ModelInfo
from svcr.cache.store import Cache, Split
from svcr.data.splits import SplitName
from svcr.errors import SvcrError
from svcr.inference.features import choose_models
from svcr.runs.recipe import format_setting

ScoresByPath = Mapping[Path, Score | None]
SCORE_COLUMN_DTYPES = {
    **dict.fromkeys(["accuracy", "ceiling", "text_blind"], "float64"),
    **dict.fromkeys(["sentences", "images", "trained_on_images", "left_out", "training_left_out"], "Int64"),
    **dict.fromkeys(["official", "leak_free"], "boolean"),
    "detector": "string",
}

BOOTSTRAP_SAMPLE_COUNT = 2000
TAIL_PROBABILITY = 0.025  # on each side of a 95% interval

PUBLISHED_ACCURACIES = tomllib.loads(Path(__file__).with_name("published.toml").read_text(encoding="utf-8"))


def build_trial_table(
    trials: Sequence[Trial],
    scores: ScoresByPath,
    errors: Mapping[Path, str],
    variants: Variants,
    train_splits: Sequence[Split],
) -> pd.DataFrame:
    """Return the table of results.csv, one row per trial. `scores` and `errors` are keyed by `Trial.score_path`."""
    settings = {name: recipe.model_dump(by_alias=True) for name, recipe in variants.recipes.items()}
    baseline_settings = settings[variants.baseline]
    varied_keys = [
        key for key in baseline_settings if any(values[key] != baseline_settings[key] for values in settings.values())
    ]
    rows = []
    for trial in trials:
        score = scores[trial.score_path]
        rows.append(
            {"variant": trial.variant, "seed": trial.seed, "split": trial.split}
            | {"status": "done" if score else "failed"}
            | {name: score.summary[name] if score else None for name in SCORE_COLUMN_DTYPES}
            | {f"set_{key}": _format_cell(settings[trial.variant][key]) for key in varied_keys}
            | {"trained_on": " ".join(split.info.name for split in train_splits), "run": str(trial.run_directory)}
            | {"error": None if score else errors.get(trial.score_path, f"{trial.score_path} was not written.")}
        )
    return pd.DataFrame(rows).astype(SCORE_COLUMN_DTYPES)


def _format_cell(value: Any) -> Any:
    return format_setting(value) if isinstance(value, list) else value


def build_summary_table(trials: Sequence[Trial], scores: ScoresByPath, baseline: str) -> pd.DataFrame:
    """Return one row per variant and split, with its mean accuracy and its difference from the variant `baseline`.

    A variant with a failed seed has no mean, because the remaining seeds are a biased sample.
    """
    groups: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        groups.setdefault((trial.variant, trial.split), []).append(trial)
    completed = {
        key: [score for trial in group if (score := scores[trial.score_path])] for key, group in groups.items()
    }

    rows = []
    for (variant, split), group in groups.items():
        variant_scores = completed[variant, split]
        baseline_scores = completed[baseline, split]
        seed_count = len(group)
        failed_count = seed_count - len(variant_scores)
        accuracies = pd.Series([score.summary["accuracy"] for score in variant_scores if not failed_count], dtype=float)
        difference = Difference(*[np.nan] * len(Difference._fields))
        equals_baseline = False
        if variant != baseline and len(variant_scores) == len(baseline_scores) == seed_count:
            variant_correct = np.array([score.correct_counts for score in variant_scores])
            baseline_correct = np.array([score.correct_counts for score in baseline_scores])
            difference = compare_to_baseline(
                variant_correct, baseline_correct, np.array(variant_scores[0].sentence_counts)
            )
            equals_baseline = np.array_equal(variant_correct, baseline_correct)
        rows.append(
            {"variant": variant, "split": split, "seeds": seed_count, "failed": failed_count}
            | {"mean": accuracies.mean(), "sd": accuracies.std(), "baseline": baseline}
            | difference._asdict()
            | {"equals_baseline": equals_baseline}
        )
    return pd.DataFrame(rows)


class Difference(NamedTuple):
    """A variant's accuracy minus the baseline's, in percentage points, with two 95% confidence intervals."""

    difference: float
    low: float  # over images and seeds; NaN with one seed, because seed variance is then unknown
    high: float
    images_low: float  # over images only, so it holds only for these runs
    images_high: float


def compare_to_baseline(
    variant_correct: np.ndarray, baseline_correct: np.ndarray, sentence_counts: np.ndarray
) -> Difference:
    """Compare a variant with the baseline, by a paired bootstrap over images and a paired t interval over seeds.

    Args:
        variant_correct: (seeds, images) counts of the variant's correct predictions.
        baseline_correct: (seeds, images) counts of the baseline's correct predictions.
        sentence_counts: (images,) counts of scored sentences.
    """
    image_count = len(sentence_counts)
    image_gains = variant_correct.mean(0) - baseline_correct.mean(0)
    difference = 100 * image_gains.sum() / sentence_counts.sum()
    # Results for the sentences of one image are correlated, so the bootstrap samples images.
    random = np.random.default_rng(0)
    samples = (random.integers(image_count, size=image_count) for _ in range(BOOTSTRAP_SAMPLE_COUNT))
    sample_differences = [100 * image_gains[sample].sum() / sentence_counts[sample].sum() for sample in samples]
    images_low = images_high = np.nan
    if image_count > 1:
        images_low, images_high = np.quantile(sample_differences, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY])

    seed_differences = 100 * (variant_correct.sum(1) - baseline_correct.sum(1)) / sentence_counts.sum()
    seed_margin = _compute_seed_margin(seed_differences)
    lower_margin, upper_margin = np.hypot([difference - images_low, images_high - difference], seed_margin)
    low, high = np.clip([difference - lower_margin, difference + upper_margin], -100, 100)
    return Difference(difference, low, high, images_low, images_high)


def _compute_seed_margin(differences: np.ndarray) -> float:
    """Return the half-width of the t interval. It is paired because a seed gives all variants the same batches."""
    if len(differences) == 1:
        return np.nan
    return float(stats.t.ppf(1 - TAIL_PROBABILITY, len(differences) - 1) * stats.sem(differences))


def add_published_accuracies(
    summary: pd.DataFrame,
    study: StudyDefinition,
    variants: Variants,
    cache: Cache,
    train_splits: Sequence[Split],
    eval_splits: Sequence[Split],
) -> pd.DataFrame:
    """Return `summary` with the columns `published` and `not_comparable`, and rows for `study.also_published`.

    The added rows have `seeds` equal to 0.
    """
    rows = summary.to_dict("records")
    published_names = dict(study.published)
    for name in study.also_published:
        published_names[f"{name} (published)"] = name
        rows += [
            {
                "variant": f"{name} (published)",
                "split": split.info.name,
                "seeds": 0,
                "failed": 0,
                "equals_baseline": False,
            }
            for split in eval_splits
            if get_published_accuracy(name, split.info.name)
        ]
    split_by_name = {split.info.name: split for split in eval_splits}
    for row in rows:
        row |= {"published": np.nan, "not_comparable": ""}
        published_name = published_names.get(row["variant"])
        if published_name and (accuracy := get_published_accuracy(published_name, row["split"])):
            recipe = variants.recipes.get(row["variant"], variants.recipes[variants.baseline])
            detector = choose_models(cache, recipe)[0].info
            reasons = list_protocol_differences(published_name, detector, train_splits, split_by_name[row["split"]])
            row |= {"published": accuracy, "not_comparable": "; ".join(reasons)}
    return pd.DataFrame(rows)


def require_published_names(names: Iterable[str]) -> None:
    """Raise SvcrError if one of `names` is not in published.toml."""
    for name in set(names) - PUBLISHED_ACCURACIES.keys():
        raise SvcrError(f"No published result is called {name!r}. Choose from {', '.join(PUBLISHED_ACCURACIES)}.")


def get_published_accuracy(name: str, split: str) -> float | None:
    """Return the accuracy in percent that published.toml lists for the method `name` on `split`, or None."""
    split_name = SplitName.parse(split)
    return PUBLISHED_ACCURACIES[name].get(split_name.dataset, {}).get(split_name.split)


def list_protocol_differences(
    name: str, detector: ModelInfo, train_splits: Sequence[Split], eval_split: Split
) -> list[str]:
    """Return the reasons why the published result `name` is not comparable. Empty if data and detector match."""
    split = SplitName.parse(eval_split.info.name)
    official_train_name = str(SplitName(split.dataset, split.partition, "train"))
    is_met_by_reason = {
        "training was not on exactly the complete official train split": (
            [train_split.info.name for train_split in train_splits] == [official_train_name]
            and _is_complete(train_splits[0])
        ),
        "the scored split is not the complete official one": _is_complete(eval_split),
        # RefCLIP's YOLOv3 is the only built-in detector that was not trained on the evaluation images.
        "the detector is another": detector.built_in and detector.leak_free and "YOLOv5" not in name,
        "we don't know the published RefCOCOg partition": split.dataset != "refcocog",
    }
    return [reason for reason, is_met in is_met_by_reason.items() if not is_met]


def _is_complete(split: Split) -> bool:
    complete = SplitName.parse(split.info.name).is_complete(split.table["ref"].nunique(), len(split.table))
    return bool(complete) and not split.info.left_out
