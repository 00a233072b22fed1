import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from svcr.device import HAS_ONEDNN
from svcr.extract.detectors.ultralytics_yolos import import_ultralytics
from svcr.extract.optimization import load_model
from svcr.extract.registry import create_detector


@pytest.fixture(params=["unpacked", "packed"] if HAS_ONEDNN else ["unpacked"])
def onednn_packing(request, monkeypatch):
    """Run the test with and without oneDNN packing, whichever this CPU would select."""
    monkeypatch.setattr("svcr.extract.optimization.PACK_FOR_ONEDNN", request.param == "packed")
    monkeypatch.setattr("svcr.extract.onednn.HAS_AVX512", request.param == "packed")


@pytest.fixture(scope="session")
def sample_images():
    """The portrait and the landscape image that ultralytics ships."""
    import_ultralytics()
    from ultralytics.utils import ASSETS

    return {name: Image.open(ASSETS / f"{name}.jpg").convert("RGB") for name in ("bus", "zidane")}


@pytest.fixture(scope="session")
def same_shape_images(sample_images):
    """Two images of different sizes whose network inputs have the same shape."""
    return [sample_images["bus"].resize((300, 400)), sample_images["zidane"].resize((149, 200))]


@pytest.fixture(scope="session")
def detect_anchors():
    def detect_batch(detector, *images, count=32, device="cpu"):
        with torch.inference_mode():
            inputs = torch.stack([detector.prepare(image) for image in images])
            return detector.detect(inputs.to(device), [image.size for image in images], count)

    return detect_batch


@pytest.fixture
def assert_anchors_match_on_backend(backend, sample_images, detect_anchors):
    """Seeded weights give many near ties, so anchors are matched by their boxes and not by rank."""

    def assert_anchors_match(source, size):
        detections = []
        for device, precision in ((torch.device("cpu"), "fp32"), backend):
            detector = create_detector(str(source), size=size)
            load_model(detector, device, precision, stored=None)
            detections += detect_anchors(detector, sample_images["bus"], count=32 if detections else 8, device=device)
        expected, actual = detections
        overlap, match_index = box_iou(expected.boxes, actual.boxes.cpu()).max(1)
        is_matched = overlap > 0.85
        assert is_matched.sum() >= 5
        assert (
            torch.cosine_similarity(expected.features, actual.features.cpu()[match_index])[is_matched].median() > 0.98
        )

    return assert_anchors_match


@pytest.fixture(scope="session")
def save_seeded_yolo(sample_images):
    """A function that saves an ultralytics architecture with seeded weights whose output depends on the image."""
    from ultralytics import YOLO
    from ultralytics.nn.tasks import yaml_model_load
    from ultralytics.utils import YAML

    def save_yolo(architecture, file, *, classes=80, modify_model=None, **overrides):
        torch.manual_seed(0)
        config = file.with_name(architecture)
        YAML.save(config, yaml_model_load(architecture) | {"nc": classes} | overrides)
        yolo = YOLO(config)
        model = yolo.model
        model.names = {index: f"thing {index}" for index in range(classes)}
        # With initial BatchNorm statistics the activations vanish, and all cells predict the same values.
        norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = 1.0
        pixels = np.stack([image.resize((128, 128)) for image in sample_images.values()])
        with torch.no_grad():
            model.train()(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
        model.eval()
        for norm in norms:
            norm.running_var += 0.05  # prevents exploding activations on other inputs
        for branch in model.model[-1].cv2:  # boxes of a few cells, not of the whole image
            branch[-1].bias.data = 1 - torch.arange(len(branch[-1].bias) // 4.0).repeat(4)
        if modify_model:
            modify_model(model)
        yolo.save(file)
        return file

    return save_yolo
