"""Cut an embedding table and its head into ranges of tokens, so that each range can have a precision of its own.

A tokenizer numbers its tokens roughly from the most frequent to the rarest. The first rows of a table therefore cause
most of its error, while the others take most of its bytes.

The pass needs opset 13, and views that are folded. A head becomes one MatMul for each range, and a Concat. A lookup
becomes one Gather for each range, and Wheres that pick the right row. Results keep their names and their values.
"""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import edit, walk
from lowcast.graph.layers import Layer, is_table
from lowcast.graph.ops import op
from lowcast.graph.opset import opset_of
from lowcast.graph.walk import name_of
from lowcast.plan import Cut
from lowcast.support.errors import InputError

_OLDEST_OPSET = 13


def cuttable_nodes(model: ir.Model) -> dict[ir.Node, int]:
    """Return each lookup and each MatMul that the pass can cut, with the number of its rows or outputs."""
    if opset_of(model) < _OLDEST_OPSET:
        return {}
    lengths = {}
    for node in walk.nodes(model.graph):
        if is_table(node) and walk.inputs_of(node)[1].dtype is not None:
            lengths[node] = len(_table_of(node))
        elif op(node) == "MatMul" and Layer.of(node) is not None:
            lengths[node] = Layer(node).weight.shape[1]
    return lengths


def cut_vocabularies(model: ir.Model, cuts: Mapping[str, Cut]) -> None:
    """Cut the named nodes, in place. They must be among `cuttable_nodes`."""
    editor = edit.Editor(model)
    for node, length in cuttable_nodes(model).items():
        if node.name not in cuts:
            continue
        bounds = [0, *cuts[name_of(node)].at, length]
        ranges = [range(start, stop) for start, stop in pairwise(bounds)]
        if len(ranges) < 2 or not all(ranges):
            raise InputError(f"The plan's cuts of '{node.name}' must rise from 1 to at most {length - 1}.")
        cut = _cut_lookup if op(node) == "Gather" else _cut_head
        edit.replace(node, cut(editor, node, ranges))
    edit.drop_unused_constants(model.graph)


def _cut_head(editor: edit.Editor, head: ir.Node, ranges: list[range]) -> ir.Value:
    add, data, weight = editor.before(head), walk.inputs_of(head)[0], Layer(head).weight
    parts = []
    for tokens in ranges:
        parts.append(add("MatMul", data, np.ascontiguousarray(weight[:, tokens.start : tokens.stop])))
        _name_after(editor, head, parts[-1], tokens)
    return add("Concat", *parts, axis=-1)


def _cut_lookup(editor: edit.Editor, lookup: ir.Node, ranges: list[range]) -> ir.Value:
    add, ids, table = editor.before(lookup), walk.inputs_of(lookup)[1], _table_of(lookup)
    assert ids.dtype is not None
    integer = ids.dtype.numpy().type
    counts_from_end = add("Less", ids, integer(0), type=ir.DataType.BOOL)
    ids = add("Where", counts_from_end, add("Add", ids, integer(len(table))), ids, type=ids.dtype)
    column = add("Unsqueeze", ids, edit.int64(-1))

    def rows_among(tokens: range, indices: ir.Value) -> ir.Value:
        rows = add("Gather", table[tokens.start : tokens.stop], indices)
        _name_after(editor, lookup, rows, tokens)
        return rows

    # The last range has no upper bound, so that an id beyond the table is still an error.
    *earlier, last = ranges
    result = rows_among(last, add("Max", add("Sub", ids, integer(last.start)), integer(0)))
    for tokens in reversed(earlier):
        indices = add("Clip", add("Sub", ids, integer(tokens.start)), integer(0), integer(len(tokens) - 1))
        is_within = add("Less", column, integer(tokens.stop), type=ir.DataType.BOOL)
        result = add("Where", is_within, rows_among(tokens, indices), result, type=ir.DataType.FLOAT)
    return result


def _name_after(editor: edit.Editor, whole: ir.Node, part: ir.Value, tokens: range) -> None:
    node = part.producer()
    assert node is not None
    node.name = editor.node_names.fresh(f"{whole.name}_{tokens.start}_to_{tokens.stop}")
    node.metadata_props.update(whole.metadata_props)


def _table_of(lookup: ir.Node) -> Array:
    table = walk.array_of(lookup.inputs[0])
    assert table is not None
    return table
