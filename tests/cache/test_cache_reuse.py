import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import toy
from cache_probes import EventLog, InstrumentedDetector, get_model, snapshot_files, train_one_epoch
from faults import read_cache_contents
from PIL import Image

import svcr
from svcr.cache.store import MANIFEST_FILE, Cache
from svcr.files import read_with_checksum, write_with_checksum


@pytest.fixture
def instrumented_detector(tmp_path):
    return InstrumentedDetector(EventLog(tmp_path / "events.log"))


def test_repeated_extraction_loads_no_model(small_data, cache, instrumented_detector):
    assert toy.extract_features(small_data, cache, detector=instrumented_detector).computed == 0
    assert instrumented_detector.event_log.count_events("load") == 0


def test_repeated_extraction_imports_no_model_library(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    from svcr.extract.registry import create_detector

    config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=28)
    Dinov2Model(config).save_pretrained("dino")
    (tmp_path / "yolo.pth").write_bytes(b"never loaded")

    class StubDetector(toy.SquareDetector):
        def identity(self):
            return create_detector("yolo.pth").identity()

    toy.write_split(tmp_path / "data", "toy/val", 2)
    toy.extract_features("data", "cache", "toy/val", detector=StubDetector(), experts="dinov2=dino", expert_size=28)
    command = "--split toy/val --cache cache --detector yolo.pth --expert dinov2=dino --expert-size 28 --anchors 8"
    script = (
        f"import sys, svcr.cli; svcr.cli.main({['extract', *command.split()]}, standalone_mode=False);"
        "print({'ultralytics', 'transformers', 'distributed'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "Extracted 0 images and reused 2" in output
    assert output.endswith("set()\n")


def test_new_sentences_for_cached_images_compute_no_rows(data, cache):
    shutil.copytree(data / "toy", data / "other")
    pd.read_csv(data / "toy/val.csv").assign(text="that one").to_csv(data / "other/val.csv", index=False)
    assert toy.extract_features(data, cache, "other/val").computed == 0
    assert set(Cache(cache).read_split("other/val").table["text"]) == {"that one"}


def test_added_expert_skips_detector_and_matches_single_pass(small_data, cache, instrumented_detector):
    experts = [toy.CentreColourExpert(), toy.CentreColourExpert("second", 2)]
    before = snapshot_files(get_model(cache, "ink").directory)
    toy.extract_features(small_data, cache, detector=instrumented_detector, experts=experts)
    assert instrumented_detector.event_log.count_events("load") == 0
    assert snapshot_files(get_model(cache, "ink").directory) == before
    assert read_cache_contents(cache) == read_cache_contents(
        toy.extract_features(small_data, "single-pass", experts=experts).cache
    )


def test_training_requires_detector_name_only_if_ambiguous(small_data, cache):
    assert train_one_epoch(cache).record.models[0].name == "squares"
    toy.extract_features(small_data, cache, detector=toy.SquareDetector("other"))
    with pytest.raises(svcr.SvcrError, match=r"(?s)More than one detector.*squares.*other"):
        train_one_epoch(cache)
    detector, expert = train_one_epoch(cache, detector="other").record.models
    assert (detector.name, expert.detector) == ("other", detector.fingerprint)


@pytest.mark.parametrize(
    "options",
    [{"detector": toy.SquareDetector(revision=2)}, {"experts": [toy.CentreColourExpert(revision=2)]}, {"anchors": 4}],
)
def test_changed_model_gets_separate_arrays(small_data, cache, reference_cache, options):
    assert toy.extract_features(small_data, cache, **options).computed == 74
    separate_cache = toy.extract_features(small_data, "separate", **options).cache
    assert read_cache_contents(cache) == read_cache_contents(reference_cache) | read_cache_contents(separate_cache)


def test_changed_shape_with_same_identity_is_rejected(data, cache):
    class NarrowExpert(toy.CentreColourExpert):
        def describe(self, inputs, boxes):
            return {"features": super().describe(inputs, boxes)["features"][..., :1]}

    toy.write_split(data, "toy/test", 2, seed=5)
    with pytest.raises(svcr.SvcrError, match="identity"):
        toy.extract_features(data, cache, "toy/test", experts=[NarrowExpert()])


@pytest.mark.parametrize("name", ["records", "../up"])
def test_reserved_or_path_traversing_array_name_is_rejected(small_data, name):
    class ExtraArrayExpert(toy.CentreColourExpert):
        def describe(self, inputs, boxes):
            return super().describe(inputs, boxes) | {name: boxes}

    with pytest.raises(svcr.SvcrError, match=f"Rename '{name}'"):
        toy.extract_features(small_data, "cache", "toy/val", experts=[ExtraArrayExpert()])


def test_changed_images_and_annotations_replace_cached_ones(data, cache):
    toy.extract_features(data, cache)
    toy.render_scene({(1, 1): "red"}, np.random.default_rng(9)).save(data / "toy/images/val-1-0.png")
    pd.read_csv(data / "toy/val.csv").iloc[:7].to_csv(data / "toy/val.csv", index=False)
    assert toy.extract_features(data, cache).computed == 1
    assert read_cache_contents(cache) == read_cache_contents(toy.extract_features(data, "fresh").cache)
    assert len(list(cache.glob("splits/*"))) == 2


def test_image_modified_during_extraction_is_rejected(data, tmp_path):
    def overwrite_image(image_number):
        Image.new("RGB", (64, 64)).save(data / "toy/images/val-1-9.png")

    with pytest.raises(svcr.SvcrError, match="changed during the extraction"):
        toy.extract_features(
            data, "cache", "toy/val", detector=InstrumentedDetector(EventLog(tmp_path / "events.log"), overwrite_image)
        )


def test_moved_read_only_cache_works_without_images(data, tmp_path):
    moved_cache = toy.extract_features(data, tmp_path / "first").cache.rename(tmp_path / "moved")
    shutil.rmtree(data)
    for path in [moved_cache, *moved_cache.rglob("*")]:
        path.chmod(0o555)
    before = moved_cache.stat().st_mtime_ns, snapshot_files(moved_cache)
    assert svcr.evaluate(train_one_epoch(moved_cache), cache=moved_cache)[0].sentences == 10
    assert svcr.verify_cache(moved_cache) == []
    assert "complete" in str(svcr.cache_info(moved_cache))
    svcr.export_cache("out.h5", moved_cache)
    assert (
        moved_cache.stat().st_mtime_ns,
        snapshot_files(moved_cache),
    ) == before  # compared because the root user ignores permissions


def test_features_are_independent_of_batch_size(data):
    toy.write_split(data, "toy/test", 6, seed=3)
    for index in (1, 4):
        path = data / f"toy/images/test-3-{index}.png"
        Image.open(path).crop((0, 0, 96, 64)).save(path)
    unbatched, batched = (
        toy.extract_features(data, f"by-{size}", "toy/test", batch_size=size).cache for size in (1, 5)
    )
    assert read_cache_contents(unbatched) == read_cache_contents(batched)


def test_image_without_detections_has_all_zero_rows(data, cache):
    Image.new("RGB", (64, 64)).save(data / "toy/images/val-1-0.png")
    assert toy.extract_features(data, cache).splits[1].ceiling == 90
    store = Cache(cache)
    blank_images = store.read_split("toy/val").table["image"].tolist()[:1]
    for model, rows in zip(store.list_models(), store.require_rows(store.list_models(), blank_images), strict=True):
        assert not any(model.read_rows(array, rows).any() for array in model.info.arrays)


class MemoryLimitedDetector(toy.SquareDetector):
    def __init__(self, max_batch_size):
        super().__init__()
        self.max_batch_size = max_batch_size
        self.attempted_batch_sizes = []

    def detect(self, inputs, sizes, count):
        self.attempted_batch_sizes.append(len(inputs))
        if len(inputs) > self.max_batch_size:
            raise torch.OutOfMemoryError
        return super().detect(inputs, sizes, count)


def test_out_of_memory_lowers_batch_size_permanently(small_data, reference_cache):
    detector = MemoryLimitedDetector(max_batch_size=5)
    cache = toy.extract_features(small_data, "cache", detector=detector, batch_size=32).cache
    assert [size for size in detector.attempted_batch_sizes if size > 5] == [32, 16, 8]
    assert read_cache_contents(cache) == read_cache_contents(reference_cache)


def test_out_of_memory_at_batch_size_one_raises_error(small_data):
    with pytest.raises(svcr.SvcrError, match="--device cpu"):
        toy.extract_features(small_data, "cache", detector=MemoryLimitedDetector(max_batch_size=0), batch_size=4)


def test_newer_cache_format_is_rejected_and_not_modified(small_data, cache):
    write_with_checksum(cache / MANIFEST_FILE, read_with_checksum(cache / MANIFEST_FILE) | {"format_version": 99})
    before = snapshot_files(cache / "models"), (cache / MANIFEST_FILE).read_bytes()
    for operation in (
        train_one_epoch,
        svcr.verify_cache,
        svcr.cache_info,
        lambda cache: toy.extract_features(small_data, cache),
    ):
        with pytest.raises(svcr.SvcrError, match="Upgrade svcr"):
            operation(cache)
    assert (snapshot_files(cache / "models"), (cache / MANIFEST_FILE).read_bytes()) == before


def test_directory_with_unrelated_files_is_rejected_as_cache(small_data, tmp_path):
    (tmp_path / "svcr-cache.h5").touch()
    with pytest.raises(svcr.SvcrError, match="is not a cache"):
        toy.extract_features(small_data, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["svcr-cache.h5"]
