"""Parse a phrase into visual parts for a vision-language model, and spatial parts for rules on boxes.

Such a model recognizes "zebra" and "in a red shirt", but not "second from the left". Handling spatial words by rule
follows ReCLIP (Subramanian et al., ACL 2022). The rules support only English.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from svcr.text.kinds import KEYWORD_PATTERNS
from svcr.text.sentences import NON_NOUN_WORDS, find_subject_by_rule

_VIEWPOINT = "(?:the |this )?(?:picture|pic|photo|photograph|image|screen|frame|scene|camera|cam|viewer|us|you|me)"
_NOT_BEFORE_LIMB = r"(?! (?:hand|arm|leg|foot|shoulder)\b(?! side| corner))"
# In "pink top", "top" is a garment.
_NOT_AFTER_CLOTHING_ADJECTIVE = "".join(
    f"(?<!{word} )" for word in [*KEYWORD_PATTERNS["colour"].split("|"), "tank", "striped"]
)
# The keys of the next three dicts are names in `svcr.guide.spatial.DIRECTIONS` and `RELATIONS`.
POSITION_PATTERNS = {
    "left": f"left ?most|left{_NOT_BEFORE_LIMB}",
    "right": rf"right ?most|right{_NOT_BEFORE_LIMB}(?! (?:next|behind|above|below|under|beside|by|there|here)\b)",
    "top": f"top ?most|upper ?most|highest|higher|upper|{_NOT_AFTER_CLOTHING_ADJECTIVE}top",
    "bottom": "bottom ?most|lowest|lower|bottom",
    "middle": "middle(?! aged)|center|centre|central|mid",
    "near": f"(?:close|near)(?:r|st|er|est)?(?: to)? {_VIEWPOINT}"
    "|closest|nearest|closer|nearer|foreground|front(?:most)?",
    "far": rf"(?:far|f[au]rther|f[au]rthest)(?: away)?(?: from {_VIEWPOINT})?"
    r"(?! (?:to |on )?(?:the )?(?:left|right|top|bottom))|background|rear|distant|distance|behind"
    r"|(?<!his )(?<!her )(?<!its )(?<!with )back(?! (?:to|of|turned|towards?|facing|is)\b)",
}
SIZE_PATTERNS = {
    "large": "big|bigger|biggest|large|larger|largest|huge",
    "small": "small|smaller|smallest|little|tiny|baby",
    "tall": "tall|taller|tallest",
    "short": "shorter|shortest",
}
RELATION_PATTERNS = {
    "left": "(?:(?:to|on|at) (?:the )?)?left (?:of|to)",
    "right": "(?:(?:to|on|at) (?:the )?)?right (?:of|to)",
    "top": "on top of|above|over|atop|riding",
    "bottom": "below|under|underneath|beneath",
    "near": "in ?front of",
    "far": "behind|in back of",
    "beside": "next to|beside|near|(?:close|closer|closest|nearest) to|nearest|by|alongside|touching|holding",
}
OPPOSITES = dict.fromkeys(["left", "leftmost"], "rightmost") | dict.fromkeys(["right", "rightmost"], "leftmost")
OPPOSITES |= {"top": "bottom", "bottom": "top", "front": "background", "back": "front", "background": "front"}
OPPOSITES |= {"biggest": "smaller", "largest": "smaller", "smallest": "bigger", "tallest": "shorter"}
_ORDINAL_SPELLINGS = (
    "first|1st second|2nd third|3rd fourth|4th fifth|5th sixth|6th seventh|7th eighth|8th ninth|9th tenth|10th"
)
ORDINAL_INDICES = {word: index for index, words in enumerate(_ORDINAL_SPELLINGS.split()) for word in words.split("|")}
# Common compound nouns that contain a spatial word. A user can protect any other with quotes.
_COMPOUND_NOUNS = (
    r"top hat|(?:crop|table|counter|roof|stove|bottle) top|(?:front|back) (?:door|yard|seat|pack)|right whale"
    r"|rear view|(?:left|right) handed|center console|baby (?:bottle|carriage|stroller|monitor)"
)

_PROTECTED_REGEX = re.compile(
    rf'"[^"]+"|\b(?:{_COMPOUND_NOUNS})\b|^(?:an? |the )?no (?=\w+ \w)'  # "no parking sign" is not a negation
    # In "woman in a big hat", the size is not the subject's.
    rf"|\b(?:with|wearing|has|in(?= an? )) (?:an? |the )?(?:{'|'.join(SIZE_PATTERNS.values())})\b"
)
_NEGATED_DIRECTION_REGEX = re.compile(
    r"\b(?:(?:that|who|which) )?(?:(?:is|are) )?(?:not|isn'?t|f[au]r(?:thest|ther)? (?:away )?from) "
    rf"(?:(?:on|in|at|the) )*({'|'.join(OPPOSITES)})\b(?! of)"
)
_REDUNDANT_REGEX = re.compile(
    r"(?<=left) to right\b|(?<=right) to left\b|(?<=top) to bottom\b|(?<=nd|rd|th) (?:to|from) last\b"
)
_DIRECTION_REGEXES = {
    name: re.compile(rf"\b(?:{pattern})\b") for name, pattern in (POSITION_PATTERNS | SIZE_PATTERNS).items()
}
_RELATION_REGEX = re.compile(
    "|".join(
        rf"\b(?P<{name}>(?:right (?=next|be|above|under|by|in ))?(?:{pattern})) "
        for name, pattern in RELATION_PATTERNS.items()
    )
)
_NEGATION_REGEX = re.compile(r"\b(?:(?:that|who|which) )?(?:(?:is|are) )?(?:not|no(?! \d)|without|isn'?t) (.+)")
_COMPARATIVE_STEMS = r"bigg|larg|small|tall|short"
_LEADING_WORDS = r"(?:\b(?:on|in|at|to|from|of|the|a|very|far|f[au]rthest|close|near) ){0,6}"
_SPATIAL_REGEX = re.compile(
    rf"{_LEADING_WORDS}\b(?:{'|'.join(POSITION_PATTERNS.values())}|(?:{_COMPARATIVE_STEMS})(?:er|est))\b"
    rf"(?: hand\b)?(?: (?:side|corner|most|row|edge)\b)?(?: of {_VIEWPOINT}\b)?"
)
_ORDINAL_REGEX = re.compile(rf"{_LEADING_WORDS}\b({'|'.join(ORDINAL_INDICES)})\b")
_ARTICLE_REGEX = re.compile("^(?:the|an?) ")
_STOP_WORDS = NON_NOUN_WORDS | {"one", "thing", "and", "edge"}


class ParsedPhrase(NamedTuple):
    """The parts of a phrase. A missing part is empty.

    The examples are for "second man in red from the left, behind the big dog, with no hat".
    """

    description: str  # "man in red behind the big dog"
    subject: str  # "man"
    landmark: str  # "big dog"
    negated: str  # "hat"
    directions: tuple[str, ...]  # ("left",)
    ordinal: int  # 1: the number of objects that precede the referent
    relation: str  # "far"
    landmark_directions: tuple[str, ...]  # ("large",)

    @property
    def noun(self) -> str:
        """The subject's last word."""
        return self.subject.rpartition(" ")[2]

    @property
    def parts(self) -> tuple[str, str, str, str]:
        """The parts that the text tower embeds."""
        return self.description, self.subject, self.landmark, self.negated


@lru_cache(maxsize=2**16)
def parse_phrase(sentence: str) -> ParsedPhrase:
    """Split an English `sentence` into its visual and spatial parts."""
    text, negated = _split_negation(_normalize_sentence(sentence))

    prefix = text
    relation = relation_words = landmark = suffix = ""
    for match in _RELATION_REGEX.finditer(text):
        chunk = find_subject_by_rule(text[match.end() :])
        # "Nearest zebra" and "left of the picture" have no landmark.
        is_adjective = match.start() == 0 and match.lastgroup == "beside"
        if _remove_spatial_words(chunk) and not is_adjective and not re.match(rf"{_VIEWPOINT}\b", chunk):
            relation, relation_words, landmark = str(match.lastgroup), match[0], chunk
            prefix, suffix = text[: match.start()], text[match.end() + len(chunk) :]
            break

    directions = _find_directions(f"{prefix} {suffix}")
    ordinal_match = _ORDINAL_REGEX.search(f"{prefix} {suffix}")
    if directions:  # without a direction, an ordinal is part of a name, as in "first aid kit"
        prefix, suffix = _ORDINAL_REGEX.sub(" ", prefix), _ORDINAL_REGEX.sub(" ", suffix)
    description = f"{_SPATIAL_REGEX.sub(' ', prefix)} {relation_words}{landmark} {_SPATIAL_REGEX.sub(' ', suffix)}"
    subject = find_subject_by_rule(_SPATIAL_REGEX.sub(" ", f"{prefix} {suffix}"))
    return ParsedPhrase(
        description=_clean_part(description),
        subject=_remove_spatial_words(subject),
        landmark=_remove_spatial_words(landmark),
        negated=_remove_spatial_words(negated),
        directions=directions,
        ordinal=ORDINAL_INDICES[ordinal_match[1]] if ordinal_match and directions else 0,
        relation=relation,
        landmark_directions=_find_directions(landmark),
    )


def _normalize_sentence(sentence: str) -> str:
    """Lowercase, remove punctuation, protect fixed expressions, and rewrite "not on the left" as "rightmost"."""
    text = sentence.lower().translate(str.maketrans("\u2019\u201c\u201d", '\'""'))
    text = " ".join(re.sub(r"[,.;:!?()_-]", " ", text).split())
    text = _PROTECTED_REGEX.sub(lambda match: _protect_expression(match[0]), text).replace('"', " ")
    text = _REDUNDANT_REGEX.sub("", text)
    return " ".join(_NEGATED_DIRECTION_REGEX.sub(lambda match: OPPOSITES[match[1]], text).split())


def _protect_expression(expression: str) -> str:
    """Join the words by underscores, so that no rule matches them. A leading preposition stays, to end the subject."""
    preposition = re.match(r"(?:(?:with|wearing|has|in) )?", expression)
    assert preposition
    joined_words = expression[preposition.end() :].strip('"').replace(" ", "_")
    return f"{preposition[0]}_{joined_words}_"


def _split_negation(text: str) -> tuple[str, str]:
    """Return `text` without its negation, and the negated chunk, which is empty if there is none."""
    match = _NEGATION_REGEX.search(text)
    if not match:
        return text, ""
    negated = find_subject_by_rule(match[1])
    return text[: match.start()].removesuffix("with ") + match[1].removeprefix(negated), negated


def _find_directions(text: str) -> tuple[str, ...]:
    return tuple(name for name, regex in _DIRECTION_REGEXES.items() if regex.search(text))


def _remove_spatial_words(text: str) -> str:
    return _clean_part(_SPATIAL_REGEX.sub(" ", text))


def _clean_part(text: str) -> str:
    """Remove underscores and a leading article. Return "" if `text` has only stop words, as "the one" does."""
    if _STOP_WORDS.issuperset(text.split()):
        return ""
    return _ARTICLE_REGEX.sub("", " ".join(text.replace("_", " ").split()))
