import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torchvision.transforms.functional import normalize
from transformers import image_utils

from svcr.errors import SvcrError
from svcr.extract.experts.pooling import pool_boxes
from svcr.extract.optimization import load_model
from svcr.extract.registry import create_expert

CPU = torch.device("cpu")
BOXES = torch.tensor([[0, 0, 1, 1], [0.5, 0, 1, 0.5], [0.1, 0.2, 0.13, 0.9], [0, 0, 0, 0]])
SMALL_CONFIG = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
TOWER_CONFIG = {**SMALL_CONFIG, "intermediate_size": 64}
IMAGENET = image_utils.IMAGENET_DEFAULT_MEAN, image_utils.IMAGENET_DEFAULT_STD


def build_depth_anything(**options):
    backbone = transformers.Dinov2Config(**SMALL_CONFIG, out_indices=[1, 2, 3, 4], reshape_hidden_states=False)
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone,
        reassemble_hidden_size=32,
        neck_hidden_sizes=[8, 8, 16, 16],
        fusion_hidden_size=8,
        initializer_range=0.1,
        **options,
    )
    return transformers.DepthAnythingForDepthEstimation(config)


def build_dual_encoder(architecture):
    config = architecture.config_class(text_config=TOWER_CONFIG, vision_config={**TOWER_CONFIG, "patch_size": 16})
    return architecture(config)


def compute_clip_tokens(model, pixels):
    tokens = model.vision_model(pixels, interpolate_pos_encoding=True).last_hidden_state
    return model.vision_model.post_layernorm(tokens)[:, 1:]


# The expert's name, a model builder, the normalization's mean and deviation, and transformers' patch tokens.
VARIANTS = {
    "dinov2": (
        "dinov2",
        lambda: transformers.Dinov2Model(transformers.Dinov2Config(**SMALL_CONFIG)),
        IMAGENET,
        lambda model, pixels: model(pixels).last_hidden_state[:, 1:],
    ),
    "registers": (
        "dinov2",
        lambda: transformers.Dinov2WithRegistersModel(
            transformers.Dinov2WithRegistersConfig(**SMALL_CONFIG, patch_size=14)
        ),
        IMAGENET,
        lambda model, pixels: model(pixels).last_hidden_state[:, 5:],
    ),
    "depth": (
        "depth",
        build_depth_anything,
        IMAGENET,
        lambda model, pixels: model.backbone(pixels).feature_maps[-1][:, 1:],
    ),
    "clip": (
        "clip",
        lambda: build_dual_encoder(transformers.CLIPModel),
        (image_utils.OPENAI_CLIP_MEAN, image_utils.OPENAI_CLIP_STD),
        compute_clip_tokens,
    ),
    "siglip": (
        "siglip",
        lambda: build_dual_encoder(transformers.SiglipModel),
        (image_utils.IMAGENET_STANDARD_MEAN, image_utils.IMAGENET_STANDARD_STD),
        lambda model, pixels: model.vision_model(pixels, interpolate_pos_encoding=True).last_hidden_state,
    ),
}


def save_seeded_model(build_model, directory):
    torch.manual_seed(0)
    model = build_model().eval().requires_grad_(False)
    model.save_pretrained(directory)
    return model


def load_expert(name, source, size=112, backend=(CPU, "fp32")):
    expert = pickle.loads(pickle.dumps(create_expert(name, str(source), size=size)))
    load_model(expert, *backend, stored=None)
    return expert


def describe_images(expert, *images, device=CPU):
    with torch.inference_mode():
        inputs = torch.stack([expert.prepare(image) for image in images])
        return expert.describe(inputs.to(device), BOXES.expand(len(images), -1, -1).to(device))


def build_reference_input(expert, image, normalization):
    return normalize(expert.prepare(image).permute(2, 0, 1) / 255, *normalization)[None]


@pytest.fixture
def dinov2_directory(tmp_path):
    save_seeded_model(VARIANTS["dinov2"][1], tmp_path / "dinov2")
    return tmp_path / "dinov2"


def test_pool_boxes_weights_cells_by_overlap_area():
    grid = torch.tensor([[1.0, 2, 4, 8], [16, 32, 64, 128]]).view(1, 2, 4, 1)
    boxes = torch.tensor([[[0, 0, 1, 1], [0.125, 0, 0.5, 0.5], [0.8, 0.7, 0.81, 0.71], [0, 0, 0, 0]]])
    assert pool_boxes(grid, boxes).flatten().tolist() == pytest.approx([255 / 8, 5 / 3, 128, 0])


@pytest.mark.parametrize("variant", VARIANTS)
def test_features_match_pooled_patch_tokens_of_transformers(variant, sample_images, same_shape_images, tmp_path):
    name, build_model, normalization, compute_patch_tokens = VARIANTS[variant]
    model = save_seeded_model(build_model, tmp_path)
    expert = load_expert(name, tmp_path)
    for image in [*sample_images.values(), sample_images["bus"].resize((2, 700))]:
        pixels = build_reference_input(expert, image, normalization)
        assert max(pixels.shape[2:]) == 112
        grid = compute_patch_tokens(model, pixels).unflatten(
            1, [side // expert.patch_size for side in pixels.shape[2:]]
        )
        torch.testing.assert_close(
            describe_images(expert, image)["features"], pool_boxes(grid, BOXES[None]), atol=1e-4, rtol=1e-4
        )

    unbatched, batched = describe_images(expert, same_shape_images[1]), describe_images(expert, *same_shape_images)
    torch.testing.assert_close(unbatched, {key: rows[1:] for key, rows in batched.items()}, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_arrays_match_across_backends(variant, sample_images, backend, tmp_path):
    name, build_model, *_ = VARIANTS[variant]
    save_seeded_model(build_model, tmp_path)
    expected = describe_images(load_expert(name, tmp_path, size=112), sample_images["bus"])
    actual = describe_images(load_expert(name, tmp_path, 112, backend), sample_images["bus"], device=backend[0])
    tolerance = 0.1 if backend[1] == "bf16" else 0.03
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_device=False)


@pytest.mark.parametrize("estimation_type", ["relative", "metric"])
def test_depth_is_nearness_normalized_per_image(estimation_type, sample_images, tmp_path):
    model = save_seeded_model(lambda: build_depth_anything(depth_estimation_type=estimation_type), tmp_path)
    expert, image = load_expert("depth", tmp_path), sample_images["bus"]
    estimate = model(build_reference_input(expert, image, IMAGENET)).predicted_depth[0].numpy()
    height, width = estimate.shape
    normalized_mean = (estimate[: height // 2, width // 2 :].mean() - estimate.min()) / (
        estimate.max() - estimate.min()
    )
    depth = describe_images(expert, image)["depth"]
    assert depth.shape == (1, len(BOXES))
    assert depth[0, 1].item() == pytest.approx(
        normalized_mean if estimation_type == "relative" else 1 - normalized_mean, abs=1e-3
    )


def test_identity_depends_on_weights_config_and_size_but_not_path(dinov2_directory, tmp_path):
    expert = create_expert("dinov2", str(dinov2_directory))
    copy = shutil.copytree(expert.local_weights(), tmp_path / "elsewhere")
    recreated = create_expert(expert.name, str(copy), **expert.options())
    assert recreated.identity() == expert.identity() == create_expert("dinov2", str(copy), size=364).identity()
    assert create_expert("dinov2", str(copy), size=224).identity() != expert.identity()
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"layer_norm_eps": 0.1}))
    assert recreated.identity() != expert.identity()


@pytest.mark.parametrize("corruption", ["missing", "reshaped"])
def test_load_rejects_missing_or_reshaped_tensor(dinov2_directory, corruption):
    tensors = {name: tensor.clone() for name, tensor in load_file(dinov2_directory / "model.safetensors").items()}
    del tensors["layernorm.weight"]
    save_file(
        tensors | ({"layernorm.weight": torch.ones(7)} if corruption == "reshaped" else {}),
        dinov2_directory / "model.safetensors",
    )
    with pytest.raises(SvcrError, match=r"layernorm\.weight"):
        load_expert("dinov2", dinov2_directory)


def test_model_directory_cannot_execute_code(dinov2_directory, tmp_path):
    marker_file = tmp_path / "ran"
    code = f"open({str(marker_file)!r}, 'w').close()"
    (dinov2_directory / "custom.py").write_text(code)
    config = json.loads((dinov2_directory / "config.json").read_text())
    (dinov2_directory / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModel": "custom.Model"}}))
    load_expert("dinov2", dinov2_directory)

    class Payload:
        def __reduce__(self):
            return eval, (code,)

    (dinov2_directory / "model.safetensors").unlink()
    torch.save({"layernorm.weight": Payload()}, dinov2_directory / "pytorch_model.bin")
    with pytest.raises(SvcrError, match="could run code"):
        load_expert("dinov2", dinov2_directory)
    assert not marker_file.exists()


def test_create_expert_rejects_invalid_arguments(dinov2_directory, tmp_path):
    for arguments, options, message in [
        (["dino"], {}, "Choose from dinov2, depth"),
        (["depth", str(dinov2_directory)], {}, "is a dinov2 model, not depth_anything"),
        (["depth", str(tmp_path)], {}, r"lacks config\.json"),
        (["depth", str(tmp_path / "absent")], {}, r"(?s)is not a directory.*--expert depth=MODEL.*--expert none"),
        (["dinov2", str(dinov2_directory)], {"size": 100}, "multiple of 14, not 100. Try 98"),
        (["colour", "some/model"], {}, "no model"),
    ]:
        with pytest.raises(SvcrError, match=message):
            create_expert(*arguments, **options).identity()


OFFLINE_IDENTITY_SCRIPT = """
import json, sys
from svcr.extract.registry import create_expert
print(json.dumps([create_expert("dinov2", "facebook/dinov2-small").identity(), "transformers" in sys.modules]))
"""


def test_identity_of_downloaded_model_needs_no_network_or_transformers():
    identity = create_expert("dinov2", "facebook/dinov2-small").identity()
    output = subprocess.check_output(
        [sys.executable, "-c", OFFLINE_IDENTITY_SCRIPT], env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    assert json.loads(output) == [identity, False]


def test_pretrained_dinov2_features_are_more_similar_within_class(sample_images):
    expert, image = load_expert("dinov2", "facebook/dinov2-small", size=224), sample_images["bus"]
    boxes = torch.tensor([[[50, 400, 210, 890], [230, 400, 350, 860], [360, 250, 660, 700]]])
    with torch.inference_mode():
        arrays = expert.describe(expert.prepare(image)[None], boxes / torch.tensor(image.size * 2))
    person_similarity, bus_similarity = torch.cosine_similarity(arrays["features"][0, :1], arrays["features"][0, 1:])
    assert person_similarity > bus_similarity + 0.2
