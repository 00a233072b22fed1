"""Measure how time and memory scale: extraction with the cache's size, and labelling with the image count.

python -m benchmarks.scale

The same images are extracted into an empty cache, and into a large generated one.
The generated cache has a record and keys for every image, but its chunks are hard links to one chunk.
Times are the process's own CPU time, and each measurement runs in a new process.
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import psutil
import toy

import svcr
from benchmarks.inputs.linking import link_first_chunk
from svcr.cache.arrays import compute_expert_keys
from svcr.cache.schema import ROWS_PER_CHUNK
from svcr.cache.store import encode_split
from svcr.cache.writer import open_cache_writer
from svcr.data.image_inspection import hash_image
from svcr.display import format_table

IMAGE_SIZE = toy.CELL_SIZE


class WideExpert(toy.CentreColourExpert):
    """Outputs 8 kB per image, so that retained results would show in RSS. Each call samples CPU time and RSS."""

    def __init__(self) -> None:
        super().__init__()
        self.samples: list[tuple[float, int]] = []

    def describe(self, inputs: Any, boxes: Any) -> dict[str, Any]:
        self.samples.append((time.process_time(), psutil.Process().memory_info().rss))
        return {"features": super().describe(inputs, boxes)["features"].tile(85)}


def write_images(data_directory: Path, split: str, image_ids: range) -> list[str]:
    """Write a split of red images, each with its id in the first pixel, and return their digests."""
    (data_directory / "toy/images").mkdir(parents=True, exist_ok=True)
    header = b"P6 %d %d 255\n" % (IMAGE_SIZE, IMAGE_SIZE)
    digests = []
    for image_id in image_ids:
        content = header + image_id.to_bytes(3) + bytes(toy.COLOURS["red"]) * (IMAGE_SIZE**2 - 1)
        (data_directory / f"toy/images/{image_id}.ppm").write_bytes(content)
        digests.append(hash_image(content))
    table = pd.DataFrame({"image": [f"images/{image_id}.ppm" for image_id in image_ids], "text": "the red square"})
    table.to_csv(data_directory / f"toy/{split}.csv", index=False)
    return digests


def generate_large_cache(data_directory: Path, cache: Path, digests: list[str]) -> None:
    """Extract toy/first, and add toy/train with a linked copy of its features for each of `digests`."""
    toy.extract_features(data_directory, cache, "toy/first", experts=[WideExpert()])
    with open_cache_writer(cache) as store:
        boxes = store.list_detectors()[0].read_chunk("boxes", 0)
        for model in store.list_models():
            for chunk_index, start in enumerate(range(0, len(digests), ROWS_PER_CHUNK), 1):
                keys = digests[start : start + ROWS_PER_CHUNK]
                if model.info.detector:
                    keys = compute_expert_keys(keys, boxes[: len(keys)])
                link_first_chunk(model, chunk_index, keys)
        first_split = store.read_split("toy/first")
        table = first_split.table.iloc[np.zeros(len(digests), int)].assign(image=digests)
        store.put_splits([encode_split(first_split.info.model_copy(update={"name": "toy/train"}), table)])


def measure_extraction(data_directory: Path, cache: Path, splits: list[str]) -> dict[str, Any]:
    """Extract `splits` into `cache`, and return a table row of CPU time and memory."""
    expert = WideExpert()
    start_time = time.process_time()
    result = toy.extract_features(data_directory, cache, splits, experts=[expert])
    total_seconds = time.process_time() - start_time
    seconds, memory = np.array(expert.samples[2 * ROWS_PER_CHUNK :]).T  # the first two chunks are a warm-up
    seconds_per_image = (seconds[-1] - seconds[0]) / (len(seconds) - 1)
    return {
        "requested": result.images,
        "computed": result.computed,
        "ms/image": 1e3 * seconds_per_image,
        "other s": total_seconds - seconds_per_image * result.computed,
        "initial MB": memory[0] / 1e6,
        "final MB": memory[-1] / 1e6,
    } | get_peak_memory()


def measure_labelling(run: Path, directory: Path) -> dict[str, Any]:
    """Label the images under `directory`, and return a table row of CPU time and memory."""
    options = {
        "out": directory / "labels.jsonl",
        "cache": directory / "cache",
        "models": [toy.SquareDetector(), WideExpert()],
    }
    start_time = time.process_time()
    result = svcr.label(run, images=directory / "toy/images", texts=["the red square", "a square"], **options)
    seconds = time.process_time() - start_time
    return {"labelled": result.pictures, "ms/image": 1e3 * seconds / result.pictures} | get_peak_memory()


def get_peak_memory() -> dict[str, float]:
    """Return this process's peak RSS as a table column."""
    return {"peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6}


def train_run(data_directory: Path, cache: Path) -> Path:
    """Train a tiny model on toy/first, and return the run's directory."""
    toy.extract_features(data_directory, cache, "toy/first", experts=[WideExpert()])
    return svcr.train_model("toy/first", cache=cache, overrides=toy.TINY_OVERRIDES, out=data_directory / "run").folder


@click.command()
@click.option("--cached", default=200_000, help="Images in the generated cache.")
@click.option("--added", default=1600, help="Images that each extraction computes.")
@click.option("--labelled", default=20_000, help="Images in the larger directory to label.")
def main(cached: int, added: int, labelled: int) -> None:
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as temp_directory, executor:
        data_directory, empty_cache, large_cache = (Path(temp_directory, name) for name in ("data", "empty", "large"))
        val_start = cached + ROWS_PER_CHUNK
        write_images(data_directory, "first", range(cached, val_start))
        write_images(data_directory, "val", range(val_start, val_start + added))
        write_images(data_directory, "test", range(val_start + added, val_start + 2 * added))
        generate_large_cache(data_directory, large_cache, write_images(data_directory, "train", range(cached)))
        cases = [
            (0, empty_cache, ["toy/val"]),
            (cached, large_cache, ["toy/val"]),
            (cached, large_cache, ["toy/train", "toy/test"]),
        ]
        extraction_rows = [
            {"cached": cached_count} | executor.submit(measure_extraction, data_directory, cache, splits).result()
            for cached_count, cache, splits in cases
        ]
        click.echo(format_table(extraction_rows))

        run_directory = executor.submit(train_run, data_directory, empty_cache).result()
        labelling_rows = []
        for image_count in (labelled // 10, labelled):
            directory = Path(temp_directory, str(image_count))
            write_images(directory, "all", range(image_count))
            labelling_rows.append(executor.submit(measure_labelling, run_directory, directory).result())
        click.echo(format_table(labelling_rows))


if __name__ == "__main__":
    main()
