"""Recipes: the typed and validated settings of a training.

The field docstrings are the source of the settings table in docs/train.md.
"""

import difflib
import logging
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator

from svcr.errors import SvcrError
from svcr.files import hash_json
from svcr.guide.config import TERMS, Term
from svcr.model.settings import ModelSettings, Settings
from svcr.model.svcr import SVCR
from svcr.plugins import Plugin, find_plugin_subclass, hash_class_source, is_user_defined, load_plugins
from svcr.runs.migration import REMOVED_SETTINGS, find_removed_settings, migrate_settings

PseudoQueryKind = Literal["position", "order", "size", "shape", "colour", "relation", "negation"]
BUILT_IN_RECIPES_DIRECTORY = Path(__file__).parent / "recipes"
log = logging.getLogger(__name__)


class FeatureSettings(Settings):
    """Which cached models and anchors are used."""

    detector: str | None = None
    """The cached detector, by name or fingerprint. Needed only when there are several."""
    experts: list[str] | None = None
    """Cached experts, by name, `name=model` or fingerprint. If unset, all the detector's experts."""
    anchors: int = Field(17, ge=2)
    """K: the number of anchors per image, in descending confidence."""

    @field_validator("experts", "practice_kinds", "guide_terms", mode="before", check_fields=False)
    @classmethod
    def _parse_comma_separated_list(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


class TextSettings(ModelSettings):
    """How sentences are tokenized and embedded."""

    word_vectors: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A BERT-like model, by hub name or directory, whose input embeddings are used; or a GloVe text file."""
    subject: str = Field("rule", pattern=r"^(rule|spacy(:.+)?)$")
    """How the subject chunk is found: `rule`, `spacy` or `spacy:PIPELINE`."""
    max_tokens: int = Field(128, ge=1, le=256)
    """Longer sentences are truncated to this many word pieces, with a warning."""


class PseudoQuerySettings(Settings):
    """How pseudo-queries are generated."""

    practice: int = Field(0, ge=0, le=64)
    """The number of pseudo-queries for each image in a batch."""
    practice_kinds: list[PseudoQueryKind] = Field(list(get_args(PseudoQueryKind)), min_length=1)
    """What pseudo-queries describe: `position`, `order`, `size`, `shape`, `colour`, `relation`, `negation`."""
    practice_tails: float = Field(0.3, ge=0, le=1)
    """The fraction of pseudo-queries that end with the tail of a real sentence, such as "looking at the camera"."""


class GuideSettings(Settings):
    """Whether and how the guide is used."""

    guide: bool = False
    """Add the guide's logits to the model's. It needs the `vlm` expert."""
    vlm: str | None = None
    """The cached `vlm`, as `vlm=model` or by fingerprint. Needed only when there are several."""
    guide_terms: list[Term] = TERMS
    """The [terms](predict.md#the-guide) that the guide uses. They can change after training."""
    trained_weight: float = Field(0.5, ge=0)
    """The weight of the trained model's logits, where the guide's is 1. It affects only inference."""


class OptimizationSettings(Settings):
    """The schedule, the optimizer and the moving average."""

    epochs: int = Field(25, ge=1)
    """The number of epochs. An epoch samples one sentence of each ref."""
    batch_size: int = Field(64, ge=2)
    """Sentences per step. A sentence's negatives are the other images in its batch."""
    noun_group_size: int = Field(1, ge=1)
    """Batches are built from groups of this many sentences that share their subject noun. 1 gives random batches."""
    learning_rate: float = Field(1e-4, gt=0)
    """Adam's peak learning rate. A cosine schedule decays it to 1% of this."""
    warmup: float = Field(0.12, ge=0, lt=1)
    """The fraction of steps over which the learning rate rises linearly: 3 epochs of 25."""
    clip: float = Field(0.15, gt=0)
    """The maximum gradient norm."""
    ema: float = Field(0.9997, ge=0, lt=1)
    """The decay of the weights' moving average, which the run saves. Early steps use a lower decay."""


class Recipe(OptimizationSettings, GuideSettings, PseudoQuerySettings, TextSettings, FeatureSettings):
    """All the settings of a training, immutable and validated. The defaults are the `paper` recipe.

    Create one with `Recipe.load`, and pass it to `train_model`. Each setting is an attribute, except that `lambda` is
    `pair_weight`. docs/train.md lists them all. A plugin can subclass `Recipe` to add settings, which its model reads
    from `self.settings`.

    Attributes:
        inference_keys: The settings that can be overridden after training. A subclass can extend the set.

    Example:
        >>> Recipe.load("plus", {"epochs": 3}).epochs
        3
    """

    inference_keys: ClassVar[frozenset[str]] = frozenset({"lambda", "guide_terms", "trained_weight"})

    @classmethod
    def load(cls, source: "str | Path | Recipe" = "paper", overrides: Mapping[str, Any] | None = None) -> Self:
        """Load a recipe, apply `overrides`, and validate the result.

        Args:
            source: A built-in recipe's name, a TOML file, or a `Recipe`. A file can extend another recipe with
                `base = "NAME"` or `base = "FILE.toml"`.
            overrides: Settings that replace those of `source`. A string is converted to the setting's type, and
                "none" empties `experts` or unsets an optional number.

        Raises:
            SvcrError: If `source` cannot be read, or a setting is unknown or invalid.
        """
        values = source.values() if isinstance(source, Recipe) else _read_recipe_values(source, [])
        values |= overrides or {}
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        for key in sorted(values.keys() - fields):
            if key in REMOVED_SETTINGS:
                raise SvcrError(f"The setting {key} was removed in svcr 0.3.0. Delete it from the recipe or --set.")
            matches = difflib.get_close_matches(key, fields, n=1)
            advice = f"Did you mean {matches[0]!r}?" if matches else f"The settings are {', '.join(sorted(fields))}."
            raise SvcrError(f"A recipe has no setting {key!r}. {advice}")
        values |= {key: str(value) for key, value in values.items() if isinstance(value, Path)}
        if values.get("experts") == "none":
            values["experts"] = []
        # TOML has no null, so "none" unsets an optional number.
        types_by_key = {key: get_args(fields[key].annotation) for key, value in values.items() if value == "none"}
        values |= {key: None for key, types in types_by_key.items() if NoneType in types and str not in types}
        try:
            return cls(**values)
        except ValidationError as error:
            messages = [
                f"{detail['loc'][0]} = {detail['input']!r}: {detail['msg']}" if detail["loc"] else detail["msg"]
                for detail in error.errors()
            ]
            causes = "; ".join(messages).replace("Value error, ", "")
            raise SvcrError(f"The recipe is not valid. {causes}.") from None

    @field_validator("*", mode="before")
    @classmethod
    def _reject_unexpected_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        """Reject a boolean for a non-boolean setting. Pydantic would convert `partners = true` to 1."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("this setting is not a boolean, so it can't be true or false")
        return value

    @model_validator(mode="after")
    def _require_guide(self) -> Self:
        if not self.guide and (self.loss_guide or self.positive == "guide"):
            raise ValueError("loss_guide and positive=guide need guide=true")
        return self

    def uses_colours(self) -> bool:
        """Return whether training reads the colour expert's features."""
        return self.colour_cue or bool(self.practice)

    def get_trained_relations(self) -> str:
        """Return `relations`, or "none" if it is "prr" and no built-in loss would train that branch."""
        has_loss = self.loss_pair or self.loss_cons or self.contrast_fused or (self.practice and self.loss_practice)
        return self.relations if has_loss or self.relations != "prr" else "none"

    def get_inference_values(self) -> dict[str, Any]:
        """Return the settings in `inference_keys`, with "none" for any that is unset."""
        values = self.values()
        return {key: values.get(key, "none") for key in sorted(self.inference_keys)}

    def values(self) -> dict[str, Any]:
        """Return the settings as a dict that TOML can store and that `load` accepts as overrides.

        An unset setting is omitted if its default is None, and is "none" otherwise.
        """
        none_default_keys = {
            field.alias or name for name, field in type(self).model_fields.items() if field.default is None
        }
        values = self.model_dump(mode="json", by_alias=True, warnings=False)
        return {
            key: "none" if value is None else value
            for key, value in values.items()
            if value is not None or key not in none_default_keys
        }


@dataclass(frozen=True)
class ModelClasses:
    """The classes that a training uses: svcr's, or subclasses from the user's plugins."""

    model: type[SVCR] = SVCR
    recipe: type[Recipe] = Recipe
    digest: str = ""  # of the user-defined classes' source, or empty without any

    @classmethod
    def from_plugins(cls, plugins: Plugin | Sequence[Plugin], recipe: object = None) -> Self:
        """Find the subclasses in `plugins`. If `recipe` is a `Recipe`, its class is a candidate too."""
        plugin_objects = [*load_plugins(plugins), type(recipe)]
        model_class = find_plugin_subclass(plugin_objects, SVCR)
        recipe_class = find_plugin_subclass(plugin_objects, Recipe)
        classes: list[type] = [model_class, recipe_class]
        source_digests = [hash_class_source(class_) for class_ in classes if is_user_defined(class_)]
        return cls(model_class, recipe_class, hash_json(source_digests) if source_digests else "")

    def drop_untrained_parts(self, recipe: Recipe) -> Recipe:
        """Return `recipe` without PRR if no loss trains it, so that its random scores are not fused."""
        if is_user_defined(self.model):  # a plugin's loss may train it
            return recipe
        return recipe.model_copy(update={"relations": recipe.get_trained_relations()})

    @property
    def names(self) -> list[str]:
        """The names of the user-defined classes."""
        return [class_.__name__ for class_ in (self.model, self.recipe) if is_user_defined(class_)]


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `--set KEY=VALUE` arguments into strings and lists of strings, which `Recipe.load` converts."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, separator, value = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise SvcrError(f"--set {assignment} lacks a value. Write KEY=VALUE, as in --set epochs=3.")
        # A shell strips the quotes of ["a", "b"], so lists are read with or without them.
        is_list = value.startswith("[") and value.endswith("]")
        items = [item.strip(" \"'") for item in value.strip("[]").split(",")]
        overrides[key] = [item for item in items if item] if is_list else value.strip("\"'")
    return overrides


def format_setting(value: Any) -> str:
    """Format a setting's value for a label or a path, such as "dinov2+depth", "true" or "none"."""
    if isinstance(value, list):
        return "+".join(map(str, value)) or "none"
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def read_toml(source: str | Path, built_in_directory: Path, kind: str) -> tuple[Path, dict[str, Any]]:
    """Read a built-in or user-supplied TOML file.

    Args:
        source: The stem of a file in `built_in_directory`, or a path.
        built_in_directory: The directory of the built-in files.
        kind: What the file defines, such as "recipe", for error messages.

    Returns:
        The file's path and its parsed content.
    """
    names = sorted(path.stem for path in built_in_directory.glob("*.toml"))
    path = built_in_directory / f"{source}.toml" if source in names else Path(source)
    if not path.is_file():
        raise SvcrError(f"{source} is neither a file nor a built-in {kind} ({', '.join(names)}).")
    try:
        return path, tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise SvcrError(f"{path} is not valid TOML: {error}") from None


def _read_recipe_values(source: str | Path, visited_paths: list[Path]) -> dict[str, Any]:
    """Return the settings of `source` merged over its bases'. `visited_paths` detects an inheritance cycle."""
    path, values = read_toml(source, BUILT_IN_RECIPES_DIRECTORY, "recipe")
    if path.resolve() in visited_paths:
        raise SvcrError(f"{path} is its own base.")
    if path.name == "recipe.toml" and path.with_name("run.json").exists():  # a run's, possibly in an old format
        if removed_settings := find_removed_settings(values):
            log.warning(
                "%s is used without %s, which training no longer supports", path, " and ".join(removed_settings)
            )
        return migrate_settings(values)
    if "base" not in values:
        return values
    base = str(values.pop("base"))
    base_source = path.parent / base if base.endswith(".toml") else base
    return _read_recipe_values(base_source, [*visited_paths, path.resolve()]) | values
