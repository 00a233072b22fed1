import shutil
from pathlib import Path

import pytest
import toy

import svcr
from svcr.runs.run import record_latest_run


@pytest.fixture
def project(tiny_data, short_overrides, monkeypatch):
    """The working directory, with data/, svcr-cache/ and one run, as after the README's commands."""
    shutil.copytree(tiny_data, "project/data")
    monkeypatch.chdir("project")
    toy.extract_features("data", "svcr-cache")
    record_latest_run(svcr.train_model(overrides=short_overrides | {"epochs": 1}).folder)
    return Path.cwd()


@pytest.fixture
def run_directory(project):
    """The relative path of the project's run."""
    return Path("runs/001-paper")
