import asyncio
import os
import signal
import socket
import threading
from functools import partial

import dask
import psutil
import pytest
import toy
from cache_probes import EventLog, InstrumentedDetector, wait_until
from distributed import Scheduler, Worker
from faults import PROCESS_CONTEXT, read_cache_contents

import svcr
from svcr.cluster import Cluster


def serve_scheduler(address_queue):
    async def run_server():
        options = {"host": "127.0.0.1", "port": 0, "dashboard": False, "dashboard_address": "127.0.0.1:0"}
        async with Scheduler(allowed_failures=1, **options) as scheduler:
            address_queue.put(scheduler.address)
            await scheduler.finished()

    asyncio.run(run_server())


def serve_worker(address, address_queue):
    async def run_server():
        async with Worker(address, host="127.0.0.1", nthreads=1, memory_limit=0) as worker:
            address_queue.put(worker.address)
            await worker.finished()

    asyncio.run(run_server())


class ExternalCluster:
    """A scheduler and two workers, each in its own process."""

    def __init__(self):
        self.processes = []
        self.address = self._start_process(serve_scheduler)
        for _ in range(2):
            self._start_process(serve_worker, self.address)

    def _start_process(self, target, *arguments):
        address_queue = PROCESS_CONTEXT.Queue()
        self.processes.append(PROCESS_CONTEXT.Process(target=target, args=(*arguments, address_queue)))
        self.processes[-1].start()
        return address_queue.get(timeout=120)


@pytest.fixture
def cluster():
    cluster = ExternalCluster()
    yield cluster
    for process in cluster.processes:
        process.kill()
        process.join()


def wait_for_both_workers(event_log, image_number):
    wait_until(lambda: len(set(event_log.list_pids("image"))) > 1)


def kill_first_worker(event_log, image_number):
    wait_for_both_workers(event_log, image_number)
    if image_number > 10 and os.getpid() == event_log.list_pids("image")[0]:
        os.kill(os.getpid(), signal.SIGKILL)


def kill_current_process(image_number):
    os.kill(os.getpid(), signal.SIGKILL)


def test_extraction_finishes_after_one_worker_is_killed(cluster, small_data, reference_cache, tmp_path):
    event_log = EventLog(tmp_path / "events.log")
    detector = InstrumentedDetector(event_log, partial(kill_first_worker, event_log))
    toy.extract_features(small_data, "cache", detector=detector, scheduler=cluster.address)
    workers = cluster.processes[1:]
    assert {worker.exitcode for worker in workers} == {None, -signal.SIGKILL}
    assert sorted(event_log.list_pids("load")) == sorted(worker.pid for worker in workers)
    assert read_cache_contents("cache") == read_cache_contents(reference_cache)


def test_task_that_kills_every_worker_raises_error(cluster, small_data, tmp_path):
    detector = InstrumentedDetector(EventLog(tmp_path / "events.log"), kill_current_process)
    with pytest.raises(svcr.SvcrError, match="Workers keep dying"):
        toy.extract_features(small_data, "cache", "toy/val", detector=detector, scheduler=cluster.address)


class PidDependentDetector(toy.SquareDetector):
    def identity(self):
        return {"weights": os.getpid()}


def test_worker_with_different_weights_is_rejected(cluster, small_data):
    with pytest.raises(svcr.SvcrError, match="not the same on this worker"):
        toy.extract_features(small_data, "cache", detector=PidDependentDetector(), scheduler=cluster.address)


def test_lost_scheduler_raises_error(cluster):
    results = Cluster(scheduler=cluster.address).run(abs, range(1000))
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        next(results)
        cluster.processes[0].kill()
        with pytest.raises(svcr.SvcrError, match="scheduler has gone"):
            list(results)


def test_unreachable_scheduler_raises_error():
    with socket.socket() as bound_socket, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(svcr.SvcrError, match="No Dask scheduler answers"):
            list(Cluster(scheduler=f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}").run(abs, [1]))


def log_worker_state(event_log, coordinator_pid, image_number):
    wait_for_both_workers(event_log, image_number)
    if event_log.list_pids("image").count(os.getpid()) == 1:
        event_log.append(f"gpu={os.environ['CUDA_VISIBLE_DEVICES']}")
        for process in (psutil.Process(), psutil.Process(coordinator_pid)):
            for connection in process.net_connections():
                if connection.status == psutil.CONN_LISTEN:
                    event_log.append(f"listens={connection.laddr.ip}")


def test_local_workers_get_one_gpu_each_listen_on_loopback_and_exit(small_data, reference_cache, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    event_log = EventLog(tmp_path / "events.log")
    environment = dict(os.environ)
    detector = InstrumentedDetector(event_log, partial(log_worker_state, event_log, os.getpid()))
    toy.extract_features(small_data, "cache", detector=detector, workers=2, device="cpu")

    assert read_cache_contents("cache") == read_cache_contents(reference_cache)
    assert dict(os.environ) == environment
    worker_pids = event_log.list_pids("load")
    assert len(worker_pids) == len(set(worker_pids) - {os.getpid()}) == 2
    assert not any(map(psutil.pid_exists, worker_pids))
    events = {line.split()[0] for line in event_log.path.read_text().splitlines()}
    assert events == {"load", "image", "gpu=5", "gpu=7", "listens=127.0.0.1"}


@pytest.mark.parametrize("threads_per_worker", [1, 2])
def test_task_prefetch_is_bounded(threads_per_worker):
    tasks = iter(range(1000))
    cleanup_event = threading.Event()
    results = Cluster().run(abs, tasks, threads_per_worker, cleanup=cleanup_event.set)
    next(results)
    results.close()
    assert next(tasks) <= 2 * threads_per_worker + 1
    assert cleanup_event.is_set()


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 1, "scheduler": "x"}, {"batch_size": -1}])
def test_invalid_cluster_options_are_rejected(small_data, options):
    with pytest.raises(svcr.SvcrError, match="--"):
        toy.extract_features(small_data, "cache", **options)
