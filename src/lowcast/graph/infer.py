"""Give every value its element type, and its shape where that can be known without a run.

ONNX's own inference does most of it, on a copy without weights. It stops at an op that it does not know, so such an
op's results are typed from ONNX Runtime's schemas or from the ops that read them, and inference runs again.
"""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.skeleton import is_standard, proto_graphs, skeleton
from lowcast.graph.vendor import vendor_schemas
from lowcast.support.errors import InputError, one_line

_FAILURES = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)


def infer_types(model: ir.Model, label: str) -> None:
    """Annotate the model in place, or raise InputError, calling the model `label`, if its types contradict each other.

    The shapes that it declares for inner values are dropped, since they are often stale.
    """
    by_name = {value.name: value for value in walk.values(model.graph)}
    declared = {value: value.type for value in by_name.values() if value.type is not None}
    for value in by_name.values():
        producer = value.producer()
        if producer is not None and is_standard(producer) and not value.is_graph_output():
            value.shape = None
    while True:
        weightless, _ = skeleton(model)
        for info in _value_infos(_infer(weightless, label)):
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
    """Name an element type as NumPy does, for messages and reports."""
    if dtype is None or dtype == ir.DataType.UNDEFINED:
        return "unknown"
    return "string" if dtype == ir.DataType.STRING else dtype.numpy().name


def _value_infos(proto: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    for graph in proto_graphs(proto.graph):
        yield from (*graph.input, *graph.value_info, *graph.output)


def _infer(proto: onnx.ModelProto, label: str) -> onnx.ModelProto:
    try:
        return onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    except _FAILURES:
        pass
    # Runtimes forgive shapes that disagree, in a stale output or a branch never taken. They do not forgive types.
    shapeless = onnx.ModelProto()
    shapeless.CopyFrom(proto)
    for info in _value_infos(shapeless):
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")
    try:
        return onnx.shape_inference.infer_shapes(shapeless, check_type=True, strict_mode=True)
    except _FAILURES as error:
        raise InputError(
            f"{label} is not a valid model: {one_line(error)} If a converter wrote it, start from its source."
        ) from error


def _annotate(value: ir.Value, proto: onnx.TypeProto) -> None:
    """Copy an inferred type to the value, and its shape too unless the value has one."""
    holds_maps = proto.HasField("map_type") or "map_type" in str(proto.sequence_type)  # onnx-ir has no type for them
    if holds_maps or not proto.WhichOneof("value"):
        return
    inferred = ir.serde.deserialize_type_proto_for_type(proto)
    if inferred is None or inferred.dtype == ir.DataType.UNDEFINED:
        return
    value.type = inferred
    if value.shape is None and proto.tensor_type.HasField("shape"):
        dims = proto.tensor_type.shape.dim
        value.shape = ir.Shape([dim.dim_value if dim.HasField("dim_value") else None for dim in dims])


def _type_vendor_ops(model: ir.Model) -> bool:
    """Type the results of ONNX Runtime's own ops from its schemas, and return whether anything was learnt."""
    learnt = False
    for node in walk.nodes(model.graph):
        untyped = {index: value for index, value in enumerate(node.outputs) if value.name and value.type is None}
        if not untyped or is_standard(node):
            continue
        schema = vendor_schemas().get((node.domain, node.op_type))
        if schema is None:
            continue
        # A type parameter, such as T, is settled by allowing only one type, or by an input that has it.
        settled = {
            constraint.type_param_str: _parse_type(constraint.allowed_type_strs[0])
            for constraint in schema.type_constraints
            if len(constraint.allowed_type_strs) == 1
        }
        for formal, given in zip(schema.inputs, node.inputs, strict=False):
            if given is not None:
                settled[formal.typeStr] = given.dtype
        # The runtime gives any other float result, such as a cache that has no past yet, the type of the first input.
        first = walk.operand(node, 0)
        if first is not None and first.dtype is not None and first.dtype.is_floating_point():
            for constraint in schema.type_constraints:
                if {"tensor(float)", "tensor(float16)"} <= set(constraint.allowed_type_strs):
                    settled.setdefault(constraint.type_param_str, first.dtype)
        for index, value in untyped.items():
            parameter = schema.outputs[min(index, len(schema.outputs) - 1)].typeStr  # the last may be variadic
            if dtype := settled.get(parameter) or _parse_type(parameter):
                value.type = ir.TensorType(dtype)
                learnt = True
    return learnt


def _type_by_readers(model: ir.Model) -> bool:
    """Type a custom op's results from the standard ops that read them, and return whether anything was learnt.

    For example, whatever is added to a float32 tensor must be float32 too.
    """
    learnt = False
    opset = model.opset_imports.get("", 0)
    for node in reversed(walk.nodes(model.graph)):
        if node.domain or all(value.type is not None for value in walk.inputs_of(node)):
            continue
        if not onnx.defs.has(node.op_type, opset):
            continue
        ports = list(_type_parameters(node, onnx.defs.get_schema(node.op_type, opset)))
        settled = {parameter: value.dtype for value, parameter in ports if isinstance(value.type, ir.TensorType)}
        for value, parameter in ports:
            if value.type is None and (dtype := settled.get(parameter) or _parse_type(parameter)):
                value.type = ir.TensorType(dtype)
                learnt = True
    return learnt


def _type_parameters(node: ir.Node, schema: onnx.defs.OpSchema) -> Iterator[tuple[ir.Value, str]]:
    """Yield each of the node's inputs and outputs with the type parameter that the schema binds it to."""
    for formals, values in ((schema.inputs, node.inputs), (schema.outputs, node.outputs)):
        if not formals:
            continue
        for index, value in enumerate(values):
            formal = formals[min(index, len(formals) - 1)]  # the last may be variadic
            if value is not None and value.name and formal.is_homogeneous:
                yield value, formal.type_str


def _parse_type(text: str) -> ir.DataType | None:
    """Read a type such as "tensor(float)". A type parameter gives None."""
    return ir.DataType.__members__.get(text.removeprefix("tensor(").removesuffix(")").upper())
