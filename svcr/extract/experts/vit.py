"""The vision transformers: DINOv2, Depth Anything, CLIP and SigLIP."""

from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from svcr.extract.experts.builtin import BuiltinExpert
from svcr.extract.experts.pooling import pool_boxes
from svcr.extract.onednn import install_attention
from svcr.extract.optimization import IMAGENET, BuiltinNetwork, Normalization
from svcr.extract.resize import check_size, stretch_image
from svcr.extract.weights import Pretrained

CLIP_NORMALIZATION = Normalization((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
SIGLIP_NORMALIZATION = Normalization((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


class VitExpert(BuiltinExpert, BuiltinNetwork):
    """The base of experts that average a vision transformer's patch tokens inside each box.

    Args:
        source: A Hugging Face hub name or a directory written by `save_pretrained`. The default is `default_source`.
        size: The long side of the input in pixels, which must be a multiple of the patch size.
    """

    default_source: str
    model_types: tuple[str, ...]  # the accepted values of config.json's model_type
    revision = 1  # increment it when a code change alters the output
    long_side: int  # set by `load`
    patch_size: int  # set by `load`

    def __init__(self, source: str | None = None, size: int | None = None) -> None:
        self.source = source or self.default_source
        self.size = size
        self.weights = Pretrained(
            self.source,
            f"Supply it with --expert {self.name}=MODEL, where MODEL is a hub name or a directory saved by "
            "transformers. To omit it, list only the other experts (--expert dinov2), "
            "or use --expert none.",
        )

    def get_hub_commit(self) -> str:
        return self.weights.get_commit()

    def local_weights(self) -> Path | None:
        return self.weights.local_directory

    def options(self) -> dict[str, Any]:
        return {"size": self.size}

    def identity(self) -> dict[str, Any]:
        return {
            "family": self.name,
            "revision": self.revision,
            "size": self.read_geometry()[0],
            "weights": self.weights.compute_digest(),
        }

    def read_geometry(self) -> tuple[int, int]:
        """Return the input's long side and the patch size, in pixels."""
        default_size, patch_size = self.get_default_geometry(self.weights.read_config(*self.model_types))
        size = default_size if self.size is None else self.size
        check_size(size, patch_size, self.name)
        return size, patch_size

    def get_default_geometry(self, config: dict[str, Any]) -> tuple[int, int]:
        """Return the default long side and the patch size for this config.json, in pixels."""
        patch_size = config.get("patch_size", 14)
        return 26 * patch_size, patch_size  # 364 px, as in DViN and WeakMCN

    def optimize_backbone(self, backbone: Any, device: torch.device) -> None:
        """Memoize the backbone's position embeddings and, on oneDNN, replace its attention kernel."""
        _memoize_position_embeddings(backbone.embeddings)
        if self.uses_onednn(device):
            install_attention(backbone)

    def prepare(self, image: Image) -> Tensor:
        return stretch_image(image, self.long_side, self.patch_size)

    def reshape_to_grid(self, tokens: Tensor, inputs: Tensor) -> Tensor:
        """Return `tokens` as (images, rows, columns, width), without the leading class and register tokens."""
        rows, columns = inputs.shape[1] // self.patch_size, inputs.shape[2] // self.patch_size
        return tokens[:, -rows * columns :].unflatten(1, (rows, columns))


def _memoize_position_embeddings(embeddings: nn.Module) -> None:
    """Interpolate the position embeddings once for each input shape, not once for each call."""
    interpolate: Any = embeddings.interpolate_pos_encoding
    embeddings_by_shape: dict[tuple[int, int], Tensor] = {}

    def interpolate_once(tokens: Tensor, height: int, width: int) -> Tensor:
        if (height, width) not in embeddings_by_shape:
            embeddings_by_shape[height, width] = interpolate(tokens, height, width)
        return embeddings_by_shape[height, width]

    embeddings.interpolate_pos_encoding = interpolate_once  # type: ignore[assignment]


class Dinov2(VitExpert):
    """The `dinov2` expert: DINOv2, with or without registers. It takes `(source, size)`."""

    name = "dinov2"
    default_source = "facebook/dinov2-base"
    model_types = ("dinov2", "dinov2_with_registers")

    def load(self, device: torch.device) -> None:
        from transformers import AutoModel

        self.long_side, self.patch_size = self.read_geometry()
        self.network = self.prepare_for_inference(self.weights.load_network(AutoModel), device)
        self.optimize_backbone(self.network, device)

    def describe(self, inputs: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        tokens = self.network(self.normalize_pixels(inputs, IMAGENET)).last_hidden_state
        return {"features": pool_boxes(self.reshape_to_grid(tokens, inputs), boxes)}


class DepthAnything(VitExpert):
    """The `depth` expert: Depth Anything, relative or metric. It takes `(source, size)`."""

    name = "depth"
    default_source = "depth-anything/Depth-Anything-V2-Small-hf"
    model_types = ("depth_anything",)

    def load(self, device: torch.device) -> None:
        from transformers import DepthAnythingForDepthEstimation

        self.long_side, self.patch_size = self.read_geometry()
        self.network = self.prepare_for_inference(self.weights.load_network(DepthAnythingForDepthEstimation), device)
        self.optimize_backbone(self.network.backbone, device)

    def describe(self, inputs: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        """Return `features`, and `depth` (images, anchors), where 0 is the image's farthest pixel and 1 its nearest."""
        feature_maps = self.network.backbone(self.normalize_pixels(inputs, IMAGENET)).feature_maps
        grid = self.reshape_to_grid(feature_maps[-1], inputs)
        rows, columns = grid.shape[1:3]
        estimate = self.network.head(self.network.neck(feature_maps, rows, columns), rows, columns).float()
        # Relative models estimate disparity, which grows with nearness; metric ones estimate distance.
        nearness = -estimate if self.network.config.depth_estimation_type == "metric" else estimate
        nearness = nearness - nearness.amin(dim=(1, 2), keepdim=True)
        nearness = nearness / nearness.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12)
        return {"features": pool_boxes(grid, boxes), "depth": pool_boxes(nearness[..., None], boxes)[..., 0]}


class Clip(VitExpert):
    """The `clip` expert: the vision tower of CLIP or SigLIP, as config.json specifies. It takes `(source, size)`."""

    name = "clip"
    default_source = "openai/clip-vit-base-patch16"
    model_types: tuple[str, ...] = ("clip", "clip_vision_model", "siglip", "siglip_vision_model")

    def get_default_geometry(self, config: dict[str, Any]) -> tuple[int, int]:
        """Use the size that the model was trained at. A config.json may omit transformers' defaults."""
        vision_config = config.get("vision_config", config)
        patch_size = vision_config.get("patch_size", 16 if is_siglip(config) else 32)
        return vision_config.get("image_size", 224) // patch_size * patch_size, patch_size

    def load(self, device: torch.device) -> None:
        from transformers import CLIPVisionModel, SiglipVisionModel

        self.long_side, self.patch_size = self.read_geometry()
        self.is_siglip = is_siglip(self.weights.read_config(*self.model_types))
        tower = self.weights.load_network(SiglipVisionModel if self.is_siglip else CLIPVisionModel)
        tower.use_head = False  # skip SigLIP's pooling of the whole image
        self.network = self.prepare_for_inference(tower, device)
        self.optimize_backbone(self.network, device)

    def describe(self, inputs: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        pixels = self.normalize_pixels(inputs, SIGLIP_NORMALIZATION if self.is_siglip else CLIP_NORMALIZATION)
        tokens = self.network(pixels, interpolate_pos_encoding=True).last_hidden_state
        if not self.is_siglip:  # CLIP normalizes only its class token
            tokens = self.network.post_layernorm(tokens)
        return {"features": pool_boxes(self.reshape_to_grid(tokens, inputs), boxes)}


class Siglip(Clip):
    """The `siglip` expert: `Clip` with another name and default model, so that one cache can contain both."""

    name = "siglip"
    default_source = "google/siglip-base-patch16-224"


def is_siglip(config: dict[str, Any]) -> bool:
    """Return whether this config.json is SigLIP's rather than CLIP's."""
    return config["model_type"].startswith("siglip")
