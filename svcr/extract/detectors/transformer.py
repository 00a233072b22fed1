"""Any of transformers' object detectors, with its object queries as anchors."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from svcr.errors import SvcrError
from svcr.extract.detectors import selection
from svcr.extract.detectors.family import DetectorFamily, DetectorSource
from svcr.extract.detectors.selection import AnchorRule, convert_to_corners
from svcr.extract.frozen import Anchors
from svcr.extract.networks.detr import Detr, is_published_detr
from svcr.extract.optimization import IMAGENET, UNIT_RANGE, BuiltinNetwork, Normalization, fold_batch_norms
from svcr.extract.resize import DEFAULT_DETECTOR_SIZE, check_size, stretch_image
from svcr.extract.weights import PREPROCESSOR_CONFIG, Pretrained, wrap_errors

STRIDE = 32
UNUSED_LABEL = "N/A"  # COCO's category numbers have gaps
ADVICE = "Give --detector a YOLO checkpoint, or a detector's hub name or directory, such as facebook/detr-resnet-50."


@dataclass(frozen=True)
class Architecture:
    """The properties that vary between model types. The defaults fit most."""

    uses_softmax: bool = False  # over the classes and "no object", instead of a sigmoid for each class
    has_separate_heads: bool = False  # if its layers don't refine boxes, they can run in half precision
    normalization: Normalization = IMAGENET
    square_size: int | None = None  # the default side in pixels, if images are stretched to a square


ARCHITECTURES = {  # by config.json's model_type
    **dict.fromkeys(["detr", "table-transformer", "yolos"], Architecture(uses_softmax=True, has_separate_heads=True)),
    **dict.fromkeys(
        ["rt_detr", "rt_detr_v2", "d_fine", "deimv2"], Architecture(normalization=UNIT_RANGE, square_size=640)
    ),
}


class TransformerDetector(DetectorFamily, BuiltinNetwork):
    """A DETR-like detector in transformers' format. An anchor's features are its query's last hidden state."""

    source_description = "the hub name or directory of an object detector of transformers (facebook/detr-resnet-50)"
    revision = 1  # increment it when a code change alters the output

    def __init__(self, source: DetectorSource, size: int | None, rule: AnchorRule) -> None:
        self.source = source.text
        self.weights = Pretrained(source.text, ADVICE)
        self.name = (self.weights.local_directory or Path(self.weights.repository)).name
        if rule != "nms":
            raise SvcrError(f"{self.name} has queries, not a grid of cells. Use the nms rule.")
        self.model_type = str(source.model_type)
        self.architecture = self._read_architecture()
        self.fp32_only = not self.architecture.has_separate_heads
        self.size = (self.architecture.square_size or DEFAULT_DETECTOR_SIZE) if size is None else size
        if not self.architecture.square_size:
            check_size(self.size, STRIDE, self.name)

    @classmethod
    def accepts_source(cls, source: DetectorSource) -> bool:
        """Accept any `model_type` that `AutoModelForObjectDetection` can load."""
        if source.model_type is None:
            return False
        if source.model_type in ARCHITECTURES:  # without the slow import
            return True
        from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

        return source.model_type in MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

    def _read_architecture(self) -> Architecture:
        """Return the defaults for `model_type`, overridden by any preprocessor_config.json."""
        architecture = ARCHITECTURES.get(self.model_type, Architecture())
        file = self.weights.get_directory() / PREPROCESSOR_CONFIG
        if self.model_type == "detr" or not file.is_file():  # DETR's input must stay as in existing caches
            return architecture
        with wrap_errors(f"Can't read {file}", ADVICE):
            settings = json.loads(file.read_bytes())
            normalization = UNIT_RANGE
            if settings.get("do_normalize", architecture.normalization != UNIT_RANGE):
                mean = settings.get("image_mean", IMAGENET.mean)
                deviation = settings.get("image_std", IMAGENET.std)
                normalization = Normalization(tuple(mean), tuple(deviation))
            size = settings.get("size")
            square_size = size.get("height") if isinstance(size, dict) else architecture.square_size
            return replace(architecture, normalization=normalization, square_size=square_size)

    def get_hub_commit(self) -> str:
        return self.weights.get_commit()

    def local_weights(self) -> Path | None:
        return self.weights.local_directory

    def options(self) -> dict[str, Any]:
        return {"size": self.size, "rule": "nms"}

    def identity(self) -> dict[str, Any]:
        identity: dict[str, Any] = {
            "family": self.model_type,
            "revision": self.revision,
            "weights": self.weights.compute_digest(),
            "size": self.size,
        }
        normalization = self.architecture.normalization
        if normalization != IMAGENET:
            identity["colours"] = [normalization.mean, normalization.std]
        if self.architecture.square_size:
            identity["square"] = True
        return identity | selection.describe_rule("nms")

    def load(self, device: torch.device) -> None:
        config = self.weights.read_config()
        if is_published_detr(config):
            network = self.weights.build_network(lambda checkpoint: Detr(checkpoint, config))
        else:
            network = self._load_with_transformers()
            config["id2label"] = network.config.id2label
        heads = (
            (network.class_labels_classifier, network.bbox_predictor) if self.architecture.has_separate_heads else ()
        )
        self.network = self.prepare_for_inference(network, device, *heads)
        labels = sorted((int(column), name) for column, name in config["id2label"].items())
        self.class_names = [name for _, name in labels if name != UNUSED_LABEL]
        self.class_columns = torch.tensor([column for column, name in labels if name != UNUSED_LABEL], device=device)

    def _load_with_transformers(self) -> Any:
        from transformers import AutoModelForObjectDetection
        from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

        network = self.weights.load_network(AutoModelForObjectDetection)
        fold_batch_norms(network, DetrFrozenBatchNorm2d)
        return network

    def prepare(self, image: Image) -> Tensor:
        if self.architecture.square_size:
            return torch.from_numpy(np.array(image.resize((self.size, self.size), Resampling.BILINEAR)))
        return stretch_image(image, self.size, STRIDE)

    def detect(self, inputs: Tensor, sizes: Sequence[tuple[int, int]], count: int) -> list[Anchors]:
        with wrap_errors(
            f"{self.name} returned no queries and boxes at {self.size} px",
            f"Set --size to the size that it was trained at. {ADVICE}",
        ):
            output = self.network(self.normalize_pixels(inputs, self.architecture.normalization))
            centre, size = output.pred_boxes.unflatten(-1, (2, 2)).unbind(-2)
            queries = output.last_hidden_state[:, -centre.shape[1] :]  # YOLOS has patch tokens first
        scores = output.logits.softmax(dim=-1) if self.architecture.uses_softmax else output.logits.sigmoid()
        classes = scores[..., self.class_columns]
        boxes = selection.scale_to_original(convert_to_corners(centre, size), [(0, 0, 1, 1)] * len(sizes), sizes)
        confidence, index = selection.select_by_nms(boxes, classes.amax(dim=-1), count)
        boxes, classes, features = (selection.gather_rows(values, index) for values in (boxes, classes, queries))
        return selection.split_by_image(boxes, confidence, classes, features.float())
