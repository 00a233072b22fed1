"""A complete `svcr predict zero-shot` in a new process, against a script that runs two stock models once."""

import os
import subprocess
import sys
from statistics import median

from huggingface_hub.constants import HF_HOME

from benchmarks import ROOT
from benchmarks.baselines.first_answer import MODELS
from benchmarks.context import BenchmarkContext, SectionResult
from benchmarks.inputs.images import ensure_image_directory
from svcr.extract.weights import Pretrained


def run_section(context: BenchmarkContext) -> SectionResult:
    for name in MODELS:
        Pretrained(name, "The baseline needs it.").get_directory()
    image_path = min(ensure_image_directory(context, 2).rglob("*.jpg"))
    predict_arguments = [
        "-m",
        "svcr",
        "predict",
        "zero-shot",
        str(image_path),
        "the person on the left",
        "--device=cpu",
    ]
    commands = {
        "stock OWL-ViT and SigLIP": [str(ROOT / "benchmarks/baselines/first_answer.py")],
        "svcr": predict_arguments,
    }
    with context.create_temp_directory() as user_cache_directory:
        environment = {"XDG_CACHE_HOME": str(user_cache_directory), "HF_HOME": HF_HOME}
        timings = {"svcr, with nothing memoized": [time_process(predict_arguments, environment)]}
        for _ in range(context.round_count):
            for name, arguments in commands.items():
                timings.setdefault(name, []).append(time_process(arguments, environment))
    medians = {name: list(map(median, zip(*samples, strict=True))) for name, samples in timings.items()}
    stock_wall_seconds, stock_cpu_seconds = medians["stock OWL-ViT and SigLIP"]
    rows = [
        {
            "command": name,
            "seconds": wall_seconds,
            "of stock": wall_seconds / stock_wall_seconds,
            "CPU seconds": cpu_seconds,
            "CPU, of stock": cpu_seconds / stock_cpu_seconds,
        }
        for name, (wall_seconds, cpu_seconds) in medians.items()
    ]
    return SectionResult(rows, ["Both run on the CPU, with the models already downloaded."])


def time_process(arguments: list[str], environment: dict[str, str]) -> tuple[float, float]:
    """Return the wall-clock and CPU seconds of Python with these `arguments`."""
    # This process has tuned OpenMP. The baseline must not inherit that, and svcr sets it again.
    inherited = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    before = os.times()
    subprocess.run([sys.executable, *arguments], cwd=ROOT, env=inherited | environment, check=True, capture_output=True)
    after = os.times()
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return after.elapsed - before.elapsed, cpu_seconds
