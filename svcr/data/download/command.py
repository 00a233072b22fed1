"""The `download` command: find the files that are missing from a data directory, and fetch them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock

from svcr import defaults
from svcr.data.discovery import build_image_resolver
from svcr.data.download.sources import ANNOTATION_URLS, DownloadRequest, fetch_annotations, fetch_images
from svcr.data.files import describe_error
from svcr.data.image_inspection import describe_size_mismatch, inspect_images
from svcr.data.splits import SplitName
from svcr.data.standard import read_instances, read_original
from svcr.errors import SvcrError, format_list


@dataclass(frozen=True)
class DownloadSummary:
    """The printable result of `download_dataset`."""

    data: Path
    splits: tuple[SplitName, ...]
    annotations_verified_by: str | None  # None if the annotations were already present.
    images_fetched: int
    images_present: int
    images_replaced: tuple[Path, ...]

    def __str__(self) -> str:
        verifier = self.annotations_verified_by
        annotation_status = f"fetched, and verified by {verifier}" if verifier else "already there"
        lines = [
            f"Annotations: {annotation_status}",
            f"Images: {self.images_fetched:,} fetched, {self.images_present:,} already there",
        ]
        if self.images_replaced:
            lines += ["Replaced as unreadable, and kept as *.damaged:", format_list(self.images_replaced)]
        return "\n".join([*lines, f"Ready in {self.data}: {', '.join(map(str, self.splits))}"])


def download_dataset(
    dataset: str,
    data: str | Path = defaults.DATA_DIRECTORY,
    *,
    splits: str | Sequence[str] = (),
    mirror: str | None = None,
    image_mirror: str | None = None,
    workers: int = 16,
) -> DownloadSummary:
    """Download the annotations and images that are missing from `data`, so that splits can be extracted.

    Args:
        dataset: `refcoco`, `refcoco+` or `refcocog`, optionally with a partition, as in `refcocog:google`.
        data: The data directory, which is created if necessary.
        splits: Short names such as `val`, or full names such as `refcoco/val`. By default, the whole partition.
        mirror: The URL of a directory that contains `<dataset>.zip`.
        image_mirror: The URL of a directory that contains COCO's train2014 images.
        workers: The number of concurrent image downloads.
    """
    data = Path(data)
    names = _parse_split_names(dataset, [splits] if isinstance(splits, str) else splits)
    for url in filter(None, [mirror, image_mirror]):
        if not url.startswith(("http://", "https://")):
            raise SvcrError(f"The mirror {url} is not an HTTP URL. It must start with http:// or https://.")
    if workers < 1:
        raise SvcrError("--workers must be 1 or more.")
    try:
        data.mkdir(parents=True, exist_ok=True)
        # The datasets share images, so concurrent downloads would write the same files.
        with filelock.FileLock(data / ".download.lock", timeout=0):
            return _fetch_missing_files(data.resolve(), names, mirror, image_mirror, workers)
    except filelock.Timeout as error:
        raise SvcrError(f"Another download is writing to {data}. Run the command again after it exits.") from error
    except OSError as error:
        raise SvcrError(
            f"Cannot write to {error.filename or data}: {describe_error(error)}. Fix that and run the command "
            "again, or choose another --data."
        ) from error


def _parse_split_names(dataset: str, splits: Sequence[str]) -> list[SplitName]:
    """Return the requested splits of `dataset`. With no `splits`, return the wildcard split `*`."""
    wildcard = None if "/" in dataset or not dataset else SplitName.parse(f"{dataset}/*")
    if wildcard is None or wildcard.dataset not in ANNOTATION_URLS:
        raise SvcrError(f"Cannot download {dataset!r}. Choose from {', '.join(ANNOTATION_URLS)}.")
    names = [SplitName.parse(split if "/" in split else f"{dataset}/{split}") for split in splits]
    for name in names:
        if name.dataset != wildcard.dataset:
            raise SvcrError(f"{name} is not a split of {dataset}. Download one dataset at a time.")
    return names or [wildcard]


def _fetch_missing_files(
    data_directory: Path, names: list[SplitName], mirror: str | None, image_mirror: str | None, workers: int
) -> DownloadSummary:
    dataset_directory = data_directory / names[0].dataset
    required_paths = [
        dataset_directory / "instances.json",
        *(dataset_directory / f"refs({name.partition}).p" for name in names),
    ]
    verified_by = (
        None
        if all(map(Path.exists, required_paths))
        else fetch_annotations(dataset_directory.name, data_directory, mirror)
    )

    splits, sizes = _list_split_images(dataset_directory, names)
    files, errors = inspect_images(list(sizes), known={})
    requests = [DownloadRequest(Path(path), sizes[path]) for path in errors]
    corrupt_paths = tuple(request.path for request in requests if request.path.exists())
    fetched_count, failures = fetch_images(requests, image_mirror, workers)
    # A readable image of another size may have been resized deliberately, so it is not replaced.
    failures += [
        f"{path}: {mismatch}; move it elsewhere to fetch the original"
        for path, file in files.items()
        if (mismatch := describe_size_mismatch((file.width, file.height), sizes[path]))
    ]
    if failures:
        raise SvcrError(
            f"Fetched {fetched_count:,} of the {len(requests):,} missing images. These failed:\n"
            f"{format_list(failures)}\nRun the command again to fetch only the remaining images, "
            "or choose another source with --image-mirror."
        )
    return DownloadSummary(data_directory, splits, verified_by, fetched_count, len(files), corrupt_paths)


def _list_split_images(
    dataset_directory: Path, names: list[SplitName]
) -> tuple[tuple[SplitName, ...], dict[str, tuple[int, int]]]:
    """Return the splits that `names` expand to, and the annotated (width, height) of their images by path."""
    instances = read_instances(dataset_directory / "instances.json")
    resolve_image = build_image_resolver(dataset_directory.parent, dataset_directory.name)
    available = {}
    for partition in dict.fromkeys(name.partition for name in names):
        refs_path = dataset_directory / f"refs({partition}).p"
        if not refs_path.exists():
            partition_files = ", ".join(path.name for path in sorted(dataset_directory.glob("refs(*).p")))
            raise SvcrError(
                f"{dataset_directory.name} has no partition {partition}. Available partition files: {partition_files}."
            )
        for split, sentences in read_original(refs_path, instances, resolve_image).items():
            available[SplitName(dataset_directory.name, partition, split)] = sentences

    selected = tuple(available if names[0].split == "*" else dict.fromkeys(names))
    for name in selected:
        if name not in available:
            raise SvcrError(f"There is no {name}. Choose from {', '.join(map(str, available))}.")
    return selected, {row.path: (row.width, row.height) for name in selected for row in available[name]}
