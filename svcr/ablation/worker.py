"""Training and scoring one run, in this process or on a Dask worker."""

import logging
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from svcr.ablation.plan import Score, Trial
from svcr.ablation.source_digest import hash_svcr_source
from svcr.cache.schema import Manifest
from svcr.cache.store import Cache, Split
from svcr.device import choose_device
from svcr.errors import SvcrError
from svcr.evaluation.command import evaluate_split
from svcr.inference.cached import CachedPredictor
from svcr.inference.features import Features
from svcr.runs.recipe import ModelClasses, Recipe
from svcr.runs.run import CHECKSUMS_FILE
from svcr.train.command import Training
from svcr.train.dataset import Corpus
from svcr.train.directory import try_lock_directory

log = logging.getLogger(__name__)
# Torch's random state is global to the process, so only one thread may train at a time.
_PROCESS_LOCK = threading.Lock()
_CORPUS_CACHE: dict[tuple[str, str | None, bool], Corpus] = {}  # at most one entry, by (study_id, detector, use_boxes)
_EVALUATION_FEATURES: dict[str, tuple[object, Features]] = {}  # by split digest: the latest features and their key


def is_trained(trial: Trial) -> bool:
    """Return whether the trial's run has finished training."""
    return (trial.run_directory / CHECKSUMS_FILE).exists()


def release_features() -> None:
    """Free the features that this process keeps in memory between runs."""
    _CORPUS_CACHE.clear()
    _EVALUATION_FEATURES.clear()


@dataclass(frozen=True)
class Worker:
    """A picklable callable that trains and scores the runs of one study."""

    cache_root: Path
    manifest: Manifest  # from planning time, so that a table replaced since then causes an error and is never used
    split_names: list[str]  # the training splits
    recipes: list[Recipe]  # of all untrained runs
    device: str
    precision: str
    classes: ModelClasses
    skip_bad_phrases: bool
    source_digest: str  # of svcr's source in the process that planned the study
    study_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __call__(self, trials: Sequence[Trial]) -> dict[Path, str]:
        """Train the run that `trials` share, unless it is finished, and write each trial's score.

        Returns:
            An error message for each failed trial, by the path of its score.
        """
        with _PROCESS_LOCK:
            cache = Cache(self.cache_root)
            cache.manifest = self.manifest
            try:
                if self.source_digest != hash_svcr_source():
                    raise SvcrError("This worker has a different version of svcr. Install the same one on all workers.")
                if not is_trained(trials[0]):
                    self._train_run(cache, trials[0])
            except Exception as error:
                return dict.fromkeys((trial.score_path for trial in trials), _describe_failure(error))
            failures = {}
            for trial in trials:
                try:
                    self._score_trial(cache, trial)
                except Exception as error:
                    failures[trial.score_path] = _describe_failure(error)
            return failures

    def _train_run(self, cache: Cache, trial: Trial) -> None:
        training = Training(
            cache,
            self.split_names,
            trial.recipe,
            self.classes,
            trial.seed,
            choose_device(self.device),
            self.precision,
            skip_bad_phrases=self.skip_bad_phrases,
        )
        with try_lock_directory(trial.run_directory, training.can_resume) as is_acquired:
            if not is_acquired:
                raise SvcrError(
                    f"{trial.run_directory} is corrupt, or another process is training it. "
                    "Delete it, or wait for that process."
                )
            log.info("Training %s with seed %d into %s", trial.variant, trial.seed, trial.run_directory)
            training.fit(trial.run_directory, self._load_corpus(training))

    def _score_trial(self, cache: Cache, trial: Trial) -> None:
        predictor = CachedPredictor(
            trial.run_directory, self.cache_root, trial.inference_overrides, self.device, classes=self.classes
        )
        split = cache.read_split(trial.split).select_scorable()
        evaluation = evaluate_split(predictor, split, self._load_features(predictor, split), self.skip_bad_phrases)
        Score.from_evaluation(evaluation).write(trial.score_path)

    def _load_features(self, predictor: CachedPredictor, split: Split) -> Features:
        """Return the features of an evaluation split, reusing the previous trial's if it read the same arrays."""
        key = self.study_id, predictor.spec.frozen_models, predictor.columns, predictor.recipe.anchors
        if split.digest not in _EVALUATION_FEATURES or _EVALUATION_FEATURES[split.digest][0] != key:
            _EVALUATION_FEATURES.pop(split.digest, None)  # free the old features before loading the new ones
            _EVALUATION_FEATURES[split.digest] = key, predictor.load_features(split.table)
        return _EVALUATION_FEATURES[split.digest][1]

    def _load_corpus(self, training: Training) -> Corpus:
        """Return a corpus for all the study's recipes with this detector, reusing the previous run's if possible."""
        detector = training.recipe.detector
        key = self.study_id, detector, training.recipe.use_boxes  # a corpus contains true boxes only with use_boxes
        if key not in _CORPUS_CACHE:
            release_features()
            recipes = [recipe for recipe in self.recipes if recipe.detector == detector]
            _CORPUS_CACHE[key] = Corpus(training.cache, training.splits, recipes, training.device)
        return _CORPUS_CACHE[key]


def _describe_failure(error: Exception) -> str:
    """Return a message for `error`, and log its traceback if it is unexpected."""
    if isinstance(error, SvcrError | OSError):
        return str(error)
    log.error("A run failed unexpectedly", exc_info=error)
    return f"{type(error).__name__}: {error}"
