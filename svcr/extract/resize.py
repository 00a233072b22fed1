"""Resizing an image to a network's input. The input's shape depends only on that image, not on its batch."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from svcr.errors import SvcrError

DEFAULT_DETECTOR_SIZE = 416
MAX_IMAGE_SIDE = 2048


def check_size(size: int, multiple: int, model_name: str) -> None:
    """Raise SvcrError unless `size` is a positive multiple of `multiple`."""
    if size < multiple or size % multiple:
        nearest = max(1, round(size / multiple)) * multiple
        raise SvcrError(f"The size for {model_name} must be a multiple of {multiple}, not {size}. Try {nearest}.")


def fit_size(original_size: tuple[int, int], long_side: int) -> tuple[int, int]:
    """Scale a (width, height) so that its long side is `long_side`, keeping its aspect ratio."""
    scale = long_side / max(original_size)
    return max(1, round(original_size[0] * scale)), max(1, round(original_size[1] * scale))


def limit_size(image: Image) -> Image:
    """Downscale an image whose long side exceeds `MAX_IMAGE_SIDE`, so that cropping it repeatedly is cheap."""
    return image.resize(fit_size(image.size, MAX_IMAGE_SIDE)) if max(image.size) > MAX_IMAGE_SIDE else image


def round_up_size(size: tuple[int, int], multiple: int) -> tuple[int, int]:
    """Round a width and a height up to multiples of `multiple`."""
    return math.ceil(size[0] / multiple) * multiple, math.ceil(size[1] / multiple) * multiple


def stretch_image(image: Image, long_side: int, multiple: int) -> Tensor:
    """Return (height, width, 3) uint8. The short side is stretched to a multiple of `multiple`, instead of padded."""
    size = round_up_size(fit_size(image.size, long_side), multiple)
    return torch.from_numpy(np.array(image.resize(size, Resampling.BICUBIC)))


@dataclass(frozen=True)
class Letterbox:
    """YOLO's resizing: the image keeps its aspect ratio, and is centred on a grey canvas."""

    long_side: int
    multiple: int  # the canvas's sides are multiples of this
    padding_value: int  # for all three channels

    def compute_window(self, original_size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Return the x1, y1, x2, y2 on the canvas of an image of this (width, height)."""
        width, height = fit_size(original_size, self.long_side)
        left, top = -width % self.multiple // 2, -height % self.multiple // 2
        return left, top, left + width, top + height

    def __call__(self, image: Image) -> Tensor:
        """Return the canvas as (height, width, 3) uint8."""
        import cv2  # YOLOs are trained on OpenCV's resampling, which is sharper than Pillow's

        x1, y1, x2, y2 = self.compute_window(image.size)
        size = x2 - x1, y2 - y1
        width, height = round_up_size(size, self.multiple)
        canvas = np.full((height, width, 3), self.padding_value, dtype=np.uint8)
        canvas[y1:y2, x1:x2] = cv2.resize(np.asarray(image), size, interpolation=cv2.INTER_LINEAR)
        return torch.from_numpy(canvas)
