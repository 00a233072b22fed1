import errno
import json
import os
import re
import resource
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import toy
from cache_probes import EventLog, InstrumentedDetector, flip_bit, get_model, train_one_epoch, wait_until
from faults import PROCESS_CONTEXT, DetectorWithWeights, FaultInjector, read_cache_contents

import svcr
from svcr.cache.arrays import DiskRows
from svcr.cache.store import MANIFEST_FILE
from svcr.files import CorruptFileError


@pytest.fixture(scope="module")
def injector(tmp_path_factory):
    return FaultInjector(tmp_path_factory.mktemp("injector"), seed=1)


def find_corrupt_paths(cache):
    return {error.path for error in svcr.verify_cache(cache)}


def test_extraction_recovers_from_random_kills(injector):
    assert "refused" in [injector.kill_extraction() for _ in range(4)]


def test_extraction_repairs_random_corruption_of_each_file_type(injector):
    file_by_type = {
        (re.sub(r"[0-9a-f]{16,}|[\d.]+", "", file.name), len(file.parts)): file for file in injector.list_files()
    }
    assert {injector.corrupt_file(file) for file in file_by_type.values()} == {"refused", "read correctly"}


def test_training_and_evaluation_reject_flipped_bit(cache, monkeypatch):
    run = train_one_epoch(cache)
    ink = get_model(cache, "ink")
    for chunk_index in ink.records:
        flip_bit(ink.get_chunk_path("features", chunk_index))
    for memory_gb in ("1", "0"):
        monkeypatch.setenv("SVCR_MEMORY_GB", memory_gb)
        for operation in (train_one_epoch, lambda cache: svcr.evaluate(run, cache=cache)):
            with pytest.raises(CorruptFileError, match="fails its checksum"):
                operation(cache)


@pytest.mark.parametrize("corrupt", [lambda path: path.write_bytes(b""), lambda path: path.unlink()])
def test_disk_rows_reject_chunk_corrupted_after_verification(cache, corrupt):
    ink = get_model(cache, "ink")
    rows = DiskRows(ink, "features", np.arange(4), 8)
    corrupt(ink.get_chunk_path("features", 0))
    with pytest.raises(CorruptFileError):
        rows.read_rows(np.arange(4))


@pytest.mark.parametrize("chunk_index", [0, 2])
def test_verify_reports_chunk_deleted_with_its_record(small_data, cache, reference_cache, chunk_index):
    model = get_model(cache, "squares")
    deleted_paths = {
        model.get_record_path(chunk_index),
        *(model.get_chunk_path(array, chunk_index) for array in model.info.arrays),
    }
    for path in deleted_paths:
        path.unlink()
    assert deleted_paths <= find_corrupt_paths(cache)
    assert toy.extract_features(small_data, cache).computed == len(
        get_model(reference_cache, "squares").records[chunk_index].keys
    )
    assert find_corrupt_paths(cache) == set()
    assert read_cache_contents(cache) == read_cache_contents(reference_cache)


def test_multiple_corrupt_files_are_reported_and_repaired_together(small_data, cache, reference_cache):
    squares, ink, colour = (get_model(cache, name) for name in ("squares", "ink", "colour"))
    corrupted_paths = {
        cache / MANIFEST_FILE,
        squares.get_chunk_path("boxes", 1),
        ink.get_chunk_path("features", 1),
        colour.get_chunk_path("features", 0),
    }
    for path in corrupted_paths:
        flip_bit(path)
    assert find_corrupt_paths(cache) == corrupted_paths
    flip_bit(colour.directory / "model.json")
    toy.extract_features(small_data, cache)
    assert find_corrupt_paths(cache) == set()
    assert read_cache_contents(cache) == read_cache_contents(reference_cache)


def test_extraction_drops_corrupt_chunks_that_no_split_uses(data):
    for seed in (1, 2):
        toy.write_split(data, "toy/val", 3, seed=seed)
        cache = toy.extract_features(data, "cache", "toy/val").cache
    flip_bit(get_model(cache, "ink").get_chunk_path("features", 0))
    assert toy.extract_features(data, cache, "toy/val").computed == 0
    assert find_corrupt_paths(cache) == set()


def test_stored_weights_are_repaired_from_renamed_file(small_data, tmp_path):
    (tmp_path / ".first.pt").write_bytes(b"some weights")
    toy.extract_features(small_data, "cache", "toy/val", detector=DetectorWithWeights(tmp_path / ".first.pt"))
    shutil.rmtree(get_model("cache", "squares").directory / "weights")
    assert len(find_corrupt_paths("cache")) == 1
    renamed = (tmp_path / ".first.pt").rename("second.pt")
    toy.extract_features(small_data, "cache", "toy/val", detector=DetectorWithWeights(renamed))
    assert find_corrupt_paths("cache") == set()


def test_verify_accepts_equivalent_zarr_metadata(cache):
    path = get_model(cache, "ink").directory / "features/zarr.json"
    metadata = json.loads(path.read_text())
    del metadata["attributes"]
    path.write_text(json.dumps(metadata, sort_keys=True))
    assert find_corrupt_paths(cache) == set()


def test_sigint_keeps_completed_chunks(small_data, reference_cache, tmp_path, request):
    # A shell's background job inherits an ignored SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))

    def send_sigint(image_number):
        if image_number == 40:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        toy.extract_features(
            small_data, "cache", detector=InstrumentedDetector(EventLog(tmp_path / "events.log"), send_sigint)
        )
    assert toy.extract_features(small_data, "cache").computed == 74 - 32
    assert read_cache_contents("cache") == read_cache_contents(reference_cache)


def assert_fails_on_full_disk(max_file_size, operation):
    """Limit files to `max_file_size` bytes. The limit is permanent, so call this in a subprocess."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
    with pytest.raises(OSError) as exception_info:
        operation()
    assert exception_info.value.errno == errno.EFBIG


def succeeds_in_subprocess(target, *arguments):
    process = PROCESS_CONTEXT.Process(target=target, args=arguments)
    process.start()
    process.join()
    return process.exitcode == 0


@pytest.mark.parametrize("max_file_size", [10, 1000, 20_000])  # fails in the manifest, the image survey, or a chunk
def test_extraction_resumes_after_full_disk(small_data, reference_cache, tmp_path, max_file_size):
    cache = tmp_path / "cache"
    assert succeeds_in_subprocess(
        assert_fails_on_full_disk, max_file_size, partial(toy.extract_features, small_data, cache)
    )
    assert not list(cache.rglob("*.unfinished"))
    toy.extract_features(small_data, cache)
    assert read_cache_contents(cache) == read_cache_contents(reference_cache)
    assert find_corrupt_paths(cache) == set()


def test_export_on_full_disk_leaves_no_file(reference_cache, tmp_path):
    assert succeeds_in_subprocess(
        assert_fails_on_full_disk, 30_000, partial(svcr.export_cache, tmp_path / "out.h5", reference_cache)
    )
    assert list(tmp_path.iterdir()) == []


def pause_in_second_chunk(event_log, image_number):
    if image_number == 33:
        event_log.append("paused")
        wait_until(lambda: event_log.count_events("resume"))


def start_paused_extraction(event_log, data, cache, splits):
    detector = InstrumentedDetector(event_log, partial(pause_in_second_chunk, event_log))
    process = PROCESS_CONTEXT.Process(
        target=toy.extract_features, args=(data, cache, splits), kwargs={"detector": detector}
    )
    process.daemon = True
    process.start()
    wait_until(lambda: event_log.count_events("paused"))
    return process


def test_concurrent_extraction_waits_for_lock_and_reuses_rows(small_data, reference_cache, tmp_path, monkeypatch):
    event_log = EventLog(tmp_path / "events.log")
    cache = tmp_path / "cache"
    first_process = start_paused_extraction(event_log, small_data, cache, "toy/train")
    monkeypatch.setattr("svcr.cache.writer.log.info", lambda *arguments: event_log.append("resume"))
    assert toy.extract_features(small_data, cache).computed == 10
    first_process.join()
    assert first_process.exitcode == 0
    assert read_cache_contents(cache) == read_cache_contents(reference_cache)


def test_training_during_extraction_accepts_only_complete_splits(data, cache, tmp_path):
    toy.write_split(data, "more/train", 40, seed=7)
    run_before = train_one_epoch(cache)
    event_log = EventLog(tmp_path / "events.log")
    extraction = start_paused_extraction(event_log, data, cache, "more/train")
    with pytest.raises(svcr.SvcrError, match="for 8 of 104 images"):
        train_one_epoch(cache)
    run_during = svcr.train_model("toy/train", cache=cache, recipe=run_before.recipe)
    event_log.append("resume")
    extraction.join()
    assert len({(run.folder / "weights.safetensors").read_bytes() for run in (run_before, run_during)}) == 1
    assert find_corrupt_paths(cache) == set()
