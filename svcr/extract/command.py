"""`svcr extract`: find what a cache lacks, compute only that, and store it."""

import functools
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from svcr import defaults
from svcr.cache.health import RecoveredCache
from svcr.cache.info import compute_ceilings
from svcr.cache.schema import COLOUR, ROWS_PER_CHUNK, Sources
from svcr.cache.store import IMAGE_INDEX_FILE, Cache
from svcr.cache.writer import CacheWriter, open_cache_writer
from svcr.cluster import Cluster
from svcr.data.annotations import DataDirectory
from svcr.data.boxes import check_box_options
from svcr.data.image_inspection import attach_images, inspect_images
from svcr.data.sentences import Annotations
from svcr.data.splits import SplitName
from svcr.device import Precision, check_precision, parse_device
from svcr.display import format_megabytes, format_table
from svcr.errors import SvcrError, format_count
from svcr.extract.choice import PluginModels, build_frozen_models, drop_none_values, restore_cached_models
from svcr.extract.experts.builtin import BuiltinExpert
from svcr.extract.frozen import Detector, Expert, FrozenModel
from svcr.extract.phrase_plan import embed_phrases
from svcr.extract.plan import ExtractionPlan, ResultWriter
from svcr.extract.registry import select_expert_options
from svcr.extract.task import release_models, run_task
from svcr.files import hash_file, write_with_checksum
from svcr.plugins import Plugin, load_plugins
from svcr.progress import report_progress

MAX_ANCHORS = 1000
GPU_IMAGES_PER_TASK = 4 * ROWS_PER_CHUNK


@dataclass
class SplitSummary:
    """The counts for one extracted split."""

    split: str
    images: int
    sentences: int
    left_out: int  # sentences dropped because they or their images are unusable
    ceiling: float | None  # the best accuracy that the stored anchors allow, in percent; None without ground truth


@dataclass
class Extraction:
    """The printable result of `extract_features`."""

    cache: Path
    models: list[str]  # their labels, the detector first
    anchors: int  # per image
    images: int
    computed: int  # images on which at least one model ran
    phrases: int  # newly embedded by a text tower
    seconds: float
    size: int  # of the cache, in bytes
    splits: list[SplitSummary]

    def __str__(self) -> str:
        rate = f", {self.computed / self.seconds:,.2f} images/s" if self.computed else ""
        phrases = f" Embedded {self.phrases:,} phrases." if self.phrases else ""
        rows = [
            {
                "split": split.split,
                "images": split.images,
                "sentences": split.sentences,
                "left out": split.left_out,
                f"ceiling at K={self.anchors}": split.ceiling,
            }
            for split in self.splits
        ]
        return (
            f"Extracted {format_count(self.computed, 'image')} and reused {self.images - self.computed:,} "
            f"in {self.seconds:.1f} s{rate}.{phrases}\n"
            f"{self.cache} ({format_megabytes(self.size)}): {', '.join(self.models)}\n\n{format_table(rows)}"
        )


def _summarize_extraction(cache: Cache, plan: ExtractionPlan, phrase_count: int, seconds: float) -> Extraction:
    models = [cache.get_model(info.fingerprint) for info in plan.infos]
    splits = []
    for name in plan.splits:
        split = cache.read_split(str(name))
        ceilings = compute_ceilings(models[0], split)
        splits.append(
            SplitSummary(
                split=str(name),
                images=split.table["image"].nunique(),
                sentences=len(split.table),
                left_out=split.info.left_out,
                ceiling=None if ceilings is None else float(ceilings[-1]),
            )
        )
    return Extraction(
        cache=cache.root,
        models=[model.info.label for model in models],
        anchors=models[0].info.anchors,
        images=len(plan.images),
        computed=plan.missing_image_count,
        phrases=phrase_count,
        seconds=seconds,
        size=cache.compute_size(),
        splits=splits,
    )


def extract_features(
    splits: str | Sequence[str],
    *,
    data: str | Path = defaults.DATA_DIRECTORY,
    cache: str | Path = defaults.CACHE_DIRECTORY,
    detector: str | Path | Detector | None = None,
    experts: str | Sequence[str | Expert] | None = None,
    anchors: int | None = None,
    anchor_rule: str | None = None,
    size: int | None = None,
    views: int | None = None,
    expert_size: int | None = None,
    crops: int | None = None,
    box_format: str | None = None,
    box_unit: str | None = None,
    skip_bad_images: bool = False,
    plugins: Plugin | Sequence[Plugin] = (),
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Extraction:
    """Run frozen models over the images of `splits`, and store in `cache` the rows that it lacks.

    If `detector` is None and the cache already has one, the cache's detector, experts and anchor count are the
    defaults.

    Args:
        splits: One or more names of the form DATASET/SPLIT.
        data: The directory that contains the datasets.
        cache: The cache's directory, which is created if necessary.
        detector: A release name, a checkpoint's path, a hub name, a model directory, or an instance.
        experts: Each is "NAME", "NAME=MODEL", "none" or an instance. The default is DINOv2 and Depth Anything.
        anchors: The number of anchors to store for each image, from 2 to 1000.
        anchor_rule: "nms" or "grid".
        size: The long side of the detector's input, in pixels.
        views: How many views of each image the detector merges, from 1 to 4.
        expert_size: The long side of the experts' input, in pixels.
        crops: How many anchors of each image the `vlm` expert also embeds as crops.
        box_format: "xyxy", "xywh" or "cxcywh", for tables whose box format is ambiguous.
        box_unit: "pixel", "fraction", "percent" or "thousandth", for tables whose box unit is ambiguous.
        skip_bad_images: Whether to drop the sentences of unreadable images, instead of raising SvcrError.
        plugins: Python files, modules, classes or instances that supply detectors and experts by name.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "auto", "fp32", "bf16" or "fp16".
        batch_size: Images in a forward pass. The default is 1 on a CPU and 64 on a GPU.
        workers: The number of local Dask worker processes to start.
        scheduler: The address of a running Dask scheduler.

    Raises:
        SvcrError: An option, an annotation file, an image or a model is invalid.
    """
    start_time = time.perf_counter()
    cluster = Cluster(workers, scheduler, device)
    check_precision(precision)
    if anchors is not None and not 2 <= anchors <= MAX_ANCHORS:
        raise SvcrError(f"--anchors must be between 2 and {MAX_ANCHORS}, not {anchors}.")
    if batch_size is not None and batch_size < 1:
        raise SvcrError(f"--batch-size must be at least 1, not {batch_size}.")
    split_names = SplitName.parse_all(splits)
    if not split_names:
        raise SvcrError("Name at least one split, such as --split refcoco/val.")
    plugin_models = PluginModels(load_plugins(plugins))
    check_box_options(box_format, box_unit)
    annotations, sources = _read_annotations(Path(data), split_names, Path(cache), box_format, box_unit)
    detector_options = drop_none_values(size=size, rule=anchor_rule, views=views)
    expert_options = drop_none_values(size=expert_size, crops=crops)
    # A split that is added to a cache is usable only with the same models as its other splits.
    cached = None
    if detector is None and any(Path(cache).glob("models/*")):
        with open_cache_writer(cache) as store:  # opening a writer repairs the models' metadata
            cached = restore_cached_models(store, plugin_models, experts is None, detector_options, expert_options)
    if cached:
        models = build_frozen_models(cached.detector, experts or [], {}, expert_options, plugin_models)
        models[1:1] = cached.experts
        anchors = anchors or cached.anchor_count
    else:
        models = build_frozen_models(detector, experts, detector_options, expert_options, plugin_models)
    _check_expert_options(models[1:], expert_options)

    with open_cache_writer(cache) as store:
        anchors = anchors or defaults.STORED_ANCHOR_COUNT
        plan, phrase_count = fill_cache(
            store, models, anchors, annotations, cluster, precision, skip_bad_images, sources, batch_size
        )
        return _summarize_extraction(store, plan, phrase_count, time.perf_counter() - start_time)


def fill_cache(
    store: CacheWriter,
    models: Sequence[FrozenModel],
    anchor_count: int,
    annotations: dict[SplitName, Annotations],
    cluster: Cluster,
    precision: str,
    skip_bad_images: bool,
    sources: dict[SplitName, Sources] | None = None,
    batch_size: int | None = None,
    preferred_precisions: dict[str, Precision] | None = None,
) -> tuple[ExtractionPlan, int]:
    """Compute and store the rows that `store` lacks for the images and phrases of `annotations`.

    Args:
        store: The open cache.
        models: The detector, then the experts, all unloaded.
        anchor_count: The number of anchors stored for each image.
        annotations: Each split's sentences and image paths.
        cluster: Where the tasks run.
        precision: "auto", "fp32", "bf16" or "fp16".
        skip_bad_images: Whether to drop the sentences of unreadable images, instead of raising SvcrError.
        sources: The files that each split was read from. A split without an entry is not stored as a split.
        batch_size: Images in a forward pass, or None for the device's default.
        preferred_precisions: The precision that "auto" selects for a model that is not yet cached, by fingerprint.

    Returns:
        The executed plan, and the number of newly embedded phrases.
    """
    splits = _identify_images(store, annotations, skip_bad_images)
    plan = ExtractionPlan(store, models, anchor_count, precision, splits, sources or {})
    plan.stored_precisions = (preferred_precisions or {}) | plan.stored_precisions
    plan.repair_and_locate_rows()
    writer = ResultWriter(store, plan)
    if plan.missing_image_count:
        on_gpu = parse_device(cluster.device).type == "cuda"
        tasks = plan.generate_tasks(GPU_IMAGES_PER_TASK if on_gpu else ROWS_PER_CHUNK, cluster.task_device, batch_size)
        # On a GPU, a second worker thread decodes while the first computes and this thread writes.
        results = cluster.run(run_task, tasks, threads_per_worker=2 if on_gpu else 1, cleanup=release_models)
        with closing(results), report_progress("Extracting", plan.missing_image_count, "image") as advance:
            for result in results:
                writer.write_result(result)
                advance(len(result.images))
    writer.finalize_cache()
    return plan, embed_phrases(store, plan, cluster)


def _check_expert_options(experts: Sequence[FrozenModel], options: dict[str, Any]) -> None:
    """Raise SvcrError for an option that none of the `experts` accepts."""
    accepts_crops = any(isinstance(expert, BuiltinExpert) and "crops" in expert.option_names for expert in experts)
    if "crops" in options and not accepts_crops:
        raise SvcrError("--crops is for the vlm expert. Add --expert vlm.")
    names = [expert.name for expert in experts if expert.name != COLOUR]
    if options.get("size") and names and not any("size" in select_expert_options(name, options) for name in names):
        raise SvcrError(f"The input size of {' and '.join(names)} is fixed. Omit --expert-size.")


def _read_annotations(
    data: Path, split_names: Sequence[SplitName], cache: Path, box_format: str | None, box_unit: str | None
) -> tuple[dict[SplitName, Annotations], dict[SplitName, Sources]]:
    """Return each split's annotations and source files.

    A cached split's `box_format` and `box_unit` apply until its files change, so that a repair reads the same boxes.
    """
    data_directory = DataDirectory(data)
    store = RecoveredCache(cache)
    annotations, sources = {}, {}
    hash_file_once = functools.cache(hash_file)  # splits share files, such as a large instances.json
    for name in split_names:
        split_sources = Sources(cache=str(cache.resolve()), files={}, box_format=box_format, box_unit=box_unit)
        with suppress(SvcrError, OSError):  # the split isn't cached, or its file can't be read
            previous = store.read_split(str(name)).sources
            if previous and (previous.box_format or previous.box_unit) and not (box_format or box_unit):
                digests = [hash_file_once(path) for path in data_directory.list_table_files(name)]
                if digests == list(previous.files.values()):
                    split_sources = previous.model_copy(update={"cache": split_sources.cache})
        annotations[name] = data_directory.read(name, split_sources.box_format, split_sources.box_unit)
        split_sources.files = {str(path): hash_file_once(path) for path in annotations[name].files}
        sources[name] = split_sources
    return annotations, sources


def _identify_images(
    store: CacheWriter, annotations: dict[SplitName, Annotations], skip_bad_images: bool
) -> dict[SplitName, Annotations]:
    """Add each image's digest and size to `annotations`, reading only the files that changed since the last call."""
    known_files = store.read_image_index()
    paths = pd.concat([split.table["path"] for split in annotations.values()]).unique().tolist()
    files, errors = inspect_images(paths, known_files)
    if any(known_files.get(path) != file for path, file in files.items()):
        write_with_checksum(store.root / IMAGE_INDEX_FILE, known_files | files)
    return attach_images(annotations, files, errors, skip_bad_images)
