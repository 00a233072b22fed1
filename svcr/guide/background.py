"""Background phrases: the baseline for a region's similarity to a query, as some regions match any phrase well."""

import re
from collections.abc import Iterable, Sequence

from svcr.guide.parsing import parse_phrase

# Objects that are frequent in photographs, but are not usually among a detector's classes.
COMMON_NOUNS = (
    "man woman boy girl child wall floor ceiling window door tree grass sky water road ground building rock plant "
    "table food animal sign light shadow hand face shirt box paper"
)


def normalize_class_names(class_names: Sequence[str]) -> list[str]:
    """Return the names as lowercase words, so that "Fire_Hydrant" becomes "fire hydrant"."""
    return [" ".join(re.findall(r"[^\W_]+", name.lower())) or "thing" for name in class_names]


def list_background_phrases(class_names: Sequence[str]) -> list[str]:
    """Return the detector's normalized `class_names`, followed by `COMMON_NOUNS`."""
    return [*normalize_class_names(class_names), *COMMON_NOUNS.split()]


def list_required_phrases(class_names: Sequence[str], sentences: Iterable[str]) -> list[str]:
    """Return the distinct phrases that the guide embeds: the background phrases, and the parts of `sentences`."""
    parts = (part for sentence in sentences for part in parse_phrase(sentence).parts if part)
    return list(dict.fromkeys([*list_background_phrases(class_names), *parts]))
