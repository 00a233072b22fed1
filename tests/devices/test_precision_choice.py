"""How each command selects its precision, and logs it."""

import pytest
import torch
import toy
from transformers import Dinov2Config, Dinov2Model

import svcr
from svcr.cache.store import Cache
from svcr.device import choose_precision

CPU = torch.device("cpu")
SHORT_OVERRIDES = toy.TINY_OVERRIDES | {"epochs": 2}


@pytest.fixture
def info_log(caplog):
    with caplog.at_level("INFO", "svcr"):
        yield caplog


@pytest.fixture
def extractor(tmp_path):
    """A function that extracts with a small DINOv2, whose first layer's weights are multiplied by `scale`."""
    for seed, name in enumerate(("toy/train", "toy/val")):
        toy.write_split(tmp_path, name, 4, seed)

    def extract_split(split, scale=1, **options):
        torch.manual_seed(0)
        network = Dinov2Model(Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2))
        network.embeddings.patch_embeddings.projection.weight.data *= scale
        network.save_pretrained("vit")
        return toy.extract_features(
            tmp_path, "cache", split, experts=["dinov2=vit"], expert_size=28, device="cpu", **options
        )

    return extract_split


@pytest.mark.parametrize(("is_native", "expected"), [(False, "fp32"), (True, "bf16")])
def test_auto_selects_bf16_only_if_native(monkeypatch, is_native, expected):
    monkeypatch.setattr("svcr.device.HAS_ONEDNN", True)
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: is_native)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    assert choose_precision("auto", CPU, preferred="bf16") == expected
    assert choose_precision("fp16", CPU, preferred="bf16") == "fp16"


def test_unknown_precision_is_rejected_before_writing_files(toy_data, toy_cache, toy_run, tmp_path):
    for call in (
        lambda: toy.extract_features(toy_data, "cache", precision="int8"),
        lambda: svcr.train_model(cache=toy_cache, overrides=SHORT_OVERRIDES, precision="int8"),
        lambda: svcr.ablate("components", cache=toy_cache, overrides=SHORT_OVERRIDES, precision="int8"),
        lambda: svcr.evaluate(toy_run, precision="int8"),
        lambda: svcr.Predictor(toy_run, precision="int8"),
        lambda: svcr.run_demo(precision="int8"),
    ):
        with pytest.raises(svcr.SvcrError, match="Unknown precision 'int8'"):
            call()
    assert not list(tmp_path.iterdir())


def test_cache_precision_is_reused_for_extraction_and_prediction(extractor, info_log):
    extractor("toy/train", precision="fp32")
    extractor("toy/val")
    assert info_log.text.count("Extracting on cpu: squares, dinov2 in fp32, colour") == 2
    with pytest.raises(svcr.SvcrError, match=r"holds dinov2.* in fp32.*svcr cache remove"):
        extractor("toy/val", precision="bf16")

    run = svcr.train_model(cache="cache", overrides=SHORT_OVERRIDES, device="cpu", precision="bf16")
    svcr.evaluate(run, device="cpu")
    svcr.Predictor(run, models=[toy.SquareDetector()], device="cpu")
    for line in ("on cpu, in bf16", "Scoring on cpu, in fp32", "on cpu: dinov2 in fp32, the trained model in fp32"):
        assert line in info_log.text


def test_precision_does_not_affect_fingerprint(extractor):
    extractor("toy/train", precision="bf16")
    precision_by_fingerprint = {model.info.fingerprint: model.info.precision for model in Cache("cache").list_models()}
    svcr.remove_model("dinov2", "cache")
    extractor("toy/train", precision="fp32")
    assert set(Cache("cache").manifest.models) == set(precision_by_fingerprint)
    assert sorted(precision_by_fingerprint.values()) == ["bf16", "fp32", "fp32"]


def test_fp16_overflow_error_suggests_fp32(extractor):
    with pytest.raises(svcr.SvcrError, match=r"dinov2 .* in fp16.*--precision fp32"):
        extractor("toy/train", scale=1e5, precision="fp16")
    assert extractor("toy/train", scale=1e5, precision="fp32").computed == 4


def test_predictor_runs_frozen_models_in_cache_precision(extractor):
    extractor(["toy/train", "toy/val"])
    run = svcr.train_model(cache="cache", overrides=SHORT_OVERRIDES, device="cpu")
    options = {"device": "cpu", "precision": "fp32"}
    row = svcr.evaluate(run, **options)[0].predictions.iloc[0]
    answer = svcr.Predictor(run, models=[toy.SquareDetector()], **options).embed(row["path"]).find(row["text"])
    assert answer.score == pytest.approx(row["score"], abs=1e-5)


def test_run_is_not_saved_if_every_step_overflows_fp16(toy_cache):
    with pytest.raises(svcr.SvcrError, match="overflow in fp16"):
        svcr.train_model(cache=toy_cache, overrides=SHORT_OVERRIDES | {"loss_pair": 1e12}, precision="fp16", out="run")
    assert not svcr.Run("run").finished


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("recipe", ["paper", "plus"])
def test_run_resumes_in_recorded_precision_with_identical_weights(toy_cache, recipe, precision):
    def train_weights(out, requested_precision):
        options = {"recipe": recipe, "overrides": SHORT_OVERRIDES, "device": "cpu"}
        svcr.train_model(cache=toy_cache, out=out, precision=requested_precision, **options)
        return (svcr.Run(out).folder / "weights.safetensors").read_bytes()

    with toy.stop_at_first_checkpoint():
        train_weights("run", precision)
    with pytest.raises(svcr.SvcrError, match="already exists, so it is not overwritten"):
        train_weights("run", "fp16" if precision == "fp32" else "fp32")
    assert train_weights("run", "auto") == train_weights("uninterrupted", precision)
