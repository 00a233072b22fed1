"""Expanding a study's TOML into variants, and the validation errors that are raised before training."""

import shutil
from pathlib import Path

import pytest
import toy

from svcr import SvcrError
from svcr.ablation.definition import BUILT_IN_STUDY_DIRECTORY, StudyDefinition, expand_variants
from svcr.ablation.results import PUBLISHED_ACCURACIES
from svcr.cache.store import Cache


def load_variants(study, cache, recipe=None, **overrides):
    return expand_variants(StudyDefinition.read(study), Cache(cache), recipe, {"anchors": 6} | overrides)


@pytest.mark.parametrize("name", ["components", "losses", "experts", "bases", "anchors", "fusion", "baselines"])
def test_built_in_study_has_distinct_recipes(name, study_cache):
    recipes = load_variants(name, study_cache).recipes
    assert len({recipe.model_dump_json() for recipe in recipes.values()}) == len(recipes) > 1


def test_built_in_studies_reference_exactly_the_published_results():
    studies = [StudyDefinition.read(path) for path in BUILT_IN_STUDY_DIRECTORY.glob("*.toml")]
    assert {name for study in studies for name in [*study.published.values(), *study.also_published]} == set(
        PUBLISHED_ACCURACIES
    )


def test_experts_study_uses_cached_experts(tmp_path):
    toy.write_split(tmp_path, "toy/train", 2)
    toy.extract_features(
        tmp_path, "cache", ["toy/train"], experts=[toy.CentreColourExpert(), toy.CentreColourExpert("tint"), "colour"]
    )
    assert list(load_variants("experts", "cache").recipes) == [
        f"experts={names}" for names in ("none", "ink", "tint", "ink+tint")
    ]

    toy.extract_features(tmp_path, "cache", ["toy/train"], experts=[toy.CentreColourExpert(revision=2)])
    assert len(load_variants("experts", "cache").recipes) == 1 + 3 + 3


def test_anchors_study_notes_skipped_rows(study_cache):
    variants = load_variants("anchors", study_cache)
    assert list(variants.recipes) == ["anchors=4", "anchors=8"]
    assert "Skipped anchors=17: the cache holds 8 anchors" in variants.notes[0]
    assert "keep their own value" in variants.notes[-1]


def test_default_baseline_is_unchanged_recipe(study_cache):
    assert load_variants("bases", study_cache).baseline == "bases=100"
    assert load_variants("bases", study_cache, bases=7).baseline == "bases=10"


def test_settings_precedence(study_cache):
    Path("lab").mkdir()
    Path("lab/base.toml").write_text("epochs = 1\nbases = 1\nclip = 1\nconsistent_anchors = 1")
    Path("lab/study.toml").write_text(
        'recipe = "base.toml"\nset = { bases = 2, clip = 2, consistent_anchors = 2 }\n'
        '[variants]\ncustom = { consistent_anchors = 4 }\nrefclip = { recipe = "refclip" }'
    )
    custom, refclip = load_variants("lab/study.toml", study_cache, clip=3, consistent_anchors=3).recipes.values()
    assert (custom.epochs, custom.bases, custom.clip, custom.consistent_anchors) == (1, 2, 3, 4)
    assert (refclip.epochs, refclip.bases, refclip.uor) == (25, 2, False)
    assert load_variants("lab/study.toml", study_cache, "dvin").recipes["custom"].routed_experts == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "defines no variants"),
        ("[grid", "not valid TOML"),
        ("epochs = 3\n[variants.a]", r"under \[set\]"),
        ("[grid]\nbases = []", "grid.bases: List should have at least 1"),
        ("[grid]\nbases = 3", "grid.bases: Input should be a valid list"),
        ('[grid]\nbases = "cached"', "Only experts"),
        ("[grid]\nbases = [4, 4]", "2 rows have this name"),
        ("[grid]\nbases = [4]\n[variants.a]\nbases = 5", "Both the grid and"),
        ("[grid]\nanchors = [4, 9]", "anchors=9: The recipe requires 9"),
        ("[variants]\na = {}\nb = { basis = 3 }\nc = { bases = 0 }", "(?s)b: .*Did you mean.*c: "),
        ('[variants]\na = {}\nb = { experts = ["clip"] }', "no expert clip"),
        ('baseline = "b"\n[variants.a]', "no row 'b'"),
        ('[variants.a]\n[published]\nb = "SVCR"', "no row 'b'"),
        ('[variants.a]\n[published]\na = "unrelated"', "No published result"),
    ],
)
def test_invalid_study_is_rejected_before_writing(run_study, text, message):
    with pytest.raises(SvcrError, match=message):
        run_study(text)
    assert not Path("studies").exists()


def test_missing_features_or_word_vectors_are_rejected_before_training(run_study, study_cache):
    with pytest.raises(SvcrError, match="No word vectors"):
        run_study('[variants]\na = {}\nb = { word_vectors = "." }')
    cache = Cache(shutil.copytree(study_cache, "cache"))
    tint = next(model for model in cache.list_models() if model.info.name == "tint")
    shutil.rmtree(tint.directory / "records")
    with pytest.raises(SvcrError, match="lacks"):
        run_study('[grid]\nexperts = "cached"', cache="cache")
    assert not Path("studies/runs").exists()


def test_study_does_not_overwrite_unrelated_results_file(run_study):
    Path("results.csv").write_text("unrelated")
    with pytest.raises(SvcrError, match=r"results\.csv already exists"):
        run_study("[variants.a]", out=".")
    assert Path("results.csv").read_text() == "unrelated"
