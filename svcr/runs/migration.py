"""Runs of earlier formats, converted as they are read. Their files are never changed.

A stored run must keep its answers, so a new setting or a new default gets its earlier value here. These functions
take and return plain values, as the files store them.
"""

import math
from typing import Any

from torch import Tensor

from svcr.model.fusion import PairCalibration

FORMAT_VERSION = 3
Values = dict[str, Any]

# The key prefixes in a checkpoint of format 1, and their current names.
FORMAT_1_CHECKPOINT_GROUPS = {
    "weights": "model",
    "average": "ema",
    "mean": "exp_avg",
    "square": "exp_avg_sq",
    "count": "step",
}
# Settings that format 1 lacks, with the values that reproduce its behaviour.
FORMAT_1_IMPLIED_SETTINGS = {"subject_encoding": "alone", "consistency_temperature": 1.0, "contrast_fused": False}
# For each setting: its value in the current built-in recipes, and its values in those of format 1.
FORMAT_1_CHANGED_DEFAULTS: dict[str, tuple[object, list[object]]] = {
    "subject_encoding": ("pooled", ["alone"]),
    "consistency_temperature": (0.4, [1.0]),
    "contrast_fused": (True, [False]),
    "max_tokens": (128, [15, 24]),
    "temperature": (0.05, [0.1]),
    "word_noise": (0.3, [0.7]),
    "consistent_anchors": (1, [5]),
    "learning_rate": (1.2e-3, [6e-4]),
}
REMOVED_SETTINGS = "pair_pooling", "pair_mass"  # of formats 1 and 2
PAIR_LEVEL_KEY = "prr.level"  # a buffer of formats 1 and 2, which `pair_mass` read
# The guide's constants in the last release of format 2, whose runs do not store them.
FORMAT_2_GUIDE_CONFIG = {
    "cosine_scale": 100,
    "background_temperature": 2,
    "pooled_weight": 0.75,
    "uncropped_logit": -1.5,
    "unembedded_logit": -100,
    "description_weight": 0.3,
    "subject_weight": 0.08,
    "negation_weight": -0.2,
    "class_weight": 6,
    "known_class_bonus": 4,
    "confidence_weight": 0.8,
    "prominent_area": 0.1,
    "direction_weights": (12, 12, 12, 12, 12, 3, 3, 3, 3, 3, 3),
    "position_tolerance": 0.03,
    "superlative_penalty": 0.5,
    "ordinal_penalty": 1.7,
    "relation_weight": 1.4,
    "relation_distance": 1 / 6,
    "missing_landmark_probability": 0.003,
    "instance_confidence_weight": 1.6,
    "instance_margin": 4,
    "trained_instance_margin": 1,
    "duplicate_nesting": 0.7,
    "certain_confidence": 0.5,
}


def migrate_record(record: Values) -> Values:
    """Return the content of run.json in the current format, with `format_version` unchanged."""
    if record["format_version"] < 2:
        record = record | {"precision": "fp32"}
    if record["format_version"] < 3:
        record = record | {"guide_config": FORMAT_2_GUIDE_CONFIG}
    return record


def migrate_settings(settings: Values) -> Values:
    """Return the content of a run's recipe.toml in the current format."""
    supported_settings = {name: value for name, value in settings.items() if name not in REMOVED_SETTINGS}
    return FORMAT_1_IMPLIED_SETTINGS | supported_settings


def find_removed_settings(settings: Values) -> Values:
    """Return the settings of a stored recipe.toml whose behaviour training no longer supports."""
    # Only format 1 lacks `subject_encoding`, and it always pooled by image.
    pooling = settings.get("pair_pooling", "anchor" if "subject_encoding" in settings else "image")
    removed_settings = {"pair_pooling": pooling} if pooling != "anchor" else {}
    if "pair_mass" in settings:
        removed_settings["pair_mass"] = settings["pair_mass"]
    return removed_settings


def migrate_weights(weights: dict[str, Tensor], removed_settings: Values) -> tuple[dict[str, Tensor], PairCalibration]:
    """Return the state dict in the current format, and the calibration that reproduces the original answers."""
    if PAIR_LEVEL_KEY not in weights:  # the run has no pair branch, or a release of format 3 or later finished it
        return weights, PairCalibration()
    calibration = PairCalibration(normalize_counts="pair_pooling" not in removed_settings)
    if "pair_mass" in removed_settings:
        log_scale = math.log(removed_settings["pair_mass"]) - weights[PAIR_LEVEL_KEY].item()
        calibration = calibration._replace(log_scale=log_scale)
    return {name: tensor for name, tensor in weights.items() if name != PAIR_LEVEL_KEY}, calibration


def migrate_checkpoint(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a checkpoint's tensors under their current keys.

    This does not depend on the run's `format_version`, because a resumed run writes checkpoints in the current format.
    """
    migrated_state = {}
    for key, tensor in state.items():
        group, _, name = key.partition("/")
        if name != PAIR_LEVEL_KEY:
            migrated_state[f"{FORMAT_1_CHECKPOINT_GROUPS.get(group, group)}/{name}"] = tensor
    return migrated_state


def find_format_1_defaults(requested: Values, stored: Values) -> Values:
    """Return the `stored` settings that have a format 1 default where `requested` has the current default."""
    return {
        name: stored[name]
        for name, (current_default, earlier_defaults) in FORMAT_1_CHANGED_DEFAULTS.items()
        if requested[name] == current_default and stored[name] in earlier_defaults
    }
