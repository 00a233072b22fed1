"""Settings have their documented effect, including in edge cases."""

from pathlib import Path

import numpy as np
import pytest

import svcr
from svcr import colours
from svcr.display import format_table
from svcr.train.templates import find_objects


@pytest.mark.parametrize("box_size", [0.2, 0.01])
def test_uniformly_small_objects_get_pseudo_queries(box_size):
    corners = np.array([[0.1, 0.1], [0.4, 0.4], [0.7, 0.7]])
    colour_fractions = np.zeros((3, len(colours.NAMES) * len(colours.REGIONS)))
    objects = find_objects(
        np.hstack([corners, corners + box_size]), np.full(3, 0.9), np.ones((3, 1)), colour_fractions, ["chip"]
    )
    assert [item.anchor for item in objects] == [0, 1, 2]


def test_untrained_relations_are_not_fused(train):
    assert train(recipe="plus", practice=0, contrast_fused=False).recipe.relations == "none"
    assert train(recipe="plus").recipe.relations == "prr"


def test_study_run_records_lambda_used_for_evaluation(tiny_cache, short_overrides):
    Path("one.toml").write_text("[variants.only]")
    results = svcr.ablate("one.toml", cache=tiny_cache, recipe="plus", overrides=short_overrides, seeds=1).results
    assert svcr.Run(results["run"][0]).recipe.values()["lambda"] == svcr.Recipe.load("plus").values()["lambda"]
    assert svcr.evaluate(results["run"][0])[0].accuracy == results["accuracy"][0]


def test_consistency_loss_is_nonzero_with_three_anchors(train):
    assert train(anchors=3).metrics[0]["L_cons"] > 0.01


def test_word_dropout_affects_unary_loss(train):
    unary_overrides = {"relations": "none", "loss_div": 0}
    runs = [train(word_dropout=rate, **unary_overrides) for rate in (1e-9, 0.9)]
    assert runs[0].metrics[0]["L_una"] != runs[1].metrics[0]["L_una"]


def test_numeric_variant_names_are_printed_verbatim():
    lines = format_table([{"variant": name, "accuracy": 50.04} for name in ("0.01", "1e-4")]).splitlines()
    assert [line.split() for line in lines[2:]] == [["0.01", "50.0"], ["1e-4", "50.0"]]
