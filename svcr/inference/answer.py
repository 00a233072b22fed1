"""What `Predictor` returns for one phrase in one image."""

from dataclasses import dataclass
from math import isnan

from svcr import defaults
from svcr.extract.masks import Rle
from svcr.inference.decoder import AnchorSelection

Box = tuple[float, float, float, float]


@dataclass
class Candidate:
    """One anchor."""

    box: Box  # x1, y1, x2, y2 in the upright image's pixels
    score: float  # from 0 to 1
    label: str  # the detector's class


@dataclass
class Answer:
    """One box for `text`, with fields as in `Candidate`. `box` is None if nothing was detected in the image."""

    text: str
    box: Box | None
    score: float
    label: str | None
    related: Candidate | None  # the other anchor of the answer's best pair
    alternatives: list[Candidate]  # the runners-up, best first
    present: float | None = None  # from 0 to 1, that such an object is in the image at all. It needs the guide
    mask: Rle | None = None

    @property
    def is_absent(self) -> bool:
        return self.present is not None and self.present < defaults.MIN_PRESENT

    def __str__(self) -> str:
        if self.box is None:
            return f"{self.text}: nothing was detected in the image"
        best = f"{_format_box(self.box)}  {self.label}, score {self.score:.2f}"
        if self.is_absent:
            return f"{self.text}: probably not there (present {self.present:.2f}). The closest is {best}"
        lines = [f"{self.text}: {best}" + ("" if self.present is None else f", present {self.present:.2f}")]
        if self.related:
            lines.append(f"  related to {_format_box(self.related.box)}  {self.related.label}")
        for other in self.alternatives:
            lines.append(f"  or {_format_box(other.box)}  {other.label}, score {other.score:.2f}")
        return "\n".join(lines)


def build_candidate(selection: AnchorSelection, row: int) -> Candidate | None:
    """Return one row of a labelled `selection`, or None if it has no anchor."""
    assert selection.labels is not None
    x1, y1, x2, y2 = selection.boxes[row].tolist()
    return None if isnan(x1) else Candidate((x1, y1, x2, y2), float(selection.scores[row]), selection.labels[row])


def _format_box(box: Box) -> str:
    return "[{:.0f}, {:.0f}, {:.0f}, {:.0f}]".format(*box)
