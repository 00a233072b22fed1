"""Reproducibility, resuming, overwrite protection and integrity checks of runs."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import pandas as pd
import pytest
import torch
import toy

import svcr
from svcr.files import hash_file, read_with_checksum, write_with_checksum
from svcr.inference import features

BOX = ["x1", "y1", "x2", "y2"]
OVERWRITE_ERROR = "already exists, so it is not overwritten"
KILLED_IN_THIRD_EPOCH_SCRIPT = """
import json, os, signal, sys
import svcr
from svcr.train.loop import Trainer

update_ema = Trainer.update_ema
Trainer.update_ema = lambda self, step: os.kill(os.getpid(), signal.SIGKILL) if step == 5 else update_ema(self, step)
svcr.train_model(cache=sys.argv[1], overrides=json.loads(sys.argv[2]), device="cpu")
"""


def hash_weights(run):
    return hash_file(run.folder / "weights.safetensors")


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


@pytest.fixture
def interrupted_run(train):
    """The directory of a run that stopped after its first checkpoint."""
    with toy.stop_at_first_checkpoint():
        train(out="run")
    return Path("run")


@pytest.mark.parametrize("recipe", ["paper", "plus"])
def test_true_boxes_do_not_affect_weights(train, tiny_data, recipe):
    expected = hash_weights(train(recipe=recipe))
    table = pd.read_csv(tiny_data / "toy/train.csv")
    scrambled = table.copy()
    scrambled[BOX] = table[BOX].to_numpy()[::-1]
    for name, modified_table in {"scrambled": scrambled, "absent": table.drop(columns=BOX)}.items():
        data = Path(shutil.copytree(tiny_data, name))
        modified_table.to_csv(data / "toy/train.csv", index=False)
        toy.extract_features(data, data / "cache", "toy/train")
        assert hash_weights(train(cache=data / "cache", recipe=recipe)) == expected, name


def test_seed_determines_weights_and_each_run_gets_new_directory(train):
    rng_state = torch.get_rng_state()
    first = train()
    assert torch.equal(torch.get_rng_state(), rng_state)
    torch.rand(3)
    repeated, reseeded = train(), train(seed=1)
    assert hash_weights(first) == hash_weights(repeated) != hash_weights(reseeded)
    assert [run.folder.name for run in (first, repeated, reseeded)] == ["001-paper", "002-paper", "003-paper"]


def test_killed_run_resumes_to_identical_weights(train, tiny_cache, short_overrides, caplog):
    arguments = [str(tiny_cache), json.dumps(short_overrides | {"epochs": 4})]
    assert (
        subprocess.run([sys.executable, "-c", KILLED_IN_THIRD_EPOCH_SCRIPT, *arguments]).returncode == -signal.SIGKILL
    )
    with pytest.raises(svcr.SvcrError, match="has not finished"):
        svcr.evaluate("runs/001-paper")
    Path("runs/001-paper/checkpoint.safetensors.0a1b2c3d.unfinished").touch()

    with caplog.at_level("INFO", "svcr"):
        resumed = train(epochs=4)
    uninterrupted = train(epochs=4)
    assert "Resuming after epoch" in caplog.text
    assert resumed.folder.name == "001-paper"
    assert hash_weights(resumed) == hash_weights(uninterrupted)
    assert [epoch["L_una"] for epoch in resumed.metrics] == [epoch["L_una"] for epoch in uninterrupted.metrics]
    assert {path.name for path in resumed.folder.iterdir()} == {path.name for path in uninterrupted.folder.iterdir()}


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "word-vectors.safetensors", "tokenizer.json"])
def test_resume_rejects_corrupt_file(train, interrupted_run, name):
    flip_bit(interrupted_run / name)
    with pytest.raises(svcr.SvcrError, match=r"can't resume\. Delete .*checkpoint"):
        train(out=interrupted_run)
    (interrupted_run / "checkpoint.safetensors").unlink()
    assert hash_weights(train(out=interrupted_run)) == hash_weights(train())


def test_unfinished_run_is_not_modified_by_different_or_concurrent_training(train, interrupted_run):
    files_before = read_files(interrupted_run)
    for changes in ({"seed": 1}, {"epochs": 3}, {"splits": "toy/val"}):
        with pytest.raises(svcr.SvcrError, match=OVERWRITE_ERROR):
            train(out=interrupted_run, **changes)
    with filelock.FileLock(interrupted_run / "training.lock"), pytest.raises(svcr.SvcrError, match=OVERWRITE_ERROR):
        train(out=interrupted_run)
    assert read_files(interrupted_run) == files_before


def test_train_does_not_overwrite_existing_files(train):
    train(out="finished")
    shutil.copytree("finished", "without-record", ignore=shutil.ignore_patterns("run.json"))
    with pytest.raises(svcr.SvcrError, match="no vector"):
        Path("empty.txt").touch()
        train(out="failed", word_vectors="empty.txt")
    Path("user-files").mkdir()
    for directory in ("user-files", "failed"):
        Path(directory, "recipe.toml").write_text("# written by the user")
    files_before = read_files(".")
    for out in ("finished", "without-record", "user-files", "failed", "user-files/recipe.toml", "."):
        with pytest.raises(svcr.SvcrError, match=OVERWRITE_ERROR):
            train(out=out)
    assert read_files(".") == files_before


def test_run_interrupted_during_creation_restarts(train, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("svcr.runs.run.write_with_checksum", raise_interrupt)
        train(out="run")
    assert train(out="run").finished


def test_run_file_modes_follow_umask(train):
    Path("reference").touch()
    files = [path for path in train().folder.iterdir() if path.name != "training.lock"]
    assert {path.stat().st_mode for path in files} == {Path("reference").stat().st_mode}


def test_non_finite_loss_raises_error_with_loss_name_and_step(train):
    with pytest.raises(svcr.SvcrError, match=r"L_una became nan at step 1\b.*temperature"):
        train(out="run", temperature=1e-45)
    assert not Path("run/weights.safetensors").exists()


@pytest.mark.parametrize("recipe", ["paper", "plus"])
def test_streamed_features_give_identical_results(train, monkeypatch, caplog, recipe):
    in_memory = train(recipe=recipe)
    (expected,) = svcr.evaluate(in_memory)
    monkeypatch.setenv("SVCR_MEMORY_GB", "0")
    with caplog.at_level("INFO", features.__name__):
        streamed = train(recipe=recipe)
    assert "read from disk" in caplog.text
    assert hash_weights(streamed) == hash_weights(in_memory)
    pd.testing.assert_frame_equal(svcr.evaluate(streamed)[0].predictions, expected.predictions)


def test_detector_is_selected_by_name_when_cache_has_two(train, tiny_data, tiny_cache):
    shutil.copytree(tiny_cache, "cache")
    toy.extract_features(tiny_data, "cache", detector=toy.SquareDetector("other", revision=2))
    with pytest.raises(svcr.SvcrError, match=r"(?s)--set detector=NAME.*squares.*other"):
        train(cache="cache")
    assert hash_weights(train(cache="cache", detector="squares")) == hash_weights(train())
    assert svcr.evaluate(train(cache="cache", detector="other"))[0].detector == "other"


def test_newer_run_format_is_rejected(train):
    record_path = train(out="run").folder / "run.json"
    write_with_checksum(
        record_path, read_with_checksum(record_path) | {"format_version": 99, "models": "of another shape"}
    )
    with pytest.raises(svcr.SvcrError, match=r"run format 99.*Upgrade"):
        svcr.evaluate("run")


def test_error_names_corrupt_or_missing_run_file(train):
    directory = train().folder
    for name in [*read_with_checksum(directory / "checksums.json"), "run.json", "checksums.json"]:
        # A run without checksums.json is unfinished, not corrupt.
        for corrupt in (flip_bit,) if name == "checksums.json" else (flip_bit, Path.unlink):
            copy = Path(shutil.copytree(directory, f"{corrupt.__name__}-{name.split('.')[0]}"))
            corrupt(copy / name)
            with pytest.raises(svcr.SvcrError, match=name):
                svcr.evaluate(copy)
