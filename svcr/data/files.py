"""Reading of untrusted files, with size limits and restricted unpickling."""

import io
import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO, NoReturn

from svcr.errors import SvcrError

MAX_ANNOTATION_BYTES = 2**30


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return the content of `path`. Raises ValueError, before reading, if it is not a file or exceeds `max_bytes`."""
    size = path.stat().st_size
    if not path.is_file():
        raise ValueError("it is not a file")
    if size > max_bytes:
        raise ValueError(f"its size, {size / 2**20:,.0f} MiB, is over the limit of {max_bytes // 2**20:,} MiB")
    return path.read_bytes()


def describe_error(error: Exception) -> str:
    """Return a short reason for `error`, to follow a file name in a message."""
    if isinstance(error, FileNotFoundError):
        return "no such file"
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(". \n")


@contextmanager
def open_annotation_file(path: Path, format_name: str, max_bytes: int = MAX_ANNOTATION_BYTES) -> Iterator[BinaryIO]:
    """Yield the content of `path` as a stream, and convert any exception in the block to an `SvcrError`.

    `format_name`, such as "a table", names the expected format in the error message.
    """
    try:
        yield io.BytesIO(read_bytes(path, max_bytes))
    except SvcrError:
        raise
    except Exception as error:  # Parsers raise many exception types for corrupt files.
        raise SvcrError(
            f"Cannot read {path} as {format_name}: {describe_error(error)}. Correct the file, or replace it."
        ) from error


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(
            f"it references the callable {module}.{name}, and only plain data is loaded because a pickle can run code"
        )


def unpickle_plain_data(stream: IO[bytes]) -> Any:
    """Load the next pickle in `stream`. Raises UnpicklingError if it references any class or function."""
    return _PlainDataUnpickler(stream, encoding="utf-8").load()


def decode_text(content: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32. Raises ValueError for a legacy code page, which cannot be detected reliably."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f'line {line_number} is not UTF-8 (in a spreadsheet, save as "CSV UTF-8")') from error
