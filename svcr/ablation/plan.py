"""Planning a study's runs and scores. Each path is a digest of its inputs, so that later studies can reuse it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from svcr.ablation.definition import Variants
from svcr.ablation.source_digest import hash_svcr_source
from svcr.cache.checks import require_matching_boxes, validate_split_sources
from svcr.cache.store import Cache, Split
from svcr.data.splits import SplitName
from svcr.evaluation.command import select_scorable_splits
from svcr.evaluation.result import Evaluation
from svcr.files import CorruptFileError, hash_file, hash_json, read_with_checksum, write_with_checksum
from svcr.inference.features import choose_models, pin_models
from svcr.runs.recipe import ModelClasses, Recipe
from svcr.train.dataset import select_training_splits


@dataclass(frozen=True)
class Trial:
    """One variant, with one seed, on one evaluation split: a row of results.csv."""

    variant: str
    seed: int
    split: str
    recipe: Recipe  # as trained
    inference_overrides: dict[str, Any]
    run_directory: Path
    score_path: Path  # the file that stores its `Score`


def choose_splits(cache: Cache, names: str | Sequence[str], use_boxes: bool) -> tuple[list[Split], list[Split]]:
    """Return the training and evaluation splits in `names`. If it has none of a kind, all cached ones are used."""
    split_names = SplitName.parse_all(names)
    training_splits = select_training_splits(cache, [str(name) for name in split_names if name.is_training], use_boxes)
    evaluation_splits = select_scorable_splits(cache, [str(name) for name in split_names if not name.is_training])
    return [validate_split_sources(cache, split) for split in training_splits], evaluation_splits


def plan_trials(
    variants: Variants,
    seed_count: int,
    cache: Cache,
    training_splits: Sequence[Split],
    evaluation_splits: Sequence[Split],
    runs_directory: Path,
    precision: str,
    classes: ModelClasses,
) -> list[Trial]:
    """Return a trial for each variant, seed and evaluation split. Variants that train identically share a run.

    Raises:
        SvcrError: If the cache lacks a feature that a variant needs.
    """
    recipes = variants.recipes
    images = sorted({image for split in [*training_splits, *evaluation_splits] for image in split.table["image"]})
    for models in {tuple(choose_models(cache, recipe)) for recipe in recipes.values()}:
        cache.require_rows(models, images)
        require_matching_boxes(models[0], evaluation_splits)
    vector_sources = {recipe.word_vectors for recipe in recipes.values()}
    vector_digests = {source: _hash_word_vector_files(source) for source in vector_sources}

    trials = []
    for name, variant_recipe in recipes.items():
        recipe = classes.drop_untrained_parts(pin_models(variants.trained[name], cache))
        inference_overrides = variant_recipe.get_inference_values()
        training_inputs = [
            recipe.values(),
            [(model.info.fingerprint, model.info.precision) for model in choose_models(cache, recipe)],
            [split.get_training_digest(recipe.use_boxes) for split in training_splits],
            vector_digests[recipe.word_vectors],
            precision,
            [hash_svcr_source(), classes.digest],
        ]
        for seed in range(seed_count):
            run_directory = runs_directory / f"{hash_json(training_inputs)[:16]}-seed{seed}"
            for split in evaluation_splits:
                score_path = run_directory / "scores" / f"{hash_json([split.digest, inference_overrides])[:16]}.json"
                trial = Trial(name, seed, split.info.name, recipe, inference_overrides, run_directory, score_path)
                trials.append(trial)
    return trials


def _hash_word_vector_files(word_vectors: str) -> list[str]:
    """Return the digests of local word vectors, whose content can change under the same path."""
    path = Path(word_vectors).expanduser()
    files = [path, path / "tokenizer.json", path / "model.safetensors"]
    return [hash_file(file) for file in files if file.is_file()]


@dataclass(frozen=True)
class Score:
    """The stored result of one trial. Its field names are the file's keys.

    Attributes:
        summary: The result of `Evaluation.summary`.
        correct_counts: The number of correct answers for each image. Images are sorted by digest, so two scores of
            one split can be paired.
        sentence_counts: The number of sentences for each image, in the same order.
    """

    summary: dict[str, Any]
    correct_counts: list[int]
    sentence_counts: list[int]

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation) -> Self:
        """Count the correct answers and the sentences of each image in `evaluation`."""
        correct_by_image = evaluation.predictions.groupby("image")["correct"]
        return cls(evaluation.summary(), correct_by_image.sum().tolist(), correct_by_image.size().tolist())

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return the score at `path`, or None if the file is missing or corrupt."""
        try:
            return cls(**read_with_checksum(path))
        except CorruptFileError:
            return None

    def write(self, path: Path) -> None:
        """Write the score to `path` atomically, with a checksum."""
        write_with_checksum(path, vars(self))
