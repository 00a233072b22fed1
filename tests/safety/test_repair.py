"""The README's commands, without model options, repair corrupt files or report them."""

import errno
import shutil
from pathlib import Path

import pytest
import toy

import svcr
from svcr import SvcrError
from svcr.cache.store import MANIFEST_FILE, Cache
from svcr.files import check_stale_lock


@pytest.fixture(scope="module")
def intact_project(shared, tmp_path_factory):
    """A directory with data/, YOLO weights, and an uncorrupted svcr-cache/ of built-in models."""
    directory = tmp_path_factory.mktemp("intact")
    toy.write_split(directory / "data", "toy/train", 2)
    shutil.copy(shared / "weights/yolov5n.pt", directory)
    models = {"detector": str(directory / "yolov5n.pt"), "experts": ["dinov2=facebook/dinov2-small"]}
    svcr.extract_features(
        "toy/train", data=directory / "data", cache=directory / "svcr-cache", size=64, expert_size=28, **models
    )
    return directory


@pytest.fixture
def cache(intact_project):
    """A copy of the intact cache and its data, in the working directory."""
    for name in ("data", "svcr-cache"):
        shutil.copytree(intact_project / name, name)
    return Path("svcr-cache")


def list_fingerprints(cache):
    return sorted(Cache(cache).manifest.models)


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("corrupt_file", [flip_bit, Path.unlink])
@pytest.mark.parametrize("pattern", [MANIFEST_FILE, "models/*/model.json", "models/*/weights/*.pt"])
def test_extract_repairs_cache_with_same_models(cache, command, pattern, corrupt_file):
    original = list_fingerprints(cache)
    corrupted_paths = list(cache.glob(pattern))
    for path in corrupted_paths:
        corrupt_file(path)
    result = command("extract", "--split", "toy/train")
    assert corrupted_paths and result.exit_code == 0, result.output
    assert list_fingerprints(cache) == original
    assert command("cache", "verify").exit_code == 0


def test_extract_requires_model_options_if_all_metadata_is_corrupt(cache, command, intact_project):
    original = list_fingerprints(cache)
    for path in [cache / MANIFEST_FILE, *cache.glob("models/*/model.json")]:
        flip_bit(path)
    assert "Name the models with --detector" in command("extract", "--split", "toy/train").output
    model_options = (
        f"--detector {intact_project}/yolov5n.pt --size 64 --expert dinov2=facebook/dinov2-small --expert-size 28"
    )
    assert command("extract", "--split", "toy/train", *model_options.split()).exit_code == 0
    assert list_fingerprints(cache) == original


@pytest.mark.parametrize("option", [("--size", 96), ("--expert-size", 42)])
def test_size_option_alone_applies_to_cached_models(cache, command, option):
    def list_sources():
        return [model.info.source for model in map(Cache(cache).get_model, list_fingerprints(cache))]

    original = list_sources()
    assert command("extract", "--split", "toy/train", *option).exit_code == 0
    assert set(list_sources()) == set(original) and len(list_sources()) > len(original)


def test_hub_model_commit_is_recorded(cache):
    models = map(Cache(cache).get_model, list_fingerprints(cache))
    (expert,) = [model.info for model in models if model.info.name == "dinov2"]
    assert len(expert.commit) == 40


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"[1]\n", b'{"epoch": "one"}\n', b"{}\n"])
@pytest.mark.parametrize("path", ["runs/latest.txt", "runs/001-paper/metrics.jsonl"])
def test_report_error_names_corrupt_run_file(project, command, path, content):
    Path(path).write_bytes(content)
    result = command("report")
    assert result.exit_code and Path(path).name in result.output


def test_stale_lock_error_names_file_and_owner():
    Path("cache.lock").write_text("4711\nnode-3\n")
    with pytest.raises(SvcrError, match=r"cache\.lock is held by 4711 node-3.*delete that file"):
        check_stale_lock(Path("cache.lock"))


@pytest.mark.parametrize("failing_file_name", ["weights.safetensors", "plot.pdf"])
def test_study_reports_full_disk_and_resumes(project, short_overrides, command, monkeypatch, failing_file_name):
    def replace_or_fail(path, target):
        if Path(target).name == failing_file_name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return Path.rename(path, target)

    Path("one.toml").write_text("[variants.only]")
    arguments = [
        "ablate",
        "one.toml",
        "--seeds",
        1,
        *(f"--set={key}={value}" for key, value in short_overrides.items()),
    ]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_fail)
        result = command(*arguments)
    assert result.exit_code and "No space left" in result.output and "Traceback" not in result.output
    assert command(*arguments).exit_code == 0
