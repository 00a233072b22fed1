"""A study's TOML file, and its rows: each variant at each point of the grid. docs/train.md has the format."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from svcr.cache.arrays import ModelArrays
from svcr.cache.store import Cache, select_model
from svcr.errors import SvcrError, format_list
from svcr.inference.features import choose_models
from svcr.runs.recipe import Recipe, format_setting, read_toml

BUILT_IN_STUDY_DIRECTORY = Path(__file__).parent / "studies"


class StudyDefinition(BaseModel):
    """The content of a study's TOML file."""

    model_config = ConfigDict(extra="forbid")

    recipe: str = "paper"
    shared_settings: dict[str, Any] = Field({}, alias="set")
    variants: dict[str, dict[str, Any]] = {}
    grid: dict[str, Annotated[list[Any], Field(min_length=1)] | Literal["cached"]] = {}
    baseline: str | None = None
    skip_uncached_anchors: bool = False
    published: dict[str, str] = {}  # by row name, the name of the published result to show with it
    also_published: list[str] = []  # published results that correspond to no row

    @classmethod
    def read(cls, source: str | Path) -> Self:
        """Read and validate a study. `source` is the name of a built-in study or the path of a TOML file."""
        path, values = read_toml(source, BUILT_IN_STUDY_DIRECTORY, "study")
        try:
            study = cls.model_validate(values)
        except ValidationError as error:
            errors = {".".join(map(str, detail["loc"][:2])): detail["msg"] for detail in error.errors()[::-1]}
            messages = [f"{key}: {message}" for key, message in errors.items()]
            keys = ", ".join(field.alias or name for name, field in cls.model_fields.items())
            raise SvcrError(
                f"{path} is not a valid study:\n{format_list(messages)}\n"
                f"A study's keys are {keys}. Settings for every row go under [set]."
            ) from None
        if not study.variants and not study.grid:
            raise SvcrError(f"{path} defines no variants. Add a [grid] or some [variants.NAME].")

        def resolve_recipe_path(recipe: str) -> str:
            return str(path.parent / recipe) if recipe.endswith(".toml") else recipe

        study.recipe = resolve_recipe_path(study.recipe)
        for settings in study.variants.values():
            if "recipe" in settings:
                settings["recipe"] = resolve_recipe_path(str(settings["recipe"]))
        if "recipe" in study.grid and study.grid["recipe"] != "cached":
            study.grid["recipe"] = [resolve_recipe_path(str(recipe)) for recipe in study.grid["recipe"]]
        return study


@dataclass(frozen=True)
class Variants:
    """The rows of a study, each resolved to a recipe."""

    recipes: dict[str, Recipe]  # by row name
    trained: dict[str, Recipe]  # `recipes` without overrides of inference settings, which don't affect training
    baseline: str  # a row name
    notes: list[str]
    recipe_name: str
    shared_changes: str  # the overrides that apply to every row, from `format_changes`


def expand_variants(
    study: StudyDefinition,
    cache: Cache,
    recipe: str | Path | Recipe | None,
    overrides: Mapping[str, Any],
    recipe_class: type[Recipe] = Recipe,
) -> Variants:
    """Resolve each row of `study` to a recipe, and check that `cache` has the models that it needs.

    Settings apply in this order: the recipe, the study's [set], `overrides`, and the row's settings.

    Args:
        study: The study to expand.
        cache: The cache to train on.
        recipe: Replaces `study.recipe`, unless it is None.
        overrides: The values of --set.
        recipe_class: `Recipe`, or a plugin's subclass of it.

    Raises:
        SvcrError: A row is invalid, or the study refers to a row that it doesn't have.
    """
    source = recipe or study.recipe
    shared_settings = study.shared_settings | dict(overrides)
    base_recipe = recipe_class.load(source, shared_settings)
    recipes, training_recipes = {}, {}
    errors, notes = [], []
    rows = list(_expand_rows(study, cache, base_recipe))
    for name, count in Counter(name for name, _ in rows).items():
        if count > 1:
            errors.append(f"{name}: {count} rows have this name")
    for name, settings in rows:
        try:
            row_source = settings.get("recipe", source)
            row_settings = shared_settings | {key: value for key, value in settings.items() if key != "recipe"}
            variant = recipe_class.load(row_source, row_settings)
            limit = _select_detector(cache, variant).info.anchors if study.skip_uncached_anchors else variant.anchors
            if variant.anchors > limit:
                notes.append(f"Skipped {name}: the cache holds {limit} anchors. Extract with more --anchors.")
                continue
            choose_models(cache, variant)
            recipes[name] = variant
            training_settings = {key: value for key, value in row_settings.items() if key not in variant.inference_keys}
            training_recipes[name] = recipe_class.load(row_source, training_settings)
        except SvcrError as error:
            errors.append(f"{name}: {error}")
    if errors or not recipes:
        raise SvcrError(f"Nothing was trained, because these rows can't run:\n{format_list(errors or notes)}")

    if varied_keys := sorted(overrides.keys() & {key for _, settings in rows for key in settings}):
        notes.append(f"Rows that set {', '.join(varied_keys)} keep their own value in place of --set's.")
    unchanged_names = (name for name, variant in recipes.items() if variant == base_recipe)
    baseline = study.baseline or next(unchanged_names, next(iter(recipes)))
    # With experts = "cached", the rows depend on the cache, so a row named in [published] may be absent.
    expected_names = [] if "cached" in study.grid.values() else list(study.published)
    for name in ({baseline} - recipes.keys()) | (set(expected_names) - {name for name, _ in rows}):
        raise SvcrError(f"The study has no row {name!r} to compare. Its rows are:\n{format_list(list(recipes))}")
    return Variants(
        recipes, training_recipes, baseline, notes, get_recipe_name(source), format_changes(shared_settings)
    )


def get_recipe_name(recipe: str | Path | Recipe) -> str:
    """Return a recipe's display name. A `Recipe` object is named by its differences from the default values."""
    if not isinstance(recipe, Recipe):
        return Path(recipe).name
    default_values = type(recipe).load().values()
    changed = {key: value for key, value in recipe.values().items() if default_values.get(key) != value}
    return f"paper ({format_changes(changed)})" if changed else "paper"


def format_changes(changes: Mapping[str, Any]) -> str:
    """Format settings as `key=value, ...`. Absolute paths are reduced to file names, because tables get published."""
    texts = {key: format_setting(value) for key, value in sorted(changes.items())}
    return ", ".join(f"{key}={Path(text).name if Path(text).is_absolute() else text}" for key, text in texts.items())


def _expand_rows(study: StudyDefinition, cache: Cache, base_recipe: Recipe) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and settings of each variant at each point of the grid."""
    axes: dict[str, list[Any]] = {}
    for key, values in study.grid.items():
        if values == "cached" and key != "experts":
            raise SvcrError(f'Only experts can be "cached". Give the grid a list of values for {key}.')
        axes[key] = _list_expert_combinations(cache, base_recipe) if isinstance(values, str) else values
    for name, settings in (study.variants or {"": {}}).items():
        for key in settings.keys() & axes.keys():
            raise SvcrError(f"Both the grid and the variant {name!r} set {key}. Remove it from one.")
        for combination in itertools.product(*axes.values()):
            point = dict(zip(axes, combination, strict=True))
            parts = [name, *(f"{key}={format_setting(value)}" for key, value in point.items())]
            yield ", ".join(filter(None, parts)), settings | point


def _list_expert_combinations(cache: Cache, base_recipe: Recipe) -> list[list[str]]:
    """Return every combination of 0, 1 or 2 cached experts, each under its shortest unique name."""
    experts = [expert.info for expert in cache.list_experts(_select_detector(cache, base_recipe))]
    names = sorted(
        next(
            name
            for name in (expert.name, f"{expert.name}={expert.source}", expert.fingerprint)
            if sum(other.matches_name(name) for other in experts) == 1
        )
        for expert in experts
        if not expert.is_cue
    )
    return [list(combination) for count in range(3) for combination in itertools.combinations(names, count)]


def _select_detector(cache: Cache, recipe: Recipe) -> ModelArrays:
    return select_model(cache.list_detectors(), recipe.detector, "detector", "--set detector=NAME")
