"""Take apart the fused ops and Einsums that hide a matrix op or a table, so that it is quantised like any other.

Smoothing, GPTQ and integer kernels all work on standard ops. The part that holds the weights takes over the node's
name, so pins and plans still refer to it. The rest stays fused where ONNX Runtime has an op for it.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.einsum import ELLIPSIS, WeightedEinsum
from lowcast.graph.layers import SMALLEST_TABLE
from lowcast.graph.ops import op
from lowcast.graph.schemas import is_float32
from lowcast.graph.vendor import MICROSOFT
from lowcast.graph.walk import array_of, operand

_BOOL, _INT32, _INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64
_ACTIVATION_PREFIX = "activation_"
_CONV_ACTIVATIONS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}
"""What FusedConv's `activation_params` mean."""
_ATTENTION_SETTINGS = ("num_heads", "scale", "unidirectional", "mask_filter_value")
_EMBEDDING_EPSILON = 1e-12  # the default of EmbedLayerNormalization


@dataclass(frozen=True)
class _Parts:
    core: ir.Value
    """The result of the matrix op or the lookup that takes over the name."""
    results: list[ir.Value | None]
    """What stands for each of the node's outputs."""


@dataclass(frozen=True)
class _Rule:
    applies: Callable[[ir.Node], bool]
    build: Callable[[edit.Cursor, ir.Node], _Parts]


def can_unfuse(node: ir.Node) -> bool:
    rule = _RULES.get(op(node))
    return rule is not None and is_float32(node.outputs[0]) and rule.applies(node)


def unfuse(model: ir.Model, names: Collection[str]) -> None:
    """Take the named nodes apart, in place.

    It needs opset 13 or later, and `can_unfuse` to hold for each of them. Their results keep their names. It leaves
    what the model computes, up to float32 rounding.
    """
    if not names:
        return
    editor = edit.Editor(model)
    for node in walk.nodes(model.graph):
        if node.name not in names:
            continue
        parts = _RULES[op(node)].build(editor.before(node), node)
        for old, new in zip(node.outputs, parts.results, strict=False):
            if new is not None and old.name:
                old.replace_all_uses_with(new, replace_graph_outputs=True)
                new.name, new.shape = old.name, old.shape
        edit.graph_of(node).remove(node, safe=True)
        _node_of(parts.core).name = node.name
    edit.prune(model.graph)


def _node_of(result: ir.Value) -> ir.Node:
    node = result.producer()
    assert node is not None
    return node


def _settings(node: ir.Node) -> dict[str, Any]:
    return {name: attribute for name, attribute in node.attributes.items() if not name.startswith("activation")}


def _vendor_op(add: edit.Cursor, op_type: str, *inputs: ir.Value | None, outputs: int, **settings: Any) -> ir.Node:
    """Add one of ONNX Runtime's ops. Its further outputs have no names, so they are absent until they get one."""
    node = _node_of(add(op_type, *inputs, **settings))
    node.domain = MICROSOFT
    node.resize_outputs(outputs)
    for value in node.outputs[1:]:
        value.name, value.type = "", node.outputs[0].type
    return node


def _rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def _wants(node: ir.Node, output: int) -> bool:
    return output < len(node.outputs) and bool(node.outputs[output].name)


def _is_plain_matmul(node: ir.Node) -> bool:
    """A Transpose has to list every axis, so an operand that is transposed must have a known rank."""
    if node.attributes.get_int("transBatchA") or node.attributes.get_int("transBatchB"):
        return False
    pairs = zip(node.inputs, ("transA", "transB"), strict=True)
    return all(_rank(value) is not None for value, flag in pairs if node.attributes.get_int(flag))


def _matmul(add: edit.Cursor, node: ir.Node) -> _Parts:
    operands = []
    for value, flag in zip(walk.inputs_of(node), ("transA", "transB"), strict=True):
        rank, array = _rank(value) or 0, array_of(value)
        if not node.attributes.get_int(flag) or rank < 2:
            operands.append(value)
        elif array is not None:
            operands.append(add.constant(np.ascontiguousarray(array.swapaxes(-1, -2))))
        else:
            operands.append(add("Transpose", value, perm=[*range(rank - 2), rank - 1, rank - 2]))
    product = add("MatMul", *operands)
    alpha = node.attributes.get_float("alpha", 1.0)
    return _Parts(product, [product if alpha == 1 else add("Mul", product, np.float32(alpha))])


def _has_standard_activation(node: ir.Node) -> bool:
    activation = node.attributes.get_string("activation", "")
    return not activation or (onnx.defs.has(activation) and not onnx.defs.get_schema(activation).deprecated)


def _gemm(add: edit.Cursor, node: ir.Node) -> _Parts:
    product = add("Gemm", *node.inputs, **_settings(node))
    if not (activation := node.attributes.get_string("activation")):
        return _Parts(product, [product])
    given = {
        name: node.attributes.get(_ACTIVATION_PREFIX + name) for name in onnx.defs.get_schema(activation).attributes
    }
    parameters = {name: attribute.value for name, attribute in given.items() if attribute is not None}
    return _Parts(product, [add(activation, product, **parameters)])


def _has_known_activation(node: ir.Node) -> bool:
    return node.attributes.get_string("activation", "") in ("", *_CONV_ACTIVATIONS)


def _conv(add: edit.Cursor, node: ir.Node) -> _Parts:
    result = product = add("Conv", *(value for value in node.inputs[:3] if value is not None), **_settings(node))
    if (residual := operand(node, 3)) is not None:
        result = add("Add", result, residual)
    if activation := node.attributes.get_string("activation"):
        numbers = node.attributes.get_floats("activation_params") or ()
        if activation == "Clip":  # which takes its bounds as inputs
            result = add("Clip", result, *map(np.float32, numbers))
        else:
            parameters: dict[str, Any] = dict(zip(_CONV_ACTIVATIONS[activation], numbers, strict=False))
            result = add(activation, result, **parameters)
    return _Parts(product, [result])


def _is_plain_attention(node: ir.Node) -> bool:
    """Whether MultiHeadAttention can do all that the node does after its projection."""
    if array_of(node.inputs[1]) is None:
        return False
    if node.attributes.get_int("do_rotary") or node.attributes.get_int("past_present_share_buffer"):
        return False
    mask = operand(node, 3)
    if mask is None or _rank(mask) in (2, 3):
        return True
    # A vector may hold the sequences' lengths, which both ops take, or their ends and starts.
    source = mask.producer()
    return source is not None and source.op_type in ("EmbedLayerNormalization", "ReduceSum")


def _attention(add: edit.Cursor, node: ir.Node) -> _Parts:
    data, weight, bias, mask, past, score_bias = (operand(node, index) for index in range(6))
    matrix = array_of(weight)
    assert matrix is not None
    projected = product = add("MatMul", data, weight)
    if bias is not None:
        projected = add("Add", product, bias)
    widths = node.attributes.get_ints("qkv_hidden_sizes") or [matrix.shape[1] // 3] * 3
    ends = np.cumsum(widths).tolist()
    last_axis = edit.int64(-1)
    queries, keys, values = (
        add("Slice", projected, edit.int64(end - width), edit.int64(end), last_axis)
        for width, end in zip(widths, ends, strict=True)
    )
    # Attention stacks the cache's keys and values, which MultiHeadAttention keeps apart.
    caches = [] if past is None else [add("Gather", past, np.int64(index)) for index in range(2)]
    settings = {name: node.attributes[name] for name in _ATTENTION_SETTINGS if name in node.attributes}
    inputs = queries, keys, values, None, mask, score_bias, *caches
    heads = _vendor_op(add, "MultiHeadAttention", *inputs, outputs=3 if _wants(node, 1) else 1, **settings)
    if not _wants(node, 1):
        return _Parts(product, [heads.outputs[0]])
    for cache, part in zip(heads.outputs[1:], ("keys", "values"), strict=True):
        cache.name = add.fresh_name(f"cached_{part}")
    present = add("Concat", *(add("Unsqueeze", cache, edit.int64(0)) for cache in heads.outputs[1:]), axis=0)
    return _Parts(product, [heads.outputs[0], present])


def _has_constant_table(node: ir.Node) -> bool:
    return array_of(node.inputs[2]) is not None


def _embedding(add: edit.Cursor, node: ir.Node) -> _Parts:
    ids, segments, words, places, kinds, gain, shift, mask, positions = (operand(node, index) for index in range(9))
    sizes = add("Shape", ids, type=_INT64)
    rows = summed = add("Gather", words, ids)
    if segments is not None and kinds is not None:
        summed = add("Add", rows, add("Gather", kinds, segments))
    if positions is None:
        positions = add("Range", np.int64(0), add("Gather", sizes, np.int64(1)), np.int64(1))
    placed = add("Gather", places, add("Expand", positions, sizes))
    epsilon = node.attributes.get_float("epsilon", _EMBEDDING_EPSILON)
    outputs = 4 if _wants(node, 2) else 1
    norm = _vendor_op(add, "SkipLayerNormalization", summed, placed, gain, shift, outputs=outputs, epsilon=epsilon)
    lengths = None
    if _wants(node, 1):
        flags = add("Expand", np.int32(0), sizes) if mask is None else add("Equal", mask, np.int32(1), type=_BOOL)
        lengths = add("ReduceSum", add.cast(flags, _INT32), edit.int64(1), keepdims=0)
    return _Parts(rows, [norm.outputs[0], lengths, norm.outputs[3] if _wants(node, 2) else None])


def _is_one_product(node: ir.Node) -> bool:
    """Whether the Einsum multiplies the rows of its data by one matrix, once axes are moved and merged."""
    einsum = WeightedEinsum.of(node)
    if einsum is None or not einsum.outputs:
        return False
    product = einsum.rows + einsum.outputs
    if any(len(set(labels)) < len(labels) for labels in (einsum.data, einsum.weight)):
        return False
    if sorted(einsum.weight) != sorted(einsum.summed + einsum.outputs) or sorted(product) != sorted(einsum.result):
        return False
    weight = array_of(node.inputs[einsum.weight_index])
    assert weight is not None
    if any(weight.shape[einsum.weight.index(label)] == 1 for label in einsum.summed):  # which may broadcast
        return False
    # A Transpose has to list every axis.
    return ELLIPSIS not in einsum.data or (einsum.data == einsum.rows + einsum.summed and product == einsum.result)


def _einsum(add: edit.Cursor, node: ir.Node) -> _Parts:
    einsum = WeightedEinsum.of(node)
    assert einsum is not None
    weight, data = array_of(node.inputs[einsum.weight_index]), walk.inputs_of(node)[1 - einsum.weight_index]
    assert weight is not None
    weight = weight.transpose([einsum.weight.index(label) for label in einsum.summed + einsum.outputs])
    summed, outputs = weight.shape[: len(einsum.summed)], weight.shape[len(einsum.summed) :]

    data = _in_order(add, data, einsum.data, einsum.rows + einsum.summed)
    if len(summed) > 1:
        data = _with_last_axes(add, data, len(summed), [math.prod(summed)])
    result = product = add("MatMul", data, np.ascontiguousarray(weight).reshape(math.prod(summed), -1))
    if len(outputs) > 1:
        result = _with_last_axes(add, result, 1, list(outputs))
    return _Parts(product, [_in_order(add, result, einsum.rows + einsum.outputs, einsum.result)])


def _in_order(add: edit.Cursor, value: ir.Value, labels: str, wanted: str) -> ir.Value:
    return value if labels == wanted else add("Transpose", value, perm=[labels.index(label) for label in wanted])


def _with_last_axes(add: edit.Cursor, value: ir.Value, count: int, sizes: list[int]) -> ir.Value:
    """Reshape the last `count` axes to `sizes`."""
    leading = add("Slice", add("Shape", value, type=_INT64), edit.int64(0), edit.int64(-count))
    return add("Reshape", value, add("Concat", leading, edit.int64(*sizes), axis=0))


def _looks_up_columns(node: ir.Node) -> bool:
    """Whether it reads a table that is stored transposed, as one that is tied to a head may be."""
    table, indices = array_of(node.inputs[0]), walk.inputs_of(node)[1]
    if (
        table is None
        or table.ndim != 2
        or table.size < SMALLEST_TABLE
        or node.attributes.get_int("axis") not in (1, -1)
    ):
        return False
    return indices.const_value is None and bool(_rank(indices))


def _rows_for_columns(add: edit.Cursor, node: ir.Node) -> _Parts:
    table, indices = array_of(node.inputs[0]), walk.inputs_of(node)[1]
    rank = _rank(indices)
    assert table is not None and rank is not None
    rows = add("Gather", np.ascontiguousarray(table.T), indices)
    return _Parts(rows, [add("Transpose", rows, perm=[rank, *range(rank)])])


_RULES = {
    "Gather": _Rule(_looks_up_columns, _rows_for_columns),
    f"{MICROSOFT}.FusedMatMul": _Rule(_is_plain_matmul, _matmul),
    f"{MICROSOFT}.TransposeMatMul": _Rule(_is_plain_matmul, _matmul),
    f"{MICROSOFT}.FusedGemm": _Rule(_has_standard_activation, _gemm),
    f"{MICROSOFT}.FusedConv": _Rule(_has_known_activation, _conv),
    f"{MICROSOFT}.Attention": _Rule(_is_plain_attention, _attention),
    f"{MICROSOFT}.EmbedLayerNormalization": _Rule(_has_constant_table, _embedding),
    "Einsum": _Rule(_is_one_product, _einsum),
}
