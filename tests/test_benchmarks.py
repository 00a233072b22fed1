import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import svcr
from svcr.cache.store import Cache

ROOT = Path(__file__).parents[1]


def test_quick_run_reports_timings_and_baseline_ratios(tmp_path):
    work_directory, json_path = tmp_path / "work", tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmarks", "step", "eval", "--quick", "--device=cpu"]
    command += [f"--work={work_directory}", f"--json={json_path}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

    report = json.loads(json_path.read_text())
    assert "GFLOP/s" in report["machine"]["peak"]
    step_rows, eval_rows = (report["sections"][name]["rows"] for name in ("step", "eval"))
    assert {row["case"] for row in step_rows} >= {"RefCOCO", "plus"}
    for row in (step_rows[0], eval_rows[0]):
        assert row["case"] in result.stdout
        assert row.keys() >= {"ms", "peak MB", "% of peak rate"}
        assert row["x fp32"] == pytest.approx(row["literal fp32, ms"] / row["ms"])


def build_layout_cache(shared, directory, *options):
    """Run the layout benchmark on 150 sentences of each split, and return the path of its cache."""
    source, full_dataset = directory / "source", shared / "refcoco-layout"
    source.mkdir()
    train, val = (pd.read_parquet(full_dataset / f"{split}.parquet").head(150) for split in ("train", "val"))
    objects = pd.read_parquet(full_dataset / "objects.parquet")
    objects = objects[objects["image"].isin([*train["image"], *val["image"]])]
    for name, table in {"train": train, "val": val, "objects": objects}.items():
        table.to_parquet(source / f"{name}.parquet")
    arguments = [sys.executable, "-m", "benchmarks.layout", source, directory / "out", *options]
    subprocess.run(arguments, cwd=ROOT, check=True)
    return directory / "out/cache"


@pytest.fixture(scope="module")
def layout_caches(shared, tmp_path_factory):
    """The cache of each protocol, by the name of its recipe."""
    options = {"layout": [], "layout-noisy": ["--noise=0.7", "--false-anchors=5", "--subset=4", "--subset=8"]}
    return {name: build_layout_cache(shared, tmp_path_factory.mktemp(name), *options[name]) for name in options}


@pytest.mark.parametrize("name", ["layout", "layout-noisy"])
def test_layout_protocol_has_matching_anchor_for_every_sentence(layout_caches, name):
    recipe = ROOT / f"benchmarks/{name}.toml"
    run = svcr.train_model("layout/train", cache=layout_caches[name], recipe=recipe, overrides={"epochs": 1})
    (result,) = svcr.evaluate(run)
    assert len(result.predictions) == 150
    assert result.ceiling == 100


def test_noisy_layout_adds_parts_of_objects_and_feature_noise(layout_caches):
    def read_anchors(cache_path):
        cache = Cache(cache_path)
        (detector,) = cache.list_detectors()
        rows = detector.find_rows(cache.read_split("layout/val").table["image"].unique())
        mask = detector.read_rows("mask", rows)
        arrays = (detector.read_rows(name, rows) for name in ("boxes", "confidence", "features"))
        return [[values[is_anchor] for values, is_anchor in zip(array, mask, strict=True)] for array in arrays]

    residuals = []
    for true_boxes, _, true_features, boxes, confidence, features in zip(
        *read_anchors(layout_caches["layout"]), *read_anchors(layout_caches["layout-noisy"]), strict=True
    ):
        is_true = (boxes[:, None] == true_boxes).all(-1).any(-1)
        parts = boxes[~is_true, None]
        relative_sizes = (parts[..., 2:] - parts[..., :2]) / (true_boxes[:, 2:] - true_boxes[:, :2])
        is_inside = (parts[..., :2] >= true_boxes[:, :2]) & (parts[..., 2:] <= true_boxes[:, 2:])
        assert len(parts) == 5 and (is_inside & (abs(relative_sizes - 0.5) <= 0.201)).all(-1).any(-1).all()
        assert (abs(confidence[~is_true] - 0.175) <= 0.125).all()
        residuals.append(features[is_true].astype(float) - true_features)
    assert np.concatenate(residuals).std() == pytest.approx(0.7, abs=0.02)


def test_layout_subsets_are_nested(layout_caches):
    cache = Cache(layout_caches["layout-noisy"])
    small, large = (set(cache.read_split(f"layout-{count}/train").table["image"]) for count in (4, 8))
    assert (len(small), len(large)) == (4, 8) and small < large
