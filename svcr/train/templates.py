"""An image's detected objects, and the sentence templates that distinguish one from its distractors.

A seed's weights depend on every template and on the order of the random draws.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random

import numpy as np

from svcr import colours
from svcr.boxes import compute_area, compute_intersection

MIN_RELATIVE_CONFIDENCE = 0.08  # as a fraction of the image's highest confidence
# An object must exceed either a fraction of the image or, if all objects are small, a fraction of their median area.
MIN_AREA, MIN_RELATIVE_AREA = 0.005, 0.25
TOP_CLASS_COUNT = 3  # an object's noun is sampled from this many of its best classes
DUPLICATE_OVERLAP = 0.8  # a box is dropped if more of its area lies in a more confident box of its class
# Relative to the target. A much smaller or less confident object does not affect a phrase such as "the left one".
MIN_DISTRACTOR_AREA, MIN_DISTRACTOR_CONFIDENCE = 0.25, 0.3
PERSON_CLASSES = frozenset({"person", "people", "human", "man", "woman", "child", "pedestrian", "player", "worker"})

Templates = list[str]
TemplateBuilder = Callable[["DetectedObject", Sequence["DetectedObject"]], Templates]
ORDINALS = (("first", "1st"), ("second", "2nd"), ("third", "3rd"), ("fourth", "4th"))
COLOUR_SYNONYMS = {
    "black": ("black", "black", "dark"),
    "white": ("white", "white", "white", "light"),
    "gray": ("gray", "grey", "gray", "silver"),
    "brown": ("brown", "brown", "tan"),
    "skin": ("tan", "brown", "beige"),
}
# Neutral colours are mentioned less often than the others.
COLOUR_SALIENCE = {"black": 0.6, "white": 0.8, "gray": 0.25, "brown": 0.4, "skin": 0.3}
DEFAULT_COLOUR_SALIENCE = 1.5
GARMENTS_BY_REGION = {
    "top": ("shirt", "shirt", "shirt", "jacket", "top", "coat", "sweater", "dress", "t shirt", "jersey", "suit"),
    "bottom": ("pants", "shorts", "jeans", "skirt"),
    "head": ("hat", "cap", "hair", "helmet"),
}
PERSON_NOUNS = ("man", "man", "guy", "woman", "woman", "lady", "girl", "boy", "kid", "player")
ACTIONS = ("holding", "eating", "riding", "using", "carrying", "looking at", "sitting on", "playing with")
POSITION_MARGIN = 0.04  # as a fraction of the image; a smaller offset counts as the same position
MAX_LANDMARK_GAP = 0.08  # between a target and its landmark, as a fraction of the image


@dataclass(eq=False)
class DetectedObject:
    """An anchor that a pseudo-query can describe."""

    anchor: int  # its index in the image
    class_scores: dict[str, float]  # the detector's top classes by name, in descending order
    box: list[float]  # x1, y1, x2, y2 as fractions of the image
    confidence: float
    colour_fractions: dict[str, list[float]]  # for each region, the fraction of each of colours.NAMES
    distractors: list["DetectedObject"] = field(default_factory=list)  # the other objects of its class

    def __post_init__(self) -> None:
        x1, y1, x2, y2 = self.box
        self.x, self.y = (x1 + x2) / 2, (y1 + y2) / 2  # the centre
        self.area = (x2 - x1) * (y2 - y1)
        self.height_to_width = (y2 - y1) / (x2 - x1)
        self.class_name = next(iter(self.class_scores))
        self.is_person = self.class_name in PERSON_CLASSES
        self.prominence = self.confidence**0.7 * min(self.area, 0.2)  # its sampling weight as a target

    def compute_gap(self, other: "DetectedObject") -> float:
        """Return the distance between the two boxes' edges, or 0 if they touch or overlap."""
        (x1, y1, x2, y2), (u1, v1, u2, v2) = self.box, other.box
        return max(u1 - x2, x1 - u2, v1 - y2, y1 - v2, 0)


def find_objects(
    boxes: np.ndarray,
    confidence: np.ndarray,
    class_scores: np.ndarray,
    colour_fractions: np.ndarray,
    class_names: Sequence[str],
) -> list[DetectedObject]:
    """Return the objects among one image's K anchors, omitting tiny, low-confidence and duplicate boxes.

    Args:
        boxes: (K, 4) corners, as fractions of the image.
        confidence: (K,) detector confidences, in descending order.
        class_scores: (K, C) detector class scores.
        colour_fractions: (K, regions * colours) features of the colour expert.
        class_names: The C class names, as sentences spell them.
    """
    areas = compute_area(boxes)
    is_inside = (compute_intersection(boxes[:, None], boxes) > DUPLICATE_OVERLAP * areas[:, None]).tolist()
    region_fractions = colour_fractions.reshape(len(boxes), len(colours.REGIONS), -1)
    top_classes = np.argsort(-class_scores.astype(np.float32), axis=1, kind="stable")[:, :TOP_CLASS_COUNT].tolist()
    objects: list[DetectedObject] = []
    is_confident = confidence > MIN_RELATIVE_CONFIDENCE * confidence[0]
    min_area = min(MIN_AREA, MIN_RELATIVE_AREA * np.median(areas[is_confident])) if is_confident.any() else 0
    for anchor in np.flatnonzero(is_confident & (areas > min_area)).tolist():
        top_scores = {class_names[index]: float(class_scores[anchor, index]) + 1e-6 for index in top_classes[anchor]}
        class_name = class_names[top_classes[anchor][0]]
        if not any(is_inside[anchor][other.anchor] and other.class_name == class_name for other in objects):
            regions = dict(zip(colours.REGIONS, region_fractions[anchor].tolist(), strict=True))
            box = boxes[anchor].tolist()
            objects.append(DetectedObject(anchor, top_scores, box, float(confidence[anchor]), regions))
    for target in objects:
        target.distractors = [
            other
            for other in objects
            if other is not target
            and other.class_name == target.class_name
            and other.area > MIN_DISTRACTOR_AREA * target.area
            and other.confidence > MIN_DISTRACTOR_CONFIDENCE * target.confidence
        ]
    return objects


class PseudoQueryGenerator:
    """Generates sentences from the templates of the given `kinds`.

    Each `build_*_templates` method returns the templates that are true of `target`, with `{}` for its noun. A template
    is repeated to raise its probability.
    """

    def __init__(self, rng: Random, kinds: Sequence[str]) -> None:
        self.rng = rng
        weighted_builders: dict[str, tuple[TemplateBuilder, float]] = {
            "position": (self.build_position_templates, 4),
            "order": (self.build_order_templates, 1),
            "size": (self.build_size_templates, 1.5),
            "shape": (self.build_shape_templates, 0.7),
            "colour": (self.build_colour_templates, 4),
            "relation": (self.build_relation_templates, 3),
            "negation": (self.build_negation_templates, 2),
        }
        self.builders, self.builder_weights = zip(*(weighted_builders[kind] for kind in kinds), strict=True)

    def generate_query(self, objects: Sequence[DetectedObject]) -> tuple[str, int]:
        """Return a sentence about one of `objects`, and the index of that object's anchor."""
        rng = self.rng
        target_weights = [candidate.prominence * (2 if candidate.distractors else 1) for candidate in objects]
        (target,) = rng.choices(objects, target_weights)
        sentence = "{}"
        for build_templates in dict.fromkeys(rng.choices(self.builders, self.builder_weights, k=3)):
            templates = build_templates(target, objects)
            if sentence != "{}" or not target.distractors:
                templates = [template for template in templates if "{}" in template]
            if not templates:
                continue
            sentence = rng.choice(templates).replace("{}", sentence)
            # A template without a noun cannot be nested in another, and most sentences use only one template.
            if "{}" not in sentence or rng.random() < 0.75:
                break
        article = rng.choice(("", "", "", "the ", "a ")) if "{}" in sentence else ""
        return article + sentence.replace("{}", self.sample_noun(target)), target.anchor

    def sample_noun(self, target: DetectedObject) -> str:
        """Return one of the target's class names, sampled by score.

        A person sometimes gets a random noun such as "man" or "woman". Only real sentences teach the difference.
        """
        if target.is_person and self.rng.random() < 0.25:
            return self.rng.choice(PERSON_NOUNS)
        return self.rng.choices(*zip(*target.class_scores.items(), strict=True))[0]

    def build_position_templates(self, target: DetectedObject, objects: Sequence[DetectedObject]) -> Templates:
        """Describe the position among the distractors, as in "left zebra"."""
        side = _find_extreme_side(target, lambda other: other.x, "left", "right")
        vertical_side = _find_extreme_side(target, lambda other: other.y, "top", "bottom", margin=0.12)
        templates = []
        if side:
            templates += 2 * [f"{side} {{}}", f"{{}} on {side}", f"{{}} on the {side}", f"{{}} {side}"]
            templates += [side, f"{side} one", f"{{}} to the {side}", f"{side}most {{}}", f"{{}} on {side} side"]
            if abs(target.x - 0.5) > 0.3:
                templates += [f"far {side} {{}}", f"{{}} far {side}", f"far {side}", f"{{}} on the far {side}"]
        if vertical_side:
            word = self.rng.choice((vertical_side, vertical_side, "upper" if vertical_side == "top" else "lower"))
            templates += [
                f"{word} {{}}",
                f"{word} {{}}",
                f"{{}} on {vertical_side}",
                f"{{}} at the {vertical_side}",
                f"{word} one",
            ]
        corner = _find_corner(target)
        if corner:
            templates += [f"{corner} {{}}", f"{{}} {corner}", corner, f"{{}} in the {corner} corner"]
        if abs(target.x - 0.5) < 0.18 and all(abs(target.x - 0.5) < abs(other.x - 0.5) for other in target.distractors):
            word = self.rng.choice(("middle", "middle", "center"))
            templates += [f"{word} {{}}", f"{word} {{}}", f"{{}} in {word}", f"{{}} in the {word}", word]
        return templates

    def build_order_templates(self, target: DetectedObject, objects: Sequence[DetectedObject]) -> Templates:
        """Describe the horizontal rank, as in "second zebra from the left"."""
        side = self.rng.choice(("left", "right"))
        rank = sum((other.x < target.x) == (side == "left") for other in target.distractors)
        distractor_count = len(target.distractors)
        if distractor_count < 2 or rank >= len(ORDINALS) or rank > distractor_count / 2 + 0.5:
            return []
        ordinal = self.rng.choice(ORDINALS[rank])
        return [
            f"{ordinal} {{}} from {side}",
            f"{ordinal} {{}} from the {side}",
            f"{ordinal} from {side}",
            f"{{}} {ordinal} from {side}",
        ]

    def build_size_templates(self, target: DetectedObject, objects: Sequence[DetectedObject]) -> Templates:
        """Describe size and depth. A nearer object is assumed to be larger and to extend lower in the image."""
        if not target.distractors:
            return []
        templates = []
        if all(target.area > 1.3 * other.area for other in target.distractors):
            templates += ["big {}", "large {}", "biggest {}", "larger {}", "tall {}", "adult {}", "tallest {}"]
        if all(1.3 * target.area < other.area for other in target.distractors):
            templates += ["small {}", "little {}", "smaller {}", "baby {}", "smallest {}", "short {}"]
        depth = _find_extreme_side(
            target, lambda other: other.box[3] + 0.5 * other.area**0.5, "far", "near", margin=0.08
        )
        if depth == "near":
            templates += 2 * ["front {}", "{} in front", "closest {}", "{} closest to us", "nearest {}"]
            templates += ["{} in the foreground", "{} closest to the camera", "front one", "closer {}"]
        if depth == "far":
            templates += 2 * ["back {}", "{} in back", "{} in the background", "{} behind"]
            templates += ["farthest {}", "{} in the back", "{} furthest away", "rear {}"]
        return templates

    def build_shape_templates(self, target: DetectedObject, objects: Sequence[DetectedObject]) -> Templates:
        """Describe visibility and posture, as in "zebra cut off" or "man sitting"."""
        if not target.distractors:
            return []
        templates = []
        is_at_edge = target.box[0] < 0.01 or target.box[2] > 0.99 or target.box[1] < 0.01
        if is_at_edge and all(target.area < other.area for other in target.distractors):
            templates += ["partial {}", "half {}", "{} cut off", "part of {}", "{} barely visible", "{} at the edge"]
        if not is_at_edge and all(target.area > other.area for other in target.distractors):
            templates += ["full {}", "whole {}", "{} fully visible", "most visible {}"]
        if all(target.height_to_width > 1.3 * other.height_to_width for other in target.distractors):
            templates += ["standing {}", "{} standing", "{} standing up"]
        if all(1.3 * target.height_to_width < other.height_to_width for other in target.distractors):
            templates += ["sitting {}", "{} sitting", "{} sitting down", "{} lying down", "{} laying down"]
        return templates

    def build_colour_templates(self, target: DetectedObject, objects: Sequence[DetectedObject]) -> Templates:
        """Describe the colour of an object, or of a person's clothing."""
        region = self.rng.choice(("top",) * 6 + ("bottom", "head")) if target.is_person else "whole"
        word = self._sample_distinguishing_colour(target, target.distractors, region)
        if not word:
            return []
        if not target.is_person:
            return [f"{word} {{}}"] * 4 + [f"{word} one", word, f"{{}} that is {word}", f"{{}} with {word}"]
        garment = f"{word} {self.rng.choice(GARMENTS_BY_REGION[region])}"
        templates = [
            garment,
            garment,
            f"{{}} in {garment}",
            f"{{}} with {garment}",
            f"{{}} wearing a {garment}",
            f"{garment} {{}}",
        ]
        if region == "top":
            templates += [f"{{}} in {word}", f"{{}} in {word}", word, f"{word} {{}}", f"{{}} wearing {word}"]
        return templates

    def build_relation_templates(self, target: DetectedObject, objects: Sequence[DetectedObject]) -> Templates:
        """Relate the target to a nearby landmark, as in "zebra next to the ball"."""
        neighbours = [
            other for other in objects if other is not target and target.compute_gap(other) < MAX_LANDMARK_GAP
        ]
        # The target must be nearer to the landmark than its distractors are, or the sentence is ambiguous.
        candidates = [
            other
            for other in neighbours
            if all(
                _compute_distance(target, other) < _compute_distance(distractor, other)
                for distractor in target.distractors
                if distractor is not other
            )
        ]
        if not candidates:
            return []
        weights = [other.confidence * (1 if other.class_name == target.class_name else 3) for other in candidates]
        (other,) = self.rng.choices(candidates, weights)
        connectives = ["next to", "near", "by"]
        if target.compute_gap(other) == 0 and other.class_name != target.class_name:
            action = self.rng.choice(ACTIONS)
            connectives += 3 * ["with", action] if target.is_person else ["with", "with", "of", "being held by", "in"]
        if target.compute_gap(other) == 0 and abs(target.x - other.x) < abs(target.y - other.y):
            connectives += ["on", "above", "on top of"] if target.y < other.y else ["under", "below"]
        if abs(target.x - other.x) > max(POSITION_MARGIN, abs(target.y - other.y)):
            side = "left" if target.x < other.x else "right"
            connectives += [f"{side} of", f"to the {side} of"]
        if abs(target.box[3] - other.box[3]) > 2 * POSITION_MARGIN and target.compute_gap(other) == 0:
            connectives += ["behind"] * 2 if target.box[3] < other.box[3] else ["in front of"]
        landmark = self.rng.choice(("", "the ", "a ")) + self.sample_noun(other)
        return [f"{{}} {connective} {landmark}" for connective in connectives]

    def build_negation_templates(self, target: DetectedObject, objects: Sequence[DetectedObject]) -> Templates:
        """Negate a property of one distractor. Like a real sentence, the result may also fit other distractors."""
        if not target.distractors:
            return []
        distractor = self.rng.choice(target.distractors)
        templates = []
        if word := self._sample_distinguishing_colour(distractor, [target], "top" if target.is_person else "whole"):
            if target.is_person:
                templates += [f"{{}} not in {word}", f"{{}} not wearing {word}", f"{{}} without a {word} shirt"]
            else:
                templates += [f"{{}} that is not {word}", f"not {word} {{}}", f"{{}} with no {word}"]
            templates += [f"not the {word} one", f"not the {word} {{}}", f"{{}} not {word}"]
            templates += [f"{{}} without {word}", f"{{}} without any {word}"]
        for other in objects:
            if (
                other.class_name != target.class_name
                and distractor.compute_gap(other) == 0
                and target.compute_gap(other) > MAX_LANDMARK_GAP
            ):
                noun = self.sample_noun(other)
                templates += [f"{{}} without {noun}", f"{{}} with no {noun}", f"{{}} not next to the {noun}"]
                break
        return templates

    def _sample_distinguishing_colour(
        self, target: DetectedObject, distractors: Sequence[DetectedObject], region: str
    ) -> str | None:
        """Return a colour word for `region` that `target` has clearly more of than all `distractors`, or None."""
        weights = {}
        for index, (name, fraction) in enumerate(zip(colours.NAMES, target.colour_fractions[region], strict=True)):
            salience = fraction * COLOUR_SALIENCE.get(name, DEFAULT_COLOUR_SALIENCE)
            if salience > 0.12 and not (target.is_person and name == "skin"):
                excess = fraction - max((other.colour_fractions[region][index] for other in distractors), default=0)
                if excess > 0.25 * fraction:
                    weights[name] = salience * excess
        if not weights:
            return None
        (name,) = self.rng.choices(list(weights), list(weights.values()))
        return self.rng.choice(COLOUR_SYNONYMS.get(name, (name,)))


def _find_extreme_side(
    target: DetectedObject,
    get_coordinate: Callable[[DetectedObject], float],
    low: str,
    high: str,
    margin: float = POSITION_MARGIN,
) -> str | None:
    """Return `low` if the target's coordinate is below all its distractors' by `margin`, `high` if above, else None.

    A target without distractors is compared with the centre of the image.
    """
    other_coordinates = [get_coordinate(other) for other in target.distractors] or [0.4, 0.6]
    if get_coordinate(target) < min(other_coordinates) - margin:
        return low
    return high if get_coordinate(target) > max(other_coordinates) + margin else None


def _find_corner(target: DetectedObject) -> str | None:
    """Return a corner such as "top left" if `target` is off-centre and nearest to it in its class, or None."""
    x_sign = -1 if target.x < 0.5 else 1
    y_sign = -1 if target.y < 0.5 else 1
    if min(abs(target.x - 0.5), abs(target.y - 0.5)) < 0.12:
        return None
    if any(x_sign * (other.x - target.x) + y_sign * (other.y - target.y) > 0 for other in target.distractors):
        return None
    return f"{'top' if y_sign < 0 else 'bottom'} {'left' if x_sign < 0 else 'right'}"


def _compute_distance(first: DetectedObject, second: DetectedObject) -> float:
    """Return the gap between two boxes plus a fraction of their centres' distance, which orders overlapping ones."""
    return first.compute_gap(second) + 0.3 * (abs(first.x - second.x) + abs(first.y - second.y))
