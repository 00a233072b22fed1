"""The interfaces of frozen models, which extraction and prediction call."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from svcr.plugins import hash_class_body, is_user_defined

BOX_TOLERANCE_PIXELS = 1.0  # how far rounding may put a box outside its image


@dataclass
class Anchors:
    """The n candidate objects that a `Detector` found in one image, in order of descending confidence.

    n may be 0. The tensors may be on any device.

    Attributes:
        boxes: (n, 4) x1, y1, x2, y2 in the original image's pixels. Each box has positive area and lies inside the
            image, to within one pixel.
        confidence: (n,) from 0 to 1, that the box contains an object.
        classes: (n, classes) scores from 0 to 1, with a column for each of `Detector.class_names`. A row need not
            sum to 1.
        features: (n, width) with the same width for every image. They are stored as fp16, so they must be finite
            and within ±65,504.
    """

    boxes: Tensor
    confidence: Tensor
    classes: Tensor
    features: Tensor

    def list_violations(self, image_size: tuple[int, int], class_count: int) -> list[str]:
        """Return a message for each violated constraint. `image_size` is (width, height). NaN is not checked here."""
        boxes = self.boxes.float().cpu()
        count = len(boxes)
        shapes = [tuple(tensor.shape) for tensor in (boxes, self.confidence, self.classes, self.features)]
        if shapes[:3] != [(count, 4), (count,), (count, class_count)] or shapes[3][:-1] != (count,):
            return [f"their shapes are {shapes}, not (n, 4), (n,), (n, {class_count} class names) and (n, width)"]
        width, height = image_size
        scores = torch.cat([self.confidence.float(), self.classes.flatten().float()])
        is_outside = (boxes < -BOX_TOLERANCE_PIXELS) | (boxes > torch.tensor(image_size * 2) + BOX_TOLERANCE_PIXELS)
        checks = {
            "they are not in order of descending confidence": (self.confidence.diff() > 0).any(),
            "a confidence or a class score is outside 0 to 1": ((scores < 0) | (scores > 1 + 1e-3)).any(),
            "a box is inverted or empty: x2 must exceed x1, and y2 exceed y1": (boxes[:, 2:] <= boxes[:, :2]).any(),
            f"a box leaves the {width} x {height} image: clip it, in the original image's pixels": is_outside.any(),
            "the boxes look like fractions, not pixels": count and min(image_size) > 8 and (boxes <= 1).all(),
        }
        return [message for message, is_violated in checks.items() if is_violated]


class FrozenModel(ABC):
    """A pretrained network that is run once over each image, or each phrase.

    An instance must be cheap to create and to pickle, so the network exists only after `load`.

    Attributes:
        name: Its name in recipes and messages, such as "yolov5n" or "dinov2".
        source: The hub name or the path of its weights, as the user gave it. It may be empty.
    """

    name: str
    source: str = ""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Return everything that determines the model's output, as a JSON-serializable dict.

        That is a digest of the weights, every setting, and a version number for the code. The cache stores results
        under a hash of it and reuses them, so it must change whenever the output would. It is called before `load`,
        and must not load the network or contain a path.
        """

    @abstractmethod
    def load(self, device: torch.device) -> None:
        """Build the network on `device`. It is called in each process that runs the model."""

    def options(self) -> dict[str, Any]:
        """Return the settings that caches and runs record. With `source`, they recreate a built-in model."""
        return {}

    def get_hub_commit(self) -> str:
        """Return the commit of a built-in model's weights on the Hugging Face hub, or an empty string."""
        return ""

    def local_weights(self) -> Path | None:
        """Return the local weights file or directory, which is copied into caches and runs, or None."""
        return None


class ImageModel(FrozenModel):
    """A frozen model whose input is an image."""

    @abstractmethod
    def prepare(self, image: Image) -> Tensor:
        """Return the network's input for one RGB image, as a CPU tensor without a batch dimension.

        It is called from several threads. Inputs of equal shape are stacked into a batch.
        """


class Detector(ImageModel):
    """A frozen model that proposes an image's anchors.

    A subclass sets `name`, and implements `identity`, `load`, `prepare` and `detect`. It may also override
    `options` and `local_weights`. Pass an instance as `detector=` to `extract_features`, or define it in a plugin.

    Build the network in `load`, because Dask workers receive the instance pickled. `prepare`, and on a CPU also
    `detect`, is called from several threads at once, so keep each call's state in local variables.

    Attributes:
        class_names: The name of each column of `Anchors.classes`. It must be set once `load` returns.
        leak_free: Whether the detector is known not to have been trained on RefCOCO's evaluation images.
        views: How many views of each image to detect in, from 1 to 4. The pipeline creates the views and merges
            their anchors; see `svcr.extract.views`.
    """

    class_names: list[str]
    leak_free: bool = False
    views: int = 1

    @abstractmethod
    def detect(self, inputs: Tensor, sizes: Sequence[tuple[int, int]], count: int) -> list[Anchors]:
        """Detect the objects in a batch of images. It runs under `torch.inference_mode`.

        Args:
            inputs: (images, ...) the stacked results of `prepare`, on the device that `load` was given.
            sizes: Each original image's (width, height) in pixels.
            count: The maximum number of anchors for an image.

        Returns:
            One `Anchors` for each image, in the order of `inputs`.
        """


class Expert(ImageModel):
    """A frozen model that computes features for the contents of each anchor's box.

    A subclass sets `name`, and implements `identity`, `load`, `prepare` and `describe`. It may also override
    `options` and `local_weights`. Pass instances as `experts=` to `extract_features`, or define them in a plugin.

    Build the network in `load`, because Dask workers receive the instance pickled. `prepare`, and on a CPU also
    `describe`, is called from several threads at once, so keep each call's state in local variables.
    """

    @abstractmethod
    def describe(self, inputs: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        """Compute the features of a batch of images' boxes. It runs under `torch.inference_mode`.

        Args:
            inputs: (images, ...) the stacked results of `prepare`, on the device that `load` was given.
            boxes: (images, anchors, 4) x1, y1, x2, y2 as fractions of the image's width and height, on that device.
                An image with too few anchors is padded with all-zero boxes, whose results are discarded.

        Returns:
            Arrays of shape (images, anchors, ...) by lower-case name, including `features` (images, anchors, width).
            They are stored as fp16, so they must be finite and within ±65,504.
        """


def hash_subclass(model: FrozenModel) -> str:
    """Return a digest of the code of a user's subclass of a built-in model, or an empty string for any other model.

    The inherited `identity` doesn't cover what the subclass overrides.
    """
    model_class = type(model)
    identity_bases = [base for base in model_class.__mro__ if not is_user_defined(base) and "identity" in vars(base)]
    return hash_class_body(model_class) if is_user_defined(model_class) and identity_bases != [FrozenModel] else ""
