"""What in a model breaks a target's rules, node by node."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from lowcast.evaluate.snapshot import float_nodes, state_of
from lowcast.formats.arrays import Array, is_float
from lowcast.formats.grids import Grid
from lowcast.graph import walk
from lowcast.graph.infer import type_name
from lowcast.graph.ops import BILINEAR, op
from lowcast.graph.qdq import data_inputs, dequantiser_behind, grid_of, is_dequantiser, is_quantiser, passes_values
from lowcast.passes.placement import clamp_after, is_quantised_already
from lowcast.targets import Target
from lowcast.targets.scheme import Scheme

_HALVES = (("fp16", ir.DataType.FLOAT16), ("bf16", ir.DataType.BFLOAT16))


def broken_rules(model: ir.Model, target: Target) -> Iterator[tuple[ir.Node, str]]:
    nodes, scheme = walk.nodes(model.graph), target.quantisation
    quantised = any(map(is_dequantiser, nodes))
    computing = set(float_nodes(model)) if scheme.placement == "everything" else set()
    for node in nodes:
        types = {value.dtype for value in (*walk.inputs_of(node), *walk.outputs_of(node))}
        for precision, dtype in _HALVES:
            if dtype in types and (precision not in target.precisions or node.op_type in target.float32_ops):
                yield node, f"the target has no {type_name(dtype)} {node.op_type}"
        if node.op_type == "DynamicQuantizeLinear" and (scheme.symmetric or not scheme.has_floats):
            yield node, "it finds an unsigned scale and zero point at run time, and the target needs fixed ones"
        if is_quantiser(node) or is_dequantiser(node):
            yield from ((node, problem) for problem in _of_quantiser(node, target))
        elif quantised and op(node) in BILINEAR:
            yield from ((node, problem) for problem in _of_layer(node, target))
        if node in computing:
            yield from ((node, problem) for problem in _without_floats(node))


def _contents(node: ir.Node | None) -> Array | None:
    """The constant that a Q or DQ node stands for, as stored or as yet to be quantised."""
    source = node.inputs[0] if node is not None else None
    if source is not None and is_quantiser(source.producer()):
        return _contents(source.producer())
    return walk.array_of(source)


def _of_quantiser(node: ir.Node, target: Target) -> Iterator[str]:
    scheme, grid, constant = target.quantisation, grid_of(node), _contents(node) is not None
    if grid is None:
        yield "its scale or zero point is computed at run time"
        return
    if not (np.isfinite(grid.scale) & (grid.scale > 0)).all():
        yield "it has a scale that is zero, negative or not finite"
    writer = walk.inputs_of(node)[0].producer()
    if is_dequantiser(node) and is_quantiser(writer):  # the rest is said at that node
        if (before := grid_of(writer)) is not None and not before.same_as(grid):
            yield "its scale or zero point differs from that of the QuantizeLinear before it"
        return
    if grid.dtype == np.int32:
        yield from [] if scheme.integer_bias else ["the target takes a bias in float, not in int32"]
        return
    precision = "fp8" if is_float(grid.dtype) else grid.dtype.name.removeprefix("u")
    if precision not in target.precisions:
        yield f"the target has no {grid.dtype.name} tensors"
    elif scheme.symmetric and grid.dtype.name.startswith("u") and scheme.activations.startswith("i"):
        yield f"the target has no {grid.dtype.name} tensors, only signed ones"
    elif scheme.symmetric and (grid.zero != scheme.grid("int8", 0, 1).zero).any():
        yield "its zero point is not 0, and the target is symmetric"
    if not constant and grid.axis is not None:
        yield "an activation has a scale for each channel, where the target takes one for the tensor"
    if scheme.placement == "everything":
        if walk.operand(node, 2) is None:
            yield "it has no zero point"
        if is_quantiser(node) and constant:
            yield "it quantises a weight at run time, which should be stored as integers"


def _of_layer(node: ir.Node, target: Target) -> Iterator[str]:
    scheme, state = target.quantisation, state_of(node)
    sources = [dequantiser_behind(value) for value in node.inputs[:2]]
    given, weights = map(grid_of, sources)
    ends_quantised = is_quantised_already(clamp_after(node.outputs[0]) or node.outputs[0])
    if scheme.placement == "kernels" and op(node) != "MatMul":
        if sources[0] is not None and walk.array_of(node.inputs[1]) is not None and ends_quantised:
            yield "it is in float between Q/DQ pairs, so the runtime will quantise its weights unasked"
        if state == "quantised" and op(node) == "Conv" and not ends_quantised:
            yield "no QuantizeLinear follows it, so it will not fuse into an integer kernel"
    if state != "quantised" or given is None or weights is None:
        return
    if node.op_type in target.float32_ops:
        yield f"the target has only a float32 {node.op_type}"
    if (stored := _contents(sources[1])) is not None and sources[1] is walk.inputs_of(node)[1].producer():
        yield from _of_weights(node, stored, weights, scheme)
    bias = walk.operand(node, 2)
    if bias is not None and (grid := grid_of(bias.producer())) is not None and grid.dtype == np.int32:
        product = np.resize(given.scale * weights.scale, grid.scale.size if grid.scale.size > 1 else weights.scale.size)
        if not np.allclose(grid.scale.ravel(), product, rtol=1e-4, atol=0):
            yield "its bias's scale is not the product of its operands' scales"
    elif bias is not None and scheme.integer_bias and not scheme.has_floats and weights.dtype.itemsize == 1:
        yield "its bias is in float, and the target needs int32"


def _of_weights(node: ir.Node, stored: Array, grid: Grid, scheme: Scheme) -> Iterator[str]:
    first = op(node) == "Conv" or node.attributes.get_int("transB")
    axis = 0 if first else 1 if op(node) == "ConvTranspose" else stored.ndim - 1
    if grid.axis is not None and not grid.block and grid.axis % stored.ndim != axis:
        yield f"its weights have scales along axis {grid.axis}, and its output channels lie along axis {axis}"
    if grid.dtype == np.int8 and scheme.weight_bits == 7:
        integers = stored if stored.dtype == np.int8 else grid.quantise(stored)
        if np.abs(integers.astype(np.int16)).max(initial=0) > 64:
            yield "its weights use all 8 bits, so its sums can saturate on a CPU without VNNI"


def _without_floats(node: ir.Node) -> Iterator[str]:
    results = [value for value in node.outputs if value.dtype and value.dtype.is_floating_point()]
    if state_of(node) in ("float", "weights only"):
        yield "it computes in float, and the target has only integers"
    elif op(node) in BILINEAR and not all(is_quantised_already(clamp_after(each) or each) for each in results):
        yield "its result is not quantised"
    elif passes_values(node):
        before = [grid_of(dequantiser_behind(node.inputs[index])) for index in data_inputs(node)]
        after = [grid_of(use.node) for value in results for use in value.uses() if is_quantiser(use.node)]
        grids = [grid for grid in (*before, *after) if grid is not None]
        if None in before:
            yield "it moves a float tensor, and the target has only integers"
        elif all(grid.axis is None for grid in grids) and not all(grid.same_as(grids[0]) for grid in grids):
            yield "its inputs and results have different scales, though it only moves data"
