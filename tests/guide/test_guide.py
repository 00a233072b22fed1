"""The guide's rules, in an embedding space that has one axis for each noun."""

import numpy as np
import pytest
import torch

from svcr.guide.background import COMMON_NOUNS
from svcr.guide.config import TERMS, GuideConfig
from svcr.guide.scorer import Guide
from svcr.inference.decoder import DecodeOptions, Decoder, Queries
from svcr.inference.ranker import Ranker
from svcr.runs.recipe import Recipe

CPU = torch.device("cpu")
AXES = ["cat", "dog", "mug", "red", "kettle", *COMMON_NOUNS.split(), "other"]
REGION_SIMILARITY = 0.2  # between a region and the words that describe it


def encode_words(words):
    return np.array([axis in words.split() for axis in AXES]) + 1e-3


def embed_phrases(phrases):
    features = np.stack([encode_words(phrase) / np.linalg.norm(encode_words(phrase)) for phrase in phrases])
    flags = np.ones((len(phrases), 1), bool)
    return {"features": features[:, None].astype(np.float16), "readable": flags, "cut": ~flags}


def decode_scene(scene, sentences, options=DecodeOptions(), disabled_terms=(), confidence=None):  # noqa: B008
    """Return each sentence's anchor indices and related index. `scene` lists each anchor's words, centre and side."""
    terms = [term for term in TERMS if term not in disabled_terms]
    config = GuideConfig()
    background = torch.from_numpy(embed_phrases(["thing", *COMMON_NOUNS.split()])["features"][:, 0])
    ranker = Ranker(Recipe.load("paper", {"guide": True}), guide=Guide(embed_phrases, background, 1, terms, config))
    regions = torch.tensor(np.stack([REGION_SIMILARITY * encode_words(words) for words, *_ in scene]))[None]
    boxes = torch.tensor([[[x - side / 2, y - side / 2, x + side / 2, y + side / 2] for _, x, y, side in scene]])
    confidence = torch.tensor([confidence or [0.9] * len(scene)])
    batch = {"boxes": boxes, "size": torch.tensor([[100, 100]]), "mask": confidence > 0, "confidence": confidence}
    encoded = ranker.encode_image(batch | {"classes": confidence[..., None], "vlm": regions, "crops": regions})
    indices = np.arange(len(sentences))[None]
    ranking = ranker.rank(encoded, (), ranker.encode_sentences(sentences).gather_phrases(indices, CPU))
    queries = Queries(sentences, np.zeros(len(sentences), int), boxes.numpy())
    predictions = Decoder(config, present_threshold=0).decode([(indices, ranking)], queries, options)

    def find_indices(selection):
        selected = (selection.boxes[predictions.sentence_indices == index].tolist() for index in indices[0])
        return [[boxes[0].tolist().index(box) for box in rows if not np.isnan(box[0])] for rows in selected]

    return find_indices(predictions.anchors), find_indices(predictions.related)


def find_best_anchor(scene, sentence, disabled_terms=()):
    return decode_scene(scene, [sentence], disabled_terms=disabled_terms)[0][0][0]


def find_instances(scene, sentence, confidence):
    return sorted(decode_scene(scene, [sentence], DecodeOptions(all_instances=True), confidence=confidence)[0][0])


ANIMAL_SCENE = [
    ("dog", 8, 50, 14),
    ("cat", 26, 50, 14),
    ("cat", 44, 30, 14),
    ("cat red", 62, 50, 14),
    ("cat", 86, 66, 26),
]


@pytest.mark.parametrize(
    ("sentence", "expected_index", "required_terms"),
    [
        ("the dog", 0, "crops pooled"),
        ("red cat", 3, "crops pooled"),
        ("the cat on the left", 1, "position order"),
        ("the left one", 0, "position order"),
        ("top cat", 2, "position order"),
        ("second cat from the left", 2, "order"),
        ("third cat from the right", 2, "order"),
        ("cat next to the dog", 1, "relation"),
    ],
)
def test_correct_anchor_requires_matching_guide_terms(sentence, expected_index, required_terms):
    assert find_best_anchor(ANIMAL_SCENE, sentence) == expected_index
    assert find_best_anchor(ANIMAL_SCENE, sentence, disabled_terms=required_terms.split()) != expected_index


def test_size_negation_and_relation_select_expected_anchor():
    scene = [("cat red", 20, 50, 32), ("cat", 80, 50, 20), ("mug", 50, 50, 10)]
    expected = {"the biggest cat": 0, "the smaller cat": 1, "cat that is not red": 1, "cat to the right of the mug": 1}
    assert {sentence: int(find_best_anchor(scene, sentence)) for sentence in expected} == expected
    assert decode_scene(scene, ["cat to the left of the mug", "left cat"])[1] == [[2], []]


def test_ordinal_ignores_duplicate_boxes():
    scene = [("cat", 20, 50, 20), ("cat", 17, 50, 14), ("cat", 50, 50, 20), ("cat", 80, 50, 20)]
    assert find_best_anchor(scene, "second cat from the left") == 2


@pytest.mark.parametrize(
    ("sentence", "expected_indices"),
    [("cat", [1, 2, 3, 4]), ("red cat", [3]), ("dog", [0]), ("kettle", []), ("top cat", [2])],
)
def test_all_instances_excludes_duplicate_and_group_boxes(sentence, expected_indices):
    scene = [*ANIMAL_SCENE, ("cat", 25, 51, 11), ("cat", 50, 50, 90)]
    assert find_instances(scene, sentence, [0.9] * 5 + [0.45, 0.45]) == expected_indices


def test_all_instances_excludes_parts_but_keeps_confident_overlapping_objects():
    scene = [("cat", 30, 50, 50), ("cat", 46, 50, 30), ("cat red", 15, 35, 10)]
    assert find_instances(scene, "cat", [0.9, 0.8, 0.3]) == [0, 1]
    assert 2 not in find_instances(scene, "red cat", [0.9, 0.8, 0.3])


@pytest.mark.parametrize(("exclusive", "expected"), [(True, [[0, 1], [], [1]]), (False, [[0, 1], [1], [1]])])
def test_exclusive_classes_assign_box_only_to_best_noun(exclusive, expected):
    scene = [("cat", 20, 50, 20), ("cat red dog", 80, 50, 20)]
    anchors, _ = decode_scene(
        scene, ["cat", "dog", "red cat"], DecodeOptions(all_instances=True, exclusive_classes=exclusive)
    )
    assert list(map(sorted, anchors)) == expected


def test_alternatives_exclude_padding_anchors():
    scene = [("dog", 20, 50, 20), ("cat", 50, 50, 20), ("cat", 0, 0, 0)]
    assert decode_scene(scene, ["cat"], DecodeOptions(alternatives=5), confidence=[0.9, 0.9, 0])[0] == [[1, 0]]


def test_phrase_does_not_take_a_box_that_its_position_rejects():
    scene = [("cat red dog", 20, 50, 20), ("cat red dog", 80, 50, 20)]
    sentences = ["red cat on the left", "dog on the right"]
    assert decode_scene(scene, sentences, DecodeOptions(all_instances=True))[0] == [[0], [1]]


def test_image_without_anchors_has_no_box_and_no_landmark():
    scene = [("cat", 0, 0, 0), ("dog", 0, 0, 0)]
    assert decode_scene(scene, ["cat next to the dog"], confidence=[0.0, 0.0]) == ([[]], [[]])
