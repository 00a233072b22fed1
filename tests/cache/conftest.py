import shutil

import pytest
import toy


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    """74 images, which need three chunks."""
    data = tmp_path_factory.mktemp("small-data")
    toy.write_split(data, "toy/train", 64, seed=0)
    toy.write_split(data, "toy/val", 10, seed=1)
    return data


@pytest.fixture(scope="session")
def reference_cache(small_data, tmp_path_factory):
    """The cache of an uninterrupted extraction. Tests modify only its copy, `cache`."""
    return toy.extract_features(small_data, tmp_path_factory.mktemp("small-cache")).cache


@pytest.fixture
def cache(reference_cache, tmp_path):
    return shutil.copytree(reference_cache, tmp_path / "cache")


@pytest.fixture
def data(small_data, tmp_path):
    return shutil.copytree(small_data, tmp_path / "data")
