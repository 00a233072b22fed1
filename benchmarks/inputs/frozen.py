"""The frozen models' real architectures, with seeded weights: they need no download, and take the same time."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.context import BenchmarkContext
from benchmarks.inputs.images import load_sample_photographs
from svcr.extract.choice import PluginModels, build_frozen_models
from svcr.extract.frozen import FrozenModel
from svcr.extract.optimization import load_model

VIT_SIZES = {"tiny": (32, 4, 2), "small": (384, 12, 6), "base": (768, 12, 12)}  # width, layer count and head count

transformers.logging.disable_progress_bar()


@dataclass
class FrozenModelSet:
    """The weight files and input sizes of a detector and its experts."""

    label: str
    yolo_path: Path
    expert_paths: dict[str, Path]
    detector_size: int  # the input's long side, in pixels
    expert_size: int

    def load_models(self, device: torch.device, precision: str) -> list[FrozenModel]:
        """Return svcr's models, detector first, patched so that extraction doesn't load, hash or copy their weights."""
        experts = [f"{name}={directory}" for name, directory in self.expert_paths.items()]
        models = build_frozen_models(
            self.yolo_path, experts, {"size": self.detector_size}, {"size": self.expert_size}, PluginModels()
        )
        for model in models:
            load_model(model, device, precision, stored=None)
            vars(model).update(load=lambda device: None, identity=model.identity().copy, local_weights=lambda: None)
        return models


def ensure_paper_models(context: BenchmarkContext) -> FrozenModelSet:
    """Return the architectures that the paper uses."""
    label = "YOLOv3u + DINOv2-base + Depth Anything v2 Small"
    return _ensure_model_set(context, label, "yolov3", "base", with_depth=True)


def ensure_small_models(context: BenchmarkContext) -> FrozenModelSet:
    """Return a small detector and one small expert."""
    return _ensure_model_set(context, "YOLOv5nu + DINOv2-small", "yolov5n", "small", with_depth=False)


def _ensure_model_set(
    context: BenchmarkContext, label: str, yolo: str, dinov2: str, with_depth: bool
) -> FrozenModelSet:
    yolo, dinov2, depth = context.select_size(quick=("yolov5n", "tiny", "tiny"), cpu=(yolo, dinov2, "small"))
    torch.manual_seed(0)
    yolo_directory = context.ensure_input_directory(yolo, lambda directory: _save_yolo(yolo, directory / "seeded.pt"))
    expert_paths = {"dinov2": context.ensure_input_directory(f"dinov2-{dinov2}", partial(_save_dinov2, dinov2))}
    if with_depth:
        expert_paths["depth"] = context.ensure_input_directory(f"depth-{depth}", partial(_save_depth, depth))
    detector_size, expert_size = context.select_size(quick=(128, 56), cpu=(416, 364))
    return FrozenModelSet(label, yolo_directory / "seeded.pt", expert_paths, detector_size, expert_size)


def _save_yolo(architecture: str, path: Path) -> None:
    pixels = np.stack([image.resize((256, 256)) for image in load_sample_photographs()])
    from ultralytics import YOLO

    yolo = YOLO(f"{architecture}.yaml")
    # With the initial BatchNorm statistics, activations vanish, and NMS would get no boxes.
    batch_norms = [layer for layer in yolo.model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for norm in batch_norms:
        norm.momentum = 1.0
    with torch.no_grad():
        yolo.model.train()(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
    yolo.model.eval()
    for norm in batch_norms:
        norm.running_var += 0.05  # prevents exploding activations on other images
    for branch in yolo.model.model[-1].cv2:  # boxes of a few cells, not of the whole image
        branch[-1].bias.data = 1 - torch.arange(len(branch[-1].bias) // 4.0).repeat(4)
    yolo.save(path)


def _build_vit_config(size: str, **options: object) -> transformers.Dinov2Config:
    width, layer_count, head_count = VIT_SIZES[size]
    return transformers.Dinov2Config(
        hidden_size=width, num_hidden_layers=layer_count, num_attention_heads=head_count, image_size=518, **options
    )


def _save_dinov2(size: str, directory: Path) -> None:
    transformers.Dinov2Model(_build_vit_config(size)).save_pretrained(directory)


def _save_depth(size: str, directory: Path) -> None:
    """Save a Depth Anything model. The configuration's defaults are those of the Small model."""
    width, layer_count, _ = VIT_SIZES[size]
    stages = [layer_count * quarter // 4 for quarter in (1, 2, 3, 4)]
    backbone = _build_vit_config(size, out_indices=stages, reshape_hidden_states=False)
    config = transformers.DepthAnythingConfig(backbone_config=backbone, reassemble_hidden_size=width)
    transformers.DepthAnythingForDepthEstimation(config).save_pretrained(directory)
