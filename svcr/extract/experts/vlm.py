"""Embedding anchors in the joint image-text space of SigLIP or CLIP, from the whole image and from crops."""

from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from svcr import defaults
from svcr.cache.schema import VLM
from svcr.errors import SvcrError
from svcr.extract.experts.pooling import compute_cell_coverage
from svcr.extract.experts.vit import CLIP_NORMALIZATION, SIGLIP_NORMALIZATION, Clip, Siglip, is_siglip
from svcr.extract.networks.clip import ImageNetwork, TowerConfig
from svcr.extract.networks.layers import Attention
from svcr.extract.onednn import compute_attention_by_head
from svcr.extract.phrases import TextTower
from svcr.extract.resize import fit_size, limit_size

MAX_PRIORITY_AREA = 0.1  # as a fraction of the image. A larger anchor is no more likely to be referred to
PADDING_VALUE = 127
CROP_MARGIN = (0.2, 0.1)  # fractions of a crop's width and height that are not pooled: mostly other objects
IMAGE_BATCH_SIZE = {"cpu": 12, "cuda": 256}


class Vlm(Clip):
    """The `vlm` expert, whose embeddings the guide compares with phrases.

    Args:
        source: The hub name or directory of a SigLIP or CLIP model with its tokenizer.
        crops: How many anchors of each image are also embedded as crops. Each costs a forward pass.
    """

    name = VLM
    default_source = Siglip.default_source
    model_types = ("siglip", "clip")
    option_names = ("crops",)  # no `size`: it runs at the size that it was trained at
    revision = 1

    def __init__(self, source: str | None = None, crops: int = defaults.CROP_COUNT) -> None:
        super().__init__(source)
        if crops < 0:
            raise SvcrError(f"--crops must be 0 or more, not {crops}.")
        self.crops = crops
        self.weights.with_tokenizer = True

    def options(self) -> dict[str, Any]:
        return {"crops": self.crops}

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"crops": self.crops, "phrases": self.create_text_tower().compute_fingerprint()}

    def create_text_tower(self) -> TextTower:
        """Return the unloaded text tower of the same model."""
        return TextTower(self.weights, self.source)

    def load(self, device: torch.device) -> None:
        self.long_side, self.patch_size = self.read_geometry()
        config = self.weights.read_config(*self.model_types)
        self.is_siglip = is_siglip(config)
        network = self.weights.build_network(
            lambda checkpoint: ImageNetwork(checkpoint, TowerConfig.parse(config, "vision"))
        )
        self.network = self.prepare_for_inference(network, device)
        if self.uses_onednn(device):
            for layer in network.encoder.modules():
                if isinstance(layer, Attention):
                    layer.kernel = compute_attention_by_head

    def prepare(self, image: Image) -> Tensor:
        return torch.from_numpy(np.array(limit_size(image)))

    def describe(self, inputs: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        """Return `features` and `crops`, both of unit length. An anchor that was not cropped has zeros in `crops`."""
        side = self.long_side
        pooled = self._embed_boxes(torch.stack([_resize_pixels(image, side, side) for image in inputs]), boxes)
        if not self.crops:
            return {"features": pooled}
        crops = torch.zeros_like(pooled)
        is_cropped = select_crop_mask(boxes, self.crops)
        if is_cropped.any():
            image_indices = is_cropped.nonzero()[:, 0].tolist()
            crop_boxes = boxes[is_cropped].tolist()
            squares = [
                _crop_box(inputs[index], box, side) for index, box in zip(image_indices, crop_boxes, strict=True)
            ]
            inner_boxes = boxes.new_tensor([inner_box for _, inner_box in squares])[:, None]
            crops[is_cropped] = self._embed_boxes(torch.stack([pixels for pixels, _ in squares]), inner_boxes)[:, 0]
        return {"features": pooled, "crops": crops}

    def _embed_boxes(self, images: Tensor, boxes: Tensor) -> Tensor:
        """Run the model's pooling once for each box, with attention weighted by each patch's overlap with the box."""
        coverage = compute_cell_coverage(boxes, self.long_side // self.patch_size).flatten(2)
        bias = (coverage / coverage.amax(-1, keepdim=True).clamp(min=1e-12)).clamp(min=1e-20).log()
        batch_size = IMAGE_BATCH_SIZE[images.device.type]
        embeddings = []
        for batch, batch_bias in zip(images.split(batch_size), bias.split(batch_size), strict=True):
            pixels = self.normalize_pixels(batch, SIGLIP_NORMALIZATION if self.is_siglip else CLIP_NORMALIZATION)
            embeddings.append(self.network(pixels, batch_bias.to(pixels.dtype)))
        return normalize(torch.cat(embeddings).float(), dim=-1)


def select_crop_mask(boxes: Tensor, count: int) -> Tensor:
    """Return an (images, anchors) mask of the `count` anchors that a phrase most likely refers to.

    `boxes` are (images, anchors, 4) as fractions of the image, in order of descending confidence.
    """
    area = (boxes[..., 2:] - boxes[..., :2]).prod(-1)
    priority = area.clamp(max=MAX_PRIORITY_AREA).sqrt() / torch.arange(1, area.shape[1] + 1, device=area.device)
    indices = priority.argsort(dim=1, descending=True, stable=True)[:, :count]
    return torch.zeros_like(area, dtype=torch.bool).scatter(1, indices, True) & (area > 0)


def _resize_pixels(image: Tensor, width: int, height: int) -> Tensor:
    """Resize a (rows, columns, 3) uint8 image to (height, width, 3)."""
    pixels = interpolate(image.permute(2, 0, 1)[None].float(), (height, width), mode="bicubic", antialias=True)
    return pixels[0].permute(1, 2, 0).round().clamp(0, 255).byte()


def _crop_box(image: Tensor, box: list[float], side: int) -> tuple[Tensor, list[float]]:
    """Return the letterboxed (side, side, 3) crop of `box`, and the box to pool, as fractions of that square."""
    rows, columns, _ = image.shape
    x1, y1 = min(round(box[0] * columns), columns - 1), min(round(box[1] * rows), rows - 1)
    region = image[max(y1, 0) : max(round(box[3] * rows), y1 + 1), max(x1, 0) : max(round(box[2] * columns), x1 + 1)]
    width, height = fit_size((region.shape[1], region.shape[0]), side)
    left, top = (side - width) // 2, (side - height) // 2
    square = image.new_full((side, side, 3), PADDING_VALUE)
    square[top : top + height, left : left + width] = _resize_pixels(region, width, height)
    x_margin, y_margin = CROP_MARGIN[0] * width, CROP_MARGIN[1] * height
    inner_box = left + x_margin, top + y_margin, left + width - x_margin, top + height - y_margin
    return square, [edge / side for edge in inner_box]
