"""GPU failures, simulated by mocking the failing torch or NVML call."""

import itertools
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import toy

import svcr
from svcr.device import choose_device
from svcr.inference.features import CPU, LoadedArrays
from svcr.train.loop import Trainer

CUDA_ERRORS = {
    "old driver": "The NVIDIA driver on your system is too old (found version 12040). Please update",
    "V100": "CUDA error: no kernel image is available for execution on the device\nFor debugging consider",
}
FAILING_NVML_SOURCE = """
class NVMLError(Exception): pass
NVMLError_LibraryNotFound = NVMLError_DriverNotLoaded = NVMLError_Unknown = NVMLError_NotSupported = KeyError
def nvmlInit(): raise NVMLError("Insufficient Permissions")
"""
CLUSTER_SCRIPT = """
import json, os, sys, time
VISIBLE_DEVICES_AT_IMPORT = os.environ["CUDA_VISIBLE_DEVICES"]

def get_worker_gpu(_):
    time.sleep(0.1)
    return os.getpid(), sys.modules["__mp_main__"].VISIBLE_DEVICES_AT_IMPORT

if __name__ == "__main__":
    import torch
    from svcr.cluster import Cluster
    torch.cuda.device_count = lambda: 2
    for device in sys.argv[1:]:
        cluster = Cluster(workers=2, device=device)
        print(json.dumps([cluster.task_device, sorted(dict(cluster.run(get_worker_gpu, range(10))).values())]))
"""


def mock_failing_gpu(monkeypatch, message):
    def raise_error(*arguments, **options):
        raise RuntimeError(message)

    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.ones", raise_error)


@pytest.mark.parametrize("cause", CUDA_ERRORS)
def test_incompatible_gpu_error_names_torch_build_to_install(monkeypatch, caplog, cause):
    mock_failing_gpu(monkeypatch, CUDA_ERRORS[cause])
    with pytest.raises(svcr.SvcrError, match=f"(?s){CUDA_ERRORS[cause][:30]}.*pip install .*/cu126"):
        choose_device("cuda")
    assert choose_device("auto") == CPU
    assert CUDA_ERRORS[cause][:30] in caplog.text and "/cu126" in caplog.text


def test_out_of_memory_gpu_is_reported_as_busy(monkeypatch):
    mock_failing_gpu(monkeypatch, "CUDA error: out of memory")
    with pytest.raises(svcr.SvcrError, match="cuda is busy or out of memory"):
        choose_device("auto")


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:x", "cuda:²", "cuda:256"])
def test_unknown_device_is_rejected(name):
    with pytest.raises(svcr.SvcrError, match="Unknown device"):
        choose_device(name)


def test_workers_start_with_assigned_gpu_without_nvml():
    Path("pynvml.py").write_text(FAILING_NVML_SOURCE)
    Path("script.py").write_text(CLUSTER_SCRIPT)
    command = [sys.executable, "script.py", "auto", "cuda:1"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "5,7"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert list(map(json.loads, result.stdout.splitlines())) == [["auto", ["5", "7"]], ["cuda", ["7", "7"]]]


def test_workers_reject_nonexistent_gpu(toy_data):
    with pytest.raises(svcr.SvcrError, match="There is no cuda:99"):
        toy.extract_features(toy_data, "cache", workers=2, device="cuda:99")


def train_weights(cache):
    """Train on the CPU, and return the bytes of the weights file."""
    run = svcr.train_model(cache=cache, overrides=toy.TINY_OVERRIDES | {"epochs": 3}, device="cpu")
    return (run.folder / "weights.safetensors").read_bytes()


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")])
def test_training_moves_features_to_host_after_out_of_memory(toy_cache, monkeypatch, error):
    expected = train_weights(toy_cache)
    original_step = Trainer.step
    fake_gpu = torch.device("cpu", 0)  # computes on the CPU, but compares unequal to CPU
    feature_devices = []
    step_indices = itertools.count()

    def record_move(self, device):
        feature_devices.append(CPU if feature_devices else fake_gpu)
        self.storage_device = feature_devices[-1]

    def fail_in_second_epoch(self, batch):
        if next(step_indices) >= 13 and feature_devices[-1] != CPU:
            raise error
        return original_step(self, batch)

    monkeypatch.setattr(LoadedArrays, "move_to_device", record_move)
    monkeypatch.setattr(Trainer, "step", fail_in_second_epoch)
    assert train_weights(toy_cache) == expected
    assert feature_devices == [fake_gpu, CPU]


def test_features_larger_than_gpu_memory_stay_on_host(toy_cache, monkeypatch, caplog):
    expected = train_weights(toy_cache)
    original_move = LoadedArrays.move_to_device

    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    def move_to_full_gpu(self, device):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "to", raise_out_of_memory)
            original_move(self, torch.device("cuda"))

    monkeypatch.setattr(LoadedArrays, "move_to_device", move_to_full_gpu)
    with caplog.at_level("INFO", "svcr"):
        assert train_weights(toy_cache) == expected
    assert "stay in the host's memory" in caplog.text

    monkeypatch.setattr(Trainer, "step", raise_out_of_memory)
    with pytest.raises(svcr.SvcrError, match="Lower batch_size"):
        train_weights(toy_cache)


def test_training_preserves_matmul_precision_setting(toy_cache, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    assert svcr.train_model(cache=toy_cache, overrides=toy.TINY_OVERRIDES | {"epochs": 1}).finished
    assert matmul.fp32_precision == "tf32"
