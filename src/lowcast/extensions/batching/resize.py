"""Give a model other sizes: for its batch, or for its named dimensions."""

from collections.abc import Mapping

import onnx_ir as ir

from lowcast.extensions.batching.follow import Trail
from lowcast.extensions.batching.ports import Ports
from lowcast.extensions.batching.repairs import Batch
from lowcast.graph import edit, walk
from lowcast.graph.infer import infer_types
from lowcast.graph.walk import name_of


def resized(source: ir.Model, ports: Ports, trail: Trail, size: int | str) -> ir.Model:
    """`size` is a number, or the name of an open axis."""
    model = source.clone()
    editor, graph = edit.Editor(model), model.graph
    batch = Batch(ports.size, size if isinstance(size, int) else _size_at_run_time(editor, ports))
    for node in list(graph):
        if (repair := trail.repairs.get(name_of(node))) is not None:
            repair(editor.before(node), node, batch)
    edit.prune(graph)
    for value in walk.values(graph):
        if not value.is_initializer() and value not in graph.inputs and value not in graph.outputs:
            value.shape = None
    for value in graph.inputs:
        if value.name in ports.axes and value.shape is not None:
            value.shape = _with(value.shape, ports.axes[name_of(value)], size)
    for value in graph.outputs:
        if value.shape is not None and value not in graph.inputs and (layout := trail.layouts[name_of(value)]):
            dims = list(value.shape)
            dims[layout.axis : layout.axis] = [1] * layout.added
            value.shape = _with(ir.Shape(dims), layout.axis, _grown(dims[layout.axis], ports, size))
    infer_types(model, "The rebatched model")
    return model


def fix_dimensions(model: ir.Model, sizes: Mapping[str, int]) -> None:
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape([sizes.get(getattr(dim, "value", None) or "", dim) for dim in value.shape])


def _size_at_run_time(editor: edit.Editor, ports: Ports) -> ir.Value:
    source = next(value for value in editor.model.graph.inputs if value.name in ports.axes)
    add = editor.after(source)
    return add("Gather", add("Shape", source, type=ir.DataType.INT64), edit.int64(ports.axes[name_of(source)]))


def _with(shape: ir.Shape, axis: int, size: int | str | None) -> ir.Shape:
    return ir.Shape([size if index == axis else dim for index, dim in enumerate(shape)])


def _grown(dim: int | ir.SymbolicDim, ports: Ports, size: int | str) -> int | str | None:
    if dim == ports.size or (ports.symbol is not None and getattr(dim, "value", None) == ports.symbol):
        return size
    return dim // ports.size * size if isinstance(dim, int) and isinstance(size, int) else None
