"""Finding, fingerprinting and safely loading the weights of frozen models."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from textwrap import shorten
from typing import Any

import torch
from safetensors.torch import load_file
from torch.hub import download_url_to_file

from svcr.errors import SvcrError, format_list
from svcr.extract.networks.layers import Checkpoint
from svcr.extract.state_dict import load_state_dict
from svcr.files import get_file_stamp, get_user_cache_directory, memoize_on_disk
from svcr.hub import download_snapshot, find_snapshot

PREPROCESSOR_CONFIG = "preprocessor_config.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")  # in transformers' order of preference


def download_checkpoint(url: str) -> Path:
    """Return the path of the checkpoint at `url`, downloading it into the user's cache directory on first use."""
    directory = get_user_cache_directory()
    file = directory / url.rpartition("/")[2]
    if not file.is_file():
        advice = f"Download it on another machine, then give its path to --detector or put it at {file}."
        with wrap_errors(f"Can't download {url}", advice):
            directory.mkdir(parents=True, exist_ok=True)
            download_url_to_file(url, str(file))
    return file


def hash_files(files: Sequence[Path]) -> str:
    """Return the SHA-256 of the files' concatenated contents. It is memoized until a file changes."""
    return _hash_file_versions(tuple((file, get_file_stamp(file)) for file in files))


@cache
def _hash_file_versions(file_versions: tuple[tuple[Path, str], ...]) -> str:
    digest = hashlib.sha256()
    for file, _stamp in file_versions:
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


@contextmanager
def wrap_errors(problem: str, advice: str) -> Iterator[None]:
    """Reraise an exception as SvcrError, between `problem` and `advice`. Libraries raise any type on a bad file."""
    try:
        yield
    except (SvcrError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = shorten(str(error), 300, placeholder=" ...") or type(error).__name__
        if isinstance(error, UnpicklingError) and "not in the zipfile format" in str(error):
            cause = (
                "torch can't safely read a file that is not in its zip format, such as one saved before torch 1.6. "
                "If you trust this one, convert it: torch.save(torch.load(OLD, 'cpu', weights_only=False), NEW)."
            )
        elif isinstance(error, UnpicklingError):  # torch's own message advises loading it unsafely
            cause = "it is corrupt, or contains objects that could run code."
        raise SvcrError(f"{problem}: {cause}\n{advice}") from error


class Pretrained:
    """A model in transformers' format: a directory, or a Hugging Face hub name with an optional @REVISION."""

    def __init__(self, source: str, advice: str) -> None:
        self.source = source
        self.advice = advice  # the last part of every error message: how to supply or omit the model
        path = Path(source).expanduser()
        self.local_directory = path.resolve() if path.is_dir() else None
        self.repository, _, revision = source.partition("@")
        self.revision = revision or None
        self.with_tokenizer = False  # whether the tokenizer's files are required too

    def get_commit(self) -> str:
        """Return the hub snapshot's commit, or an empty string for a local directory."""
        return "" if self.local_directory else self.get_directory().name

    def get_directory(self) -> Path:
        """Return the directory of the model's files, downloading them if necessary."""
        directory = self.local_directory or self._resolve_hub_snapshot()
        if not _has_config_and_weights(directory):
            raise SvcrError(f"{self.source} lacks config.json or model.safetensors.\n{self.advice}")
        if not self._has_required_tokenizer(directory):
            raise SvcrError(f"{self.source} lacks {' or '.join(TOKENIZER_FILES)}.\n{self.advice}")
        return directory

    def compute_digest(self) -> str:
        """Return the SHA-256 of config.json and the weight files."""
        directory = self.get_directory()
        files = [directory / "config.json", *_list_weight_files(directory)]
        if self.local_directory:  # local files have no commit, so only their content identifies them
            return hash_files(files)
        # A commit identifies its files' content. The stamps detect an edit or a repair of the downloaded copy.
        key = [self.repository, directory.name, [(file.name, get_file_stamp(file)) for file in files]]
        return memoize_on_disk("digests", key, lambda: hash_files(files))

    def read_config(self, *model_types: str) -> dict[str, Any]:
        """Return config.json. Raise SvcrError if `model_types` are given and its `model_type` is not among them."""
        with wrap_errors(f"Can't read the config.json of {self.source}", self.advice):
            config = json.loads((self.get_directory() / "config.json").read_text(encoding="utf-8"))
            model_type = config["model_type"]
        if model_types and model_type not in model_types:
            raise SvcrError(f"{self.source} is a {model_type} model, not {' or '.join(model_types)}.\n{self.advice}")
        return config

    def load_network(self, architecture: Any, **settings: Any) -> Any:
        """Load transformers' class `architecture` in fp32 on the CPU. Every tensor must be in the checkpoint."""
        with wrap_errors(f"Can't load {self.source}", self.advice), silence_transformers():
            network, report = architecture.from_pretrained(
                self.get_directory(),
                dtype="float32",
                trust_remote_code=False,
                weights_only=True,
                ignore_mismatched_sizes=True,  # so that they are reported by name below
                output_loading_info=True,
                **settings,
            )
        invalid_tensors = sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
        if invalid_tensors:
            raise SvcrError(
                f"{self.source} lacks these tensors, or their shapes disagree with its "
                f"config.json:\n{format_list(invalid_tensors, max_items=5)}\n{self.advice}"
            )
        return network

    def build_network[Network](self, builder: Callable[[Checkpoint], Network]) -> Network:
        """Return the network that `builder` makes from the checkpoint's tensors. Safetensors are memory-mapped."""
        with wrap_errors(f"Can't load {self.source}", self.advice):
            tensors: dict[str, torch.Tensor] = {}
            for file in _list_weight_files(self.get_directory()):
                is_pickle = file.suffix == ".bin"
                tensors |= load_state_dict(file) if is_pickle else load_file(file)
            return builder(Checkpoint(tensors))

    def _resolve_hub_snapshot(self) -> Path:
        """Prefer a downloaded snapshot to the latest one, so that it works offline and the fingerprint is stable."""
        problem = f"{self.source} is not a directory, and can't be downloaded from the Hugging Face hub"
        with wrap_errors(problem, self.advice):
            snapshot = find_snapshot(self.repository, self.revision, "config.json")
            if snapshot and _has_config_and_weights(snapshot) and self._has_required_tokenizer(snapshot):
                return snapshot
            for weight_pattern in WEIGHT_PATTERNS:
                patterns = ["config.json", PREPROCESSOR_CONFIG, weight_pattern, f"{weight_pattern}.index.json"]
                if self.with_tokenizer:
                    patterns += [*TOKENIZER_FILES, "special_tokens_map.json"]
                directory = download_snapshot(self.repository, self.revision, patterns)
                if _has_config_and_weights(directory):
                    break
            return directory

    def _has_required_tokenizer(self, directory: Path) -> bool:
        return not self.with_tokenizer or all((directory / name).is_file() for name in TOKENIZER_FILES)


def _list_weight_files(directory: Path) -> list[Path]:
    return next(filter(None, (sorted(directory.glob(pattern)) for pattern in WEIGHT_PATTERNS)), [])


def _has_config_and_weights(directory: Path) -> bool:
    return (directory / "config.json").is_file() and bool(_list_weight_files(directory))


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide the load report, which lists unused tensors such as CLIP's whole text tower."""
    from transformers.utils import logging

    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
