"""Training a few steps at a time, and measuring the cost of a step."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch

import svcr
from benchmarks.context import BenchmarkContext, Row
from benchmarks.inputs.caches import FEW_TRAIN, ensure_small_cache
from benchmarks.profiling import ResourceUsage, profile_workload
from benchmarks.timing import measure_interleaved
from svcr.cache.store import Cache
from svcr.device import Precision
from svcr.guide.config import GuideConfig
from svcr.inference.features import choose_models, get_feature_widths
from svcr.model.svcr import SVCR
from svcr.model.tensors import Batch
from svcr.runs.recipe import Recipe
from svcr.runs.run import Run
from svcr.text.vocabulary import Vocabulary
from svcr.train.dataset import Corpus, TrainingSet, select_training_splits
from svcr.train.loop import Trainer, fork_torch_state


class TrainingSetup:
    """Everything that `svcr train` loads before its first step."""

    def __init__(self, cache_path: Path, splits: str | Sequence[str], recipe: Recipe, device: torch.device) -> None:
        cache = Cache(cache_path)
        self.recipe, self.device = recipe, device
        self.model_infos = [model.info for model in choose_models(cache, recipe)]
        corpus = Corpus(cache, select_training_splits(cache, splits), [recipe], device)
        corpus.loaded_arrays.move_to_device(device)
        self.texts = corpus.sentences["text"].tolist()
        self.vocabulary = Vocabulary.from_source(recipe.word_vectors, self.texts)
        self.dataset = TrainingSet(corpus, self.model_infos[0].class_names, self.vocabulary, recipe, 0, GuideConfig())

    def build_model(self) -> SVCR:
        """Return a new model. Every call gives the same weights."""
        torch.manual_seed(0)
        widths = get_feature_widths(self.model_infos, self.recipe)
        return SVCR(self.recipe, widths, self.vocabulary.vectors).to(self.device)

    def iter_batches(self) -> Iterator[Batch]:
        """Yield batches indefinitely. Every call gives the same sequence."""
        for epoch in itertools.count():
            yield from self.dataset.iterate_batches(np.random.default_rng(epoch))


class StepRunner(Protocol):
    """An implementation of a training step."""

    def run_steps(self, step_count: int) -> object: ...


class SvcrStepRunner:
    """Runs steps with svcr's `Trainer`."""

    def __init__(self, setup: TrainingSetup, precision: Precision) -> None:
        self.device = setup.device
        self.batches = setup.iter_batches()
        with fork_torch_state(self.device):
            self.trainer = Trainer(setup.build_model(), setup.recipe, precision, steps=10**9)
        # Start after the warm-up, whose tiny updates are not typical.
        self.step_index = int(setup.recipe.warmup * self.trainer.steps)

    def run_steps(self, step_count: int) -> None:
        with fork_torch_state(self.device):
            self.trainer.train_epoch(itertools.islice(self.batches, step_count), self.step_index)
        self.step_index += step_count


class StepCost(NamedTuple):
    """The time and resources of one step."""

    seconds: float
    usage: ResourceUsage

    def to_row(self, context: BenchmarkContext) -> Row:
        return {
            "ms": 1e3 * self.seconds,
            "peak MB": self.usage.peak_bytes / 1e6,
            "% of peak rate": context.compute_percent_of_peak(self.usage.flop_count, self.seconds),
        }


def measure_step_costs(
    context: BenchmarkContext, *runners: tuple[StepRunner, int], round_count: int | None = None
) -> list[StepCost]:
    """Return the cost of one step of each runner. Each is given with its number of steps per round."""
    usages = [profile_workload(partial(runner.run_steps, 1)) for runner, _ in runners]
    workloads = [partial(runner.run_steps, step_count) for runner, step_count in runners]
    for workload in workloads:  # an untimed warm-up compiles kernels, and on a GPU records the CUDA graph
        workload()
    durations = measure_interleaved(workloads, round_count or context.round_count, context.device)
    return [
        StepCost(seconds / step_count, usage)
        for seconds, (_, step_count), usage in zip(durations, runners, usages, strict=True)
    ]


def train_short_run(context: BenchmarkContext, run_directory: Path) -> Run:
    """Train for one epoch on a small split. A run's accuracy does not affect its evaluation time."""
    recipe = context.load_recipe(epochs=1)
    cache = ensure_small_cache(context)
    return svcr.train_model(FEW_TRAIN, cache=cache, recipe=recipe, out=run_directory, device=str(context.device))
