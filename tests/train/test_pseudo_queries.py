"""Each pseudo-query is true of its target anchor."""

import re
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image

from svcr import Recipe, colours
from svcr.extract.experts.colour import Colour
from svcr.guide.background import normalize_class_names
from svcr.train.pseudo_queries import NO_ANCHOR, collect_neutral_tails, generate_pseudo_queries
from svcr.train.templates import find_objects

CLASS_NAMES = ["zebra", "person", "ball"]


def build_objects(*anchors):
    """Each anchor is a tuple of a class name, a box, a colour name and an optional confidence (default 0.9)."""
    names, boxes, colour_names, confidence = zip(*((*anchor, 0.9)[:4] for anchor in anchors), strict=True)
    class_scores = np.eye(len(CLASS_NAMES))[[CLASS_NAMES.index(name) for name in names]]
    one_hot_colours = np.eye(len(colours.NAMES))[[colours.NAMES.index(name) for name in colour_names]]
    colour_fractions = np.tile(one_hot_colours, len(colours.REGIONS))
    return find_objects(np.array(boxes), np.array(confidence), class_scores, colour_fractions, CLASS_NAMES)


ZEBRA_SCENE = build_objects(
    ("zebra", (0.02, 0.4, 0.22, 0.6), "red"),
    ("zebra", (0.40, 0.4, 0.60, 0.6), "blue"),
    ("zebra", (0.68, 0.3, 0.98, 0.8), "blue"),
    ("ball", (0.05, 0.6, 0.15, 0.7), "green"),
)


def find_target_anchors(pattern, kind, scene=ZEBRA_SCENE):
    """Return the target anchors of the pseudo-queries of `kind` that match `pattern`."""
    recipe = Recipe(practice_kinds=[kind], practice_tails=0)
    sentences, anchors = generate_pseudo_queries(scene, 1280, [], recipe, Random(0))
    return {anchor for sentence, anchor in zip(sentences, anchors, strict=True) if re.search(pattern, sentence)}


@pytest.mark.parametrize(
    ("kind", "pattern", "expected_anchors"),
    [
        ("position", "left zebra", {0}),
        ("position", "zebra on the right", {2}),
        ("position", "middle", {1}),
        ("order", "second zebra from", {1}),
        ("order", "first zebra from (the )?right", {2}),
        ("size", "big|closest", {2}),
        ("colour", "red", {0}),
        ("colour", "blue", set()),  # two zebras are blue, so the colour distinguishes neither
        ("relation", "zebra next to (the |a )?ball", {0}),
        ("negation", "not red", {1, 2}),
        ("negation", "not blue", {0}),
        ("negation", "without ball", {1, 2}),
    ],
)
def test_templates_describe_expected_anchors(kind, pattern, expected_anchors):
    assert find_target_anchors(pattern, kind) == expected_anchors


def test_find_objects_drops_nested_and_low_confidence_boxes():
    objects = build_objects(
        ("zebra", (0.1, 0.1, 0.9, 0.9), "red"),
        ("zebra", (0.2, 0.2, 0.5, 0.5), "red", 0.8),
        ("ball", (0.2, 0.2, 0.5, 0.5), "red", 0.7),
        ("person", (0.0, 0.0, 0.3, 0.3), "red", 0.01),
    )
    assert [target.anchor for target in objects] == [0, 2]


def test_tails_come_from_real_sentences_without_position_or_colour():
    real_sentences = ["zebra eating grass", "zebra on the left", "man in red", "dog"]
    recipe = Recipe(practice_kinds=["shape"], practice_tails=1)
    sentences, _ = generate_pseudo_queries(ZEBRA_SCENE, 64, collect_neutral_tails(real_sentences), recipe, Random(0))
    assert all(sentence.endswith(" eating grass") for sentence in sentences)
    assert generate_pseudo_queries([], 3, [], recipe, Random(0))[1] == [NO_ANCHOR] * 3


def test_class_names_are_normalized_to_lowercase_words():
    assert normalize_class_names(["Fire_Hydrant", "t-shirt", "{}", "Käfer"]) == [
        "fire hydrant",
        "t shirt",
        "thing",
        "käfer",
    ]


def test_colour_expert_distinguishes_top_and_bottom_regions():
    image = Image.new("RGB", (200, 100), (240, 240, 240))
    image.paste((200, 20, 20), (100, 0, 200, 56))
    image.paste((20, 40, 160), (100, 56, 200, 100))
    expert = Colour()
    expert.load(torch.device("cpu"))
    boxes = torch.tensor([[[0.5, 0, 1, 1], [0, 0, 0.5, 1]]])
    colour_fractions = expert.describe(expert.prepare(image)[None], boxes)["features"].view(2, len(colours.REGIONS), -1)
    dominant_colours = [dict(zip(colours.REGIONS, box.argmax(-1).tolist(), strict=True)) for box in colour_fractions]
    assert [colours.NAMES[dominant_colours[0][region]] for region in ("top", "bottom")] == ["red", "blue"]
    assert colours.NAMES[dominant_colours[1]["whole"]] == "white"
