import shlex
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import svcr
from svcr.cli import main
from svcr.data.sentences import BOX_COLUMNS
from svcr.demo import command as demo_command
from svcr.demo.command import claim_output_directory
from svcr.demo.scenes import IMAGE_HEIGHT, IMAGE_WIDTH, describe_object, render_scene, sample_scene, write_split

POSITION_PREDICATES = {
    "left": lambda x1, y1, x2, y2: x2 <= IMAGE_WIDTH / 3,
    "middle": lambda x1, y1, x2, y2: x1 >= IMAGE_WIDTH / 3 and x2 <= 2 * IMAGE_WIDTH / 3,
    "right": lambda x1, y1, x2, y2: x1 >= 2 * IMAGE_WIDTH / 3,
    "top": lambda x1, y1, x2, y2: y2 <= IMAGE_HEIGHT / 2,
    "bottom": lambda x1, y1, x2, y2: y1 >= IMAGE_HEIGHT / 2,
}


def matches_object(sentence, scene_object):
    words = [word for word in sentence.split() if word not in ("the", "on", "in", "at")]
    noun = " ".join(word for word in words if word not in POSITION_PREDICATES)
    return noun in scene_object.object_class.nouns and all(
        POSITION_PREDICATES[word](*scene_object.box) for word in words if word in POSITION_PREDICATES
    )


def snapshot_files(directory):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in directory.rglob("*") if path.is_file()}


def test_each_sentence_matches_only_its_object():
    random = Random(0)
    for _ in range(300):
        scene = sample_scene(random)
        for scene_object in scene:
            sentence = describe_object(scene_object, scene, random)
            assert [other for other in scene if matches_object(sentence, other)] == [scene_object], sentence


@pytest.mark.parametrize("seed", range(5))
def test_box_bounds_rendered_object(seed):
    scene = sample_scene(Random(seed))
    image = np.array(render_scene(scene, Random(seed)))
    for scene_object in scene:
        image_without_object = np.array(render_scene([other for other in scene if other != scene_object], Random(seed)))
        ys, xs = np.nonzero((image != image_without_object).any(-1))
        assert (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1) == pytest.approx(scene_object.box, abs=1)


def test_train_split_has_no_boxes_and_no_validation_scene(tmp_path):
    write_split(tmp_path / "train.csv", 8, with_boxes=False)
    write_split(tmp_path / "val.csv", 8, with_boxes=True)
    train, val = pd.read_csv("train.csv"), pd.read_csv("val.csv")
    assert list(train) == ["image", "text"]
    assert list(val) == ["image", "text", *BOX_COLUMNS]
    assert len({Path(image).read_bytes() for image in [*train["image"], *val["image"]]}) == 16


def test_write_split_restores_missing_files_and_keeps_edits(tmp_path):
    table, image = tmp_path / "val.csv", tmp_path / "val/001.jpg"
    write_split(table, 3, with_boxes=True)
    original = image.read_bytes()
    image.unlink()
    table.write_text("edited")
    write_split(table, 3, with_boxes=True)
    assert image.read_bytes() == original
    assert table.read_text() == "edited"


@pytest.mark.parametrize("out", ["existing", "existing/notes.txt"])
def test_demo_rejects_existing_output_path_without_modifying_it(tmp_path, out):
    Path("existing").mkdir()
    Path("existing/notes.txt").write_text("user data")
    before = snapshot_files(tmp_path)
    with pytest.raises(svcr.SvcrError, match="--out"):
        svcr.run_demo(out)
    assert snapshot_files(tmp_path) == before


def test_invalid_device_is_rejected_before_writing(tmp_path):
    with pytest.raises(svcr.SvcrError, match="Unknown device"):
        svcr.run_demo(device="abacus")
    assert not any(tmp_path.iterdir())


def test_failed_step_raises_its_error_and_restores_working_directory(tmp_path):
    claim_output_directory(Path("demo"))
    table = "demo" / demo_command.DATASET_DIRECTORY / "train.csv"
    table.parent.mkdir(parents=True)
    table.write_text("bild,text\na.jpg,the cat\n")
    with pytest.raises(svcr.SvcrError, match="columns image and text"):
        svcr.run_demo("demo")
    assert Path.cwd() == tmp_path


def test_demo_beats_text_blind_baseline_and_can_be_rerun(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo_command, "TRAIN_SCENE_COUNT", 12)
    monkeypatch.setattr(demo_command, "VAL_SCENE_COUNT", 6)
    demo = svcr.run_demo("my demo", device="cpu")
    output = capsys.readouterr().out

    assert demo.accuracy >= demo.text_blind + 25
    assert "generated" in str(demo)
    assert demo.report.is_file()
    assert demo.commands[0] == "cd 'my demo'"
    assert [command.split()[1] for command in demo.commands[1:]] == ["extract", "eval", "train", "eval", "report"]
    assert all(f"$ {command}\n" in output and command in str(demo) for command in demo.commands)
    assert [path.name for path in tmp_path.iterdir()] == ["my demo"]

    reused_directories = [demo.folder / demo.run, demo.folder / "data"]
    before = [snapshot_files(directory) for directory in reused_directories]
    (tmp_path / "one_epoch.toml").write_text('base = "guided"\nepochs = 1')
    monkeypatch.setattr(demo_command, "RECIPE", str(tmp_path / "one_epoch.toml"))
    with monkeypatch.context() as patch:
        patch.setattr("svcr.extract.command.run_task", lambda task: pytest.fail("an image was extracted again"))
        second_demo = svcr.run_demo("my demo", device="cpu")
    assert second_demo.run != demo.run
    assert [snapshot_files(directory) for directory in reused_directories] == before

    monkeypatch.chdir(demo.folder)
    assert "Extracted 0 images" in CliRunner().invoke(main, shlex.split(demo.commands[1])[1:]).stdout
    result = CliRunner().invoke(main, shlex.split(demo.suggestion)[1:])
    assert result.exit_code == 0, result.output
    assert demo.example_text in result.stdout
    assert "a giraffe: probably not there" in result.stdout
    assert Path("boxes.png").is_file()
