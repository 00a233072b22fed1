import pytest
import torch
import transformers
from PIL import Image
from torchvision.transforms.functional import normalize

from svcr import SvcrError
from svcr.extract.optimization import IMAGENET, UNIT_RANGE, load_model
from svcr.extract.registry import create_detector

DETR_NAME = "facebook/detr-resnet-50"


@pytest.fixture(scope="module")
def detr():
    detector = create_detector(DETR_NAME, size=256)
    detector.load(torch.device("cpu"))
    return detector


@pytest.mark.parametrize("resaved", [False, True])
def test_detr_anchors_match_transformers_detections(sample_images, detect_anchors, resaved):
    from transformers import DetrForObjectDetection, DetrImageProcessor

    detr = create_detector(DETR_NAME, size=256)
    if resaved:
        DetrForObjectDetection.from_pretrained(detr.weights.get_directory()).save_pretrained("detr")
        detr = create_detector("detr", size=256)
    detr.load(torch.device("cpu"))
    assert isinstance(detr.network, DetrForObjectDetection) == resaved
    image, processor = sample_images["bus"], DetrImageProcessor()
    reference = DetrForObjectDetection.from_pretrained(detr.weights.get_directory())
    pixels = normalize(detr.prepare(image).permute(2, 0, 1) / 255, processor.image_mean, processor.image_std)
    with torch.inference_mode():
        (expected,) = processor.post_process_object_detection(reference(pixels[None]), 0, [image.size[::-1]])
    best_index = expected["scores"].topk(3).indices

    (anchors,) = detect_anchors(detr, image, count=3)
    names = [detr.class_names[index] for index in anchors.classes.argmax(dim=1)]
    assert names == [reference.config.id2label[label] for label in expected["labels"][best_index].tolist()]
    assert set(names) <= {"person", "bus"}
    torch.testing.assert_close(anchors.confidence, expected["scores"][best_index], atol=1e-4, rtol=0)
    clipped_boxes = expected["boxes"][best_index].clamp(min=0).minimum(torch.tensor(image.size * 2))
    torch.testing.assert_close(anchors.boxes, clipped_boxes, atol=0.05, rtol=0)
    assert (detr.name, anchors.features.shape) == ("detr" if resaved else "detr-resnet-50", (3, 256))


def test_detr_anchors_are_independent_of_batch(detr, same_shape_images, detect_anchors):
    (unbatched,), (_, batched) = (
        detect_anchors(detr, same_shape_images[1], count=4),
        detect_anchors(detr, *same_shape_images, count=4),
    )
    torch.testing.assert_close(vars(unbatched), vars(batched), atol=1e-2, rtol=1e-3)


def test_anchors_match_across_backends(assert_anchors_match_on_backend):
    assert_anchors_match_on_backend(DETR_NAME, size=96)


SMALL_CONFIG = {"num_queries": 12, "num_labels": 3, "encoder_layers": 1, "decoder_layers": 2}
RESNET_CONFIG = {"depths": [1] * 4, "hidden_sizes": [8, 16, 32, 64], "embedding_size": 8, "out_indices": [2, 3, 4]}
ARCHITECTURES = {  # builders of a config and of transformers' image processor
    "yolos": (
        lambda: transformers.YolosConfig(hidden_size=24, num_hidden_layers=2, num_detection_tokens=12, num_labels=3),
        lambda: transformers.YolosImageProcessor(size={"height": 128, "width": 96}),
    ),
    "rt_detr": (
        lambda: transformers.RTDetrConfig(
            backbone_config=transformers.RTDetrResNetConfig(**RESNET_CONFIG),
            encoder_in_channels=[16, 32, 64],
            **SMALL_CONFIG,
        ),
        lambda: transformers.RTDetrImageProcessor(size={"height": 128, "width": 128}),
    ),
    "deformable_detr": (
        lambda: transformers.DeformableDetrConfig(
            backbone_config=transformers.ResNetConfig(**RESNET_CONFIG), **SMALL_CONFIG
        ),
        lambda: transformers.DeformableDetrImageProcessor(size={"height": 128, "width": 96}),
    ),
}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_other_model_types_match_transformers_detections(sample_images, detect_anchors, tmp_path, model_type):
    torch.manual_seed(0)
    config, processor = (build() for build in ARCHITECTURES[model_type])
    network, image = transformers.AutoModelForObjectDetection.from_config(config).eval(), sample_images["bus"]
    for weight in network.parameters():  # newly initialized heads are zero, and give every query the same box
        weight.data += 0.03 * torch.randn_like(weight)
    network.save_pretrained(tmp_path)
    detector = create_detector(str(tmp_path), size=128)
    load_model(detector, torch.device("cpu"), "fp32" if model_type == "yolos" else "auto", stored=None)

    resized = Image.fromarray(detector.prepare(image).numpy())
    assert resized.size == (processor.size["width"], processor.size["height"])
    with torch.inference_mode():
        output = network(processor(resized, return_tensors="pt")["pixel_values"])
    (expected,) = processor.post_process_object_detection(output, 0, [image.size[::-1]])
    best_index = expected["scores"].argmax()

    (anchors,) = detect_anchors(detector, image)
    clipped_boxes = expected["boxes"][best_index].clamp(min=0).minimum(torch.tensor(image.size * 2))
    torch.testing.assert_close(anchors.boxes[0], clipped_boxes, atol=0.1, rtol=0)
    torch.testing.assert_close(anchors.confidence[0], expected["scores"][best_index], atol=1e-4, rtol=0)
    assert anchors.classes[0].argmax() == expected["labels"][best_index]
    assert anchors.list_violations(image.size, class_count=3) == []
    assert detector.identity()["family"] == model_type


def test_preprocessor_config_overrides_size_and_normalization(tmp_path):
    transformers.AutoModelForObjectDetection.from_config(ARCHITECTURES["rt_detr"][0]()).save_pretrained(tmp_path)
    default = create_detector(str(tmp_path))
    transformers.RTDetrImageProcessor(size={"height": 224, "width": 224}, do_normalize=True).save_pretrained(tmp_path)
    configured = create_detector(str(tmp_path))
    assert (default.size, default.architecture.normalization) == (640, UNIT_RANGE)
    assert (configured.size, configured.architecture.normalization) == (224, IMAGENET)


def test_create_detector_rejects_non_detector_model_type():
    with pytest.raises(SvcrError, match="is a dinov2 model, not an object detector"):
        create_detector("facebook/dinov2-small")


def test_detr_identity_matches_existing_caches(detr):
    expected = {
        "family": "detr",
        "revision": 1,
        "weights": detr.weights.compute_digest(),
        "size": 256,
        "rule": "nms",
        "iou": 0.6,
    }
    assert detr.identity() == expected
