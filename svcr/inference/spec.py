"""Resolving a command's RUN argument, which is a trained run or `zero-shot`, into what inference needs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from svcr import defaults
from svcr.cache.schema import ModelInfo
from svcr.cache.store import Cache
from svcr.errors import SvcrError, format_list
from svcr.guide.config import GuideConfig
from svcr.inference.decoder import Decoder
from svcr.inference.features import get_feature_widths
from svcr.inference.ranker import Ranker
from svcr.runs.recipe import ModelClasses, Recipe
from svcr.runs.run import RECORD_FILE, Run
from svcr.text.vocabulary import Vocabulary

ZERO_SHOT_PRESENT_THRESHOLD = -4.7  # what `guided` calibrates on RefCOCO's training pairs
ZERO_SHOT_SETTINGS = ("detector", "vlm", "anchors", "guide_terms")

RunArgument = str | Path | Run
Choices = Mapping[str, Any]  # zero-shot's `detector`, `vlm`, `views` and `crops`, where the user has set them


@dataclass(frozen=True)
class InferenceSpec:
    """Everything that determines the predictions. Making one loads no weights."""

    recipe: Recipe
    frozen_models: list[ModelInfo]  # the detector, then the experts, with any vlm last
    guide_config: GuideConfig
    present_threshold: float | None  # see `Decoder`
    directory: Path  # where `eval` and `report` write by default
    cache: str  # the path at which `frozen_models` were cached, or empty
    run: Run | None  # None for zero-shot

    @classmethod
    def from_run(cls, run: RunArgument) -> Self:
        if not isinstance(run, Run) and not Path(run, RECORD_FILE).is_file():
            raise SvcrError(
                f"{run} is not a run: it has no {RECORD_FILE}. Give a directory that `svcr train` wrote, or "
                f"{defaults.ZERO_SHOT}, which needs no training."
            )
        run = run if isinstance(run, Run) else Run(run)
        record = run.record
        return cls(run.recipe, record.models, record.guide_config, record.least_evidence, run.folder, record.cache, run)

    @classmethod
    def for_zero_shot(cls, frozen_models: list[ModelInfo], cache: str = "") -> Self:
        """`frozen_models` are a detector and a vlm. Each such pair has its own directory of results."""
        detector, vlm = frozen_models
        recipe = Recipe.load("paper", {"guide": True, "anchors": min(detector.anchors, defaults.STORED_ANCHOR_COUNT)})
        directory = Path(defaults.RUNS_DIRECTORY, f"{defaults.ZERO_SHOT}-{vlm.fingerprint[:8]}")
        return cls(recipe, frozen_models, GuideConfig(), ZERO_SHOT_PRESENT_THRESHOLD, directory, cache, None)

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.guide_config, self.present_threshold)

    def locate_cache(self) -> Path:
        return self.run.locate_cache() if self.run else Path(self.cache)

    def locate_frozen_weights(self, model: ModelInfo) -> Path | None:
        """Return the stored copy of a model that the user gave by path, or None for a hub model."""
        if self.run:
            return self.run.locate_frozen_weights(model)
        return model.locate_stored_weights(Cache(self.cache).get_model_directory(model.fingerprint) / "weights")

    def load_ranker(
        self, device: torch.device, classes: ModelClasses, overrides: Mapping[str, Any] | None = None
    ) -> Ranker:
        """Load the trained model, if there is one, with `overrides` of its settings. The caller adds the guide."""
        if self.run:
            return _load_trained_ranker(self.run, device, classes, overrides or {})
        if unknown := sorted(set(overrides or ()) - set(ZERO_SHOT_SETTINGS)):
            raise SvcrError(f"zero-shot has no setting {', '.join(unknown)}. It has {', '.join(ZERO_SHOT_SETTINGS)}.")
        recipe = Recipe.load(self.recipe, overrides)
        if recipe.anchors > (anchor_count := self.frozen_models[0].anchors):
            raise SvcrError(f"The cache holds {anchor_count} anchors. Extract with --anchors {recipe.anchors}.")
        return Ranker(recipe)


def _load_trained_ranker(run: Run, device: torch.device, classes: ModelClasses, overrides: Mapping[str, Any]) -> Ranker:
    (weights, pair_calibration), classes = run.read_weights(), run.resolve_classes(classes)
    recipe = classes.recipe.load(run.recipe, overrides)
    if fixed := sorted(set(overrides) - recipe.inference_keys):
        changeable = ", ".join(sorted(recipe.inference_keys))
        raise SvcrError(f"Cannot override {', '.join(fixed)} after training. Only {changeable} can change.")
    for key in ("guide_terms", "trained_weight"):
        if not recipe.guide and getattr(recipe, key) != getattr(run.recipe, key):
            raise SvcrError(f"{run.folder} has no guide, so {key} would change nothing.")
    vocabulary = Vocabulary.load(run.folder)
    with torch.random.fork_rng([]):
        model = classes.model(recipe, get_feature_widths(run.record.models, recipe), vocabulary.vectors)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise SvcrError(
            f"The weights of {run.folder} don't match the model: {error}\nPass the --plugin that trained it."
        ) from None
    model.pair_calibration = pair_calibration
    return Ranker(recipe, model.to(device).eval(), vocabulary)


def resolve_cached_spec(
    run: RunArgument | InferenceSpec, cache: str | Path | None, choices: Choices | None = None
) -> InferenceSpec:
    """Resolve `run` for work on a cache. zero-shot takes the one detector and vlm of `cache` that match `choices`."""
    if isinstance(run, InferenceSpec):
        return run
    named_choices = parse_zero_shot_name(run)
    if named_choices is None:
        return InferenceSpec.from_run(run)
    store = Cache(cache or defaults.CACHE_DIRECTORY)
    matches = find_zero_shot_models(store, {**named_choices, **(choices or {})})
    if len(matches) == 1:
        return InferenceSpec.for_zero_shot(matches[0], str(store.root.resolve()))
    if not (available := find_zero_shot_models(store, {})):
        raise SvcrError(f"zero-shot needs the vlm expert, which {store.root} lacks. Extract with --expert vlm.")
    lines = [f"{vlm.label} {vlm.options} on {detector.name} {detector.options}" for detector, vlm in available]
    raise SvcrError(
        f"{len(matches) or 'None'} of the vlms in {store.root} match. Choose one by its fingerprint, as the run "
        f"{defaults.ZERO_SHOT}-FINGERPRINT:\n{format_list(lines)}"
    )


def find_zero_shot_models(cache: Cache, choices: Choices) -> list[list[ModelInfo]]:
    """Return each pair of a detector and a vlm in `cache` that matches `choices`."""
    pairs = (
        (detector.info, expert.info) for detector in cache.list_detectors() for expert in cache.list_experts(detector)
    )
    return [
        [detector, vlm]
        for detector, vlm in pairs
        if vlm.phrases
        and detector.matches_name(str(choices.get("detector", detector.name)))
        and vlm.matches_name(str(choices.get("vlm", vlm.name)))
        and choices.get("views") in (None, detector.options.get("views", 1))
        and choices.get("crops") in (None, vlm.options["crops"])
    ]


def parse_zero_shot_name(run: RunArgument) -> Choices | None:
    """Return the choices in `zero-shot` or `zero-shot-FINGERPRINT`, or None for a trained run of any name."""
    match = re.fullmatch(rf"{defaults.ZERO_SHOT}(?:-([0-9a-f]{{8,16}}))?", Path(run).name)
    if isinstance(run, Run) or not match or Path(run, RECORD_FILE).exists():
        return None
    if match[1]:
        return {"vlm": match[1]}
    return {} if str(run) == defaults.ZERO_SHOT else None


def check_choices(run: RunArgument, choices: Choices) -> None:
    """Refuse zero-shot's options for a trained run."""
    if choices and parse_zero_shot_name(run) is None:
        raise SvcrError(f"A run keeps the models that it was trained on. --{min(choices)} is for zero-shot.")
