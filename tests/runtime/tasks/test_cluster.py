import socket
import sys
from collections import Counter

import numpy as np
import pytest

import lowcast
from lowcast.runtime.tasks import cluster, worker
from tests.models import graph, mlp, on_disk, samples
from tests.runtime.tasks.searches import SEARCHES, figures, once_at, search, written


@pytest.mark.parametrize("name", SEARCHES)
def test_a_cluster_writes_the_local_bytes(farm, name, monkeypatch):
    arguments = search(name)
    local = lowcast.lower(output="local/m.onnx", **arguments)
    assert local.plan.nodes or name in ("wide", "branches")
    monkeypatch.setattr(cluster, "_MESSAGE", 100_000)  # so that some weights go in pieces
    remote = lowcast.lower(output="remote/m.onnx", scheduler=farm.address, **arguments)
    assert written("remote") == written("local")
    assert (figures(remote), remote.notes) == (figures(local), local.notes)


def test_each_worker_gets_the_model_once_and_does_the_work(farm, monkeypatch):
    arguments, sent, submit = search("fp16"), Counter(), cluster.Cluster._submit

    def counting(self, function, *given, on=None):
        if function is worker.receive:
            sent.update((on, piece[-1]) for piece in given[0])
        return submit(self, function, *given, on=on)

    monkeypatch.setattr(cluster.Cluster, "_submit", counting)
    monkeypatch.setattr("lowcast.runtime.emulator.Session", None)  # so nothing can be emulated here
    assert lowcast.lower(scheduler=farm.address, **arguments).verdict == "pass"
    for address in farm.client.nthreads():
        received = b"".join(contents * count for (to, contents), count in sent.items() if to == address)
        assert [received.count(weight.raw_data) for weight in arguments["model"].graph.initializer] == [1] * 4
        assert [received.count(sample["h0"].tobytes()) for sample in arguments["data"]] == [1] * 8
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
    monkeypatch.setattr(cluster, "_VACANT", 0.5)
    emptied = once_at("Measuring sensitivity", 4, lambda: [farm.kill_worker() for _ in range(2)])
    with emptied, pytest.raises(lowcast.RunError, match="no workers"):
        lowcast.lower(output="m.onnx", scheduler=farm.address, **arguments)
    resumed = lowcast.lower(output="m.onnx", **arguments)
    assert "Resumed" in resumed.notes[0] and resumed.plan == lowcast.lower(**arguments).plan


def test_a_scheduler_that_stops_is_an_error(empty_farm, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECTING", 2.0)
    stopped = once_at("Waiting for a worker", 0, empty_farm.scheduler.close)
    with stopped, pytest.raises(lowcast.RunError, match="no longer answers"):
        lowcast.lower(scheduler=empty_farm.address, **search("fp16"))


def test_addresses_that_lead_nowhere(cli, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(cluster, "_CONNECTING", 0.5)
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
