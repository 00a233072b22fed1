"""Sentences as tensors for the guide: parsed, with each part's embedding from a text tower or a cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from svcr.guide.parsing import parse_phrase
from svcr.guide.spatial import DIRECTIONS, RELATIONS

# From n phrases to `features` (n, 1, D), and the (n, 1) flags `readable` and `cut`.
EmbedPhrases = Callable[[Sequence[str]], dict[str, np.ndarray]]


class PhraseBatch(NamedTuple):
    """S parsed sentences for each of B images."""

    parts: Tensor  # (B, S, 4, D) the description, subject, landmark and negated part: of unit length, or zero
    directions: Tensor  # (B, S, DIRECTIONS) 0 or 1
    ordinal: Tensor  # (B, S) the number of objects that precede the referent
    relation: Tensor  # (B, S, RELATIONS) one-hot, or zero
    landmark_directions: Tensor  # (B, S, DIRECTIONS)


@dataclass
class ParsedSentences:
    """One row for each sentence. Sentences share most of their parts, so each embedding is stored once."""

    embeddings: Tensor  # (phrases + 1, D), whose last row is zero
    columns: PhraseBatch  # (sentences, ...), in which `parts` holds indices into `embeddings`
    unreadable: dict[str, str]  # the reason, for each sentence that can't be read
    is_truncated: np.ndarray  # (sentences,)

    def gather_batch(self, indices: np.ndarray, device: torch.device) -> PhraseBatch:
        """Return the sentences at the (B, S) `indices`."""
        batch = PhraseBatch(*(column[indices] for column in self.columns))
        return PhraseBatch(*(column.to(device) for column in batch._replace(parts=self.embeddings[batch.parts])))


def parse_sentences(texts: Sequence[str], embed_phrases: EmbedPhrases, width: int) -> ParsedSentences:
    """Parse each distinct text, and embed each distinct part in `width` dimensions."""
    text_indices, unique_texts = pd.factorize(np.array(texts, dtype=object))
    parses = list(map(parse_phrase, unique_texts))
    all_parts = np.array([part or None for parse in parses for part in parse.parts], dtype=object)
    part_indices, unique_parts = pd.factorize(all_parts)  # a missing part gets -1, the index of the zero row
    part_indices = part_indices.reshape(len(parses), -1)

    embeddings = torch.zeros(len(unique_parts) + 1, width, dtype=torch.float16)
    is_readable, is_truncated = np.ones(len(embeddings), bool), np.zeros(len(embeddings), bool)
    if len(unique_parts):
        rows = embed_phrases(unique_parts.tolist())
        embeddings[:-1] = torch.from_numpy(rows["features"][:, 0])
        is_readable[:-1], is_truncated[:-1] = rows["readable"][:, 0], rows["cut"][:, 0]

    unreadable = {}
    for text, parse, has_readable_parts in zip(unique_texts, parses, is_readable[part_indices].all(1), strict=True):
        if not has_readable_parts:
            unreadable[text] = "has words or symbols that are not in its vocabulary"
        elif not (any(parse.parts) or parse.directions or any(map(str.isalnum, text))):
            unreadable[text] = "has no words"
    columns = PhraseBatch(
        parts=torch.from_numpy(part_indices),
        directions=_encode_multi_hot([parse.directions for parse in parses], DIRECTIONS),
        ordinal=torch.tensor([parse.ordinal for parse in parses]),
        relation=_encode_multi_hot([(parse.relation,) for parse in parses], RELATIONS),
        landmark_directions=_encode_multi_hot([parse.landmark_directions for parse in parses], DIRECTIONS),
    )
    columns = PhraseBatch(*(column[text_indices] for column in columns))
    return ParsedSentences(embeddings, columns, unreadable, is_truncated[part_indices].any(1)[text_indices])


def memoize_embeddings(embed_phrases: EmbedPhrases, max_size: int = 10_000) -> EmbedPhrases:
    """Wrap a text tower so that it embeds each phrase once. The memo is cleared when it exceeds `max_size`."""
    memo: dict[str, dict[str, np.ndarray]] = {}

    def embed_memoized(phrases: Sequence[str]) -> dict[str, np.ndarray]:
        if len(memo) > max_size:
            memo.clear()
        rows = {phrase: memo.get(phrase, {}) for phrase in phrases}
        if missing := [phrase for phrase, row in rows.items() if not row]:
            arrays = embed_phrases(missing)
            for index, phrase in enumerate(missing):
                rows[phrase] = memo[phrase] = {name: array[index] for name, array in arrays.items()}
        return {name: np.stack([rows[phrase][name] for phrase in phrases]) for name in rows[phrases[0]]}

    return embed_memoized


def _encode_multi_hot(rows: Sequence[tuple[str, ...]], names: Sequence[str]) -> Tensor:
    return torch.tensor([[name in row for name in names] for row in rows], dtype=torch.float32)
