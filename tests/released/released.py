"""Archives a release's cache, export and runs, made with toy models, to test that later releases still read them.

    PYTHONPATH=tests python tests/released/released.py /fixture tests/released/COMMIT.zip

Run it at the released commit. The first argument is a new directory, whose path is stored in the cache's tables.
"""

import hashlib
import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import pandas as pd
import toy

import svcr
from svcr.cache.store import Cache

SPLITS = ["toy/train", "toy/val"]
WORDS = ["the", "square", "next", "to", *toy.COLOURS, *"abcdefghijklmnopqrstuvwxyz"]
SETTINGS = {"width": 8, "heads": 2, "bases": 4, "anchors": 7, "batch_size": 8, "epochs": 4, "word_vectors": "words.txt"}
PAPER_SETTINGS = SETTINGS | {"attention_layers": 1, "learning_rate": 3e-3}
RUNS = {
    "paper": ("paper", PAPER_SETTINGS),
    "plus": ("plus", SETTINGS),
    # `guided` and `calibrated` exist only in archives from 66136d9 on.
    "guided": ("guided", SETTINGS),
    "calibrated": ("paper", PAPER_SETTINGS | {"partners": 2}),  # at 66136d9, also pair_pooling="image" and pair_mass=15
    # Without noise or dropout, the final weights depend only on the checkpoint, and not on torch's random draws.
    "unfinished": ("paper", PAPER_SETTINGS | {"word_noise": 0, "dropout": 0}),
}


class Detector(toy.SquareDetector):
    """Has a local weight file, which caches and runs store."""

    def local_weights(self):
        return Path("squares.txt")


class Depth(toy.CentreColourExpert):
    """Also returns a `depth` array."""

    def describe(self, inputs, boxes):
        return super().describe(inputs, boxes) | {"depth": boxes[..., 3]}


def build_models():
    """Return the detector and the two experts."""
    return [Detector(), toy.CentreColourExpert(), Depth("depth", revision=2)]


def train_run(name, **options):
    """Train the run that RUNS defines under `name`."""
    recipe, settings = RUNS[name]
    return svcr.train_model(cache="cache", recipe=recipe, overrides=settings, device="cpu", **options)


def hash_cache_contents(root):
    """Return a digest of each table and array of the cache at `root`."""
    cache, contents = Cache(root), {}
    for name in SPLITS:
        table = cache.read_split(name).table
        contents[name] = table[["ref", "image", "width", "height", "text", "x1", "y1", "x2", "y2"]].to_csv().encode()
        image_models = [model for model in cache.list_models() if not model.info.of_phrases]
        for model, rows in zip(image_models, cache.require_rows(image_models, table["image"].tolist()), strict=True):
            for array_name in model.info.arrays:
                contents[f"{name} {model.info.name} {array_name}"] = model.read_rows(array_name, rows).tobytes()
    return {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}


def compute_answers(run):
    """Evaluate `run`, and return its predictions as JSON records."""
    (result,) = svcr.evaluate(run, cache="cache", device="cpu")
    return json.loads(result.predictions.filter(regex="^(predicted|related|score|present)").to_json(orient="records"))


def label_instances(run, **options):
    """Label toy/val with `all=True`, and return each instance's box and score."""
    svcr.label(run, "toy/val", cache="cache", all=True, min_present=0, out="instances.jsonl", device="cpu", **options)
    labels = pd.read_json("instances.jsonl", lines=True)
    Path("instances.jsonl").unlink()
    return labels[["x1", "y1", "x2", "y2", "score"]].to_dict("records")


def write_release_files():
    """Write the data, cache, export, runs and expected.json to the working directory."""
    Path("squares.txt").write_text("Stands for a user's own weight file.\n")
    rows = ([word, *(f"{byte / 128 - 1:.2f}" for byte in hashlib.sha256(word.encode()).digest()[:8])] for word in WORDS)
    Path("words.txt").write_text("\n".join(map(" ".join, rows)))
    for seed, (name, count) in enumerate(zip(SPLITS, (24, 12), strict=True)):
        toy.write_split(Path("data"), name, count, seed, toy.sample_relation_scene)
    toy.save_seeded_vlm(Path("vlm"), width=8)
    detector, *experts = build_models()
    toy.extract_features(
        Path("data"), "cache", detector=detector, experts=[*experts, "vlm=vlm"], crops=2, precision="fp32"
    )
    svcr.export_cache("export.h5", "cache")
    expected = {name: compute_answers(train_run(name, out=name)) for name in RUNS if name != "unfinished"}
    expected["instances"] = label_instances("guided", exclusive=False)
    with toy.stop_at_first_checkpoint():
        train_run("unfinished", out="unfinished")
    expected["unfinished"] = compute_answers(train_run("unfinished", out=shutil.copytree("unfinished", "resumed")))
    shutil.rmtree("resumed")
    Path("expected.json").write_text(json.dumps(expected | {"cache": hash_cache_contents("cache")}))


if __name__ == "__main__":
    directory, archive = (Path(argument).resolve() for argument in sys.argv[1:])
    directory.mkdir()
    with chdir(directory):
        write_release_files()
    shutil.make_archive(archive.with_suffix(""), "zip", directory)
