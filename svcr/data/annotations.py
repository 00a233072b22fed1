"""Reading of splits as tables, from any supported format in a data directory.

A table has one row for each sentence:

    ref             0, 1, ...; shared by the sentences about one object
    path            the image's path, or its expected path if the file is missing
    text            the sentence
    x1, y1, x2, y2  the box's raw values, which `attach_images` converts to corners in pixels; NaN if there is no box
    width, height   the image's size according to the annotations; 0 if they do not record it
    origin          the row's location in its file, for error messages
    targets         the number of objects that the sentence refers to; present only if it is not 1 in some row
    target_boxes    present with `targets`: the corners of multiple targets, as JSON
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path

import pandas as pd

from svcr.data.boxes import BoxEncoding, find_invalid_boxes
from svcr.data.discovery import AnnotationSource, build_image_resolver, find_sources, require_all_shards
from svcr.data.sentences import Annotations, Sentence, build_sentence_table, find_invalid_sentences, raise_row_errors
from svcr.data.splits import SplitName
from svcr.data.standard import read_instances, read_original, read_simrec, read_transvg
from svcr.data.tables import read_table
from svcr.errors import SvcrError, format_list

# Suffixes of files that may contain annotations, which the error for a missing split lists.
KNOWN_SUFFIXES = ".csv .tsv .txt .json .jsonl .xml .xls .xlsx .ods .numbers .parquet .arrow .p .pkl .pth .zip .gz .tar"
MAX_SCANNED_FILES = 200_000
log = logging.getLogger(__name__)


def read_splits(
    data_directory: Path, names: Sequence[SplitName], box_format: str | None = None, box_unit: str | None = None
) -> dict[SplitName, Annotations]:
    """Read the splits `names` from `data_directory`. See `DataDirectory.read` for the box options."""
    reader = DataDirectory(data_directory)
    return {name: reader.read(name, box_format, box_unit) for name in names}


class DataDirectory:
    """Reads splits from the directory `root`. A file that several splits share is parsed once."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise SvcrError(f"There is no directory {root}. Set --data to the directory that contains your datasets.")
        self.root = root.resolve()
        self._sources = find_sources(self.root)
        self._read_instances = cache(read_instances)
        self._parsed_sources: dict[AnnotationSource, dict[str, list[Sentence]]] = {}

    def read(self, name: SplitName, box_format: str | None = None, box_unit: str | None = None) -> Annotations:
        """Read one split. In a training split, sentences that refer to no object are dropped.

        Args:
            name: The split to read.
            box_format: The format of a table's boxes, one of `boxes.FORMATS`. If None, it is inferred.
            box_unit: The unit of a table's boxes, a key of `boxes.BOX_UNITS`. If None, it is inferred.
        """
        annotations = self._read_preferred_source(name, box_format, box_unit)
        if name.is_training and "targets" in annotations.table:
            return _drop_rows(annotations, annotations.table["targets"] == 0, name, "refer to no object")
        return annotations

    def list_table_files(self, name: SplitName) -> tuple[Path, ...]:
        """Return the file or shards of the preferred table for `name`, or () if there is no table."""
        return next(
            (source.paths for source in self._sources if source.may_contain(name) and source.format == "table"), ()
        )

    def _read_preferred_source(self, name: SplitName, box_format: str | None, box_unit: str | None) -> Annotations:
        sources = [source for source in self._sources if source.may_contain(name)]
        if len({source.partition for source in sources if source.format != "table"}) > 1:
            choices = [source.get_split_name(name.split) for source in sources]
            raise SvcrError(f"{name.dataset} has several partitions. Specify one:\n{format_list(choices)}")
        for source in sources:
            if source.format == "table":
                if len(table_paths := [other.paths[0] for other in sources if other.priority == source.priority]) > 1:
                    raise SvcrError(
                        f"More than one table defines {name}. Keep one of them:\n{format_list(table_paths)}"
                    )
                if len(sources) > 1:
                    log.info("Reading %s from %s instead of %s", name, source.paths[0], sources[1].paths[0])
                require_all_shards(source.paths)
                return read_table(source.paths, self.root, not name.is_training, box_format, box_unit)
            if self._parse_standard_source(source).get(name.split):
                return self._read_standard_split(source, name)
        raise SvcrError(self._format_not_found_message(name))

    def _parse_standard_source(self, source: AnnotationSource) -> dict[str, list[Sentence]]:
        if source not in self._parsed_sources:
            (path,) = source.paths
            resolve_image = build_image_resolver(self.root, source.dataset)
            if source.format == "original":
                instances = self._read_instances(path.with_name("instances.json"))
                splits = read_original(path, instances, resolve_image, self.root)
            elif source.format == "simrec":
                splits = read_simrec(path, resolve_image)
            else:
                splits = {str(source.split): read_transvg(path, source.dataset, resolve_image)}
            self._parsed_sources[source] = splits
        return self._parsed_sources[source]

    def _read_standard_split(self, source: AnnotationSource, name: SplitName) -> Annotations:
        """Read and validate a published split.

        Empty phrases and zero-area boxes, which users cannot fix, are not errors.
        """
        (path,) = source.paths
        files = [path, path.with_name("instances.json")] if source.format == "original" else [path]
        is_unrecorded = source.format == "simrec" and path.name != "instances.json"
        partition = "unrecorded" if is_unrecorded else source.partition or ""
        table = build_sentence_table(self._parse_standard_source(source)[name.split])
        needs_boxes = not name.is_training
        annotations = Annotations(table, partition, needs_boxes, files=files, is_published=True)
        annotations = _drop_rows(annotations, table["text"] == "", name, "are empty")
        box_errors = (
            find_invalid_boxes(annotations.table, BoxEncoding("xyxy"), allow_zero_area=True) if needs_boxes else []
        )
        raise_row_errors(find_invalid_sentences(annotations.table) + box_errors, path)
        return annotations

    def _format_not_found_message(self, name: SplitName) -> str:
        recognized_files = {
            file for source in self._sources for file in (*source.paths, source.paths[0].with_name("instances.json"))
        }
        files = (path for depth in ("*", "*/*", "*/*/*") for path in self.root.glob(depth))
        unrecognized_files = sorted(
            path.relative_to(self.root)
            for path in islice(files, MAX_SCANNED_FILES)
            if path.suffix.lower() in KNOWN_SUFFIXES.split() and path not in recognized_files
        )
        available_splits = [
            f"{source.get_split_name(split)}  ({source.paths[0].relative_to(self.root)})"
            for source in self._sources
            for split in ([source.split] if source.split else self._parsed_sources.get(source, ["*"]))
        ]
        if available_splits:
            choices = format_list(available_splits, max_items=40)
            message = f"{self.root} has no {name}. Choose from these, or correct --data:\n{choices}"
        else:
            message = (
                f"{self.root} contains no annotations. Set --data to the directory that contains {name.dataset}/, "
                f"with refs(...).p and instances.json, or with a table for each split, such as {name.split}.csv. "
                "`svcr download` fetches the RefCOCO datasets."
            )
        if unrecognized_files:
            message += (
                f"\nThese files are in an unsupported format or location:\n{format_list(unrecognized_files)}\n"
                f"Extract archives in place. Convert other formats to {name.dataset}/{name.split}.csv, with the "
                "columns image and text, and x1,y1,x2,y2 for evaluation."
            )
        return message


def _drop_rows(annotations: Annotations, drop_mask: pd.Series, name: SplitName, reason: str) -> Annotations:
    """Drop the rows that `drop_mask` selects and count them in `left_out`. `reason` completes "phrases that ..."."""
    if drop_mask.all():
        raise SvcrError(f"All the phrases of {name} {reason}.")
    if drop_mask.any():
        first_origin = annotations.table["origin"][drop_mask].iloc[0]
        log.warning("%s: skipping %d phrases that %s, such as %s", name, drop_mask.sum(), reason, first_origin)
    remaining = annotations.table[~drop_mask].reset_index(drop=True)
    return replace(annotations, table=remaining, left_out=annotations.left_out + int(drop_mask.sum()))
