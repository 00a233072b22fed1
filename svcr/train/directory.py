"""Choosing and locking the directory that a training writes to."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from svcr import defaults
from svcr.errors import SvcrError
from svcr.files import check_output_path, check_stale_lock
from svcr.runs.run import LOCK_FILE, RECORD_FILE, Run, contains_only_initial_files

OVERWRITE_ADVICE = (
    "Choose another --out. An unfinished run resumes only with its own seed, recipe, splits, plugins and precision, "
    "and only if no other process is training it."
)

ResumePredicate = Callable[[Run], bool]


@contextmanager
def lock_output_directory(out: str | Path | None, run_name: str, can_resume: ResumePredicate) -> Iterator[Path]:
    """Lock and yield `out` or, without it, the first available directory named runs/NNN-`run_name`.

    Raises:
        SvcrError: If `out` is locked, or contains anything that training must not overwrite.
    """
    candidates = itertools.repeat(Path(out)) if out else _iterate_numbered_directories(run_name)
    for directory in candidates:
        with try_lock_directory(directory, can_resume) as is_acquired:
            if is_acquired:
                yield directory
                return
        if out:
            check_output_path(directory, OVERWRITE_ADVICE)  # returns only if it was just deleted, so try again


@contextmanager
def try_lock_directory(directory: Path, can_resume: ResumePredicate) -> Iterator[bool]:
    """Lock `directory` without blocking, and yield whether the caller may train in it.

    Args:
        directory: A run directory, which is created if it does not exist.
        can_resume: Tells whether the caller's training can resume the run that `directory` already contains.
    """
    if not _is_available(directory, can_resume):
        yield False
        return
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        check_stale_lock(directory / LOCK_FILE)
        yield False
        return
    try:
        yield _is_available(directory, can_resume)  # another process may have written to it before the lock
    finally:
        lock.release()


def _is_available(directory: Path, can_resume: ResumePredicate) -> bool:
    """Return whether `directory` is new or empty, or its run is resumable or stopped in its first epoch."""
    if (directory / RECORD_FILE).exists():
        try:
            run = Run(directory)
        except SvcrError:
            return False
        return can_resume(run) or run.is_safe_to_overwrite()
    if not directory.is_dir():
        return not directory.exists()
    filenames = {path.name for path in directory.iterdir()}
    return not filenames or (LOCK_FILE in filenames and contains_only_initial_files(filenames - {LOCK_FILE}))


def _iterate_numbered_directories(run_name: str) -> Iterator[Path]:
    """Yield the existing runs/NNN-`run_name`, which may be resumable, and then new ones numbered after all runs."""
    existing_directories = sorted(Path(defaults.RUNS_DIRECTORY).glob("[0-9][0-9][0-9]-*"))
    yield from (directory for directory in existing_directories if directory.name[4:] == run_name)
    last_number = int(existing_directories[-1].name[:3]) if existing_directories else 0
    for number in itertools.count(last_number + 1):
        yield Path(defaults.RUNS_DIRECTORY, f"{number:03d}-{run_name}")
