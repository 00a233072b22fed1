import pytest
import toy

import svcr


@pytest.fixture(scope="session")
def study_cache(tmp_path_factory):
    """A small cache with two different experts. Copy it before modifying it."""
    data = tmp_path_factory.mktemp("study-data")
    toy.write_split(data, "toy/train", 32, seed=0)
    toy.write_split(data, "toy/val", 20, seed=1)
    toy.write_split(data, "toy/test", 10, seed=2)
    experts = [toy.CentreColourExpert("ink"), toy.CentreColourExpert("tint", revision=2)]
    splits = "toy/train", "toy/val", "toy/test"
    return toy.extract_features(data, tmp_path_factory.mktemp("study-cache"), splits, experts=experts).cache


@pytest.fixture
def fast_overrides(tmp_path):
    """Overrides that minimize training time."""
    words = ["the", "square", *toy.COLOURS]
    lines = [" ".join([word, *(str(int(word == other)) for other in words)]) for word in words]
    (tmp_path / "words.txt").write_text("\n".join(lines))
    return toy.TINY_OVERRIDES | {"epochs": 1, "attention_layers": 0, "word_vectors": str(tmp_path / "words.txt")}


@pytest.fixture
def run_study(study_cache, fast_overrides, tmp_path):
    """A function that runs a study from its TOML text."""

    def run_toml(text, splits="toy/val", **options):
        (tmp_path / "mine.toml").write_text(text, encoding="utf-8")
        options = {"cache": study_cache, "overrides": fast_overrides, "seeds": 1, "device": "cpu"} | options
        return svcr.ablate(tmp_path / "mine.toml", splits, **options)

    return run_toml
