"""`svcr label`: predict boxes for sentences, and write the confident ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from svcr import defaults
from svcr.cluster import Cluster
from svcr.data.sentences import BOX_COLUMNS
from svcr.device import check_precision
from svcr.errors import SvcrError, format_count
from svcr.extract.masks import Segmenter
from svcr.files import check_output_path, create_directory_atomically, write_atomically
from svcr.inference.cached import CachedPredictor
from svcr.inference.decoder import DecodeOptions
from svcr.inference.loading import resolve_frozen_models
from svcr.inference.spec import InferenceSpec, RunArgument, check_choices, resolve_cached_spec
from svcr.labels.formats import ENCODERS, EXTRA_CELLS, expand_extra_columns, get_class_names
from svcr.labels.masking import compute_masks
from svcr.labels.options import ModelOptions, SelectionOptions, SourceOptions, group_options
from svcr.labels.sources import (
    LabelRequest,
    check_phrases_readable,
    extract_row_features,
    list_directory_rows,
    read_cached_splits,
    read_table_rows,
)
from svcr.labels.yolo import write_yolo
from svcr.plugins import load_plugins
from svcr.runs.recipe import ModelClasses

# Labels have the same names and formats as true annotations, which may be the only copy.
OUTPUT_ADVICE = "Name a new file with --out."


@dataclass
class LabelSummary:
    """What `label` wrote and omitted. An omitted sentence is counted under exactly one reason.

    Attributes:
        out: The file or directory that was written.
        format: The name of its format.
        min_score: The score threshold that was applied.
        pictures: The number of images with at least one label.
        written: The number of boxes. With `all`, a sentence can have several.
        given: How many of those boxes came from the input instead of the model.
        bad_image: Sentences omitted because their image is invalid or missing, or because extraction omitted them.
        bad_phrase: Sentences omitted because the model cannot read their text.
        no_box: Sentences omitted because the detector proposed no valid box.
        absent: Sentences omitted because their object is probably not in the image.
        low_score: Sentences omitted because no box reaches `min_score`.
    """

    out: Path
    format: str
    min_score: float
    pictures: int
    written: int
    given: int
    bad_image: int
    bad_phrase: int
    no_box: int
    absent: int
    low_score: int

    def __str__(self) -> str:
        counts_by_reason = {
            "whose image can't be used, or that extraction left out": self.bad_image,
            "that the model can't read": self.bad_phrase,
            "for which no box was found": self.no_box,
            "whose object is probably not there": self.absent,
            f"with a score below {self.min_score:g}": self.low_score,
        }
        given_text = f" and {self.given:,} of yours" if self.given else ""
        boxes_text = f"{self.written - self.given:,} model-labelled boxes{given_text}"
        lines = [f"Wrote {boxes_text} on {format_count(self.pictures, 'image')} to {self.out} ({self.format})."]
        for reason, count in counts_by_reason.items():
            if count:
                lines.append(f"Left out {format_count(count, 'phrase')} {reason}.")
        return "\n".join(lines)


def label(run: RunArgument, splits: str | Sequence[str] = (), *, out: str | Path, **options: Any) -> LabelSummary:
    """Label cached `splits` (by default those for training), a `table`, or `texts` on a directory of `images`.

    Args:
        run: A `Run`, its directory, or "zero-shot".
        splits: Names such as "refcoco/train".
        out: The new file to write, or for YOLO the new directory.
        **options: The other options of `svcr label`. They are the fields of the classes in `svcr.labels.options`.

    Returns:
        The counts of written boxes and omitted sentences.

    Raises:
        SvcrError: If `out` exists, an option or input is invalid, or no label passes the thresholds.
    """
    source, model_options, selection, output = group_options(options | {"splits": splits, "out": Path(out)})
    format_name = output.resolve_format()
    check_output_path(output.out, OUTPUT_ADVICE)
    check_precision(model_options.precision)
    cluster = Cluster(model_options.workers, model_options.scheduler, model_options.device)
    segmenter = Segmenter(output.mask_model) if output.has_masks else None

    predictor, (sentences, bad_image_count) = _prepare_features(
        run, source, model_options, selection, output.class_column, cluster
    )
    encoded = predictor.ranker.encode_sentences(sentences["text"].unique().tolist())
    encoded.log_truncation(predictor.recipe)
    is_readable = encoded.find_readable_rows(sentences, source.skip_bad_phrases)
    sentences = sentences[is_readable].reset_index(drop=True)
    labels, dropped_counts = _filter_labels(_predict_labels(predictor, sentences, selection), selection)

    if format_name == "yolo":  # YOLO stores files with identical content as one image
        labels = labels.drop_duplicates(["image", "text", *BOX_COLUMNS])
    labels = expand_extra_columns(labels)
    labels["class"] = get_class_names(labels, output.class_column)
    if segmenter:
        labels["mask"] = compute_masks(labels, segmenter, cluster, model_options.precision)
    # A phrase keeps its class id even if it has no label.
    class_names = (sentences["text"] if output.class_column is None else labels["class"]).unique().tolist()
    _write_labels(labels, class_names, format_name, output.out)

    return LabelSummary(
        out=output.out,
        format=format_name,
        min_score=selection.min_score,
        pictures=labels["path"].nunique(),
        written=len(labels),
        given=int(labels["given"].sum()) if "given" in labels else 0,
        bad_image=bad_image_count,
        bad_phrase=int((~is_readable).sum()),
        **dropped_counts,
    )


def _prepare_features(
    run: RunArgument,
    source: SourceOptions,
    options: ModelOptions,
    selection: SelectionOptions,
    class_column: str | None,
    cluster: Cluster,
) -> tuple[CachedPredictor, LabelRequest]:
    """Read the sentences, and extract their images unless they are cached. Every check precedes the extraction."""
    plugin_objects = [*load_plugins(options.plugins), *options.models]
    choices = options.zero_shot_choices

    def load_predictor(spec: InferenceSpec, cache: str | Path | None) -> CachedPredictor:
        return CachedPredictor(
            spec, cache, None, options.device, options.precision, ModelClasses.from_plugins(plugin_objects)
        )

    if source.table is None and source.images is None:
        check_choices(run, choices)
        spec = resolve_cached_spec(run, source.cache, choices)
        _check_min_present(spec, selection.min_present)
        predictor = load_predictor(spec, source.cache)
        request = read_cached_splits(predictor.cache, source.splits, source.skip_bad_images, source.use_boxes, spec.run)
        _check_class_column(request.sentences, class_column)
        return predictor, request

    spec, frozen_models = resolve_frozen_models(run, plugin_objects, choices, source.cache, selection.all)
    _check_min_present(spec, selection.min_present)
    if source.table is None:
        rows = list_directory_rows(Path(str(source.images)), source.phrases, source.skip_bad_images)
    else:
        rows = read_table_rows(source.table, source.use_boxes, spec.run)
    _check_class_column(rows.table, class_column)
    if not source.skip_bad_phrases:
        check_phrases_readable(rows.table, spec, frozen_models)
    cache = source.cache or defaults.LABEL_CACHE_DIRECTORY
    spec, request = extract_row_features(
        rows, spec, frozen_models, cache, cluster, options.precision, source.skip_bad_images
    )
    return load_predictor(spec, cache), request


def _check_class_column(sentences: pd.DataFrame, class_column: str | None) -> None:
    """Raise `SvcrError` if `class_column` is unknown or has empty cells."""
    get_class_names(expand_extra_columns(sentences), class_column)


def _check_min_present(spec: InferenceSpec, min_present: float) -> None:
    if not spec.recipe.guide and min_present not in (0, defaults.MIN_PRESENT):
        raise SvcrError("Only zero-shot and guided runs predict whether an object is present. Omit --min-present.")


def _predict_labels(predictor: CachedPredictor, sentences: pd.DataFrame, selection: SelectionOptions) -> pd.DataFrame:
    """Return at least one row for each sentence. A box that the user gave replaces the model's."""
    has_box = sentences["x1"].notna()
    needs_prediction = ~has_box
    if selection.all:  # an image and a phrase are queried once, however many rows they have
        needs_prediction = ~has_box.groupby([sentences["path"], sentences["text"]]).transform("any")
        needs_prediction &= ~sentences.duplicated(["path", "text"])
    options = DecodeOptions(selection.all, exclusive_classes=selection.exclusive, min_present=selection.min_present)
    frames = [predictor.predict_in_blocks(sentences[needs_prediction], options)] if needs_prediction.any() else []
    if has_box.any():
        scores = {"score": 1.0, "present": 1.0} if predictor.recipe.guide else {"score": 1.0}
        given = sentences.loc[has_box, BOX_COLUMNS].assign(label="", given=True, **scores).reset_index(names="sentence")
        frames = [*(frame.assign(given=False) for frame in frames), given]
    metadata = sentences[["split", "image", "path", "width", "height", "text", EXTRA_CELLS]]
    labels = pd.concat(frames).sort_values("sentence", kind="stable", ignore_index=True).join(metadata, on="sentence")
    decimals = dict.fromkeys(BOX_COLUMNS, 2) | {"score": 4, "present": 4}
    return labels.astype(dict.fromkeys([*BOX_COLUMNS, "score"], float)).round(decimals)


def _filter_labels(labels: pd.DataFrame, selection: SelectionOptions) -> tuple[pd.DataFrame, dict[str, int]]:
    """Return the labels to write, and for each reason the number of sentences that it leaves with none."""
    present = labels
    if "present" in labels:  # with `all`, no box means that no object matches
        present = labels[(labels["present"] >= selection.min_present) & (labels["x1"].notna() | (not selection.all))]
    boxed = present.query("x2 > x1 and y2 > y1")
    kept = boxed[boxed["score"] >= selection.min_score]
    if present.empty:
        raise SvcrError("Every phrase's object is predicted to be absent. To label them anyway, use --min-present 0.")
    if boxed.empty:
        raise SvcrError("The run's detector proposed no box in any image. Check that it suits these images.")
    if kept.empty:
        raise SvcrError(
            f"No label reaches a score of {selection.min_score:g}: the best has {boxed['score'].max():g}. "
            "Lower --min-score."
        )
    total_count, present_count, boxed_count, kept_count = (
        stage["sentence"].nunique() for stage in (labels, present, boxed, kept)
    )
    return kept, {
        "absent": total_count - present_count,
        "no_box": present_count - boxed_count,
        "low_score": boxed_count - kept_count,
    }


def _write_labels(labels: pd.DataFrame, class_names: list[str], format_name: str, out: Path) -> None:
    check_output_path(out, OUTPUT_ADVICE)  # again, since labelling can take hours
    if format_name == "yolo":
        with create_directory_atomically(out) as directory:
            write_yolo(labels, class_names, directory)
    else:
        write_atomically(out, ENCODERS[format_name](labels, class_names))
