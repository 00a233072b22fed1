"""A subword tokenizer and its frozen vectors. A misspelled word splits into known tokens."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from tokenizers import Tokenizer
from torch import Tensor

from svcr.errors import SvcrError
from svcr.files import write_atomically
from svcr.hub import download_snapshot, find_snapshot
from svcr.padding import PAD
from svcr.text.glove import read_glove
from svcr.text.readability import ReadabilityChecker

TOKENIZER_FILE = "tokenizer.json"
VECTORS_FILE = "word-vectors.safetensors"
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
UNREADABLE_ADVICE = f"Reword them, or train with vectors for their language: --set word_vectors={MULTILINGUAL_MODEL}."


@dataclass
class Vocabulary:
    """A tokenizer, and a frozen vector for each of its token ids."""

    tokenizer: Tokenizer
    vectors: Tensor  # (tokens, dimension) fp16

    def __post_init__(self) -> None:
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

    @classmethod
    def from_source(cls, source: str, sentences: Sequence[str]) -> Self:
        """Load a GloVe text file, or the tokenizer and input embeddings of a BERT-like model.

        Args:
            source: The path of a GloVe file or a model directory, or a Hugging Face repository name.
            sentences: The training sentences, whose words are loaded from a GloVe file even if they are rare.
        """
        path = Path(source).expanduser()
        if path.is_file():
            return cls(*read_glove(path, sentences))
        try:
            with safe_open(_resolve_model_file(source, "model.safetensors"), "pt") as weights:
                embedding_keys = [key for key in weights.keys() if key.endswith("word_embeddings.weight")]  # noqa: SIM118
                if not embedding_keys:
                    raise ValueError("it has no word_embeddings table")
                vectors = weights.get_tensor(embedding_keys[0]).half()
            tokenizer = Tokenizer.from_buffer(_resolve_model_file(source, TOKENIZER_FILE).read_bytes())
            if tokenizer.get_vocab_size() > len(vectors):
                raise ValueError("its tokenizer has more tokens than word_embeddings has rows")
            return cls(tokenizer, vectors)
        except (OSError, ValueError, SafetensorError) as error:
            raise SvcrError(
                f"No word vectors could be loaded from word_vectors='{source}': {str(error).splitlines()[0]}\n"
                "Use --set word_vectors=PATH with a GloVe text file, or a directory with a BERT-like model's "
                "tokenizer.json and model.safetensors."
            ) from None

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load the vocabulary that `save` wrote to `directory`."""
        return cls(Tokenizer.from_file(str(directory / TOKENIZER_FILE)), load_file(directory / VECTORS_FILE)["vectors"])

    def save(self, directory: Path) -> None:
        """Write the tokenizer and the vectors to `directory`."""
        write_atomically(directory / TOKENIZER_FILE, self.tokenizer.to_str())
        write_atomically(directory / VECTORS_FILE, save({"vectors": self.vectors}))

    def encode(self, sentences: Sequence[str], length: int, trim: bool = False) -> tuple[Tensor, np.ndarray]:
        """Tokenize `sentences`, and truncate or pad them to `length` tokens.

        With `trim`, rows are padded only to the length of the longest sentence.

        Returns:
            (sentences, length) token ids padded with PAD, and a (sentences,) boolean mask of the truncated sentences.
        """
        rows = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(sentences, add_special_tokens=False)]
        lengths = np.array([len(row) for row in rows])
        tokens = np.full((len(rows), min(length, int(lengths.max())) if trim else length), PAD)
        token_mask = np.arange(tokens.shape[1]) < lengths[:, None]
        tokens[token_mask] = np.fromiter(itertools.chain.from_iterable(row[:length] for row in rows), np.int64)
        return torch.from_numpy(tokens), lengths > length

    def find_unreadable(self, sentences: Sequence[str]) -> dict[str, str]:
        """Map each sentence that this vocabulary cannot represent to the reason."""
        return self._readability.find_unreadable(sentences)

    @cached_property
    def _readability(self) -> ReadabilityChecker:
        return ReadabilityChecker(self.tokenizer)


def _resolve_model_file(source: str, filename: str) -> Path:
    """Return the path of `filename` in the directory or hub repository `source`, downloading it if necessary."""
    if Path(source).expanduser().is_dir():
        return Path(source).expanduser() / filename
    return (find_snapshot(source, None, filename) or download_snapshot(source, None, [filename])) / filename
