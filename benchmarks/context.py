"""The argument and the result of each section's `run_section`."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.timing import measure_matmul_rates
from svcr.device import Precision, choose_precision
from svcr.runs.recipe import Recipe

Row = dict[str, Any]
# The published limit. Without it, the baseline would pad to the longest sentence, which would inflate the speed-up.
PUBLISHED_TOKEN_LIMIT = {"max_tokens": 15}
QUICK_SETTINGS = {"width": 16, "heads": 2, "bases": 4, "attention_layers": 1, "batch_size": 8}


@dataclass
class SectionResult:
    """A section's table, with notes to print below it."""

    rows: list[Row]
    notes: list[str]
    failed: bool = False


def compare_with_baseline(seconds: float, baseline_name: str, baseline_seconds: dict[Precision, float]) -> Row:
    """Return columns for each precision: the baseline's time in ms, and its ratio to svcr's `seconds`."""
    columns = {}
    for precision, duration in sorted(baseline_seconds.items(), reverse=True):
        columns[f"{baseline_name} {precision}, ms"] = 1e3 * duration
        columns[f"x {precision}"] = duration / seconds
    return columns


@dataclass
class BenchmarkContext:
    """The command-line options, and the values that sections derive from them."""

    work_directory: Path
    device: torch.device
    quick: bool = False
    tenfold: bool = False
    data_directory: Path | None = None
    mini_cache: Path | None = None
    overrides: dict[str, Any] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def select_size[Size](self, *, quick: Size, cpu: Size, gpu: Size | None = None) -> Size:
        """Return the value for `--quick` or for the device. `gpu` defaults to `cpu`."""
        if self.quick:
            return quick
        return gpu if self.on_gpu and gpu is not None else cpu

    @property
    def round_count(self) -> int:
        """The default number of repetitions of a timing."""
        return self.select_size(quick=1, cpu=5)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that the benchmarks override in recipes."""
        return PUBLISHED_TOKEN_LIMIT | (QUICK_SETTINGS if self.quick else {}) | self.overrides

    def load_recipe(self, name: str = "paper", **overrides: Any) -> Recipe:
        """Return a built-in recipe with `settings` and `overrides`. Only `paper` gets `PUBLISHED_TOKEN_LIMIT`."""
        settings = self.settings
        if name != "paper":
            settings = {key: value for key, value in settings.items() if key not in PUBLISHED_TOKEN_LIMIT}
        return Recipe.load(name, settings | overrides)

    @cached_property
    def precision(self) -> Precision:
        """The precision that training selects by default on this device."""
        return choose_precision("auto", self.device, "bf16")

    @cached_property
    def precisions(self) -> list[Precision]:
        """`precision` and fp32. svcr and its baselines run in both, to separate svcr's gain from the precision's."""
        return list(dict.fromkeys([self.precision, "fp32"]))

    @cached_property
    def matmul_rates(self) -> dict[str, float]:
        """The device's peak FLOP/s, by kernel."""
        return measure_matmul_rates(self.device, matrix_size=self.select_size(quick=128, cpu=2048, gpu=8192))

    def compute_percent_of_peak(self, flop_count: float, seconds: float) -> float:
        """Return the achieved FLOP/s as a percentage of the fastest kernel's."""
        return 100 * flop_count / seconds / max(self.matmul_rates.values())

    def find_data_path(self, relative_path: str) -> Path | None:
        """Return `relative_path` under `data_directory` or its parent, or None if it exists in neither."""
        if not self.data_directory:
            return None
        candidates = self.data_directory / relative_path, self.data_directory.parent / relative_path
        return next(filter(Path.exists, candidates), None)

    def ensure_input_directory(self, name: str, write_contents: Callable[[Path], object]) -> Path:
        """Return a subdirectory of `work_directory`. If it is missing, create it atomically with `write_contents`."""
        directory = self.work_directory / (f"quick-{name}" if self.quick else name)
        if not directory.exists():
            staging_directory = directory.with_name(f"{directory.name}.unfinished")
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir(parents=True)
            write_contents(staging_directory)
            staging_directory.rename(directory)
        return directory

    @contextmanager
    def create_temp_directory(self) -> Iterator[Path]:
        """Yield a subdirectory of `work_directory`, and delete it afterwards."""
        self.work_directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix="scratch-", dir=self.work_directory) as directory:
            yield Path(directory)
