"""Commands overwrite only their earlier outputs, and copy only the files that a model needs."""

import json
import shutil
from pathlib import Path

import pytest
import toy

import svcr
from svcr import SvcrError
from svcr.files import TEMPORARY_SUFFIX

IMAGE_PATH = "data/toy/images/val-1-0.png"


@pytest.mark.parametrize("name", ["boxes.png", "boxes.jpg", "boxes.webp"])
def test_draw_overwrites_only_earlier_drawing(run_directory, name):
    image = svcr.Predictor(run_directory, models=[toy.SquareDetector(), toy.CentreColourExpert()]).embed(IMAGE_PATH)
    drawings = []
    for text in ("the red square", "the square"):
        image.draw([image.find(text)], name)
        drawings.append(Path(name).read_bytes())
    assert drawings[0] != drawings[1]

    shutil.copy(IMAGE_PATH, name)
    with pytest.raises(SvcrError, match=r"already exists.*so it is not overwritten"):
        image.draw([image.find("the square")], name)
    assert Path(name).read_bytes() == Path(IMAGE_PATH).read_bytes()


@pytest.mark.parametrize("name", ["toy-val.json", "toy-val.jsonl"])
def test_evaluate_overwrites_only_earlier_evaluation(run_directory, name):
    assert svcr.evaluate(run_directory, out="output") == svcr.evaluate(run_directory, out="output")
    Path("output", name).write_text('{"image": "a.jpg", "text": "a cat"}')
    with pytest.raises(SvcrError, match=r"already exists.*so it is not overwritten"):
        svcr.evaluate(run_directory, out="output")
    assert "a cat" in Path("output", name).read_text()


def test_similarly_named_splits_have_separate_evaluation_files(run_directory):
    sentence_counts = {"shop-a/val": 3, "shop/a-val": 4}
    for name, count in sentence_counts.items():
        toy.write_split(Path("data"), name, count, seed=count)
    toy.extract_features("data", "svcr-cache", list(sentence_counts))
    for name in [*sentence_counts, *reversed(sentence_counts)]:
        svcr.evaluate(run_directory, name)
    summaries = [json.loads(path.read_text()) for path in run_directory.glob("eval/*.json")]
    assert sorted((summary["split"], summary["sentences"]) for summary in summaries) == sorted(sentence_counts.items())


def test_only_required_model_files_are_copied(tiny_data, short_overrides):
    class FineTunedExpert(toy.CentreColourExpert):
        def local_weights(self):
            return Path("tuned").resolve()

    Path("tuned").mkdir()
    for name in ("config.json", "model.safetensors", "notes.txt", "optimizer.pt", "training_args.bin"):
        Path("tuned", name).write_text(f"the content of {name}")
    toy.extract_features(tiny_data, "cache", experts=[FineTunedExpert()])
    svcr.train_model(cache="cache", overrides=short_overrides, out="run")
    svcr.export_cache("cache.h5", "cache")
    for directory in ("cache", "run"):
        assert {path.name for path in Path(directory).rglob("tuned/*")} == {"config.json", "model.safetensors"}
    assert b"notes.txt" not in Path("cache.h5").read_bytes()


def test_export_removes_temporary_file_of_killed_export(tiny_cache):
    orphan_file = Path(f"cache.h5.0123abcd{TEMPORARY_SUFFIX}")
    unrelated_file = Path(f"other.h5.0123abcd{TEMPORARY_SUFFIX}")
    orphan_file.touch()
    unrelated_file.touch()
    svcr.export_cache("cache.h5", tiny_cache)
    assert not orphan_file.exists()
    assert unrelated_file.exists()
