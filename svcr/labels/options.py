"""The options of `svcr label`, grouped by the stage that reads them. Each field is a keyword of `svcr.label`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd

from svcr import defaults
from svcr.errors import SvcrError
from svcr.extract.choice import drop_none_values
from svcr.extract.frozen import Detector, FrozenModel
from svcr.labels.formats import ENCODERS, FORMAT_BY_SUFFIX, MASK_FORMATS
from svcr.plugins import Plugin


@dataclass(frozen=True)
class SourceOptions:
    """What to label: cached `splits` (by default those for training), a `table`, or `texts` on `images`."""

    splits: str | Sequence[str] = ()
    table: str | Path | pd.DataFrame | None = None  # with the columns `image` and `text`
    images: str | Path | None = None  # a directory
    texts: str | Sequence[str] = ()
    use_boxes: bool | None = None  # keep the input's boxes. By default, only if the run was trained with boxes
    cache: str | Path | None = None
    skip_bad_images: bool = False
    skip_bad_phrases: bool = False

    def __post_init__(self) -> None:
        if bool(self.splits) + (self.table is not None) + (self.images is not None) > 1:
            raise SvcrError("--split, --table and --images are sources of images. Give one of them.")
        if (self.images is None) != (not self.phrases):
            raise SvcrError("--images and --text require each other: a directory, and the phrases to find in it.")

    @property
    def phrases(self) -> list[str]:
        """`texts` as a list."""
        return [self.texts] if isinstance(self.texts, str) else list(self.texts)


@dataclass(frozen=True)
class ModelOptions:
    """Which models run, and where. The fields that `Predictor` also has mean the same here."""

    models: Sequence[FrozenModel] = ()
    plugins: Plugin | Sequence[Plugin] = ()
    detector: str | Path | Detector | None = None
    vlm: str | Path | None = None
    crops: int | None = None
    views: int | None = None
    device: str = "auto"
    precision: str = "auto"
    workers: int | None = None  # the size of a local Dask cluster to start
    scheduler: str | None = None  # the address of an existing one

    @property
    def zero_shot_choices(self) -> dict[str, Any]:
        """The options that only zero-shot accepts, where they are set."""
        return drop_none_values(detector=self.detector, vlm=self.vlm, crops=self.crops, views=self.views)


@dataclass(frozen=True)
class SelectionOptions:
    """Which boxes become labels. The thresholds are from 0 to 1."""

    all: bool = False  # every object that matches a phrase, and not only the best
    exclusive: bool = True  # with `all`, a box that matches several nouns keeps only the best
    min_score: float = 0.0
    min_present: float = defaults.MIN_PRESENT


@dataclass(frozen=True)
class OutputOptions:
    """What is written."""

    out: Path  # a new file, or for YOLO a new directory
    format: str | None = None  # by default, from the suffix of `out`
    masks: bool = False
    mask_model: str | None = None  # implies `masks`
    class_column: str | None = None  # by default, each phrase is a class

    @property
    def has_masks(self) -> bool:
        """Whether `masks` or `mask_model` is set."""
        return self.masks or bool(self.mask_model)

    def resolve_format(self) -> str:
        """Return the format's name, after checking that it can hold what the other options ask for."""
        name = self.format or FORMAT_BY_SUFFIX.get(self.out.suffix.lower())
        known_names = [*ENCODERS, "yolo"]
        if name is None or name not in known_names:
            raise SvcrError(
                f"Cannot determine the format of {self.out}. End its name with {', '.join(FORMAT_BY_SUFFIX)}, "
                f"or give --format one of {', '.join(known_names)}."
            )
        if self.has_masks and name not in MASK_FORMATS:
            raise SvcrError(f"The format {name} cannot store masks. Use {', '.join(MASK_FORMATS)}.")
        if self.class_column and name not in ("coco", "yolo"):
            raise SvcrError(f"The format {name} has no classes, so --class-column would change nothing.")
        return name


def group_options(keywords: dict[str, Any]) -> tuple[SourceOptions, ModelOptions, SelectionOptions, OutputOptions]:
    """Distribute `svcr.label`'s keywords among the four groups. An unknown keyword raises TypeError."""
    groups: list[Any] = [SourceOptions, ModelOptions, SelectionOptions, OutputOptions]
    names = [keywords.keys() & {field.name for field in fields(group)} for group in groups]
    if unknown := sorted(set(keywords).difference(*names)):
        raise TypeError(f"label() got an unexpected keyword argument {unknown[0]!r}")
    return tuple(
        group(**{name: keywords[name] for name in group_names})
        for group, group_names in zip(groups, names, strict=True)
    )
