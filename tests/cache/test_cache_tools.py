import hashlib
import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import toy
import zarr
from cache_probes import flip_bit, get_model, snapshot_files
from click.testing import CliRunner
from faults import DetectorWithWeights, read_cache_contents

import svcr
from svcr.cache.store import Cache
from svcr.cli import main
from svcr.files import CorruptFileError

CACHE_DOC_PATH = Path(__file__).parents[2] / "docs/extract.md"


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py")


@pytest.fixture(scope="module")
def cache_with_weights(small_data, tmp_path_factory):
    """A cache that stores a directory of weights."""
    directory = tmp_path_factory.mktemp("cache_with_weights")
    (directory / "net").mkdir()
    (directory / "net/model.safetensors").write_bytes(random.Random(0).randbytes(5000))
    (directory / "net/config.json").touch()
    return toy.extract_features(small_data, directory / "cache", detector=DetectorWithWeights(directory / "net")).cache


@pytest.fixture(scope="module")
def reference_export(cache_with_weights):
    svcr.export_cache(cache_with_weights.with_suffix(".h5"), cache_with_weights)
    return cache_with_weights.with_suffix(".h5")


@pytest.fixture
def export_path(reference_export, tmp_path):
    return shutil.copyfile(reference_export, tmp_path / "features.h5")


def test_info_reports_missing_rows_ceilings_and_skipped_sentences(data, cache):
    (data / "toy/images/val-1-0.png").unlink()
    toy.extract_features(data, cache, "toy/val", experts=[toy.CentreColourExpert("second")], skip_bad_images=True)
    info = svcr.cache_info(cache)
    second_label = get_model(cache, "second").info.label
    train, val = info.splits
    assert [model.rows for model in info.models] == [74, 74, 74, 9]
    assert {label: count for label, count in train.missing.items() if count} == {second_label: 64}
    assert (val.sentences, val.left_out, set(val.missing.values())) == (9, 1, {0})
    (ceiling,) = train.ceilings.values()
    assert ceiling[1] < ceiling[2] < ceiling[4] == ceiling[8] == 100
    assert f"{second_label} lacks 64" in str(info)
    output = CliRunner().invoke(main, ["cache", "info", "--cache", str(cache), "--json"]).stdout
    assert json.loads(output)["size"] == info.size


def test_removing_expert_keeps_other_models(small_data, cache, reference_cache):
    ink = get_model(cache, "ink")
    assert svcr.remove_model("ink", cache) == [ink.info.label]
    assert not ink.directory.exists()
    assert read_cache_contents(cache).items() < read_cache_contents(reference_cache).items()
    toy.extract_features(small_data, cache)
    assert read_cache_contents(cache) == read_cache_contents(reference_cache)


def test_removing_detector_removes_only_its_experts(small_data, cache, reference_cache):
    labels = toy.extract_features(small_data, cache, "toy/val", detector=toy.SquareDetector("other")).models
    for name, message in [("ink", "More than one"), ("nothing", "has no model"), ("", "has no model")]:
        with pytest.raises(svcr.SvcrError, match=message):
            svcr.remove_model(name, cache)
    assert svcr.remove_model("other", cache) == labels
    assert read_cache_contents(cache) == read_cache_contents(reference_cache)


def test_model_with_deleted_directory_can_be_removed(cache):
    ink = get_model(cache, "ink")
    shutil.rmtree(ink.directory)
    svcr.remove_model(ink.info.fingerprint, cache)
    assert svcr.verify_cache(cache) == []


def test_cache_commands_do_not_create_missing_cache(tmp_path):
    commands = svcr.cache_info, svcr.verify_cache, lambda: svcr.remove_model("ink"), lambda: svcr.export_cache("a.h5")
    for command in commands:
        with pytest.raises(svcr.SvcrError, match="There is no cache"):
            command()
    assert list(tmp_path.iterdir()) == []


def test_export_and_import_round_trip(cache_with_weights, export_path):
    svcr.import_cache(export_path, "copy")
    assert read_cache_contents("copy") == read_cache_contents(cache_with_weights)
    assert [model.info for model in Cache("copy").list_models()] == [
        model.info for model in Cache(cache_with_weights).list_models()
    ]
    assert len(get_model("copy", "squares").info.weights) == 2
    assert svcr.verify_cache("copy") == []


def test_import_merges_without_duplicate_rows(data, export_path, reference_cache):
    toy.write_split(data, "toy/test", 3, seed=8)
    cache = toy.extract_features(data, "cache", ["toy/val", "toy/test"]).cache  # this toy/val has different image paths
    before = read_cache_contents(cache)
    svcr.import_cache(export_path, cache)
    svcr.import_cache(export_path, cache)
    assert read_cache_contents(cache) == read_cache_contents(reference_cache) | before
    assert {model.rows for model in svcr.cache_info(cache).models} == {77}


def test_import_repairs_cache_without_images(cache_with_weights, export_path):
    cache = shutil.copytree(cache_with_weights, Path("cache"))
    squares = get_model(cache, "squares")
    for path in (
        squares.get_chunk_path("boxes", 0),
        squares.directory / "weights/net/model.safetensors",
        *cache.glob("splits/*"),
    ):
        flip_bit(path)
    svcr.import_cache(export_path, cache)
    assert svcr.verify_cache(cache) == []
    assert read_cache_contents(cache) == read_cache_contents(cache_with_weights)


def test_import_rejects_conflicting_split(data, export_path):
    toy.write_split(data, "toy/val", 3, seed=8)
    cache = toy.extract_features(data, "cache", "toy/val").cache
    before = read_cache_contents(cache), snapshot_files(cache / "models")
    with pytest.raises(svcr.SvcrError, match="already has a split toy/val"):
        svcr.import_cache(export_path, cache)
    assert (read_cache_contents(cache), snapshot_files(cache / "models")) == before


def test_export_does_not_overwrite_existing_file(cache):
    Path("existing.h5").write_text("results")
    with pytest.raises(svcr.SvcrError, match="already exists"):
        svcr.export_cache("existing.h5", cache)
    assert Path("existing.h5").read_text() == "results"


@pytest.mark.parametrize("file", ["records/1.json", "features/c.1.0.0", "weights/net/model.safetensors"])
def test_export_rejects_corrupt_cache(cache_with_weights, file):
    cache = shutil.copytree(cache_with_weights, Path("cache"))
    flip_bit(get_model(cache, "squares").directory / file)
    with pytest.raises(CorruptFileError):
        svcr.export_cache("out.h5", cache)
    assert not list(Path().glob("out*"))


def assert_import_rejected(file, message):
    with pytest.raises(svcr.SvcrError, match=message):
        svcr.import_cache(file, "new")
    assert not Path("new").exists()


def test_import_never_stores_flipped_bit(cache_with_weights, export_path):
    content = export_path.read_bytes()
    rng = random.Random(0)
    byte_indices = [*rng.sample(range(4096), 10), *rng.sample(range(len(content)), 10)]
    rejection_count = 0
    for byte_index in byte_indices:
        export_path.write_bytes(content)
        flip_bit(export_path, byte_index)
        try:
            svcr.import_cache(export_path, f"flipped-{byte_index}")
        except svcr.SvcrError:
            rejection_count += 1
            assert not Path(f"flipped-{byte_index}").exists()
        else:  # the flipped bit was in padding
            assert read_cache_contents(f"flipped-{byte_index}") == read_cache_contents(cache_with_weights)
    assert rejection_count >= 10


def test_import_rejects_foreign_and_truncated_files(h5py, export_path):
    export_path.write_bytes(export_path.read_bytes()[:-100])
    Path("text.h5").write_text("not HDF5")
    h5py.File("other.h5", "w").close()
    for file in (export_path, "text.h5", "other.h5"):
        assert_import_rejected(file, "is corrupt, or is not from")
    assert_import_rejected("absent.h5", "There is no file")


def test_import_rejects_newer_format(h5py, export_path):
    with h5py.File(export_path, "r+") as file:
        file.attrs["format_version"] = 99
    assert_import_rejected(export_path, "Upgrade svcr")


@pytest.mark.parametrize("storage", ["link", "external", "virtual"])
def test_import_rejects_external_data(h5py, export_path, reference_export, storage):
    with h5py.File(export_path, "r+") as file:
        index = file["contents"][:]
        del file["contents"]
        if storage == "link":
            file["contents"] = h5py.ExternalLink(str(reference_export), "contents")
        elif storage == "external":
            file.create_dataset("contents", data=index, external=[("outside.bin", 0, len(index))])
        else:
            layout = h5py.VirtualLayout(index.shape, index.dtype)
            layout[:] = h5py.VirtualSource(reference_export, "contents", index.shape)
            file.create_virtual_dataset("contents", layout)
    assert_import_rejected(export_path, "is a link|not stored contiguously")


@pytest.mark.parametrize("name", ["../../../../out", "net/../../../../../out", "{directory}/out"])
def test_import_rejects_path_traversal(h5py, export_path, tmp_path, name):
    with h5py.File(export_path, "r+") as file:
        index = (
            file["contents"][:].tobytes().replace(b"net/model.safetensors", name.format(directory=tmp_path).encode())
        )
        del file["contents"]
        file["contents"] = np.frombuffer(index, np.uint8)
        file.attrs["contents_sha256"] = np.bytes_(hashlib.sha256(index).hexdigest())
    assert_import_rejected(export_path, "should match pattern")
    assert list(tmp_path.iterdir()) == [export_path]


def test_zarr_library_reads_every_array(reference_cache):
    group = zarr.open_group(reference_cache, mode="r")
    for model in Cache(reference_cache).list_models():
        for name in model.info.arrays:
            zarr_values = group[f"models/{model.info.fingerprint}/{name}"][:]
            np.testing.assert_array_equal(zarr_values, model.read_rows(name, np.arange(96)), strict=True)


@pytest.mark.parametrize("library", ["zarr", "h5py"])
def test_documented_snippets_read_same_values(cache_with_weights, export_path, library):
    shutil.copytree(cache_with_weights, "svcr-cache")
    snippets = re.findall(r"```python\n(.*?)```", CACHE_DOC_PATH.read_text(), re.DOTALL)
    (snippet,) = [code for code in snippets if f"import {library}" in code]
    namespace = {}
    exec(snippet.replace("refcoco/val", "toy/val").replace("yolov3u", "squares").replace("dinov2", "ink"), namespace)
    expected = read_cache_contents(cache_with_weights)
    for variable, model, array in [("boxes", "squares", "boxes"), ("features", "ink", "features")]:
        split_bytes = expected["toy/val", get_model(cache_with_weights, model).info.fingerprint, array]
        assert namespace[variable].tobytes() == split_bytes[: len(split_bytes) // 10]
