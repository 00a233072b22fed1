"""Which runs a study trains, reuses and resumes, and how it reports failed runs."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import toy
from click.testing import CliRunner
from matplotlib.figure import Figure

import svcr
from svcr.ablation import tables, worker
from svcr.cli import main
from svcr.inference.cached import CachedPredictor
from svcr.runs.run import WEIGHTS_FILE, Run
from svcr.train import dataset
from svcr.train.command import Training

SINGLE_VARIANT_STUDY = "[variants.only]"
MIXED_FEATURES_STUDY = """
[variants]
all = {}
few = { anchors = 2, experts = ["tint"] }
swapped = { experts = ["tint", "ink"] }
"""


@pytest.fixture(autouse=True)
def disable_plots(monkeypatch):
    """Plotting takes longer than training in these tests."""
    monkeypatch.setattr(tables, "plot_results", lambda *_: Figure(figsize=(1, 1)))


def count_calls(monkeypatch, owner, name):
    """Patch `owner.name`, and return a list that gets one item per call."""
    calls = []
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(1) or original(*arguments))
    return calls


def read_weights(result):
    return [Path(run, WEIGHTS_FILE).read_bytes() for run in result.results["run"]]


@pytest.mark.parametrize("memory_gb", ["100", "0"], ids=["in memory", "from disk"])
def test_study_loads_features_once_and_matches_train_model(
    run_study, study_cache, fast_overrides, monkeypatch, memory_gb
):
    monkeypatch.setenv("SVCR_MEMORY_GB", memory_gb)
    load_calls = count_calls(monkeypatch, dataset, "LoadedArrays")
    result = run_study(MIXED_FEATURES_STUDY)
    assert len(load_calls) == 1
    changes = {}, {"anchors": 2, "experts": ["tint"]}, {"experts": ["tint", "ink"]}
    runs = [svcr.train_model(cache=study_cache, overrides=fast_overrides | change, device="cpu") for change in changes]
    assert read_weights(result) == [(run.folder / WEIGHTS_FILE).read_bytes() for run in runs]
    assert list(result.results["accuracy"]) == [svcr.evaluate(run, "toy/val")[0].accuracy for run in runs]
    assert not worker._CORPUS_CACHE


def test_equivalent_recipes_and_lambda_values_share_one_run(run_study, monkeypatch):
    fit_calls = count_calls(monkeypatch, Training, "fit")
    shared_settings = "[set]\nloss_pair = 1e-9\nloss_cons = 0\n"  # the pair branch is trained, so lambda matters
    variants = '[variants]\na = {}\nb = { experts = "ink,tint", detector = "squares" }\n'
    result = run_study(f"{shared_settings}{variants}[grid]\nlambda = [0, 1]")
    assert len(fit_calls) == 1
    run = result.results["run"][0]
    expected = [svcr.evaluate(run, "toy/val", overrides={"lambda": value})[0].accuracy for value in (0, 1)]
    assert expected[0] != expected[1]
    assert list(result.results["accuracy"]) == expected * 2


def test_restart_computes_only_missing_or_corrupt_results(run_study, monkeypatch):
    first = run_study(SINGLE_VARIANT_STUDY)
    fit_calls = count_calls(monkeypatch, Training, "fit")
    evaluate_calls = count_calls(monkeypatch, CachedPredictor, "predict")
    pd.testing.assert_frame_equal(run_study(SINGLE_VARIANT_STUDY).results, first.results)
    assert (len(fit_calls), len(evaluate_calls)) == (0, 0)

    next(Path(first.results["run"][0], "scores").iterdir()).write_text("{")
    pd.testing.assert_frame_equal(run_study(SINGLE_VARIANT_STUDY).results, first.results)
    assert (len(fit_calls), len(evaluate_calls)) == (0, 1)

    assert set(run_study(SINGLE_VARIANT_STUDY, splits="toy/train", seeds=2).results["split"]) == {"toy/val", "toy/test"}
    assert (len(fit_calls), len(evaluate_calls)) == (1, 4)


def test_interrupted_run_resumes(run_study, fast_overrides, monkeypatch, caplog):
    overrides = fast_overrides | {"epochs": 2}
    write_checkpoint = Run.write_checkpoint

    def write_checkpoint_and_interrupt(*arguments):
        write_checkpoint(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "write_checkpoint", write_checkpoint_and_interrupt)
        run_study(SINGLE_VARIANT_STUDY, overrides=overrides)
    with caplog.at_level("INFO", "svcr"):
        resumed = run_study(SINGLE_VARIANT_STUDY, overrides=overrides)
    assert "Resuming after epoch 1" in caplog.text
    assert read_weights(resumed) == read_weights(run_study(SINGLE_VARIANT_STUDY, overrides=overrides, out="fresh"))


def test_changed_settings_data_or_models_get_separate_runs(run_study, fast_overrides, tmp_path):
    def compute_result_row(train_seed=0, val_seed=1, revision=1, **changes):
        toy.write_split(tmp_path / "data", "toy/train", 8, seed=train_seed)
        toy.write_split(tmp_path / "data", "toy/val", 4 + val_seed, seed=val_seed)
        shutil.rmtree("cache", ignore_errors=True)
        toy.extract_features(tmp_path / "data", "cache", experts=[toy.CentreColourExpert(revision=revision)])
        return run_study(SINGLE_VARIANT_STUDY, cache="cache", overrides=fast_overrides | changes).results.iloc[0]

    first, other_val = compute_result_row(), compute_result_row(val_seed=2)
    assert other_val["run"] == first["run"]
    assert (first["sentences"], other_val["sentences"]) == (5, 6)
    other_rows = [compute_result_row(train_seed=5), compute_result_row(revision=2), compute_result_row(clip=1)]
    words = Path(fast_overrides["word_vectors"])
    words.write_text(words.read_text().replace("1", "2"))
    assert len({row["run"] for row in [first, *other_rows, compute_result_row()]}) == 5


def test_failed_seed_is_reported_and_variant_has_no_mean(run_study, monkeypatch):
    fit = Training.fit
    study = "[grid]\nuor = [true, false]"

    def fail_one_run(training, *arguments):
        if not training.recipe.uor and training.record.seed == 0:
            raise RuntimeError("out of memory")
        return fit(training, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Training, "fit", fail_one_run)
        result = run_study(study, seeds=2)
    assert result.failures == ["uor=false, seed 0: RuntimeError: out of memory"]
    assert list(result.results["status"]) == ["done", "done", "failed", "done"]
    assert result.summary.loc[1, ["mean", "difference"]].isna().all()
    assert "failed (1 of 2)" in str(result)
    assert run_study(study, seeds=2).failures == []


def test_command_exits_with_error_if_run_fails(study_cache, fast_overrides):
    Path("grid.toml").write_text("[grid]\ntemperature = [1e-45, 0.1]")
    settings = [f"--set={key}={value}" for key, value in fast_overrides.items()]
    result = CliRunner().invoke(main, ["ablate", "grid.toml", f"--cache={study_cache}", "--seeds=1", *settings])
    assert result.exit_code == 1
    assert "temperature=1e-45, seed 0: Training stopped" in result.stderr
    results = pd.read_csv(next(Path("studies/grid").glob("*/results.csv")))
    assert list(results["status"]) == ["failed", "failed", "done", "done"]


def test_multithreaded_dask_worker_gives_same_weights(run_study):
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **options) as cluster:
        remote = run_study(MIXED_FEATURES_STUDY, scheduler=cluster.scheduler_address, out="remote")
    assert read_weights(remote) == read_weights(run_study(MIXED_FEATURES_STUDY, out="local"))
