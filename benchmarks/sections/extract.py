"""Extraction from JPEG files to a cache, against each library's documented call on one image at a time."""

from functools import partial
from tempfile import mkdtemp

import svcr
from benchmarks.baselines.stock import StockModels
from benchmarks.context import BenchmarkContext, Row, SectionResult, compare_with_baseline
from benchmarks.inputs.frozen import FrozenModelSet, ensure_paper_models, ensure_small_models
from benchmarks.inputs.images import SPLIT, describe_image_source, ensure_image_directory
from benchmarks.profiling import profile_workload
from benchmarks.timing import measure_interleaved
from svcr.extract.frozen import FrozenModel


def run_section(context: BenchmarkContext) -> SectionResult:
    paper_counts = context.select_size(quick=(2, 2), cpu=(16, 6), gpu=(4096, 256))
    rows = _measure_models(context, ensure_paper_models(context), *paper_counts)
    small_counts = context.select_size(quick=(2, 2), cpu=(64, 24), gpu=(4096, 256))
    rows += _measure_models(context, ensure_small_models(context), *small_counts)
    note = (
        f"Seeded weights, on {describe_image_source(context)}. Both times exclude loading and copying weights. "
        "The stock baseline neither pools boxes nor writes, and its times are per image. The percentage of the peak "
        "rate uses the baseline's FLOP count."
    )
    return SectionResult(rows, [note])


def _measure_models(
    context: BenchmarkContext, models: FrozenModelSet, image_count: int, stock_image_count: int
) -> list[Row]:
    device = context.device
    precisions = ["fp16", "fp32"] if context.on_gpu else context.precisions
    data_directory = ensure_image_directory(context, image_count)
    stock_paths = sorted(data_directory.rglob("*.jpg"))[:stock_image_count]
    baselines = [StockModels(models, device, precision) for precision in precisions]
    with context.create_temp_directory() as temp_directory:

        def extract_features(precision: str, loaded_models: list[FrozenModel]) -> None:
            svcr.extract_features(
                SPLIT,
                data=data_directory,
                cache=mkdtemp(dir=temp_directory),
                detector=loaded_models[0],
                experts=loaded_models[1:-1],  # the last is the colour expert, which extraction always adds
                device=str(device),
                precision=precision,
            )

        workloads = [
            partial(extract_features, precision, models.load_models(device, precision)) for precision in precisions
        ]
        workloads += [partial(baseline.process_images, stock_paths) for baseline in baselines]
        for workload in workloads:  # warm-up
            workload()
        durations = measure_interleaved(workloads, context.select_size(quick=1, cpu=3), device)
    flops_per_image = profile_workload(partial(baselines[-1].process_images, stock_paths)).flop_count / len(stock_paths)
    svcr_durations, stock_durations = durations[: len(precisions)], durations[len(precisions) :]
    stock_seconds = {
        precision: seconds / len(stock_paths) for precision, seconds in zip(precisions, stock_durations, strict=True)
    }
    return [
        {
            "models": models.label,
            "precision": precision,
            "images": image_count,
            "images/s": image_count / seconds,
            "% of peak rate": context.compute_percent_of_peak(flops_per_image, seconds / image_count),
        }
        | compare_with_baseline(seconds / image_count, "stock", stock_seconds)
        for precision, seconds in zip(precisions, svcr_durations, strict=True)
    ]
