"""Fault injection: kill extractions and corrupt caches at random, and check that no read returns wrong data.

PYTHONPATH=tests python tests/cache/faults.py
"""

import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path
from typing import Any

import click
import toy
from tqdm import tqdm

import svcr
from svcr.cache.schema import ROWS_PER_CHUNK
from svcr.cache.store import IMAGE_INDEX_FILE, Cache
from svcr.cache.writer import LOCK_FILE

IMAGE_COUNT_BY_SPLIT = {"toy/train": 70, "toy/val": 10}
FILE_AUDIT_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir")

# A process forked from this server starts with torch imported.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(["svcr.extract.command", "zarr", "distributed"])


def read_cache_contents(root: Path) -> dict[tuple[str, ...], Any]:
    """Return all data that training and evaluation can read from a cache, independent of its row order."""
    cache = Cache(root)
    contents = {}
    for name in cache.list_split_names():
        table = cache.read_split(name).table
        contents[name, "table"] = table.to_csv()
        for detector in cache.list_detectors():
            models = [detector, *cache.list_experts(detector)]
            for model, rows in zip(models, cache.require_rows(models, table["image"].tolist()), strict=True):
                for array in model.info.arrays:
                    contents[name, model.info.fingerprint, array] = model.read_rows(array, rows).tobytes()
    return contents


class DetectorWithWeights(toy.SquareDetector):
    """A toy detector with local weights for the cache to store. It counts its input images across processes."""

    def __init__(self, weights: Path) -> None:
        super().__init__()
        self.weights = weights
        self.image_count = PROCESS_CONTEXT.RawValue("i", 0)

    def local_weights(self) -> Path:
        return self.weights

    def detect(self, inputs: Any, sizes: Any, count: int) -> list[svcr.Anchors]:
        self.image_count.value += len(inputs)
        return super().detect(inputs, sizes, count)


class FaultInjector:
    """Injects faults into a cache and checks its recovery. Each trial returns "refused" or "read correctly"."""

    def __init__(self, directory: Path, seed: int) -> None:
        self.data = directory / "data"
        self.reference = directory / "reference"
        self.cache = directory / "cache"
        self.weights = directory / "squares.pt"
        self.random = random.Random(seed)
        self.weights.write_bytes(self.random.randbytes(1000))
        for index, (name, count) in enumerate(IMAGE_COUNT_BY_SPLIT.items()):
            toy.write_split(self.data, name, count, seed=index)
        toy.extract_features(self.data, self.reference, detector=DetectorWithWeights(self.weights))
        self.expected = read_cache_contents(self.reference)
        self.file_event_count = self._run_extraction(None)[0]

    def kill_extraction(self) -> str:
        """`kill -9` an extraction within 2 ms of a random one of its file operations, and resume it."""
        _, image_count, exit_code = self._run_extraction(self.random.randrange(self.file_event_count))
        assert exit_code == -signal.SIGKILL
        outcome = self._check_read()
        recomputed_count = image_count + self._recover_cache() - sum(IMAGE_COUNT_BY_SPLIT.values())
        assert recomputed_count <= ROWS_PER_CHUNK, f"{recomputed_count} images were computed twice"
        return outcome

    def list_files(self) -> list[Path]:
        """Return the relative path of every cache file except the lock."""
        paths = sorted(path for path in self.reference.rglob("*") if path.is_file() and path.name != LOCK_FILE)
        return [path.relative_to(self.reference) for path in paths]

    def corrupt_file(self, file: Path | None = None) -> str:
        """Flip a bit of `file`, truncate it or delete it, and extract again. The default is a random file."""
        shutil.rmtree(self.cache, ignore_errors=True)
        shutil.copytree(self.reference, self.cache)
        path = self.cache / (file or self.random.choice(self.list_files()))
        content = bytearray(path.read_bytes())
        byte_index = self.random.randrange(len(content))
        corruptions = ["flip", "truncate"]
        if path.name != IMAGE_INDEX_FILE:  # this file is optional, so its absence is not an error
            corruptions.append("delete")
        corruption = self.random.choice(corruptions)
        content[byte_index] ^= 1 << self.random.randrange(8)
        if corruption == "delete":
            path.unlink()
        else:
            path.write_bytes(content if corruption == "flip" else content[:byte_index])
        reported_paths = [error.path for error in svcr.verify_cache(self.cache)]
        assert path in reported_paths, f"verify_cache did not report the {corruption} of {path}"
        outcome = self._check_read()
        self._recover_cache()
        return outcome

    def _check_read(self) -> str:
        try:
            contents = read_cache_contents(self.cache)
        except svcr.SvcrError:
            return "refused"
        assert contents.items() <= self.expected.items(), "a read returned wrong data"
        return "read correctly" if contents else "refused"

    def _recover_cache(self) -> int:
        computed_count = toy.extract_features(
            self.data, self.cache, detector=DetectorWithWeights(self.weights)
        ).computed
        assert read_cache_contents(self.cache) == self.expected
        assert svcr.verify_cache(self.cache) == []
        return computed_count

    def _run_extraction(self, kill_event_index: int | None) -> tuple[int, int, int | None]:
        """Extract in a subprocess, and return its last file operation's index, its image count and its exit code."""
        shutil.rmtree(self.cache, ignore_errors=True)
        detector = DetectorWithWeights(self.weights)
        event_index = PROCESS_CONTEXT.RawValue("i", 0)
        arguments = self.data, self.cache, detector, event_index, kill_event_index, self.random.uniform(0, 0.002)
        process = PROCESS_CONTEXT.Process(target=_extract_until_killed, args=arguments)
        process.start()
        process.join()
        return event_index.value, detector.image_count.value, process.exitcode


def _extract_until_killed(
    data: Path, cache: Path, detector: svcr.Detector, event_index: Any, kill_event_index: int | None, delay: float
) -> None:
    counter = itertools.count()
    kill_timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))

    def count_file_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in FILE_AUDIT_EVENTS and str(arguments[0]).startswith(str(cache)):
            event_index.value = index = next(counter)
            if index == kill_event_index:
                kill_timer.start()

    tqdm.set_lock(threading.RLock())  # tqdm's default lock is a semaphore, which a killed process would leak
    sys.addaudithook(count_file_event)
    toy.extract_features(data, cache, detector=detector)
    if kill_event_index is not None:
        kill_timer.join()


@click.command()
@click.option("--kills", "kill_count", default=50)
@click.option("--damaged", "corruption_count", default=200)
@click.option("--seed", default=0)
def main(kill_count: int, corruption_count: int, seed: int) -> None:
    """Run the trials. Exits with an error on a wrong read, unreported corruption or a failed repair."""
    with tempfile.TemporaryDirectory() as directory:
        injector = FaultInjector(Path(directory), seed)
        outcomes = Counter(injector.kill_extraction() for _ in range(kill_count))
        click.echo(f"{kill_count} kills: {dict(outcomes)}")
        outcomes = Counter(injector.corrupt_file() for _ in range(corruption_count))
        click.echo(f"{corruption_count} corrupted files: {dict(outcomes)}")


if __name__ == "__main__":
    main()
