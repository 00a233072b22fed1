"""Mapping a function over tasks, in this process, on a local Dask cluster or on an existing scheduler."""

import asyncio
import itertools
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from svcr.device import parse_device, require_device
from svcr.errors import SvcrError

LOOPBACK_ADDRESS = "127.0.0.1"
VISIBLE_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
# SIGINT reaches the whole process group. Workers ignore it, to avoid a traceback each; this process stops them.
IGNORE_SIGINT_SCRIPT = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
POLL_INTERVAL_SECONDS = 2  # the longest delay before a newly joined worker receives tasks
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cluster:
    """Where tasks run. Without `workers` or `scheduler`, they run in this process.

    Attributes:
        workers: The number of worker processes in a new local Dask cluster.
        scheduler: The address of an existing Dask scheduler.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
    """

    workers: int | None = None
    scheduler: str | None = None
    device: str = "auto"

    def __post_init__(self) -> None:
        if self.workers is not None and self.scheduler:
            raise SvcrError("Pass --workers to start a cluster or --scheduler to connect to one, not both.")
        if self.workers is not None and self.workers < 1:
            raise SvcrError("--workers must be at least 1.")
        if self.scheduler:
            parse_device(self.device)  # remote workers may have devices that this machine lacks
        else:
            require_device(self.device)

    @property
    def task_device(self) -> str:
        """The device name to use inside a task. It has no index on local workers, which each see only one GPU."""
        return self.device.partition(":")[0] if self.workers else self.device

    def run[Task, Result](
        self,
        function: Callable[[Task], Result],
        tasks: Iterable[Task],
        threads_per_worker: int = 1,
        cleanup: Callable[[], None] = lambda: None,
    ) -> Generator[Result, None, None]:
        """Yield `function(task)` for each of `tasks`, in order of completion.

        Args:
            function: Must be picklable if it runs on Dask.
            tasks: Consumed lazily.
            threads_per_worker: The number of concurrent tasks in this process or in each local worker.
            cleanup: Called at the end in each process that outlives the job: this one, or the scheduler's workers.
        """
        with ExitStack() as stack:
            if self.workers or self.scheduler:
                client = self._connect(stack, threads_per_worker)
                if self.scheduler:
                    stack.callback(_run_cleanup_on_workers, client, cleanup)
                yield from _run_on_dask(client, function, tasks)
                return
            stack.callback(cleanup)
            if threads_per_worker == 1:
                yield from map(function, tasks)
            else:
                executor = ThreadPoolExecutor(threads_per_worker)
                stack.callback(executor.shutdown, cancel_futures=True)
                yield from _map_with_backpressure(executor, function, tasks, lambda: threads_per_worker)

    def _connect(self, stack: ExitStack, threads_per_worker: int) -> Any:
        from distributed import Client

        address = self.scheduler or stack.enter_context(
            _start_local_cluster(self.workers or 1, threads_per_worker, self.device)
        )
        try:
            return stack.enter_context(Client(address, set_as_default=False))
        except (OSError, ValueError) as error:
            raise SvcrError(
                f"No Dask scheduler answers at {address}: {error}. Start one, or correct --scheduler."
            ) from None


def _run_on_dask[Task, Result](
    client: Any, function: Callable[[Task], Result], tasks: Iterable[Task]
) -> Iterator[Result]:
    from distributed import KilledWorker

    disconnected_error = SvcrError(
        "The Dask scheduler has gone offline. Completed tasks are saved: run the same command again."
    )

    def count_worker_threads() -> int:
        if client.status != "running":
            raise disconnected_error
        try:
            return sum(client.nthreads().values())
        except OSError:
            raise disconnected_error from None

    if not count_worker_threads():
        log.info("Waiting for a worker to join the cluster")
    try:
        yield from _map_with_backpressure(client.get_executor(pure=False), function, tasks, count_worker_threads)
    except CancelledError:
        raise disconnected_error from None
    except KilledWorker:
        raise SvcrError(
            "Workers keep dying on one task, which usually means that they are out of memory. "
            "Completed tasks are saved: run the same command with fewer workers."
        ) from None


def _run_cleanup_on_workers(client: Any, cleanup: Callable[[], None]) -> None:
    with suppress(OSError):  # a disconnected cluster needs no cleanup
        if client.status == "running":
            client.run(cleanup, on_error="ignore")


def _map_with_backpressure[Task, Result](
    executor: Executor, function: Callable[[Task], Result], tasks: Iterable[Task], count_threads: Callable[[], int]
) -> Iterator[Result]:
    """Yield results as they complete, with at most `2 * count_threads() + 1` tasks in flight to bound memory."""
    pending = iter(tasks)
    running: set[Future[Result]] = set()
    while True:
        submit_count = max(0, 2 * count_threads() + 1 - len(running))
        # `partial` stops Dask from searching the task argument for keys and subgraphs.
        running |= {executor.submit(partial(function, task)) for task in itertools.islice(pending, submit_count)}
        if not running:
            return
        finished, running = wait(running, POLL_INTERVAL_SECONDS, FIRST_COMPLETED)
        for future in sorted(finished, key=lambda future: future.exception() is not None):
            yield future.result()  # failures are sorted last, so that no completed result is lost


@contextmanager
def _start_local_cluster(worker_count: int, threads_per_worker: int, device: str) -> Iterator[Any]:
    """Start spawned worker processes on the loopback interface, and divide the GPUs and CPU cores among them."""
    import dask
    from distributed import Nanny, Scheduler, SpecCluster

    gpu_ids = _list_gpu_ids(device)
    spawn_lock = asyncio.Lock()

    class GpuNanny(Nanny):
        """Spawns its worker with one GPU visible. Dask applies `env` only after it imports the user's script."""

        async def instantiate(self) -> Any:
            async with spawn_lock:  # workers inherit the variable from this process, so they start serially
                with _preserve_environment([VISIBLE_GPUS_VARIABLE]):
                    os.environ[VISIBLE_GPUS_VARIABLE] = gpu_ids[self.name % len(gpu_ids)]
                    return await super().instantiate()

    # Task errors arrive with the results. Worker logs would only add failed heartbeats during scheduler shutdown.
    worker_options = {
        "host": LOOPBACK_ADDRESS,
        "nthreads": threads_per_worker,
        "memory_limit": 0,
        "silence_logs": logging.CRITICAL,
    }
    worker_spec = {"cls": GpuNanny if gpu_ids else Nanny, "options": worker_options | {"preload": IGNORE_SIGINT_SCRIPT}}
    scheduler_options = {
        "host": LOOPBACK_ADDRESS,
        "port": 0,
        "dashboard": False,
        "dashboard_address": f"{LOOPBACK_ADDRESS}:0",
    }
    omp_thread_count = str(max(1, torch.get_num_threads() // worker_count))
    dask_variables = ["PYTHONHASHSEED", "DASK_PARENT", "__DASK_PARENT_PID"]
    dask_variables += dask.config.get("distributed.nanny.pre-spawn-environ")
    with (
        _preserve_environment([*THREAD_VARIABLES, *dask_variables]),  # workers inherit them from this process
        dask.config.set({"distributed.diagnostics.nvml": False}),  # a failed NVML query would stop the cluster
    ):
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, omp_thread_count))
        specs = dict.fromkeys(range(worker_count), worker_spec)
        with SpecCluster(
            specs, {"cls": Scheduler, "options": scheduler_options}, silence_logs=logging.ERROR
        ) as cluster:
            yield cluster


def _list_gpu_ids(device: str) -> list[str]:
    """Return the CUDA_VISIBLE_DEVICES entries of the GPUs that workers use for `device`."""
    gpu_count = torch.cuda.device_count()
    visible_ids = os.environ.get(VISIBLE_GPUS_VARIABLE)
    gpu_ids = visible_ids.split(",")[:gpu_count] if visible_ids else [str(index) for index in range(gpu_count)]
    requested_index = parse_device(device).index
    return gpu_ids if requested_index is None else [gpu_ids[requested_index]]


@contextmanager
def _preserve_environment(names: Iterable[str]) -> Iterator[None]:
    """Restore the environment variables `names` when the block exits."""
    original_values = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in original_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
