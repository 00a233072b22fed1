"""`--use-boxes`, and training on labels that were corrected in Label Studio."""

import json
from pathlib import Path

import pandas as pd
import pytest
import toy

import svcr
from svcr.data.sentences import BOX_COLUMNS

MODELS = toy.SquareDetector(), toy.CentreColourExpert()


def sample_topmost_scene(rng):
    """Every image has the same phrase and colour, so only a true box identifies the target square."""
    cells = list(
        zip(rng.integers(toy.GRID_SIZE, size=3).tolist(), sorted(rng.permutation(toy.GRID_SIZE)[:3]), strict=True)
    )
    return dict.fromkeys(cells, "red"), "the square", cells[0]


@pytest.fixture(scope="module")
def half_annotated_cache(tmp_path_factory):
    data = tmp_path_factory.mktemp("half-boxed")
    table = pd.read_csv(path := toy.write_split(data, "toy/train", 96, scene=sample_topmost_scene))
    table.loc[48:, BOX_COLUMNS] = None
    table.to_csv(path, index=False)
    toy.write_split(data, "toy/val", 30, seed=1, scene=sample_topmost_scene)
    return toy.extract_features(data, data / "cache").cache


@pytest.mark.parametrize("recipe", ["paper", "plus"])
def test_true_boxes_are_used_and_reported_only_with_use_boxes(half_annotated_cache, short_overrides, recipe):
    options = {"cache": half_annotated_cache, "recipe": recipe, "overrides": short_overrides | {"epochs": 12}}
    weak_run, supervised_run = (svcr.train_model(**options, use_boxes=enabled) for enabled in (False, True))
    (weak_result,), (supervised_result,) = svcr.evaluate(weak_run), svcr.evaluate(supervised_run)
    assert weak_result.accuracy < 75 and supervised_result.accuracy > 85
    assert (
        weak_run.record.boxes,
        weak_result.training_boxes,
        supervised_run.record.boxes,
        supervised_result.training_boxes,
    ) == (0, 0, 48, 48)
    assert "Training used 48 true boxes" in svcr.write_report(supervised_run).read_text()

    fine_tuned_run = svcr.train_model(cache=half_annotated_cache, from_run=supervised_run, overrides={"epochs": 1})
    assert "L_box" not in fine_tuned_run.metrics[0] and fine_tuned_run.record.boxes == 48


def test_study_supports_use_boxes_variant(half_annotated_cache, short_overrides):
    Path("study.toml").write_text("[variants]\nweak = {}\nsupervised = { use_boxes = true }")
    study = svcr.ablate("study.toml", cache=half_annotated_cache, overrides=short_overrides, seeds=1)
    assert [svcr.Run(run).record.boxes for run in study.results["run"]] == [0, 48]
    assert any("48 true boxes" in note for note in study.notes)


def test_invalid_box_is_logged_and_disables_all_boxes_of_its_split(train, tmp_path, caplog):
    table = pd.read_csv(path := toy.write_split(tmp_path, "toy/train", 8)).astype({"x1": object})
    table.loc[3, "x1"] = "about 5"
    table.to_csv(path, index=False)
    with caplog.at_level("INFO", "svcr"):
        toy.extract_features(tmp_path, "cache", "toy/train")
    assert "train.csv row 5" in caplog.text
    with pytest.raises(svcr.SvcrError, match="no box to use"):
        train(cache="cache", use_boxes=True)


def test_label_studio_corrections_are_trained_on_and_preserved_by_label(toy_run, train):
    svcr.label(toy_run, "toy/val", out="tasks.json", format="labelstudio")
    tasks = json.loads(Path("tasks.json").read_text())
    scores = [task["predictions"][0]["score"] for task in tasks]
    assert scores == sorted(scores) and tasks[0]["data"]["image"].startswith("/data/local-files/?d=images/")
    (accepted_box,), (moved_box,) = (task["predictions"][0]["result"] for task in tasks[:2])
    moved_box["value"] |= {"x": 25, "y": 50, "width": 12.5, "height": 25}
    annotations_by_task = [[{"result": [accepted_box]}], [{"result": [moved_box]}], [{"result": []}]] + [[]] * 37
    exported_tasks = [
        task | {"annotations": annotations, "predictions": [1]}
        for task, annotations in zip(tasks, annotations_by_task, strict=True)
    ]
    Path("data/mine").mkdir(parents=True)
    Path("data/mine/train.json").write_text(json.dumps(exported_tasks))

    toy.extract_features(Path("data"), "cache", "mine/train")
    run = train(cache="cache", use_boxes=True)
    assert (run.record.boxes, run.record.splits[0].sentences) == (2, 39)
    summary = svcr.label(run, out="labels.jsonl")
    labels = pd.read_json("labels.jsonl", lines=True)
    assert "37 model-labelled boxes and 2 of yours" in str(summary)
    assert labels["given"].tolist() == [True] * 2 + [False] * 37 and labels.loc[1, BOX_COLUMNS].tolist() == [
        16,
        32,
        24,
        48,
    ]

    svcr.label(run, out="ignored.jsonl", use_boxes=False)
    svcr.label(run, table="data/mine/train.json", out="table.jsonl", models=MODELS)
    assert "given" not in Path("ignored.jsonl").read_text()
    assert pd.read_json("table.jsonl", lines=True).loc[1, BOX_COLUMNS].tolist() == [16, 32, 24, 48]
