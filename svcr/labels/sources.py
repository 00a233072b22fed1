"""The inputs of `svcr label`: cached splits, a table, or a directory and phrases. Each becomes a `LabelRequest`."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import nan
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from svcr import defaults
from svcr.cache.checks import find_missing_images, locate_source_files, validate_split_sources
from svcr.cache.store import Cache, Split
from svcr.cache.writer import open_cache_writer
from svcr.cluster import Cluster
from svcr.data.images import IMAGE_SUFFIX_PATTERN
from svcr.data.sentences import (
    BOX_COLUMNS,
    Annotations,
    Sentence,
    build_sentence_table,
    find_invalid_sentences,
    raise_row_errors,
)
from svcr.data.splits import SplitName
from svcr.data.tables import read_data_frame, read_extra_columns, read_table
from svcr.errors import SvcrError, format_count, format_list
from svcr.extract.command import fill_cache
from svcr.extract.frozen import FrozenModel
from svcr.files import TEMPORARY_SUFFIX
from svcr.inference.features import concatenate_splits
from svcr.inference.ranker import VLM_ADVICE
from svcr.inference.spec import InferenceSpec
from svcr.labels.formats import EXTRA_CELLS, is_model_labelled
from svcr.runs.run import Run
from svcr.text.readability import UNDECODED_BYTE
from svcr.text.sentences import find_readable_rows
from svcr.text.vocabulary import UNREADABLE_ADVICE, Vocabulary

TABLE_SPLIT = SplitName.parse("table/train")  # the split of rows from --table or --images
MAX_DIRECTORY_IMAGES = 1_000_000
MAX_DIRECTORY_SENTENCES = 5_000_000  # images times phrases
log = logging.getLogger(__name__)


class LabelRequest(NamedTuple):
    """Sentences to label, whose images have features in a cache."""

    sentences: pd.DataFrame  # includes the column `EXTRA_CELLS`
    bad_image_count: int  # the number of sentences omitted from `sentences`


def read_cached_splits(
    cache: Cache, splits: str | Sequence[str], skip_bad_images: bool, use_boxes: bool | None, run: Run | None
) -> LabelRequest:
    """Read the sentences of cached splits.

    Args:
        cache: The cache that holds the splits.
        splits: Split names. By default, all training splits.
        skip_bad_images: Omit sentences whose image file is missing, which is otherwise an error.
        use_boxes: Whether to keep the splits' boxes. None keeps them only in splits whose boxes `run` was trained with.
        run: The trained run, or None for zero-shot.
    """
    names = [str(name) for name in SplitName.parse_all(splits)] or cache.list_split_names(training=True)
    if not names:
        raise SvcrError(f"{cache.root} has no train split. Choose the input with --images, --table or --split.")
    log.info("Labelling %s from %s", ", ".join(names), cache.root)
    supervised_names = {split.name for split in run.record.splits} if run and run.record.boxes else set()
    cached_splits = []
    for name in names:
        keep_boxes = name in supervised_names if use_boxes is None else use_boxes
        cached_splits.append(validate_split_sources(cache, cache.read_split(name, keep_boxes)))
    for split in cached_splits:
        extra_cells = split.table["origin"].map(_read_split_extra_cells(cache, split))
        split.table = split.table.assign(**{EXTRA_CELLS: extra_cells})
    sentences = concatenate_splits(cached_splits)
    sentences = sentences.assign(**{column: nan for column in BOX_COLUMNS if column not in sentences})
    missing_paths = [path for split in cached_splits for path in find_missing_images(cache, split)]
    has_image = ~sentences["path"].isin(missing_paths)
    if missing_paths and not (skip_bad_images and has_image.any()):
        raise SvcrError(
            f"These images were moved or deleted after extraction:\n{format_list(missing_paths)}\n"
            "Restore them, or correct their paths and extract again, or omit them with --skip-bad-images."
        )
    bad_image_count = sum(split.info.left_out for split in cached_splits) + int((~has_image).sum())
    return LabelRequest(sentences[has_image].reset_index(drop=True), bad_image_count)


def _read_split_extra_cells(cache: Cache, split: Split) -> dict[str, dict]:
    """Return each row's additional cells by `origin`, if the split's source table is available.

    A cache does not store these cells, because it may be shared.
    """
    if split.sources and not split.info.partition:
        with suppress(SvcrError):  # a standard dataset's annotation file is not a table
            return read_extra_columns(locate_source_files(cache, split.sources))
    return {}


def read_table_rows(table: str | Path | pd.DataFrame, use_boxes: bool | None, run: Run | None) -> Annotations:
    """Read the sentences of a table with the columns `image` and `text`.

    Args:
        table: A file or a DataFrame.
        use_boxes: Whether to keep the table's boxes. None keeps them only if `run` was trained with boxes, and only
            in rows that are not model-labelled.
        run: The trained run, or None for zero-shot.
    """
    keep_boxes = bool(run and run.record.boxes) if use_boxes is None else use_boxes
    if isinstance(table, pd.DataFrame):
        annotations, extra_cells = read_data_frame(table, keep_boxes)
    else:
        annotations = read_table(Path(table), needs_boxes=keep_boxes, for_evaluation=False)
        extra_cells = read_extra_columns([Path(table)])
    rows = annotations.table
    rows[EXTRA_CELLS] = rows["origin"].map(extra_cells)
    if not keep_boxes:
        rows[BOX_COLUMNS] = nan
    elif use_boxes is None:
        rows.loc[rows[EXTRA_CELLS].map(is_model_labelled), BOX_COLUMNS] = nan
    if keep_boxes and "targets" in rows:
        annotations.table = rows[rows["targets"] != 0].reset_index(drop=True)
        log.info("Omitting %d phrases that the table marks as absent", len(rows) - len(annotations.table))
    return annotations


def list_directory_rows(directory: Path, texts: Sequence[str], skip_bad_images: bool) -> Annotations:
    """Return a sentence for each pair of an image under `directory` and a phrase in `texts`.

    An image whose path is not UTF-8 is an error, unless `skip_bad_images` is set.
    """
    if not directory.is_dir():
        raise SvcrError(f"{directory} is not a directory. Give --images a directory of images.")
    if any(map(UNDECODED_BYTE.search, texts)):
        raise SvcrError("A --text is not valid Unicode. Give it in UTF-8.")
    phrases = build_sentence_table(
        Sentence(0, "", text, nan, nan, nan, nan, f"--text {number}") for number, text in enumerate(texts, 1)
    )
    raise_row_errors(find_invalid_sentences(phrases), "--text")
    paths: list[str] = []
    non_utf8_paths = []
    other_file_count = 0
    for parent, file_names in _walk_directory(directory.resolve()):
        image_paths = [f"{parent}{os.sep}{name}" for name in file_names if IMAGE_SUFFIX_PATTERN.search(name)]
        non_utf8_paths += [ascii(path) for path in image_paths if UNDECODED_BYTE.search(path)]
        paths += (path for path in image_paths if not UNDECODED_BYTE.search(path))
        other_file_count += len(file_names) - len(image_paths)
        if len(paths) > MAX_DIRECTORY_IMAGES or len(paths) * len(phrases) > MAX_DIRECTORY_SENTENCES:
            raise SvcrError(
                f"{directory} is over the limit of {MAX_DIRECTORY_IMAGES:,} images, or {MAX_DIRECTORY_SENTENCES:,} "
                "image-phrase pairs. Label its subdirectories one at a time."
            )
    if non_utf8_paths and not skip_bad_images:
        raise SvcrError(
            f"These paths are not UTF-8. Rename them, or pass --skip-bad-images:\n{format_list(non_utf8_paths)}"
        )
    if not paths:
        raise SvcrError(f"{directory} contains no images, such as .jpg, .png or .heic files.")
    other_files_text = f", and {format_count(other_file_count, 'other file')}" if other_file_count else ""
    log.info("%s has %s%s", directory, format_count(len(paths), "image"), other_files_text)
    table = pd.DataFrame({"path": paths}).merge(phrases.drop(columns="path").drop_duplicates("text"), how="cross")
    return Annotations(
        table.assign(ref=table.index, **{EXTRA_CELLS: None}),
        needs_boxes=False,
        left_out=len(non_utf8_paths) * phrases["text"].nunique(),
    )


def _walk_directory(root: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each directory under `root` once, following symlinks, with its sorted file names.

    Hidden entries, temporary directories and YOLO data sets that svcr wrote are skipped.
    """
    visited = set()
    for parent, subdirectories, file_names in os.walk(root, onerror=_raise_error, followlinks=True):
        is_yolo_output = {"data.yaml", defaults.YOLO_LABELS_FILE_NAME} <= set(file_names) and parent != str(root)
        if is_yolo_output or os.path.realpath(parent) in visited:
            subdirectories.clear()
            continue
        visited.add(os.path.realpath(parent))
        subdirectories[:] = sorted(
            name for name in subdirectories if not (name.startswith(".") or name.endswith(TEMPORARY_SUFFIX))
        )
        yield parent, sorted(name for name in file_names if not name.startswith("."))


def _raise_error(error: OSError) -> None:
    raise error


def check_phrases_readable(table: pd.DataFrame, spec: InferenceSpec, frozen_models: Sequence[Any]) -> None:
    """Raise `SvcrError` if the vlm or the run's vocabulary cannot read a phrase. This needs no extracted features."""
    texts = table["text"].unique().tolist()
    if spec.recipe.guide:
        unreadable = frozen_models[-1].create_text_tower().load_readability().find_unreadable(texts)
        find_readable_rows(table, unreadable, skip_unreadable=False, source="", advice=VLM_ADVICE)
    if spec.run:
        unreadable = Vocabulary.load(spec.run.folder).find_unreadable(texts)
        find_readable_rows(table, unreadable, skip_unreadable=False, source="", advice=UNREADABLE_ADVICE)


def extract_row_features(
    rows: Annotations,
    spec: InferenceSpec,
    frozen_models: Sequence[FrozenModel],
    cache: str | Path,
    cluster: Cluster,
    precision: str,
    skip_bad_images: bool,
) -> tuple[InferenceSpec, LabelRequest]:
    """Add the features of the images of `rows` to `cache`. The rows are not stored as a split.

    Args:
        rows: The result of `read_table_rows` or `list_directory_rows`.
        spec: The run, or zero-shot.
        frozen_models: The instances of `spec.frozen_models`.
        cache: The cache's directory, which is created if necessary.
        cluster: Where extraction runs.
        precision: The extraction precision. It is ignored if `spec` records the precisions of cached features.
        skip_bad_images: Omit sentences whose image is invalid or missing, which is otherwise an error.

    Returns:
        `spec`, which for zero-shot now describes the cached models, and the sentences with their image digests.
    """
    model_infos = spec.frozen_models
    recorded_precisions = {info.fingerprint: info.precision for info in model_infos if info.arrays}
    with open_cache_writer(cache) as store:
        plan, _ = fill_cache(
            store,
            frozen_models,
            model_infos[0].anchors,
            {TABLE_SPLIT: rows},
            cluster,
            "auto" if recorded_precisions else precision,
            skip_bad_images,
            preferred_precisions=recorded_precisions,
        )
        log.info(
            "%s had %s of the %s images already",
            cache,
            f"{len(plan.images) - plan.missing_image_count:,}",
            f"{len(plan.images):,}",
        )
        if spec.run is None:  # the array shapes of zero-shot's models are known only after extraction
            spec = InferenceSpec.for_zero_shot(
                [store.get_model(info.fingerprint).info for info in model_infos], str(store.root)
            )
    validated_rows = plan.splits[TABLE_SPLIT]
    return spec, LabelRequest(validated_rows.table.assign(split=str(TABLE_SPLIT)), validated_rows.left_out)
