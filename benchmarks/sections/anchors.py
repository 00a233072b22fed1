"""A training step's time and memory as K grows, with all pairs and with a few partners for each anchor."""

import torch

from benchmarks.context import BenchmarkContext, SectionResult
from benchmarks.inputs.caches import TRAIN, ensure_many_anchor_cache
from benchmarks.training import SvcrStepRunner, TrainingSetup, measure_step_costs

PARTNER_COUNT = 16
MAX_HIDDEN_COPIES = 4  # of PRR's hidden layer, allocated at the same time in a step


def run_section(context: BenchmarkContext) -> SectionResult:
    anchor_counts = context.select_size(quick=(17, 24), cpu=(17, 100, 300))
    cache = ensure_many_anchor_cache(context, max(anchor_counts))
    step_count, round_count = context.select_size(quick=(1, 1), cpu=(3, 3), gpu=(20, 5))
    max_bytes = torch.cuda.get_device_properties(context.device).total_memory / 2 if context.on_gpu else 8e9
    rows = []
    for anchor_count in anchor_counts:
        for partners in (PARTNER_COUNT, "none"):
            recipe = context.load_recipe(anchors=anchor_count, partners=partners)
            pair_count = anchor_count * (recipe.partners or anchor_count)
            row = {"K": anchor_count, "partners": str(recipe.partners or "all"), "pairs": pair_count}
            estimated_bytes = MAX_HIDDEN_COPIES * 4 * recipe.batch_size * pair_count * recipe.width
            if estimated_bytes <= max_bytes:
                runner = SvcrStepRunner(TrainingSetup(cache, TRAIN, recipe, context.device), context.precision)
                (cost,) = measure_step_costs(context, (runner, step_count), round_count=round_count)
                row |= cost.to_row(context)
            rows.append(row)
    return SectionResult(rows, [f"Cases that may need more than {max_bytes / 1e9:.0f} GB are skipped."])
