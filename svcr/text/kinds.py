"""Classification of English sentences by keyword and length. A sentence can be of several kinds."""

import pandas as pd

KEYWORD_PATTERNS = {
    "position": "left|right|leftmost|rightmost|middle|center|centre|top|bottom|upper|lower|front|back|corner"
    "|first|second|third|1st|2nd|3rd|closest|nearest|farthest|furthest|foreground|background",
    "colour": "black|white|gr[ae]y|red|orange|yellow|green|blue|purple|pink|brown|tan|silver|gold|beige|dark|light",
    "relation": "next to|beside|behind|near|under|underneath|beneath|below|above|between|holding|riding|by"
    "|(?:left|right|front|top) of",
    "negation": "not|no|without",
}
WORD_COUNT_RANGES = {"1-2 words": (1, 2), "3-5 words": (3, 5), "6-10 words": (6, 10), "11+ words": (11, float("inf"))}


def is_of_kind(texts: pd.Series, *kinds: str) -> pd.Series:
    """Return whether each of `texts` contains a keyword of any of `kinds`, which are keys of `KEYWORD_PATTERNS`."""
    return texts.str.contains(rf"\b(?:{'|'.join(KEYWORD_PATTERNS[kind] for kind in kinds)})\b", case=False)


def classify_sentences(texts: pd.Series) -> pd.DataFrame:
    """Return a row for each of `texts`, with a boolean column for each kind and each word count range."""
    kind_columns = {kind: is_of_kind(texts, kind) for kind in KEYWORD_PATTERNS}
    word_counts = texts.str.count(r"\S+")
    return pd.DataFrame(
        kind_columns | {name: word_counts.between(*bounds) for name, bounds in WORD_COUNT_RANGES.items()}
    )
