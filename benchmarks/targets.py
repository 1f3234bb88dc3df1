"""How well the targets `webgpu`, `qnn` and `rknn` predict their own runtimes, at fixed shapes on unseen inputs.

The first table needs the `webgpu` extra and a Vulkan driver, and the second the `qnn` extra. The third needs
RKNN_PYTHON to name a Python that has rknn-toolkit2. Each has no rows without that.
"""

import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser

import lowcast
from benchmarks.common import feeds, main
from lowcast.runtime.choose import choose_runtime

_TOKENS = 32
_WIDTH, _HEADS, _LAYERS, _ROWS = 64, 4, 2, 16
_QNN_MIN_SQNR = {"resnet50": 33, "minilm": 21, "t5_encoder": 19, "dinov2": 19}
_LAYER = """
    L_n = LayerNormalization(L_in, L_gain1, L_shift1)
    L_q0 = MatMul(L_n, L_wq)  L_q1 = Reshape(L_q0, split)  L_q = Transpose<perm=[0,2,1,3]>(L_q1)
    L_k0 = MatMul(L_n, L_wk)  L_k1 = Reshape(L_k0, split)  L_k = Transpose<perm=[0,2,3,1]>(L_k1)
    L_v0 = MatMul(L_n, L_wv)  L_v1 = Reshape(L_v0, split)  L_v = Transpose<perm=[0,2,1,3]>(L_v1)
    L_scores = MatMul(L_q, L_k)  L_scaled = Mul(L_scores, quarter)  L_shares = Softmax<axis=-1>(L_scaled)
    L_mixed = MatMul(L_shares, L_v)  L_rows = Transpose<perm=[0,2,1,3]>(L_mixed)  L_joined = Reshape(L_rows, join)
    L_attended = MatMul(L_joined, L_wo)  L_middle = Add(L_in, L_attended)
    L_m = LayerNormalization(L_middle, L_gain2, L_shift2)  L_up0 = MatMul(L_m, L_wu)  L_up = Add(L_up0, L_bu)
    L_z = Div(L_up, root2)  L_erf = Erf(L_z)  L_gate = Add(L_erf, one)  L_gated = Mul(L_up, L_gate)
    L_active = Mul(L_gated, half)  L_down = MatMul(L_active, L_wd)  L_out = Add(L_middle, L_down)
"""


class Case(NamedTuple):
    model: onnx.ModelProto
    calibration: list[dict[str, np.ndarray]]
    unseen: list[dict[str, np.ndarray]]


def small_transformer() -> Case:
    """Two encoder layers with random weights, whose GELU is spelled with Erf."""
    random = np.random.default_rng(0)

    def normal(*shape: int, mean: float = 0.0, deviation: float = 1.0) -> np.ndarray:
        return random.normal(mean, deviation, shape).astype(np.float32)

    constants = {"split": np.array([1, _ROWS, _HEADS, -1]), "join": np.array([1, _ROWS, _WIDTH])}
    scalars = {"quarter": 0.25, "root2": 2**0.5, "one": 1, "half": 0.5}
    constants |= {name: np.array(value, np.float32) for name, value in scalars.items()}
    sizes = dict.fromkeys("qkvo", (_WIDTH, _WIDTH)) | {"u": (_WIDTH, 4 * _WIDTH), "d": (4 * _WIDTH, _WIDTH)}
    text, previous = "", "x"
    for index in range(_LAYERS):
        layer = f"layer{index}_"
        text += _LAYER.replace("L_in", previous).replace("L_", layer)
        constants |= {f"{layer}w{part}": normal(*size, deviation=size[0] ** -0.5) for part, size in sizes.items()}
        constants |= {f"{layer}gain{norm}": normal(_WIDTH, mean=1, deviation=0.1) for norm in (1, 2)}
        constants |= {f"{layer}shift{norm}": normal(_WIDTH, deviation=0.1) for norm in (1, 2)}
        constants[f"{layer}bu"] = normal(4 * _WIDTH, deviation=0.1)
        previous = f"{layer}out"
    port = f"float[1,{_ROWS},{_WIDTH}]"
    header = f'<ir_version: 8, opset_import: ["": 17]> encoder ({port} x) => ({port} {previous})'
    model = onnx.parser.parse_model(f"{header} {{{text}}}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    samples = [{"x": normal(1, _ROWS, _WIDTH)} for _ in range(36)]
    return Case(model, samples[:32], samples[32:])


def at_fixed_shapes(folder: Path, unseen: int) -> Case:
    """A zoo model for a batch of one. Text is cut or padded to `_TOKENS` tokens."""

    def first(array: np.ndarray) -> np.ndarray:
        if array.ndim > 2:
            return array[:1]
        tokens = array[:1, :_TOKENS]
        return np.pad(tokens, ((0, 0), (0, _TOKENS - tokens.shape[1])))

    def samples(part: str) -> list[dict[str, np.ndarray]]:
        return [{name: first(array) for name, array in feed.items()} for feed in feeds(folder / part)]

    case = Case(onnx.load(folder / "model.onnx"), samples("calib"), samples("test")[:unseen])
    for port in case.model.graph.input:
        for dimension, size in zip(port.type.tensor_type.shape.dim, case.unseen[0][port.name].shape, strict=True):
            dimension.dim_value = size
    return case


def webgpu(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    try:
        choose_runtime("webgpu")
    except lowcast.RunError:
        return
    for name in (each for each in models if each in ("minilm", "t5_encoder")):
        case = at_fixed_shapes(zoo / name, unseen=8)
        lowered = lowcast.lower(case.model, precision="fp16", data=case.calibration, target="webgpu", min_sqnr=45)
        predicted = lowcast.compare(case.model, lowered.model, data=case.unseen, target="webgpu")
        real = lowcast.compare(case.model, lowered.model, data=case.unseen, backend="webgpu")
        share = f"{lowered.macs.get('float16', 0.0):.0%}"
        figures = [f"{predicted.sqnr_db:.1f}", f"{real.sqnr_db:.1f}"]
        yield [name, lowered.verdict, share, *figures, len(real.runtime.fallback)]


def qnn(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    try:
        choose_runtime("qnn")
    except lowcast.RunError:
        return
    for name in (each for each in models if each in _QNN_MIN_SQNR):
        case, asked = at_fixed_shapes(zoo / name, unseen=4), _QNN_MIN_SQNR[name]
        lowered = lowcast.lower(case.model, precision="int8", data=case.calibration, target="qnn", min_sqnr=asked)
        predicted = lowcast.compare(case.model, lowered.model, data=case.unseen, target="qnn")
        real = lowcast.compare(case.model, lowered.model, data=case.unseen, backend="qnn")
        in_float = sum(map(len, lowered.snapshot.in_float.values()))
        figures = [f"{lowered.macs.get('int8', 0.0):.0%}", in_float, f"{predicted.sqnr_db:.1f}", f"{real.sqnr_db:.1f}"]
        yield [name, asked, lowered.verdict, *figures, len(real.runtime.fallback)]


def rknn_backend() -> str:
    program = shlex.join([os.environ["RKNN_PYTHON"], str(Path(__file__).with_name("run_rknn.py"))])
    return f"cmd:{program} {{model}} {{inputs}} {{outputs}}"


def rknn(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[object]]:
    if "RKNN_PYTHON" not in os.environ:
        return
    cases = {"small Transformer": small_transformer()}
    if "resnet50" in models:
        cases["resnet50"] = at_fixed_shapes(zoo / "resnet50", unseen=4)
    for name, case in cases.items():
        for precision in ("int8", "fp16"):
            lowered = lowcast.lower(case.model, precision=precision, data=case.calibration, target="rknn")
            predicted = lowcast.compare(case.model, lowered.model, data=case.unseen, target="rknn")
            real = lowcast.compare(case.model, lowered.model, data=case.unseen, backend=rknn_backend())
            yield [name, precision, lowered.verdict, f"{predicted.sqnr_db:.1f}", f"{real.sqnr_db:.1f}"]


TABLES = {
    "webgpu": (webgpu, ("Model", "Verdict", "float16", "Predicted dB", "WebGPU dB", "Nodes on the CPU")),
    "qnn": (
        qnn,
        ("Model", "Asked dB", "Verdict", "int8", "Float nodes", "Predicted dB", "Simulator dB", "Nodes on the CPU"),
    ),
    "rknn": (rknn, ("Model", "Precision", "Verdict", "Predicted dB", "Simulator dB")),
}

if __name__ == "__main__":
    main(__doc__, TABLES, ("minilm", "t5_encoder", "resnet50", "dinov2"))
