import pytest
import torch
from PIL import Image

from svcr.extract.optimization import load_model
from svcr.extract.registry import create_detector

CPU = torch.device("cpu")
REFERENCE_DETECTIONS = {
    "bus": [("person", 0.867), ("person", 0.766), ("person", 0.762), ("person", 0.479), ("bus", 0.435)],
    "zidane": [("person", 0.785), ("person", 0.516), ("tie", 0.281)],
}


@pytest.fixture(scope="module")
def load_yolov5n(shared):
    def load_detector(backend=(CPU, "fp32"), **options):
        detector = create_detector(str(shared / "weights/yolov5n.pt"), **options)
        load_model(detector, *backend, stored=None)
        return detector

    return load_detector


@pytest.mark.parametrize("name", REFERENCE_DETECTIONS)
def test_detections_match_yolov5_repository(load_yolov5n, sample_images, detect_anchors, name):
    detector = load_yolov5n(size=640)
    (anchors,) = detect_anchors(detector, sample_images[name])
    detections = [
        (detector.class_names[classes.argmax()], round(confidence.item(), 3))
        for classes, confidence in zip(anchors.classes, anchors.confidence, strict=True)
        if confidence > 0.25
    ]
    assert detections == REFERENCE_DETECTIONS[name]


@pytest.mark.parametrize("rule", ["nms", "grid"])
@pytest.mark.parametrize("size", [(1, 1), (3, 900), (900, 3), (500, 375)])
def test_anchors_are_sorted_and_within_image_bounds(load_yolov5n, sample_images, detect_anchors, rule, size):
    (anchors,) = detect_anchors(load_yolov5n(size=160, rule=rule), sample_images["bus"].resize(size))
    assert len(anchors.boxes) > 0
    assert anchors.features.shape == (len(anchors.boxes), 64 + 128 + 256)
    assert (anchors.confidence.diff() <= 0).all()
    assert (anchors.boxes[:, :2] >= 0).all() and (anchors.boxes[:, 2:] <= torch.tensor(size)).all()
    assert (anchors.boxes[:, 2:] > anchors.boxes[:, :2]).all()


@pytest.mark.parametrize("rule", ["nms", "grid"])
def test_anchors_are_independent_of_batch_and_count(load_yolov5n, same_shape_images, detect_anchors, rule):
    detector = load_yolov5n(size=256, rule=rule)
    for image, batched in zip(same_shape_images, detect_anchors(detector, *same_shape_images), strict=True):
        (unbatched,) = detect_anchors(detector, image, count=17)
        for name, values in vars(unbatched).items():
            torch.testing.assert_close(values, getattr(batched, name)[:17], atol=1e-3, rtol=1e-3)


def test_grid_anchor_features_are_sampled_at_its_cell(load_yolov5n, sample_images, detect_anchors):
    detector, image = load_yolov5n(rule="grid"), sample_images["zidane"]
    (anchors,) = detect_anchors(detector, image, count=1)
    _, middle, coarse = detector.compute_head_inputs(detector.normalization(detector.prepare(image)[None]))
    cell = detector.run_head(2, coarse).objectness.mean(dim=-1).argmax().item()
    row, column = divmod(cell, coarse.shape[-1])
    middle_features = middle[0, :, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2].mean(dim=(1, 2))
    expected = torch.cat([middle_features, coarse[0, :, row, column]])
    torch.testing.assert_close(anchors.features[0, 64:], expected, atol=1e-4, rtol=1e-4)


def test_boxes_match_across_backends(load_yolov5n, sample_images, detect_anchors, backend):
    (expected,) = detect_anchors(load_yolov5n(size=256), sample_images["zidane"], count=2)
    (actual,) = detect_anchors(load_yolov5n(backend, size=256), sample_images["zidane"], count=2, device=backend[0])
    tolerance_scale = 4 if backend[1] == "bf16" else 1
    assert actual.boxes.dtype == actual.confidence.dtype == torch.float32
    torch.testing.assert_close(actual.boxes.cpu(), expected.boxes, atol=3 * tolerance_scale, rtol=0)
    torch.testing.assert_close(actual.features.cpu(), expected.features, atol=0.1 * tolerance_scale, rtol=0.05)


def test_blank_image_has_anchors(load_yolov5n, detect_anchors):
    (anchors,) = detect_anchors(load_yolov5n(size=160), Image.new("RGB", (200, 100), "white"))
    assert len(anchors.boxes) == 32
