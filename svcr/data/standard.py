"""Readers for the standard formats: refer (also gRefCOCO), SimREC JSON (also RefCLIP and SeqTR) and TransVG .pth."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from svcr.data.discovery import find_image_directory
from svcr.data.files import MAX_ANNOTATION_BYTES, decode_text, open_annotation_file, unpickle_plain_data
from svcr.data.sentences import Sentence, convert_xywh_to_xyxy, encode_target_boxes
from svcr.data.splits import DEFAULT_PARTITIONS, normalize_dataset_name

COCO_NAME = re.compile(r"(?:.*/)?COCO_train2014_(\d{12})\.jpg")
REFERIT_NAME = re.compile(r"(\d+)\.jpg")


class _RefSentence(msgspec.Struct):
    sent: str
    raw: str = ""  # the uncleaned text; `sent` is empty if the sentence is all punctuation


class _Ref(msgspec.Struct):
    ref_id: int
    image_id: int
    split: str
    sentences: list[_RefSentence]
    ann_id: int | str | list[int] | None = None  # a list in gRefCOCO, where -1 means no object


class _Image(msgspec.Struct):
    id: int
    file_name: str = ""
    width: int = 0
    height: int = 0


class _Annotation(msgspec.Struct):
    id: int | str
    bbox: list[float] | None = None


class Instances(msgspec.Struct):
    """The fields of COCO's instances.json that are decoded. Segmentations, most of the file, are skipped."""

    images: list[_Image]
    annotations: list[_Annotation] = []


def read_instances(path: Path) -> Instances:
    """Read the images and boxes of a COCO instances.json."""
    with open_annotation_file(path, "COCO instances") as stream:
        return msgspec.json.decode(decode_text(stream.read()), type=Instances, strict=False)


def read_original(
    path: Path, instances: Instances, resolve_image: Callable[[int], str], data_directory: Path | None = None
) -> dict[str, list[Sentence]]:
    """Read one partition in the refer format, and return its sentences by split.

    Args:
        path: A `refs(<partition>).p` or `grefs(<partition>).json` file.
        instances: The instances.json of the same dataset.
        resolve_image: Maps an image id to its path.
        data_directory: If given, the non-COCO images of a non-standard dataset are found under it by file name.
    """
    # An id may be a number in one file and text in the other.
    boxes = {str(annotation.id): annotation.bbox for annotation in instances.annotations}
    sizes = {image.id: (image.width, image.height) for image in instances.images}
    names = {image.id: image.file_name for image in instances.images if image.file_name}
    if data_directory and names and normalize_dataset_name(path.parent.name) not in DEFAULT_PARTITIONS:
        custom_names = {image_id: name for image_id, name in names.items() if not COCO_NAME.fullmatch(name)}
        image_directory = find_image_directory(list(custom_names.values()), path, data_directory)
        custom_paths = {image_id: str(image_directory / name) for image_id, name in custom_names.items()}
    else:
        custom_paths = {}
    splits: dict[str, list[Sentence]] = defaultdict(list)
    with open_annotation_file(path, "a list of refs") as stream:
        refs = (
            msgspec.json.decode(decode_text(stream.read())) if path.suffix == ".json" else unpickle_plain_data(stream)
        )
        for ref_index, ref in enumerate(msgspec.convert(refs, list[_Ref])):
            targets = (
                [target for target in ref.ann_id if target != -1] if isinstance(ref.ann_id, list) else [ref.ann_id]
            )
            image = custom_paths.get(ref.image_id) or resolve_image(ref.image_id)
            box = convert_xywh_to_xyxy(boxes.get(str(targets[0])) if len(targets) == 1 else None)
            origin = f"ref {ref.ref_id}"
            size = sizes.get(ref.image_id, (0, 0))
            target_boxes = encode_target_boxes(
                [convert_xywh_to_xyxy(boxes.get(str(target))) for target in targets if len(targets) > 1]
            )
            splits[ref.split] += [
                Sentence(
                    ref_index, image, sentence.sent or sentence.raw, *box, origin, *size, len(targets), target_boxes
                )
                for sentence in ref.sentences
            ]
    return dict(splits)


class _SimrecEntry(msgspec.Struct):
    iid: int | None = None
    refs: list[str] | None = None
    image_id: int | None = None  # SeqTR's names for `iid` and `refs`
    expressions: list[str] | None = None
    width: int = 0
    height: int = 0
    bbox: list[float] | None = None
    mask_id: int | None = None


def read_simrec(path: Path, resolve_image: Callable[[int], str]) -> dict[str, list[Sentence]]:
    """Read a SimREC or SeqTR JSON file, and return its sentences by split. `resolve_image` maps an id to a path."""
    with open_annotation_file(path, "SimREC annotations") as stream:
        splits = msgspec.json.decode(decode_text(stream.read()), type=dict[str, list[_SimrecEntry]], strict=False)
        return {split: list(_parse_simrec_entries(split, entries, resolve_image)) for split, entries in splits.items()}


def _parse_simrec_entries(
    split: str, entries: list[_SimrecEntry], resolve_image: Callable[[int], str]
) -> Iterator[Sentence]:
    for number, entry in enumerate(entries, 1):
        if entry.image_id is None:
            image_id, texts = entry.iid, entry.refs
        else:
            image_id, texts = entry.image_id, entry.expressions or entry.refs
        if image_id is None or texts is None:
            raise ValueError(f"{split} entry {number} lacks `iid` and `refs`, or `image_id` and `expressions`")
        # A training entry is a whole ref. In other splits it is one sentence, and its mask or box identifies the ref.
        object_key = entry.mask_id if entry.image_id is None else str(entry.bbox)
        ref = number if split.startswith("train") or object_key is None else (image_id, object_key)
        origin = f"{split} entry {number}"
        size = (entry.width, entry.height)
        yield from (
            Sentence(ref, resolve_image(image_id), text, *convert_xywh_to_xyxy(entry.bbox), origin, *size)
            for text in texts
        )


class _TransvgEntry(msgspec.Struct, array_like=True):
    image: str
    mask: str
    box: tuple[float, float, float, float] | None
    text: str


def read_transvg(path: Path, dataset: str, resolve_image: Callable[[int], str]) -> list[Sentence]:
    """Read one split of `dataset` from a TransVG .pth file. `resolve_image` maps an image id to its path."""
    sentences = []
    with open_annotation_file(path, "TransVG annotations") as stream:
        for number, entry in enumerate(msgspec.convert(_load_torch_pickle(stream), list[_TransvgEntry]), 1):
            name_match = (REFERIT_NAME if dataset == "referit" else COCO_NAME).fullmatch(entry.image)
            if name_match is None:
                raise ValueError(f"entry {number} references {entry.image!r}, which is not one of {dataset}'s images")
            box = entry.box if dataset == "referit" and entry.box else convert_xywh_to_xyxy(entry.box)
            ref = (entry.image, entry.mask) if entry.mask else number
            sentences.append(Sentence(ref, resolve_image(int(name_match[1])), entry.text, *box, f"entry {number}"))
    return sentences


def _load_torch_pickle(stream: BinaryIO) -> Any:
    """Load a `torch.save` file that contains no tensors, without the seconds that importing torch takes."""
    if zipfile.is_zipfile(stream):  # Written by torch 1.6 or later.
        with zipfile.ZipFile(stream) as archive:
            pickles = [member for member in archive.infolist() if member.filename.endswith("/data.pkl")]
            if not pickles or pickles[0].file_size > MAX_ANNOTATION_BYTES:
                raise ValueError("its data.pkl is missing or over the size limit")
            with archive.open(pickles[0]) as member:
                return unpickle_plain_data(member)
    stream.seek(0)
    for _ in ("magic number", "protocol", "system"):
        unpickle_plain_data(stream)
    return unpickle_plain_data(stream)
