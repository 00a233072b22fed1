"""The base of all YOLOs: a letterboxed input, and boxes predicted by the cells of a few feature maps."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import grid_sample

from svcr.errors import SvcrError
from svcr.extract.detectors import selection
from svcr.extract.detectors.family import DetectorFamily, DetectorSource
from svcr.extract.detectors.selection import AnchorRule
from svcr.extract.frozen import Anchors
from svcr.extract.optimization import UNIT_RANGE, BuiltinNetwork
from svcr.extract.resize import DEFAULT_DETECTOR_SIZE, Letterbox, check_size
from svcr.extract.weights import download_checkpoint, hash_files

GRID_STRIDE = 32


@dataclass
class HeadOutput:
    """The decoded output of one detection head. Cells are in row-major order."""

    boxes: Tensor  # (images, cells, boxes per cell, 4) x1, y1, x2, y2 in input pixels, fp32
    class_logits: Tensor  # (images, cells, boxes per cell, classes) fp32
    objectness: Tensor | None = None  # (images, cells, boxes per cell) 0..1; anchor-free heads have none

    def compute_confidence(self) -> Tensor:
        """Return (images, cells, boxes per cell): the best class probability, times any objectness."""
        best_class = self.class_logits.amax(dim=-1).sigmoid()
        return best_class if self.objectness is None else self.objectness * best_class


def compute_cell_corners(features: Tensor) -> Tensor:
    """Return (cells, 1, 2): the column and row of each cell of `features` (..., rows, columns)."""
    rows, columns = (torch.arange(count, device=features.device, dtype=torch.float32) for count in features.shape[-2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1).view(-1, 1, 2)


def reshape_by_cell(output: Tensor, boxes_per_cell: int) -> Tensor:
    """Reshape (images, boxes_per_cell x values, rows, columns) to (images, cells, boxes_per_cell, values)."""
    return output.permute(0, 2, 3, 1).flatten(1, 2).unflatten(-1, (boxes_per_cell, -1))


class Yolo(DetectorFamily, BuiltinNetwork):
    """A YOLO detector. A subclass loads one checkpoint format and decodes its heads."""

    family: str  # part of `identity()`
    release_pattern: str | None = None  # a regular expression for the names of its published checkpoints
    release_url: str  # of the directory that serves them
    revision = 1  # increment it when a code change alters the output
    normalization = UNIT_RANGE
    letterbox: Letterbox  # set by `load`
    strides: list[int]  # of the heads, finest first; set by `load`

    def __init__(self, source: DetectorSource, size: int | None, rule: AnchorRule) -> None:
        self.source = source.text
        self.name = Path(source.text).stem
        self.size = DEFAULT_DETECTOR_SIZE if size is None else size
        self.rule = rule
        self.path = source.path.absolute() if source.is_file else None
        self.url = None if source.is_file else f"{self.release_url}/{source.release_name}.pt"
        check_size(self.size, GRID_STRIDE, self.name)

    @classmethod
    def accepts_source(cls, source: DetectorSource) -> bool:
        """Accept a checkpoint file of this family's format, or the name of one of its releases."""
        if source.release_name is None:
            return cls.accepts_checkpoint(source)
        return cls.release_pattern is not None and re.fullmatch(cls.release_pattern, source.release_name) is not None

    @classmethod
    @abstractmethod
    def accepts_checkpoint(cls, source: DetectorSource) -> bool:
        """Return whether the existing file `source.path` has this family's format."""

    @abstractmethod
    def compute_head_inputs(self, pixels: Tensor) -> list[Tensor]:
        """Return each head's input (images, channels, rows, columns), finest first."""

    @abstractmethod
    def run_head(self, level: int, features: Tensor) -> HeadOutput:
        """Run the head at index `level` on its input `features`, and decode its boxes."""

    def get_checkpoint_path(self) -> Path:
        """Return the checkpoint's path, downloading a release if necessary."""
        return self.path or download_checkpoint(str(self.url))

    def local_weights(self) -> Path | None:
        return self.path

    def options(self) -> dict[str, Any]:
        return {"size": self.size, "rule": self.rule}

    def identity(self) -> dict[str, Any]:
        return {
            "family": self.family,
            "revision": self.revision,
            "weights": hash_files([self.get_checkpoint_path()]),
            "size": self.size,
            **selection.describe_rule(self.rule),
        }

    def prepare(self, image: Image) -> Tensor:
        return self.letterbox(image)

    def detect(self, inputs: Tensor, sizes: Sequence[tuple[int, int]], count: int) -> list[Anchors]:
        feature_maps = self.compute_head_inputs(self.normalize_pixels(inputs, self.normalization))
        levels = range(len(feature_maps)) if self.rule == "nms" else [self._get_grid_level()]
        heads = [self.run_head(level, feature_maps[level]) for level in levels]
        windows = [self.letterbox.compute_window(size) for size in sizes]
        boxes = selection.scale_to_original(_concatenate_heads(head.boxes for head in heads), windows, sizes)

        if self.rule == "nms":
            confidence, index = selection.select_by_nms(
                boxes, _concatenate_heads(head.compute_confidence() for head in heads), count
            )
        else:
            (head,) = heads
            objectness = head.compute_confidence() if head.objectness is None else head.objectness
            confidence, index = selection.select_best_cells(boxes, objectness, count)

        classes = selection.gather_rows(_concatenate_heads(head.class_logits for head in heads), index).sigmoid()
        cell_index = index // heads[0].boxes.shape[2]
        locations = torch.cat([_compute_cell_centres(feature_maps[level]) for level in levels])[cell_index]
        features = torch.cat([_sample_features(feature_map, locations) for feature_map in feature_maps], dim=-1)
        return selection.split_by_image(selection.gather_rows(boxes, index), confidence, classes, features)

    def _get_grid_level(self) -> int:
        if GRID_STRIDE not in self.strides:
            raise SvcrError(f"The grid rule needs a head of stride {GRID_STRIDE}, which {self.name} lacks. Use nms.")
        return self.strides.index(GRID_STRIDE)


def _concatenate_heads(head_values: Iterable[Tensor]) -> Tensor:
    return torch.cat([values.flatten(1, 2) for values in head_values], dim=1)


def _compute_cell_centres(features: Tensor) -> Tensor:
    """Return (cells, 2): x and y, from -1 to 1 across the input."""
    rows, columns = features.shape[-2:]
    x, y = (compute_cell_corners(features) + 0.5).unbind(-1)
    return torch.cat([x / columns, y / rows], dim=-1) * 2 - 1


def _sample_features(features: Tensor, locations: Tensor) -> Tensor:
    """Return (images, anchors, channels) by bilinear sampling, which is exact at the predicting cell's scale."""
    sampled = grid_sample(features.float(), locations[:, None], padding_mode="border", align_corners=False)
    return sampled[:, :, 0].transpose(1, 2)
