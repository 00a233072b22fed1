import json
import os
import pickle
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from svcr.data import annotations
from svcr.data.annotations import read_splits
from svcr.data.sentences import BOX_COLUMNS
from svcr.data.splits import SplitName
from svcr.errors import SvcrError

# (image, split, box, sentences). The first two share an image and a box, yet are two refs.
REFS = [
    (7, "val", [10, 20, 30.5, 40], ["left cup", "the café cup"]),
    (7, "val", [10, 20, 30.5, 40], ["saucer"]),
    (9, "train", [1, 2, 3, 4], ["dog", "brown dog"]),
]
COMMON_COLUMNS = ["ref", "path", "text", *BOX_COLUMNS]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())


def write_original(data_directory, refs=REFS, dataset="refcoco", partition="unc"):
    records = [
        {
            "ref_id": index,
            "ann_id": index,
            "image_id": image,
            "split": split,
            "sentences": [{"sent": sentence} for sentence in sentences],
        }
        for index, (image, split, _, sentences) in enumerate(refs)
    ]
    write_file(data_directory / dataset / f"refs({partition}).p", pickle.dumps(records, protocol=0))
    images = [{"id": image, "width": 64, "height": 80} for image, *_ in refs]
    boxes = [{"id": index, "bbox": ref[2]} for index, ref in enumerate(refs) if ref[2]]
    write_file(data_directory / dataset / "instances.json", {"images": images, "annotations": boxes})


def write_simrec(data_directory, dataset="refcoco"):
    splits = {"train": [], "val": []}
    for index, (image, split, box, sentences) in enumerate(REFS):
        for texts in [sentences] if split == "train" else [[sentence] for sentence in sentences]:
            splits[split].append({"iid": image, "bbox": box, "cat_id": 0, "refs": texts, "mask_id": index})
    write_file(data_directory / "anns" / f"{dataset}.json", splits)


def write_transvg(data_directory, directory_name="unc"):
    (data_directory / directory_name).mkdir()
    for file_split in ("train", "val"):
        entries = [
            (f"COCO_train2014_{image:012d}.jpg", f"{index}.pth", box, sentence, [])
            for index, (image, split, box, sentences) in enumerate(REFS)
            for sentence in sentences
            if split == file_split
        ]
        with zipfile.ZipFile(data_directory / directory_name / f"{directory_name}_{file_split}.pth", "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps(entries, protocol=2))


def read_annotations(data_directory, split_name):
    name = SplitName.parse(split_name)
    return read_splits(data_directory, [name])[name]


def read_split_table(data_directory, split_name):
    return read_annotations(data_directory, split_name).table


def test_original_format_gives_one_row_per_sentence(tmp_path):
    write_original(tmp_path)
    table = read_split_table(tmp_path, "refcoco/val")
    path = str(tmp_path / "images/train2014/COCO_train2014_000000000007.jpg")
    assert table.iloc[1].tolist() == [0, path, "the café cup", 10, 20, 40.5, 60, 64, 80, "ref 0"]
    assert table["ref"].tolist() == [0, 0, 1]
    assert read_annotations(tmp_path, "refcoco/val").partition == "unc"


@pytest.mark.parametrize("split", ["refcoco/train", "refcoco/val"])
@pytest.mark.parametrize(("write_other", "partition"), [(write_simrec, "unrecorded"), (write_transvg, "unc")])
def test_simrec_and_transvg_match_original_format(tmp_path, split, write_other, partition):
    write_other(tmp_path)
    other = read_annotations(tmp_path, split)
    write_original(tmp_path)
    pd.testing.assert_frame_equal(other.table[COMMON_COLUMNS], read_split_table(tmp_path, split)[COMMON_COLUMNS])
    assert other.partition == partition


def test_instances_file_is_parsed_once_for_all_partitions(tmp_path, monkeypatch):
    write_original(tmp_path, dataset="refcocog", partition="umd")
    write_original(tmp_path, REFS[:1], dataset="refcocog", partition="google")
    parsed_paths = []
    read_instances = annotations.read_instances
    monkeypatch.setattr(annotations, "read_instances", lambda path: parsed_paths.append(path) or read_instances(path))
    tables = read_splits(tmp_path, [SplitName.parse("refcocog/val"), SplitName.parse("refcocog:google/val")])
    assert [(len(split.table), split.partition) for split in tables.values()] == [
        (3, "umd"),
        (2, "google"),
    ]
    assert len(parsed_paths) == 1


def test_splits_of_one_dataset_can_use_different_formats(tmp_path):
    write_original(tmp_path, REFS[:2])
    write_simrec(tmp_path)
    write_file(tmp_path / "refcoco/mine.csv", b"image,text\na.jpg,cat\n")
    partitions = [read_annotations(tmp_path, f"refcoco/{split}").partition for split in ("val", "train", "mine")]
    assert partitions == ["unc", "unrecorded", ""]


def test_simrec_is_not_used_for_non_default_partition(tmp_path):
    write_simrec(tmp_path, "refcocog")
    with pytest.raises(SvcrError, match="has no refcocog:google/val"):
        read_split_table(tmp_path, "refcocog:google/val")


@pytest.mark.parametrize("box", [None, [500, 500, -3, 4]])
def test_training_rows_do_not_depend_on_boxes(tmp_path, box):
    write_original(tmp_path, [(9, "train", box, ["dog", "brown dog"]), (9, "train", box, ["cat"])])
    assert read_split_table(tmp_path, "refcoco/train")["ref"].tolist() == [0, 0, 1]


def test_instances_accept_numbers_as_strings(tmp_path):
    write_original(tmp_path, REFS[:1])
    instances = {"images": [], "annotations": [{"id": "0", "bbox": ["1", "2", "3", "4"]}]}
    write_file(tmp_path / "refcoco/instances.json", instances)
    assert read_split_table(tmp_path, "refcoco/val").loc[0, BOX_COLUMNS].tolist() == [1, 2, 4, 6]


def test_invalid_box_error_names_its_ref(tmp_path):
    write_original(tmp_path, [(7, "val", [0.1, 0.1, 0.5, 0.5], ["cup"]), (7, "val", [5, 5, 9, 9], [" "])])
    with pytest.raises(SvcrError, match=r"ref 0: .*normalised"):
        read_split_table(tmp_path, "refcoco/val")


@pytest.mark.parametrize(
    ("dataset", "image"),
    [
        ("refcoco", "train2014/COCO_train2014_000000000007.jpg"),
        ("refcoco", "images/mscoco/images/train2014/COCO_train2014_000000000007.jpg"),
        ("refcoco", "coco/train2017/000000000007.jpg"),
        ("refclef", "images/saiapr_tc-12/00/images/7.jpg"),
        ("refclef", "images/refclef/7.jpg"),
    ],
)
def test_images_are_found_in_conventional_directories(tmp_path, dataset, image):
    write_simrec(tmp_path, dataset)
    write_file(tmp_path / "images/train2014/another.jpg", b"")
    write_file(tmp_path / image, b"")
    assert read_split_table(tmp_path, f"{dataset}/val")["path"][0] == str(tmp_path / image)


@pytest.mark.parametrize("file", ["refcoco/refs(unc).p", "unc/unc_val.pth"])
def test_pickle_referencing_callable_is_rejected(tmp_path, file):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_file(tmp_path / "refcoco/instances.json", {"images": []})
    write_file(tmp_path / file, pickle.dumps([CreatesDirectory()]))
    with pytest.raises(SvcrError, match=r"references the callable \w+\.mkdir"):
        read_split_table(tmp_path, "refcoco/val")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("file", ["refs(unc).p", "instances.json"])
@pytest.mark.parametrize(("size", "cause"), [(0, ""), (30, ""), (2**31, "over the limit")])
def test_corrupt_or_oversized_file_error_names_the_file(tmp_path, file, size, cause):
    write_original(tmp_path)
    os.truncate(tmp_path / "refcoco" / file, size)
    with pytest.raises(SvcrError, match=cause or None) as error:
        read_split_table(tmp_path, "refcoco/val")
    assert file in str(error.value)


def test_unknown_split_error_lists_available_splits(tmp_path):
    with pytest.raises(SvcrError, match="contains no annotations"):
        read_split_table(tmp_path, "refcoco/val")
    write_original(tmp_path)
    write_file(tmp_path / "shelves/train.csv", b"")
    with pytest.raises(SvcrError, match=r"(?s)shelves/train.*refcoco/val.*refcoco/train"):
        read_split_table(tmp_path, "refcoco/testA")


def test_real_files_agree_across_formats(shared, tmp_path):
    def normalize_rows(table):
        return table[COMMON_COLUMNS].assign(path=[Path(path).name for path in table["path"]])

    (tmp_path / "anns").symlink_to(shared / "formats/simrec")
    for split in ("refcoco/train", "refcoco/val"):
        subset = normalize_rows(read_split_table(shared / "refcoco-mini", split))
        pd.testing.assert_frame_equal(normalize_rows(read_split_table(tmp_path, split)), subset)

    complete = normalize_rows(read_split_table(shared / "formats", "refcoco/val"))
    assert SplitName.parse("refcoco/val").is_complete(complete["ref"].nunique(), len(complete))
    assert set(subset.drop(columns="ref").itertuples(False)) <= set(complete.drop(columns="ref").itertuples(False))

    referit = read_split_table(shared / "formats", "referit/val")
    assert len(referit) == 5842
    assert referit[BOX_COLUMNS].max().max() <= 480  # IAPR TC-12's longer side: the boxes were not read as x, y, w, h.
