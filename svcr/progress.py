"""Progress of long operations: a bar on a terminal, and periodic log lines where stderr is redirected."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

LOG_INTERVAL_SECONDS = 10.0
BAR_DELAY_SECONDS = 1.0
LINE_FORMAT = "{desc}: {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]"
FIRST_BATCH_FORMAT = "{desc}: in progress [{elapsed}]"  # a count that stays at 0 looks like a deadlock
log = logging.getLogger(__name__)


def is_stderr_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())


@contextmanager
def report_progress(description: str, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that adds to the count of completed `unit`s. `total` is None if it is unknown."""
    scale_unit = unit == "B"
    if is_stderr_terminal():
        with tqdm(
            desc=description, total=total, unit=unit, unit_scale=scale_unit, leave=False, delay=BAR_DELAY_SECONDS
        ) as bar:
            yield bar.update
        return

    count = 0
    start_time = time.monotonic()
    finished = threading.Event()

    def add_progress(increment: int) -> None:
        nonlocal count
        count += increment

    def log_periodically() -> None:  # on a timer, because one update can take minutes
        while not finished.wait(LOG_INTERVAL_SECONDS):
            options = {"prefix": description, "unit": unit, "unit_scale": scale_unit, "bar_format": LINE_FORMAT}
            options |= {} if count else {"bar_format": FIRST_BATCH_FORMAT}
            log.info("%s", tqdm.format_meter(count, total, time.monotonic() - start_time, **options))

    timer = threading.Thread(target=log_periodically, daemon=True)
    timer.start()
    try:
        yield add_progress
    finally:
        finished.set()
        timer.join()


def track_progress[Item](items: Iterable[Item], description: str, total: int, unit: str) -> Generator[Item]:
    """Yield `items`, counting each as one completed `unit` when the next is requested.

    A caller that keeps the generator in a variable must close it, or a traceback can keep its timer running.
    """
    with report_progress(description, total, unit) as add_progress:
        for item in items:
            yield item
            add_progress(1)
