"""YOLOs built from ultralytics' layers: the current anchor-free format, and YOLOv5's anchor-based format."""

import os
import shutil
import sys
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor, nn

from svcr.errors import SvcrError
from svcr.extract.detectors.family import DetectorSource
from svcr.extract.detectors.selection import convert_to_corners
from svcr.extract.detectors.yolo import HeadOutput, Yolo, compute_cell_corners, reshape_by_cell
from svcr.extract.resize import Letterbox, check_size
from svcr.extract.weights import wrap_errors

PADDING_VALUE = 114

# Segmentation and pose heads predict the same boxes, and their other branches are not run.
AXIS_ALIGNED_HEADS = ("Detect", "v10Detect", "Segment", "Segment26", "Pose", "Pose26")

YOLOV5_BLOCKS = ("Bottleneck", "BottleneckCSP", "C3", "Concat", "Conv", "DWConv", "Focus", "SPP", "SPPF")
TORCH_LAYERS = (
    *(nn.BatchNorm2d, nn.Conv2d, nn.MaxPool2d, nn.Upsample, nn.ZeroPad2d),
    *(nn.Hardswish, nn.Identity, nn.LeakyReLU, nn.ReLU, nn.SiLU),
    *(nn.ModuleList, nn.Sequential),
)


class LayeredYolo(Yolo):
    """A YOLO stored as a list of layers and a head. A layer's `i` is its index, and `f` its inputs' indices."""

    @abstractmethod
    def read_checkpoint(self) -> dict[str, Any]:
        """Unpickle the checkpoint, allowing only known classes."""

    @abstractmethod
    def list_output_layers(self) -> list[nn.Module]:
        """Return the head's layers that output boxes and scores, which stay in fp32."""

    def configure_head(self, head: Any) -> None:
        """Validate the head and select its branch, before fusing drops the other branches."""

    def load(self, device: torch.device) -> None:
        import_ultralytics()
        advice = "Give --detector a valid YOLO detection checkpoint that uses only ultralytics' built-in layers."
        with wrap_errors(f"Can't load {self.source}", advice):
            checkpoint = self.read_checkpoint()
            model = (checkpoint.get("ema") or checkpoint["model"]).float().eval()
            *self.body, self.head = model.model
            self.configure_head(self.head)
            model.fuse(verbose=False)
            self.class_names = [str(model.names[index]) for index in range(len(model.names))]
            self.strides = self.head.stride.int().tolist()
        check_size(self.size, max(self.strides), self.name)
        self.letterbox = Letterbox(self.size, max(self.strides), PADDING_VALUE)
        self.saved_indices: set[int] = set(model.save)
        self.prepare_for_inference(model, device, *self.list_output_layers())

    def compute_head_inputs(self, pixels: Tensor) -> list[Tensor]:
        previous_output = pixels
        outputs: list[Any] = []  # None where no later layer reads it, which frees its memory

        def get_output(index: int) -> Tensor:
            return previous_output if index == -1 else outputs[index]

        for layer in self.body:
            layer_input = get_output(layer.f) if isinstance(layer.f, int) else [get_output(index) for index in layer.f]
            previous_output = layer(layer_input)
            outputs.append(previous_output if layer.i in self.saved_indices else None)
        return [get_output(index) for index in self.head.f]


class UltralyticsYolo(LayeredYolo):
    """An anchor-free YOLO in the ultralytics package's format."""

    family = "ultralytics"
    source_description = "an ultralytics YOLO's name (yolov3u, yolo11n) or the path of its .pt checkpoint"
    release_pattern = r"yolov3(-spp|-tiny)?u|yolov5[nsmlx]6?u|yolo(v8|11|12|26)[nsmlx]|yolov9[tsmce]|yolov10[nsmblx]"
    release_url = "https://github.com/ultralytics/assets/releases/download/v8.4.0"

    @classmethod
    def accepts_checkpoint(cls, source: DetectorSource) -> bool:
        return any(name.startswith("ultralytics.") for name in source.pickled_classes)

    def read_checkpoint(self) -> dict[str, Any]:
        from ultralytics.nn.tasks import torch_safe_load

        # Load a copy: it rewrites some names, such as yolov5n.pt to yolov5nu.pt, and downloads the other file.
        with TemporaryDirectory() as directory:
            copy = shutil.copyfile(self.get_checkpoint_path(), Path(directory, "checkpoint.pt"))
            return torch_safe_load(copy, safe_only=True)[0]

    def configure_head(self, head: Any) -> None:
        head_type = type(head).__name__
        if head_type not in AXIS_ALIGNED_HEADS:
            raise SvcrError(
                f"{self.source} ends in a {head_type} head, which is not supported. "
                "Give --detector a YOLO that detects axis-aligned boxes of fixed classes."
            )
        head.end2end = False  # as in ultralytics' `predict`: the one-to-many branch, unless the file has only the other

    def list_output_layers(self) -> list[nn.Module]:
        return [level[-1] for part in ("box_head", "cls_head") for level in self._get_branch()[part]]

    def _get_branch(self) -> dict[str, Any]:
        return self.head.one2one if self.head.end2end else self.head.one2many

    def run_head(self, level: int, features: Tensor) -> HeadOutput:
        branch = self._get_branch()
        distances = branch["box_head"][level](features).unflatten(1, (4, -1))
        bin_count = distances.shape[2]
        if bin_count > 1:  # a distribution over each side's distance, in cells
            distances = distances.softmax(dim=2) * torch.arange(bin_count, device=distances.device)[:, None, None]
        left_top, right_bottom = reshape_by_cell(distances.sum(dim=2), 1).chunk(2, dim=-1)
        centre = compute_cell_corners(features) + 0.5
        boxes = torch.cat([centre - left_top, centre + right_bottom], dim=-1) * self.strides[level]
        return HeadOutput(boxes, reshape_by_cell(branch["cls_head"][level](features), 1))


class YoloV5Head(nn.Module):
    """Replaces the YOLOv5 repository's `Detect` class when unpickling."""

    m: nn.ModuleList  # a 1x1 convolution for each scale
    anchors: Tensor  # (scales, boxes per cell, 2) prior widths and heights, in cells


class YoloV5(LayeredYolo):
    """An anchor-based YOLO in the YOLOv5 repository's format."""

    family = "yolov5"
    source_description = "an anchor-based YOLOv5's name (yolov5s) or the path of its .pt checkpoint"
    release_pattern = r"yolov5[nsmlx]6?"
    release_url = "https://github.com/ultralytics/yolov5/releases/download/v7.0"
    priors: Tensor  # set by `load`

    @classmethod
    def accepts_checkpoint(cls, source: DetectorSource) -> bool:
        return "models.yolo Detect" in source.pickled_classes

    def read_checkpoint(self) -> dict[str, Any]:
        with torch.serialization.safe_globals([*_list_layer_classes(), *_list_training_record_classes()]):
            return torch.load(self.get_checkpoint_path(), map_location="cpu", weights_only=True)

    def load(self, device: torch.device) -> None:
        super().load(device)
        self.priors = self.priors.to(device)

    def configure_head(self, head: Any) -> None:
        self.priors = head.anchors.clone()  # a copy, since the head's buffer is cast to half precision

    def list_output_layers(self) -> list[nn.Module]:
        return list(self.head.m)

    def run_head(self, level: int, features: Tensor) -> HeadOutput:
        priors = self.priors[level]
        output = reshape_by_cell(self.head.m[level](features), len(priors))
        offset, scale, objectness = output[..., :5].sigmoid().split([2, 2, 1], dim=-1)
        centre = compute_cell_corners(features) + 2 * offset - 0.5
        boxes = convert_to_corners(centre, (2 * scale) ** 2 * priors) * self.strides[level]
        return HeadOutput(boxes, output[..., 5:], objectness[..., 0])


def _list_layer_classes() -> list[Any]:
    """Return the classes that may be unpickled, with ultralytics' blocks under their YOLOv5 names.

    Unpickling skips their constructors, so each keeps the checkpoint's activation and BatchNorm epsilon, which
    differ from the current defaults. The model becomes a `BaseModel`, whose constructor, unlike `DetectionModel`'s,
    takes no YAML that a crafted file could have evaluated.
    """
    from ultralytics.nn import modules, tasks

    return [
        *TORCH_LAYERS,
        *((getattr(modules, block), f"models.common.{block}") for block in YOLOV5_BLOCKS),
        (tasks.BaseModel, "models.yolo.Model"),
        (tasks.BaseModel, "models.yolo.DetectionModel"),
        (YoloV5Head, "models.yolo.Detect"),
    ]


def _list_training_record_classes() -> list[Any]:
    """Return the classes of a fine-tuned checkpoint's scores (NumPy values) and options (paths)."""
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    return [
        *(np.ndarray, np.dtype, np.dtypes.Float32DType, np.dtypes.Float64DType, np.dtypes.Int64DType),
        *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
        *((array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
        *((PurePosixPath, f"{module}.PosixPath") for module in ("pathlib", "pathlib._local")),  # Python 3.13's
        *((PureWindowsPath, f"{module}.WindowsPath") for module in ("pathlib", "pathlib._local")),
    ]


def import_ultralytics() -> None:
    """Import ultralytics offline and undo its global side effects, unless it is already imported.

    Call this before any `from ultralytics import ...`.
    """
    if "ultralytics" in sys.modules:
        return
    original_functions = PIL.Image.open, torch.save
    with (
        TemporaryDirectory() as settings_directory,
        np.printoptions(),
        _override_environment(
            YOLO_OFFLINE="1",  # no network probe, and so no analytics
            YOLO_AUTOINSTALL="0",
            YOLO_VERBOSE="0",  # it logs to stdout, which would corrupt the output of --json
            YOLO_CONFIG_DIR=settings_directory,
            ULTRALYTICS_SAFE_LOAD="1",
            OMP_NUM_THREADS=str(torch.get_num_threads()),  # it sets this to 1 if it is unset
        ),
    ):
        import ultralytics.nn.tasks  # noqa: F401
    PIL.Image.open, torch.save = original_functions
    torch.set_printoptions(profile="default")


@contextmanager
def _override_environment(**variables: str) -> Iterator[None]:
    """Set environment variables, and restore the whole environment on exit."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)
