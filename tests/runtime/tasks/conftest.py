import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import lowcast

_HTTP = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


class Farm:
    """A scheduler on loopback, and worker processes that each see a folder of their own."""

    def __init__(self, folder):
        from distributed import Client, LocalCluster

        self.folder, self.processes = folder, []
        self.scheduler = LocalCluster(n_workers=0, host="127.0.0.1", scheduler_kwargs=_HTTP, silence_logs=50)
        self.address, self.client = self.scheduler.scheduler_address, Client(self.scheduler, set_as_default=False)

    def fill(self, count):
        self.processes = [each for each in self.processes if each.poll() is None]
        while len(self.processes) < count:
            self.start_worker()
        self.client.wait_for_workers(count, timeout=120)

    def start_worker(self):
        home = tempfile.mkdtemp(dir=self.folder)
        words = ["--host", "127.0.0.1", "--nthreads", "1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        # One BLAS thread is what Dask's own launcher gives a worker.
        settings = {"TMPDIR": home, "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": str(Path(lowcast.__file__).parents[1])}
        command = [sys.executable, "-m", "dask", "worker", self.address, "--no-nanny", *words]
        self.processes.append(subprocess.Popen(command, cwd=home, env=os.environ | settings, stderr=subprocess.DEVNULL))

    def kill_worker(self):
        (process := self.processes.pop(0)).kill()
        process.wait()

    def close(self):
        while self.processes:
            self.kill_worker()
        self.client.close()
        self.scheduler.close()


@pytest.fixture(scope="module")
def _farm(tmp_path_factory):
    pytest.importorskip("distributed")
    yield (farm := Farm(tmp_path_factory.mktemp("workers")))
    farm.close()


@pytest.fixture
def farm(_farm):
    _farm.fill(2)
    return _farm


@pytest.fixture
def empty_farm(tmp_path):
    pytest.importorskip("distributed")
    yield (farm := Farm(tmp_path))
    farm.close()
