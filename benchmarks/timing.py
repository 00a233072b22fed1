"""Wall-clock timing, with GPU synchronization."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import torch
from torch.nn.functional import linear

from svcr.device import DTYPES, HAS_ONEDNN, apply_onednn_linear, is_native

Workload = Callable[[], object]


def measure_seconds(workload: Workload, device: torch.device) -> float:
    """Return the wall-clock seconds of one call, including the work that it queues on `device`."""
    backend = torch.get_device_module(device)
    backend.synchronize(device)
    start_time = time.perf_counter()
    workload()
    backend.synchronize(device)
    return time.perf_counter() - start_time


def measure_interleaved(workloads: Sequence[Workload], round_count: int, device: torch.device) -> list[float]:
    """Return each workload's median seconds. Each round runs them all, so that background load affects them equally."""
    rounds = [[measure_seconds(workload, device) for workload in workloads] for _ in range(round_count)]
    return [median(durations) for durations in zip(*rounds, strict=True)]


def measure_matmul_rates(device: torch.device, matrix_size: int) -> dict[str, float]:
    """Return the best FLOP/s of a square matrix product, for each floating-point kernel that `device` supports."""
    matrix = torch.randn(matrix_size, matrix_size, device=device)
    kernels = {"fp32": partial(torch.mm, matrix, matrix)}
    if device.type == "cpu" and HAS_ONEDNN:
        kernels["oneDNN's fp32"] = partial(apply_onednn_linear, matrix, matrix, None)
    for precision in ("bf16", "fp16"):
        if is_native(precision, device):
            converted = matrix.to(DTYPES[precision])
            kernels[precision] = partial(linear, converted, converted)
    flop_count = 2 * matrix_size**3
    return {
        name: flop_count / min(measure_seconds(kernel, device) for _ in range(8)) for name, kernel in kernels.items()
    }
