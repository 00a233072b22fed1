"""Training on evaluation images is rejected by default, and otherwise reported with every result."""

from pathlib import Path

import pytest
import toy

import svcr
from svcr import SvcrError
from svcr.cache.store import Cache


@pytest.fixture
def project_with_leak(project):
    """The project, with an additional split other/train that has the same images as toy/val."""
    toy.write_split(Path("data"), "other/train", 8, seed=1)
    toy.extract_features("data", "svcr-cache", ["other/train"])
    return project


def test_default_splits_reject_evaluation_images_of_another_dataset(project_with_leak, short_overrides, command):
    with pytest.raises(SvcrError, match=r"(?s)other/train holds 8 images of toy/val.*--split"):
        svcr.train_model(overrides=short_overrides)
    assert command("cache", "remove", "other/train").exit_code == 0
    assert sorted(Cache("svcr-cache").list_split_names()) == ["toy/train", "toy/val"]
    assert command("cache", "verify").exit_code == 0
    assert svcr.train_model(overrides=short_overrides).finished


def test_default_splits_reject_trainval_that_overlaps_val(project, short_overrides):
    toy.write_split(Path("data"), "toy/trainval", 8, seed=1)
    toy.extract_features("data", "svcr-cache", ["toy/trainval"])
    with pytest.raises(SvcrError, match="toy/trainval holds 8 images of toy/val"):
        svcr.train_model(overrides=short_overrides)


def test_explicit_leaking_splits_add_caveat_to_every_output(project_with_leak, short_overrides, command):
    run = svcr.train_model(["toy/train", "other/train"], overrides=short_overrides)
    (caveat,) = [text for text in svcr.evaluate(run)[0].summary()["caveats"] if "trained on" in text]
    command("report", run.folder, "--out", "report.html")
    Path("one.toml").write_text("[variants.only]")
    study = svcr.ablate("one.toml", ["other/train", "toy/val"], overrides=short_overrides, seeds=1)
    eval_output = command("eval", run.folder).output
    paths = [study.folder / name for name in ("table.md", "table.tex", "table.csv", "summary.csv")]
    paths += [run.folder / "eval/toy-val.json", Path("report.html")]
    assert caveat in eval_output
    assert all(caveat in path.read_text() for path in paths)
