"""The overhead of `svcr ablate`, beyond its training steps."""

import svcr
from benchmarks.context import BenchmarkContext, SectionResult
from benchmarks.inputs.caches import FEW_TRAIN, FEW_VAL, ensure_small_cache
from benchmarks.timing import measure_seconds
from svcr.runs.run import RECORD_FILE, Run


def run_section(context: BenchmarkContext) -> SectionResult:
    cache = ensure_small_cache(context)
    ablate = svcr.ablate  # triggers the lazy import before the timing starts
    settings = context.settings | {"epochs": context.select_size(quick=1, cpu=1, gpu=25)}
    failures = []
    with context.create_temp_directory() as temp_directory:
        study_directory = temp_directory / "study"

        def run_study() -> None:
            options = {"cache": cache, "overrides": settings, "out": study_directory, "device": str(context.device)}
            failures.extend(ablate("components", [FEW_TRAIN, FEW_VAL], seeds=1, **options).failures)

        seconds = measure_seconds(run_study, context.device)
        runs = [Run(record_path.parent) for record_path in study_directory.glob(f"runs/*/{RECORD_FILE}")]
        training_seconds = sum(epoch["seconds"] for run in runs for epoch in run.metrics)
    row = {
        "runs": len(runs),
        "seconds": seconds,
        "in steps": training_seconds,
        "the rest, a run": (seconds - training_seconds) / len(runs),
    }
    note = (
        "The components study with one seed, on very small splits. The rest is loading, building each model, "
        "saving it, evaluating it, and writing the tables and the plot."
    )
    return SectionResult([row], [note, *failures], failed=bool(failures))
