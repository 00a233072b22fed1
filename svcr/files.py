"""Atomic writes, checksums, overwrite checks and the on-disk memoization cache."""

import glob
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from svcr.errors import SvcrError

TEMPORARY_SUFFIX = ".unfinished"


class CorruptFileError(SvcrError):
    """A stored file is missing or corrupt. The message is `path` followed by `reason`, such as "is missing"."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path} {self.reason}."


@contextmanager
def open_atomic_writer(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block exits without an exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `path` if the block exits without an exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    stale_pattern = f"{glob.escape(path.name)}.{'[a-z0-9_]' * 8}{TEMPORARY_SUFFIX}/"
    for stale_directory in path.parent.glob(stale_pattern):  # left by a killed writer
        shutil.rmtree(stale_directory)
    with TemporaryDirectory(TEMPORARY_SUFFIX, f"{path.name}.", path.parent) as temporary_parent:
        directory = Path(temporary_parent, "directory")
        directory.mkdir()
        yield directory
        directory.rename(path)


def check_output_path(path: Path, advice: str, is_replaceable: Callable[[Path], bool] | None = None) -> None:
    """Refuse to overwrite `path`. Every command calls this before it writes a file that the user named.

    Args:
        path: The file or directory that is about to be written.
        advice: A sentence that ends the error message, such as which option to change.
        is_replaceable: Tells whether an existing `path` is the command's own earlier output. If it is None, or
            cannot read `path`, nothing is replaced.
    """
    if not os.path.lexists(path):
        return
    with suppress(OSError, ValueError):
        if is_replaceable and is_replaceable(path):
            return
    detail = " and is not this command's earlier output" if is_replaceable else ""
    raise SvcrError(f"{path} already exists{detail}, so it is not overwritten. {advice}")


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    """Write `content` to `path`, so that readers never see a partial file. A string is encoded as UTF-8."""
    with open_atomic_writer(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def read_required_file(path: Path) -> bytes:
    """Return the bytes of `path`, or raise `CorruptFileError` if it is missing."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise CorruptFileError(path, "is missing") from None


def get_directory_size(directory: Path) -> int:
    """Return the total size in bytes of the files under `directory`."""
    total_bytes = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):  # a concurrent writer may delete its temporary files
            total_bytes += path.stat().st_size if path.is_file() else 0
    return total_bytes


def hash_json(content: Any) -> str:
    """Return the SHA-256 hex digest of `content` serialized as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_with_checksum(path: Path, content: Any) -> None:
    """Atomically write `content` as JSON, together with its SHA-256 checksum."""
    write_atomically(path, json.dumps({"sha256": hash_json(content), "content": content}))


def read_with_checksum(path: Path) -> Any:
    """Return the content that `write_with_checksum` wrote, or raise `CorruptFileError`."""
    try:
        envelope = json.loads(read_required_file(path))
        if envelope["sha256"] == hash_json(envelope["content"]):
            return envelope["content"]
    except (ValueError, KeyError, TypeError):
        pass
    raise CorruptFileError(path, "fails its checksum")


def require_format(path: str | Path, kind: str, version: int, max_version: int) -> None:
    """Raise `SvcrError` unless 1 <= `version` <= `max_version`. `kind` names the format, such as "cache"."""
    if version not in range(1, max_version + 1):
        raise SvcrError(
            f"{path} has {kind} format {version}, but this svcr supports up to format {max_version}. Upgrade svcr."
        )


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link `source` to `target`, or copy it if linking fails. Neither may be modified in place afterwards."""
    with open_atomic_writer(target) as temporary_path:
        try:
            os.link(source, temporary_path)
        except OSError:
            shutil.copyfile(source, temporary_path)


def remove_temporary_files(path: Path) -> None:
    """Delete the temporary files that a killed `open_atomic_writer(path)` left behind."""
    for temporary_path in path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}{TEMPORARY_SUFFIX}"):
        temporary_path.unlink(missing_ok=True)


def get_user_cache_directory() -> Path:
    """Return `$XDG_CACHE_HOME/svcr`, which defaults to `~/.cache/svcr`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "svcr"


def memoize_on_disk[Value](namespace: str, key: Any, compute: Callable[[], Value]) -> Value:
    """Return `compute()`, stored in the user's cache directory under `key`. Both must be JSON-serializable.

    An entry only saves time, so one that is missing, corrupt or unwritable is computed again.
    """
    path = get_user_cache_directory() / namespace / f"{hash_json(key)}.json"
    with suppress(CorruptFileError, OSError):
        return read_with_checksum(path)
    value = compute()
    with suppress(OSError):
        write_with_checksum(path, value)
    return value


def get_file_stamp(path: str | Path) -> str:
    """Return a value that changes whenever the file is written, even if its modification time is restored."""
    stat_result = os.stat(path)  # noqa: PTH116 (a Path for each of 200,000 files costs more than the call)
    return f"{stat_result.st_size}:{stat_result.st_mtime_ns}:{stat_result.st_ctime_ns}"


def check_stale_lock(lock_path: Path) -> None:
    """Raise `SvcrError` if the file at `lock_path` names a lock holder.

    On a file system without flock, a lock file contains its holder's name, and a killed job does not delete it.
    """
    with suppress(FileNotFoundError):
        if holder := " ".join(lock_path.read_text(errors="replace").split()):
            raise SvcrError(
                f"{lock_path} is held by {holder[:100]}, and this file system cannot report whether that job is "
                "running. Run this command again after it exits. If it was killed, delete that file first."
            )
