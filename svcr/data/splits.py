"""Split names, and the sizes of the official splits."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from svcr.errors import SvcrError

DEFAULT_PARTITIONS = {"refcoco": "unc", "refcoco+": "unc", "refcocog": "umd", "referit": "berkeley"}
DATASET_ALIASES = {"refclef": "referit", "referitgame": "referit", "refcocoplus": "refcoco+"}

# (refs, sentences), with None where no sentence count is published.
OFFICIAL_COUNTS: dict[str, tuple[int, int | None]] = {
    "refcoco/train": (42_404, 120_624),
    "refcoco/val": (3_811, 10_834),
    "refcoco/testA": (1_975, 5_657),
    "refcoco/testB": (1_810, 5_095),
    "refcoco+/train": (42_278, 120_191),
    "refcoco+/val": (3_805, 10_758),
    "refcoco+/testA": (1_975, 5_726),
    "refcoco+/testB": (1_798, 4_889),
    "refcocog/train": (42_226, None),
    "refcocog/val": (2_573, 4_896),
    "refcocog/test": (5_023, 9_602),
    "refcocog:google/train": (44_822, None),
    "refcocog:google/val": (5_000, None),
}

# Each part names a file or directory, so it may not contain a separator or begin with a dot.
_NAME_PART = r"[^/\\:.\s][^/\\:]*"
_SPLIT_NAME = re.compile(rf"({_NAME_PART})(?::({_NAME_PART}))?/({_NAME_PART})")


def normalize_dataset_name(name: str) -> str:
    """Return the canonical name of a standard dataset, or any other `name` unchanged."""
    canonical_name = DATASET_ALIASES.get(name.lower(), name.lower())
    return canonical_name if canonical_name in DEFAULT_PARTITIONS else name


@dataclass(frozen=True)
class SplitName:
    """The name of a split. Its string form omits the default partition."""

    dataset: str
    partition: str | None
    split: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `dataset/split` or `dataset:partition/split`, filling in the default partition."""
        match = _SPLIT_NAME.fullmatch(text.strip())
        if match is None:
            raise SvcrError(
                f"{text!r} is not a valid split name. Use DATASET/SPLIT, as in refcoco/val, "
                "or DATASET:PARTITION/SPLIT, as in refcocog:google/val."
            )
        dataset, partition, split = match.groups()
        dataset = normalize_dataset_name(dataset)
        return cls(dataset, partition or DEFAULT_PARTITIONS.get(dataset), split)

    @classmethod
    def parse_all(cls, texts: str | Iterable[str]) -> list[Self]:
        """Parse one name or several, removing duplicates and preserving order."""
        return list(dict.fromkeys(map(cls.parse, [texts] if isinstance(texts, str) else texts)))

    def __str__(self) -> str:
        if self.partition == DEFAULT_PARTITIONS.get(self.dataset):
            return f"{self.dataset}/{self.split}"
        return f"{self.dataset}:{self.partition}/{self.split}"

    @property
    def is_training(self) -> bool:
        """Whether the split's name starts with "train", in any letter case."""
        return self.split.lower().startswith("train")

    def is_complete(self, ref_count: int, sentence_count: int) -> bool | None:
        """Return whether the counts equal those of the official split, or None if it has no official counts."""
        if str(self) not in OFFICIAL_COUNTS:
            return None
        official_ref_count, official_sentence_count = OFFICIAL_COUNTS[str(self)]
        return ref_count == official_ref_count and official_sentence_count in (None, sentence_count)
