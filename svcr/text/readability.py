"""Detection of sentences that a tokenizer cannot represent."""

import itertools
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from tokenizers import Tokenizer

from svcr.text.glove import UNKNOWN_TOKEN

MIN_WORDS_PER_SCRIPT = 200  # with fewer multi-letter tokens, a script's words are only split into letters
ARTICLES = ("the", "a", "an")
ARROW_NAME = re.compile("ARROW|POINTING")  # matches Unicode character names
UNDECODED_BYTE = re.compile("[\ud800-\udfff]")  # Python's surrogate escapes for non-UTF-8 bytes in argv


class ReadabilityChecker:
    """Checks sentences against the vocabulary of `tokenizer`, whose padding and truncation it disables."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()

    def find_unreadable(self, sentences: Sequence[str]) -> dict[str, str]:
        """Map each unreadable sentence to the reason, such as "has no words".

        A model's prediction for such a sentence is meaningless, but can still have a high score.
        """
        reasons = {
            text: "is not valid Unicode: encode it as UTF-8" for text in sentences if UNDECODED_BYTE.search(text)
        }
        candidates = [text for text in sentences if text not in reasons and not self._is_trivially_readable(text)]
        encodings = self.tokenizer.encode_batch(candidates, add_special_tokens=False)
        for text, encoding in zip(candidates, encodings, strict=True):
            pieces = [text[start:end] for start, end in encoding.offsets]
            unknown_pieces = [
                piece for piece, token_id in zip(pieces, encoding.ids, strict=True) if token_id in self._unknown_ids
            ]
            words = [
                piece for piece in pieces if piece.strip() not in string.punctuation and piece.lower() not in ARTICLES
            ]
            # Find the pieces that continue a word, as when Russian is split into single letters.
            is_continuation = (previous_id == word_id for previous_id, word_id in itertools.pairwise(encoding.word_ids))
            split_scripts = _find_scripts("".join(itertools.compress(pieces[1:], is_continuation)))
            if not pieces:
                reasons[text] = "has no words"
            elif missing_scripts := _find_scripts("".join(unknown_pieces)).union(
                itertools.filterfalse(self._supports_script, split_scripts)
            ):
                reasons[text] = (
                    f"has {min(missing_scripts).title().replace('Cjk', 'Chinese')} words that are not in the vocabulary"
                )
            elif any(ARROW_NAME.search(unicodedata.name(character, "")) for character in "".join(unknown_pieces)):
                reasons[text] = "has an arrow that is not in the vocabulary"
            elif 2 * len(unknown_pieces) > len(words):
                reasons[text] = "has mostly unknown tokens"
        return reasons

    def _is_trivially_readable(self, text: str) -> bool:
        return self._covers_ascii and text.isascii() and text.isprintable() and 0 < len(text.strip()) < 100

    @cached_property
    def _covers_ascii(self) -> bool:
        """Whether all printable ASCII has tokens, in which case short ASCII sentences need no further check."""
        letters = string.ascii_letters + string.digits
        probe = " ".join([*string.punctuation, *(2 * letter for letter in letters)])
        return not self._unknown_ids.intersection(self.tokenizer.encode(probe, add_special_tokens=False).ids)

    @cached_property
    def _unknown_ids(self) -> set[int]:
        return {
            token_id for token_id in map(self.tokenizer.token_to_id, [UNKNOWN_TOKEN, "<unk>"]) if token_id is not None
        }

    def _supports_script(self, script: str) -> bool:
        return self._word_counts_by_script[script] >= MIN_WORDS_PER_SCRIPT

    @cached_property
    def _word_counts_by_script(self) -> Counter[str]:
        tokens = (token.lstrip("#▁") for token in self.tokenizer.get_vocab() if not token.isascii())
        return Counter(script for token in tokens if len(token) > 1 for script in _find_scripts(token[-1]))


def _find_scripts(text: str) -> set[str]:
    """Return the non-Latin scripts of the letters in `text`, such as CYRILLIC, CJK or ARABIC."""
    letters = [
        character
        for character in unicodedata.normalize("NFKC", text)
        if unicodedata.category(character) in ("Lu", "Ll", "Lo")
    ]
    names = (unicodedata.name(letter, "OTHER") for letter in letters)
    return {name.split()[0] for name in names if not re.search("LATIN|SIGN|INDICATOR", name)}
