"""Helpers for cache tests, including a toy detector that logs its calls from any process."""

import os
import time

import toy
from filelock import FileLock

import svcr
from svcr.cache.store import Cache, select_model

ONE_EPOCH_OVERRIDES = toy.TINY_OVERRIDES | {"epochs": 1}
TIMEOUT_SECONDS = 120


class EventLog:
    """A file to which any process can append events."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def append(self, event):
        with self.path.open("a") as file:
            file.write(f"{event} {os.getpid()}\n")

    def list_pids(self, event):
        """Return the process ID of each occurrence of `event`, in order."""
        lines = [line.split() for line in self.path.read_text().splitlines()]
        return [int(pid) for name, pid in lines if name == event]

    def count_events(self, event):
        return len(self.list_pids(event))


class InstrumentedDetector(toy.SquareDetector):
    """Calls `on_image(image_number)` before each image, counting from 1 across all processes."""

    def __init__(self, event_log, on_image=None):
        super().__init__()
        self.event_log = event_log
        self.on_image = on_image

    def load(self, device):
        self.event_log.append("load")
        super().load(device)

    def prepare(self, image):
        # Without the lock, two threads could both append before either counts, and get the same image_number.
        with FileLock(f"{self.event_log.path}.lock"):
            self.event_log.append("image")
            image_number = self.event_log.count_events("image")
        if self.on_image:
            self.on_image(image_number)
        return super().prepare(image)


def wait_until(condition):
    """Poll `condition()` until it is true, for at most TIMEOUT_SECONDS."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT_SECONDS} s"
        time.sleep(0.01)


def get_model(cache, name):
    """Return the arrays of the only model called `name` in the cache directory."""
    return select_model(Cache(cache).list_models(), name, "model", "a name")


def snapshot_files(directory):
    """Return the modification time and content of everything in `directory`, by path."""
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in directory.rglob("*")}


def flip_bit(path, byte_index=10):
    """Flip the lowest bit of one byte of a file."""
    content = bytearray(path.read_bytes())
    content[byte_index] ^= 1
    path.write_bytes(content)


def train_one_epoch(cache, **overrides):
    """Train a tiny model on `cache`, and return its run."""
    return svcr.train_model(cache=cache, overrides=ONE_EPOCH_OVERRIDES | overrides)
