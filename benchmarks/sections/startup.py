"""Training commands on a cache of RefCOCO's size, each in a new process."""

from benchmarks.context import BenchmarkContext, SectionResult
from benchmarks.inputs.caches import ensure_full_cache
from benchmarks.probe import STEP_COUNT, run_probe, select_median_report


def run_section(context: BenchmarkContext) -> SectionResult:
    options = ["--device", context.device, *(f"--set={key}={value}" for key, value in context.settings.items())]
    one_epoch = ["--set=epochs=1"]
    # Each case has the cache's size as a multiple of RefCOCO's, and the arguments of `run_probe`.
    cases = {f"{name}, to its first step": (1, ["first steps", "--recipe", name]) for name in ("paper", "plus")}
    if context.tenfold:
        cases |= {f"{case}, tenfold": (10, arguments) for case, (_, arguments) in cases.items()}
    cases["plus, with the epoch that writes its phrases"] = 1, ["svcr", "train", "--recipe=plus", *one_epoch]
    if context.on_gpu or context.quick:
        epoch_options = one_epoch if context.quick else []
        cases["paper, whole"] = 1, ["svcr", "train", *epoch_options]
        cases["svcr ablate components"] = 1, ["svcr", "ablate", "components", *epoch_options]
    rows = []
    for case, (scale, arguments) in cases.items():
        cache = ensure_full_cache(context, scale)
        round_count = context.select_size(quick=1, cpu=3) if scale == 1 and arguments[0] == "first steps" else 1
        reports = []
        for _ in range(round_count):
            with context.create_temp_directory() as temp_directory:
                reports.append(run_probe(*arguments, "--cache", cache, *options, cwd=temp_directory))
        rows.append({"case": case} | select_median_report(reports))
    note = (
        f"Generated sentences. Times include Python's startup. A first step's memory is measured after {STEP_COUNT} "
        "steps, and its tensors are the features, tokens, weights and optimizer state. Reads can hit the page cache. "
        "Complete trainings are timed only on a GPU."
    )
    return SectionResult(rows, [note])
