"""Generated sentences. Duplicates speed up evaluation, so they are about as rare as in real annotations."""

from collections.abc import Sequence
from itertools import accumulate
from random import Random

import numpy as np

from svcr.text.sentences import find_subject_by_rule

REFCOCO_MEAN_WORDS = 3.6
REFCOCOG_MEAN_WORDS = 8.4
NOUNS = (
    "man woman guy person girl boy shirt kid lady player chair car bear elephant zebra giraffe horse pizza bowl table "
    "dog cat cow sheep bus train truck bike couch bed laptop cake donut sandwich banana orange apple cup glass bottle "
    "plate vase umbrella bird boat bench hat jacket dress tie head hand arm child baby batter catcher screen book bag "
    "plant clock phone board window wall fence tree grass water camera corner slice piece seat helmet coat ball"
)
MODIFIERS = (
    "left right white black blue red front middle top bottom green the far big brown yellow small second pink gray "
    "dark closest little tall young old striped purple large center back upper lower blurry first empty wooden "
    "light tan silver long short blond bald half open round third"
)
CONNECTIVES = "on in with wearing holding behind near by at under sitting standing above beside facing riding"


class _ZipfSampler:
    """Samples `words` by Zipf's law, with the first as the most frequent."""

    def __init__(self, words: str, rng: Random) -> None:
        self.words = words.split()
        self.rng = rng
        self.cumulative_weights = list(accumulate(1 / (rank + 2) for rank in range(len(self.words))))

    def sample_words(self, count: int = 1) -> list[str]:
        return self.rng.choices(self.words, cum_weights=self.cumulative_weights, k=count)


def generate_sentences(count: int, mean_words: float) -> list[str]:
    """Return `count` seeded sentences with a mean length of `mean_words`."""
    rng = Random(0)
    nouns, modifiers, connectives = (_ZipfSampler(words, rng) for words in (NOUNS, MODIFIERS, CONNECTIVES))

    def generate_sentence(length: int) -> str:
        """Return `length` words: noun phrases of one to three words, separated by connectives."""
        words: list[str] = []
        while remaining_count := length - len(words):
            valid_sizes = [size for size in (1, 2, 3) if size == remaining_count or size <= remaining_count - 2]
            group_size = rng.choice(valid_sizes)
            words += modifiers.sample_words(group_size - 1) + nouns.sample_words()
            if group_size < remaining_count:
                words += connectives.sample_words()
        return " ".join(words)

    dispersion = 5  # a long tail, as in RefCOCO
    success_probability = dispersion / (dispersion + mean_words - 1)
    lengths = 1 + np.random.default_rng(0).negative_binomial(dispersion, success_probability, count)
    return [generate_sentence(length) for length in lengths.tolist()]


def describe_sentences(sentences: Sequence[str]) -> str:
    """Return a summary of the properties that affect the text encoder's time."""
    mean_words = np.mean([len(text.split()) for text in sentences])
    subject_only_fraction = np.mean([find_subject_by_rule(text) == text for text in sentences])
    return f"{mean_words:.1f} words, and {subject_only_fraction:.0%} consist only of their subject chunk"
