import shutil

import toy

import svcr


def test_new_split_reuses_cached_models(shared, tmp_path):
    for seed, split in enumerate(["toy/train", "toy/val"]):
        toy.write_split(tmp_path, split, 2, seed)
    weights = shutil.copy(shared / "weights/yolov5n.pt", tmp_path)
    first = svcr.extract_features("toy/train", data=tmp_path, detector=weights, experts=[], size=64, anchors=5)
    (tmp_path / "yolov5n.pt").unlink()
    second = svcr.extract_features("toy/val", data=tmp_path)
    assert (second.models, second.anchors, second.computed) == (first.models, 5, 2)


def test_saved_recipe_reproduces_weights_after_expert_is_added_to_cache(toy_data, toy_cache, toy_run):
    shutil.copytree(toy_cache, "extended")
    toy.extract_features(toy_data, "extended", experts=[toy.CentreColourExpert("tint")])
    retrained = svcr.train_model(cache="extended", recipe=toy_run.folder / "recipe.toml")
    expected = (toy_run.folder / "weights.safetensors").read_bytes()
    assert (retrained.folder / "weights.safetensors").read_bytes() == expected


def test_runs_are_numbered_across_recipes(toy_cache):
    runs = [
        svcr.train_model(cache=toy_cache, recipe=name, overrides=toy.TINY_OVERRIDES | {"epochs": 1})
        for name in ("paper", "dvin")
    ]
    assert [run.folder.name for run in runs] == ["001-paper", "002-dvin"]
