"""A trial on a few blocks must measure what lowering the whole model would."""

import numpy as np
import pytest

import lowcast
from lowcast.data.samples import Samples
from lowcast.graph import walk
from lowcast.graph.load import load
from lowcast.graph.skeleton import to_proto
from lowcast.lowering.blocks import Blocks
from lowcast.passes.apply import with_half_floats
from lowcast.plan import Choice, Plan
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.workload import SingleCall
from lowcast.targets import load_target
from tests.models import graph, mlp, normal, samples


def tangled():
    """A skip over many cuts, a weight behind a Transpose, a branch, a sequence, random draws and an early output."""
    chain = "".join(f"m{i} = MatMul(h{i}, wt)  h{i + 1} = Tanh(m{i})  " for i in range(8))
    text = f"""(float[n,16] h0) => (float[n,16] h2, float[n,16] y) {{
        wt = Transpose(w)  {chain}
        s = SequenceConstruct(h8, h1)  r = RandomNormalLike(h8)  a = Add(h8, r)  e = SequenceAt(s, one)
        b = If(yes) <then_branch = t () => (float[n,16] p) {{ p = MatMul(a, w) }},
                     else_branch = f () => (float[n,16] q) {{ q = Neg(a) }}>
        c = Add(b, e)  y = Add(c, h0) }}"""
    return graph(text, w=normal(16, 16, scale=0.3), one=1, yes=np.array(True))


@pytest.mark.parametrize(
    ("build", "lowered"),
    [
        (lambda: mlp(12), ["m0_MatMul"]),
        (lambda: mlp(12), ["m4_MatMul", "m9_MatMul"]),
        (tangled, ["m0_MatMul"]),
        (tangled, ["m6_MatMul"]),
        (tangled, ["p_MatMul"]),
    ],
)
def test_a_trial_agrees_with_the_whole_model(build, lowered):
    model, data = load(build()).model, samples(3, h0=(32, 16))
    wide = {node.name: Choice("fp32") for node in walk.nodes(model.graph) if node.name not in lowered}
    plan = Plan("fp16", nodes=wide)
    blocks = Blocks(model, Emulator(load_target("generic")), SingleCall(Samples(data, model)), {}, {}, {})
    whole = lowcast.lower(to_proto(model), plan=plan, data=data)
    assert -10 * np.log10(blocks.noise(with_half_floats, plan, lowered, [0, 1, 2])) == pytest.approx(
        whole.sqnr_db, abs=0.2
    )
