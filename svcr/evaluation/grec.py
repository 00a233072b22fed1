"""gRefCOCO's metrics, for sentences that have any number of targets."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from svcr.boxes import IOU_THRESHOLD, compute_exact_iou


def match_boxes(predicted: np.ndarray, truth: np.ndarray) -> list[tuple[int, int]]:
    """Match boxes one to one, greedily by descending IoU, down to `IOU_THRESHOLD`.

    Args:
        predicted: (P, 4) x1, y1, x2, y2.
        truth: (T, 4) x1, y1, x2, y2.

    Returns:
        The (predicted index, true index) of each match.
    """
    iou = np.nan_to_num(compute_exact_iou(predicted.reshape(-1, 1, 4), truth.reshape(-1, 4)))
    matches = []
    while iou.max(initial=0) >= IOU_THRESHOLD:
        predicted_index, true_index = divmod(int(iou.argmax()), iou.shape[1])
        iou[predicted_index], iou[:, true_index] = 0, 0
        matches.append((predicted_index, true_index))
    return matches


def compute_grec_scores(box_pairs: Sequence[tuple[ArrayLike, ArrayLike]]) -> dict[str, float | None]:
    """Compute the GREC metrics (He et al. 2023).

    Args:
        box_pairs: For each sentence, its predicted and its true boxes. Each is (count, 4), and may be empty.

    Returns:
        Percentages, or None where no sentence applies. `precision_at_f1` is of all sentences: those whose boxes match
        one to one. `n_acc` is of sentences without a target: those with no prediction. `t_acc` is of sentences with a
        target: those with any prediction.
    """
    array_pairs = [[np.reshape(boxes, (-1, 4)) for boxes in pair] for pair in box_pairs]
    predicted_counts, true_counts = np.array([list(map(len, pair)) for pair in array_pairs]).T
    match_counts = np.array([len(match_boxes(*pair)) for pair in array_pairs])
    successes = {
        "precision_at_f1": (match_counts == predicted_counts) & (match_counts == true_counts),
        "n_acc": predicted_counts[true_counts == 0] == 0,
        "t_acc": predicted_counts[true_counts > 0] > 0,
    }
    return {name: 100 * float(flags.mean()) if len(flags) else None for name, flags in successes.items()}
