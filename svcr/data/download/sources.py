"""Fetching and verification of a dataset's annotation archive and of COCO's images."""

import filecmp
import io
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import NamedTuple

import requests
from requests.adapters import HTTPAdapter

from svcr.data.discovery import COCO_2014_NAME
from svcr.data.download.transfer import TransientError, fetch_url
from svcr.data.files import MAX_ANNOTATION_BYTES, describe_error
from svcr.data.image_inspection import describe_size_mismatch
from svcr.data.images import MAX_IMAGE_BYTES, validate_image
from svcr.data.standard import read_instances, read_original
from svcr.errors import SvcrError, format_list
from svcr.files import check_output_path, hash_file, open_atomic_writer
from svcr.progress import report_progress, track_progress

# The original server is offline; these are the Internet Archive's snapshots of it.
_ARCHIVE_URL_TEMPLATE = "https://web.archive.org/web/{}id_/https://bvisionweb1.cs.unc.edu/licheng/referit/data/{}.zip"
_SNAPSHOT_TIMESTAMPS = {"refcoco": "20220413011718", "refcoco+": "20220413011656", "refcocog": "20220413012904"}
ANNOTATION_URLS = {
    dataset: _ARCHIVE_URL_TEMPLATE.format(timestamp, dataset) for dataset, timestamp in _SNAPSHOT_TIMESTAMPS.items()
}
PUBLIC_SHA256 = {
    "refcoco": "7f924bb7ed8dc4568058e4ff626281918d56e5206f4c868c5a80f088f38c8bf0",
    "refcoco+": "5f1238112d63199e68da54a28f201471909b21ded7ed79a57d51b4c1443c6b45",
    "refcocog": "3d1f7e5b2ff2205940bf59de55f861f5f2cc1403fb980669933a7f9af1aa8211",
}

IMAGE_URL = "http://images.cocodataset.org/train2014"
# The server is assumed to be down after this many consecutive images have exhausted their retries.
MAX_CONSECUTIVE_FAILURES = 16


def fetch_annotations(dataset: str, data_directory: Path, mirror: str | None) -> str:
    """Download the annotations into `data_directory / dataset`, and return how the archive was verified."""
    url = f"{mirror.rstrip('/')}/{dataset}.zip" if mirror else ANNOTATION_URLS[dataset]
    archive = data_directory / f"{dataset}.zip.part"
    try:
        _download_archive(url, archive)
        is_release = hash_file(archive) == PUBLIC_SHA256.get(dataset)
        if not zipfile.is_zipfile(archive):
            raise ValueError("the response is not a zip archive; it may be an error page or a login page")
        # A mirror may have repacked the same files, which changes the digest.
        if not mirror and not is_release:
            raise ValueError("its SHA-256 does not match the release")
        with tempfile.TemporaryDirectory(dir=data_directory, prefix=".unpacking-") as staging:
            _install_annotations(_unpack_annotations(archive, dataset, Path(staging)), data_directory / dataset)
    except TransientError as error:
        raise SvcrError(f"Cannot fetch {url}: {error}. Run the command again to resume, or pass --mirror.") from error
    except (ValueError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        archive.unlink()  # Resuming an invalid partial file cannot produce a valid archive.
        raise SvcrError(f"Cannot use {url}: {error}. Try again, or choose another source with --mirror.") from error
    archive.unlink()
    return "the release's SHA-256" if is_release else "the archive's own checksums"


def _download_archive(url: str, archive: Path) -> None:
    with (
        requests.Session() as session,
        archive.open("ab") as sink,
        report_progress("Annotations", None, "B") as add_progress,
    ):
        fetch_url(session, url, sink, MAX_ANNOTATION_BYTES, add_progress)


def _unpack_annotations(archive: Path, dataset: str, staging_directory: Path) -> list[Path]:
    """Extract and validate only the annotation files. Member paths are never used, which prevents path traversal."""
    member_pattern = re.compile(rf"(?:{re.escape(dataset)}/)?(instances\.json|refs\(\w+\)\.p)")
    with zipfile.ZipFile(archive) as zip_file:
        for member in zip_file.infolist():
            if match := member_pattern.fullmatch(member.filename):
                if member.file_size > MAX_ANNOTATION_BYTES:
                    raise ValueError(f"its {match[1]} is over the size limit")
                with zip_file.open(member) as source, (staging_directory / match[1]).open("wb") as target:
                    shutil.copyfileobj(source, target)

    instances_path = staging_directory / "instances.json"
    refs_paths = sorted(staging_directory.glob("*.p"))
    if not refs_paths or not instances_path.exists():
        raise ValueError(f"it lacks {dataset}/instances.json or {dataset}/refs(...).p")
    try:
        instances = read_instances(instances_path)
        for refs_path in refs_paths:
            read_original(refs_path, instances, resolve_image=str)
    except SvcrError as error:
        raise ValueError(f"its annotations cannot be read ({error.__cause__})") from error
    return [instances_path, *refs_paths]


def _install_annotations(files: list[Path], directory: Path) -> None:
    """Move `files` into `directory`, unless any of them exists there with different content."""
    targets = {file: directory / file.name for file in files}
    conflicts = []
    for file, target in targets.items():
        is_identical = partial(filecmp.cmp, file, shallow=False)
        try:
            check_output_path(target, "Move it, or choose another --data.", is_identical)
        except SvcrError as error:
            conflicts.append(error)
    if conflicts:
        raise SvcrError(f"These files differ from the downloaded files:\n{format_list(conflicts)}")
    directory.mkdir(exist_ok=True)
    for file, target in targets.items():
        if not target.exists():
            shutil.move(file, target)


class DownloadRequest(NamedTuple):
    """An image to fetch: its destination, and its annotated (width, height)."""

    path: Path
    size: tuple[int, int]

    @property
    def coco_name(self) -> str:
        """The image's file name in COCO's train2014."""
        return COCO_2014_NAME.format(id=int(self.path.stem.rpartition("_")[2]))


def fetch_images(images: Sequence[DownloadRequest], mirror: str | None, workers: int) -> tuple[int, list[str]]:
    """Download `images` with `workers` threads. Return the number fetched, and a message for each failure."""
    base_url = (mirror or IMAGE_URL).rstrip("/")
    fetched_count = 0
    consecutive_failures = 0
    failures = []
    with requests.Session() as session:
        session.mount(base_url, HTTPAdapter(pool_maxsize=workers))
        pool = ThreadPoolExecutor(workers)
        try:
            urls = {image: f"{base_url}/{image.coco_name}" for image in images}
            futures = {pool.submit(_fetch_image, session, url, image): url for image, url in urls.items()}
            for future in track_progress(as_completed(futures), "Images", len(futures), "image"):
                try:
                    future.result()
                    fetched_count += 1
                    consecutive_failures = 0
                except (TransientError, ValueError) as error:
                    failures.append(f"{futures[future]}: {error}")
                    if isinstance(error, TransientError):
                        consecutive_failures += 1
                    if consecutive_failures == MAX_CONSECUTIVE_FAILURES:
                        break
        finally:
            pool.shutdown(cancel_futures=True)
    return fetched_count, sorted(failures)


def _fetch_image(session: requests.Session, url: str, image: DownloadRequest) -> None:
    sink = io.BytesIO()
    fetch_url(session, url, sink, MAX_IMAGE_BYTES)
    try:
        size = validate_image(sink.getvalue())
    except Exception as error:  # Pillow's decoders raise many exception types for a corrupt file.
        raise ValueError(describe_error(error)) from error
    if mismatch := describe_size_mismatch(size, image.size):
        raise ValueError(mismatch)

    with open_atomic_writer(image.path) as temporary_path:
        temporary_path.write_bytes(sink.getvalue())
        if image.path.exists():
            image.path.replace(image.path.with_suffix(".damaged"))
