"""Find the nodes of a model that a target could not run as they are written.

The check is static: it reads element types and Q/DQ nodes, and runs nothing. Each problem is a clause about one node,
such as "it has no zero point".
"""

from collections.abc import Iterator

import ml_dtypes
import numpy as np
import onnx_ir as ir

from lowcast.evaluate.block_rules import block_problems
from lowcast.evaluate.kernels import kernel_problems
from lowcast.evaluate.norm_rules import casts_into_norms
from lowcast.evaluate.op_rules import dynamic_nodes, op_problems, open_shapes
from lowcast.evaluate.snapshot import float_nodes, float_results, state_of
from lowcast.formats.arrays import Array, is_float
from lowcast.formats.grids import Grid
from lowcast.formats.precisions import INT8, half_ladders, offering_type
from lowcast.graph import walk
from lowcast.graph.infer import type_name
from lowcast.graph.integer_ops import can_saturate, has_seven_bits, integer_operands
from lowcast.graph.ops import BILINEAR, op
from lowcast.graph.opset import opset_of
from lowcast.graph.qdq import data_inputs, dequantiser_behind, grid_of, is_dequantiser, is_quantiser, passes_values
from lowcast.graph.qdq_fusion import obstacle_to_fusion
from lowcast.graph.sharing import is_view_of_constant
from lowcast.passes.limits import Limits
from lowcast.passes.placement import clamp_after, is_quantised_already
from lowcast.targets import Target
from lowcast.targets.scheme import Scheme

_SATURATES = "its weights use all 8 bits, so its sums can saturate on a CPU without VNNI"


def broken_rules(model: ir.Model, target: Target) -> Iterator[tuple[ir.Node, str]]:
    """Yield each node that breaks one of the target's rules, with the problem. A node may have several."""
    nodes = walk.nodes(model.graph)
    scheme = target.quantisation
    opset = opset_of(model)
    has_qdq = any(map(is_dequantiser, nodes))
    has_floats = scheme.has_floats or target.float32_is_float16
    must_be_integer = set() if has_floats else set(float_nodes(model))
    half_types = {name: ir.DataType.from_numpy(each.start.activations.dtype) for name, each in half_ladders().items()}
    if nodes and not target.takes_opset(opset_of(model)):
        yield nodes[0], f"the model is at opset {opset_of(model)}, and the target takes none over {target.max_opset}"
    yield from open_shapes(model, target)
    yield from dynamic_nodes(model, target)
    yield from casts_into_norms(model, target)
    limits = Limits(model, target.limits)
    for node in nodes:
        problems = [*kernel_problems(node, opset, target), *_half_problems(node, target, half_types)]
        problems += op_problems(node, scheme, limits)
        if node.op_type == "DynamicQuantizeLinear" and (scheme.symmetric or not scheme.has_floats):
            problems.append("it finds an unsigned scale and zero point at run time, and the target needs fixed ones")
        if is_quantiser(node) or is_dequantiser(node):
            problems += _qdq_problems(node, target)
            problems += block_problems(node, scheme.blocks)
        elif has_qdq and op(node) in BILINEAR:
            problems += _layer_problems(node, target)
        elif scheme.weight_bits == 7 and _may_saturate(node):
            problems.append(_SATURATES)
        if node in must_be_integer:
            problems += _integer_only_problems(node)
        for problem in problems:
            yield node, problem


def _half_problems(node: ir.Node, target: Target, half_types: dict[str, ir.DataType]) -> Iterator[str]:
    """Check that the target runs this op in each 16-bit float that it reads or writes."""
    used = {value.dtype for value in (*walk.inputs_of(node), *walk.outputs_of(node))}
    for ladder, dtype in half_types.items():
        if dtype in used and (ladder not in target.precisions or node.op_type in target.float32_ops):
            yield f"the target has no {type_name(dtype)} {node.op_type}"


def _qdq_problems(node: ir.Node, target: Target) -> Iterator[str]:
    """Check the type, the scale and the zero point of a QuantizeLinear or DequantizeLinear node."""
    scheme = target.quantisation
    grid = grid_of(node)
    if grid is None:
        yield "its scale or zero point is computed at run time"
        return
    if not (np.isfinite(grid.scale) & (grid.scale > 0)).all():
        yield "it has a scale that is zero, negative or not finite"

    producer = walk.inputs_of(node)[0].producer()
    if is_dequantiser(node) and is_quantiser(producer):
        # A pair's other problems are reported once, at its QuantizeLinear.
        producers_grid = grid_of(producer)
        if producers_grid is not None and not producers_grid.same_as(grid):
            yield "its scale or zero point differs from that of the QuantizeLinear before it"
        return
    if grid.dtype == np.int32:
        if not scheme.integer_bias:
            yield "the target takes a bias in float, not in int32"
        return

    is_constant = _constant_behind(node) is not None or is_view_of_constant(node.inputs[0])
    yield from _storage_problems(grid, target, is_constant)
    if not is_constant and grid.axis is not None:
        yield "an activation has a scale for each channel, where the target takes one for the tensor"
    if not scheme.has_floats:
        if walk.operand(node, 2) is None:
            yield "it has no zero point"
        if is_quantiser(node) and is_constant:
            yield "it quantises a weight at run time, which should be stored as integers"


def _storage_problems(grid: Grid, target: Target, is_constant: bool) -> Iterator[str]:
    """Check that the target has the stored type, and takes its sign and its zero point."""
    scheme = target.quantisation
    role, readable = ("weights", target.reads.weights) if is_constant else ("activations", target.reads.activations)
    # Unless it lists what it reads, a target that offers one small float is taken to offer its variants too.
    family = np.dtype(ml_dtypes.float8_e4m3fn) if is_float(grid.dtype) else grid.dtype
    if grid.dtype.name not in readable and set(offering_type(family)).isdisjoint(target.precisions):
        yield f"the target has no {grid.dtype.name} tensors"
    elif scheme.symmetric and grid.dtype.name.startswith("u") and not scheme.is_unsigned:
        yield f"the target has no {grid.dtype.name} tensors, only signed ones"
    elif readable and grid.dtype.name not in readable:
        yield f"the target has no {grid.dtype.name} {role}, only {' and '.join(readable)} ones"
    elif scheme.symmetric:
        middle = scheme.adapt(INT8.start).activations.grid_for_range(0, 1).zero
        if (grid.zero != middle).any():
            yield "its zero point is not 0, and the target is symmetric"


def _layer_problems(node: ir.Node, target: Target) -> Iterator[str]:
    """Check that a matrix op in a Q/DQ model will become the kernel that its Q/DQ nodes describe."""
    scheme = target.quantisation
    is_quantised = state_of(node) == "quantised"
    input_source = dequantiser_behind(node.inputs[0])
    weight_source = dequantiser_behind(node.inputs[1])
    if scheme.placement == "kernels" and op(node) != "MatMul":
        ends_quantised = _is_requantised(node.outputs[0])
        has_float_weights = walk.array_of(node.inputs[1]) is not None
        if input_source is not None and has_float_weights and ends_quantised:
            yield "it is in float between Q/DQ pairs, so the runtime will quantise its weights unasked"
    if scheme.placement == "kernels" and (obstacle := obstacle_to_fusion(node)):
        yield f"{obstacle.value}, so it will not fuse into an integer kernel"

    input_grid = grid_of(input_source)
    weight_grid = grid_of(weight_source)
    if not is_quantised or input_grid is None or weight_grid is None:
        return
    if node.op_type in target.float32_ops:
        yield f"the target has only a float32 {node.op_type}"
    weights = _constant_behind(weight_source)
    if weights is not None and weight_source is walk.inputs_of(node)[1].producer():
        yield from _weight_problems(node, weights, weight_grid, scheme)
    yield from _bias_problems(node, input_grid, weight_grid, scheme)


def _weight_problems(node: ir.Node, weights: Array, grid: Grid, scheme: Scheme) -> Iterator[str]:
    """Check the axis of a layer's weight scales, and the range of its integers."""
    if op(node) == "Conv" or node.attributes.get_int("transB"):
        output_axis = 0
    elif op(node) == "ConvTranspose":
        output_axis = 1
    else:
        output_axis = weights.ndim - 1
    if grid.axis is not None and not grid.block and grid.axis % weights.ndim != output_axis:
        yield f"its weights have scales along axis {grid.axis}, and its output channels lie along axis {output_axis}"
    if grid.dtype == np.int8 and scheme.weight_bits == 7:
        integers = weights if weights.dtype == np.int8 else grid.quantise(weights)
        if not has_seven_bits(integers):
            yield _SATURATES


def _may_saturate(node: ir.Node) -> bool:
    """Whether the node is an integer op whose constant weights are large enough for that."""
    operands = integer_operands(node)
    weights = None if operands is None else walk.array_of(operands.weights)
    return weights is not None and can_saturate(node) and not has_seven_bits(weights)


def _bias_problems(node: ir.Node, input_grid: Grid, weight_grid: Grid, scheme: Scheme) -> Iterator[str]:
    """Check that a quantised layer's bias can be added to its integer sums."""
    bias = walk.operand(node, 2)
    if bias is None:
        return
    grid = grid_of(bias.producer())
    if grid is not None and grid.dtype == np.int32:
        channels = grid.scale.size if grid.scale.size > 1 else weight_grid.scale.size
        expected = np.resize(input_grid.scale * weight_grid.scale, channels)
        if not np.allclose(grid.scale.ravel(), expected, rtol=1e-4, atol=0):
            yield "its bias's scale is not the product of its operands' scales"
    elif scheme.integer_bias and not scheme.has_floats and weight_grid.dtype.itemsize == 1:
        yield "its bias is in float, and the target needs int32"


def _integer_only_problems(node: ir.Node) -> Iterator[str]:
    """Check that a node needs no float arithmetic, for a target that has none."""
    results = float_results(node)
    if state_of(node) in ("float", "weights only"):
        yield "it computes in float, and the target has only integers"
    elif op(node) in BILINEAR and not all(map(_is_requantised, results)):
        yield "its result is not quantised"
    elif passes_values(node):
        before = [grid_of(dequantiser_behind(node.inputs[index])) for index in data_inputs(node)]
        after = [grid_of(use.node) for value in results for use in value.uses() if is_quantiser(use.node)]
        grids = [grid for grid in (*before, *after) if grid is not None]
        if None in before:
            yield "it moves a float tensor, and the target has only integers"
        elif all(grid.axis is None for grid in grids) and not all(grid.same_as(grids[0]) for grid in grids):
            yield "its inputs and results have different scales, though it only moves data"


def _is_requantised(result: ir.Value) -> bool:
    """Whether a QuantizeLinear takes the result, directly or after a clamp that fuses into it."""
    return is_quantised_already(clamp_after(result) or result)


def _constant_behind(node: ir.Node | None) -> Array | None:
    """Return the constant that a Q or DQ node stands for: its integers, or the floats yet to be quantised."""
    source = node.inputs[0] if node is not None else None
    if source is not None and is_quantiser(source.producer()):
        return _constant_behind(source.producer())
    return walk.array_of(source)
