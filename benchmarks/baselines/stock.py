"""The frozen models, called as their libraries document."""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from PIL import Image

from benchmarks.baselines.equations import create_autocast
from benchmarks.inputs.caches import IMAGE_SIZE
from benchmarks.inputs.frozen import FrozenModelSet
from benchmarks.timing import Workload
from svcr import defaults
from svcr.device import DTYPES, Precision
from svcr.extract.detectors.ultralytics_yolos import import_ultralytics
from svcr.extract.optimization import IMAGENET
from svcr.extract.resize import fit_size, round_up_size

DETECTOR_STRIDE = 32
PATCH_SIZE = 14
EXPERT_CLASSES = {"dinov2": transformers.AutoModel, "depth": transformers.AutoModelForDepthEstimation}


class StockModels:
    """A YOLO from ultralytics and experts from transformers, without svcr's optimizations."""

    def __init__(self, models: FrozenModelSet, device: torch.device, precision: Precision) -> None:
        import_ultralytics()
        from ultralytics import YOLO

        self.models, self.device, self.precision = models, device, precision
        self.yolo = YOLO(models.yolo_path)
        self.experts = [
            EXPERT_CLASSES[name].from_pretrained(path, dtype=DTYPES[precision]).to(device)
            for name, path in models.expert_paths.items()
        ]
        self.processor = transformers.BitImageProcessor(
            do_center_crop=False, image_mean=IMAGENET.mean, image_std=IMAGENET.std
        )

    @torch.inference_mode()
    def process_images(self, paths: Sequence[Path]) -> None:
        """Decode each file and run the networks on it, one at a time. Nothing is pooled or written."""
        thread_count = torch.get_num_threads()
        for path in paths:
            image = Image.open(path).convert("RGB")
            with create_autocast(self.precision, self.device):
                (detections,) = self.yolo.predict(
                    image,
                    imgsz=self.models.detector_size,
                    conf=0.001,
                    iou=0.6,
                    max_det=defaults.STORED_ANCHOR_COUNT,
                    device=self.device,
                    verbose=False,
                )
            torch.set_num_threads(thread_count)  # the first `predict` lowers the process's thread count
            detections.boxes.cpu()
            width, height = round_up_size(fit_size(image.size, self.models.expert_size), PATCH_SIZE)
            inputs = self.processor(image, size={"height": height, "width": width}, return_tensors="pt")
            for network in self.experts:
                network(**inputs.to(self.device, DTYPES[self.precision]))[0].cpu()

    def build_batched_forward(self, image_count: int) -> Workload:
        """Return the forward pass that an online trainer adds to each step, on `image_count` decoded images."""

        def generate_pixels(long_side: int, multiple: int) -> torch.Tensor:
            width, height = round_up_size(fit_size(IMAGE_SIZE, long_side), multiple)
            return torch.rand(image_count, 3, height, width, device=self.device)

        detector = self.yolo.model.to(self.device).eval()
        detector_pixels = generate_pixels(self.models.detector_size, DETECTOR_STRIDE)
        expert_pixels = generate_pixels(self.models.expert_size, PATCH_SIZE)

        @torch.inference_mode()
        def run_forward() -> None:
            with create_autocast(self.precision, self.device):
                detector(detector_pixels)
            for network in self.experts:
                network(expert_pixels.to(DTYPES[self.precision]))

        return run_forward
