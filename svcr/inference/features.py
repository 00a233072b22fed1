"""Selecting and loading the cached arrays that a recipe reads.

Arrays are kept on the GPU if they fit, and otherwise in host memory. If they don't fit there either, the large ones
are read from disk for each batch.
"""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil
import torch
from torch import Tensor

from svcr.cache.arrays import DiskRows, ModelArrays
from svcr.cache.schema import COLOUR, VLM, ModelInfo
from svcr.cache.store import Cache, Split, select_model
from svcr.display import format_megabytes
from svcr.errors import SvcrError
from svcr.model.tensors import EXTRAS, Batch, Widths
from svcr.runs.recipe import Recipe

GUIDE_COLUMNS = VLM, "crops"  # batch keys that only the guide reads
MAX_MEMORY_FRACTION = 0.7  # of the available memory
MEMORY_LIMIT_CHECK_BYTES = 1.5e9  # larger arrays are also checked against the process's memory limit
CPU = torch.device("cpu")
log = logging.getLogger(__name__)


class Column(NamedTuple):
    """Identifies one array of one frozen model in a cache."""

    model: str  # its fingerprint
    array: str


Columns = dict[str, Column]  # by batch key


def choose_models(cache: Cache, recipe: Recipe) -> list[ModelArrays]:
    """Return the cached models that `recipe` uses: the detector, the experts, and last any vlm.

    Raises:
        SvcrError: If a model is missing or ambiguous, or the cache has fewer anchors than `recipe.anchors`.
    """
    detector = select_model(cache.list_detectors(), recipe.detector, "detector", "--set detector=NAME")
    if recipe.anchors > detector.info.anchors:
        raise SvcrError(
            f"The recipe requires {recipe.anchors} anchors, but the cache has {detector.info.anchors}. "
            f"Extract with --anchors {recipe.anchors}, or use --set anchors={detector.info.anchors}."
        )
    cached_experts = cache.list_experts(detector)
    vlms = [expert for expert in cached_experts if expert.info.phrases]
    vision_experts = [expert for expert in cached_experts if not expert.info.phrases]
    if recipe.experts is None:
        expert_names = sorted({expert.info.name for expert in cached_experts if not expert.info.is_cue})
    else:
        expert_names = list(recipe.experts)
    if recipe.uses_colours():
        expert_names.append(COLOUR)
    if vlms and VLM in expert_names:
        raise SvcrError(
            "experts cannot include vlm, because only the guide reads it. Use --recipe guided, or --set guide=true."
        )
    experts = [select_model(vision_experts, name, "expert", "--set experts=NAME,NAME") for name in expert_names]
    if recipe.guide and not vlms:
        raise SvcrError(f"The guide needs the vlm expert, which {cache.root} lacks. Run `svcr extract --expert vlm`.")
    if recipe.guide:
        experts.append(select_model(vlms, recipe.vlm, "vlm", "--set vlm=FINGERPRINT"))
    return list(dict.fromkeys([detector, *experts]))


def pin_models(recipe: Recipe, cache: Cache) -> Recipe:
    """Return `recipe` with its models named by fingerprint, so that adding a model to `cache` does not affect it."""
    detector, *experts = (model.info for model in choose_models(cache, recipe))
    expert_fingerprints = [model.fingerprint for model in experts if not model.is_cue]
    vlm_fingerprint = experts[-1].fingerprint if recipe.guide else None
    return recipe.model_copy(
        update={"detector": detector.fingerprint, "experts": expert_fingerprints, "vlm": vlm_fingerprint}
    )


def select_columns(models: Sequence[ModelInfo], recipe: Recipe) -> Columns:
    """Return the arrays of `models` that `recipe` reads, by batch key. The first model is the detector."""
    columns = {name: Column(models[0].fingerprint, name) for name in ("boxes", "mask", "confidence")}
    if recipe.class_cue or recipe.peer_cue or recipe.practice or recipe.guide:
        columns["classes"] = Column(models[0].fingerprint, "classes")
    for index, model in enumerate(models):
        columns[model.name if model.is_cue else f"features.{index}"] = Column(model.fingerprint, "features")
        if model.phrases and "crops" in model.arrays:
            columns["crops"] = Column(model.fingerprint, "crops")
        if "depth" in model.arrays and recipe.position_code:
            columns["depth"] = Column(model.fingerprint, "depth")
    return columns


def get_feature_widths(models: Sequence[ModelInfo], recipe: Recipe) -> Widths:
    """Return the number of values per anchor in each of the trained model's inputs."""
    array_specs = {model.fingerprint: model.arrays for model in models}
    widths = {
        name: prod(array_specs[column.model][column.array].shape[1:])
        for name, column in select_columns(models, recipe).items()
    }
    return Widths(
        features=[width for name, width in widths.items() if name.startswith("features.")],
        extras={name: widths[name] for name in EXTRAS if name in widths},
    )


def concatenate_splits(splits: Sequence[Split]) -> pd.DataFrame:
    """Concatenate the splits' tables, add a `split` column, and renumber `ref` to be unique across splits."""
    sentences = pd.concat([split.table.assign(split=split.info.name) for split in splits], ignore_index=True)
    return sentences.assign(ref=sentences.groupby(["split", "ref"]).ngroup())


class LoadedArrays:
    """The arrays of all `column_sets`, for the images of the table `sentences`. Several runs can share them.

    Attributes:
        images: The digest of each distinct image, in the order of the arrays' rows.
        image_indices: For each sentence, its image's index into `images`.
        arrays: Each column's (images, anchor_count, ...) tensor, or a reader of its rows on disk.
        image_sizes: (images, 2) widths and heights in pixels.
        is_streamed: Whether the large arrays stay on disk.
        storage_device: The device that stores the tensors.
    """

    def __init__(
        self, cache: Cache, column_sets: Iterable[Columns], anchor_count: int, sentences: pd.DataFrame
    ) -> None:
        self.image_indices, images = pd.factorize(sentences["image"])
        self.images: list[str] = images.tolist()
        batch_keys = {column: key for columns in column_sets for key, column in columns.items()}
        models = {column.model: cache.get_model(column.model) for column in batch_keys}  # the detector is first
        rows_by_model = dict(zip(models, cache.require_rows(list(models.values()), self.images), strict=True))

        specs = [models[column.model].info.arrays[column.array] for column in batch_keys]
        bytes_per_anchor = sum(prod(spec.shape[1:]) * np.dtype(spec.dtype).itemsize for spec in specs)
        total_bytes = len(images) * anchor_count * bytes_per_anchor
        self.is_streamed = not _fits_in_memory(total_bytes)
        if self.is_streamed:
            log.info("The features (%s) don't fit in memory, so they are read from disk", format_megabytes(total_bytes))

        def load_column(column: Column) -> Tensor | DiskRows:
            model, rows = models[column.model], rows_by_model[column.model]
            if self.is_streamed and batch_keys[column].startswith(("features.", *GUIDE_COLUMNS)):
                return DiskRows(model, column.array, rows, anchor_count)
            return torch.from_numpy(model.read_rows(column.array, rows, anchor_count))

        self.arrays = {column: load_column(column) for column in batch_keys}
        self.image_sizes = torch.tensor(sentences.drop_duplicates("image")[["width", "height"]].to_numpy(np.float32))
        self.storage_device = CPU

    def move_to_device(self, device: torch.device) -> None:
        """Move all tensors to `device`. None moves if it runs out of memory, or if the arrays are streamed."""
        if self.is_streamed or device == self.storage_device:
            return
        try:
            moved = {column: array.to(device) for column, array in self.arrays.items() if isinstance(array, Tensor)}
            self.image_sizes = self.image_sizes.to(device)
        except torch.OutOfMemoryError:
            log.info("The features don't fit on the GPU, so they stay in the host's memory")
        else:
            self.arrays.update(moved)
            self.storage_device = device
        torch.cuda.empty_cache()


@dataclass
class Features:
    """One recipe's view of `LoadedArrays`: its `columns`, limited to each image's first `anchor_count` anchors."""

    loaded_arrays: LoadedArrays
    columns: Columns
    anchor_count: int
    device: torch.device  # of the returned batches

    @property
    def image_indices(self) -> np.ndarray:
        """For each sentence, the index of its image."""
        return self.loaded_arrays.image_indices

    def get_array(self, name: str) -> np.ndarray:
        """Return a column that is never streamed, such as "boxes", or the image sizes for "size"."""
        if name == "size":
            return self.loaded_arrays.image_sizes.cpu().numpy()
        tensor = self.loaded_arrays.arrays[self.columns[name]]
        assert isinstance(tensor, Tensor)
        return tensor[:, : self.anchor_count].cpu().numpy()

    def gather_batch(self, image_indices: Tensor) -> Batch:
        """Return the batch for (B,) `image_indices`, which must be on the arrays' `storage_device`."""
        batch = {"size": self.loaded_arrays.image_sizes.index_select(0, image_indices)}
        for name, column in self.columns.items():
            array = self.loaded_arrays.arrays[column]
            if isinstance(array, DiskRows):
                batch[name] = torch.from_numpy(array.read_rows(image_indices.numpy())[:, : self.anchor_count])
            else:
                batch[name] = array[:, : self.anchor_count].index_select(0, image_indices)
        return {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}

    def iterate_batches(self, index_batches: Iterable[Tensor]) -> Iterator[Batch]:
        """Yield the batch for each tensor of image indices. Streamed arrays are prefetched one batch ahead."""
        if not self.loaded_arrays.is_streamed:
            yield from map(self.gather_batch, index_batches)
            return
        with ThreadPoolExecutor(1) as executor:
            pending = []
            for image_indices in index_batches:
                pending.append(executor.submit(self.gather_batch, image_indices))
                if len(pending) == 2:
                    yield pending.pop(0).result()
            yield from (future.result() for future in pending)


def _fits_in_memory(byte_count: int) -> bool:
    """Return whether `byte_count` is within SVCR_MEMORY_GB or, if that is unset, the available memory."""
    if limit_gb := os.environ.get("SVCR_MEMORY_GB"):
        try:
            return byte_count <= float(limit_gb) * 1e9
        except ValueError:
            raise SvcrError(f"SVCR_MEMORY_GB must be a number, not {limit_gb!r}.") from None
    available_bytes = psutil.virtual_memory().available
    if byte_count > MEMORY_LIMIT_CHECK_BYTES:
        from distributed.system import memory_limit  # reads container and SLURM limits, but is slow to import

        available_bytes = min(available_bytes, memory_limit() - psutil.Process().memory_info().rss)
    return byte_count <= MAX_MEMORY_FRACTION * available_bytes
