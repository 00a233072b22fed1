"""The lazy imports and memoization that keep the first prediction fast, checked without timing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import toy
from PIL import Image

import svcr
from svcr.extract import weights
from svcr.extract.phrases import TextTower
from svcr.files import get_user_cache_directory

SLOW_IMPORTS = {"h5py", "scipy", "sympy", "timm", "torch._dynamo", "torchvision", "transformers", "ultralytics", "zarr"}


def test_default_models_import_no_slow_library():
    Image.new("RGB", (64, 48)).save("image.png")
    # The background's size doesn't matter here, and embedding all of it is slow.
    script = """
import sys, svcr.cli, svcr.extract.phrases as phrases
embed = phrases.TextTower.embed_background
phrases.TextTower.embed_background = lambda tower, texts: embed(tower, texts[:1]).repeat(len(texts), 0)
svcr.cli.main(["predict", "zero-shot", "image.png", "a cat", "--crops=1", "--device=cpu"], standalone_mode=False)
print(*sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.startswith("a cat: ")
    assert not SLOW_IMPORTS & set(result.stdout.split())


def test_registry_imports_no_slow_library():
    script = "import sys, svcr.extract.registry; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not SLOW_IMPORTS & set(modules)


@pytest.fixture
def predict_and_count_phrases():
    """A function that returns an answer, and how many phrases the text tower embedded for it."""
    image = toy.render_scene({(0, 0): "red", (1, 2): "blue"}, np.random.default_rng(0))

    def predict_square(vlm):
        with patch.object(TextTower, "embed", autospec=True, side_effect=TextTower.embed) as embed:
            answer = svcr.Predictor("zero-shot", detector=toy.SquareDetector(), vlm=vlm).embed(image).find("square")
        return answer, sum(len(call.args[1]) for call in embed.call_args_list)

    return predict_square


def test_background_embeddings_are_memoized_and_recomputed_if_corrupt_or_unwritable(
    predict_and_count_phrases, get_seeded_vlm
):
    expected, phrase_count = predict_and_count_phrases(get_seeded_vlm())
    assert phrase_count > 30 and predict_and_count_phrases(get_seeded_vlm()) == (expected, 1)

    (entry,) = (get_user_cache_directory() / "background").iterdir()
    entry.write_text(entry.read_text()[:-20] + "0" * 16 + '"]}')
    assert predict_and_count_phrases(get_seeded_vlm()) == (expected, phrase_count)
    shutil.rmtree(get_user_cache_directory())
    get_user_cache_directory().write_text("a file, so nothing can be stored")
    assert predict_and_count_phrases(get_seeded_vlm()) == (expected, phrase_count)


def test_background_memoization_key_depends_on_weights_but_not_path(predict_and_count_phrases, get_seeded_vlm):
    _, phrase_count = predict_and_count_phrases(get_seeded_vlm())
    directory = shutil.copytree(get_seeded_vlm(), Path("model"))
    assert predict_and_count_phrases(directory)[1] == 1

    file = directory / "model.safetensors"
    status, content = file.stat(), bytearray(file.read_bytes())
    content[-4] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert predict_and_count_phrases(directory)[1] == phrase_count


def test_hub_weights_are_hashed_again_only_when_they_change(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_text("first")
    monkeypatch.setattr(weights, "find_snapshot", lambda *arguments: tmp_path)
    model = weights.Pretrained("owner/model", "")
    with patch.object(weights, "hash_files", side_effect=weights.hash_files) as hash_files:
        assert (first := model.compute_digest()) == model.compute_digest() and hash_files.call_count == 1
        (tmp_path / "model.safetensors").write_text("second")
        assert model.compute_digest() != first
