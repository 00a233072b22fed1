"""`svcr train`: resolve the recipe and splits, lock a run directory, and train."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from svcr import __version__, defaults
from svcr.cache.checks import require_matching_boxes, validate_split_sources
from svcr.cache.store import Cache, Split
from svcr.data.splits import SplitName
from svcr.device import choose_device, choose_precision
from svcr.errors import SvcrError, format_list
from svcr.files import hash_file
from svcr.inference.decoder import Decoder
from svcr.inference.features import choose_models, get_feature_widths, pin_models
from svcr.model.svcr import SVCR
from svcr.plugins import Plugin
from svcr.runs.recipe import ModelClasses, Recipe
from svcr.runs.run import RECORD_FILE, WEIGHTS_FILE, InitialRun, PluginRecord, Run, RunRecord, TrainedSplit
from svcr.text.vocabulary import Vocabulary
from svcr.train.dataset import Corpus, TrainingSet, select_training_splits
from svcr.train.directory import lock_output_directory
from svcr.train.loop import EpochCallback, fit_run, fork_torch_state
from svcr.train.validation import Validation

log = logging.getLogger(__name__)


def train_model(
    splits: str | Sequence[str] = (),
    *,
    cache: str | Path = defaults.CACHE_DIRECTORY,
    recipe: str | Path | Recipe | None = None,
    overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    val: str | Sequence[str] = (),
    keep_best: bool = False,
    use_boxes: bool = False,
    from_run: str | Path | Run | None = None,
    plugins: Plugin | Sequence[Plugin] = (),
    skip_bad_phrases: bool = False,
    on_epoch: EpochCallback | None = None,
    tensorboard: bool = False,
    device: str = "auto",
    precision: str = "auto",
) -> Run:
    """Train a model on cached features. Repeating an interrupted call resumes from its last checkpoint.

    Args:
        splits: The splits to train on, each as "DATASET/SPLIT". By default, all the cache's training splits.
        cache: The directory that `extract_features` wrote.
        recipe: A built-in recipe's name, a TOML file or a `Recipe`. By default, the recipe of `from_run`, or "paper".
        overrides: Settings that replace the recipe's, such as `{"epochs": 3}`.
        seed: The random seed, from 0 to 2^63 - 1.
        out: The run's directory. By default, runs/NNN-RECIPE.
        val: Splits whose accuracy is measured after each epoch, which does not affect the weights.
        keep_best: Save the epoch with the best mean accuracy on `val`, instead of the last epoch.
        use_boxes: Also learn from the true boxes in the training splits. Otherwise none is read.
        from_run: A finished run to fine-tune. It must have the same detector, experts and word vectors.
        plugins: Python files or objects that provide a subclass of `SVCR`, of `Recipe`, or of each.
        skip_bad_phrases: Omit phrases that the text encoders cannot read, instead of raising an error.
        on_epoch: Called after each epoch with its entry of `Run.metrics`.
        tensorboard: Also write the metrics to the run's tensorboard/ directory.
        device: "auto" or a torch device, such as "cpu" or "cuda:1".
        precision: "auto", "fp32", "bf16" or "fp16", for matrix products.

    Returns:
        The finished run.

    Raises:
        SvcrError: If an argument is invalid, the cache lacks a feature that the recipe needs, a loss is not finite,
            or `out` contains a finished run or other files.
    """
    if tensorboard and not find_spec("tensorboard"):
        raise SvcrError("TensorBoard is not installed. In svcr's source directory, run: pip install '.[tensorboard]'")
    classes = ModelClasses.from_plugins(plugins, recipe)
    initial_run = None if from_run is None else Run(Path(from_run))
    run_name = "run" if isinstance(recipe, Recipe) else Path(recipe or "paper").stem
    if initial_run and initial_run.record.own_code and not classes.names:
        initial_run.resolve_classes(classes)  # raises an error that names the missing plugin classes
    if initial_run and recipe is None:
        recipe = initial_run.recipe.model_copy(update={"use_boxes": False})  # box supervision is never inherited
        run_name = re.sub(r"^\d{3}-", "", initial_run.folder.resolve().name)
    overrides = dict(overrides or {})
    if use_boxes:
        overrides["use_boxes"] = True
    resolved_recipe = classes.recipe.load(recipe or "paper", overrides)
    training = Training(
        Cache(cache),
        splits,
        resolved_recipe,
        classes,
        seed,
        choose_device(device),
        precision,
        initial_run=initial_run,
        validation_names=val,
        keep_best=keep_best,
        skip_bad_phrases=skip_bad_phrases,
    )
    for split in training.splits:
        validate_split_sources(training.cache, split)
    with lock_output_directory(out, run_name, training.can_resume) as directory:
        log.info("Training %s with seed %d into %s", run_name, seed, directory)
        corpus = Corpus(training.cache, training.splits, [training.recipe], training.device)
        return training.fit(directory, corpus, on_epoch, tensorboard)


class Training:
    """The validated inputs that determine a run's weights. See `train_model` for the arguments.

    Attributes:
        recipe: The recipe as it is trained, with its frozen models named by fingerprint.
        record: The content of the run's run.json, which `fit` completes.
    """

    def __init__(
        self,
        cache: Cache,
        split_names: str | Sequence[str],
        recipe: Recipe,
        classes: ModelClasses,
        seed: int,
        device: torch.device,
        precision: str,
        initial_run: Run | None = None,
        validation_names: str | Sequence[str] = (),
        keep_best: bool = False,
        skip_bad_phrases: bool = False,
    ) -> None:
        if not 0 <= seed < 2**63:
            raise SvcrError(f"The seed must be from 0 to 2^63 - 1, not {seed}.")
        self.splits = select_training_splits(cache, split_names, recipe.use_boxes)
        self.validation_splits = [
            validate_split_sources(cache, cache.read_split(str(name))).select_scorable()
            for name in SplitName.parse_all(validation_names)
        ]
        if keep_best and not self.validation_splits:
            raise SvcrError("--keep-best needs a validation split. Name one with --val.")
        self.cache = cache
        self.classes = classes
        self.initial_run = initial_run
        self.device = device
        self.requested_precision = precision
        self.skip_bad_phrases = skip_bad_phrases
        self.recipe = classes.drop_untrained_parts(pin_models(recipe, cache))
        if self.recipe.relations != recipe.relations:
            log.info("No enabled loss trains the relation branch, so the model uses relations=none")
        frozen_models = choose_models(cache, self.recipe)
        selection_splits = self.validation_splits if keep_best else []
        self.record = RunRecord(
            svcr_version=__version__,
            seed=seed,
            precision=choose_precision(precision, device, preferred="bf16"),
            cache=str(cache.root.resolve()),
            splits=[_build_split_record(split, split.get_training_digest(recipe.use_boxes)) for split in self.splits],
            boxes=sum(int(split.table["x1"].notna().sum()) for split in self.splits) if recipe.use_boxes else 0,
            models=[model.info for model in frozen_models],
            own_code=PluginRecord(names=classes.names, digest=classes.digest) if classes.names else None,
            keep_best=[_build_split_record(split, split.scoring_digest) for split in selection_splits],
        )
        require_matching_boxes(frozen_models[0], self.validation_splits)
        self.initial_weights = self._load_initial_weights(initial_run) if initial_run else {}

    def can_resume(self, run: Run) -> bool:
        """Return whether `run` is an unfinished run of this same training."""
        is_same_precision = self.requested_precision in ("auto", run.record.precision)
        return not run.finished and is_same_precision and run.matches_training(self.record, self.recipe)

    def fit(
        self, directory: Path, corpus: Corpus, on_epoch: EpochCallback | None = None, tensorboard: bool = False
    ) -> Run:
        """Create or resume the run in `directory`, which the caller has locked, and train it to its last epoch."""
        self._log_inputs()
        existing_run = Run(directory) if (directory / RECORD_FILE).exists() else None
        completed_epochs = len(existing_run.read_checkpoint()[1]) if existing_run else 0
        if existing_run and completed_epochs:
            self._restore_settings(existing_run)
            vocabulary = Vocabulary.load(directory)
        elif self.initial_run:
            vocabulary = Vocabulary.load(self.initial_run.folder)
        else:
            vocabulary = Vocabulary.from_source(self.recipe.word_vectors, corpus.sentences["text"].tolist())

        dataset = TrainingSet(
            corpus,
            self.record.models[0].class_names,
            vocabulary,
            self.recipe,
            self.record.seed,
            self.record.guide_config,
            self.skip_bad_phrases,
        )
        self.record.unreadable = dataset.unreadable_count
        self.record.least_evidence = dataset.present_threshold
        if skipped_count := dataset.no_detection_count:
            log.info("  %d sentences can't be learned from: nothing was detected in their images", skipped_count)
        columns = corpus.select_columns(self.recipe)
        decoder = Decoder(self.record.guide_config, dataset.present_threshold)
        validations = [
            Validation(self.cache, split, columns, dataset.ranker, decoder, self.device, self.skip_bad_phrases)
            for split in self.validation_splits
        ]
        if self.initial_run:
            self._check_initial_weights(self.initial_run, vocabulary)
        if not completed_epochs:
            self._create_run(directory, corpus, vocabulary)

        run = Run(directory)
        self._warn_about_validation_overlap(run)
        log.info("  on %s, in %s", self.device, run.record.precision)
        with _open_tensorboard(directory, completed_epochs) if tensorboard else nullcontext() as write_scalars:

            def report_epoch(metrics: dict[str, float]) -> None:
                for callback in filter(None, (write_scalars, on_epoch)):
                    callback(metrics)

            fit_run(run, partial(self._build_model, vocabulary), dataset, validations, report_epoch)
        if run.record.keep_best:
            split_names = ", ".join(validation.name for validation in validations)
            log.info("Kept epoch %d, the best on %s", run.kept_epoch, split_names)
        return run

    def _log_inputs(self) -> None:
        for split in self.record.splits:
            omission_note = f" ({split.left_out:,} left out for bad images or phrases)" if split.left_out else ""
            log.info("  %s: %s sentences%s", split.name, f"{split.sentences:,}", omission_note)
        log.info("  features: %s", ", ".join(model.label for model in self.record.models))

    def _restore_settings(self, run: Run) -> None:
        """Use the defaults and guide configuration of the svcr release that created the unfinished `run`."""
        requested_values = self.recipe.values()
        self.recipe = run.apply_format_defaults(self.recipe)
        self.record.guide_config = run.record.guide_config
        if run.removed_settings:
            log.warning(
                "An earlier svcr started this run with %s, which training no longer supports. The remaining epochs "
                "and the finished run do not use these settings.",
                " and ".join(f"{key}={value}" for key, value in run.removed_settings.items()),
            )
        restored_settings = [
            f"{key}={value}" for key, value in self.recipe.values().items() if value != requested_values.get(key)
        ]
        if restored_settings:
            log.warning(
                "An earlier svcr started this run, so it continues with %s. For the current defaults, use a new --out.",
                ", ".join(restored_settings),
            )

    def _create_run(self, directory: Path, corpus: Corpus, vocabulary: Vocabulary) -> None:
        # The initial run's images count as trained on too, so that evaluation can report an overlap with them.
        inherited_images = sorted(self.initial_run.training_images) if self.initial_run else []
        images = list(dict.fromkeys([*corpus.loaded_arrays.images, *inherited_images]))
        with suppress(ValueError):  # on Windows, paths on different drives have no relative path
            self.record.cache_from_run = os.path.relpath(self.record.cache, directory.resolve())
        Run.create(directory, self.record, self.recipe, vocabulary, images, self.cache)

    def _warn_about_validation_overlap(self, run: Run) -> None:
        for split in self.validation_splits:
            if overlap_count := len(run.training_images.intersection(split.table["image"])):
                log.warning(
                    "  %s: %d of its images are trained on, so its accuracy is optimistic",
                    split.info.name,
                    overlap_count,
                )

    def _build_model(self, vocabulary: Vocabulary, load_initial_weights: bool = True) -> SVCR:
        widths = get_feature_widths(self.record.models, self.recipe)
        model = self.classes.model(self.recipe, widths, vocabulary.vectors)
        model.load_state_dict(self.initial_weights if load_initial_weights else {}, strict=False)
        return model.to(self.device)

    def _load_initial_weights(self, initial_run: Run) -> dict[str, Tensor]:
        """Return the state dict of `initial_run`, and record its provenance in `self.record`."""
        initial_record = initial_run.record
        initial_fingerprints, current_fingerprints = (
            [model.fingerprint for model in record.models if not model.is_cue]
            for record in (initial_record, self.record)
        )
        # Weights are valid only for the features and word vectors that they were trained on.
        if initial_fingerprints != current_fingerprints or initial_run.recipe.word_vectors != self.recipe.word_vectors:
            labels = ", ".join(model.label for model in initial_record.models)
            raise SvcrError(
                f"{initial_run.folder} was trained on {labels} and the word vectors {initial_run.recipe.word_vectors}. "
                "To start from it, keep its detector, experts and word_vectors."
            )
        weights, _ = initial_run.read_weights()
        self.record.guide_config = initial_record.guide_config  # the weights were trained to complement it
        if removed := " and ".join(initial_run.removed_settings):
            log.warning("%s used %s, which training no longer supports", initial_run.folder, removed)
        if all(split in self.record.splits for split in initial_record.splits):  # don't count the same boxes twice
            self.record.boxes = max(self.record.boxes, initial_record.boxes)
        else:
            self.record.boxes += initial_record.boxes
        self.record.started_from = InitialRun(
            run=str(initial_run.folder),
            weights=hash_file(initial_run.folder / WEIGHTS_FILE),
            kept_best_on=initial_run.kept_best_on,
        )
        return weights

    def _check_initial_weights(self, initial_run: Run, vocabulary: Vocabulary) -> None:
        """Raise `SvcrError` if a weight changes shape, and log the modules that are added or dropped."""
        with fork_torch_state(self.device):
            new_weights = self._build_model(vocabulary, load_initial_weights=False).state_dict()
        mismatched_names = [
            name
            for name, tensor in new_weights.items()
            if name in self.initial_weights and tensor.shape != self.initial_weights[name].shape
        ]
        if mismatched_names:
            raise SvcrError(
                f"These weights of {initial_run.folder} have a different shape under this recipe:\n"
                f"{format_list(mismatched_names, max_items=5)}\n"
                "Keep the settings that determine their shapes, or train without --from."
            )
        log.info("  starting from %s", initial_run.folder)
        names_by_change = {
            "new": new_weights.keys() - self.initial_weights.keys(),
            "dropped": self.initial_weights.keys() - new_weights.keys(),
        }
        for change, weight_names in names_by_change.items():
            if weight_names:
                module_names = sorted({name.rpartition(".")[0] or name for name in weight_names})
                log.info("  %s: %s", change, ", ".join(module_names))


def _build_split_record(split: Split, digest: str) -> TrainedSplit:
    return TrainedSplit(**dict(split.info), digest=digest, sentences=len(split.table))


@contextmanager
def _open_tensorboard(directory: Path, completed_epochs: int) -> Iterator[EpochCallback]:
    """Yield a callback that writes an epoch's metrics. Earlier events after `completed_epochs` are purged."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(directory / "tensorboard", purge_step=completed_epochs + 1) as writer:

        def write_scalars(metrics: dict[str, float]) -> None:
            for name in metrics.keys() - {"epoch"}:
                writer.add_scalar(name, metrics[name], metrics["epoch"])
            writer.flush()

        yield write_scalars
