"""Tokenization of sentences and their subject chunks ("left zebra" in "left zebra behind the tree")."""

import logging
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from svcr.errors import SvcrError, format_list
from svcr.padding import PAD
from svcr.text.vocabulary import Vocabulary

PREPOSITIONS = (
    "above across against along alongside among around at atop behind below beneath beside between by close closest "
    "facing farthest from furthest in inside into near nearest next on onto outside over to toward towards under "
    "underneath w with without"
)
RELATIVE_CLAUSE_WORDS = "are has have is not that was where which who whose"
PARTICIPLES = (
    "being carrying covered cut doing dressed drinking driving eating filled flying grazing hanging held holding "
    "jumping kneeling laying leaning located looking lying parked playing reaching reading resting riding running "
    "seated showing sitting sleeping smiling standing swinging taking talking touching using walking watching wearing"
)
BOUNDARY_WORDS = frozenset(f"{PREPOSITIONS} {RELATIVE_CLAUSE_WORDS} {PARTICIPLES}".split())

# None of these can be the object's noun, so "second from left zebra" is not split at "from".
_NOT_NOUNS = (
    "a an the this there it far very left right top bottom middle center centre front back upper lower side corner "
    "of first second third fourth 1st 2nd 3rd 4th"
)
NON_NOUN_WORDS = BOUNDARY_WORDS | frozenset(_NOT_NOUNS.split())
WORD_PATTERN = re.compile(r"\w+")
DEFAULT_SPACY_PIPELINE = "en_core_web_sm"
log = logging.getLogger(__name__)


class TokenizerSettings(Protocol):
    """The settings of a recipe that `tokenize` reads."""

    @property
    def subject(self) -> str: ...
    @property
    def max_tokens(self) -> int: ...
    @property
    def alignment(self) -> str: ...
    @property
    def subject_encoding(self) -> str: ...


class Tokens(NamedTuple):
    """The token ids of a batch of sentences and of their subject chunks."""

    sentences: Tensor  # (sentences, length) token ids, padded with PAD
    subjects: Tensor  # the same shape, PAD outside the subject chunk; left-aligned if subject_encoding is `alone`
    truncated_count: int  # the number of truncated sentences

    def log_truncation(self, settings: TokenizerSettings) -> None:
        """Log a warning if any sentence was truncated."""
        if self.truncated_count:
            log.warning(
                "%d of %d phrases are longer than max_tokens = %d, and are truncated",
                self.truncated_count,
                len(self.sentences),
                settings.max_tokens,
            )


def tokenize(texts: Sequence[str], vocabulary: Vocabulary, settings: TokenizerSettings, length: int = 0) -> Tokens:
    """Tokenize `texts` and their subject chunks. Each distinct text is processed once.

    Args:
        texts: The sentences, one for each row of the result.
        vocabulary: Provides the tokenizer.
        settings: Selects the subject chunker and its encoding.
        length: The number of tokens in each row. If 0, that of the longest text, up to `settings.max_tokens`.
    """
    text_indices, unique_texts = pd.factorize(np.array(texts, dtype=object))
    sentences, is_truncated = vocabulary.encode(unique_texts.tolist(), length or settings.max_tokens, trim=not length)
    if settings.alignment == "flat":  # flat alignment does not use subject chunks
        return Tokens(sentences[text_indices], sentences[text_indices], int(is_truncated[text_indices].sum()))

    def encode_spans(spans: Sequence[str]) -> Tensor:
        span_indices, unique_spans = pd.factorize(np.array(spans, dtype=object))
        return vocabulary.encode(unique_spans.tolist(), sentences.shape[1])[0][span_indices]

    prefixes, subjects = map(encode_spans, zip(*find_subjects(unique_texts.tolist(), settings.subject), strict=True))
    if settings.subject_encoding == "pooled":
        subject_starts = (prefixes != PAD).sum(1, keepdim=True)
        subject_lengths = (subjects != PAD).sum(1, keepdim=True)
        offsets = torch.arange(sentences.shape[1]) - subject_starts
        subjects = sentences.where((offsets >= 0) & (offsets < subject_lengths), PAD)
    return Tokens(sentences[text_indices], subjects[text_indices], int(is_truncated[text_indices].sum()))


def find_readable_rows(
    table: pd.DataFrame, unreadable: dict[str, str], skip_unreadable: bool, source: str, advice: str
) -> np.ndarray:
    """Return a boolean mask of the rows of `table` whose text is not in `unreadable`.

    Args:
        table: Has the columns `text` and `origin`, and optionally `split`.
        unreadable: Maps each unreadable text to the reason.
        skip_unreadable: Whether to log a warning for unreadable rows instead of raising.
        source: Names the table in the error message if it has no `split` column.
        advice: The advice to include in the error message.

    Raises:
        SvcrError: A row is unreadable and `skip_unreadable` is false, or all rows are unreadable.
    """
    causes = table["text"].map(unreadable)
    unreadable_rows = table.assign(cause=causes)[causes.notna()]
    if len(unreadable_rows) and (not skip_unreadable or len(unreadable_rows) == len(table)):
        lines = [
            f"{row.get('split', source)} {row['origin']}: {row['text'][:80]!r} {row['cause']}".strip()
            for row in unreadable_rows.to_dict("records")
        ]
        raise SvcrError(
            f"The model cannot read {len(unreadable_rows):,} of these {len(table):,} phrases:\n{format_list(lines)}\n"
            f"{advice} Or skip them with --skip-bad-phrases."
        )
    if len(unreadable_rows):
        log.warning("Skipping %d phrases that the model cannot read", len(unreadable_rows))
    return causes.isna().to_numpy()


def find_subject_by_rule(sentence: str) -> str:
    """Return `sentence` up to the first of `BOUNDARY_WORDS` that follows a possible noun."""
    noun_seen = False
    for match in WORD_PATTERN.finditer(sentence):
        word = match.group().lower()
        if noun_seen and word in BOUNDARY_WORDS:
            return sentence[: match.start()].rstrip(" ,")
        noun_seen = noun_seen or word not in NON_NOUN_WORDS
    return sentence


def find_subjects(sentences: Sequence[str], chunker: str) -> list[tuple[str, str]]:
    """Return a (prefix, subject chunk) pair for each sentence. `chunker` is `rule`, `spacy` or `spacy:PIPELINE`."""
    if chunker == "rule":
        return [("", find_subject_by_rule(sentence)) for sentence in sentences]
    pipeline_name = chunker.partition(":")[2] or DEFAULT_SPACY_PIPELINE
    documents = _load_spacy_pipeline(pipeline_name).pipe(sentences)
    try:
        chunks = [next(document.noun_chunks, document[:]) for document in documents]
    except (ValueError, NotImplementedError) as error:
        raise SvcrError(
            f"spaCy's {pipeline_name} gives no noun chunks: {error}\n"
            "Choose a pipeline with a parser, or use --set subject=rule."
        ) from None
    return [(chunk.doc.text[: chunk.start_char], chunk.text) for chunk in chunks]


@cache  # a predictor calls this for every sentence
def _load_spacy_pipeline(name: str) -> Any:
    try:
        import spacy

        return spacy.load(name)
    except (ImportError, OSError) as error:
        raise SvcrError(
            f"spaCy's {name} cannot be loaded: {error}\nRun `pip install spacy && python -m spacy download {name}`, "
            "or use --set subject=rule."
        ) from None
