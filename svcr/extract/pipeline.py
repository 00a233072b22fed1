"""Running loaded models on images to produce cache rows. Extraction and prediction both use it."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from svcr.errors import SvcrError, format_list
from svcr.extract.frozen import Anchors, Detector, Expert, FrozenModel
from svcr.extract.optimization import BuiltinNetwork
from svcr.extract.views import build_views, merge_views, prepare_views
from svcr.plugins import is_user_defined

Rows = dict[str, np.ndarray]  # arrays of shape (images, anchors, ...), by name
PreparedImage = tuple[tuple[int, int], list[Tensor]]  # the original (width, height), and each model's input

GPU_BATCH_SIZE = 64
MAX_THREADS = 16  # more would only contend for the GIL
_gpu_lock = threading.Lock()
log = logging.getLogger(__name__)


class Pipeline:
    """Runs a loaded detector and loaded experts.

    Args:
        detector: None to run only the experts, on boxes that are passed to `run`.
        experts: The experts, in the order of their results.
        anchor_count: The number of anchors in each image's row, including padding.
        device: The device that the models were loaded on.
        batch_size: Images in a forward pass. It is halved whenever the GPU runs out of memory.
    """

    def __init__(
        self,
        detector: Detector | None,
        experts: Sequence[Expert],
        anchor_count: int,
        device: torch.device,
        batch_size: int | None = None,
    ) -> None:
        self.detector = detector
        self.experts = experts
        self.anchor_count = anchor_count
        self.device = device
        self.batch_size = batch_size or (1 if device.type == "cpu" else GPU_BATCH_SIZE)
        self._device_lock = nullcontext() if device.type == "cpu" else _gpu_lock
        self._core_count = torch.get_num_threads()  # read once, because `run` changes it for new threads

    def run[Source](
        self, sources: Sequence[Source], decode: Callable[[Source], Image], boxes: np.ndarray | None = None
    ) -> list[Rows]:
        """Run the models on each of `sources`.

        Args:
            sources: An item for each image, such as its path.
            decode: Converts an item to an RGB image. It is called from several threads.
            boxes: (images, anchors, 4) x1, y1, x2, y2 in pixels. Required if there is no detector.

        Returns:
            The rows of the detector, if there is one, and then of each expert.
        """

        def prepare_image(source: Source) -> PreparedImage:
            image = decode(source)
            detector_inputs = [prepare_views(self.detector, image)] if self.detector else []
            return image.size, detector_inputs + [expert.prepare(image) for expert in self.experts]

        def process_image(index: int) -> list[Rows]:
            return self._run_models([prepare_image(sources[index])], None if boxes is None else boxes[index, None])

        if len(sources) == 1:
            return process_image(0)
        thread_count = min(self._core_count, MAX_THREADS)
        cores_per_thread = self._core_count // thread_count
        pool = ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(cores_per_thread,))
        try:
            if self.batch_size > 1:
                return self._run_models(list(pool.map(prepare_image, sources)), boxes)
            # One image per core is faster than parallel operators, and makes rounding independent of the batch.
            image_results = list(pool.map(process_image, range(len(sources))))
            return [_concatenate_rows(model_rows) for model_rows in zip(*image_results, strict=True)]
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(self._core_count)

    @torch.inference_mode()
    def _run_models(self, images: list[PreparedImage], boxes: np.ndarray | None) -> list[Rows]:
        sizes = [size for size, _ in images]
        model_inputs = iter(zip(*(tensors for _, tensors in images), strict=True))
        results = []
        if self.detector:
            results.append(self._run_detector(self.detector, next(model_inputs), sizes))
            boxes = results[0]["boxes"]
        assert boxes is not None
        relative_boxes = torch.tensor(boxes) / torch.tensor(sizes).repeat(1, 2)[:, None]
        return results + [self._run_expert(expert, next(model_inputs), relative_boxes) for expert in self.experts]

    def _run_detector(self, detector: Detector, inputs: Sequence[Tensor], sizes: list[tuple[int, int]]) -> Rows:
        def detect_batch(batch: Tensor, indices: list[int]) -> dict[str, Tensor]:
            pass_count = len(build_views(detector))
            input_sizes = [sizes[index] for index in indices for _ in range(pass_count)]
            detections = detector.detect(batch.flatten(0, 1), input_sizes, self.anchor_count)
            if is_user_defined(type(detector)):
                _validate_detections(detector, detections, input_sizes)
            if pass_count > 1:
                detections = [
                    merge_views(detections[start : start + pass_count], input_sizes[start], self.anchor_count)
                    for start in range(0, len(detections), pass_count)
                ]
            return _stack_anchors(detections, self.anchor_count)

        return self._run_in_batches(detector, detect_batch, inputs)

    def _run_expert(self, expert: Expert, inputs: Sequence[Tensor], relative_boxes: Tensor) -> Rows:
        def describe_batch(batch: Tensor, indices: list[int]) -> dict[str, Tensor]:
            boxes = relative_boxes[indices].to(self.device)
            arrays = expert.describe(batch, boxes)
            if "features" not in arrays or any(array.shape[:2] != boxes.shape[:2] for array in arrays.values()):
                raise SvcrError(f"{expert.name} must return `features`, and a row for each image and anchor.")
            arrays = {name: array.to(torch.float16, copy=True) for name, array in arrays.items()}
            for array in arrays.values():
                array[~boxes.any(-1)] = 0
            return arrays

        return self._run_in_batches(expert, describe_batch, inputs)

    def _run_in_batches(
        self,
        model: FrozenModel,
        forward: Callable[[Tensor, list[int]], dict[str, Tensor]],
        inputs: Sequence[Tensor],
    ) -> Rows:
        """Call `forward(batch, indices)` on batches of equal shape, so that no input is padded to fit another."""
        indices_by_shape = defaultdict(list)
        for index, tensor in enumerate(inputs):
            indices_by_shape[tensor.shape].append(index)
        batch_rows, order = [], []
        for pending in indices_by_shape.values():
            while pending:
                indices = pending[: self.batch_size]
                batch = torch.stack([inputs[index] for index in indices])
                try:
                    with self._device_lock:
                        arrays = forward(batch.to(self.device), indices)
                except torch.OutOfMemoryError:
                    if len(indices) == 1:
                        raise build_out_of_memory_error(model) from None
                    self.batch_size = min(self.batch_size, len(indices) // 2)
                    log.info("Out of GPU memory: lowering the batch size to %d", self.batch_size)
                    continue
                if not all(array.isfinite().all() for array in arrays.values()):
                    raise _build_non_finite_error(model)
                batch_rows.append({name: array.cpu().numpy() for name, array in arrays.items()})
                order += indices
                pending = pending[len(indices) :]
        return {name: array[np.argsort(order)] for name, array in _concatenate_rows(batch_rows).items()}


def build_out_of_memory_error(model: FrozenModel) -> SvcrError:
    """Return the error for a model that runs out of GPU memory even without batching."""
    return SvcrError(f"{model.name} does not fit in the free GPU memory. Free some, or use --device cpu.")


def _validate_detections(detector: Detector, detections: list[Anchors], sizes: list[tuple[int, int]]) -> None:
    if len(detections) != len(sizes) or not hasattr(detector, "class_names"):
        raise SvcrError(f"{detector.name} must set class_names in `load`, and return Anchors for each image.")
    for anchors, size in zip(detections, sizes, strict=True):
        if violations := anchors.list_violations(size, len(detector.class_names)):
            raise SvcrError(f"{detector.name} gave anchors that are invalid:\n{format_list(violations)}")


def _build_non_finite_error(model: FrozenModel) -> SvcrError:
    if isinstance(model, BuiltinNetwork) and model.precision == "fp16":
        return SvcrError(
            f"{model.name} returned NaN or infinity in fp16, whose range is small. Extract with --precision fp32."
        )
    return SvcrError(f"{model.name} returned values that are NaN, or too large to store as fp16. Check its weights.")


def _stack_anchors(detections: list[Anchors], count: int) -> dict[str, Tensor]:
    """Return (images, count, ...) arrays, padded with zeros. `mask` is false for the padding."""

    def stack_padded(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
        rows = tensors[0].new_zeros((len(tensors), count, *tensors[0].shape[1:]), dtype=dtype)
        for row, tensor in zip(rows, tensors, strict=True):
            row[: len(tensor)] = tensor[:count]
        return rows

    boxes = stack_padded([anchors.boxes for anchors in detections], torch.float32)
    return {
        "boxes": boxes,
        "mask": boxes.any(-1),
        "confidence": stack_padded([anchors.confidence for anchors in detections], torch.float32),
        "classes": stack_padded([anchors.classes for anchors in detections], torch.float16),
        "features": stack_padded([anchors.features for anchors in detections], torch.float16),
    }


def _concatenate_rows(parts: Sequence[Rows]) -> Rows:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
