"""`svcr --help`, annotation parsing and the cache commands, each in a new process."""

import shutil

from benchmarks.context import BenchmarkContext, Row, SectionResult
from benchmarks.inputs.annotations import INSTANCES_BYTES, ensure_annotation_directory
from benchmarks.inputs.caches import ensure_full_cache
from benchmarks.probe import run_probe, select_median_report
from svcr.data.files import MAX_ANNOTATION_BYTES
from svcr.files import get_directory_size

MAX_ANNOTATION_SCALE = MAX_ANNOTATION_BYTES // INSTANCES_BYTES  # in multiples of RefCOCO's size


def run_section(context: BenchmarkContext) -> SectionResult:
    with context.create_temp_directory() as temp_directory:
        help_reports = [run_probe("svcr", "--help", cwd=temp_directory) for _ in range(context.round_count)]
    rows = [{"command": "svcr --help"} | select_median_report(help_reports), *_measure_commands(context, scale=1)]
    notes = ["Times include Python's startup. Reads can hit the page cache."]
    if context.tenfold:
        rows += _measure_commands(context, scale=10)
        notes.append("The tenfold cache's chunks are hard links to one chunk, so all reads hit the page cache.")
        notes.append(f"Annotations are limited to {MAX_ANNOTATION_SCALE} times RefCOCO's: svcr rejects larger files.")
    return SectionResult(rows, notes)


def _measure_commands(context: BenchmarkContext, scale: int) -> list[Row]:
    cache = ensure_full_cache(context, scale)
    cache_bytes = get_directory_size(cache)
    data_directory = ensure_annotation_directory(context, min(scale, MAX_ANNOTATION_SCALE))
    instances_bytes = (data_directory / "refcoco/instances.json").stat().st_size
    cases = {
        "reading annotations": (instances_bytes, ["annotations", data_directory]),
        "svcr cache verify": (cache_bytes, ["svcr", "cache", "verify", "--cache", cache]),
        "svcr cache export": (cache_bytes, ["svcr", "cache", "export", "cache.h5", "--cache", cache]),
    }
    with context.create_temp_directory() as temp_directory:
        if shutil.disk_usage(temp_directory).free < 1.2 * cache_bytes:
            raise OSError(f"Exporting needs {cache_bytes / 1e9:.0f} GB of free space in {context.work_directory}.")
        return [
            {"command": command, **run_probe(*arguments, cwd=temp_directory), "input MB": input_bytes / 1e6}
            for command, (input_bytes, arguments) in cases.items()
        ]
