import os
from pathlib import Path

import pytest
from PIL import Image

from svcr.data.image_inspection import attach_images, hash_image, inspect_images
from svcr.data.sentences import Annotations, Sentence, build_sentence_table
from svcr.errors import SvcrError


@pytest.fixture(autouse=True)
def image_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (60, 40), "red").save("good.bmp")
    Image.new("RGB", (30, 20)).save("shrunk.jpg")
    Path("broken.jpg").write_bytes(b"<html>")


def build_annotations(*paths, box=(1, 2, 30, 19)):
    table = build_sentence_table(
        Sentence(index, path, "cup", *box, f"row {index + 2}", 60, 40) for index, path in enumerate(paths)
    )
    return Annotations(table, "unc")


def inspect_and_attach(skip_bad_images=False, **splits):
    paths = [path for split in splits.values() for path in split.table["path"]]
    return attach_images(splits, *inspect_images(paths, {}), skip_bad_images)


def test_inspect_images_rereads_only_modified_files():
    inspected = inspect_images(["good.bmp"], {})[0]["good.bmp"]
    assert inspected[:3] == (hash_image(Path("good.bmp").read_bytes()), 60, 40)
    known = {"good.bmp": inspected._replace(digest="cached")}
    assert inspect_images(["good.bmp"], known) == (known, {})

    original_stat = Path("good.bmp").stat()
    while Path("good.bmp").stat().st_ctime_ns == original_stat.st_ctime_ns:  # file timestamps have coarse resolution
        Image.new("RGB", (60, 40), "blue").save("good.bmp")
        os.utime("good.bmp", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert inspect_images(["good.bmp"], known)[0]["good.bmp"].digest == hash_image(Path("good.bmp").read_bytes())


def test_errors_of_all_splits_are_raised_together():
    with pytest.raises(SvcrError) as error:
        inspect_and_attach(
            train=build_annotations("good.bmp", "absent.jpg", "broken.jpg"),
            val=build_annotations("shrunk.jpg", "good.bmp", box=(1, 2, 90, 30)),
        )
    error.match(r"absent\.jpg: no such file")
    error.match(r"broken\.jpg: it is not in a known image format")
    error.match(r"shrunk\.jpg: it is 30 x 20, but its annotations say 60 x 40")
    error.match("--skip-bad-images")
    error.match(r"(?s)val: .*row 3: the box \(1, 2, 90, 30\) is outside its 60 x 40 image")


def test_skip_bad_images_counts_dropped_sentences():
    splits = inspect_and_attach(
        True, train=build_annotations("absent.jpg", "shrunk.jpg", "good.bmp"), val=build_annotations("good.bmp")
    )
    assert (splits["train"].partition, splits["train"].left_out) == ("unc", 2)
    assert splits["val"].left_out == 0
    assert splits["train"].table.loc[0, ["ref", "image"]].tolist() == [0, hash_image(Path("good.bmp").read_bytes())]


def test_skip_bad_images_rejects_empty_split():
    with pytest.raises(SvcrError, match="No rows of val would remain"):
        inspect_and_attach(True, val=build_annotations("absent.jpg"))


def test_box_within_tolerance_is_kept_and_invalid_optional_box_is_dropped():
    without_required_boxes = build_annotations("good.bmp", box=(1, 2, 500, 500))
    without_required_boxes.needs_boxes = False
    splits = inspect_and_attach(val=build_annotations("good.bmp", box=(-1, 0, 61.5, 40)), train=without_required_boxes)
    assert splits["val"].table["x2"][0] == 61.5 and splits["train"].table["x2"].isna().all()
