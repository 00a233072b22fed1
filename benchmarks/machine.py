"""A description of the hardware and package versions, to report with the timings."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

import svcr
from benchmarks.context import BenchmarkContext
from svcr.device import is_native

PACKAGES = ("torch", "transformers", "ultralytics-opencv-headless", "numpy", "zarr")


def describe_machine(context: BenchmarkContext) -> dict[str, str]:
    """Return the labelled lines of the report's header."""
    gpu = torch.cuda.get_device_properties(context.device) if context.on_gpu else None
    rates = ", ".join(f"{name} {rate / 1e9:,.0f}" for name, rate in context.matmul_rates.items())
    load_average = psutil.getloadavg()[0]
    return {
        "CPU": f"{_get_processor_name()}; {torch.get_num_threads()} threads; load {load_average:.1f} at the start",
        "CPU has bf16": "yes" if is_native("bf16", torch.device("cpu")) else "no",
        "memory": f"{psutil.virtual_memory().total / 1e9:.0f} GB",
        "GPU": f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}" if gpu else "none in use",
        "peak": f"GFLOP/s of a large matrix product: {rates}",
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "packages": ", ".join([f"svcr {svcr.__version__}", *(f"{name} {version(name)}" for name in PACKAGES)]),
    }


def _get_processor_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo_path.read_text()) if cpuinfo_path.exists() else None
    return match[1] if match else platform.processor()
