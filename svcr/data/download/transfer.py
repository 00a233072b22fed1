"""An HTTP download that retries transient failures and resumes from the last received byte."""

import io
from collections.abc import Callable
from http import HTTPStatus
from typing import IO

import requests
import tenacity

MAX_ATTEMPTS = 7
BACKOFF = tenacity.wait_exponential(multiplier=0.25) + tenacity.wait_random(0, 0.25)
MAX_RETRY_AFTER_SECONDS = 120
TIMEOUT_SECONDS = (10, 60)  # (connect, read)


class TransientError(Exception):
    """A failure that a retry may fix, such as a dropped connection or an overloaded server."""

    def __init__(self, cause: str, retry_after_seconds: int = 0) -> None:
        super().__init__(cause)
        self.retry_after_seconds = retry_after_seconds


def _compute_retry_delay(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    return max(BACKOFF(state), min(getattr(error, "retry_after_seconds", 0), MAX_RETRY_AFTER_SECONDS))


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(TransientError),
    stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
    wait=_compute_retry_delay,
    reraise=True,
)
def fetch_url(
    session: requests.Session,
    url: str,
    sink: IO[bytes],
    max_bytes: int,
    on_progress: Callable[[int], object] = lambda size: None,
) -> None:
    """Download `url` into `sink`, resuming after any bytes that `sink` already contains.

    Args:
        session: Sends the request.
        url: The address of the file.
        sink: A seekable binary stream. It is truncated if the server cannot resume.
        max_bytes: The maximum size of the file.
        on_progress: Called with the size in bytes of each received chunk.

    Raises:
        TransientError: All `MAX_ATTEMPTS` attempts failed.
        ValueError: The failure is permanent, such as a 404 or a file over `max_bytes`.
    """
    offset = sink.seek(0, io.SEEK_END)
    # Ranges count the bytes as sent, so the server must not compress them.
    headers = {"Accept-Encoding": "identity"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
    try:
        with session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
            _check_status(response)
            if not response.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
                sink.truncate(sink.seek(0))
                if response.status_code != HTTPStatus.OK:
                    raise TransientError("the server's Content-Range does not match the requested range")
            for chunk in response.iter_content(2**16):
                sink.write(chunk)
                if sink.tell() > max_bytes:
                    raise ValueError(f"it is over the limit of {max_bytes // 2**20:,} MiB")
                on_progress(len(chunk))
    except requests.RequestException as error:
        raise TransientError(f"the connection failed ({type(error).__name__})") from error


def _check_status(response: requests.Response) -> None:
    status = response.status_code
    cause = f"the server returned {status} {response.reason}"
    if status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500:
        seconds = response.headers.get("Retry-After", "")
        raise TransientError(cause, int(seconds) if seconds.isdecimal() else 0)
    if status >= 400 and status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        raise ValueError(cause)
