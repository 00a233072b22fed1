"""Run a task in a child process, which reports its own resource usage. It imports only what the task needs."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import ROOT

STEP_COUNT = 10


def run_probe(task: str, *arguments: object, cwd: Path) -> dict[str, float]:
    """Run one of `TASKS` in `cwd`, and return its `seconds`, `peak MB` and any task-specific measurements."""
    python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": python_path}
    command = [sys.executable, "-m", __name__, task, *map(str, arguments)]
    start_time = time.time()
    child = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    end_time = time.time()
    if child.returncode:
        raise RuntimeError(f"{' '.join(command)} exited with status {child.returncode}:\n{child.stderr}")
    report = json.loads(child.stdout.splitlines()[-1])
    return {"seconds": report.pop("first_batch_time", end_time) - start_time} | report


def select_median_report(reports: list[dict[str, float]]) -> dict[str, float]:
    """Return the report with the median `seconds`."""
    return sorted(reports, key=lambda report: report["seconds"])[len(reports) // 2]


def run_cli(*arguments: str) -> dict[str, float]:
    """Run the `svcr` command with `arguments`."""
    from svcr.cli import main

    main(arguments, standalone_mode=False)
    return {}


def read_annotations(data_directory: str) -> dict[str, float]:
    """Parse RefCOCO's train and val splits."""
    from svcr.data.annotations import read_splits
    from svcr.data.splits import SplitName

    read_splits(Path(data_directory), SplitName.parse_all(["refcoco/train", "refcoco/val"]))
    return {}


class _StopTraining(Exception):
    pass


def run_first_steps(*arguments: str) -> dict[str, float]:
    """Run `svcr train` for `STEP_COUNT` steps. Its reported time ends when the first batch is ready."""
    import itertools

    from svcr.train.dataset import TrainingSet

    original_epoch = TrainingSet.iterate_batches
    report = {}

    def iter_first_batches(dataset: TrainingSet, rng: Any) -> Iterator[Any]:
        for batch in itertools.islice(original_epoch(dataset, rng), STEP_COUNT):
            report.setdefault("first_batch_time", time.time())
            report.setdefault("CPU seconds", time.process_time())
            yield batch
        report["tensors MB"] = _count_tensor_bytes() / 1e6
        raise _StopTraining

    TrainingSet.iterate_batches = iter_first_batches
    try:
        return run_cli("train", *arguments)
    except _StopTraining:
        return report


def _count_tensor_bytes() -> int:
    import gc

    import torch

    storages = [obj.untyped_storage() for obj in gc.get_objects() if issubclass(type(obj), torch.Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _read_peak_memory() -> dict[str, float]:
    peaks = {}
    # getrusage is unsuitable, because a child inherits its parent's peak.
    status_path = Path("/proc/self/status")
    if status_path.exists() and (match := re.search(r"VmHWM:\s*(\d+) kB", status_path.read_text())):
        peaks["peak MB"] = int(match[1]) * 1024 / 1e6
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        peaks["GPU peak MB"] = max(map(torch.cuda.max_memory_reserved, range(torch.cuda.device_count()))) / 1e6
    return peaks


TASKS = {"svcr": run_cli, "annotations": read_annotations, "first steps": run_first_steps}

if __name__ == "__main__":
    print(json.dumps(TASKS[sys.argv[1]](*sys.argv[2:]) | _read_peak_memory()))
