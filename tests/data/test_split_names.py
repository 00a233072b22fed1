import pytest

from svcr.data.splits import SplitName
from svcr.errors import SvcrError


@pytest.mark.parametrize(
    ("text", "partition", "canonical"),
    [
        ("refcoco/val", "unc", "refcoco/val"),
        ("RefCOCO+:unc/testA", "unc", "refcoco+/testA"),
        ("refcocog/val", "umd", "refcocog/val"),
        ("refcocog:google/val", "google", "refcocog:google/val"),
        ("refclef/test", "berkeley", "referit/test"),
        ("My Shelves/val", None, "My Shelves/val"),
    ],
)
def test_parse_normalizes_to_canonical_name(text, partition, canonical):
    name = SplitName.parse(text)
    assert (name.partition, str(name)) == (partition, canonical)
    assert SplitName.parse(canonical) == name


@pytest.mark.parametrize("text", ["", "refcoco", "refcoco/", "a/b/c", "../val", "a/..", "a:/val"])
def test_malformed_name_error_shows_expected_format(text):
    with pytest.raises(SvcrError, match="DATASET/SPLIT"):
        SplitName.parse(text)


def test_is_training_requires_train_prefix():
    splits = ["train", "trainval", "train_2", "val", "pretrain"]
    assert [SplitName.parse(f"a/{split}").is_training for split in splits] == [True] * 3 + [False] * 2


def test_is_complete_compares_only_published_counts():
    assert SplitName.parse("refcoco/val").is_complete(3811, 10834) is True
    assert SplitName.parse("refcoco/val").is_complete(3811, 10833) is False
    assert SplitName.parse("refcocog:google/val").is_complete(5000, 1) is True
    assert SplitName.parse("refcoco:google/val").is_complete(3811, 10834) is None
