"""`demo`: build a small Transformer that plain conversion breaks, show the break, and lower it properly."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from lowcast.api.command import as_step, command
from lowcast.api.compare import CompareResult, compare
from lowcast.api.lower import lower
from lowcast.api.lowered import LowerResult
from lowcast.api.shared import check_outputs
from lowcast.data.writers import write_npz
from lowcast.evaluate.verdict import Verdict
from lowcast.formats.arrays import Array, Tensors
from lowcast.graph.load import load
from lowcast.graph.save import save
from lowcast.plan import Plan
from lowcast.support.errors import InputError
from lowcast.support.files import PathLike, check_writable

_WIDTH, _HEADS, _LAYERS, _VOCABULARY, _SAMPLES = 64, 4, 2, 256, 16
_NAME = "lowcast_demo"

_NORM = """
{out}_square = Mul({x}, {x})
{out}_mean = ReduceMean<axes=[-1]>({out}_square)
{out}_safe = Add({out}_mean, epsilon)
{out}_rms = Sqrt({out}_safe)
{out} = Div({x}, {out}_rms)
"""
_HEAD = """
{l}_{part} = MatMul({l}_norm1, {l}_{part}_weight)
{l}_{part}_split = Reshape({l}_{part}, split_heads)
{l}_{part}_heads = Transpose<perm={order}>({l}_{part}_split)
"""
_ATTENTION = """
{l}_scores = MatMul({l}_query_heads, {l}_key_heads)
{l}_masked = Add({l}_scores, mask)
{l}_attention = Softmax({l}_masked)
{l}_mixed = MatMul({l}_attention, {l}_value_heads)
{l}_mixed_rows = Transpose<perm=[0,2,1,3]>({l}_mixed)
{l}_joined = Reshape({l}_mixed_rows, join_heads)
{l}_attended = MatMul({l}_joined, {l}_out_weight)
{l}_middle = Add({x}, {l}_attended)
"""
_FEED_FORWARD = """
{l}_up = MatMul({l}_norm2, {l}_up_weight)
{l}_active = Relu({l}_up)
{l}_down = MatMul({l}_active, {l}_down_weight)
{l} = Add({l}_middle, {l}_down)
"""


@dataclass(frozen=True)
class DemoResult:
    verdict: Verdict
    """That of the proper lowering."""
    output: Path
    plain: CompareResult
    """Every node in float16, as a plain converter writes it."""
    lowered: LowerResult


@command
def demo(output: PathLike = "lowcast-demo") -> DemoResult:
    """Write model.onnx, samples/, plain.onnx and lowered.onnx into a folder."""
    folder = Path(output)
    source, samples, plain = folder / "model.onnx", folder / "samples", folder / "plain.onnx"
    if folder.is_dir() and any(folder.glob("[!.]*")) and not _is_ours(source):
        raise InputError(f"{folder} holds other files, which the demo might replace. Choose a new folder with -o.")
    random = np.random.default_rng(0)
    model = load(_transformer(random)).model
    data = {samples / f"{index:03}.npz": _sample(random) for index in range(_SAMPLES)}
    check_writable(folder, folder=True)
    check_outputs([source, *data], [])
    save(model, source)
    for file, sample in data.items():
        write_npz(file, sample)
    # The files take their places only when the demo ends, so it works on what they hold.
    converted = as_step(lower)(model, plain, plan=Plan("fp16"))
    lowered = as_step(lower)(model, folder / "lowered.onnx", precision="fp16", data=data.values())
    return DemoResult(lowered.verdict, folder, compare(model, converted.model, data=data.values()), lowered)


def _is_ours(path: Path) -> bool:
    return path.is_file() and path.stat().st_size < 1 << 21 and _NAME.encode() in path.read_bytes()


def _transformer(random: np.random.Generator) -> onnx.ModelProto:
    """An encoder with the habits of trained ones: a huge mask constant, a tiny epsilon and a few outsized channels."""

    def weight(rows: int, columns: int, gain: float = 1.0) -> Array:
        return random.normal(0, gain / np.sqrt(rows), (rows, columns)).astype(np.float32)

    constants: dict[str, Array] = {
        "embedding": weight(_VOCABULARY, _WIDTH, np.sqrt(_VOCABULARY)),
        "lowest": np.array(np.finfo(np.float32).min),
        "epsilon": np.array(1e-12, np.float32),
        "mask_axes": np.array([1, 2]),
        "split_heads": np.array([0, 0, _HEADS, -1]),
        "join_heads": np.array([0, 0, -1]),
    }
    text = "embedded = Gather(embedding, tokens) padded = Cast<to=1>(padding) "
    text += "padded_keys = Unsqueeze(padded, mask_axes) mask = Mul(padded_keys, lowest)"
    x = "embedded"
    for index in range(_LAYERS):
        layer = f"layer{index}"
        text += _NORM.format(x=x, out=f"{layer}_norm1")
        for part, order in (("query", [0, 2, 1, 3]), ("key", [0, 2, 3, 1]), ("value", [0, 2, 1, 3])):
            text += _HEAD.format(l=layer, part=part, order=order)
            constants[f"{layer}_{part}_weight"] = weight(_WIDTH, _WIDTH, 0.5)
        text += _ATTENTION.format(l=layer, x=x) + _NORM.format(x=f"{layer}_middle", out=f"{layer}_norm2")
        text += _FEED_FORWARD.format(l=layer)
        constants[f"{layer}_out_weight"] = weight(_WIDTH, _WIDTH)
        constants[f"{layer}_up_weight"] = weight(_WIDTH, 4 * _WIDTH)
        constants[f"{layer}_down_weight"] = weight(4 * _WIDTH, _WIDTH)
        x = layer
    constants[f"{x}_down_weight"][:, :4] *= 5e4
    signature = (
        f"(int64[batch, length] tokens, bool[batch, length] padding) => (float[batch, length, {_WIDTH}] encoded)"
    )
    text += _NORM.format(x=x, out="encoded")
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {_NAME} {signature} {{{text}}}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def _sample(random: np.random.Generator) -> Tensors:
    length = int(random.integers(8, 24))
    used = random.integers(4, length + 1, (2, 1))
    return {"tokens": random.integers(0, _VOCABULARY, (2, length)), "padding": np.arange(length) >= used}
