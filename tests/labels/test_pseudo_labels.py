import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import toy
from click.testing import CliRunner
from PIL import ExifTags, Image

import svcr
from svcr.cli import main
from svcr.data.annotations import read_splits
from svcr.data.sentences import BOX_COLUMNS
from svcr.data.splits import SplitName
from svcr.data.tables import read_table
from svcr.evaluation.result import PREDICTED_BOX_COLUMNS
from svcr.labels.formats import ENCODERS


def label_table(run, table, out="labels.jsonl", **options):
    return svcr.label(run, table=table, out=out, models=[toy.SquareDetector(), toy.CentreColourExpert()], **options)


def read_split_table(data_directory, name):
    (table,) = (split.table for split in read_splits(Path(data_directory), [SplitName.parse(name)]).values())
    return table


def build_labels(paths, split):
    row = {"width": 64, "height": 48, "x1": 10.5, "y1": 4.0, "x2": 30.0, "y2": 44.25, "score": 0.75}
    return pd.DataFrame(
        {"split": split, "path": str(path), "text": f"café {number}"} | row for number, path in enumerate(paths)
    )


@pytest.fixture
def table_path(tmp_path):
    """A table of six images that no cache holds, with no boxes."""
    path = toy.write_split(tmp_path, "mine/phrases", 6, seed=7)
    pd.read_csv(path)[["image", "text"]].to_csv(path, index=False)
    return path


def test_labels_match_evaluation_and_load_as_table(toy_run, tmp_path):
    (evaluation,) = svcr.evaluate(toy_run, "toy/val", out=tmp_path / "eval")
    assert svcr.label(toy_run, "toy/val", out="labels.jsonl").written == 40
    table = read_table(Path("labels.jsonl")).table
    expected = evaluation.predictions
    assert table[["path", "text"]].to_numpy().tolist() == expected[["path", "text"]].to_numpy().tolist()
    np.testing.assert_allclose(table[BOX_COLUMNS], expected[PREDICTED_BOX_COLUMNS], atol=0.005)
    np.testing.assert_allclose(pd.read_json("labels.jsonl", lines=True)["score"], expected["score"], atol=1e-4)


def test_table_and_cached_split_give_same_labels(toy_run, toy_data):
    svcr.label(toy_run, "toy/val", out="cached.jsonl")
    label_table(toy_run, toy_data / "toy/val.csv", "direct.jsonl")
    cached, direct = (pd.read_json(name, lines=True).drop(columns="split") for name in ("cached.jsonl", "direct.jsonl"))
    pd.testing.assert_frame_equal(cached, direct, atol=1e-3)


def test_labels_are_independent_of_true_boxes(toy_run, table_path, tmp_path):
    outputs = []
    for name, box in [("none", {}), ("some", {"x1": 3, "y1": 5, "x2": 61, "y2": 59})]:
        pd.read_csv(table_path).assign(**box).to_csv(table_path, index=False)
        toy.extract_features(tmp_path, tmp_path / name, ["mine/phrases"])
        svcr.label(toy_run, "mine/phrases", cache=name, out=f"{name}-split.jsonl")
        label_table(toy_run, table_path, f"{name}-table.jsonl")
        outputs.append([Path(f"{name}-{source}.jsonl").read_text() for source in ("split", "table")])
    assert outputs[0] == outputs[1]


def test_label_lists_all_bad_images_and_counts_omissions_by_reason(toy_run, table_path):
    missing, corrupt, empty, *_ = (table_path.parent / image for image in pd.read_csv(table_path)["image"])
    missing.unlink()
    corrupt.write_text("not an image")
    Image.new("RGB", (64, 64)).save(empty)
    with pytest.raises(svcr.SvcrError, match=rf"(?s){missing.name}.*{corrupt.name}.*--skip-bad-images"):
        label_table(toy_run, table_path)

    label_table(toy_run, table_path, "all.jsonl", skip_bad_images=True)
    max_score = max(json.loads(line)["score"] for line in Path("all.jsonl").read_text().splitlines())
    summary = label_table(toy_run, table_path, skip_bad_images=True, min_score=max_score)
    assert (summary.written, summary.bad_image, summary.no_box, summary.low_score) == (1, 2, 1, 2)
    assert len(read_table(Path("labels.jsonl")).table) == 1
    assert "Left out 2 phrases whose image can't be used" in str(summary)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "labels.txt"}, "--format"),
        ({"format": "voc"}, "--format"),
        ({"format": "csv", "masks": True}, "cannot store masks"),
        ({"texts": "a mug"}, "require each other"),
        ({"class_column": "kind", "format": "coco"}, "no column 'kind'"),
        ({"class_column": "label"}, "has no classes"),
        ({"min_present": 0.9}, "Omit --min-present"),
        ({"crops": 3}, "--crops is for zero-shot"),
        ({"splits": ["toy/val"], "table": "phrases.csv"}, "Give one of them"),
        ({"splits": ["toy/test"]}, "svcr extract --split toy/test"),
        ({"min_score": 1.0}, "Lower --min-score"),
    ],
)
def test_invalid_options_raise_and_write_no_files(toy_run, tmp_path, options, message):
    with pytest.raises(svcr.SvcrError, match=message):
        svcr.label(toy_run, **{"out": "labels.jsonl"} | options)
    assert not list(tmp_path.iterdir())


def test_label_does_not_overwrite_existing_file(toy_run, table_path):
    original_content = table_path.read_bytes()
    with pytest.raises(svcr.SvcrError, match="already exists"):
        label_table(toy_run, table_path, table_path, format="jsonl")
    assert table_path.read_bytes() == original_content


def test_label_command_exports_training_splits_as_coco(toy_run):
    result = CliRunner().invoke(main, ["label", str(toy_run.folder), "--out", "labels.json"])
    assert "Wrote 160 model-labelled boxes on 160 images to labels.json (coco)." in result.stdout
    content = json.loads(Path("labels.json").read_text())
    images = {image["id"]: image for image in content["images"]}
    for annotation in content["annotations"]:
        assert Path(content["info"]["image_folder"], images[annotation["image_id"]]["file_name"]).is_file()
        assert (annotation["bbox"][2:], annotation["area"]) == ([12, 12], 144)
    assert len(images) == len(content["annotations"]) == 160


@pytest.mark.parametrize(
    ("split", "image", "format_name", "file"),
    [
        ("refcoco/train", "train2014/COCO_train2014_000000000072.jpg", "simrec", "anns/refcoco.json"),
        ("refcoco/val", "train2017/000000000072.jpg", "simrec", "anns/refcoco.json"),
        ("referit/val", "referit/images/72.jpg", "simrec", "anns/referit.json"),
        ("refcoco/train", "train2017/000000000072.jpg", "transvg", "unc/unc_train.pth"),
        ("referit/val", "referit/images/72.jpg", "transvg", "referit/referit_val.pth"),
    ],
)
def test_standard_dataset_exports_round_trip(tmp_path, split, image, format_name, file):
    for path in (image, file):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    labels = build_labels([tmp_path / image] * 2, split)
    (tmp_path / file).write_bytes(ENCODERS[format_name](labels))
    table = read_split_table(tmp_path, split)
    columns = ["path", "text", *BOX_COLUMNS]
    assert table[columns].to_numpy().tolist() == labels[columns].to_numpy().tolist()
    assert table["ref"].tolist() == [0, 1]


def test_simrec_entries_have_published_fields(shared, tmp_path):
    shutil.copytree(shared / "formats/simrec", tmp_path / "anns")
    labels = read_split_table(tmp_path, "refcoco/val").assign(split="refcoco/val", score=1.0).round(2)
    published = json.loads((tmp_path / "anns/refcoco.json").read_text())["val"]
    for actual, expected in zip(json.loads(ENCODERS["simrec"](labels))["val"], published, strict=True):
        assert actual.keys() >= expected.keys()
        assert (actual["iid"], actual["refs"]) == (expected["iid"], expected["refs"])
        assert actual["bbox"] == pytest.approx(expected["bbox"])


def test_simrec_gives_custom_images_negative_ids(tmp_path):
    paths = [tmp_path / "72.jpg", tmp_path / "000000000073.jpg"]
    entries = json.loads(ENCODERS["simrec"](build_labels(paths, "mine/train")))["train"]
    assert [(entry["iid"], entry["url"]) for entry in entries] == [(-1, str(paths[0])), (-2, str(paths[1]))]


def test_coco_export_preserves_coco_image_ids():
    labels = build_labels(["/data/train2014/COCO_train2014_000000000072.jpg"] * 2, "refcoco/train")
    assert json.loads(ENCODERS["coco"](labels.assign(**{"class": "cup"}), ["cup"]))["images"] == [
        {"id": 72, "file_name": "COCO_train2014_000000000072.jpg", "width": 64, "height": 48}
    ]


def test_transvg_export_loads_with_torch_and_has_absolute_image_paths(toy_run):
    svcr.label(toy_run, "toy/val", out="labels.pth")
    entries = torch.load("labels.pth", weights_only=True)
    assert len(entries) == 40
    for image, _, box, sentence, _ in entries:
        assert Path("any/image/directory", image).is_file()
        assert box[2:] == [12, 12]
        assert sentence.endswith("square")


def test_transvg_rejects_images_with_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (48, 64)).save(tmp_path / "phone.jpg", exif=exif)
    with pytest.raises(svcr.SvcrError, match=r"(?s)EXIF.*phone\.jpg"):
        ENCODERS["transvg"](build_labels([tmp_path / "phone.jpg"], "mine/train"))


@pytest.mark.parametrize("format_name", ["simrec", "transvg"])
def test_export_rejects_mixed_referit_and_coco_images(format_name):
    coco = build_labels(["/data/COCO_train2014_000000000072.jpg"], "refcoco/train")
    with pytest.raises(svcr.SvcrError, match="separate file"):
        ENCODERS[format_name](pd.concat([coco, build_labels(["/data/72.jpg"], "referit/train")]))
