"""Loading, overriding and validating recipes."""

import re
from pathlib import Path

import pytest

from svcr import Recipe, SvcrError
from svcr.runs.recipe import BUILT_IN_RECIPES_DIRECTORY, parse_overrides


def load_with_overrides(*assignments):
    return Recipe.load("paper", parse_overrides(assignments))


@pytest.mark.parametrize("name", [path.stem for path in BUILT_IN_RECIPES_DIRECTORY.glob("*.toml")])
def test_built_in_recipe_round_trips_through_values(name):
    recipe = Recipe.load(name)
    assert Recipe.load("paper", recipe.values()) == recipe


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "no setting 'epoch'. Did you mean 'epochs'?"),
        ("[zzz]\nepochs = 3", "The settings are"),
        ('epochs = "many"', "epochs = 'many'"),
        ("epochs = 2.5", "epochs = 2.5"),
        ("partners = true", "not a boolean"),
        ("lambda = 1.5", "lambda = 1.5"),
        ("learning_rate = nan", "finite"),
        ('relations = "pairs"', "'prr', 'urr' or 'none'"),
        ("width = 100", "width (100) must be a multiple of heads (8)"),
        ("epochs: 3", "not valid TOML"),
        ('base = "custom.toml"', "its own base"),
        ('base = "papers"', "neither a file nor a built-in recipe"),
    ],
)
def test_invalid_recipe_raises_specific_error(text, message):
    Path("custom.toml").write_text(text)
    with pytest.raises(SvcrError, match=re.escape(message)):
        Recipe.load("custom.toml")


def test_precedence_is_overrides_then_file_then_bases():
    Path("recipes").mkdir()
    Path("recipes/base.toml").write_text('base = "refclip"\nepochs = 2\nbases = 3\nclip = 4')
    Path("recipes/custom.toml").write_text('base = "base.toml"\r\nepochs = 5\r\nbases = 6', encoding="utf-8-sig")
    recipe = Recipe.load("recipes/custom.toml", {"epochs": 7, "word_vectors": Path("glove.txt")})
    assert (recipe.epochs, recipe.bases, recipe.clip, recipe.similarity) == (7, 6, 4, "dot")
    assert recipe.word_vectors == "glove.txt"


@pytest.mark.parametrize("value", ["dinov2=a/b,depth", "[dinov2=a/b, depth]", '["dinov2=a/b", "depth"]'])
def test_list_override_is_parsed_with_or_without_brackets_and_quotes(value):
    assert load_with_overrides(f"experts={value}").experts == ["dinov2=a/b", "depth"]


def test_string_override_is_converted_to_setting_type():
    recipe = load_with_overrides(
        "epochs = 3", "uor=false", "lambda=1e-1", "detector=123456", "relations=none", "experts=none"
    )
    assert (recipe.epochs, recipe.uor, recipe.pair_weight) == (3, False, 0.1)
    assert (recipe.detector, recipe.relations, recipe.experts) == ("123456", "none", [])
    assert Recipe.load("dvin", {"routed_experts": "none"}).routed_experts is None
    with pytest.raises(SvcrError, match="KEY=VALUE"):
        load_with_overrides("epochs")
