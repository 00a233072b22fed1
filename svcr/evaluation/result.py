"""`Evaluation`: its metrics, its files, its caveats, and the tables that `svcr eval` prints."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, Self
from urllib.parse import quote

import pandas as pd

from svcr.data.sentences import BOX_COLUMNS
from svcr.data.splits import SplitName
from svcr.display import format_table
from svcr.errors import SvcrError
from svcr.files import check_output_path, write_atomically

PREDICTED_BOX_COLUMNS = [f"predicted_{column}" for column in BOX_COLUMNS]
RELATED_BOX_COLUMNS = [f"related_{column}" for column in BOX_COLUMNS]
FLOAT_DTYPES = dict.fromkeys([*BOX_COLUMNS, *PREDICTED_BOX_COLUMNS, *RELATED_BOX_COLUMNS, "score", "iou"], float)
KEPT_PERCENTAGES = 100, 90, 75, 50, 25, 10
GREC_METRIC_TITLES = {"precision_at_f1": "Pr@(F1=1, IoU>=0.5)", "n_acc": "N-acc", "t_acc": "T-acc"}
DERIVED_KEYS = "accuracy_by_share_kept", "caveats"  # in a summary, but not fields of `Evaluation`


@dataclass
class Evaluation:
    """The metrics and predictions of one run on one split, as `svcr.evaluate` returns them.

    A box is correct if its IoU with the true box exceeds 0.5. Metrics are percentages of `sentences`, from 0 to 100.
    `accuracy`, `no_anchor` and `wrong_anchor` sum to 100.

    Attributes:
        split: The split's name, such as "refcoco/val".
        partition: A standard dataset's partition, such as "unc", or empty.
        sentences: The number of scored sentences.
        accuracy: The predicted box is correct.
        ceiling: At least one anchor is correct.
        text_blind: The anchor with the largest confidence times area is correct.
        no_anchor: No anchor is correct.
        wrong_anchor: An anchor is correct, but another was predicted.
        images: The number of distinct images.
        trained_on_images: How many of those images the run was trained on.
        official: Whether the split has the official counts, or None if it has no official counts.
        left_out: The number of sentences omitted for a bad image or phrase.
        training_left_out: The same count for the run's training splits.
        detector: The detector's name.
        leak_free: Whether the detector is known not to have been trained on RefCOCO's evaluation images.
        breakdown: For each kind of sentence, its count `sentences` and its `accuracy`, which is None if the count is 0.
        predictions: One row for each scored sentence. It has the sentence's columns, including the true box `x1` to
            `y2`, and `predicted_x1` to `predicted_y2`, `related_x1` to `related_y2`, `score`, `iou`, `correct`,
            `covered` and `text_blind_correct`. With the guide, it also has `present`. Boxes are in pixels, and are NaN
            where there is none.
        kept_best_on: The splits whose true boxes selected the run's epoch.
        cut: The number of sentences that were truncated to the model's maximum length.
        other_targets: The number of sentences with several targets or none. Only `generalised` includes them.
        generalised: gRefCOCO's `precision_at_f1`, `n_acc` and `t_acc`. It is empty if `other_targets` is 0.
        training_boxes: The number of true boxes that the run was trained with.
        cache: The absolute path of the cache that supplied the features.
        table_digest: A digest of the scored sentences and true boxes, which detects a stale evaluation.
        vlm: The source of the guide's vision-language model, or empty.
    """

    split: str
    partition: str
    sentences: int
    accuracy: float
    ceiling: float
    text_blind: float
    no_anchor: float
    wrong_anchor: float
    images: int
    trained_on_images: int
    official: bool | None
    left_out: int
    training_left_out: int
    detector: str
    leak_free: bool
    breakdown: dict[str, dict[str, float | None]]
    predictions: pd.DataFrame = field(repr=False, compare=False)
    kept_best_on: list[str] = field(default_factory=list)
    cut: int = 0
    other_targets: int = 0
    generalised: dict[str, float | None] = field(default_factory=dict)
    training_boxes: int = 0
    cache: str = ""
    table_digest: str = ""
    vlm: str = ""

    def select_most_confident(self, percent: int) -> pd.DataFrame:
        """Return the `percent` percent of `predictions` with the highest scores. The row count is rounded up."""
        return self.predictions.nlargest(math.ceil(self.sentences * percent / 100), "score")

    @property
    def accuracy_by_share_kept(self) -> dict[int, float]:
        """The accuracy of the most confident 100, 90, 75, 50, 25 and 10 percent of the predictions."""
        return {
            percent: 100 * float(self.select_most_confident(percent)["correct"].mean()) for percent in KEPT_PERCENTAGES
        }

    def summary(self) -> dict[str, Any]:
        """Return every field but `predictions`, and `accuracy_by_share_kept` and `caveats`, as JSON-ready values."""
        values = {name: value for name, value in vars(self).items() if name != "predictions"}
        return values | {
            "accuracy_by_share_kept": {str(percent): value for percent, value in self.accuracy_by_share_kept.items()},
            "caveats": list(list_caveats(values)),
        }

    def save(self, directory: Path) -> None:
        """Write `summary()` to SPLIT.json and `predictions` to SPLIT.jsonl in `directory`.

        An earlier evaluation of the same split is replaced.

        Raises:
            SvcrError: If either file exists and is not an evaluation.
        """
        stem = quote(self.split.replace("/", "-"), safe="+")
        for number in itertools.count(1):  # shop-a/val and shop/a-val have the same stem
            summary_path = directory / (f"{stem}.json" if number == 1 else f"{stem}~{number}.json")
            predictions_path = summary_path.with_suffix(".jsonl")
            for path in (summary_path, predictions_path):
                check_output_path(path, "Choose another --out, or delete it.", _is_evaluation)
            if not summary_path.exists() or json.loads(summary_path.read_bytes())["split"] == self.split:
                break
        write_atomically(summary_path, json.dumps(self.summary(), indent=2))
        write_atomically(predictions_path, self.predictions.to_json(orient="records", lines=True))

    @classmethod
    def load_all(cls, directory: Path) -> dict[str, Self]:
        """Return the evaluations that `save` wrote to `directory`, keyed and sorted by split name.

        Raises:
            SvcrError: If an evaluation is corrupt or incomplete.
        """
        evaluations = [cls._load_file(path) for path in directory.glob("*.json")]
        evaluations.sort(key=lambda evaluation: evaluation.split.split("/"))
        return {evaluation.split: evaluation for evaluation in evaluations}

    @classmethod
    def _load_file(cls, path: Path) -> Self:
        try:
            # Without dtype=False, pandas would parse the sentence "007" as a number.
            table = pd.read_json(path.with_suffix(".jsonl"), lines=True, dtype=False).astype(FLOAT_DTYPES)
            values = {name: value for name, value in json.loads(path.read_bytes()).items() if name not in DERIVED_KEYS}
            evaluation = cls(**values, predictions=table)
            if len(table) != evaluation.sentences:
                raise ValueError(f"it has {len(table):,} of {evaluation.sentences:,} predictions")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise SvcrError(
                f"Cannot read the evaluation in {path} and its .jsonl: {error}. Delete it, and run `svcr eval` again."
            ) from error
        return evaluation


def _is_evaluation(path: Path) -> bool:
    """Return whether `path` is one of the two files of a saved evaluation."""
    summary = json.loads(path.with_suffix(".json").read_bytes())
    if not (isinstance(summary, dict) and summary.keys() >= {"split", "text_blind"}):
        return False
    if path.suffix == ".json":
        return True
    with path.open("rb") as file:
        first_row = json.loads(file.readline())
    return isinstance(first_row, dict) and "text_blind_correct" in first_row


def list_caveats(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield a sentence for each limitation of an `Evaluation.summary()`. Every output of its metrics includes them."""
    split = summary["split"]
    if summary["official"] is False:
        yield f"{split} is not the complete official split, so it is not comparable with published figures."
    if summary["trained_on_images"]:
        yield f"{split}: {summary['trained_on_images']:,} of its {summary['images']:,} images were trained on."
    if summary["left_out"]:
        yield f"{split} leaves out {summary['left_out']:,} sentences for bad images or phrases."
    if summary["training_left_out"]:
        yield f"Training left out {summary['training_left_out']:,} sentences for bad images or phrases."
    if summary["cut"]:
        yield f"{split}: {summary['cut']:,} sentences are longer than the run's max_tokens, and were truncated."
    if summary["other_targets"]:
        yield f"{split}: {summary['other_targets']:,} sentences mean several objects or none. Accuracy omits them."
    if box_count := summary.get("training_boxes"):
        yield f"Training used {box_count:,} true boxes, so the run is not weakly supervised."
    if selection_splits := ", ".join(summary["kept_best_on"]):
        yield f"The run kept its best epoch on {selection_splits}, so scores on those images are optimistic."
    if vlm := PureWindowsPath(summary.get("vlm", "")).name:
        yield f"The answers use {vlm}, which was trained on captions. The paper's headline results use no such model."
    # RefCOCO's images are in COCO's training set.
    has_coco_images = summary["official"] is not None or SplitName.parse(split).dataset.startswith("refcoco")
    if has_coco_images and not summary["leak_free"]:
        detector = PureWindowsPath(summary["detector"]).name  # strips directories with either path separator
        yield f"The detector, {detector}, may have been trained on these evaluation images."


def format_evaluations(results: Sequence[Evaluation]) -> str:
    """Return the text tables of the metrics of `results`, followed by their caveats."""
    overview_rows = [
        {
            "split": result.split,
            "partition": result.partition or None,
            "sentences": result.sentences,
            "accuracy": result.accuracy,
            "ceiling": result.ceiling,
            "text-blind": result.text_blind,
            "images trained on": f"{result.trained_on_images:,} of {result.images:,}",
            "official split": {True: "complete", False: "incomplete", None: None}[result.official],
            "left out": result.left_out,
        }
        for result in results
    ]
    kind_rows = [
        {"accuracy (sentences)": kind} | {result.split: _format_kind_accuracy(result, kind) for result in results}
        for kind in results[0].breakdown
        if any(result.breakdown[kind]["sentences"] for result in results)
    ]
    error_rows = [
        {"errors, % of sentences": "no anchor covers it"} | {result.split: result.no_anchor for result in results},
        {"errors, % of sentences": "wrong anchor chosen"} | {result.split: result.wrong_anchor for result in results},
    ]
    result_accuracies = [(result, result.accuracy_by_share_kept) for result in results]
    confidence_rows = [
        {"accuracy of the most confident (sentences)": f"{percent}%"}
        | {
            result.split: f"{accuracies[percent]:.1f} ({len(result.select_most_confident(percent)):,})"
            for result, accuracies in result_accuracies
        }
        for percent in KEPT_PERCENTAGES
    ]
    tables = [format_table(rows) for rows in (overview_rows, kind_rows, error_rows, confidence_rows)]
    if grec_results := [result for result in results if result.generalised]:
        grec_rows = [
            {"with any number of targets": title} | {result.split: result.generalised[name] for result in grec_results}
            for name, title in GREC_METRIC_TITLES.items()
        ]
        tables.append(format_table(grec_rows))
    caveats = dict.fromkeys(caveat for result in results for caveat in list_caveats(result.summary()))
    return "\n\n".join([*tables, "\n".join(caveats)]).rstrip()


def _format_kind_accuracy(result: Evaluation, kind: str) -> str | None:
    metrics = result.breakdown[kind]
    return f"{metrics['accuracy']:.1f} ({metrics['sentences']:,})" if metrics["sentences"] else None
