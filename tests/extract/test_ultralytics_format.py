import json
import os
import subprocess
import sys

import pytest
import torch

from svcr.errors import SvcrError
from svcr.extract.registry import create_detector

CPU = torch.device("cpu")


def remove_one_to_many_branch(model):
    model.end2end = True
    model.model[-1].fuse()


def make_masks_nonempty(model):
    """`predict` drops a box whose mask is empty."""
    model.model[-1].proto.cv3.bn.bias.data.fill_(5)
    for branch in model.model[-1].cv4:
        branch[-1].bias.data.fill_(5)


ARCHITECTURES = {
    "v3": ("yolov3.yaml", {"width_multiple": 0.125, "depth_multiple": 0.25}),
    "v3-tiny": ("yolov3-tiny.yaml", {"width_multiple": 0.25}),
    "v5": ("yolov5n.yaml", {}),
    "v5-p6": ("yolov5n-p6.yaml", {}),
    "v8-three-classes": ("yolov8n.yaml", {"classes": 3}),
    "v10": ("yolov10n.yaml", {}),
    "11-segment": ("yolo11n-seg.yaml", {"modify_model": make_masks_nonempty}),
    "26": ("yolo26n.yaml", {}),
    "26-end-to-end": ("yolo26n.yaml", {"modify_model": remove_one_to_many_branch}),
}


@pytest.mark.parametrize("variant", ARCHITECTURES)
def test_anchors_match_ultralytics_predict(save_seeded_yolo, sample_images, detect_anchors, tmp_path, variant):
    from ultralytics import YOLO

    architecture, options = ARCHITECTURES[variant]
    file = save_seeded_yolo(architecture, tmp_path / "best.pt", **options)
    detector, reference = create_detector(str(file), size=128), YOLO(file)
    detector.load(CPU)
    assert detector.class_names == list(reference.names.values())

    for image in sample_images.values():
        (anchors,) = detect_anchors(detector, image, count=8)
        # NMS is disabled, because ultralytics applies it before clipping to the image, and svcr after.
        (result,) = reference.predict(image, imgsz=128, conf=1e-9, iou=1.0, agnostic_nms=True, max_det=1000)
        expected = result.boxes
        assert len(anchors.boxes) > 1
        for box, confidence, classes in zip(anchors.boxes, anchors.confidence, anchors.classes, strict=True):
            same_box = (expected.xyxy - box).abs().amax(dim=1) < 0.05
            same_score = expected.conf.isclose(confidence, rtol=1e-4, atol=0)
            assert (same_box & same_score & (expected.cls == classes.argmax())).any()


def test_file_with_legacy_release_name_is_not_substituted(save_seeded_yolo, tmp_path):
    save_seeded_yolo("yolov5n.yaml", tmp_path / "yolov5nu.pt", classes=5)
    detector = create_detector(str(save_seeded_yolo("yolov5n.yaml", tmp_path / "yolov5n.pt", classes=2)))
    detector.load(CPU)
    assert len(detector.class_names) == 2


def test_load_rejects_rotated_box_head(save_seeded_yolo, tmp_path):
    detector = create_detector(str(save_seeded_yolo("yolov8n-obb.yaml", tmp_path / "best.pt")))
    with pytest.raises(SvcrError, match="OBB head"):
        detector.load(CPU)


AUDITED_LOAD_SCRIPT = """
import json, os, sys
import numpy, PIL.Image, torch
from svcr.extract.registry import create_detector

def get_global_state():
    return dict(os.environ), PIL.Image.open, torch.save, torch.get_num_threads(), numpy.get_printoptions()

network_events = []
def block_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        network_events.append(event)
        raise OSError

sys.addaudithook(block_network)
detector = create_detector(sys.argv[1])
detector.identity()
early_imports = sorted({"ultralytics", "transformers", "torchvision", "cv2"} & set(sys.modules))
before = get_global_state()
detector.load(torch.device("cpu"))
from ultralytics.utils import AUTOINSTALL, ONLINE
changed = [repr(new) for old, new in zip(before, get_global_state()) if old != new]
is_enabled = AUTOINSTALL or ONLINE
print(json.dumps({"imports": early_imports, "network": network_events, "changed": changed, "is_enabled": is_enabled}))
"""


def test_ultralytics_is_imported_lazily_without_side_effects(save_seeded_yolo, tmp_path):
    file = save_seeded_yolo("yolov5n.yaml", tmp_path / "best.pt")
    home = tmp_path / "home"
    home.mkdir()
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("OMP_", "XDG_"))}
    output = subprocess.check_output(
        [sys.executable, "-c", AUDITED_LOAD_SCRIPT, file], env=environment | {"HOME": str(home)}, cwd=home
    )
    assert json.loads(output) == {"imports": [], "network": [], "changed": [], "is_enabled": False}
    assert list(home.iterdir()) == []
