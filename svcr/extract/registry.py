"""The lists of built-in detector families and experts, and the functions that turn a name into a model.

To add one, subclass `DetectorFamily` or `BuiltinExpert` in a new module and list the class here. Every command
imports these modules, so they must import slow libraries (transformers, ultralytics, torchvision) inside functions.
"""

from typing import Any, get_args

from svcr.errors import SvcrError, format_list
from svcr.extract.detectors import refclip, transformer, ultralytics_yolos
from svcr.extract.detectors.family import DetectorFamily, DetectorSource
from svcr.extract.detectors.selection import AnchorRule
from svcr.extract.experts import colour, vit, vlm
from svcr.extract.experts.builtin import BuiltinExpert
from svcr.extract.frozen import Detector, Expert

# The first family that accepts a source is used.
DETECTOR_FAMILIES: list[type[DetectorFamily]] = [
    refclip.RefclipYolo,
    ultralytics_yolos.YoloV5,
    ultralytics_yolos.UltralyticsYolo,
    transformer.TransformerDetector,  # last: it imports transformers to look up a model_type that it doesn't know
]

EXPERTS: list[type[BuiltinExpert]] = [
    vit.Dinov2,
    vit.DepthAnything,
    vit.Clip,
    vit.Siglip,
    vlm.Vlm,
    colour.Colour,
]

DEFAULT_DETECTOR = "yolov3u"
DEFAULT_EXPERTS = ("dinov2", "depth")
# The default with the `vlm` expert, and so for `zero-shot`, whose objects may be small and outside COCO's classes.
DEFAULT_VLM_DETECTOR = "facebook/detr-resnet-50"
DEFAULT_VLM_DETECTOR_OPTIONS: dict[str, Any] = {"size": 640, "views": 2}


def create_detector(
    source: str = DEFAULT_DETECTOR, *, size: int | None = None, rule: AnchorRule = "nms", views: int = 1
) -> Detector:
    """Return an unloaded detector of the first family that accepts `source`.

    Args:
        source: A release name, a checkpoint's path, a Hugging Face hub name or a model directory.
        size: The long side of the network's input in pixels, or None for the family's default.
        rule: How anchors are selected from the candidate boxes.
        views: How many views of each image to merge, from 1 to 4.

    Raises:
        SvcrError: No family accepts `source`, or an option is invalid.
    """
    if rule not in get_args(AnchorRule):
        raise SvcrError(f"Unknown anchor rule {rule!r}. Use nms or grid.")
    if views not in (1, 2, 3, 4) or (views > 1 and rule != "nms"):
        raise SvcrError(f"Invalid --views {views}: it must be 1, or up to 4 with the nms rule.")
    descriptions = [family.source_description for family in DETECTOR_FAMILIES]
    detector_source = DetectorSource(source, hint=f"--detector accepts:\n{format_list(descriptions)}")
    detector = _find_detector_family(detector_source)(detector_source, size, rule)
    detector.views = views
    return detector


def _find_detector_family(source: DetectorSource) -> type[DetectorFamily]:
    for family in DETECTOR_FAMILIES:
        if family.accepts_source(source):
            return family
    if source.is_file:
        raise SvcrError(f"{source.path} is not the checkpoint of a supported detector.\n{source.hint}")
    if source.model_type:
        raise SvcrError(f"{source.text} is a {source.model_type} model, not an object detector.\n{source.hint}")
    raise SvcrError(f"There is no file or detector called {source.text!r}.\n{source.hint}")


def create_expert(name: str, source: str | None = None, **options: Any) -> Expert:
    """Return the unloaded built-in expert called `name`.

    Args:
        name: The `name` of a class in `EXPERTS`.
        source: A Hugging Face hub name or a model directory, or None for the expert's default model.
        **options: Options for any expert. Those that are not in this expert's `option_names` are ignored.

    Raises:
        SvcrError: `name` is unknown, or an option is invalid.
    """
    expert_class = _find_expert_class(name)
    if expert_class is None:
        names = ", ".join(expert.name for expert in EXPERTS)
        raise SvcrError(f"Unknown expert {name!r}. Choose from {names}, or pass its --plugin.")
    return expert_class(source, **select_expert_options(name, options))


def select_expert_options(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the `options` that apply to the expert called `name`. For an unlisted expert, that is only `size`."""
    option_names = (_find_expert_class(name) or BuiltinExpert).option_names
    return {key: value for key, value in options.items() if key in option_names}


def _find_expert_class(name: str) -> type[BuiltinExpert] | None:
    return next((expert_class for expert_class in EXPERTS if expert_class.name == name), None)
