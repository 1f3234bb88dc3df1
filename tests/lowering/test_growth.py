import lowcast
from lowcast.runtime.backends.ort import Session
from tests.models import mlp, samples


def test_a_deeper_model_takes_hardly_more_runs(monkeypatch):
    """Each run costs as much as the model is long, so their number must not grow with it."""
    runs, run, counts = [], Session.__call__, []
    monkeypatch.setattr(Session, "__call__", lambda *given: runs.append(None) or run(*given))
    monkeypatch.setattr("lowcast.lowering.sensitivity._MOST_GROUPS", 6)
    for depth in (6, 60):
        runs.clear()
        lowcast.lower(mlp(depth), precision="int8", data=samples(h0=(4, 16)), widen=False)
        counts.append(len(runs))
    assert counts[1] < 2 * counts[0]
