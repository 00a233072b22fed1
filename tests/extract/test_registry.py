import json
import shutil
from pathlib import Path

import pytest
import toy

import svcr
from svcr.cache.store import Cache
from svcr.extract import registry
from svcr.extract.detectors.family import DetectorFamily
from svcr.extract.experts.builtin import BuiltinExpert


class ToyFamily(toy.SquareDetector, DetectorFamily):
    """Accepts the release name "toy-nano", and any model directory whose model_type is "toy"."""

    __module__ = "svcr.extract.detectors.toy"  # so that a cache records it as built in
    source_description = "toy-nano, or a toy model's directory"

    def __init__(self, source, size, rule):
        super().__init__(name=source.path.name)
        self.source = source.text
        self.directory = source.path if source.model_type else None
        self.size = size or 64

    @classmethod
    def accepts_source(cls, source):
        return source.release_name == "toy-nano" or source.model_type == "toy"

    def local_weights(self):
        return self.directory

    def options(self):
        return {"size": self.size, "rule": "nms"}

    def identity(self):
        return {"family": "toy", "size": self.size}


class ToyExpert(toy.CentreColourExpert, BuiltinExpert):
    __module__ = "svcr.extract.experts.toy"
    name = "toy-ink"
    option_names = ("crops",)

    def __init__(self, source=None, crops=1):
        super().__init__(self.name, revision=crops)

    def options(self):
        return {"crops": self.revision}


@pytest.fixture(autouse=True)
def toy_registry(monkeypatch):
    *families, last_family = registry.DETECTOR_FAMILIES
    monkeypatch.setattr(registry, "DETECTOR_FAMILIES", [*families, ToyFamily, last_family])
    monkeypatch.setattr(registry, "EXPERTS", [*registry.EXPERTS, ToyExpert])


@pytest.fixture
def model_directory():
    directory = Path("toy-model")
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps({"model_type": "toy"}))
    (directory / "model.safetensors").write_bytes(b"never loaded")
    return directory


@pytest.mark.parametrize("source", ["toy-nano", "toy-model"])
def test_registered_models_are_extracted_by_name_and_restored_from_cache(tiny_data, model_directory, source):
    first = toy.extract_features(tiny_data, "cache", "toy/val", detector=source, size=96, experts="toy-ink", crops=3)
    options = {model.info.name: model.info.options for model in Cache("cache").list_models()}
    assert options == {source: {"size": 96, "rule": "nms"}, "toy-ink": {"crops": 3}, "colour": {}}
    assert (first.computed, first.splits[0].ceiling) == (8, 100)

    shutil.rmtree(model_directory)
    second = svcr.extract_features("toy/train", data=tiny_data, cache="cache")
    assert (second.models, second.computed) == (first.models, 32)


def test_errors_list_registered_models():
    with pytest.raises(svcr.SvcrError, match=r"(?s)no file or detector called 'toy-micro'.*yolov3u.*toy-nano"):
        registry.create_detector("toy-micro")
    with pytest.raises(svcr.SvcrError, match=r"Choose from dinov2, .*toy-ink"):
        registry.create_expert("toy-paint")


def test_expert_receives_only_its_declared_options():
    assert registry.create_expert("toy-ink", size=224, crops=2).options() == {"crops": 2}
    assert registry.create_expert("dinov2", size=224, crops=2).options() == {"size": 224}


@pytest.mark.parametrize("expert", ["toy-ink", "vlm"])
def test_expert_size_is_rejected_if_no_expert_accepts_it(tiny_data, expert):
    with pytest.raises(svcr.SvcrError, match=f"size of {expert} is fixed. Omit --expert-size"):
        toy.extract_features(tiny_data, "cache", experts=expert, expert_size=224)


def test_existing_file_takes_precedence_over_release_name():
    Path("toy-nano").write_text("not a checkpoint")
    with pytest.raises(svcr.SvcrError, match="toy-nano is not a PyTorch checkpoint"):
        registry.create_detector("toy-nano")
