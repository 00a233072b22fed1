import io
import json
import pickle
import random
import threading
import time
import zipfile
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import filelock
import pytest
import tenacity
from PIL import Image

from svcr.data.annotations import read_splits
from svcr.data.download import sources, transfer
from svcr.data.download.command import download_dataset
from svcr.errors import SvcrError

ARCHIVE_PATH = "/refcoco.zip"
LOGIN_PAGE = b"<html>Please log in</html>"


def format_image_name(image_id):
    return f"COCO_train2014_{image_id:012d}.jpg"


def encode_jpeg(size=(32, 24)):
    stream = io.BytesIO()
    Image.new("RGB", size, "red").save(stream, "JPEG")
    return stream.getvalue()


def build_archive(extra_members=None):
    """Images 1 and 2 are in val, and 3 in train. Image 4 is in no split."""
    refs = [
        {"ref_id": image_id, "ann_id": image_id, "image_id": image_id, "split": split, "sentences": [{"sent": "cup"}]}
        for image_id, split in enumerate(["val", "val", "train"], 1)
    ]
    members = {
        "refcoco/refs(unc).p": pickle.dumps(refs),
        "refcoco/instances.json": json.dumps(
            {"images": [{"id": image_id, "width": 32, "height": 24} for image_id in range(1, 5)]}
        ),
        "refcoco/padding": random.Random(0).randbytes(
            2**20
        ),  # so that a disconnect comes after several complete chunks
    }
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in (members | (extra_members or {})).items():
            archive.writestr(name, content)
    return stream.getvalue()


class MirrorHandler(BaseHTTPRequestHandler):
    """Serves `server.files`. Each request first consumes one of its path's `server.injected_failures`."""

    def do_GET(self):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.range_starts[self.path].append(start)
        failure = self.server.injected_failures[self.path].pop(0) if self.server.injected_failures[self.path] else None
        content = self.server.files.get(self.path)
        if content is None or failure in (429, 503):
            return self.send_body(failure or 404, LOGIN_PAGE, {"Retry-After": "1"} if failure == 429 else {})
        if not start or failure == "no ranges":
            return self.send_body(200, content, {}, failure)
        if start >= len(content):
            return self.send_body(416, LOGIN_PAGE, {"Content-Range": f"bytes */{len(content)}"})
        range_header = {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"}
        return self.send_body(206, content[start:], range_header, failure)

    def send_body(self, status, body, headers, failure=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if failure == "disconnect" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(transfer, "BACKOFF", tenacity.wait_none())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = {ARCHIVE_PATH: build_archive()} | {
            f"/{format_image_name(image_id)}": encode_jpeg() for image_id in range(1, 5)
        }
        server.injected_failures, server.range_starts = defaultdict(list), defaultdict(list)
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def data_directory(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def download(server, data_directory):
    def download(dataset="refcoco", **options):
        return download_dataset(dataset, data_directory, **{"mirror": server.url, "image_mirror": server.url} | options)

    return download


def list_file_names(directory):
    return sorted(path.name for path in directory.rglob("[!.]*") if path.is_file())


def test_download_fetches_only_missing_files_of_requested_splits(download, server, data_directory):
    summary = download(splits=["val"])
    assert list_file_names(data_directory) == [
        format_image_name(1),
        format_image_name(2),
        "instances.json",
        "refs(unc).p",
    ]
    (table,) = (split.table for split in read_splits(data_directory, summary.splits).values())
    assert table["path"].tolist() == sorted(map(str, data_directory.rglob("*.jpg")))

    server.range_starts.clear()
    assert "1 fetched, 2 already there" in str(download())
    assert list(server.range_starts) == [f"/{format_image_name(3)}"]


def test_download_resumes_after_disconnect_and_honors_retry_after(download, server):
    server.injected_failures.update(
        {ARCHIVE_PATH: ["disconnect", 503, "disconnect"], f"/{format_image_name(1)}": [429, "disconnect"]}
    )
    start_time = time.monotonic()
    assert download().images_fetched == 3
    assert time.monotonic() - start_time >= 1
    first, second, third, fourth = server.range_starts[ARCHIVE_PATH]
    assert 0 == first < second == third < fourth


def test_second_download_resumes_partial_archive(download, server):
    server.injected_failures[ARCHIVE_PATH] = ["disconnect"] + [503] * (transfer.MAX_ATTEMPTS - 1)
    with pytest.raises(SvcrError, match=r"503.*again to resume"):
        download()
    server.range_starts.clear()
    assert download().images_fetched == 3
    assert server.range_starts[ARCHIVE_PATH][0] > 0


@pytest.mark.parametrize(("size", "failure"), [(100, "no ranges"), (2**21, None)])
def test_unresumable_partial_archive_is_discarded(download, server, data_directory, size, failure):
    data_directory.mkdir()
    (data_directory / "refcoco.zip.part").write_bytes(b"x" * size)
    server.injected_failures[ARCHIVE_PATH] = [failure]
    assert download().images_fetched == 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "404"),
        (LOGIN_PAGE, "not a zip archive"),
        (build_archive().replace(b"width", b"wydth", 1), "Bad CRC"),
        (build_archive({"refcoco/instances.json": LOGIN_PAGE}), "annotations cannot be read"),
    ],
    ids=["missing", "html", "bad_crc", "unparsable"],
)
def test_invalid_archive_leaves_no_files(download, server, data_directory, content, cause):
    server.files[ARCHIVE_PATH] = content
    with pytest.raises(SvcrError, match=cause):
        download()
    assert list_file_names(data_directory) == []
    assert len(server.range_starts[ARCHIVE_PATH]) == 1


def test_default_url_requires_release_sha256(download, server, monkeypatch):
    monkeypatch.setitem(sources.ANNOTATION_URLS, "refcoco", server.url + ARCHIVE_PATH)
    with pytest.raises(SvcrError, match="SHA-256"):
        download(mirror=None)


def test_archive_members_cannot_escape_data_directory(download, server, tmp_path):
    traversal_paths = ["../refs(a).p", "refcoco/../../refs(b).p", str(tmp_path / "refs(c).p")]
    server.files[ARCHIVE_PATH] = build_archive(dict.fromkeys(traversal_paths, b"x"))
    download()
    assert list(tmp_path.rglob("*.p")) == [tmp_path / "data/refcoco/refs(unc).p"]


def test_failed_images_are_reported_together_and_others_are_saved(download, server, data_directory):
    server.files |= {f"/{format_image_name(1)}": None, f"/{format_image_name(2)}": LOGIN_PAGE}
    with pytest.raises(SvcrError, match=r"(?s)1\.jpg: the server returned 404.*2\.jpg: it is not in a known"):
        download()
    assert list_file_names(data_directory / "images") == [format_image_name(3)]


def test_fetch_images_stops_after_consecutive_failures(server, data_directory):
    images = [
        sources.DownloadRequest(data_directory / format_image_name(image_id), (32, 24)) for image_id in range(200)
    ]
    server.injected_failures.update({f"/{image.coco_name}": [503] * transfer.MAX_ATTEMPTS for image in images})
    assert sources.fetch_images(images, server.url, workers=2)[0] == 0
    assert len(server.range_starts) < 100


def test_download_preserves_existing_user_files(download, data_directory):
    (data_directory / "refcoco").mkdir(parents=True)
    (edited := data_directory / "refcoco/instances.json").write_text("{}")
    with pytest.raises(SvcrError, match=r"(?s)differ from the downloaded files.*instances\.json"):
        download()
    assert edited.read_text() == "{}"

    edited.unlink()
    download()
    corrupt, resized = (data_directory / "images/train2014" / format_image_name(image_id) for image_id in (1, 2))
    corrupt.write_bytes(LOGIN_PAGE)
    assert download().images_replaced == (corrupt,)
    assert (corrupt.read_bytes(), corrupt.with_suffix(".damaged").read_bytes()) == (encode_jpeg(), LOGIN_PAGE)
    resized.write_bytes(encode_jpeg((16, 12)))
    with pytest.raises(SvcrError, match="it is 16 x 12"):
        download()
    assert resized.read_bytes() == encode_jpeg((16, 12))


def test_concurrent_download_into_same_directory_is_rejected(download, data_directory):
    data_directory.mkdir()
    with filelock.FileLock(data_directory / ".download.lock"), pytest.raises(SvcrError, match="Another download"):
        download()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": "flickr"}, "Choose from refcoco, "),
        ({"dataset": "refcoco:umd"}, r"no partition umd.*refs\(unc\)"),
        ({"splits": ["testA"]}, "Choose from refcoco/val, refcoco/train"),
        ({"splits": ["refcocog/val"]}, "one dataset at a time"),
        ({"mirror": "mirror/refcoco"}, "http://"),
        ({"workers": 0}, "1 or more"),
    ],
)
def test_invalid_option_error_lists_valid_values(download, options, message):
    with pytest.raises(SvcrError, match=message):
        download(**options)
