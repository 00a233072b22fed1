import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import toy

import svcr
from svcr.data import splits
from svcr.data.standard import read_transvg
from svcr.evaluation.result import PREDICTED_BOX_COLUMNS, format_evaluations
from svcr.inference import cached

RED_BOX = toy.get_cell_box((0, 0))  # the text-blind prediction, since a tie goes to the first anchor
BLUE_BOX = toy.get_cell_box((2, 1))


@pytest.fixture(scope="module")
def known_cache(toy_data, tmp_path_factory):
    """Six sentences whose outcomes are known, and one with a missing image."""
    data = tmp_path_factory.mktemp("known")
    rng = np.random.default_rng(0)
    (data / "known").mkdir()
    toy.render_scene({(0, 0): "red", (2, 1): "blue"}, rng).save(data / "known/two.png")
    toy.render_scene({}, rng).save(data / "known/none.png")
    training_row = pd.read_csv(toy_data / "toy/train.csv").iloc[0]
    shutil.copy(toy_data / "toy" / training_row["image"], data / "known/renamed.png")
    rows = [
        ("two.png", "the red square", *RED_BOX),  # correct, and so is text-blind
        ("two.png", "the blue square", *BLUE_BOX),  # correct
        ("two.png", "blue square", *RED_BOX),  # wrong anchor, but text-blind is correct
        ("two.png", "the red square", 2, 2, 14, 8),  # an IoU of exactly 0.5 is incorrect
        ("none.png", "square", *RED_BOX),
        ("renamed.png", "square", 0, 0, 64, 64),
        ("missing.png", "square", *RED_BOX),
    ]
    table = pd.DataFrame(rows, columns=["image", "text", "x1", "y1", "x2", "y2"])
    table.to_csv(data / "known/val.csv", index=False)
    table[["image", "text"]].to_csv(data / "known/boxless.csv", index=False)
    return toy.extract_features(data, data / "cache", ["known/val", "known/boxless"], skip_bad_images=True).cache


@pytest.fixture
def known_result(toy_run, known_cache):
    (result,) = svcr.evaluate(toy_run, cache=known_cache, out="eval")
    return result


def test_metrics_match_known_outcomes(known_result):
    percentages = (
        known_result.accuracy,
        known_result.ceiling,
        known_result.text_blind,
        known_result.no_anchor,
        known_result.wrong_anchor,
    )
    assert percentages == pytest.approx([100 * count / 6 for count in (2, 3, 2, 3, 1)])
    assert (known_result.sentences, known_result.left_out, known_result.images, known_result.trained_on_images) == (
        6,
        1,
        3,
        1,
    )
    assert known_result.breakdown["colour"] == {"sentences": 4, "accuracy": 50}
    assert known_result.breakdown["1-2 words"] == {"sentences": 3, "accuracy": 0}
    assert known_result.breakdown["negation"] == {"sentences": 0, "accuracy": None}
    assert "6 33.3 50.0 33.3 1 of 3 - 1 " in " ".join(format_evaluations([known_result]).split())


def test_evaluate_saves_summary_and_all_predictions(known_result):
    assert json.loads(Path("eval/known-val.json").read_text()) == known_result.summary()
    saved = [json.loads(line) for line in Path("eval/known-val.jsonl").read_text().splitlines()]
    boxes = [tuple(row[column] for column in PREDICTED_BOX_COLUMNS) for row in saved]
    assert boxes[:5] == [RED_BOX, BLUE_BOX, BLUE_BOX, RED_BOX, (None,) * 4]
    assert [row["iou"] for row in saved[:5]] == [1, 1, 0, 0.5, None]


@pytest.mark.parametrize(("official_sentence_count", "expected_official"), [(None, None), (6, True), (7, False)])
def test_official_requires_official_sentence_count(
    toy_run, known_cache, monkeypatch, official_sentence_count, expected_official
):
    if official_sentence_count:
        monkeypatch.setitem(splits.OFFICIAL_COUNTS, "known/val", (6, official_sentence_count))
    (result,) = svcr.evaluate(toy_run, cache=known_cache, out="eval")
    assert result.official is expected_official
    assert ("may have been trained" in format_evaluations([result])) == (expected_official is not None)
    assert "may have been trained" not in format_evaluations([replace(result, leak_free=True)])


def test_caveats_count_sentences_omitted_from_training(train, known_cache):
    run = train("known/boxless", cache=known_cache)
    assert "Training left out 1 sentences" in format_evaluations(svcr.evaluate(run))


def test_evaluate_rejects_split_without_boxes(toy_run, known_cache):
    with pytest.raises(svcr.SvcrError, match=r"6 of the 6 sentences.*svcr label"):
        svcr.evaluate(toy_run, "known/boxless", cache=known_cache)


@pytest.mark.parametrize(
    "other_models",
    [{"detector": toy.SquareDetector(revision=2)}, {"experts": [toy.CentreColourExpert(revision=2)]}, {"experts": []}],
)
def test_evaluate_rejects_cache_with_different_frozen_models(toy_run, tiny_data, other_models):
    toy.extract_features(tiny_data, "cache", "toy/val", **other_models)
    with pytest.raises(svcr.SvcrError, match="has other models"):
        svcr.evaluate(toy_run, cache="cache")


def test_overrides_accept_only_inference_settings_and_save_to_subdirectory(train):
    run = train()
    (baseline,) = svcr.evaluate(run)
    (overridden,) = svcr.evaluate(run, overrides={"lambda": "0"})
    assert not baseline.predictions["score"].equals(overridden.predictions["score"])
    assert {str(path.relative_to(run)) for path in run.folder.rglob("toy-val.json")} == {
        "eval/toy-val.json",
        "eval/lambda=0.0/toy-val.json",
    }
    with pytest.raises(svcr.SvcrError, match="Cannot override anchors"):
        svcr.evaluate(run, overrides={"anchors": 4})


def test_study_reloads_evaluation_features_only_when_arrays_differ(tiny_cache, short_overrides, monkeypatch):
    loaded_anchor_counts = []
    load_arrays = cached.LoadedArrays

    def record_load(cache, columns, anchor_count, *arguments):
        loaded_anchor_counts.append(anchor_count)
        return load_arrays(cache, columns, anchor_count, *arguments)

    monkeypatch.setattr(cached, "LoadedArrays", record_load)
    Path("grid.toml").write_text("[grid]\nanchors = [2, 6]\nlambda = [0, 1]")
    results = svcr.ablate("grid.toml", cache=tiny_cache, overrides=short_overrides, seeds=1).results
    assert loaded_anchor_counts == [2, 6]
    assert list(results["accuracy"][::2]) == [
        svcr.evaluate(run, overrides={"lambda": 0})[0].accuracy for run in results["run"][::2]
    ]


@pytest.mark.parametrize("dataset", ["refcoco", "referit"])
@pytest.mark.parametrize("image", ["/photos/IMG_12.jpg", "/photos/12.jpg"])
def test_read_transvg_rejects_custom_image_in_standard_dataset(dataset, image):
    torch.save([(image, "", [1, 2, 3, 4], "zebra", [])], "labels.pth")
    with pytest.raises(svcr.SvcrError, match=f"not one of {dataset}'s images"):
        read_transvg(Path("labels.pth"), dataset, str)
