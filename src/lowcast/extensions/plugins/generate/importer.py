"""Have TVM write a small ONNX model as loop nests, in which the open sizes stay symbols.

Nodes are taken one at a time. Those that work on constants and shapes are evaluated here. The rest go to lowcast's
own definition of the op if there is one, and otherwise to TVM's converter.
"""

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
from lowcast.extensions.plugins.spec import Spec, UnsupportedError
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
    """Whether the op can be imported without being expanded into simpler ones."""
    return op(node) in DEFINITIONS or node.op_type in onnx_frontend._get_convert_map()


def import_model(model: ir.Model, spec: Spec) -> Imported:
    symbols = [tirx.Var(f"size{index}", "int64") for index in range(spec.open_sizes)]
    parameters = [
        relax.Var(f"in{index}", relax.TensorType([symbols[~n] if n < 0 else n for n in port.shape], port.computed))
        for index, port in enumerate(spec.inputs)
    ]
    builder = relax.BlockBuilder()
    failure = None
    importer = _Importer(builder, model, dict(zip(model.graph.inputs, parameters, strict=True)))
    with warnings.catch_warnings(action="ignore"), builder.function("main", parameters):
        try:
            for node in model.graph:
                importer.add(node)
            results = [importer.expression(value) for value in model.graph.outputs]
        except UnsupportedError as error:
            failure = error
        except Exception as error:  # TVM's, of any class
            failure = UnsupportedError(f"TVM cannot lower {node.op_type} here: {one_line(error, 200)}")
        builder.emit_func_output(relax.Tuple([] if failure else results))  # the function must be closed in any case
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
        """Make the node's results known."""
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
        if not isinstance(results[0], np.ndarray) and not isinstance(given[0], np.ndarray):
            self.conditions += _conditions(node, operands, results[0])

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
            result = self._by_definition(node, operands, inputs)
        elif is_known(node):
            result = self._by_tvm(node, inputs)
        else:
            raise UnsupportedError(f"neither TVM nor ONNX defines {op(node)} in simpler terms")
        result = self.builder.normalize(relax.Tuple(list(result)) if isinstance(result, list | tuple) else result)
        if isinstance(result, tvm.ir.GenericConst):
            return [result.value.numpy()]
        result = self.builder.emit(result)
        if isinstance(result.ty, relax.TupleType):
            return [self.builder.emit(relax.TupleGetItem(result, index)) for index in range(len(result.ty.fields))]
        return [result]

    def _by_definition(self, node: ir.Node, operands: list[Any], inputs: Sequence[Any]) -> Any:
        schema = onnx.defs.get_schema(node.op_type, opset_of(self.model))
        defaults = (each.default_value for each in schema.attributes.values() if each.default_value.name)
        attributes = {proto.name: ir.serde.deserialize_attribute(proto).value for proto in defaults}
        attributes |= {name: attribute.value for name, attribute in node.attributes.items()}
        settings = SETTINGS.get(op(node), ())
        arguments = [
            operand.tolist() if position in settings and operand is not None else inputs[position]
            for position, operand in enumerate(operands)
        ]
        define = DEFINITIONS[op(node)]
        return self.builder.call_te(lambda *given: define(attributes, *given), *arguments, primfunc_name_hint=op(node))

    def _by_tvm(self, node: ir.Node, inputs: Sequence[Any]) -> Any:
        protos = map(ir.serde.serialize_attribute, node.attributes.values())
        attributes = {proto.name: onnx.helper.get_attribute_value(proto) for proto in protos}
        attributes = {name: tuple(item) if isinstance(item, list) else item for name, item in attributes.items()}
        attributes["tvm_custom"] = {"name": node.op_type, "num_outputs": len(node.outputs)}
        convert = onnx_frontend._get_convert_map()[node.op_type].get_converter(opset_of(self.model))
        return convert(self.builder, inputs, attributes, [{}, {}])


def _conditions(node: ir.Node, operands: Sequence[Any], result: Any) -> list[Any]:
    """What must hold of the sizes for the node's loops to stay within its first operand."""
    if op(node) == "TopK":
        return [tirx.LE(new, old) for new, old in zip(result.ty.shape, operands[0].ty.shape, strict=True)]
    if op(node) in ("ArgMax", "ArgMin"):
        return [tirx.LT(tirx.const(0, "int64"), operands[0].ty.shape[node.attributes.get_int("axis") or 0])]
    if op(node) == "Pad" and node.attributes.get_string("mode") in ("reflect", "wrap"):
        return _longer_than_pads(list(operands[0].ty.shape), *operands[1:])
    return []


def _longer_than_pads(shape: list[Any], pads: Any, _: Any = None, axes: Any = None) -> list[Any]:
    padded = range(len(shape)) if axes is None else axes.tolist()
    widest = pads.reshape(2, -1).max(axis=0).tolist()
    return [
        tirx.LT(tirx.const(pad, "int64"), shape[axis])
        for axis, pad in zip(padded, widest, strict=True)
        if not isinstance(shape[axis], tirx.IntImm)
    ]
