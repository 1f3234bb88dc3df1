"""A small ONNX model as TVM loop nests, in which the open sizes stay symbols."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import tvm
from tvm import relax, tirx
from tvm.relax.frontend.onnx import onnx_frontend

from lowcast.extensions.plugins.generate import sizes
from lowcast.extensions.plugins.generate.definitions import DEFINITIONS
from lowcast.extensions.plugins.groups import SETTINGS
from lowcast.extensions.plugins.spec import Port, UnsupportedError
from lowcast.graph import walk
from lowcast.graph.infer import type_name
from lowcast.graph.ops import SHAPE_ONLY, op
from lowcast.graph.opset import opset_of
from lowcast.runtime.oracle.evaluate import NodeEvaluator
from lowcast.support.errors import one_line


@dataclass(frozen=True)
class Imported:
    module: Any
    symbols: list[Any]
    conditions: list[Any]
    """What must hold of the sizes, and TVM takes for granted."""


def is_known(node: ir.Node) -> bool:
    return op(node) in DEFINITIONS or node.op_type in onnx_frontend._get_convert_map()


def import_model(model: ir.Model, inputs: Sequence[Port]) -> Imported:
    count = max((~size for port in inputs for size in port.shape), default=-1) + 1
    symbols = [tirx.Var(f"size{index}", "int64") for index in range(max(count, 0))]
    parameters = [
        relax.Var(f"in{index}", relax.TensorType([symbols[~n] if n < 0 else n for n in port.shape], port.computed))
        for index, port in enumerate(inputs)
    ]
    builder, failure = relax.BlockBuilder(), None
    importer = _Importer(builder, model, dict(zip(model.graph.inputs, parameters, strict=True)))
    with warnings.catch_warnings(action="ignore"), builder.function("main", parameters):
        try:
            for node in model.graph:
                importer.add(node)
            results = [importer.expression(value) for value in model.graph.outputs]
        except Exception as error:  # TVM's, of any class; the function must still be closed
            theirs = UnsupportedError(f"TVM cannot lower {node.op_type} here: {one_line(error, 200)}")
            results, failure = [], error if isinstance(error, UnsupportedError) else theirs
        builder.emit_func_output(relax.Tuple(results))
    if failure is not None:
        raise failure
    try:
        module = relax.transform.LegalizeOps()(relax.transform.DecomposeOpsForInference()(builder.get()))
        return Imported(relax.transform.DeadCodeElimination()(module), symbols, importer.conditions)
    except Exception as error:
        raise UnsupportedError(f"TVM cannot turn it into loops: {one_line(error, 200)}") from error


@dataclass
class _Importer:
    builder: Any
    model: ir.Model
    known: dict[ir.Value, Any]
    """An expression of TVM's, or an array if the value is known but for the run-time sizes."""
    conditions: list[Any] = field(default_factory=list)

    def add(self, node: ir.Node) -> None:
        operands = [None if value is None else self._held(value) for value in node.inputs]
        given = [each for each in operands if each is not None]
        arrays = [each for each in given if isinstance(each, np.ndarray)]
        results: Sequence[Any]
        if op(node) == "If" and arrays and arrays[0].dtype != object:  # as in some of ONNX's definitions
            branch = node.attributes["then_branch" if arrays[0].all() else "else_branch"].as_graph()
            for inner in branch:
                self.add(inner)
            results = list(map(self._held, branch.outputs))
        elif op(node) in SHAPE_ONLY:
            results = [sizes.of_shape(node, list(arrays[0].shape if arrays else given[0].ty.shape))]
        elif len(arrays) == len(given) and not any(each.dtype == object for each in arrays):
            exact = NodeEvaluator(node, self.model.opset_imports)(operands)
            results = [np.asarray(x, type_name(v.dtype)) for x, v in zip(exact, walk.outputs_of(node), strict=False)]
        elif len(arrays) == len(given) and (found := sizes.evaluate(node, arrays)) is not None:
            results = [found]
        else:
            results = self._converted(node, operands)
        self.known |= zip(node.outputs, results, strict=False)
        if op(node) == "Reshape" and not isinstance(given[0], np.ndarray):
            self.conditions.append(tirx.EQ(*(_count(each.ty.shape) for each in (given[0], results[0]))))

        if op(node) == "Pad" and node.attributes.get_string("mode") in ("reflect", "wrap"):
            self.conditions += _longer_than_pads(list(given[0].ty.shape), *operands[1:])

    def expression(self, value: ir.Value) -> Any:
        held = self._held(value)
        if not isinstance(held, np.ndarray):
            return held
        if held.dtype != object:
            return relax.const(held, held.dtype.name)
        return relax.ShapeExpr(held.tolist()) if held.ndim else relax.prim_value(held.item())

    def _held(self, value: ir.Value) -> Any:
        return self.known[value] if value in self.known else np.asarray(walk.array_of(value))

    def _converted(self, node: ir.Node, operands: list[Any]) -> list[Any]:
        inputs = onnx_frontend.onnx_input(None if value is None else self.expression(value) for value in node.inputs)
        if op(node) in DEFINITIONS:
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            settings = {
                at: each.tolist()
                for at, each in enumerate(operands)
                if at in SETTINGS.get(op(node), ()) and each is not None
            }
            arguments = [settings.get(at, each) for at, each in enumerate(inputs)]
            result = self.builder.call_te(
                lambda *given: DEFINITIONS[op(node)](attributes, *given), *arguments, primfunc_name_hint=node.op_type
            )
        elif not is_known(node):
            raise UnsupportedError(f"neither TVM nor ONNX defines {op(node)} in simpler terms")
        else:
            protos = map(ir.serde.serialize_attribute, node.attributes.values())
            attributes = {proto.name: onnx.helper.get_attribute_value(proto) for proto in protos}
            attributes = {name: tuple(item) if isinstance(item, list) else item for name, item in attributes.items()}
            attributes["tvm_custom"] = {"name": node.op_type, "num_outputs": len(node.outputs)}
            convert = onnx_frontend._get_convert_map()[node.op_type].get_converter(opset_of(self.model))
            result = convert(self.builder, inputs, attributes, [{}, {}])
        result = self.builder.normalize(relax.Tuple(list(result)) if isinstance(result, list | tuple) else result)
        if isinstance(result, tvm.ir.GenericConst):
            return [result.value.numpy()]
        result = self.builder.emit(result)
        if isinstance(result.ty, relax.TupleType):
            return [self.builder.emit(relax.TupleGetItem(result, index)) for index in range(len(result.ty.fields))]
        return [result]


def _longer_than_pads(shape: list[Any], pads: Any, _: Any = None, axes: Any = None) -> list[Any]:
    widest = zip(range(len(shape)) if axes is None else axes.tolist(), pads.reshape(2, -1).max(0).tolist(), strict=True)
    return [
        tirx.LT(tirx.const(pad, "int64"), shape[at]) for at, pad in widest if not isinstance(shape[at], tirx.IntImm)
    ]


def _count(shape: Any) -> Any:
    return math.prod(shape, start=tirx.const(1, "int64"))
