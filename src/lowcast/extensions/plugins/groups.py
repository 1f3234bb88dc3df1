"""Pick the nodes that become plugins, cut each group out, and put plugin nodes in their place."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.graph import edit, walk
from lowcast.graph.cut import ancestors, cut, fixed_values, needs
from lowcast.graph.ops import SHAPE_ONLY, op
from lowcast.graph.walk import name_of
from lowcast.passes.widen import widened
from lowcast.support.errors import InputError, did_you_mean

_BAKED = 16  # elements; a larger constant is an input of the plugin, so that nodes with other weights can share it
# fmt: off
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
SETTINGS: dict[str, tuple[int, ...]] = {
    "AffineGrid": (1,), "CenterCropPad": (1,), "Col2Im": (1, 2), "ConstantOfShape": (0,), "CumProd": (1,),
    "CumSum": (1,), "DFT": (1, 2), "Dropout": (1, 2), "Expand": (1,), "MaxUnpool": (2,), "OneHot": (1,),
    "Pad": (1, 2, 3), "Range": (0, 1, 2), "Reshape": (1,), "Resize": (1, 2, 3), "Slice": (1, 2, 3, 4),
    "Split": (1,), "Squeeze": (1,), "STFT": (1, 3), "Tile": (1,), "TopK": (1,), "Trilu": (1,), "Unsqueeze": (1,),
    "Upsample": (1,), **{f"Reduce{name}": (1,) for name in _REDUCTIONS},
}
"""The operands that shape an op's loops, and so must be known when its kernel is generated."""
# fmt: on


@dataclass(frozen=True)
class Group:
    """The nodes that become one plugin."""

    nodes: tuple[ir.Node, ...]
    """Those that the plugin replaces."""
    members: tuple[ir.Node, ...]
    """Those, and the nodes that work out their settings from constants and shapes."""
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(map(name_of, self.nodes))

    def alone(self, model: ir.Model) -> ir.Model:
        """The group as a model in float32, with no shapes and no trace of its names, so that like groups are equal."""
        part = cut(model, self.members, self.outputs, {})
        held = {value.name: value for value in (*part.graph.inputs, *part.graph.initializers.values())}
        for value in (held[each.name] for each in self.inputs if each.is_initializer()):
            del part.graph.initializers[name_of(value)]
            value.const_value = None
        part.graph.inputs[:] = [held[each.name] for each in self.inputs]
        part = widened(part)
        constants = list(part.graph.initializers.values())
        part.graph.initializers.clear()
        for index, value in enumerate([*constants, *walk.values(part.graph)]):
            value.name, value.doc_string = f"v{index}", None
            value.metadata_props.clear()
            value.shape = value.shape if value in constants else None
        for value in constants:
            edit.set_contents(value, ir.Tensor(np.asarray(walk.array_of(value)), value.dtype))
            part.graph.initializers.add(value)
        for index, node in enumerate(part.graph):
            node.name, node.doc_string = f"n{index}", None
            node.metadata_props.clear()
        return part


@dataclass(frozen=True)
class Selection:
    groups: list[Group]
    notes: list[str]
    """Which nodes of the chosen types were passed over, and why."""


def select(model: ir.Model, names: Collection[str], op_types: Collection[str]) -> Selection:
    """Named nodes that touch make one group, and each other node of the given types makes one by itself."""
    graph = model.graph
    _check_choice(graph, names, op_types)
    notes = []
    if inner := sum(node.op_type in op_types and node.graph is not graph for node in walk.nodes(graph)):
        notes.append(f"{inner} nodes of that type are inside an If, Loop or Scan, and stay as they are.")
    parts: list[set[ir.Node]] = []
    for node in graph:
        if node.name in names:
            touching = [part for part in parts if part & {*node.predecessors()}]
            parts = [*(part for part in parts if part not in touching), {node}.union(*touching)]

    for_shapes = shape_nodes(graph)
    of_type = [node for node in graph if node.op_type in op_types and node.name not in names]
    for_data = [node for node in of_type if node not in for_shapes]
    if for_data and len(for_data) < len(of_type):
        passed_over = [name_of(node) for node in of_type if node in for_shapes]
        notes.append(
            f"{len(passed_over)} nodes of that type, such as '{passed_over[0]}', only compute shapes, which a TensorRT "
            "plugin cannot. They stay as they are."
        )
    parts += [{node} for node in for_data or of_type]
    fixed = fixed_values(graph, given_shapes=True)
    return Selection([_group(graph, part, fixed) for part in parts], notes)


def shape_nodes(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that work out another node's sizes or axes from nothing but shapes and constants."""
    fixed = fixed_values(graph, given_shapes=True)
    settings = [value for node in walk.nodes(graph) for value in settings_of(node)]
    measured = {value for node in graph if op(node) in SHAPE_ONLY for value in walk.inputs_of(node)} - fixed
    return {node for node in ancestors(settings, measured) if fixed.issuperset(node.outputs)}


def settings_of(node: ir.Node) -> list[ir.Value]:
    """The node's operands that `SETTINGS` lists."""
    operands = (walk.operand(node, position) for position in SETTINGS.get(op(node), ()))
    return [value for value in operands if value is not None]


def _check_choice(graph: ir.Graph, names: Collection[str], op_types: Collection[str]) -> None:
    everything = {name_of(node): node for node in walk.nodes(graph)}
    for name in names:
        if name not in everything:
            raise InputError(f"The model has no node '{name}'.{did_you_mean(name, everything)}")
        if everything[name].graph is not graph:
            raise InputError(
                f"'{name}' is inside an If, Loop or Scan. Cut its branch out first, with `lowcast extract`."
            )
    present = {node.op_type for node in graph}
    for op_type in op_types:
        if op_type not in present:
            raise InputError(f"The model's main graph has no {op_type} node.{did_you_mean(op_type, present)}")


def _group(graph: ir.Graph, chosen: set[ir.Node], fixed: set[ir.Value]) -> Group:
    """`fixed` are the values that depend on nothing but constants and shapes."""
    nodes = [node for node in graph if node in chosen]
    if looping := [node for node in ancestors(needs(nodes)) if node in chosen]:
        raise InputError(
            f"The group is not closed: '{looping[0].name}' feeds it again through nodes that are not named. "
            "Name them too."
        )
    settings = {value for node in nodes for value in settings_of(node)}
    data = {value for node in graph for value in walk.inputs_of(node) if value not in fixed}
    helpers = set(ancestors(settings & fixed, data))
    members = [node for node in graph if node in chosen or node in helpers]
    baked = settings | {value for node in helpers for value in walk.inputs_of(node)}
    inputs = [v for v in needs(members) if v.const_value is None or (v not in baked and v.const_value.size > _BAKED)]
    outputs = [
        value
        for node in nodes
        for value in walk.outputs_of(node)
        if value.is_graph_output() or any(use.node not in chosen for use in value.uses())
    ]
    return Group(tuple(nodes), tuple(members), tuple(inputs), tuple(outputs or walk.outputs_of(nodes[-1])[:1]))


def swapped(model: ir.Model, plugins: Sequence[tuple[Group, str]], ranks: Mapping[str, int], domain: str) -> ir.Model:
    """A copy with one node for each group, whose op type is its plugin's name."""
    model = model.clone()
    graph = model.graph
    model.opset_imports[domain] = 1
    nodes = {node.name: node for node in graph}
    values = {value.name: value for value in walk.values(graph)}
    for group, name in plugins:
        old = [nodes[each.name] for each in group.nodes]
        inputs = [values[each.name] for each in group.inputs]
        new = ir.node(name, inputs, domain=domain, num_outputs=len(group.outputs), name=old[-1].name)
        graph.insert_after(old[-1], new)
        for each, result in zip(group.outputs, new.outputs, strict=True):
            value = values[each.name]
            values[each.name] = result
            # Runtimes cannot infer what a custom op gives.
            result.name, result.type = value.name, value.type
            result.shape = value.shape or ir.Shape([None] * ranks[name_of(each)])
            value.replace_all_uses_with(result, replace_graph_outputs=True)
        graph.remove(old, safe=True)
    graph.sort()
    edit.prune(graph)
    return model
