"""Discovery of files in a data directory: annotations by file name, and images by id or relative path."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from svcr.data.rows import PRIMARY_READERS, SECONDARY_READERS
from svcr.data.splits import DEFAULT_PARTITIONS, SplitName, normalize_dataset_name
from svcr.errors import SvcrError, format_list

PRIMARY_TABLE_SUFFIXES = tuple(PRIMARY_READERS)
SECONDARY_TABLE_SUFFIXES = tuple(SECONDARY_READERS)
SHARD_NAME = re.compile(r"(.+?)-\d{5}-of-(\d{5})(?:-\w+)?")
SIMREC_DIRECTORIES = ["anns", "simrec/anns", "simrec", "."]
TRANSVG_PARENTS = [".", "transvg", "data"]
TRANSVG_DIRECTORIES = {  # directory name -> (dataset, partition)
    "unc": ("refcoco", "unc"),
    "unc+": ("refcoco+", "unc"),
    "gref": ("refcocog", "google"),
    "gref_umd": ("refcocog", "umd"),
    "referit": ("referit", "berkeley"),
}

COCO_2014_NAME = "COCO_train2014_{id:012d}.jpg"
COCO_PARENTS = [
    *("images/", "", "images/mscoco/images/", "coco/", "coco/images/", "other/images/mscoco/images/"),
    *("ln_data/other/images/mscoco/images/", "images/coco/", "images/mscoco/"),
]
# In order of preference. `{id}` is the image id, and `{thousands}` is IAPR TC-12's subdirectory.
COCO_LAYOUTS = [
    *(f"{parent}train2014/{COCO_2014_NAME}" for parent in COCO_PARENTS),
    f"images/coco/{COCO_2014_NAME}",
    *(f"{parent}train2017/{{id:012d}}.jpg" for parent in COCO_PARENTS),
]
REFERIT_LAYOUTS = [
    "images/saiapr_tc-12/{thousands:02d}/images/{id}.jpg",
    "saiapr_tc-12/{thousands:02d}/images/{id}.jpg",
    "images/refclef/{id}.jpg",
    "referit/images/{id}.jpg",
    "ln_data/referit/images/{id}.jpg",
]
MAX_SAMPLED_IMAGES = 20


class AnnotationSource(NamedTuple):
    """An annotation file or sharded table, and the splits that its path says it contains."""

    format: Literal["table", "original", "transvg", "simrec"]
    paths: tuple[Path, ...]  # one file, or a table's shards
    dataset: str
    partition: str | None
    split: str | None  # None if the file contains several splits
    priority: int = 0  # among the sources of one split, the lowest value is read

    def get_split_name(self, split: str) -> SplitName:
        """Return the full name of `split` in this source's dataset and partition."""
        return SplitName(self.dataset, self.partition, split)

    def may_contain(self, name: SplitName) -> bool:
        """Return whether this source could contain the split `name`, without reading the file."""
        same_partition = name.partition in (None, self.partition)
        return name.dataset == self.dataset and same_partition and self.split in (None, name.split)


def find_sources(data_directory: Path) -> list[AnnotationSource]:
    """Return all annotation sources under `data_directory`, in order of preference."""
    standard_sources = list(_find_standard_sources(data_directory))
    standard_paths = {source.paths[0] for source in standard_sources}
    table_sources = [source for source in _find_table_sources(data_directory) if source.paths[0] not in standard_paths]
    return sorted(
        [*table_sources, *standard_sources, *_create_split_aliases(table_sources)], key=lambda source: source.priority
    )


def _create_source(
    format: str, paths: Sequence[Path], dataset: str, partition: str | None, split: str | None, priority: int
) -> AnnotationSource:
    dataset = normalize_dataset_name(dataset)
    partition = partition or DEFAULT_PARTITIONS.get(dataset)
    return AnnotationSource(format, tuple(paths), dataset, partition, split, priority)  # type: ignore[arg-type]


def _find_table_sources(data_directory: Path) -> Iterator[AnnotationSource]:
    shards = defaultdict(list)
    for path in sorted([*data_directory.glob("[!.]*/[!.~]*.*"), *data_directory.glob("[!.]*/data/*.parquet")]):
        suffix = path.suffix.lower()
        dataset = path.relative_to(data_directory).parts[0]
        if shard := SHARD_NAME.fullmatch(path.stem):
            shards[dataset, shard[1], suffix].append(path)
        elif suffix in PRIMARY_TABLE_SUFFIXES + SECONDARY_TABLE_SUFFIXES and path.name != "instances.json":
            priority = 0 if suffix in PRIMARY_TABLE_SUFFIXES and path.parent.parent == data_directory else 2
            yield _create_source("table", [path], dataset, None, path.stem, priority)
    for (dataset, split, suffix), paths in shards.items():
        if suffix in PRIMARY_TABLE_SUFFIXES:
            yield _create_source("table", paths, dataset, None, split, 2)
    for path in sorted(data_directory.glob("[!.]*/*/metadata.*")):  # Hugging Face's ImageFolder layout
        if path.suffix.lower() in PRIMARY_TABLE_SUFFIXES:
            yield _create_source("table", [path], path.parent.parent.name, None, path.parent.name, 2)


def _create_split_aliases(tables: Sequence[AnnotationSource]) -> Iterator[AnnotationSource]:
    """Yield aliases that map the Hugging Face hub's split names to the standard ones."""
    datasets_with_test_b = {source.dataset for source in tables if source.split == "testB"}
    for source in tables:
        if source.split in ("validation", "valid"):
            yield source._replace(split="val", priority=3)
        if source.split == "test" and source.partition == "unc" and source.dataset in datasets_with_test_b:
            yield source._replace(split="testA", priority=3)


def _find_standard_sources(data_directory: Path) -> Iterator[AnnotationSource]:
    def find_matches(name_pattern: str, *globs: str) -> Iterator[tuple[Path, re.Match[str]]]:
        paths = (path for glob in globs for path in sorted(data_directory.glob(glob)))
        return ((path, match) for path in paths if (match := re.fullmatch(name_pattern, path.name)))

    # An archive is often unpacked into a directory with the same name, which adds a level.
    for path, match in find_matches(r"g?refs\((.+)\)\.(p|json)", "*/*refs(*", "*/*/*refs(*"):
        yield _create_source("original", [path], path.parent.name, match[1], None, 1)
    for parent in TRANSVG_PARENTS:
        for directory, (dataset, partition) in TRANSVG_DIRECTORIES.items():
            for path, match in find_matches(rf"{re.escape(directory)}_(.+)\.pth", f"{parent}/{directory}/*"):
                yield _create_source("transvg", [path], dataset, partition, match[1], 1)
    # SimREC files do not record their partition, so they match only the default partition.
    for path, match in find_matches(r"(.+)\.json", *(f"{directory}/*.json" for directory in SIMREC_DIRECTORIES)):
        if normalize_dataset_name(match[1]) in DEFAULT_PARTITIONS:
            yield _create_source("simrec", [path], match[1], None, None, 1)
    for path in sorted(data_directory.glob("annotations/*-*/instances.json")):  # SeqTR
        dataset, _, partition = path.parent.name.rpartition("-")
        yield _create_source("simrec", [path], dataset, partition, None, 1)
    for path, match in find_matches(r"finetune_(ref\w+\+?)_(\w+)\.json", "*.json", "*/*.json"):  # MDETR
        yield _create_source("table", [path], match[1], None, match[2], 2)
    for path, match in find_matches(r"captions_([a-z]+)\d{4}\.json", "annotations/*", "coco/annotations/*"):
        yield _create_source("table", [path], "coco", None, match[1], 2)


def require_all_shards(paths: Sequence[Path]) -> None:
    """Raise `SvcrError` if `paths` are shards and their count differs from the total in their names."""
    if (shard := SHARD_NAME.fullmatch(paths[0].stem)) and len(paths) != int(shard[2]):
        raise SvcrError(
            f"{paths[0]} is one of {int(shard[2])} shards, but {len(paths)} were found. Download all shards."
        )


def build_image_resolver(data_directory: Path, dataset: str) -> Callable[[int], str]:
    """Return a function that maps an image id to its path, or to its expected path if the file is missing."""
    layouts = REFERIT_LAYOUTS if dataset == "referit" else COCO_LAYOUTS
    existing_layouts = [
        layout for layout in layouts if (data_directory / layout.partition("{")[0].rpartition("/")[0]).is_dir()
    ]

    @cache
    def resolve_image(image_id: int) -> str:
        paths = [
            data_directory / layout.format(id=image_id, thousands=image_id // 1000)
            for layout in existing_layouts or layouts[:1]
        ]
        return str(next(filter(Path.exists, paths), paths[0]))

    return resolve_image


def find_image_directory(
    names: Sequence[str], annotation_path: Path, data_directory: Path | None = None, hints: Sequence[Path] = ()
) -> Path:
    """Return the directory that the relative image paths of an annotation file start from.

    Args:
        names: The image paths in the file.
        annotation_path: The annotation file. Its directory is tried first, and is the result if no image is found.
        data_directory: If given, the conventional image directories under it are searched too.
        hints: Directories to try before the conventional ones.

    Raises:
        SvcrError: Several conventional directories have different files at the first relative path.
    """
    annotation_directory = annotation_path.parent.resolve()
    names = [name for name in names if not Path(name).is_absolute()][:MAX_SAMPLED_IMAGES]
    for directory in (annotation_directory, *hints):
        if not names or any(map(os.path.isfile, (directory / name for name in names))):
            return directory
    candidates = [
        annotation_directory / "images",
        annotation_directory / "JPEGImages",
        annotation_directory / annotation_path.stem,
        annotation_directory / "images" / annotation_path.stem,
    ]
    if data_directory:
        ancestors = annotation_directory.parents
        candidates += [ancestor for ancestor in ancestors if ancestor.is_relative_to(data_directory.parent)]
        candidates.append(data_directory / "images")
        candidates += [
            data_directory / "images" / annotation_directory.name / subdirectory for subdirectory in ("", "JPEGImages")
        ]
        coco_splits = [f"{split}{year}" for year in (2014, 2017) for split in ("train", "val")]
        candidates += [data_directory / parent / coco_split for parent in COCO_PARENTS for coco_split in coco_splits]
    directories_by_image = {
        (candidate / names[0]).resolve(): candidate
        for candidate in reversed(candidates)
        if os.path.isfile(candidate / names[0])  # noqa: PTH113
    }
    if len({path.read_bytes() for path in directories_by_image}) > 1:
        raise SvcrError(
            f"{annotation_path} references {names[0]}, which matches several different images. Use longer paths:\n"
            f"{format_list(list(directories_by_image))}"
        )
    return min(directories_by_image.values(), key=candidates.index, default=annotation_directory)
