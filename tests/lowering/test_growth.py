import lowcast
from lowcast.runtime.backends.ort import Session
from tests.models import mlp, samples


def test_a_deeper_model_takes_hardly_more_passes(monkeypatch):
    """A pass costs as much as the model is long, so their number must not grow with it."""
    layers, layers_run, open_session, run = {}, [], Session.__init__, Session.__call__

    def opening(self, model, *given, **options):
        layers[self] = sum(node.op_type == "MatMul" for node in model.graph)
        open_session(self, model, *given, **options)

    monkeypatch.setattr(Session, "__init__", opening)
    monkeypatch.setattr(Session, "__call__", lambda self, sample: layers_run.append(layers[self]) or run(self, sample))
    passes = []
    for depth in (12, 120):
        layers_run.clear()
        lowcast.lower(mlp(depth), precision="int8", data=samples(h0=(4, 16)), widen=False)
        passes.append(sum(layers_run) / depth)
    assert passes[1] < 2 * passes[0]
