"""Embedding and storing the phrases that a cache lacks. It runs after the images, as it needs the class names."""

import uuid
from collections.abc import Sequence
from contextlib import closing
from itertools import batched

from svcr.cache.arrays import compute_phrase_keys
from svcr.cache.schema import ROWS_PER_CHUNK
from svcr.cache.writer import CacheWriter
from svcr.cluster import Cluster
from svcr.device import parse_device
from svcr.extract.experts.vlm import Vlm
from svcr.extract.phrases import TextTower
from svcr.extract.plan import ExtractionPlan, complete_model_info, get_stored_precisions
from svcr.extract.task import PhraseTask, release_models, run_phrase_task
from svcr.guide.background import list_required_phrases
from svcr.progress import report_progress

PHRASES_PER_TASK = {"cpu": 4 * ROWS_PER_CHUNK, "cuda": 32 * ROWS_PER_CHUNK}


def embed_phrases(store: CacheWriter, plan: ExtractionPlan, cluster: Cluster) -> int:
    """Embed the missing phrases with the plan's `vlm` expert, if it has one, and return their number."""
    vlm = next((model for model in plan.models if isinstance(model, Vlm)), None)
    if vlm is None:
        return 0
    sentences = (text for split in plan.splits.values() for text in split.table["text"].unique())
    phrases = list_required_phrases(store.get_model(plan.infos[0].fingerprint).info.class_names, sentences)
    return _embed_missing_phrases(store, vlm.create_text_tower(), phrases, cluster, plan.precision)


def _embed_missing_phrases(
    store: CacheWriter, tower: TextTower, phrases: Sequence[str], cluster: Cluster, precision: str
) -> int:
    info = tower.build_model_info()
    stored_precisions = get_stored_precisions(store, [info], [tower], precision)
    if cached := store.find_model(info.fingerprint):
        store.drop_corrupt_chunks(cached)
        cached_rows = cached.find_rows(compute_phrase_keys(phrases))
        phrases = [phrase for phrase, row in zip(phrases, cached_rows, strict=True) if row < 0]
    if phrases:
        job_id = uuid.uuid4().hex
        tasks = (
            PhraseTask(job_id, cluster.task_device, precision, stored_precisions, info, tower, list(batch))
            for batch in batched(phrases, PHRASES_PER_TASK[parse_device(cluster.device).type])
        )
        results = cluster.run(run_phrase_task, tasks, cleanup=release_models)
        with closing(results), report_progress("Embedding phrases", len(phrases), "phrase") as advance:
            for task_phrases, rows, actual_precision in results:
                if not store.find_model(info.fingerprint):
                    store.put_models([complete_model_info(info, rows, actual_precision)])
                store.get_model(info.fingerprint).add_rows(compute_phrase_keys(task_phrases), rows)
                advance(len(task_phrases))
    store.get_model(info.fingerprint).fill_chunk_gaps()
    return len(phrases)
