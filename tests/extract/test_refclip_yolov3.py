import runpy

import numpy as np
import pytest
import torch

from svcr.errors import SvcrError
from svcr.extract.detectors.refclip import RefclipNetwork
from svcr.extract.registry import create_detector

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def seeded_reference(shared):
    return runpy.run_path(str(shared / "refclip-yolov3/seeded.py"))


@pytest.fixture(scope="module")
def detector(seeded_reference, tmp_path_factory):
    file = tmp_path_factory.mktemp("refclip") / "yolov3_coco.pth"
    torch.save(seeded_reference["state_dict"](), file)
    detector = create_detector(str(file), rule="grid")
    detector.load(CPU)
    file.unlink()
    return detector


def test_outputs_match_reference_implementation(detector, seeded_reference, shared):
    expected = np.load(shared / "refclip-yolov3/expected.npz")
    feature_maps = detector.compute_head_inputs(seeded_reference["network_input"]())
    for stride, features in zip((8, 16, 32), feature_maps, strict=True):
        expected_features = expected[f"features_{stride}"].squeeze()
        assert np.abs(features[0, :8].numpy() - expected_features).max() < 1e-4 * np.abs(expected_features).max()

    head = detector.run_head(2, feature_maps[2])
    start, end = head.boxes.double().chunk(2, dim=-1)
    columns = [(start + end) / 2, end - start, head.objectness[..., None], head.class_logits[..., :3].sigmoid()]
    np.testing.assert_allclose(torch.cat(columns, dim=-1)[0], expected["predictions_32"].squeeze(), rtol=1e-4)


def test_images_are_letterboxed_to_grey_square(detector, sample_images, detect_anchors):
    canvas = detector.prepare(sample_images["zidane"])
    assert canvas.shape == (416, 416, 3)
    assert (canvas != 127).any(dim=(1, 2)).nonzero()[[0, -1], 0].tolist() == [91, 324]
    (anchors,) = detect_anchors(detector, sample_images["zidane"], count=17)
    assert anchors.features.shape == (17, 256 + 512 + 1024)
    assert anchors.classes.shape == (17, len(detector.class_names))


def test_class_count_is_read_from_checkpoint(tmp_path, sample_images, detect_anchors):
    torch.save(RefclipNetwork(100).state_dict(), tmp_path / "yolov3_vg.pth")
    detector = create_detector(str(tmp_path / "yolov3_vg.pth"), size=64)
    detector.load(CPU)
    assert detect_anchors(detector, sample_images["bus"])[0].classes.shape[1] == len(detector.class_names) == 100


def test_load_rejects_missing_tensors(tmp_path):
    torch.save({"module_list.0.conv.weight": torch.zeros(32, 3, 3, 3)}, tmp_path / "yolov3_coco.pth")
    with pytest.raises(SvcrError, match="Missing key"):
        create_detector(str(tmp_path / "yolov3_coco.pth")).load(CPU)


@pytest.mark.parametrize(("name", "leak_free"), [("yolov3_coco.pth", True), ("retrained.pth", False)])
def test_only_released_filename_is_marked_leak_free(tmp_path, name, leak_free):
    torch.save({}, tmp_path / name)
    assert create_detector(str(tmp_path / name)).leak_free is leak_free


def test_anchors_match_across_backends(seeded_reference, tmp_path, assert_anchors_match_on_backend):
    torch.save(seeded_reference["state_dict"](), tmp_path / "yolov3_coco.pth")
    assert_anchors_match_on_backend(tmp_path / "yolov3_coco.pth", size=64)


def test_checkpoint_in_legacy_format_loads(tmp_path):
    torch.save(RefclipNetwork(3).half().state_dict(), tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    detector = create_detector(str(tmp_path / "old.pth"))
    detector.load(CPU)
    assert len(detector.class_names) == 3
