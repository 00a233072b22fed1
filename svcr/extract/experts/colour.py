"""The fraction of each named colour in a few regions of each box. It needs no network."""

from typing import Any

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor
from torch.nn.functional import one_hot

from svcr import colours
from svcr.errors import SvcrError
from svcr.extract.experts.builtin import BuiltinExpert
from svcr.extract.experts.pooling import pool_boxes

INPUT_SIDE = 96


class Colour(BuiltinExpert):
    """Its `features` are (images, anchors, regions x colours), for `colours.REGIONS` and `colours.NAMES`."""

    name = "colour"
    option_names = ()

    def __init__(self, source: str | None = None) -> None:
        if source:
            raise SvcrError("The colour expert takes no model. Use --expert colour alone.")

    def identity(self) -> dict[str, Any]:
        return {
            "family": self.name,
            "revision": 1,
            "side": INPUT_SIDE,
            "names": colours.NAMES,
            "regions": colours.REGIONS,
        }

    def load(self, device: torch.device) -> None:
        self.regions = torch.tensor(list(colours.REGIONS.values()), device=device)

    def prepare(self, image: Image) -> Tensor:
        hsv = np.asarray(image.resize((INPUT_SIDE, INPUT_SIDE), Resampling.BOX).convert("HSV")) / 255
        return torch.from_numpy(classify_pixels(360 * hsv[..., 0], hsv[..., 1], hsv[..., 2]))

    def describe(self, inputs: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        corner, size = boxes[..., None, :2], boxes[..., None, 2:] - boxes[..., None, :2]
        regions = corner.tile(2) + size.tile(2) * self.regions  # (images, anchors, regions, 4)
        fractions = pool_boxes(one_hot(inputs, len(colours.NAMES)), regions.flatten(1, 2))
        return {"features": fractions.reshape(*boxes.shape[:2], -1)}


def classify_pixels(hue: np.ndarray, saturation: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Return each pixel's index in `colours.NAMES`, by the first rule that matches.

    `hue` is in degrees, and `saturation` and `value` are from 0 to 1.
    """
    is_reddish = (hue < 12) | (hue >= 335)
    is_warm = hue < 42
    is_pale = saturation < np.where(hue < 70, 0.22, 0.16)  # lamps and sunlight give white a yellow tint
    rules = [
        ("black", (value < 0.14) | ((value < 0.27) & (saturation < 0.5))),
        ("white", is_pale & (value > 0.66)),
        ("gray", is_pale),
        ("red", is_reddish & (saturation > 0.52)),
        ("pink", ((hue >= 305) | (hue < 4)) & (value > 0.55)),
        ("red", hue >= 335),
        ("orange", is_warm & (saturation > 0.62) & (value > 0.6)),
        ("skin", is_warm & (value > 0.58)),
        ("brown", is_warm | ((hue < 58) & (value < 0.5))),
        ("yellow", hue < 66),
        ("green", hue < 175),
        ("blue", hue < 252),
    ]
    indices = [colours.NAMES.index(name) for name, _ in rules]
    return np.select([mask for _, mask in rules], indices, colours.NAMES.index("purple"))
