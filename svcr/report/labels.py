"""The table behind the labels page, read from a file of labels or predicted by a run."""

from pathlib import Path

import pandas as pd

from svcr import defaults
from svcr.cache.checks import validate_split_sources
from svcr.cache.store import MANIFEST_FILE, Cache
from svcr.data.image_inspection import hash_image, inspect_images
from svcr.data.rows import READERS
from svcr.data.sentences import BOX_COLUMNS, raise_row_errors
from svcr.data.tables import read_extra_columns, read_table
from svcr.errors import SvcrError
from svcr.inference.cached import CachedPredictor
from svcr.inference.decoder import DecodeOptions
from svcr.inference.features import concatenate_splits
from svcr.inference.spec import InferenceSpec
from svcr.labels.formats import is_model_labelled
from svcr.plugins import Plugin
from svcr.runs.recipe import ModelClasses
from svcr.runs.run import RECORD_FILE, Run

MAX_GALLERY_LABELS = 5000


def find_labels_file(path: str | Path | Run) -> Path | None:
    """Return `path` if it is a file, the labels file of a YOLO directory, or None if `path` names a run."""
    candidates = Path(path), Path(path, defaults.YOLO_LABELS_FILE_NAME)
    is_run = isinstance(path, Run) or Path(path, RECORD_FILE).exists()
    return next((file for file in candidates if file.is_file() and not is_run), None)


def read_labels(file: Path) -> pd.DataFrame:
    """Read a table that `svcr label` wrote, which a spreadsheet may have saved again.

    Returns:
        The rows that have a box, with the additional columns `score`, `present`, `given`, `split` and `label`.

    Raises:
        SvcrError: If there are no scores or no x1, y1, x2, y2 boxes in pixels, or a score is not from 0 to 1.
    """
    extra_cells = read_extra_columns([file]) if file.suffix.lower() in READERS else {}
    if not any("score" in map(str.lower, cells) for cells in extra_cells.values()):
        raise SvcrError(f"{file} has no column of scores. Give `svcr report` a run, or labels as jsonl, csv or yolo.")
    annotations = read_table(file)
    table = annotations.table.dropna(subset=BOX_COLUMNS)
    if annotations.box_formats != ("xyxy",) or table.empty or table[BOX_COLUMNS].max(axis=None) <= 1:
        raise SvcrError(f"{file} has no boxes as x1,y1,x2,y2 in pixels, which is how `svcr label` writes them.")
    extra = pd.DataFrame([extra_cells[origin] for origin in table["origin"]], table.index).rename(columns=str.lower)
    extra = extra.loc[:, ~extra.columns.duplicated()].reindex(columns=["split", "label", "score", "present"])
    extra = extra.astype(object).fillna("").astype(str)
    for column in ("score", "present"):
        table[column] = pd.to_numeric(extra[column].str.replace(",", "."), errors="coerce")  # accepts decimal commas
        is_invalid = (extra[column].str.strip() != "") & ~table[column].between(0, 1)
        raise_row_errors(
            [f"{origin}: its {column} is not a number from 0 to 1" for origin in table["origin"][is_invalid]], file
        )
    # A row that the user added has no score, so it gets the maximum.
    is_given = [not is_model_labelled(extra_cells[origin]) for origin in table["origin"]]
    return table.fillna({"score": 1.0}).assign(given=is_given).join(extra[["split", "label"]])


def predict_unscorable_labels(spec: InferenceSpec, cache: str | Path | None, plugins: Plugin) -> pd.DataFrame | None:
    """Predict a box for every readable cached sentence. Return None if there is an evaluation or a split to score."""
    root = Path(cache or spec.locate_cache())
    if any((spec.directory / "eval").glob("*.json")) or not (root / MANIFEST_FILE).exists():
        return None
    store = Cache(root)
    split_names = store.list_split_names()
    has_scorable_split = any(
        not store.read_split(name).missing_box_mask.any() for name in store.list_split_names(training=False)
    )
    if not split_names or has_scorable_split:
        return None
    predictor = CachedPredictor(spec, root, classes=ModelClasses.from_plugins(plugins))
    table = concatenate_splits(
        [validate_split_sources(store, store.read_split(name, boxes=False), images=False) for name in split_names]
    )
    unreadable = predictor.ranker.encode_sentences(table["text"].unique().tolist()).unreadable
    table = table[~table["text"].isin(unreadable)]
    return predictor.predict_in_blocks(table, DecodeOptions()).join(table, on="sentence")


def attach_image_digests(labels: pd.DataFrame) -> pd.DataFrame:
    """Return `labels` with the columns `image` (a content digest), `width` and `height`.

    A labels file stores no digests, so an image counts as changed only if its size differs. A changed or missing
    image gets a placeholder digest that matches no file.
    """
    if "image" in labels:
        return labels
    image_files, _ = inspect_images(labels["path"].tolist(), known={})
    rows = []
    for path, width, height in labels[["path", "width", "height"]].itertuples(index=False):
        file = image_files.get(path)
        if file and (width, height) in ((0, 0), (file.width, file.height)):  # (0, 0) means an unknown size
            rows.append((file.digest, file.width, file.height))
        else:
            rows.append((hash_image(path.encode()), width, height))
    return labels.assign(**pd.DataFrame(rows, labels.index, ["image", "width", "height"]))
