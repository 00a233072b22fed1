import functools
import gc
import itertools
import logging
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import toy
from click.testing import CliRunner
from huggingface_hub.constants import HF_HOME

import svcr
from svcr.cache import hdf5
from svcr.cli import main
from svcr.device import is_native

INITIAL_DIRECTORY = Path.cwd()

if not find_spec("h5py"):  # as on Python 3.15
    hdf5.import_h5py = lambda: pytest.skip("h5py is not installed")


@pytest.fixture(scope="session")
def shared():
    """The directory of real data and weights, which cannot be stored in the repository."""
    if "SVCR_TEST_DATA" not in os.environ:
        pytest.skip("SVCR_TEST_DATA is not set")
    return INITIAL_DIRECTORY / os.environ["SVCR_TEST_DATA"]


@pytest.fixture(params=["cpu bf16", "cpu fp16", "cuda fp32", "cuda bf16", "cuda fp16"])
def backend(request):
    """A (device, precision) pair: each one except the reference, which is the CPU in fp32."""
    device, precision = request.param.split()
    if device == "cuda" and not (torch.cuda.is_available() and is_native(precision, torch.device(device))):
        pytest.skip(f"there is no GPU with {precision}")
    return torch.device(device), precision


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """A data directory with toy/train (160 images) and toy/val (40). Copy it before modifying it."""
    data = tmp_path_factory.mktemp("data")
    toy.write_split(data, "toy/train", 160, seed=0)
    toy.write_split(data, "toy/val", 40, seed=1)
    return data


@pytest.fixture(scope="session")
def toy_cache(toy_data, tmp_path_factory):
    """The cache of `toy_data`. Copy it before modifying it."""
    return toy.extract_features(toy_data, tmp_path_factory.mktemp("cache")).cache


@pytest.fixture(scope="session")
def toy_run(toy_cache, tmp_path_factory):
    """A run of the paper's recipe, trained on `toy_cache`."""
    return svcr.train_model(cache=toy_cache, overrides=toy.TINY_OVERRIDES, out=tmp_path_factory.mktemp("run"))


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    """Defaults such as runs/ are relative to the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def restore_thread_count():
    """ultralytics' `predict` permanently lowers torch's thread count, which changes the rounding in later tests."""
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(autouse=True)
def unfreeze_garbage_collector():
    """`svcr predict` freezes every live object, which suits only a process that is about to exit."""
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def short_overrides(tmp_path_factory):
    """Overrides for a two-epoch run, with one-hot word vectors that include each English letter."""
    words = ["the", "square", *toy.COLOURS, *"abcdefghijklmnopqrstuvwxyz,."]
    path = tmp_path_factory.mktemp("words") / "words.txt"
    lines = [" ".join([word, *("1" if word == other else "0" for other in words)]) for word in words]
    path.write_text("\n".join(lines))
    return toy.TINY_OVERRIDES | {"epochs": 2, "word_vectors": str(path)}


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """A data directory with toy/train (32 images) and toy/val (8). Copy it before modifying it."""
    data = tmp_path_factory.mktemp("few-data")
    toy.write_split(data, "toy/train", 32, seed=0)
    toy.write_split(data, "toy/val", 8, seed=1)
    return data


@pytest.fixture(scope="session")
def tiny_cache(tiny_data, tmp_path_factory):
    """The cache of `tiny_data`. Copy it before modifying it."""
    return toy.extract_features(tiny_data, tmp_path_factory.mktemp("few-cache")).cache


@pytest.fixture
def train(tiny_cache, short_overrides):
    """A function that trains a short run on the CPU. Its additional keywords override recipe settings."""

    def train_run(splits=(), cache=tiny_cache, recipe="paper", seed=0, out=None, **settings):
        overrides = short_overrides | settings
        return svcr.train_model(
            splits, cache=cache, recipe=recipe, overrides=overrides, seed=seed, out=out, device="cpu"
        )

    return train_run


@pytest.fixture(scope="session")
def sparse_cache(tmp_path_factory):
    """A cache whose images cycle through 0, 1 and 3 squares in each split."""
    square_counts = itertools.cycle([0, 1, 3])

    def sample_sparse_scene(rng):
        squares, text, target = toy.sample_colour_scene(rng)
        return dict(list(squares.items())[: next(square_counts)]), text, target

    data = tmp_path_factory.mktemp("sparse-data")
    toy.write_split(data, "toy/train", 24, seed=0, scene=sample_sparse_scene)
    toy.write_split(data, "toy/val", 6, seed=1, scene=sample_sparse_scene)
    return toy.extract_features(data, tmp_path_factory.mktemp("sparse-cache")).cache


@pytest.fixture
def command(monkeypatch):
    """A function that runs `svcr` in-process. An exception that would print a traceback fails the test."""
    log = logging.getLogger("svcr")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(autouse=True)
def isolate_user_cache(tmp_path_factory, monkeypatch):
    """Give each test an empty ~/.cache/svcr."""
    monkeypatch.setenv("HF_HOME", HF_HOME)  # its default is under XDG_CACHE_HOME, and downloads should be reused
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user-cache")))


@pytest.fixture(scope="session")
def get_seeded_vlm(tmp_path_factory):
    """A function that returns the directory of a small SigLIP or CLIP, saved once for each architecture."""

    @functools.cache
    def save_vlm(architecture="SiglipModel"):
        return toy.save_seeded_vlm(tmp_path_factory.mktemp("vlm"), architecture)

    return save_vlm


@pytest.fixture(scope="session")
def vlm_cache(tiny_data, get_seeded_vlm, tmp_path_factory):
    """The cache of `tiny_data`, with an additional vlm expert. Copy it before modifying it."""
    experts = [toy.CentreColourExpert(), f"vlm={get_seeded_vlm()}"]
    return toy.extract_features(
        tiny_data, tmp_path_factory.mktemp("vlm-cache"), experts=experts, crops=2, precision="fp32"
    ).cache
