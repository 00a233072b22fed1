"""The networks in `svcr.extract.networks` reject a checkpoint that disagrees with its config.json."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from svcr.errors import SvcrError
from svcr.extract.networks.clip import ImageNetwork, TextNetwork, TowerConfig
from svcr.extract.networks.detr import Detr
from svcr.extract.networks.layers import Checkpoint
from svcr.extract.registry import create_detector, create_expert
from svcr.extract.weights import Pretrained

CPU = torch.device("cpu")
VLM_ARCHITECTURES = ["SiglipModel", "CLIPModel"]
UNUSED_TENSORS = r"logit_scale|logit_bias|.*\.num_batches_tracked"


@pytest.fixture(scope="module")
def detr_directory():
    return Pretrained("facebook/detr-resnet-50", "").get_directory()


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def load_vlm(directory):
    vlm = create_expert("vlm", str(directory))
    vlm.load(CPU)
    vlm.create_text_tower().load(CPU)


def assert_every_tensor_is_validated(tensors, build_network):
    build_network(Checkpoint(tensors))
    for name, tensor in tensors.items():
        if re.fullmatch(UNUSED_TENSORS, name):
            continue
        with pytest.raises(ValueError, match=f"has no tensor {re.escape(name)}$"):
            build_network(Checkpoint({key: value for key, value in tensors.items() if key != name}))
        with pytest.raises(ValueError, match=f"tensor {re.escape(name)} has shape"):
            build_network(Checkpoint(tensors | {name: tensor[..., 1:]}))


@pytest.mark.parametrize("architecture", VLM_ARCHITECTURES)
def test_every_vlm_tensor_is_validated(get_seeded_vlm, architecture):
    directory = get_seeded_vlm(architecture)
    config = read_config(directory)

    def build_towers(checkpoint):
        ImageNetwork(checkpoint, TowerConfig.parse(config, "vision"))
        TextNetwork(checkpoint, TowerConfig.parse(config, "text"))

    assert_every_tensor_is_validated(load_file(directory / "model.safetensors"), build_towers)


def test_every_detr_tensor_is_validated(detr_directory, monkeypatch):
    # One block for each stage and stack, and no BatchNorm folding, so that hundreds of builds are fast.
    monkeypatch.setattr("svcr.extract.networks.detr.STAGE_DEPTHS", (1, 1, 1, 1))
    monkeypatch.setattr("svcr.extract.networks.detr.fuse_conv_bn_weights", lambda weight, bias, *_: (weight, bias))
    config = read_config(detr_directory) | {"encoder_layers": 1, "decoder_layers": 1}
    tensors = load_file(detr_directory / "model.safetensors")
    tensors = {
        name: tensor for name, tensor in tensors.items() if not re.search(r"(layer\d|coder\.layers)\.[1-9]\.", name)
    }
    assert_every_tensor_is_validated(tensors, lambda checkpoint: Detr(checkpoint, config))


@pytest.mark.parametrize("architecture", VLM_ARCHITECTURES)
def test_vlm_load_rejects_wrong_tensor_shape(get_seeded_vlm, architecture):
    directory = shutil.copytree(get_seeded_vlm(architecture), Path("model"))
    name = "vision_model.encoder.layers.1.mlp.fc2.weight"
    tensors = load_file(get_seeded_vlm(architecture) / "model.safetensors")
    save_file(tensors | {name: torch.zeros(32, 48)}, directory / "model.safetensors")
    with pytest.raises(SvcrError, match=rf"load model: tensor {name} has shape \(32, 48\), .* implies \(32, 64\)"):
        load_vlm(directory)


@pytest.mark.parametrize("architecture", VLM_ARCHITECTURES)
@pytest.mark.parametrize(
    ("tower", "setting", "message"),
    [
        ("vision", {"num_hidden_layers": 1}, r"2 layers in vision_model\.encoder\.layers, but config\.json implies 1"),
        ("text", {"num_hidden_layers": 1}, r"2 layers in text_model\.encoder\.layers, but config\.json implies 1"),
        ("text", {"num_hidden_layers": 3}, r"2 layers in text_model\.encoder\.layers, but config\.json implies 3"),
        ("vision", {"image_size": 64}, r"position_embedding\.weight has shape"),
        ("vision", {"num_attention_heads": 5}, "5 attention heads for a width of 32"),
    ],
)
def test_vlm_load_rejects_mismatched_config(get_seeded_vlm, architecture, tower, setting, message):
    directory = shutil.copytree(get_seeded_vlm(architecture), Path("model"))
    config = read_config(directory)
    config[f"{tower}_config"] |= setting
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(SvcrError, match=message):
        load_vlm(directory)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"encoder_layers": 5}, r"6 layers in model\.encoder\.layers, but config\.json implies 5"),
        ({"decoder_layers": 1}, r"6 layers in model\.decoder\.layers, but config\.json implies 1"),
        ({"id2label": {"0": "cat"}}, r"class_labels_classifier\.weight has shape \(92, 256\), .* \(2, 256\)"),
    ],
)
def test_detr_load_rejects_mismatched_config(detr_directory, tmp_path, setting, message):
    (tmp_path / "model.safetensors").symlink_to(detr_directory / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(read_config(detr_directory) | setting))
    with pytest.raises(SvcrError, match=message):
        create_detector(str(tmp_path)).load(CPU)


@pytest.mark.parametrize("model_type", ["siglip", "clip"])
@pytest.mark.parametrize("tower", ["vision", "text"])
def test_omitted_config_values_equal_transformers_defaults(model_type, tower):
    from transformers import AutoConfig

    full_config = AutoConfig.for_model(model_type).to_dict()
    assert TowerConfig.parse({"model_type": model_type}, tower) == TowerConfig.parse(full_config, tower)
