"""A training step against one that also runs the frozen models on its images, as published trainers do."""

from benchmarks.baselines.equations import LiteralStepRunner
from benchmarks.baselines.stock import StockModels
from benchmarks.context import BenchmarkContext, SectionResult, compare_with_baseline
from benchmarks.inputs.caches import TRAIN, ensure_small_cache
from benchmarks.inputs.frozen import ensure_paper_models
from benchmarks.timing import Workload
from benchmarks.training import StepRunner, SvcrStepRunner, TrainingSetup, measure_step_costs


class FrozenStepRunner:
    """Runs the frozen models' forward pass as a step."""

    def __init__(self, forward: Workload) -> None:
        self.forward = forward

    def run_steps(self, step_count: int) -> None:
        for _ in range(step_count):
            self.forward()


def run_section(context: BenchmarkContext) -> SectionResult:
    setup = TrainingSetup(ensure_small_cache(context), TRAIN, context.load_recipe(), context.device)
    models = ensure_paper_models(context)
    batch_size = setup.dataset.batch_size
    image_count, step_count, baseline_step_count = context.select_size(
        quick=(1, 1, 1), cpu=(4, 20, 1), gpu=(batch_size, 100, 5)
    )
    runners: list[tuple[StepRunner, int]] = [(SvcrStepRunner(setup, context.precision), step_count)]
    for precision in context.precisions:
        forward = StockModels(models, context.device, precision).build_batched_forward(image_count)
        runners.append((LiteralStepRunner(setup, precision), baseline_step_count))
        runners.append((FrozenStepRunner(forward), baseline_step_count))
    round_count = context.select_size(quick=1, cpu=2, gpu=5)
    svcr_cost, *baseline_costs = measure_step_costs(context, *runners, round_count=round_count)
    literal_costs, frozen_costs = baseline_costs[::2], baseline_costs[1::2]
    online_seconds = {
        precision: literal_cost.seconds + frozen_cost.seconds * batch_size / image_count
        for precision, literal_cost, frozen_cost in zip(context.precisions, literal_costs, frozen_costs, strict=True)
    }
    row = {"precision": context.precision, "ms": 1e3 * svcr_cost.seconds}
    row |= compare_with_baseline(svcr_cost.seconds, "online", online_seconds)
    note = (
        f"Online is the literal step plus {models.label} (seeded weights, {models.detector_size} and "
        f"{models.expert_size} px), timed on a batch of {image_count} and extrapolated to {batch_size}. "
        "Image decoding is excluded."
    )
    return SectionResult([row], [note])
