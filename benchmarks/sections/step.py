"""A training step, including the gathering of its batch, against the literal equations."""

import os
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

from benchmarks.baselines.equations import LiteralStepRunner
from benchmarks.context import BenchmarkContext, SectionResult, compare_with_baseline
from benchmarks.inputs.caches import LONG_TRAIN, TRAIN, ensure_small_cache, get_sentence_source
from benchmarks.inputs.sentences import describe_sentences
from benchmarks.training import SvcrStepRunner, TrainingSetup, measure_step_costs


def run_section(context: BenchmarkContext) -> SectionResult:
    small_cache = ensure_small_cache(context)
    recipe = context.load_recipe()
    default_steps, default_literal_steps = context.select_size(quick=(1, 1), cpu=(20, 2), gpu=(100, 20))
    result = SectionResult([], [])

    def load_setup(
        cache: Path = small_cache, splits: str | Sequence[str] = TRAIN, **overrides: object
    ) -> TrainingSetup:
        return TrainingSetup(cache, splits, context.load_recipe(**overrides), context.device)

    def add_case(
        case: str,
        setup: TrainingSetup,
        step_count: int = default_steps,
        literal_step_count: int = 0,
        round_count: int | None = None,
    ) -> None:
        precisions = context.precisions
        runners = [(SvcrStepRunner(setup, precision), step_count) for precision in precisions]
        if literal_step_count:
            runners += [(LiteralStepRunner(setup, precision), literal_step_count) for precision in precisions]
        costs = measure_step_costs(context, *runners, round_count=round_count)
        svcr_costs, literal_costs = costs[: len(precisions)], costs[len(precisions) :]
        literal_seconds = {precision: cost.seconds for precision, cost in zip(precisions, literal_costs, strict=False)}
        for precision, cost in zip(precisions, svcr_costs, strict=True):
            row = {"case": case, "precision": precision, **cost.to_row(context)}
            result.rows.append(row | compare_with_baseline(cost.seconds, "literal", literal_seconds))

    def add_case_with_baseline(case: str, setup: TrainingSetup, sentence_source: str, **counts: int) -> None:
        add_case(case, setup, **{"literal_step_count": default_literal_steps} | counts)
        result.notes.append(f"{case}: {sentence_source} sentences; {describe_sentences(setup.texts)}.")

    sentence_source = get_sentence_source(context)
    add_case_with_baseline("RefCOCO", load_setup(), sentence_source)
    if context.mini_cache:
        add_case_with_baseline("mini cache", load_setup(context.mini_cache, ()), "real")
    is_slow = not (context.on_gpu or context.quick)
    reduced_counts = {"step_count": 6, "literal_step_count": 1, "round_count": 2} if is_slow else {}
    add_case_with_baseline("RefCOCOg", load_setup(splits=LONG_TRAIN), "generated", **reduced_counts)
    batch_size = 4 * recipe.batch_size
    add_case_with_baseline(f"batch {batch_size}", load_setup(batch_size=batch_size), sentence_source, **reduced_counts)
    plus_setup = load_setup(name="plus")
    add_case("plus", plus_setup, step_count=max(default_steps, 2 * plus_setup.dataset.steps_per_epoch))
    with patch.dict(os.environ, SVCR_MEMORY_GB="0"):
        add_case("RefCOCO, from disk", load_setup())

    result.notes += [
        f"d = {recipe.width}, K = {recipe.anchors}, {recipe.attention_layers} attention layers; the literal step pads "
        f"to {recipe.max_tokens} tokens. Reads from disk hit the page cache. `plus` is timed after its "
        "pseudo-queries are generated, which `startup` times.",
        "Peak MB counts the tensors that the first step allocates, including gradients and Adam's state. The "
        "percentage of the peak rate counts only the matrix products that are executed.",
    ]
    return result
