"""Generated Q/DQ layers: every matrix op with each kind of bias, clamp and reader after it."""

import itertools
import random

import numpy as np

from tests.models import graph, normal

IMAGE = (1, 8, 4, 4)
LAYERS = [  # the call, the shapes of its input and its weights, and the shapes that its bias may have
    ("Conv", IMAGE, (8, 8, 1, 1), [(8,)]),
    ("ConvTranspose", IMAGE, (8, 8, 1, 1), [(8,)]),
    ("Gemm", (4, 8), (8, 8), [(8,), (1, 8), (4, 8), ()]),
    ("Gemm<alpha=0.5>", (4, 8), (8, 8), [(8,)]),
    ("Gemm<beta=0.5>", (4, 8), (8, 8), [(8,)]),
    ("Gemm<transA=1>", (8, 4), (8, 8), [(8,)]),
    *(("MatMul", shape, (8, 8), [(8,), (1, 8), (4, 8), ()]) for shape in [(4, 8), ("n", 8), (2, 4, 8), ("n", 4, 8)]),
]
CLAMPS = {"none": None, "relu": None, "relu6": (0, 6), "wider than the grid": (-9, 9), "narrower": (0, 3)}
CLAMPS |= {"unit": (-1, 1), "without zero": (0.5, 2)}


def layer_text(call, bias, clamp, constants):
    """Nodes from `d`, `w` and `b` to `r`."""
    if not bias:
        text = f"m = {call}(d, w) "
    else:
        text = "p = MatMul(d, w)  m = Add(p, b) " if call == "MatMul" else f"m = {call}(d, w, b) "
    if CLAMPS[clamp] is not None:
        constants["low"], constants["high"] = map(float, CLAMPS[clamp])
        return text + "r = Clip(m, low, high) "
    return text + "r = Relu(m) " if clamp == "relu" else text.replace("m = ", "r = ")


def along(vector, shape, axis):
    """An array of that shape, with the vector along one axis and alike along the others."""
    sizes = [4 if size == "n" else size for size in shape]
    return np.broadcast_to(np.moveaxis(vector.reshape(-1, *[1] * (len(shape) - 1)), 0, axis), sizes).copy()


def model_of(text, shape, constants):
    return graph(f"(float[{','.join(map(str, shape))}] x) => (y) {{ {text} }}", **constants)


def quantised_by_hand(layer, bias, clamp, ending, column=(1,) * 8):
    """Every output channel has the same column of integer weights."""
    call, shape, weight_shape, _ = layer
    scales = np.full(8, 0.01, np.float32)
    constants = {
        "s": 0.05,
        "z": np.uint8(3),
        "iw": along(np.int8(column), weight_shape, int(call == "Conv")),
        "sw": scales,
    }
    constants |= {"zw": np.zeros(8, np.int8), "so": 6 / 255, "zo": np.uint8(100 if "offset" in ending else 0)}
    text = f"""q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        w = DequantizeLinear<axis={int(call != "Conv")}>(iw, sw, zw) """
    if isinstance(bias, str):
        factor = np.float32(0.05 if bias == "int32" else 0.1)
        constants |= {"ib": np.ones(8, np.int32), "sb": scales * factor, "zb": np.zeros(8, np.int32)}
        text += "b = DequantizeLinear<axis=0>(ib, sb, zb) "
    elif bias is not None:
        constants["b"] = normal(*bias) if bias else 0.3
    text += layer_text(call, bias is not None, clamp, constants)
    rounded = "qo = QuantizeLinear(r, so, zo)  o = DequantizeLinear(qo, so, zo) "
    constants["flat"] = [-1]
    text += {
        "float": "y = Sin(r)",
        "output": "",
        "rounded": rounded + "y = Sin(o)",
        "rounded with an offset": rounded + "y = Sin(o)",
        "reshaped and rounded": "f = Reshape(r, flat) " + rounded.replace("(r,", "(f,") + "y = Sin(o)",
        "rounded and read": rounded + "k = Sin(r)  y = Mul(k, o)",
    }[ending]
    return model_of(text.replace(" r = ", " y = ") if ending == "output" else text, shape, constants)


def patterns(count, more_biases, endings):
    """A seeded choice among all combinations."""
    every = [
        (layer, *rest)
        for layer in LAYERS
        for rest in itertools.product([None, *layer[3], *more_biases], CLAMPS, endings)
    ]
    return random.Random(0).sample(every, min(count, len(every)))


ENDINGS = ["float", "output", "rounded", "rounded with an offset", "reshaped and rounded", "rounded and read"]
