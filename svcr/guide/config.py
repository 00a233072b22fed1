"""The guide's weights and thresholds. Each run stores its own, so changing a default changes no stored run."""

from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict

Term = Literal["crops", "pooled", "background", "class", "prominence", "position", "order", "relation", "negation"]
TERMS = list(get_args(Term))


class GuideConfig(BaseModel):
    """Weights multiply logits, and lengths and areas are fractions of the image.

    A new field needs its earlier value in `runs/migration.py`. docs/predict.md says how the defaults were chosen.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # Appearance.
    cosine_scale: float = 100  # about what SigLIP and CLIP learned
    background_temperature: float = 2  # of the soft maximum over the background phrases
    pooled_weight: float = 0.75  # of the pooled embedding's match, where the crop's is 1
    uncropped_logit: float = -1.5  # for an anchor that has no crop
    unembedded_logit: float = -100  # the same, if the term `pooled` is disabled too
    description_weight: float = 0.3
    subject_weight: float = 0.08
    negation_weight: float = -0.2
    class_weight: float = 6
    known_class_bonus: float = 4  # evidence for a noun that is one of the detector's classes
    confidence_weight: float = 0.8  # of the detector's log confidence
    prominent_area: float = 0.1  # an anchor of this area has half the prior of a very large one

    # Position, order and relations.
    direction_weights: tuple[float, ...] = (12, 12, 12, 12, 12, 3, 3, 3, 3, 3, 3)  # in the order of DIRECTIONS
    position_tolerance: float = 0.03  # a smaller offset hardly orders two boxes
    superlative_penalty: float = 0.5  # for each object that precedes the anchor, as for "leftmost"
    ordinal_penalty: float = 1.7  # for each object too many or too few before it, as for "second"
    relation_weight: float = 1.4
    relation_distance: float = 1 / 6  # a landmark is e times less likely for each such gap
    missing_landmark_probability: float = 0.003

    # Decoding all instances.
    instance_confidence_weight: float = 1.6  # of the detector's log confidence
    instance_margin: float = 4  # how far an instance's logit may be below the best one's
    trained_instance_margin: float = 1  # the same, for a run without the guide
    duplicate_nesting: float = 0.7  # two boxes are duplicates if more of the smaller lies in the larger
    certain_confidence: float = 0.5  # two boxes above this detector confidence are never duplicates
