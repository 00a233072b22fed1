"""A custom detector and expert, from extraction to prediction: `python examples/own_models.py DIRECTORY`.

The detector finds bright blobs on a dark background, and the expert describes each box's colour.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw
from scipy import ndimage
from torch import Tensor
from torchvision.ops import roi_align
from torchvision.transforms.functional import pil_to_tensor

import svcr


class BlobDetector(svcr.Detector):
    """Detects connected regions in which a colour channel exceeds `threshold`, from 0 to 255."""

    name = "blobs"

    def __init__(self, threshold: int = 60) -> None:
        self.threshold = threshold

    def identity(self) -> dict[str, Any]:
        # The cache key: everything that determines the outputs. A model with weights adds their digest.
        return {"family": "blobs", "version": 1, "threshold": self.threshold}

    def load(self, device: torch.device) -> None:
        self.class_names = ["blob"]

    def prepare(self, image: Image.Image) -> Tensor:
        return pil_to_tensor(image).amax(0) > self.threshold

    def detect(self, inputs: Tensor, sizes: Sequence[tuple[int, int]], count: int) -> list[svcr.Anchors]:
        # On a CPU, several threads call this concurrently, so it stores nothing on `self`.
        return [self._find_blobs(foreground.cpu().numpy(), count) for foreground in inputs]

    def _find_blobs(self, foreground: np.ndarray, count: int) -> svcr.Anchors:
        regions = ndimage.find_objects(ndimage.label(foreground)[0])  # a (y, x) pair of slices for each blob
        boxes = torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in regions]).float().reshape(-1, 4)
        fill_ratios = torch.tensor([foreground[region].mean() for region in regions]).float()
        features = torch.stack([fill_ratios, 1 - fill_ratios, torch.ones_like(fill_ratios)], -1)
        indices = fill_ratios.argsort(descending=True, stable=True)[:count]
        classes = torch.ones(len(indices), 1)
        return svcr.Anchors(
            boxes[indices], confidence=fill_ratios[indices], classes=classes, features=features[indices]
        )


class TintExpert(svcr.Expert):
    """Describes each box by a 2 x 2 grid of mean colours, on the image resized to `size`."""

    name = "tint"

    def __init__(self, size: tuple[int, int] = (64, 64)) -> None:
        self.size = size

    def identity(self) -> dict[str, Any]:
        return {"family": "tint", "version": 1, "size": self.size}

    def load(self, device: torch.device) -> None:
        self.network = torch.nn.AvgPool2d(3, stride=1, padding=1).to(device).eval()

    def prepare(self, image: Image.Image) -> Tensor:
        return pil_to_tensor(image.resize(self.size)) / 255

    def describe(self, inputs: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        pixel_boxes = boxes * boxes.new_tensor(self.size * 2)  # `boxes` are fractions of the image
        pooled = roi_align(self.network(inputs), list(pixel_boxes), output_size=2, aligned=True)
        return {"features": pooled.reshape(*boxes.shape[:2], -1)}


def write_split(table_path: Path, image_count: int, seed: int) -> None:
    """Write images of three discs, and a CSV table with a sentence for the first disc of each."""
    table_path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(image_count):
        colours = rng.choice(["red", "green", "blue", "yellow", "purple"], 3, replace=False)
        corners = zip(rng.permutation([4, 36, 68]), rng.integers(40, size=3), strict=True)
        boxes = [(x, y, x + 24, y + 24) for x, y in corners]
        image = Image.new("RGB", (96, 64))
        for colour, (x1, y1, x2, y2) in zip(colours, boxes, strict=True):
            ImageDraw.Draw(image).ellipse((x1, y1, x2 - 1, y2 - 1), str(colour))
        file_name = f"{table_path.stem}-{index}.png"
        image.save(table_path.parent / file_name)
        rows.append((file_name, f"the {colours[0]} disc", *boxes[0]))
    pd.DataFrame(rows, columns=["image", "text", "x1", "y1", "x2", "y2"]).to_csv(table_path, index=False)


def extract_discs(directory: Path) -> Path:
    """Generate and extract discs/train and discs/val in `directory`, and return the cache's path."""
    write_split(directory / "data/discs/train.csv", 128, seed=0)
    write_split(directory / "data/discs/val.csv", 32, seed=1)
    models = {"detector": BlobDetector(), "experts": [TintExpert()], "anchors": 4}
    return svcr.extract_features(
        ["discs/train", "discs/val"], data=directory / "data", cache=directory / "cache", **models
    ).cache


def main(directory: Path) -> tuple[svcr.Evaluation, svcr.Answer]:
    """Extract, train and evaluate in `directory`. Return the evaluation, and the answer to its first sentence."""
    cache = extract_discs(directory)
    architecture = {"anchors": 4, "width": 32, "bases": 8, "attention_layers": 0}
    training = {"batch_size": 16, "learning_rate": 3e-3, "epochs": 10}
    run = svcr.train_model(cache=cache, overrides=architecture | training, out=directory / "run")
    (evaluation,) = svcr.evaluate(run)

    # A run stores no Python code, so the custom models must be passed again.
    image = svcr.Predictor(run, models=[BlobDetector(), TintExpert()]).embed(directory / "data/discs/val-0.png")
    return evaluation, image.find(evaluation.predictions["text"][0])


if __name__ == "__main__":
    evaluation, answer = main(Path(sys.argv[1]))
    print(f"{evaluation.accuracy:.1f}% of {evaluation.sentences} sentences\n{answer}")
