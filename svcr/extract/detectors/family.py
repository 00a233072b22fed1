"""The interface between the registry and a built-in detector family."""

import pickletools
import re
from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from zipfile import ZipFile

from svcr.extract.detectors.selection import AnchorRule
from svcr.extract.frozen import Detector
from svcr.extract.weights import Pretrained, wrap_errors

HUB_NAME_PATTERN = r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?"  # OWNER/MODEL, with an optional @REVISION


class DetectorSource:
    """A value of `--detector`, with the properties that a family can recognize it by.

    Each property is computed on first use, and is None or empty for a source that it doesn't apply to.

    Attributes:
        text: The value as the user gave it.
        path: `text` as a path, which may not exist.
        is_file: Whether `path` is an existing file. A file takes precedence over a release or hub name.
        hint: The last part of an error message, which lists the accepted sources.
    """

    def __init__(self, text: str, hint: str) -> None:
        self.text = text
        self.path = Path(text).expanduser()
        self.is_file = self.path.is_file()
        self.hint = hint

    @property
    def release_name(self) -> str | None:
        """`text` without a `.pt` suffix, unless it is an existing file."""
        return None if self.is_file else self.text.removesuffix(".pt")

    @cached_property
    def pickled_classes(self) -> set[str]:
        """The globals that a checkpoint file's pickle refers to, each as "module name". Nothing is unpickled."""
        if not self.is_file:
            return set()
        with wrap_errors(f"{self.path} is not a PyTorch checkpoint", self.hint), ZipFile(self.path) as archive:
            (pickled,) = (archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
            return {str(argument) for opcode, argument, _ in pickletools.genops(pickled) if opcode.name == "GLOBAL"}

    @cached_property
    def model_type(self) -> str | None:
        """The `model_type` in the config.json of a directory or a hub model. A hub model is downloaded if necessary."""
        if self.is_file or not self.text:
            return None
        is_hub_name = re.fullmatch(HUB_NAME_PATTERN, self.text) and self.path.suffix not in (".pt", ".pth")
        if not (is_hub_name or self.path.is_dir()):
            return None
        return Pretrained(self.text, self.hint).read_config()["model_type"]


class DetectorFamily(Detector):
    """A built-in detector, which the registry selects by its source.

    A cache or a run recreates it by passing `source` (or its copy of `local_weights()`) and `options()` to
    `create_detector`. So `options()` returns `size` and `rule`, and `accepts_source` must accept that copy too.
    """

    source_description: str  # the accepted sources, as one line of an error message

    @classmethod
    @abstractmethod
    def accepts_source(cls, source: DetectorSource) -> bool:
        """Return whether `source` is a model of this family."""

    @abstractmethod
    def __init__(self, source: DetectorSource, size: int | None, rule: AnchorRule) -> None:
        """Set `name` and `source`, and validate the options of `create_detector`, without loading the network."""
