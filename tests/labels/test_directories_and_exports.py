import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import toy
import transformers
import yaml
from PIL import ExifTags, Image, ImageDraw
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import svcr
from svcr.data.sentences import BOX_COLUMNS
from svcr.data.tables import read_table
from svcr.evaluation.grec import compute_grec_scores
from svcr.extract.masks import Segmenter
from svcr.labels.yolo import convert_mask_to_polygon

MODELS = toy.SquareDetector(), toy.CentreColourExpert()
RED_PHRASE, BLUE_PHRASE = "the red square", "the blue square"
SQUARES = {(0, 0): "red", (3, 1): "red", (2, 3): "blue"}


@pytest.fixture
def photos():
    """Twelve images of two red squares and a blue one, some in a subdirectory with the same file names."""
    for number in range(12):
        directory = Path("photos" if number < 6 else "photos/more")
        suffix = "PNG" if number % 2 else "png"
        path = directory / f"{number % 6}.v1.{suffix}"
        path.parent.mkdir(exist_ok=True)
        toy.render_scene(SQUARES, np.random.default_rng(number)).save(path)
    Path("photos/notes.txt").write_text("not an image")
    Path("photos/._0.png").write_text("macOS metadata")
    return Path("photos")


@pytest.fixture
def label(toy_run, photos):
    """A function that labels `photos`, or a given `table`, with the toy run."""

    def run_label(out="labels.jsonl", **options):
        source = {} if "table" in options else {"images": photos, "texts": [RED_PHRASE, BLUE_PHRASE]}
        return svcr.label(toy_run, out=out, models=MODELS, **source | options)

    return run_label


@pytest.fixture(scope="module")
def seeded_sam(tmp_path_factory):
    """The directory of a small SAM with seeded random weights."""
    vision_config = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "mlp_dim": 32,
        "image_size": 128,
    }
    config = transformers.SamConfig(vision_config=vision_config, prompt_encoder_config={"image_size": 128})
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("sam")
    transformers.SamModel(config).save_pretrained(directory)
    return str(directory)


def record_calls(monkeypatch, cls, method_name):
    """Patch a method, and return a list that gains one entry for each call."""
    calls = []
    method = getattr(cls, method_name)

    def record_call(*arguments):
        calls.append(method_name)
        return method(*arguments)

    monkeypatch.setattr(cls, method_name, record_call)
    return calls


def test_label_extracts_each_image_only_once(label, photos, monkeypatch):
    detector_calls = record_calls(monkeypatch, toy.SquareDetector, "prepare")
    assert label().written == 24 and len(detector_calls) == 12
    assert label("again.csv", texts="a blue one", min_score=0.1).pictures == 12
    toy.render_scene(SQUARES, np.random.default_rng(99)).save(photos / "new.png")
    assert label("more.csv").pictures == 13 and len(detector_calls) == 13
    assert svcr.cache_info("svcr-label-cache").splits == []


def test_labels_are_independent_of_workers_and_block_size(label, monkeypatch):
    label("local.jsonl")
    monkeypatch.setattr("svcr.inference.cached.IMAGE_BLOCK_SIZE", 5)
    label("worker.jsonl", cache="other", workers=1)
    expected, actual = (pd.read_json(f"{name}.jsonl", lines=True) for name in ("local", "worker"))
    pd.testing.assert_frame_equal(expected, actual, atol=2e-4)


def test_all_labels_each_instance_once_and_matches_predictor(label, toy_run):
    assert label(all=True).written == 36
    labels = pd.read_json("labels.jsonl", lines=True)
    predictor = svcr.Predictor(toy_run, models=MODELS)
    predictions = predictor.predict(labels["image"].unique().tolist(), [RED_PHRASE, BLUE_PHRASE], all=True)
    columns = ["image", "text", *BOX_COLUMNS, "label"]
    assert predictions[columns].to_numpy().tolist() == labels[columns].to_numpy().tolist()
    assert set(labels[BOX_COLUMNS].itertuples(index=False, name=None)) == set(map(toy.get_cell_box, SQUARES))
    assert (labels["text"] == "the " + labels["label"] + " square").all()


def test_label_omits_absent_objects_and_gives_each_box_one_class(photos, get_seeded_vlm, monkeypatch):
    options = {"images": photos, "texts": ["cat", "dog"], "detector": MODELS[0], "vlm": get_seeded_vlm(), "crops": 3}
    svcr.label("zero-shot", out="unfiltered.jsonl", min_present=0, **options)
    present = pd.read_json("unfiltered.jsonl", lines=True)["present"]
    summary = svcr.label("zero-shot", out="filtered.jsonl", min_present=present.median(), **options)
    assert 0 < summary.absent == (present < present.median()).sum() == 24 - summary.written

    monkeypatch.setattr("svcr.inference.spec.ZERO_SHOT_PRESENT_THRESHOLD", -99)
    svcr.label("zero-shot", out="all.jsonl", all=True, **options)
    labels = pd.read_json("all.jsonl", lines=True)
    assert len(labels) >= 12 and not labels.duplicated(["image", *BOX_COLUMNS]).any()


@pytest.mark.parametrize("source", ["csv", "xlsx", "parquet", "frame", "split"])
def test_label_preserves_extra_columns_but_not_input_boxes(label, toy_run, photos, source):
    table = pd.DataFrame({"Image": ["photos/0.v1.png", "photos/1.v1.PNG"], "caption": [BLUE_PHRASE, RED_PHRASE]})
    table = table.assign(sku=["007", "=1+1"], label=["tile", "brick"], ref=[5, 5], xmin=1, ymin=2, xmax=30, ymax=40)
    if source == "split":
        Path("data/mine").mkdir(parents=True)
        table.assign(Image="../../" + table["Image"]).to_csv("data/mine/train.csv", index=False)
        toy.extract_features(Path("data"), "cache", "mine/train")
        svcr.label(toy_run, cache="cache", out="labels.jsonl")
        assert b"brick" not in b"".join(file.read_bytes() for file in Path("cache/splits").iterdir())
    elif source == "frame":
        label(table=table)
    else:
        table["sku"] = ["007", "8"]
        getattr(table, f"to_{source.replace('xlsx', 'excel')}")(f"table.{source}", index=False)
        label(table=f"table.{source}")
    first = json.loads(Path("labels.jsonl").read_text().splitlines()[0])
    assert (first["sku"], first["input_label"], first["label"], first["x1"]) == ("007", "tile", "blue", 34)
    assert not {"ref", "xmin", "caption", "Image"} & set(first)


def test_csv_escapes_formulas_and_round_trips_text(label):
    table = pd.DataFrame({"image": "photos/0.v1.png", "text": ["=the blue square", "-5 red"], "@note": ["+x", "é"]})
    label("labels.csv", table=table)
    saved = pd.read_csv("labels.csv")
    assert saved[["text", "'@note"]].to_numpy().tolist() == [["'=the blue square", "'+x"], ["'-5 red", "é"]]
    assert read_table(Path("labels.csv")).table["text"].tolist() == table["text"].tolist()


def test_coco_export_loads_in_pycocotools_and_supervision(label, seeded_sam):
    import supervision

    label("labels.json", all=True, class_column="label", mask_model=seeded_sam)
    coco = COCO("labels.json")
    categories = coco.loadCats(coco.getCatIds())
    counts = {category["name"]: len(coco.getAnnIds(catIds=category["id"])) for category in categories}
    assert counts == {"red": 24, "blue": 12}
    assert all(coco.annToMask(annotation).sum() == annotation["area"] for annotation in coco.anns.values())
    dataset = supervision.DetectionDataset.from_coco("photos", "labels.json", force_masks=True)
    _, image, detections = dataset[0]
    assert len(dataset) == 12 and detections.mask.shape == (3, *image.shape[:2])
    classes_by_box = {
        tuple(box): dataset.classes[class_id]
        for box, class_id in zip(detections.xyxy.tolist(), detections.class_id, strict=True)
    }
    assert classes_by_box == {toy.get_cell_box(cell): colour for cell, colour in SQUARES.items()}


def test_masks_encode_each_image_once_and_are_cached(label, seeded_sam, monkeypatch):
    encoder_calls = record_calls(monkeypatch, Segmenter, "encode_image")
    label("first.jsonl", mask_model=seeded_sam)
    label("second.jsonl", mask_model=seeded_sam, texts=BLUE_PHRASE)
    first, second = (pd.read_json(f"{name}.jsonl", lines=True) for name in ("first", "second"))
    assert len(encoder_calls) == 12 and first["mask"][1::2].tolist() == second["mask"].tolist()


def test_predictor_segments_disc_and_draws_mask(toy_run):
    scene = toy.render_scene({}, np.random.default_rng(0)).resize((96, 64))
    ImageDraw.Draw(scene).ellipse((66, 18, 77, 29), toy.COLOURS["red"])
    image = svcr.Predictor(toy_run, models=MODELS, masks=True).embed(scene)
    answer = image.find(RED_PHRASE)
    mask = coco_mask.decode(answer.mask) > 0
    disc = np.array(scene)[..., 0] > 100
    assert (mask & disc).sum() / (mask | disc).sum() > 0.8
    assert image.draw([answer]).getpixel((72, 24)) != scene.getpixel((72, 24))


def test_polygon_preserves_mask_components_and_holes():
    import cv2

    mask = np.zeros((200, 300), np.uint8, order="F")
    mask[20:180, 10:150] = 1
    mask[70:130, 50:110] = 0  # a hole
    mask[50:150, 200:290] = 1  # a second component
    polygon = convert_mask_to_polygon(coco_mask.encode(mask))
    filled = cv2.fillPoly(np.zeros(mask.shape, np.uint8), [polygon.astype(np.int32)], 1)
    assert (filled != mask).sum() < 0.01 * mask.sum()


TRAINING_SCRIPT = """
import sys
from svcr.extract.detectors.ultralytics_yolos import import_ultralytics
import_ultralytics()
import ultralytics.data.utils
ultralytics.data.utils.check_font = lambda font: None  # prevents a font download
for architecture, data in zip(sys.argv[1::2], sys.argv[2::2]):
    model = ultralytics.YOLO(architecture)
    model.train(data=data, epochs=1, imgsz=64, batch=4, workers=0, plots=False, amp=False, device="cpu", project="yolo")
    labels = model.trainer.train_loader.dataset.labels + model.trainer.test_loader.dataset.labels
    box_count = sum(len(label["cls"]) for label in labels)
    polygon_count = sum(len(label["segments"]) for label in labels)
    print("LOADED", box_count, polygon_count, model.names)
"""


def test_ultralytics_trains_on_boxes_and_on_polygons(label, photos, seeded_sam, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright = toy.render_scene(SQUARES, np.random.default_rng(50))
    upright.transpose(Image.Transpose.ROTATE_90).save(photos / "phone.png", exif=exif)
    label("boxes", format="yolo", all=True)
    label("polygons", format="yolo", all=True, mask_model=seeded_sam)
    shutil.rmtree(photos)

    assert yaml.safe_load(Path("boxes/data.yaml").read_text())["names"] == {0: RED_PHRASE, 1: BLUE_PHRASE}
    (label_file,) = Path("boxes").glob("labels/*/phone-*")
    (image_copy,) = Path("boxes").glob("images/*/phone-*")
    assert "1 0.625000 0.875000 0.187500 0.187500" in label_file.read_text()
    assert Image.open(image_copy).getpixel((40, 56))[2] > 200
    arguments = ["yolo11n.yaml", tmp_path / "boxes/data.yaml", "yolo11n-seg.yaml", tmp_path / "polygons/data.yaml"]
    result = subprocess.run([sys.executable, "-c", TRAINING_SCRIPT, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert f"LOADED 39 0 { {0: RED_PHRASE, 1: BLUE_PHRASE} }" in result.stdout and "LOADED 39 39" in result.stdout


def test_predict_accepts_multiple_images(toy_run, photos, command):
    Path("toys.py").write_text("import toy\ndetector, expert = toy.SquareDetector(), toy.CentreColourExpert()")
    images = ["photos/0.v1.png", "photos/1.v1.PNG"]
    result = command(
        "predict", toy_run.folder, *images, RED_PHRASE, BLUE_PHRASE, "--plugin=toys.py", "--json", "--draw=drawn"
    )
    assert [(answer["image"], answer["text"]) for answer in json.loads(result.stdout)] == [
        (image, text) for image in images for text in (RED_PHRASE, BLUE_PHRASE)
    ]
    assert sorted(path.name for path in Path("drawn").iterdir()) == ["0.v1.png", "1.v1.png"]


def test_grec_scores_match_known_values():
    left, right, distant = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60]
    box_pairs = [  # predicted boxes, true boxes
        ([right, left], [left, right]),
        ([left], [left, right]),
        ([left, left], [left]),
        ([], [left]),
        ([], []),
        ([distant], []),
        ([distant], []),
        ([left], [left]),
    ]
    assert compute_grec_scores(box_pairs) == pytest.approx({"precision_at_f1": 37.5, "n_acc": 100 / 3, "t_acc": 80})


def test_eval_scores_sentences_with_multiple_or_no_targets(toy_run, photos, command):
    boxes = [{"id": index, "bbox": [*toy.get_cell_box(cell)[:2], 12, 12]} for index, cell in enumerate(SQUARES)]
    refs = [
        {"ref_id": index, "image_id": 1, "split": "val", "ann_id": box_ids, "sentences": [{"sent": text}]}
        for index, (box_ids, text) in enumerate([([0, 1], RED_PHRASE), ([2], BLUE_PHRASE), ([-1], "the green square")])
    ]
    Path("data/several").mkdir(parents=True)
    Path("data/several/grefs(unc).json").write_text(json.dumps(refs))
    images = [{"id": 1, "file_name": str((photos / "0.v1.png").resolve())}]
    Path("data/several/instances.json").write_text(json.dumps({"images": images, "annotations": boxes}))
    toy.extract_features(Path("data"), "cache", "several/val")
    (result,) = svcr.evaluate(toy_run, cache="cache", out="eval")
    assert result.generalised == pytest.approx({"precision_at_f1": 200 / 3, "n_acc": 0, "t_acc": 100})
    assert "N-acc" in command("eval", toy_run.folder, "--cache=cache", "--out=eval").stdout


def test_relabelling_deduplicates_phrases_and_keeps_only_user_boxes(label, train):
    label("first.csv", all=True)
    assert label("second.csv", table="first.csv", all=True).written == 36
    table = pd.read_csv("first.csv")
    table.loc[2, ["x1", "score"]] = 30, None
    table.to_csv("first.csv", index=False)
    summary = svcr.label(train(use_boxes=True), table="first.csv", out="third.csv", models=MODELS)
    assert summary.given == 1 and pd.read_csv("third.csv")["x1"][2] == 30


def test_directory_scan_handles_symlinks_non_utf8_names_and_yolo_output(label, photos):
    Path("elsewhere").mkdir()
    toy.render_scene(SQUARES, np.random.default_rng(77)).save("elsewhere/far.png")
    (photos / "link").symlink_to(Path("elsewhere").resolve())
    (photos / "loop").symlink_to(photos.resolve())
    assert label(photos / "set", format="yolo").pictures == 13
    shutil.copyfile("elsewhere/far.png", b"photos/caf\xe9.png")
    with pytest.raises(svcr.SvcrError, match=r"(?s)not UTF-8.*caf"):
        label()
    summary = label(skip_bad_images=True)
    assert (summary.pictures, summary.bad_image) == (13, 2)


@pytest.mark.parametrize(
    ("edit_table", "message"),
    [
        (lambda table: table.assign(score="73%"), "row 2: its score is not a number"),
        (lambda table: table.assign(**dict.fromkeys(BOX_COLUMNS)), "has no boxes"),
        (lambda table: table.rename(columns=dict(zip(BOX_COLUMNS, "xywh", strict=True))), "has no boxes"),
    ],
)
def test_report_rejects_labels_with_invalid_scores_or_boxes(label, edit_table, message):
    label("labels.csv")
    edit_table(pd.read_csv("labels.csv")).to_csv("labels.csv", index=False)
    with pytest.raises(svcr.SvcrError, match=message):
        svcr.write_report("labels.csv")
