"""An unreadable phrase is rejected with its row number, and skipped or truncated phrases are counted."""

from pathlib import Path

import pandas as pd
import pytest
import toy

import svcr
from svcr import SvcrError
from svcr.text.vocabulary import MULTILINGUAL_MODEL

ENGLISH_OVERRIDES = {"word_vectors": svcr.Recipe().word_vectors}


def replace_phrases(split, texts):
    """Replace the phrases of `split` with `texts`, which maps row indices to phrases, and extract again."""
    table = pd.read_csv(f"data/{split}.csv")
    table.loc[list(texts), "text"] = list(texts.values())
    table.to_csv(f"data/{split}.csv", index=False)
    toy.extract_features("data", "svcr-cache")


@pytest.mark.parametrize("text", ["🦓", "左边的人", "человек слева"])
def test_unreadable_phrase_is_reported_by_row_and_can_be_skipped(project, short_overrides, text):
    replace_phrases("toy/train", {3: text})
    with pytest.raises(SvcrError, match=rf"(?s)train\.csv row 5: '{text}'.*--skip-bad-phrases"):
        svcr.train_model(overrides=short_overrides | ENGLISH_OVERRIDES)
    run = svcr.train_model(overrides=short_overrides | ENGLISH_OVERRIDES, skip_bad_phrases=True)
    assert svcr.evaluate(run)[0].training_left_out == 1

    with pytest.raises(SvcrError, match=r"train\.csv row 5"):
        svcr.label(run, out="labels.jsonl")
    labelling = svcr.label(run, out="labels.jsonl", skip_bad_phrases=True)
    assert (labelling.written, labelling.bad_phrase) == (31, 1)


def test_evaluation_counts_skipped_and_truncated_phrases(project, short_overrides):
    replace_phrases("toy/val", {0: "🦓", 1: "the " * 40 + "red square"})
    default_run = svcr.train_model(overrides=short_overrides)
    truncating_run = svcr.train_model(overrides=short_overrides | {"max_tokens": 15})
    with pytest.raises(SvcrError, match=r"val\.csv row 2"):
        svcr.evaluate(default_run)
    results = [svcr.evaluate(run, skip_bad_phrases=True)[0] for run in (default_run, truncating_run)]
    assert [(result.sentences, result.left_out, result.cut) for result in results] == [(7, 1, 0), (7, 1, 1)]


@pytest.mark.parametrize(
    "phrases", [("左边的方块", "右边的方块"), ("квадрат слева", "квадрат справа"), ("左のテーブル", "右の人々")]
)
def test_multilingual_vectors_distinguish_left_from_right(phrases):
    def sample_scene(rng):
        cells = [(column, int(rng.integers(4))) for column in (0, 3)]
        target_index = rng.integers(2)
        return dict.fromkeys(cells, "red"), phrases[target_index], cells[target_index]

    toy.write_split(Path("data"), "toy/train", 8, scene=sample_scene)
    toy.extract_features("data", "svcr-cache", ["toy/train"])
    run = svcr.train_model(overrides=toy.TINY_OVERRIDES | {"epochs": 1, "word_vectors": MULTILINGUAL_MODEL})
    predictor = svcr.Predictor(run, models=[toy.SquareDetector(), toy.CentreColourExpert()])
    left_ids, right_ids = predictor.ranker.vocabulary.encode(phrases, 8)[0].tolist()
    assert left_ids != right_ids and not predictor.ranker.vocabulary.find_unreadable(phrases)
    image = predictor.embed("data/toy/images/train-0-0.png")
    assert image.find(phrases[0]).score != image.find(phrases[1]).score
