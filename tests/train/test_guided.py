"""`guided` and `zero-shot`: integration with a randomly initialized vlm, and answers with the pretrained models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import toy
from PIL import Image

import svcr
from svcr.boxes import compute_exact_iou
from svcr.demo.sprites import OBJECT_CLASSES, render_sprite
from svcr.evaluation.result import PREDICTED_BOX_COLUMNS
from svcr.extract.detectors.ultralytics_yolos import import_ultralytics

MODELS = toy.SquareDetector(), toy.CentreColourExpert()


def test_guided_predictor_matches_evaluation_without_cache(train, vlm_cache):
    cache = shutil.copytree(vlm_cache, "cache")
    run = train(cache=cache, recipe="guided")
    (result,) = svcr.evaluate(run)
    assert "trained on captions" in result.summary()["caveats"][0]
    shutil.rmtree(cache)
    queries = result.predictions[["path", "text"]].rename(columns={"path": "image"})
    predictions = svcr.Predictor(run, models=MODELS).predict(queries)
    np.testing.assert_array_equal(predictions[["x1", "y1", "x2", "y2"]], result.predictions[PREDICTED_BOX_COLUMNS])
    np.testing.assert_allclose(predictions[["score", "present"]], result.predictions[["score", "present"]], atol=0.02)


def test_present_is_calibrated_on_training_sentences(train, vlm_cache):
    present = svcr.evaluate(train(cache=vlm_cache, recipe="guided"), "toy/train")[0].predictions["present"]
    assert (present >= 0.499).mean() >= 0.95 and present.min() <= 0.501


def test_guided_run_with_zero_trained_weight_matches_zero_shot(train, vlm_cache, command):
    run = train(cache=vlm_cache, recipe="guided")
    (guide_only,) = svcr.evaluate(run, overrides={"trained_weight": 0})
    (zero_shot,) = svcr.evaluate("zero-shot", cache=vlm_cache)
    np.testing.assert_allclose(guide_only.predictions["score"], zero_shot.predictions["score"], atol=1e-5)
    assert not np.allclose(svcr.evaluate(run)[0].predictions["score"], zero_shot.predictions["score"], atol=1e-3)
    assert "zero-shot-" in command("report", "zero-shot", run.folder, "--cache", vlm_cache).stdout


def test_true_boxes_do_not_affect_guided_weights(train, tiny_data, get_seeded_vlm):
    data = shutil.copytree(tiny_data, Path("data"))
    weights = []
    for columns in (slice(None), ["image", "text"]):
        pd.read_csv(data / "toy/train.csv").loc[:, columns].to_csv(data / "toy/train.csv", index=False)
        toy.extract_features(data, "cache", "toy/train", experts=f"vlm={get_seeded_vlm()}")
        weights.append((train(cache="cache", recipe="guided").folder / "weights.safetensors").read_bytes())
    assert weights[0] == weights[1]


def test_guided_study_varies_guide_terms_without_retraining(vlm_cache, short_overrides):
    results = svcr.ablate("guided", cache=vlm_cache, overrides=short_overrides | {"epochs": 1}, seeds=1).results
    assert (results["status"] == "done").all() and results["run"].nunique() <= 4 < len(results)


def test_accuracy_by_share_kept_keeps_highest_scores(toy_run):
    (result,) = svcr.evaluate(toy_run, out="eval")
    result.predictions["score"] = np.arange(40.0)
    result.predictions["correct"] = np.arange(40) >= 30
    assert result.accuracy_by_share_kept == pytest.approx(
        {100: 25, 90: 27.78, 75: 33.33, 50: 50, 25: 100, 10: 100}, abs=0.01
    )


def test_zero_shot_locates_phrases_with_pretrained_models(command):
    sign, clock = (render_sprite(subject).resize((150, 150)) for subject in OBJECT_CLASSES[:2])
    scene = Image.new("RGB", (600, 240), "#b9c4a8")
    boxes = [(x, 60, x + 150, 210) for x in (20, 225, 430)]
    for sprite, box in zip((clock, sign, clock), boxes, strict=True):
        scene.paste(sprite, box, sprite)
    scene.save("scene.png")
    phrases = ["the clock on the left", "rightmost clock", "a stop sign", "a giraffe"]
    result = command("predict", "zero-shot", "scene.png", *phrases, "--crops", 4, "--json", "--draw", "boxes.png")
    answers = json.loads(result.stdout)
    predicted_boxes = np.array([answer["box"] for answer in answers[:3]])
    assert (compute_exact_iou(predicted_boxes, np.array(boxes)[[0, 2, 1]]) > 0.7).all()
    assert [answer["present"] > 0.5 for answer in answers] == [True, True, True, False]


def test_zero_shot_finds_detector_class_by_name():
    import_ultralytics()
    from ultralytics.utils import ASSETS

    image = svcr.Predictor("zero-shot").embed(ASSETS / "bus.jpg")
    assert [len(image.find_all(name)) for name in ("bus", "zebra")] == [1, 0]
    assert image.find("person").present > 0.5 and len(image.find_all("person")) in (3, 4)


def test_zero_shot_rejects_unreadable_phrases(get_seeded_vlm):
    predictor = svcr.Predictor("zero-shot", detector=toy.SquareDetector(), vlm=get_seeded_vlm())
    image = predictor.embed(Image.new("RGB", (64, 64)))
    assert image.find("red square").box is None and image.find("the left one").present == 0 and not image.find_all("x")
    for phrase in ("斑马", "?!", "bad \udcff bytes"):
        with pytest.raises(svcr.SvcrError, match="can't read the phrase"):
            image.find(phrase)


def test_guided_training_and_inference_work_on_each_backend(vlm_cache, short_overrides, backend):
    options = {"device": str(backend[0]), "precision": backend[1]}
    run = svcr.train_model(
        cache=vlm_cache, recipe="guided", overrides=short_overrides, val="toy/val", use_boxes=True, **options
    )
    backend_predictions = svcr.evaluate(run, **options)[0].predictions
    cpu_predictions = svcr.evaluate(run, device="cpu")[0].predictions
    np.testing.assert_allclose(backend_predictions["present"], cpu_predictions["present"], atol=0.05)
    assert svcr.label(run, all=True, min_present=0, out="labels.csv", **options).pictures == 32
