"""The text tower of the `vlm` expert's model."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch.nn.functional import normalize

from svcr.cache.schema import ModelInfo
from svcr.errors import SvcrError
from svcr.extract.networks.clip import TextNetwork, TowerConfig
from svcr.extract.optimization import BuiltinNetwork
from svcr.extract.weights import Pretrained, hash_files, wrap_errors
from svcr.files import hash_json, memoize_on_disk
from svcr.text.readability import ReadabilityChecker
from svcr.text.vocabulary import TOKENIZER_FILE

PHRASE_BATCH_SIZE = {"cpu": 16, "cuda": 1024}


class TextTower(BuiltinNetwork):
    """Embeds phrases with a SigLIP or CLIP model. A cache stores its results as the model `phrases`."""

    name = "phrases"
    revision = 1  # increment it when a code change alters the output

    def __init__(self, weights: Pretrained, source: str) -> None:
        self.weights, self.source = weights, source

    def identity(self) -> dict[str, Any]:
        tokenizer_digest = hash_files([self.weights.get_directory() / TOKENIZER_FILE])
        return {
            "family": self.name,
            "revision": self.revision,
            "weights": self.weights.compute_digest(),
            "words": tokenizer_digest,
        }

    def compute_fingerprint(self) -> str:
        """Return a fingerprint without the detector or `crops`, so that all `vlm`s of one model share their phrases."""
        return hash_json(self.identity())[:16]

    def build_model_info(self) -> ModelInfo:
        """Return the tower's record for a cache."""
        return ModelInfo(
            fingerprint=self.compute_fingerprint(),
            name=self.name,
            source=self.source,
            options={},
            identity=self.identity(),
            anchors=1,
            of_phrases=True,
        )

    def load_readability(self) -> ReadabilityChecker:
        """Return a checker for phrases that the tokenizer can't represent. It doesn't need `load`."""
        with wrap_errors(f"Can't load the tokenizer of {self.source}", self.weights.advice):
            return ReadabilityChecker(Tokenizer.from_file(str(self.weights.get_directory() / TOKENIZER_FILE)))

    def load(self, device: torch.device) -> None:
        self.device = device
        config = self.weights.read_config()
        network = self.weights.build_network(
            lambda checkpoint: TextNetwork(checkpoint, TowerConfig.parse(config, "text"))
        )
        self.network = self.prepare_for_inference(network, device)
        self._readability = self.load_readability()
        with wrap_errors(f"Can't load the tokenizer of {self.source}", self.weights.advice):
            self.tokenizer = Tokenizer.from_file(str(self.weights.get_directory() / TOKENIZER_FILE))
            length = network.config.max_length
            self.tokenizer.enable_truncation(length)
            if network.config.is_siglip:  # it was trained with full-length padding, and degrades without it
                self.tokenizer.enable_padding(pad_id=self.tokenizer.token_to_id(self._read_pad_token()), length=length)
            else:  # CLIP's attention is causal, so padding has no effect
                self.tokenizer.enable_padding()

    def _read_pad_token(self) -> str:
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            path = self.weights.get_directory() / name
            if path.is_file() and (token := json.loads(path.read_bytes()).get("pad_token")):
                return token if isinstance(token, str) else token["content"]
        raise ValueError("tokenizer_config.json has no pad_token")

    @torch.inference_mode()
    def embed(self, phrases: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the cache rows of `phrases`.

        Returns:
            `features` (phrases, 1, width): fp16 embeddings of unit length.
            `readable` (phrases, 1): whether the tokenizer can represent the phrase.
            `cut` (phrases, 1): whether the phrase was truncated.
        """
        unreadable = self._readability.find_unreadable(phrases)
        encodings = self.tokenizer.encode_batch([phrase.encode(errors="replace").decode() for phrase in phrases])
        token_ids = torch.tensor([encoding.ids for encoding in encodings], device=self.device)
        features = torch.cat([self.network(batch) for batch in token_ids.split(PHRASE_BATCH_SIZE[self.device.type])])
        if not features.isfinite().all():
            raise SvcrError(f"{self.source} returned NaN or infinity for a phrase. Extract with --precision fp32.")
        return {
            "features": normalize(features.float(), dim=-1).half().cpu().numpy()[:, None],
            "readable": np.array([[phrase not in unreadable] for phrase in phrases]),
            "cut": np.array([[bool(encoding.overflowing)] for encoding in encodings]),
        }

    def embed_background(self, phrases: Sequence[str]) -> np.ndarray:
        """Return the (phrases, width) `features` of `embed`, memoized on disk: they take longer than an image."""
        key = [self.identity(), self.precision, self.device.type, phrases]
        rows = memoize_on_disk("background", key, lambda: [row.data.hex() for row in self.embed(phrases)["features"]])
        return np.stack([np.frombuffer(bytes.fromhex(row), np.float16) for row in rows])
