"""Compute types the slow and obvious way, with none of lowcast's code. As a script it is a `cmd:` backend.

python obvious.py NAME[,OPTION...] MODEL INPUTS OUTPUTS
"""

import sys
from decimal import ROUND_CEILING, ROUND_HALF_EVEN, ROUND_HALF_UP, Decimal

import gfloat
import gfloat.formats
import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

HALF, BRAIN = gfloat.formats.format_info_binary16, gfloat.formats.format_info_bfloat16
TF32 = gfloat.FormatInfo(**{**vars(BRAIN), "name": "tf32", "k": 19, "precision": 11, "num_high_nans": 2**10 - 1})
FORMATS = {"tf32": TF32, "tf32-truncated": TF32, "float16": HALF, "float16-narrow": HALF, "bfloat16": BRAIN}
LIMITS = {"int16": 32767, "int31": 2**30 - 1}


def operand(x, name, flush=False):
    x = x.astype(np.float64)
    if name in LIMITS:
        factor = np.float32(LIMITS[name]) / np.float32(max(np.abs(x).max(), 1e-28))
        return np.rint(x.astype(np.float32) * factor).astype(np.float64) / factor
    if name in FORMATS:
        mode = gfloat.RoundMode.TowardZero if "truncated" in name else gfloat.RoundMode.TiesToEven
        x = gfloat.round_ndarray(FORMATS[name], x, mode)
    return np.where(np.abs(x) < FORMATS.get(name, BRAIN).smallest_normal, 0, x) if flush else x


def matmul(a, b, name, flush=False):
    a, b, total = operand(a, name, flush), operand(b, name, flush), 0.0
    if name == "int8-saturating":
        pairs = (a[..., k : k + 2] @ b[..., k : k + 2, :] for k in range(0, a.shape[-1], 2))
        return sum(np.clip(pair, -32768, 32767) for pair in pairs)
    for k in range(a.shape[-1]):
        total = total + a[..., :, k, None] * b[..., None, k, :]
        if name == "float16-narrow":
            total = total.astype(np.float16).astype(np.float64)
    return total


def main(setting, model, inputs, outputs):
    name, *options = setting.split(",")
    model = onnx.load(model)
    model.opset_import[0].version = 21
    quantised = any(node.op_type == "DequantizeLinear" for node in model.graph.node)
    name = name if quantised == name.startswith("int8") else "float32"

    class MatMul(OpRun):
        def _run(self, a, b):
            b = operand(b, "bfloat16") if "coarse-weights" in options else b
            return (matmul(a, b, name, "flush" in options).astype(a.dtype),)

    class QuantizeLinear(OpRun):
        def _run(self, x, scale, zero, **_):
            def whole(step):
                if "up" in options:
                    return (Decimal(step) + Decimal("-0.4999")).to_integral_value(ROUND_CEILING)
                return Decimal(step).to_integral_value(ROUND_HALF_UP if "away" in options else ROUND_HALF_EVEN)

            steps = [int(whole(each)) for each in (x / scale).ravel().tolist()]
            return (np.clip(np.reshape(steps, x.shape) + int(zero), 0, 255).astype(np.uint8),)

    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(model, new_ops=[MatMul, QuantizeLinear]).run(None, dict(np.load(inputs)))
    np.savez(outputs, **{port.name: array for port, array in zip(model.graph.output, results, strict=True)})


if __name__ == "__main__":
    main(*sys.argv[1:])
