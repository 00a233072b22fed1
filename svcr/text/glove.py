"""Reader for GloVe's text format: a word and its vector on each line, most frequent word first."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch import Tensor

from svcr.errors import SvcrError

MAX_COMMON_WORDS = 100_000
UNKNOWN_TOKEN = "[UNK]"
FIELD_SEPARATOR = re.compile(r"[ \t]+")  # the published files use other whitespace characters as words


def read_glove(path: Path, sentences: Sequence[str]) -> tuple[Tokenizer, Tensor]:
    """Load the most common words of a GloVe file, and all of its words that occur in `sentences`.

    Returns:
        A WordPiece tokenizer that splits other words into the loaded ones, and (words + 1, dimension) fp16 vectors.
        The last vector, for `UNKNOWN_TOKEN`, is the mean of the others.
    """
    # GloVe files keep accents and do not split Chinese words into characters.
    lowercase_normalizer = normalizers.BertNormalizer(lowercase=True, strip_accents=False, handle_chinese_chars=False)
    normalizer = normalizers.Sequence([normalizers.NFC(), lowercase_normalizer])
    pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    used_words = {
        word
        for sentence in set(sentences)
        for word, _ in pre_tokenizer.pre_tokenize_str(normalizer.normalize_str(sentence))
    }
    vectors: dict[str, np.ndarray] = {}
    dimension = 0
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for line_number, line in enumerate(lines, 1):
            word, *rest = FIELD_SEPARATOR.split(line.strip(" \t\n"), maxsplit=1)
            if not rest or (not dimension and word.isdecimal() and rest[0].strip().isdecimal()):
                continue  # an empty line, or word2vec's header
            dimension = dimension or len(rest[0].split())
            is_selected = word in used_words or (len(vectors) < MAX_COMMON_WORDS and word == word.lower())
            if not is_selected or word in vectors:
                continue
            values = rest[0].split()
            if len(values) > dimension and not _parse_vector(values[:1]).size:
                continue  # GloVe 840B has a few "words" with spaces in them
            vectors[word] = _parse_vector(values)
            if len(vectors[word]) != dimension:
                raise SvcrError(
                    f"{path}, line {line_number}: expected a word and {dimension} numbers, as in GloVe's files."
                )
    if not used_words & vectors.keys():
        raise SvcrError(f"{path} has no vector for any word of the training phrases. Is it a GloVe text file?")

    matrix = np.stack(list(vectors.values()))
    token_ids = {word: index for index, word in enumerate([*vectors, UNKNOWN_TOKEN])}
    tokenizer = Tokenizer(models.WordPiece(token_ids, unk_token=UNKNOWN_TOKEN, continuing_subword_prefix=""))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    return tokenizer, torch.from_numpy(np.vstack([matrix, matrix.mean(0)])).half()


def _parse_vector(values: list[str]) -> np.ndarray:
    """Parse `values` as floats. Return an empty array if any is not a number or exceeds fp16's range."""
    try:
        vector = np.array(values, dtype=np.float32)
    except ValueError:
        return np.zeros(0)
    return vector if (abs(vector) <= np.finfo(np.float16).max).all() else np.zeros(0)
