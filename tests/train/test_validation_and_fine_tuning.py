"""`--val`, `--keep-best`, `--from`, and the per-epoch callbacks."""

import shutil
from pathlib import Path

import pytest
import torch
import toy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import svcr
from svcr.evaluation.result import format_evaluations
from svcr.train.validation import Validation


@pytest.fixture
def options(tiny_cache, short_overrides):
    return {"cache": tiny_cache, "overrides": short_overrides | {"epochs": 4}, "device": "cpu"}


def read_weight_bytes(run):
    return (run.folder / "weights.safetensors").read_bytes()


@pytest.mark.parametrize("recipe", ["paper", "plus"])
def test_validation_accuracy_matches_eval_and_does_not_affect_weights(options, caplog, recipe):
    reported_metrics = []
    with caplog.at_level("INFO", "svcr"):
        run = svcr.train_model(
            **options, recipe=recipe, val="toy/val", on_epoch=reported_metrics.append, tensorboard=True
        )
    accuracies = [epoch["toy/val"] for epoch in run.metrics]
    assert read_weight_bytes(run) == read_weight_bytes(svcr.train_model(**options, recipe=recipe))
    assert accuracies[-1] == svcr.evaluate(run)[0].accuracy
    assert reported_metrics == run.metrics and (run.kept_epoch, run.kept_best_on) == (4, [])
    assert f"toy/val {accuracies[0]:.1f}%" in caplog.text
    assert "Accuracy on toy/val" in svcr.write_report(run).read_text()
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("toy/val")
    assert [(event.step, event.value) for event in events] == list(enumerate(accuracies, 1))


def test_keep_best_survives_resume_and_is_reported(options, monkeypatch):
    states, accuracies = [], iter([90, 10, 20, 30])

    def measure_accuracy(validation, model):
        states.append(model.state_dict())
        return next(accuracies)

    monkeypatch.setattr(Validation, "measure_accuracy", measure_accuracy)
    options |= {"val": "toy/val", "out": "run"}
    with toy.stop_at_first_checkpoint():
        svcr.train_model(**options, keep_best=True)
    with pytest.raises(svcr.SvcrError, match="already exists, so it is not overwritten"):
        svcr.train_model(**options)
    run = svcr.train_model(**options, keep_best=True)

    torch.testing.assert_close(run.read_weights()[0], states[0], rtol=0, atol=0)
    assert not torch.equal(states[0]["uor.bases"], states[-1]["uor.bases"])
    assert run.kept_epoch == 1
    assert "1, the best on toy/val" in svcr.write_report(run).read_text()
    fine_tuned_run = svcr.train_model(cache=options["cache"], from_run=run)
    for evaluated_run in (run, fine_tuned_run):
        assert "kept its best epoch on toy/val" in format_evaluations(svcr.evaluate(evaluated_run))


def test_invalid_validation_options_are_rejected_before_training(options, tiny_data):
    with pytest.raises(svcr.SvcrError, match="--val"):
        svcr.train_model(**options, keep_best=True)
    shutil.copytree(tiny_data, "data")
    Path("data/toy/val.csv").write_text("image,text\nimages/val-1-0.png,the square")
    toy.extract_features(Path("data"), "cache")
    with pytest.raises(svcr.SvcrError, match="have no true box"):
        svcr.train_model(**options | {"cache": "cache"}, val="toy/val")
    assert not Path("runs").exists()


def test_from_run_inherits_weights_recipe_and_vocabulary(options, short_overrides, tiny_cache, tmp_path, caplog):
    vectors_path = Path(shutil.copy(short_overrides["word_vectors"], "words.txt"))
    first = svcr.train_model(
        "toy/val", cache=tiny_cache, recipe="small", overrides=short_overrides | {"word_vectors": vectors_path}
    )
    vectors_path.unlink()
    changes = {"learning_rate": 1e-12, "class_cue": True}
    with caplog.at_level("INFO", "svcr"):
        second = svcr.train_model(cache=tiny_cache, from_run=first.folder, overrides=changes)

    assert second.folder.name == "002-small"
    assert second.recipe.values() == first.recipe.values() | changes
    assert second.record.started_from.run == str(first.folder)
    assert "new: cues.classes" in caplog.text
    (first_weights, _), (second_weights, _) = first.read_weights(), second.read_weights()
    torch.testing.assert_close(second_weights["text.project.weight"], first_weights["text.project.weight"])
    assert svcr.evaluate(second, "toy/val")[0].trained_on_images == 8  # inherited from the first run
    assert "started from" in svcr.write_report(second).read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"width": 64}, "different shape"),
        ({"experts": []}, "keep its detector"),
        ({"word_vectors": "x"}, "word_vectors"),
    ],
)
def test_from_run_rejects_incompatible_settings(train, tiny_cache, change, message):
    with pytest.raises(svcr.SvcrError, match=message):
        svcr.train_model(cache=tiny_cache, from_run=train(), overrides=change)
