"""The files of earlier releases still load and give the same results. `released.py` wrote each archive."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import released
import toy

import svcr
from svcr.files import read_with_checksum, write_with_checksum
from svcr.guide.config import GuideConfig
from svcr.model.fusion import PairCalibration


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.zip")), ids=lambda archive: archive.stem)
def expected(request, tmp_path):
    """A release's expected results. Its files are unpacked into the working directory."""
    shutil.unpack_archive(request.param, tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


def assert_same_answers(actual, expected, tolerance=1e-5):
    pd.testing.assert_frame_equal(pd.DataFrame(actual), pd.DataFrame(expected), rtol=0, atol=tolerance)


def test_released_cache_verifies_and_has_expected_contents(expected):
    assert svcr.verify_cache("cache") == []
    assert released.hash_cache_contents("cache") == expected["cache"]


def test_released_cache_is_reused_and_extended(expected):
    detector, *experts = released.build_models()
    toy.write_split(Path("data"), "toy/test", 3, seed=2)
    splits = [*released.SPLITS, "toy/test"]
    options = {"experts": [*experts, "vlm=vlm"], "crops": 2} if Path("vlm").exists() else {"experts": experts}
    assert toy.extract_features(Path("data"), "cache", splits, detector=detector, **options).computed == 3
    assert released.hash_cache_contents("cache") == expected["cache"]


def test_released_export_imports_with_expected_contents(expected):
    svcr.import_cache("export.h5", "imported")
    assert svcr.verify_cache("imported") == []
    assert released.hash_cache_contents("imported") == expected["cache"]


@pytest.mark.parametrize("name", ["paper", "plus", "calibrated", "guided"])
def test_released_run_gives_expected_answers(expected, name):
    if name not in expected:
        pytest.skip("this release stored no such run")
    assert_same_answers(released.compute_answers(name), expected[name])

    predictor = svcr.Predictor(name, models=released.build_models(), device="cpu")
    tolerance = 1e-2 if name == "guided" else 1e-5  # the predictor recomputes the vlm's features
    for row, expected_answer in zip(pd.read_csv("data/toy/val.csv").itertuples(), expected[name], strict=True):
        answer = predictor.embed(f"data/toy/{row.image}").find(row.text)
        assert answer.box == tuple(
            expected_answer[f"predicted_{coordinate}"] for coordinate in ("x1", "y1", "x2", "y2")
        )
        assert answer.score == pytest.approx(expected_answer["score"], abs=tolerance)


@pytest.mark.parametrize("name", ["paper", "plus"])
def test_released_run_is_reported_from_saved_evaluation(expected, name):
    shutil.rmtree("cache")
    assert len(svcr.Run(name).metrics) == released.SETTINGS["epochs"]
    assert pd.read_csv("data/toy/val.csv")["text"][0] in svcr.write_report(name).read_text()


@pytest.mark.parametrize("changes", [{"temperature": 0.2}, {"pair_temperature": 0.2}, {"consistency_temperature": 2}])
def test_unfinished_run_is_not_resumed_with_different_settings(expected, changes):
    settings = released.RUNS["unfinished"][1] | changes
    with pytest.raises(svcr.SvcrError, match="already exists, so it is not overwritten"):
        svcr.train_model(cache="cache", overrides=settings, out="unfinished", device="cpu")


def test_unfinished_run_resumes_from_checkpoint(expected, caplog):
    (first_epoch,) = svcr.Run("unfinished").metrics
    run = released.train_run("unfinished", out="unfinished")
    assert run.finished and run.metrics[0] == first_epoch
    if run.record.format_version > 1:
        assert_same_answers(released.compute_answers(run), expected["unfinished"], tolerance=1e-3)
    else:  # format 1's L_pair has been removed, so training cannot reproduce its weights
        assert "subject_encoding=alone" in caplog.text and "pair_pooling=image and pair_mass=15" in caplog.text
        assert run.read_weights()[1] == PairCalibration()


def test_stored_recipe_file_reproduces_run_settings(expected):
    retrained_run = svcr.train_model(cache="cache", recipe="paper/recipe.toml", device="cpu")
    assert retrained_run.recipe.values() == svcr.Run("paper").recipe.values()
    assert retrained_run.recipe.subject_encoding == (
        "alone" if svcr.Run("paper").record.format_version == 1 else "pooled"
    )


def test_guided_run_uses_stored_guide_config(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("66136d9.zip"), tmp_path)
    expected = json.loads(Path("expected.json").read_text())
    new_answers = released.compute_answers(released.train_run("guided", out="new"))
    assert svcr.Run("guided").record.guide_config.model_fields_set == set(GuideConfig.model_fields)

    assert_same_answers(released.compute_answers("guided"), expected["guided"])
    assert_same_answers(released.label_instances("guided", exclusive=False), expected["instances"], tolerance=2e-4)

    record = read_with_checksum(Path("new/run.json"))
    assert record["guide_config"].keys() == GuideConfig.model_fields.keys()
    write_with_checksum(Path("new/run.json"), record | {"guide_config": record["guide_config"] | {"subject_weight": 2}})
    assert released.compute_answers("new") != new_answers


def test_removed_settings_are_reported_by_name(tmp_path, caplog):
    shutil.unpack_archive(Path(__file__).with_name("66136d9.zip"), tmp_path)
    svcr.train_model(cache="cache", from_run="calibrated", overrides={"epochs": 1}, device="cpu")
    assert "calibrated used pair_pooling and pair_mass" in caplog.text
    with pytest.raises(svcr.SvcrError, match=r"pair_pooling was removed in svcr 0\.3\.0"):
        svcr.Recipe.load(shutil.copy("paper/recipe.toml", "copy.toml"))
