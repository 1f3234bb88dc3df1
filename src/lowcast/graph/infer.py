"""Give every value its element type, and its shape where that can be known without a run."""

from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.skeleton import is_standard, proto_graphs, skeleton
from lowcast.support.errors import InputError, one_line

_FAILURES = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)


def infer_types(model: ir.Model, label: str) -> None:
    """Annotate the model. Shapes that it declares for inner values are dropped, since they are often stale."""
    by_name = {value.name: value for value in walk.values(model.graph)}
    declared = {value: value.type for value in by_name.values() if value.type is not None}
    for value in by_name.values():
        producer = value.producer()
        if producer is not None and is_standard(producer) and not value.is_graph_output():
            value.shape = None
    while True:
        for graph in proto_graphs(_infer(skeleton(model)[0], label).graph):
            for info in (*graph.input, *graph.value_info, *graph.output):
                if info.name in by_name:
                    _annotate(by_name[info.name], info.type)
        if not _type_vendor_ops(model) and not _type_by_readers(model):
            break
    for value, was in declared.items():
        if isinstance(was, ir.TensorType) and was.dtype not in (value.dtype, ir.DataType.UNDEFINED):
            raise InputError(
                f"{label} is not a valid model: '{value.name}' is declared {type_name(was.dtype)} but holds "
                f"{type_name(value.dtype)}, so runtimes refuse it. If a converter wrote it, start from its source."
            )


def type_name(dtype: ir.DataType | None) -> str:
    if dtype in (None, ir.DataType.UNDEFINED):
        return "unknown"
    return "string" if dtype is None or dtype == ir.DataType.STRING else dtype.numpy().name


def _infer(proto: onnx.ModelProto, label: str) -> onnx.ModelProto:
    try:
        return onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    except _FAILURES:
        pass
    # Runtimes forgive shapes that disagree, in a stale output or a branch never taken. They do not forgive types.
    shapeless = onnx.ModelProto()
    shapeless.CopyFrom(proto)
    for graph in proto_graphs(shapeless.graph):
        for info in (*graph.input, *graph.value_info, *graph.output):
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
    try:
        return onnx.shape_inference.infer_shapes(shapeless, check_type=True, strict_mode=True)
    except _FAILURES as error:
        raise InputError(
            f"{label} is not a valid model: {one_line(error)} If a converter wrote it, start from its source."
        ) from error


def _annotate(value: ir.Value, proto: onnx.TypeProto) -> None:
    if not proto.WhichOneof("value") or proto.HasField("map_type") or "map_type" in str(proto.sequence_type):
        return
    inferred = ir.serde.deserialize_type_proto_for_type(proto)
    if inferred is not None and inferred.dtype != ir.DataType.UNDEFINED:
        value.type = inferred
        if value.shape is None and proto.tensor_type.HasField("shape"):
            value.shape = ir.Shape(
                [d.dim_value if d.HasField("dim_value") else None for d in proto.tensor_type.shape.dim]
            )


def _type_vendor_ops(model: ir.Model) -> bool:
    """Type the results of ONNX Runtime's own ops from its schemas. Returns whether anything was learnt."""
    learnt = False
    for node in walk.nodes(model.graph):
        untyped = [(index, value) for index, value in enumerate(node.outputs) if value.name and value.type is None]
        if not untyped or is_standard(node) or not (schema := vendor_schemas().get((node.domain, node.op_type))):
            continue
        bound = {
            constraint.type_param_str: _parse_type(constraint.allowed_type_strs[0])
            for constraint in schema.type_constraints
            if len(constraint.allowed_type_strs) == 1
        }
        bound |= {f.typeStr: v.dtype for f, v in zip(schema.inputs, node.inputs, strict=False) if v is not None}
        for index, value in untyped:
            parameter = schema.outputs[min(index, len(schema.outputs) - 1)].typeStr
            if dtype := bound.get(parameter) or _parse_type(parameter):
                value.type, learnt = ir.TensorType(dtype), True
    return learnt


def _type_by_readers(model: ir.Model) -> bool:
    """Type what a custom op gives from the standard ops after it: what is added to a float32 is one."""
    learnt, opset = False, model.opset_imports.get("", 0)
    for node in reversed(walk.nodes(model.graph)):
        if node.domain or all(value.type is not None for value in walk.inputs_of(node)):
            continue
        if not onnx.defs.has(node.op_type, opset):
            continue
        schema = onnx.defs.get_schema(node.op_type, opset)
        ports = [
            (formal.type_str, value)
            for formals, values in ((schema.inputs, node.inputs), (schema.outputs, node.outputs))
            for index, value in enumerate(values if formals else ())
            if value is not None and value.name and (formal := formals[min(index, len(formals) - 1)]).is_homogeneous
        ]
        bound = {parameter: value.dtype for parameter, value in ports if isinstance(value.type, ir.TensorType)}
        for parameter, value in ports:
            if value.type is None and (dtype := bound.get(parameter) or _parse_type(parameter)):
                value.type, learnt = ir.TensorType(dtype), True
    return learnt


def _parse_type(text: str) -> ir.DataType | None:
    return ir.DataType.__members__.get(text.removeprefix("tensor(").removesuffix(")").upper())


@cache
def vendor_schemas() -> dict[tuple[str, str], Any]:
    from onnxruntime.capi import onnxruntime_pybind11_state as runtime

    # Not every build exports its schemas.
    schemas: list[Any] = getattr(runtime, "get_all_operator_schema", list)()
    return {(schema.domain, schema.name): schema for schema in schemas}
