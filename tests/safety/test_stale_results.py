"""No command uses cached data whose source files have changed since extraction."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import toy
from PIL import Image

import svcr
from svcr import SvcrError


def truncate_table(path, row_count):
    """Keep only the header and the first `row_count` rows of a CSV file."""
    lines = Path(path).read_text().splitlines(keepends=True)
    Path(path).write_text("".join(lines[: row_count + 1]))


def label_val_split(run_directory, **options):
    """Label toy/val, and return the image path of each label."""
    Path("labels.jsonl").unlink(missing_ok=True)
    svcr.label(run_directory, "toy/val", out="labels.jsonl", **options)
    return [Path(json.loads(line)["image"]).resolve() for line in Path("labels.jsonl").read_text().splitlines()]


def test_copied_project_uses_and_logs_copied_cache(project, command, monkeypatch):
    copy_directory = shutil.copytree(project, project.with_name("copy"))
    monkeypatch.chdir(copy_directory)
    truncate_table("data/toy/val.csv", 5)
    assert "val.csv has changed" in command("eval").output
    toy.extract_features("data", "svcr-cache")
    assert str(copy_directory / "svcr-cache") in command("eval").output
    assert json.loads(Path("runs/001-paper/eval/toy-val.json").read_text())["sentences"] == 5
    assert not (project / "runs/001-paper/eval").exists()


def test_labels_of_copied_project_never_reference_original_images(project, run_directory, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, project.with_name("copy")))
    Path("data/toy/images").rename("data/toy/photos")
    with pytest.raises(SvcrError, match=r"(?s)were moved or deleted.*copy/data/toy/images"):
        label_val_split(run_directory)


def test_labels_of_moved_project_reference_existing_images(project, run_directory, monkeypatch):
    monkeypatch.chdir(project.rename(project.with_name("moved")))
    assert all(path.is_file() for path in label_val_split(run_directory))


@pytest.mark.parametrize(
    "command_line", ["eval", "report", "label --split toy/val --out l.jsonl", "train --val toy/val"]
)
def test_commands_reject_edited_validation_table(run_directory, command, command_line):
    svcr.evaluate(run_directory)
    truncate_table("data/toy/val.csv", 5)
    result = command(*command_line.split())
    assert result.exit_code
    assert "val.csv has changed" in result.output and "svcr extract --split toy/val" in result.output


def test_train_and_ablate_reject_edited_training_table(project, short_overrides):
    truncate_table("data/toy/train.csv", 20)
    for start_training in (svcr.train_model, lambda **options: svcr.ablate("components", **options)):
        with pytest.raises(SvcrError, match=r"train\.csv has changed"):
            start_training(overrides=short_overrides)


def test_report_reevaluates_changed_split(run_directory, command):
    svcr.evaluate(run_directory)
    truncate_table("data/toy/val.csv", 5)
    toy.extract_features("data", "svcr-cache")
    assert command("report").exit_code == 0
    assert json.loads((run_directory / "eval/toy-val.json").read_text())["sentences"] == 5


def test_report_does_not_overwrite_evaluation_of_unknown_cache(run_directory):
    shutil.copytree("data", "other")
    truncate_table("other/toy/val.csv", 5)
    svcr.evaluate(run_directory, cache=toy.extract_features("other", "other-cache").cache)
    evaluation_path = run_directory / "eval/toy-val.json"
    legacy_json = json.dumps(json.loads(evaluation_path.read_text()) | {"cache": "", "table_digest": ""})
    evaluation_path.write_text(legacy_json)
    with pytest.raises(SvcrError, match="another version of toy/val"):
        svcr.write_report(run_directory)
    svcr.write_report(run_directory, cache="other-cache")
    assert evaluation_path.read_text() == legacy_json


def test_table_with_new_extension_counts_as_changed(run_directory):
    Path("data/toy/val.csv").rename("data/toy/val.tsv")
    with pytest.raises(SvcrError, match=r"val\.csv has changed"):
        svcr.evaluate(run_directory)


def test_new_csv_supersedes_extracted_workbook(run_directory):
    pd.read_csv("data/toy/val.csv").to_excel("data/toy/test.xlsx")
    toy.extract_features("data", "svcr-cache", ["toy/test"])
    shutil.copy("data/toy/val.csv", "data/toy/test.csv")
    with pytest.raises(SvcrError, match=r"test\.xlsx has changed"):
        svcr.evaluate(run_directory, "toy/test")


def test_image_counts_as_changed_only_if_content_differs(run_directory):
    image = Path("data/toy/images/val-1-0.png")
    image.write_bytes(image.read_bytes())
    assert len(label_val_split(run_directory)) == 8
    Image.new("RGB", (64, 64)).save(image)
    for run_command in (label_val_split, svcr.evaluate):
        with pytest.raises(SvcrError, match=r"(?s)have changed.*val-1-0\.png"):
            run_command(run_directory)


def test_labels_never_reference_deleted_image(run_directory):
    Path("data/toy/images/val-1-0.png").unlink()
    with pytest.raises(SvcrError, match=r"(?s)were moved or deleted.*val-1-0\.png"):
        label_val_split(run_directory)
    assert [path.is_file() for path in label_val_split(run_directory, skip_bad_images=True)] == [True] * 7


def test_cache_works_without_source_files(run_directory, short_overrides):
    expected = svcr.evaluate(run_directory)
    shutil.rmtree("data")
    assert svcr.evaluate(run_directory) == expected
    assert len(label_val_split(run_directory)) == 8
    assert svcr.train_model(overrides=short_overrides).finished
