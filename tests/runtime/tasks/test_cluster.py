import socket
import sys
from collections import Counter

import numpy as np
import pytest

import lowcast
from lowcast.runtime.tasks import cluster, open_executor, worker
from tests.models import graph, mlp, on_disk, samples
from tests.runtime.tasks.links import slow_link
from tests.runtime.tasks.searches import SEARCHES, figures, once_at, search, written


@pytest.mark.parametrize("name", SEARCHES)
def test_a_cluster_writes_the_local_bytes(farm, name, monkeypatch):
    arguments = search(name)
    local = lowcast.lower(output="local/m.onnx", **arguments)
    assert local.plan.nodes or name in ("wide", "branches")
    monkeypatch.setattr(cluster, "_SCATTER_BYTES", 100_000)  # so that the weights go in several portions
    remote = lowcast.lower(output="remote/m.onnx", scheduler=farm.address, **arguments)
    assert written("remote") == written("local")
    assert (figures(remote), remote.notes) == (figures(local), local.notes)


def test_each_worker_gets_the_model_once_and_does_the_work(farm, monkeypatch):
    arguments, uploaded, kept = search("fp16"), [], Counter()
    scatter, submit = cluster.Cluster._scatter, cluster.Cluster._submit

    def counting_uploads(self, parts):
        uploaded.extend((digest, contents.tobytes()) for digest, contents in parts.items())
        return scatter(self, parts)

    def counting_copies(self, function, *given, on=None):
        if function is worker.keep:
            kept.update((on, digest) for digest in given[0])
        return submit(self, function, *given, on=on)

    monkeypatch.setattr(cluster.Cluster, "_scatter", counting_uploads)
    monkeypatch.setattr(cluster.Cluster, "_submit", counting_copies)
    monkeypatch.setattr("lowcast.runtime.emulator.Session", None)  # so nothing can be emulated here
    assert lowcast.lower(scheduler=farm.address, **arguments).verdict == "pass"
    everything = b"".join(contents for _, contents in uploaded)
    assert [everything.count(weight.raw_data) for weight in arguments["model"].graph.initializer] == [1] * 4
    assert [everything.count(sample["h0"].tobytes()) for sample in arguments["data"]] == [1] * 8
    assert kept == {(address, digest): 1 for address in farm.client.nthreads() for digest, _ in uploaded}
    assert not list(farm.folder.rglob("lowcast-*"))


def test_compare_takes_this_process_s_compute_type_along(farm):
    model, data = mlp(), samples(h0=(4, 16))
    with lowcast.compute_type("bfloat16"):
        local, remote = (lowcast.compare(model, model, data=data, scheduler=each) for each in (None, farm.address))
    assert remote == local and 30 < remote.sqnr_db < 60


def test_a_bad_sample_is_named(farm, cli):
    model = graph("(int64[n] at) => (float[n] y) { y = Gather(table, at) }", table=np.ones(4, np.float32))
    path, folder = on_disk(model, [{"at": np.array([at])} for at in (0, 1, 9, 2, 8)])
    code, said = cli("compare", path, path, "--data", folder, "--scheduler", farm.address)
    assert code == 2 and "002.npz" in said


def test_a_worker_with_other_versions_is_refused(farm, monkeypatch):
    monkeypatch.setattr(cluster, "software", lambda: "lowcast 99")
    with pytest.raises(lowcast.RunError, match="Install lowcast 99 there"):
        lowcast.lower(scheduler=farm.address, **search("fp16"))


def test_a_worker_killed_midway_costs_only_time(farm):
    arguments = search("int8")
    lowcast.lower(output="local/m.onnx", **arguments)
    with once_at("Measuring sensitivity", 1, farm.kill_worker):
        lowcast.lower(output="remote/m.onnx", scheduler=farm.address, **arguments)
    assert len(farm.client.nthreads()) == 1
    assert written("remote") == written("local")


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.slow
def test_a_worker_killed_around_an_upload_costs_only_time(farm, monkeypatch, moment):
    scatter = cluster.Cluster._scatter

    def fatal(self, parts):
        monkeypatch.setattr(cluster.Cluster, "_scatter", scatter)
        if moment == "before":
            farm.kill_worker()
        scattered = scatter(self, parts)
        if moment == "after":
            farm.kill_worker()
        return scattered

    monkeypatch.setattr(cluster.Cluster, "_scatter", fatal)
    arguments = search("fp16")
    lowcast.lower(output="local/m.onnx", **arguments)
    lowcast.lower(output="remote/m.onnx", scheduler=farm.address, **arguments)
    assert written("remote") == written("local")


def test_a_result_that_is_slow_to_fetch_arrives(farm):
    size = 1_500_000
    with slow_link(farm.address, bytes_per_second=size / 1.5) as address, open_executor(address) as executor:
        (result,) = executor.map(np.random.Generator.bytes, [size], np.random.default_rng(0))
    assert result == np.random.default_rng(0).bytes(size)


@pytest.mark.slow
def test_a_new_worker_takes_over_from_the_last(empty_farm):
    def replace_it():
        empty_farm.kill_worker()
        empty_farm.start_worker()

    empty_farm.fill(1)
    model, data = mlp(), samples(64, h0=(4, 16))
    with once_at("Running the candidate", 1, replace_it):
        remote = lowcast.compare(model, model, data=data, compute_type="tf32", scheduler=empty_farm.address)
    assert remote == lowcast.compare(model, model, data=data, compute_type="tf32")


def test_losing_all_workers_is_an_error_and_no_worse_plan(farm, monkeypatch):
    arguments = search("fp16")
    monkeypatch.setattr(cluster, "_NO_WORKERS_SECONDS", 0.5)
    emptied = once_at("Measuring sensitivity", 4, lambda: [farm.kill_worker() for _ in range(2)])
    with emptied, pytest.raises(lowcast.RunError, match="no workers"):
        lowcast.lower(output="m.onnx", scheduler=farm.address, **arguments)
    resumed = lowcast.lower(output="m.onnx", **arguments)
    assert "Resumed" in resumed.notes[0] and resumed.plan == lowcast.lower(**arguments).plan


def test_a_scheduler_that_stops_is_an_error(empty_farm, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 2.0)
    stopped = once_at("Waiting for a worker", 0, empty_farm.scheduler.close)
    with stopped, pytest.raises(lowcast.RunError, match="no longer answers"):
        lowcast.lower(scheduler=empty_farm.address, **search("fp16"))


def test_addresses_that_lead_nowhere(cli, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.5)
    path, folder = on_disk(mlp(), samples(h0=(4, 16)))
    words = "lower", path, "-o", "out.onnx", "--precision", "fp16", "--data", folder, "--scheduler"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for _ in ("refuses", "accepts and says nothing"):
            code, said = cli(*words, f"tcp://127.0.0.1:{deaf.getsockname()[1]}")
            assert code == 3 and "No Dask scheduler answers" in said
            deaf.listen()
    for address in ("", "tcp://127.0.0.1:port", "pigeon://127.0.0.1:1"):
        assert cli(*words, address)[0] == 2
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "lowcast[cluster]" in cli(*words, "tcp://127.0.0.1:port")[1]
