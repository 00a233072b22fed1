"""Annotation formats that other tools write must all produce the same rows."""

import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import toy
from PIL import Image

import svcr
from svcr import SvcrError
from svcr.cache.checks import require_matching_boxes
from svcr.cache.store import Cache
from svcr.data.annotations import read_splits
from svcr.data.image_inspection import attach_images, inspect_images
from svcr.data.sentences import BOX_COLUMNS
from svcr.data.splits import SplitName

WIDTH, HEIGHT = 640, 480
IMAGE_NAME = "COCO_train2014_000000000007.jpg"
REFS = [([300, 200, 320, 100], ["left cup", 'the boy\'s "café" cup']), ([20, 300, 100, 150], ["a saucer"])]
REFS += [([400, 30, 60, 420], ["tall, green bottle"])]
ROWS = [(text, box) for box, texts in REFS for text in texts]


def convert_to_xyxy(box):
    return [*box[:2], box[0] + box[2], box[1] + box[3]]


def encode_jpeg():
    content = io.BytesIO()
    Image.new("RGB", (WIDTH, HEIGHT)).save(content, "JPEG")
    return content.getvalue()


def build_sentence_frame(columns, convert_box=list, **extra_columns):
    return pd.DataFrame([[IMAGE_NAME, text, *convert_box(box)] for text, box in ROWS], columns=columns.split()).assign(
        **extra_columns
    )


def build_ref_frame(image_cells, text_column, convert_box=list):
    return pd.DataFrame([{**image_cells, text_column: texts, "bbox": convert_box(box)} for box, texts in REFS])


def build_workbook():
    content = io.BytesIO()
    with pd.ExcelWriter(content) as writer:
        pd.DataFrame({"notes": ["none"]}).to_excel(writer, sheet_name="About")
        build_sentence_frame("Image Text x y w h").to_excel(writer, startrow=2)
    return content.getvalue()


def build_region(number, box, texts):
    percents = dict(zip(["x", "y", "width", "height"], np.divide(box, [WIDTH, HEIGHT] * 2) * 100, strict=True))
    common = {"id": str(number), "original_width": WIDTH, "original_height": HEIGHT}
    return [common | {"value": percents}, common | {"value": percents | {"text": texts}}]


def build_refer_files(name=IMAGE_NAME, extra=()):
    refs = [{"ann_id": index, "sentences": [{"sent": text} for text in texts]} for index, (_, texts) in enumerate(REFS)]
    images = [{"id": 7, "file_name": name, "width": WIDTH, "height": HEIGHT}]
    boxes = [{"id": index, "bbox": box} for index, (box, _) in enumerate(REFS)]
    common = {"image_id": 7, "split": "val"}
    records = [common | ref | {"ref_id": index} for index, ref in enumerate([*refs, *extra])]
    return records, {"images": images, "annotations": boxes}


MDETR = {
    "images": [{"id": index, "file_name": IMAGE_NAME, "caption": text} for index, (text, _) in enumerate(ROWS)],
    "annotations": [{"image_id": index, "bbox": box} for index, (_, box) in enumerate(ROWS)],
}
CAPTIONS = {
    "images": [{"id": 7, "file_name": IMAGE_NAME}],
    "annotations": [{"image_id": 7, "caption": text, "bbox": box} for text, box in ROWS],
}
LABEL_STUDIO_RESULTS = [result for index, ref in enumerate(REFS) for result in build_region(index, *ref)]
LABEL_STUDIO = [
    {"data": {"image": f"/data/local-files/?d=photos/{IMAGE_NAME}"}, "annotations": [{"result": LABEL_STUDIO_RESULTS}]}
]
SEQTR = {"val": [{"image_id": 7, "expressions": texts, "bbox": box} for box, texts in REFS]}
EMBEDDED_IMAGE_FRAME = build_ref_frame({"image": {"bytes": encode_jpeg(), "path": None}}, "answer")
LAYOUTS = {  # name -> (split, files)
    "list cells": ("mine/val", {"mine/val.csv": build_ref_frame({"image": IMAGE_NAME}, "text").to_csv()}),
    "bbox": (
        "mine/val",
        {
            "mine/val.jsonl": build_ref_frame({"file_name": IMAGE_NAME}, "sent", convert_to_xyxy).to_json(
                orient="records", lines=True
            )
        },
    ),
    "x_min": (
        "mine/val",
        {"mine/val.csv": build_sentence_frame("filename caption x_min y_min x_max y_max", convert_to_xyxy).to_csv()},
    ),
    "NumPy scalars": (
        "mine/val",
        {"mine/val.csv": build_ref_frame({"image": IMAGE_NAME}, "text", lambda box: list(np.float64(box))).to_csv()},
    ),
    "Pascal VOC columns": (
        "mine/val",
        {"mine/val.csv": build_sentence_frame("image text XMin ymin xmax ymax", convert_to_xyxy).to_csv()},
    ),
    "box width column": ("mine/val", {"mine/val.csv": build_sentence_frame("image phrase x y width height").to_csv()}),
    "image width column": (
        "mine/val",
        {"mine/val.csv": build_sentence_frame("image text x y w h", width=WIDTH, height=HEIGHT).to_csv()},
    ),
    "fractions": (
        "mine/val",
        {
            "mine/val.csv": build_sentence_frame(
                "image text x1 y1 x2 y2", lambda box: np.divide(convert_to_xyxy(box), [WIDTH, HEIGHT] * 2)
            ).to_csv()
        },
    ),
    "JSON array": ("mine/val", {"mine/val.json": build_sentence_frame("image text x y w h").to_json(orient="records")}),
    "Excel": ("mine/val", {"mine/val.xlsx": build_workbook()}),
    "ImageFolder": (
        "mine/val",
        {
            "mine/val/metadata.csv": build_sentence_frame("file_name text x y w h").to_csv(),
            f"mine/val/{IMAGE_NAME}": encode_jpeg(),
        },
    ),
    "shards": (
        "mine/val",
        {
            f"mine/data/validation-0000{index}-of-00002.parquet": shard.to_parquet()
            for index, shard in enumerate([EMBEDDED_IMAGE_FRAME[:1], EMBEDDED_IMAGE_FRAME[1:]])
        },
    ),
    "MDETR": ("refcoco/val", {"mdetr/finetune_refcoco_val.json": MDETR}),
    "COCO captions": ("coco/val", {"annotations/captions_val2014.json": CAPTIONS}),
    "Label Studio": ("mine/val", {"mine/val.json": LABEL_STUDIO}),
    "SeqTR": ("refcoco/val", {"annotations/refcoco-unc/instances.json": SEQTR}),
    "nested dataset directory": (
        "refcoco/val",
        {
            "refcoco/refcoco/refs(unc).p": pickle.dumps(build_refer_files()[0]),
            "refcoco/refcoco/instances.json": build_refer_files()[1],
        },
    ),
    "refer with custom file names": (
        "aerial:unc/val",
        {
            "aerial/refs(unc).p": pickle.dumps(build_refer_files("a.jpg")[0]),
            "aerial/instances.json": build_refer_files("a.jpg")[1],
            "aerial/images/a.jpg": encode_jpeg(),
        },
    ),
}


def write_and_read_split(split, files, **options):
    for name, content in (
        {f"mine/{IMAGE_NAME}": encode_jpeg(), f"images/coco/train2014/{IMAGE_NAME}": encode_jpeg()} | files
    ).items():
        content = json.dumps(content) if isinstance(content, dict | list) else content
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_bytes(content.encode() if isinstance(content, str) else content)
    ((name, annotations),) = read_splits(Path("data"), [SplitName.parse(split)], **options).items()
    return attach_images({name: annotations}, *inspect_images(annotations.table["path"].tolist(), {}), False)[
        name
    ].table


def assert_expected_rows(table):
    assert table["text"].tolist() == [text for text, _ in ROWS]
    np.testing.assert_allclose(table[BOX_COLUMNS], [convert_to_xyxy(box) for _, box in ROWS], atol=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_layouts_give_same_rows(layout):
    assert_expected_rows(write_and_read_split(*LAYOUTS[layout]))


@pytest.mark.parametrize(
    ("convert_box", "option"),
    [
        (lambda box: np.divide(box, [WIDTH, HEIGHT] * 2) * 100, {"box_unit": "percent"}),
        (lambda box: [box[0] + box[2] / 2, box[1] + box[3] / 2, *box[2:]], {"box_format": "cxcywh"}),
    ],
)
def test_non_default_box_encoding_requires_explicit_option(convert_box, option):
    files = {"mine/val.csv": build_sentence_frame("image text x y w h", convert_box).to_csv()}
    ((name, value),) = option.items()
    with pytest.raises(SvcrError, match=f"--{name.replace('_', '-')} {value}"):
        write_and_read_split("mine/val", files)
    assert_expected_rows(write_and_read_split("mine/val", files, **option))
    assert len(write_and_read_split("mine/train", {"mine/train.csv": files["mine/val.csv"]})) == len(
        ROWS
    )  # training needs no boxes


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"mine/val.csv": f'image,text,bbox\n{IMAGE_NAME},cup,"[10, 20, 200, 300]"'}, "(?s)ambiguous.*xyxy.*xywh"),
        (
            {"mine/val.csv": build_sentence_frame("image text x y w h", width=1280, height=960).to_csv()},
            "640 x 480.*1280 x 960",
        ),
        (
            {"mine/val.tsv": f'image\ttext\n{IMAGE_NAME}\t"big cup\n{IMAGE_NAME}\tpot of 5"\n'},
            "row 2 has a stray double quote",
        ),
        ({"mine/val.csv": f'image,question,answer\n{IMAGE_NAME},cup,"[1, 2, 30, 40]"'}, "row 2: its text .* is a box"),
        ({"mine/val-00000-of-00002.parquet": EMBEDDED_IMAGE_FRAME.to_parquet()}, "one of 2 shards"),
        ({"mine/annotations.xml": "<annotations/>", "mine.zip": b""}, r"(?s)annotations\.xml.*mine\.zip"),
    ],
)
def test_ambiguous_or_incomplete_annotations_are_rejected(files, message):
    with pytest.raises(SvcrError, match=message):
        write_and_read_split("mine/val", files)


@pytest.mark.parametrize(
    "cell",
    [
        ("a", "b"),
        "{'a', 'b'}",
        [np.str_("a"), np.str_("b")],
        ["a", None, "b"],
        np.array(["a", "b"]),
        [{"sent": "a"}, {"sent": "b"}],
        '["a", null, "b"]',
    ],
)
def test_list_cell_is_parsed_from_any_representation(cell):
    csv_text = pd.DataFrame({"image": IMAGE_NAME, "text": [str(cell), "(left) the cup (red)"]}).to_csv()
    assert write_and_read_split("mine/val", {"mine/val.csv": csv_text})["text"].tolist() == [
        "a",
        "b",
        "(left) the cup (red)",
    ]


def test_title_row_is_not_parsed_as_header():
    csv_text = "File,Description\nmine,my labels\n" + build_sentence_frame("image text x y w h").to_csv()
    assert_expected_rows(write_and_read_split("mine/val", {"mine/val.csv": csv_text}))


def test_label_studio_images_with_same_file_name_are_distinguished():
    tasks = [
        {"data": {"image": f"/data/local-files/?d={directory}/a.jpg", "text": "cup"}, "annotations": []}
        for directory in "xy"
    ]
    with pytest.raises(SvcrError, match="are both named"):
        write_and_read_split("mine/val", {"mine/val.json": tasks, "mine/a.jpg": encode_jpeg()})
    table = write_and_read_split("mine/val", {"mine/x/a.jpg": encode_jpeg(), "mine/y/a.jpg": encode_jpeg()})
    assert [Path(path).parent.name for path in table["path"]] == ["x", "y"]


def test_list_cell_or_ref_column_groups_sentences():
    assert write_and_read_split(*LAYOUTS["list cells"])["ref"].tolist() == [0, 0, 1, 2]
    files = {"mine/val.csv": build_sentence_frame("image text x y w h", ref=["a", "b", "a", ""]).to_csv()}
    assert write_and_read_split("mine/val", files)["ref"].tolist() == [0, 1, 0, 2]


def test_grefcoco_records_multiple_and_zero_targets():
    extra = [{"ann_id": ids, "sentences": [{"sent": "cups"}]} for ids in ([0, 1], [-1])]
    refs, instances = build_refer_files(extra=extra)
    table = write_and_read_split(
        "grefcoco/val", {"grefcoco/grefs(unc).json": refs, "grefcoco/instances.json": instances}
    )
    assert_expected_rows(table[:-2])
    assert table["targets"].tolist() == [1, 1, 1, 1, 2, 0]
    assert json.loads(table["target_boxes"][4]) == [list(convert_to_xyxy(box)) for box, _ in REFS[:2]]


def test_empty_phrase_in_published_split_is_skipped():
    records = [{"iid": 7, "bbox": box, "refs": [text], "mask_id": 0} for text, box in [*ROWS, ("", ROWS[0][1])]]
    assert_expected_rows(write_and_read_split("refcoco/val", {"anns/refcoco.json": {"val": records}}))


def test_heic_image_is_decoded():
    import pillow_heif

    content = io.BytesIO()
    pillow_heif.from_pillow(Image.new("RGB", (WIDTH, HEIGHT))).save(content)
    files = {
        "mine/val.csv": build_sentence_frame("image text x y w h", image="a.HEIC").to_csv(),
        "mine/a.HEIC": content.getvalue(),
    }
    assert_expected_rows(write_and_read_split("mine/val", files))


def test_evaluate_rejects_in_bounds_boxes_that_match_no_anchor(toy_run):
    def generate_scene(random):
        return {(1, 1): "red", (2, 0): "blue"}, "the red square", (1, 1)

    corners = pd.read_csv(path := toy.write_split(Path("data"), "mine/val", 4, scene=generate_scene))
    corners[["image", "text"]].assign(x=24, y=24, w=12, h=12).to_csv(path)
    toy.extract_features("data", "cache", ["mine/val"])
    with pytest.raises(SvcrError, match=r"Only 0% of the true boxes.*--box-format cxcywh"):
        svcr.evaluate(toy_run, cache="cache")
    for box_format in ("cxcywh", None):  # the cache stores the format
        toy.extract_features("data", "cache", ["mine/val"], box_format=box_format)
        assert svcr.evaluate(toy_run, cache="cache")[0].ceiling == 100

    shutil.copytree("data", "other")  # the stored format does not apply to a different table
    corners[["image", "text"]].assign(x=18, y=18, w=12, h=12).to_csv("other/mine/val.csv")
    toy.extract_features("other", "cache", ["mine/val"])
    assert svcr.evaluate(toy_run, cache="cache")[0].ceiling == 100
    toy.extract_features("other", "cache", ["mine/val"], box_unit="thousandth")
    with pytest.raises(SvcrError, match="--box-unit pixel"):
        svcr.evaluate(toy_run, cache="cache")


def test_error_suggests_closest_of_equally_matching_encodings(shared):
    data, weights = shared / "inputs/centre-boxes/data", str(shared / "weights/yolov5n.pt")
    cache = Cache(svcr.extract_features("mine/val", data=data, detector=weights, experts=[]).cache)
    with pytest.raises(SvcrError, match="--box-format cxcywh --box-unit pixel"):
        require_matching_boxes(cache.list_detectors()[0], [cache.read_split("mine/val")])
