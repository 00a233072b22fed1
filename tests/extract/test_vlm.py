import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import toy
import transformers
from PIL import Image

import svcr
from svcr.boxes import compute_exact_iou
from svcr.cache.store import Cache
from svcr.extract.experts.vit import CLIP_NORMALIZATION, SIGLIP_NORMALIZATION
from svcr.extract.experts.vlm import Vlm, select_crop_mask
from svcr.extract.optimization import load_model
from svcr.extract.pipeline import Pipeline
from svcr.extract.registry import create_detector

CPU = torch.device("cpu")
ARCHITECTURES = ["SiglipModel", "CLIPModel"]


def describe_boxes(directory, image, boxes, device=CPU, precision="fp32"):
    vlm = Vlm(str(directory), crops=2)
    load_model(vlm, device, precision, None)
    with torch.inference_mode():
        arrays = vlm.describe(vlm.prepare(image)[None].to(device), torch.tensor([boxes], device=device))
    return {name: array[0].cpu() for name, array in arrays.items()}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_image_and_phrase_embeddings_match_transformers(architecture, get_seeded_vlm, sample_images, onednn_packing):
    directory, image = get_seeded_vlm(architecture), sample_images["bus"].resize((32, 32))
    model = getattr(transformers, architecture).from_pretrained(directory)
    is_siglip = architecture == "SiglipModel"
    pixels = (SIGLIP_NORMALIZATION if is_siglip else CLIP_NORMALIZATION)(torch.tensor(np.array(image))[None])
    phrases = ["a bus", "two men waiting"]
    padding = {"padding": "max_length", "max_length": 32} if is_siglip else {"padding": True}
    token_ids = transformers.PreTrainedTokenizerFast.from_pretrained(directory)(
        phrases, return_tensors="pt", **padding
    ).input_ids
    with torch.no_grad():
        expected = model(input_ids=token_ids, pixel_values=pixels)

    features = describe_boxes(directory, image, [[0, 0, 1, 1.0], [0, 0, 0.3, 0.3]])["features"]
    torch.testing.assert_close(features[0], expected.image_embeds[0], atol=1e-4, rtol=0)
    assert not torch.allclose(features[0], features[1], atol=1e-3)
    tower = Vlm(str(directory)).create_text_tower()
    load_model(tower, CPU, "fp32", None)
    np.testing.assert_allclose(tower.embed(phrases)["features"][:, 0], expected.text_embeds, atol=1e-3)
    rows = tower.embed(["x" * 99, "зебра"])
    assert (rows["cut"][:, 0].tolist(), rows["readable"][:, 0].tolist()) == ([True, False], [True, False])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_embeddings_match_across_backends(architecture, get_seeded_vlm, sample_images, backend):
    arguments = get_seeded_vlm(architecture), sample_images["bus"], [[0.1, 0.2, 0.6, 0.9], [0.5, 0.5, 0.5001, 1.0]]
    expected, actual = describe_boxes(*arguments), describe_boxes(*arguments, *backend)
    assert all(torch.cosine_similarity(expected[name], actual[name]).min() > 0.99 for name in expected)


def test_crop_embedding_depends_only_on_pixels_in_box(get_seeded_vlm, sample_images):
    image, boxes = sample_images["bus"].copy(), [[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1.0], [0, 0, 0.1, 0.1]]
    before = describe_boxes(get_seeded_vlm(), image, boxes)["crops"]
    image.paste("white", (image.width // 2 + 1, 0, *image.size))
    after = describe_boxes(get_seeded_vlm(), image, boxes)["crops"]
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, False, True]
    assert before.norm(dim=-1).round().tolist() == [1, 1, 0]


def test_crop_selection_prefers_confident_anchors_unless_tiny():
    sides = torch.tensor([0.01, 0.3, 0.9, 0.9, 0])
    boxes = torch.stack([0 * sides, 0 * sides, sides, sides], -1)[None]
    assert select_crop_mask(boxes, 2)[0].tolist() == [False, True, True, False, False]
    assert select_crop_mask(boxes, 9)[0].tolist() == [True] * 4 + [False]


def test_extra_views_detect_low_contrast_square_at_original_coordinates():
    scene = toy.render_scene({(0, 0): "red"}, np.random.default_rng(0))
    dark_image = Image.fromarray(np.array(scene) // 4)
    detections = {}
    for views in (1, 3):
        detector = toy.SquareDetector()
        detector.views = views
        detector.load(CPU)
        (rows,) = Pipeline(detector, [], 4, CPU).run([dark_image], lambda image: image)
        detections[views] = rows["boxes"][0, rows["mask"][0]].tolist(), rows["confidence"][0, 0]
    assert detections[1][0] == [] and detections[3] == ([list(toy.get_cell_box((0, 0)))], pytest.approx(0.6, abs=1e-3))


def test_boxes_with_quarter_views_match_single_view(shared, sample_images):
    boxes = []
    for views in (1, 4):
        detector = create_detector(str(shared / "weights/yolov5n.pt"), views=views)
        load_model(detector, CPU, "fp32", None)
        boxes.append(Pipeline(detector, [], 8, CPU).run([sample_images["bus"]], lambda image: image)[0]["boxes"][0])
    assert (compute_exact_iou(boxes[0][:3, None], boxes[1]).max(1) > 0.7).all()


def test_phrases_are_embedded_once_checked_repaired_exported_and_removed(vlm_cache, tiny_data, get_seeded_vlm):
    cache, data = shutil.copytree(vlm_cache, "cache"), shutil.copytree(tiny_data, Path("data"))
    options = {"data": data, "cache": cache, "plugins": [toy.SquareDetector(), toy.CentreColourExpert()]}
    pd.read_csv(data / "toy/val.csv").assign(text="The left teapot").to_csv(data / "toy/test.csv", index=False)
    assert [svcr.extract_features("toy/test", **options).phrases for _ in range(2)] == [1, 0]
    expected = svcr.evaluate("zero-shot", "toy/test", cache=cache)[0].predictions

    svcr.export_cache("export.h5", cache)
    svcr.import_cache("export.h5", "imported")
    pd.testing.assert_frame_equal(svcr.evaluate("zero-shot", "toy/test", cache="imported")[0].predictions, expected)

    (tower,) = (model for model in Cache(cache).list_models() if model.info.of_phrases)
    tower.get_chunk_path("features", tower.chunk_count - 1).write_bytes(b"corrupt")
    assert len(svcr.verify_cache(cache)) == 1
    with pytest.raises(svcr.SvcrError, match="bytes instead of"):
        svcr.evaluate("zero-shot", "toy/test", cache=cache)
    assert svcr.extract_features("toy/test", **options).phrases == 1 and not svcr.verify_cache(cache)

    uncropped = svcr.extract_features("toy/test", experts=f"vlm={get_seeded_vlm()}", crops=0, **options)
    assert (uncropped.computed, uncropped.phrases) == (8, 0)
    with pytest.raises(svcr.SvcrError, match="zero-shot-FINGERPRINT"):
        svcr.evaluate("zero-shot", "toy/test", cache=cache)
    assert svcr.label("zero-shot", "toy/test", cache=cache, crops=0, min_present=0, out="labels.csv").written == 8
    first, second = (model.info.fingerprint for model in Cache(cache).list_models() if model.info.phrases)
    assert svcr.evaluate("zero-shot", "toy/test", cache=cache, overrides={"vlm": second})[0].sentences == 8
    assert svcr.write_report(f"runs/zero-shot-{second[:8]}", cache=cache).is_file()
    assert "phrases" not in str(svcr.cache_info(cache).splits)
    svcr.remove_model("phrases", "imported")
    assert "the phrases of vlm" in str(svcr.cache_info("imported"))
    assert [len(svcr.remove_model(vlm, cache)) for vlm in (first, second)] == [1, 2]
    assert json.loads(Path(cache, "svcr-cache.json").read_text())["content"]["format_version"] == 1


def test_extract_rejects_crops_without_vlm_and_vlm_without_tokenizer(tiny_data, get_seeded_vlm):
    with pytest.raises(svcr.SvcrError, match="Add --expert vlm"):
        toy.extract_features(tiny_data, "cache", crops=3)
    shutil.copytree(get_seeded_vlm(), "model", ignore=shutil.ignore_patterns("tokenizer.json"))
    with pytest.raises(svcr.SvcrError, match=r"lacks tokenizer\.json"):
        toy.extract_features(tiny_data, "cache", experts="vlm=model")
