"""Caches of random features at the paper's widths, written by svcr's cache writer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.context import BenchmarkContext
from benchmarks.inputs.linking import link_first_chunk
from benchmarks.inputs.sentences import REFCOCO_MEAN_WORDS, REFCOCOG_MEAN_WORDS, generate_sentences
from svcr import colours, defaults
from svcr.cache.arrays import compute_expert_keys
from svcr.cache.schema import ROWS_PER_CHUNK, ArraySpec, ModelInfo, SplitInfo
from svcr.cache.store import encode_split
from svcr.cache.writer import open_cache_writer
from svcr.data.image_inspection import hash_image
from svcr.data.sentences import BOX_COLUMNS
from svcr.data.standard import read_transvg
from svcr.extract.detectors.refclip import COCO_CLASSES
from svcr.extract.pipeline import Rows

IMAGE_SIZE = 640, 480
REAL_SENTENCES_PATH = "formats/transvg/unc/unc_val.pth"
TRAIN, LONG_TRAIN, VAL = "refcoco/train", "refcocog/train", "refcoco/val"
FEW_TRAIN, FEW_VAL = "few/train", "few/val"


class DatasetSize(NamedTuple):
    """The numbers of images, refs and sentences in a dataset or split."""

    images: int
    refs: int
    sentences: int


REFCOCO_TRAIN_SIZE = DatasetSize(16_994, 42_404, 120_624)
REFCOCO_VAL_SIZE = DatasetSize(1500, 3811, 10_834)
FEW_SIZE = DatasetSize(200, 512, 512)
QUICK_SIZE = DatasetSize(24, 32, 48)


def ensure_small_cache(context: BenchmarkContext) -> Path:
    """Return a cache whose splits share their images, and are at most the size of RefCOCO val."""

    def write_contents(directory: Path) -> None:
        val_size, few_size = context.select_size(quick=(QUICK_SIZE, QUICK_SIZE), cpu=(REFCOCO_VAL_SIZE, FEW_SIZE))
        short_sentences = _load_refcoco_sentences(context, val_size.sentences)
        tables = {
            TRAIN: _build_split_table(val_size, short_sentences),
            VAL: _build_split_table(val_size, short_sentences),
            LONG_TRAIN: _build_split_table(val_size, generate_sentences(val_size.sentences, REFCOCOG_MEAN_WORDS)),
            FEW_TRAIN: _build_split_table(few_size, short_sentences),
            FEW_VAL: _build_split_table(few_size, short_sentences),
        }
        _write_cache(directory, context, tables)

    return context.ensure_input_directory(f"small-cache-{get_sentence_source(context)}", write_contents)


def ensure_full_cache(context: BenchmarkContext, scale: int = 1) -> Path:
    """Return a cache of `scale` times RefCOCO's train and val sizes. Above 1, chunks are hard links to one chunk."""

    def write_contents(directory: Path) -> None:
        sizes = context.select_size(
            quick={TRAIN: QUICK_SIZE, VAL: QUICK_SIZE}, cpu={TRAIN: REFCOCO_TRAIN_SIZE, VAL: REFCOCO_VAL_SIZE}
        )
        sentences = generate_sentences(sizes[TRAIN].sentences, REFCOCO_MEAN_WORDS)
        tables = {
            name: _build_split_table(DatasetSize(*(scale * count for count in size)), sentences)
            for name, size in sizes.items()
        }
        _write_cache(directory, context, tables, use_hard_links=scale > 1)

    return context.ensure_input_directory(f"full-cache-x{scale}", write_contents)


def ensure_many_anchor_cache(context: BenchmarkContext, anchor_count: int) -> Path:
    """Return a cache of a few images with `anchor_count` anchors each."""

    def write_contents(directory: Path) -> None:
        size = context.select_size(quick=QUICK_SIZE, cpu=REFCOCO_VAL_SIZE._replace(images=256))
        table = _build_split_table(size, _load_refcoco_sentences(context, size.sentences))
        _write_cache(directory, context, {TRAIN: table}, anchor_count)

    name = f"cache-of-{anchor_count}-anchors-{get_sentence_source(context)}"
    return context.ensure_input_directory(name, write_contents)


def get_sentence_source(context: BenchmarkContext) -> str:
    """Return "real" if the small and many-anchor caches use RefCOCO val's sentences, and otherwise "generated"."""
    return "real" if context.find_data_path(REAL_SENTENCES_PATH) else "generated"


def _load_refcoco_sentences(context: BenchmarkContext, count: int) -> list[str]:
    if path := context.find_data_path(REAL_SENTENCES_PATH):
        return [sentence.text for sentence in read_transvg(path, "refcoco", str)]
    return generate_sentences(count, REFCOCO_MEAN_WORDS)


def _build_split_table(size: DatasetSize, sentences: Sequence[str]) -> pd.DataFrame:
    refs = np.arange(size.sentences) * size.refs // size.sentences
    images = (refs * size.images // size.refs).tolist()
    table = pd.DataFrame(
        {
            "ref": refs,
            "image": [hash_image(b"%d" % image) for image in images],
            "path": [f"{image}.jpg" for image in images],
            "width": IMAGE_SIZE[0],
            "height": IMAGE_SIZE[1],
            "text": [sentences[row % len(sentences)] for row in range(size.sentences)],
        }
    )
    table[BOX_COLUMNS] = _generate_boxes(np.random.default_rng(0), size.refs)[refs].astype(float)
    return table


def _generate_boxes(rng: np.random.Generator, *shape: int) -> np.ndarray:
    size = rng.uniform(0.1, 0.6, (*shape, 2))
    corner = rng.random(size.shape) * (1 - size)
    return (np.concatenate([corner, corner + size], -1) * np.tile(IMAGE_SIZE, 2)).astype(np.float32)


def _generate_chunk(rng: np.random.Generator, anchor_count: int, widths: Sequence[int]) -> dict[str, Rows]:
    """Return one chunk of random arrays for each model, starting with the detector."""
    shape = ROWS_PER_CHUNK, anchor_count
    detector, dinov2, depth = (rng.standard_normal((*shape, width)).astype(np.float16) for width in widths)
    class_prior = 1 / np.arange(1, len(COCO_CLASSES) + 1) ** 2  # so that an image has several objects of one class
    colour_histograms = rng.dirichlet(np.full(len(colours.NAMES), 0.2), (*shape, len(colours.REGIONS)))
    return {
        "detector": {
            "boxes": _generate_boxes(rng, *shape),
            "mask": np.ones(shape, bool),
            "confidence": np.cumprod(rng.uniform(0.7, 1, shape), -1).clip(min=1e-3).astype(np.float32),
            "classes": rng.dirichlet(class_prior, shape).astype(np.float16),
            "features": detector,
        },
        "dinov2": {"features": dinov2},
        "depth": {"features": depth, "depth": rng.random(shape).astype(np.float16)},
        "colour": {"features": colour_histograms.reshape(*shape, -1).astype(np.float16)},
    }


def _build_model_info(name: str, arrays: Rows) -> ModelInfo:
    is_detector = "boxes" in arrays
    return ModelInfo(
        fingerprint=hash_image(name.encode())[:16],
        name=name,
        source="random",
        options={},
        identity={"family": "random"},
        anchors=arrays["features"].shape[1],
        detector=None if is_detector else hash_image(b"detector")[:16],
        class_names=list(COCO_CLASSES) if is_detector else [],
        built_in=False,
        arrays={array: ArraySpec(shape=rows.shape[1:], dtype=rows.dtype.name) for array, rows in arrays.items()},
    )


def _write_cache(
    directory: Path,
    context: BenchmarkContext,
    tables: Mapping[str, pd.DataFrame],
    anchor_count: int = defaults.STORED_ANCHOR_COUNT,
    use_hard_links: bool = False,
) -> None:
    images = pd.concat([table["image"] for table in tables.values()]).unique().tolist()
    widths = context.select_size(quick=(16, 12, 8), cpu=(1024, 768, 384))
    # A few chunks are reused: generating them is slower than writing them, and no timing depends on their values.
    rng = np.random.default_rng(0)
    chunk_templates = [_generate_chunk(rng, anchor_count, widths) for _ in range(1 if use_hard_links else 4)]
    with open_cache_writer(directory) as store:
        store.put_models([_build_model_info(name, arrays) for name, arrays in chunk_templates[0].items()])
        for chunk_index, start in enumerate(range(0, len(images), ROWS_PER_CHUNK)):
            image_keys = images[start : start + ROWS_PER_CHUNK]
            rows = chunk_templates[chunk_index % len(chunk_templates)]
            expert_keys = compute_expert_keys(image_keys, rows["detector"]["boxes"][: len(image_keys)])
            for model in store.list_models():
                keys = expert_keys if model.info.detector else image_keys
                if use_hard_links and chunk_index:
                    link_first_chunk(model, chunk_index, keys)
                else:
                    model.add_rows(keys, rows[model.info.name])
        store.put_splits(
            encode_split(SplitInfo(name=name, partition="", left_out=0), table) for name, table in tables.items()
        )
    if use_hard_links:
        with open_cache_writer(directory) as store:
            for model in store.list_models():
                store.drop_corrupt_chunks(model, unread=model.records)  # updates Zarr's metadata
