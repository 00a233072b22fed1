"""`svcr train --val`: a split's accuracy during training."""

from dataclasses import replace

import torch

from svcr.boxes import IOU_THRESHOLD, compute_exact_iou
from svcr.cache.store import Cache, Split
from svcr.data.sentences import BOX_COLUMNS
from svcr.device import use_precision
from svcr.inference.decoder import DecodeOptions, Decoder, Queries
from svcr.inference.features import Columns, Features, LoadedArrays
from svcr.inference.ranker import INFERENCE_PRECISION, Ranker
from svcr.model.svcr import SVCR


class Validation:
    """A validation split, loaded once. `ranker` has no model, because `measure_accuracy` receives each epoch's."""

    def __init__(
        self,
        cache: Cache,
        split: Split,
        columns: Columns,
        ranker: Ranker,
        decoder: Decoder,
        device: torch.device,
        skip_bad_phrases: bool,
    ) -> None:
        self.name = split.info.name
        self.ranker = ranker
        self.decoder = decoder
        texts, anchor_count = split.table["text"].tolist(), ranker.recipe.anchors
        self.sentences = ranker.encode_sentences(texts)
        self.is_readable = self.sentences.find_readable_rows(split.table, skip_bad_phrases, self.name)
        arrays = LoadedArrays(cache, [columns], anchor_count, split.table)
        self.features = Features(arrays, columns, anchor_count, device)
        self.queries = Queries(texts, self.features.image_indices, self.features.get_array("boxes"))
        self.true_boxes = split.table[BOX_COLUMNS].to_numpy()

    def measure_accuracy(self, model: SVCR) -> float:
        """Return the accuracy of `model` as a percentage, equal to the one that `svcr eval` reports."""
        rankings = replace(self.ranker, model=model).rank_cached(self.features, self.sentences)
        with use_precision(INFERENCE_PRECISION, self.features.device):
            predictions = self.decoder.decode(rankings, self.queries, DecodeOptions())
        is_correct = compute_exact_iou(predictions.anchors.boxes, self.true_boxes) > IOU_THRESHOLD
        return 100 * float(is_correct[self.is_readable].mean())
