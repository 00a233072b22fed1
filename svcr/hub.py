"""Downloading models from the Hugging Face hub."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from svcr.progress import is_stderr_terminal, report_progress

# httpcore passes the timeout to epoll, which overflows above 2^31 ms. Mirrors advise larger values to mean "none".
MAX_TIMEOUT_SECONDS = 7 * 24 * 3600
log = logging.getLogger(__name__)


def find_snapshot(repository: str, revision: str | None, filename: str) -> Path | None:
    """Return the directory of a downloaded snapshot that contains `filename`, without using the network."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repository, filename, revision=revision)
    return Path(path).parent if isinstance(path, str) else None


def download_snapshot(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Download the files of `repository` that match the glob `patterns`, and return their directory."""
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)
    log.info("Downloading %s from the Hugging Face hub", repository)
    with ExitStack() as stack:
        if not is_stderr_terminal():  # the hub's bars would write carriage returns to a log file
            stack.enter_context(disable_progress_bars())
            stack.enter_context(report_progress(f"Downloading {repository}", None, "B"))
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
