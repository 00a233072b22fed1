import pickle
import shutil
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

from svcr.errors import SvcrError
from svcr.extract.detectors.ultralytics_yolos import UltralyticsYolo, YoloV5
from svcr.extract.registry import create_detector

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def checkpoint(save_seeded_yolo, tmp_path_factory):
    return save_seeded_yolo("yolov5n.yaml", tmp_path_factory.mktemp("yolo") / "best.pt")


@pytest.fixture
def release_directory(tmp_path, monkeypatch):
    """A directory that a local server serves instead of ultralytics' releases."""
    directory = tmp_path / "published"
    directory.mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for family in (UltralyticsYolo, YoloV5):
            monkeypatch.setattr(family, "release_url", url)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield directory
        server.shutdown()


def test_default_detector_is_downloaded_once_into_user_cache(release_directory, checkpoint, tmp_path):
    published = shutil.copy(checkpoint, release_directory / "yolov3u.pt")
    detector = create_detector()
    assert (detector.name, detector.local_weights()) == ("yolov3u", None)
    assert detector.identity() == create_detector(str(checkpoint)).identity()
    published.unlink()
    create_detector("yolov3u.pt").load(CPU)
    assert [file.name for file in (tmp_path / "cache/svcr").iterdir()] == ["yolov3u.pt"]


def test_download_error_names_destination_path(release_directory, tmp_path):
    with pytest.raises(SvcrError, match=r"(?s)Can't download.*cache/svcr/yolov5s\.pt"):
        create_detector("yolov5s").identity()
    assert list((tmp_path / "cache/svcr").iterdir()) == []


def test_identity_depends_on_weights_and_options_but_not_path(checkpoint, tmp_path):
    detector = pickle.loads(pickle.dumps(create_detector(str(checkpoint), size=320, rule="grid")))
    copy = Path(shutil.copy(detector.local_weights(), tmp_path))
    assert create_detector(str(copy), **detector.options()).identity() == detector.identity()
    assert create_detector(str(copy), size=320).identity() != detector.identity()
    assert create_detector(str(copy), rule="grid").identity() != detector.identity()
    recreated = create_detector(str(copy), **detector.options())
    copy.write_bytes(copy.read_bytes() + b"\0")
    assert recreated.identity() != detector.identity()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("weights/missing.pt", {}, "no file or detector"),
        ("yolov99", {}, "no file or detector"),
        ("", {}, "no file or detector"),
        ("yolov3u", {"size": 400}, "multiple of 32, not 400. Try 384"),
        ("yolov3u", {"size": 0}, "multiple of 32"),
        ("yolov3u", {"rule": "best"}, "nms or grid"),
        ("facebook/detr-resnet-50", {"rule": "grid"}, "queries"),
    ],
)
def test_create_detector_rejects_invalid_arguments(source, options, message):
    with pytest.raises(SvcrError, match=message):
        create_detector(source, **options)


def test_invalid_checkpoint_error_names_file(checkpoint, tmp_path):
    (tmp_path / "truncated.pt").write_bytes(checkpoint.read_bytes()[:100_000])
    (tmp_path / "empty.pt").touch()
    (tmp_path / "page.pth").write_text("<html>Quota exceeded</html>")
    torch.save({"weight": torch.zeros(1)}, tmp_path / "tensors.pt")
    for file in tmp_path.iterdir():
        with pytest.raises(SvcrError, match=file.name):
            create_detector(str(file)).load(CPU)


class PickledCall:
    """Pickles as a call of `function` with `arguments`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture
def yolov5_module(monkeypatch):
    """A module whose classes pickle under the YOLOv5 repository's names."""
    module = ModuleType("models.yolo")
    for name in ("Detect", "Model"):
        setattr(module, name, type(name, (torch.nn.Module,), {"__module__": module.__name__}))
    monkeypatch.setitem(sys.modules, "models", ModuleType("models"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


@pytest.mark.parametrize("payload_type", ["call", "yaml"])
@pytest.mark.parametrize("family", ["yolov5", "ultralytics", "refclip"])
def test_checkpoint_cannot_execute_code(sample_images, yolov5_module, tmp_path, family, payload_type):
    from ultralytics.nn.tasks import DetectionModel

    marker_file = tmp_path / "ran"
    code = f"open({str(marker_file)!r}, 'w').close()"
    model = yolov5_module.Model if family == "yolov5" else DetectionModel
    config = {"nc": 1, "activation": code, "backbone": [], "head": []}
    payload = PickledCall(eval, code) if payload_type == "call" else PickledCall(model, config)
    file = tmp_path / ("crafted.pth" if family == "refclip" else "crafted.pt")
    torch.save({"model": payload, "format_marker": yolov5_module.Detect if family == "yolov5" else model}, file)

    detector = create_detector(str(file))
    assert detector.family == family
    with pytest.raises(SvcrError, match="Can't load"):
        detector.load(CPU)
    assert not marker_file.exists()


@pytest.mark.parametrize("pathlib", ["pathlib", "pathlib._local"])  # the second is Python 3.13's
def test_fine_tuned_yolov5_checkpoint_loads_with_training_record(
    yolov5_module, sample_images, detect_anchors, tmp_path, monkeypatch, pathlib
):
    module = ModuleType(pathlib)
    module.PosixPath = type("PosixPath", (), {"__module__": pathlib})
    stem = torch.nn.Conv2d(3, 8, 32, stride=32)
    stem.i, stem.f = 0, -1
    head = yolov5_module.Detect()
    head.f, head.stride = [0], torch.tensor([32.0])
    head.m = torch.nn.ModuleList([torch.nn.Conv2d(8, 3 * (5 + 2), 1)])
    head.register_buffer("anchors", torch.ones(1, 3, 2))
    model = yolov5_module.Model()
    model.model, model.save, model.names = torch.nn.Sequential(stem, head), [0], {0: "nut", 1: "bolt"}
    record = {
        "best_fitness": np.array([0.5]),
        "loss": np.float64(1),
        "opt": PickledCall(module.PosixPath, "parts.yaml"),
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, pathlib, module)
        torch.save({"model": None, "ema": model.half(), **record}, str(tmp_path / "last.pt"))

    detector = create_detector(str(tmp_path / "last.pt"), size=128)
    detector.load(CPU)
    assert detector.class_names == ["nut", "bolt"]
    assert detect_anchors(detector, sample_images["bus"], count=4)[0].classes.shape == (4, 2)


def test_anchors_match_across_backends(checkpoint, assert_anchors_match_on_backend):
    assert_anchors_match_on_backend(checkpoint, size=160)
