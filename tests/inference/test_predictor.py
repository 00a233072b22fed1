"""`Predictor`: agreement with `eval`, user-defined models, drawings and copied runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import toy
from PIL import Image, ImageColor

import svcr
from examples import own_models
from svcr.data.annotations import read_splits
from svcr.data.splits import SplitName
from svcr.evaluation.result import PREDICTED_BOX_COLUMNS, RELATED_BOX_COLUMNS
from svcr.inference.drawing import PALETTE, draw_answers

MODELS = toy.SquareDetector(), toy.CentreColourExpert()


def get_box(row, columns):
    """Return the box in `columns` of a prediction row, or None if it has no box."""
    return None if row[columns].isna().any() else tuple(row[columns])


@pytest.mark.parametrize("recipe", ["paper", "plus", "refclip"])
def test_predict_matches_eval_with_zero_one_or_three_anchors(train, sparse_cache, recipe, caplog):
    with caplog.at_level("INFO", "svcr"):
        run = train(cache=sparse_cache, recipe=recipe)
    assert "8 sentences can't be learned from" in caplog.text
    predictions = svcr.evaluate(run)[0].predictions
    predictor = svcr.Predictor(run, models=MODELS)
    for _, row in predictions.iterrows():
        with Image.open(row["path"]) as image:
            sources = row["path"], image, np.array(image)
            answer, *others = (predictor.embed(source).find(row["text"]) for source in sources)
        assert others == [answer, answer]
        assert answer.box == get_box(row, PREDICTED_BOX_COLUMNS)
        assert (answer.related and answer.related.box) == get_box(row, RELATED_BOX_COLUMNS)
        assert answer.score == pytest.approx(row["score"], abs=1e-5)
    empty_rows, single_anchor_rows = predictions[::3], predictions[1::3]
    assert (
        empty_rows[PREDICTED_BOX_COLUMNS + RELATED_BOX_COLUMNS].isna().all(axis=None)
        and not empty_rows["correct"].any()
    )
    assert single_anchor_rows[RELATED_BOX_COLUMNS].isna().all(axis=None) and single_anchor_rows["correct"].all()


def test_training_rejects_split_without_detections(train, tmp_path):
    toy.write_split(tmp_path, "toy/train", 4, scene=lambda rng: ({}, "the red square", (0, 0)))
    toy.extract_features(tmp_path, "cache", "toy/train")
    with pytest.raises(svcr.SvcrError, match="at least two in which something is detected"):
        train(cache="cache")


def test_predictor_requires_matching_custom_models(toy_run):
    with pytest.raises(svcr.SvcrError, match=r"models=\["):
        svcr.Predictor(toy_run)
    with pytest.raises(svcr.SvcrError, match="other weights or settings"):
        svcr.Predictor(toy_run, models=[toy.SquareDetector(), toy.CentreColourExpert(revision=2)])
    predictor = svcr.Predictor(toy_run, models=[*MODELS, toy.CentreColourExpert(revision=2)])
    assert predictor.pipeline.experts == [MODELS[1]]


def test_answer_is_drawn_at_its_box(toy_run):
    scene = toy.render_scene({(0, 0): "red", (2, 3): "blue"}, np.random.default_rng(0))
    image = svcr.Predictor(toy_run, models=MODELS).embed(scene)
    answer = image.find("the blue square", alternatives=9)
    assert (answer.box, answer.label) == (toy.get_cell_box((2, 3)), "blue")
    assert [other.label for other in answer.alternatives] == ["red"]
    image.draw([answer], "new/boxes.png")
    with Image.open("new/boxes.png") as drawing:
        assert drawing.getpixel((46, 62)) == ImageColor.getrgb(PALETTE[0])
    for name in ("boxes.txt", "boxes.psd", "boxes"):
        with pytest.raises(svcr.SvcrError, match=r"Use \.png"):
            image.draw([answer], name)


def test_result_of_find_each_is_drawn_like_a_list(toy_run):
    scene = toy.render_scene({(0, 0): "red", (2, 3): "blue"}, np.random.default_rng(0))
    image = svcr.Predictor(toy_run, models=MODELS).embed(scene)
    texts = ["the red square", "the blue square"]
    assert image.draw(image.find_each(texts)) == image.draw(list(map(image.find, texts)))


@pytest.mark.parametrize("text", ["", " ", ["zebra"], None])
def test_phrase_that_is_blank_or_not_a_string_is_rejected(toy_run, text):
    image = svcr.Predictor(toy_run, models=MODELS).embed(np.zeros((64, 64, 3), np.uint8))
    with pytest.raises(svcr.SvcrError, match="must be a string that is not blank"):
        image.find(text)


def test_two_captions_of_one_box_are_both_visible():
    answers = [svcr.Answer(f"{word} very\nlong caption " * 99, (50, 0, 90, 40), 1, "", None, []) for word in "ab"]
    left_edge = np.array(draw_answers(Image.new("RGB", (200, 200)), answers, None))[:, 0]
    assert {ImageColor.getrgb(colour) for colour in PALETTE[:2]} <= set(map(tuple, left_edge.tolist()))


def test_custom_models_example_reaches_high_accuracy(tmp_path):
    result, answer = own_models.main(tmp_path)
    assert result.accuracy >= 90
    assert answer.box == get_box(result.predictions.iloc[0], PREDICTED_BOX_COLUMNS)


def test_copied_run_predicts_without_cache_or_original_weights(shared, command):
    name = SplitName.parse("refcoco/val")
    table = read_splits(shared / "refcoco-mini", [name])[name].table.drop_duplicates("path")[:4]
    Path("original/data/real").mkdir(parents=True)
    for split in ("train", "val"):
        table.assign(image=table["path"])[["image", "text", "x1", "y1", "x2", "y2"]].to_csv(
            f"original/data/real/{split}.csv", index=False
        )
    shutil.copy(shared / "weights/yolov5n.pt", "original")
    options = {"data": "original/data", "cache": "original/cache", "detector": "original/yolov5n.pt", "experts": "none"}
    svcr.extract_features(["real/train", "real/val"], **options)
    run = svcr.train_model(cache="original/cache", overrides=toy.TINY_OVERRIDES, out="original/run")
    row = pd.Series(svcr.evaluate(run)[0].predictions.iloc[0])
    shutil.copytree(run, "copy")
    shutil.rmtree("original")

    result = command("predict", "copy", row["path"], row["text"], "a tree", "--json", "--draw", "boxes.png")
    assert tuple(json.loads(result.stdout)[0]["box"]) == get_box(row, PREDICTED_BOX_COLUMNS)
    with Image.open("boxes.png") as drawing:
        assert drawing.size == (row["width"], row["height"])

    next(Path("copy/frozen").rglob("yolov5n.pt")).unlink()
    assert "yolov5n.pt is missing" in command("predict", "copy", row["path"], "a tree").stderr


def test_fuse_may_return_half_precision_logits(toy_run, toy_data, monkeypatch):
    monkeypatch.setattr(svcr.SVCR, "fuse", lambda model, embedding, scores: scores.unary.bfloat16())
    predictor = svcr.Predictor(toy_run, models=[toy.SquareDetector(), toy.CentreColourExpert()])
    assert 0 < predictor.embed(next(toy_data.rglob("*.png"))).find("the red square").score <= 1
