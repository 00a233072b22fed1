import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from svcr.guide import parsing
from svcr.guide.parsing import ParsedPhrase, parse_phrase
from svcr.guide.spatial import DIRECTIONS, RELATIONS


def test_docstring_example_parses_as_documented():
    assert parse_phrase("Second man in red from the left, behind the big dog, with no hat") == ParsedPhrase(
        "man in red behind the big dog", "man", "big dog", "hat", ("left",), 1, "far", ("large",)
    )


@pytest.mark.parametrize(
    ("sentence", "description", "directions"),
    [
        ("the penguin on the left", "penguin", ("left",)),
        ("LEFTMOST puffin!", "puffin", ("left",)),
        ("bottom-right bowl", "bowl", ("right", "bottom")),
        ("girl on the far left", "girl", ("left",)),
        ("the far boat", "boat", ("far",)),
        ("nearest zebra", "zebra", ("near",)),
        ("boat closest to the camera", "boat", ("near",)),
        ("cow on the left of the picture", "cow", ("left",)),
        ("the biggest shark", "shark", ("large",)),
        ("little girl", "little girl", ("small",)),
        ("the left one", "", ("left",)),
        ("woman in a pink top", "woman in a pink top", ()),
        ("woman in a grey top", "woman in a grey top", ()),
        ("man with his back to us", "man with his back to us", ()),
        ("boy raising his left hand", "boy raising his left hand", ()),
        ("middle aged man", "middle aged man", ()),
        ("left-handed batter", "left handed batter", ()),
        ("first aid kit", "first aid kit", ()),
        ("the left top hat", "top hat", ("left",)),
        ('the "lower jaw" on the right', "lower jaw", ("right",)),
        ("a no entry sign", "no entry sign", ()),
        ("man with a small dog", "man with a small dog", ()),
        ("woman in a big hat", "woman in a big hat", ()),
        ("penguin that isn\u2019t on the left", "penguin", ("right",)),
        ("not the left penguin", "penguin", ("right",)),
        ("the cat that is not the biggest", "cat", ("small",)),
        ("penguin farthest from the left", "penguin", ("right",)),
        ("third penguin from left to right", "penguin", ("left",)),
        ("second to last penguin on the right", "penguin", ("right",)),
        ("fish close to the left edge", "fish", ("left",)),
    ],
)
def test_only_spatial_senses_of_words_become_directions(sentence, description, directions):
    assert (parse_phrase(sentence).description, parse_phrase(sentence).directions) == (description, directions)


@pytest.mark.parametrize(
    ("sentence", "relation", "landmark", "directions"),
    [
        ("cup to the left of the laptop", "left", "laptop", ()),
        ("cat on top of a car", "top", "car", ()),
        ("man next to the left zebra", "beside", "zebra", ()),
        ("car on the left in front of a bus", "near", "bus", ("left",)),
        ("man right next to a horse", "beside", "horse", ()),
    ],
)
def test_landmark_words_do_not_become_subject_directions(sentence, relation, landmark, directions):
    parsed = parse_phrase(sentence)
    assert (parsed.relation, parsed.landmark, parsed.directions) == (relation, landmark, directions)


@pytest.mark.parametrize(
    ("sentence", "negated"),
    [
        ("no hat", "hat"),
        ("boy not wearing red", "wearing red"),
        ("table without pizza", "pizza"),
        ("number no 5", ""),
        ("no 7 shirt", ""),
    ],
)
def test_negated_chunk_is_extracted(sentence, negated):
    assert parse_phrase(sentence).negated == negated


def test_ordinal_is_number_of_preceding_objects():
    sentences = "first cup on the left", "2nd from right", "sixth penguin from the left", "second baseman"
    assert [parse_phrase(sentence).ordinal for sentence in sentences] == [0, 1, 5, 0]


def test_pattern_names_match_spatial_rules():
    assert [*parsing.POSITION_PATTERNS, *parsing.SIZE_PATTERNS] == list(DIRECTIONS)
    assert set(parsing.RELATION_PATTERNS) <= set(RELATIONS)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(["the", "left", "of", "not", "next to", "top", "2nd", "cat", "far", ",", "é", "on"])))
def test_parts_contain_only_input_words_or_opposites(words):
    sentence = " ".join(words)
    assert set(" ".join(parse_phrase(sentence).parts).split()) <= {*sentence.split(), "rightmost", "bottom"}
