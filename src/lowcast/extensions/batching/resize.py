"""Give a model other sizes: for its batch, or for its named dimensions."""

from collections.abc import Mapping

import onnx_ir as ir

from lowcast.extensions.batching.follow import Trail, forget_shapes
from lowcast.extensions.batching.layout import Layout
from lowcast.extensions.batching.ports import Ports
from lowcast.extensions.batching.site import Batch
from lowcast.graph import edit
from lowcast.graph.infer import infer_types
from lowcast.graph.walk import name_of

_Dim = int | str | ir.SymbolicDim | None


def resized(source: ir.Model, ports: Ports, trail: Trail, size: int | str) -> ir.Model:
    """Return a copy with the trail's repairs, declared for a batch of that size or for an open axis of that name."""
    model = source.clone()
    graph = model.graph
    editor = edit.Editor(model)
    batch = Batch(ports.size, size if isinstance(size, int) else _size_at_run_time(editor, ports))
    for node in list(graph):
        if (repair := trail.repairs.get(name_of(node))) is not None:
            repair(editor, node, batch)
    edit.prune(graph)

    forget_shapes(graph, keep=[*graph.inputs, *graph.outputs])
    declare_batch(model, ports, size)
    for value in graph.outputs:
        layout = trail.layouts[name_of(value)]
        if layout is not None and value.shape is not None and value not in graph.inputs:
            value.shape = _output_shape(value.shape, layout, ports, size)
    infer_types(model, "The rebatched model")
    return model


def declare_batch(model: ir.Model, ports: Ports, size: int | str) -> None:
    """Write a batch size into the shapes of the model's inputs, and change nothing else."""
    for value in model.graph.inputs:
        if value.name in ports.axes and value.shape is not None:
            dims: list[_Dim] = list(value.shape)
            dims[ports.axes[name_of(value)]] = size
            value.shape = ir.Shape(dims)


def with_dimensions(source: ir.Model, sizes: Mapping[str, int]) -> ir.Model:
    """Return a copy whose inputs and outputs declare these sizes in place of the named dimensions."""
    model = source.clone()
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is not None:
            dims = [dim if isinstance(dim, int) else sizes.get(dim.value or "", dim) for dim in value.shape]
            value.shape = ir.Shape(dims)
    return model


def _size_at_run_time(editor: edit.Editor, ports: Ports) -> ir.Value:
    source = next(value for value in editor.model.graph.inputs if value.name in ports.axes)
    add = editor.after(source)
    return add("Gather", add("Shape", source, type=ir.DataType.INT64), edit.int64(ports.axes[name_of(source)]))


def _output_shape(shape: ir.Shape, layout: Layout, ports: Ports, size: int | str) -> ir.Shape:
    dims: list[_Dim] = list(shape)
    if layout.added:
        dims = [ports.size if dim == ports.declared else dim for dim in dims]
        dims.insert(layout.axis, size)
        return ir.Shape(dims)
    old = shape[layout.axis]
    if old in (ports.size, ports.declared):
        dims[layout.axis] = size
    elif isinstance(old, int) and isinstance(size, int):  # the batch shares the axis
        dims[layout.axis] = old // ports.size * size
    else:
        dims[layout.axis] = None
    return ir.Shape(dims)
