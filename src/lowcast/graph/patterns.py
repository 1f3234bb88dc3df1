"""Find the activations and norms that an exporter has spelled out in elementary ops.

An activation is recognised by what it computes. A run of elementwise nodes with one input is evaluated at some probe
points and compared with each known function, so the order and grouping of its factors do not matter. A norm is
recognised by its structure, starting from its mean of squares.

Nothing here changes a model. `passes/fuse.py` turns a pattern into one op.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import Array
from lowcast.graph import walk
from lowcast.graph.ops import SHAPE_ONLY, is_square, op
from lowcast.graph.schemas import is_float32
from lowcast.graph.walk import array_of, inputs_of, sole_reader


@dataclass(frozen=True)
class Pattern:
    op_type: str
    """The ONNX op that computes the same."""
    nodes: tuple[ir.Node, ...]
    """In graph order. Only the last one's result is read by other nodes."""
    source: ir.Value
    constants: tuple[Array, ...] = ()
    """The op's other inputs: a norm's gain, and its bias if it has one."""
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def last(self) -> ir.Node:
        return self.nodes[-1]


def find_patterns(graph: ir.Graph) -> list[Pattern]:
    """Return the float32 patterns of a graph in normal form and of its subgraphs. No node is in two of them."""
    found = []
    for scope in walk.graphs(graph):
        order = {node: index for index, node in enumerate(scope)}
        taken: set[ir.Node] = set()
        for node in scope:
            pattern = _norm_around(node) if op(node) == "ReduceMean" else _activation_ending_at(node, order)
            if pattern is not None and taken.isdisjoint(pattern.nodes) and _is_closed(pattern):
                taken.update(pattern.nodes)
                found.append(replace(pattern, nodes=tuple(sorted(pattern.nodes, key=order.__getitem__))))
    return found


def _is_closed(pattern: Pattern) -> bool:
    """Whether the nodes lie in one graph, and nothing else needs the tensors between them."""
    inside = set(pattern.nodes)
    between = [node.outputs[0] for node in inside if node is not pattern.last]
    is_private = all(use.node in inside for value in between for use in value.uses())
    is_local = all(node.graph is pattern.last.graph for node in inside)
    return is_float32(pattern.source) and is_private and is_local and not any(v.is_graph_output() for v in between)


# Activations


def _sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


def _hard_sigmoid(x: Array, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.asarray(np.clip(alpha * x + beta, 0, 1))


def _clip(x: Array, min: Any = None, max: Any = None) -> Array:  # the names of Clip's attributes before opset 11
    return np.asarray(np.clip(x, -np.inf if min is None else min, np.inf if max is None else max))


_erf = np.vectorize(math.erf)
_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Clip": _clip,
    "Div": np.divide,
    "Erf": _erf,
    "Exp": np.exp,
    "HardSigmoid": _hard_sigmoid,
    "Max": lambda *inputs: np.max(np.broadcast_arrays(*inputs), axis=0),
    "Min": lambda *inputs: np.min(np.broadcast_arrays(*inputs), axis=0),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": _sigmoid,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}

_FAR = np.geomspace(10, 1e38, 38)  # where a clamp that the function lacks would show
_PROBES = np.concatenate([-_FAR, np.linspace(-8, 8, 129), _FAR])
_CLOSE = 5e-5  # admits constants written to four digits, and is a tenth of the gap between GELU's two forms
_LONGEST_ACTIVATION = 12  # nodes


@dataclass(frozen=True)
class _Activation:
    op_type: str
    gate: Array
    """What it multiplies each probe by."""
    attributes: Mapping[str, Any] = field(default_factory=dict)


_ACTIVATIONS = (
    _Activation("Gelu", 0.5 + 0.5 * _erf(_PROBES / math.sqrt(2))),
    _Activation("Gelu", _sigmoid(math.sqrt(8 / math.pi) * (_PROBES + 0.044715 * _PROBES**3)), {"approximate": "tanh"}),
    _Activation("Swish", _sigmoid(_PROBES)),
    _Activation("HardSwish", _hard_sigmoid(_PROBES, 1 / 6)),
)


def _activation_ending_at(last: ir.Node, order: Mapping[ir.Node, int]) -> Pattern | None:
    """Take in the nodes before `last`, latest first, and try the run whenever it has just one input."""
    if op(last) not in ("Mul", "Div"):
        return None
    nodes: list[ir.Node] = []
    inputs = {last.outputs[0]}
    while len(nodes) < _LONGEST_ACTIVATION:
        producers = [each for value in inputs if (each := value.producer()) is not None and each in order]
        node = max(producers, key=order.__getitem__, default=None)
        if node is None or not _is_elementwise(node):
            return None
        nodes.insert(0, node)
        inputs = {value for value in (*inputs, *inputs_of(node)) if value.const_value is None} - {node.outputs[0]}
        if len(inputs) == 1 and len(nodes) > 1:
            (source,) = inputs
            if (known := _known_activation(nodes, source)) is not None:
                return Pattern(known.op_type, tuple(nodes), source, attributes=known.attributes)
    return None


def _is_elementwise(node: ir.Node) -> bool:
    """Whether the node does the same to every element, and leaves the shape as it is."""
    if op(node) not in _ELEMENTWISE or {"axis", "broadcast", "consumed_inputs"} & node.attributes.keys():
        return False
    constants = (array for value in node.inputs if (array := array_of(value)) is not None)
    return all(array.size == 1 and array.ndim <= _least_rank(node) for array in constants)


def _least_rank(node: ir.Node) -> int:
    """The rank that the node's computed inputs are known to have, taking it that they are no scalars."""
    return max([1, *(len(value.shape or ()) for value in inputs_of(node) if value.const_value is None)])


def _known_activation(nodes: list[ir.Node], source: ir.Value) -> _Activation | None:
    computed: dict[ir.Value | None, Any] = {source: _PROBES, None: None}
    with np.errstate(all="ignore"):
        for node in nodes:
            operands = [computed[value] if value in computed else _scalar(value) for value in node.inputs]
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            computed[node.outputs[0]] = _ELEMENTWISE[op(node)](*operands, **attributes)
        result = computed[nodes[-1].outputs[0]]
        return next((each for each in _ACTIVATIONS if np.allclose(result, _PROBES * each.gate, _CLOSE, _CLOSE)), None)


# Norms


def _norm_around(variance: ir.Node) -> Pattern | None:
    """Match x / sqrt(mean(x^2) + epsilon) * gain over the last axis. If x is centred first, a bias may follow."""
    square = inputs_of(variance)[0].producer()
    if square is None or not is_square(square) or not _is_mean_of_rows(variance):
        return None
    adder = sole_reader(variance.outputs[0])
    if adder is None or op(adder) != "Add" or not _is_elementwise(adder):
        return None
    epsilon = _constant_operand(adder)
    division = _division_by_root(adder.outputs[0])
    if epsilon is None or not division:
        return None
    nodes = [square, variance, adder, *division]
    squared = inputs_of(square)[0]
    divided = next((value for value in inputs_of(division[-1]) if value.producer() not in nodes), None)
    if divided is None:
        return None
    attributes = {"axis": -1, "epsilon": float(epsilon.item())}

    # Some exporters subtract the mean twice: once for the variance, and once for the quotient.
    source = _before_centring(squared)
    if source is not None and _before_centring(divided) is source:
        centring = [node for value in (squared, divided) for node in _centring(value)]
        nodes = list(dict.fromkeys([*centring, *nodes]))
        return _with_gain_and_bias(Pattern("LayerNormalization", tuple(nodes), source, attributes=attributes))
    if divided is squared:
        return _with_gain_and_bias(Pattern("RMSNormalization", tuple(nodes), squared, attributes=attributes))
    return None


def _is_mean_of_rows(node: ir.Node) -> bool:
    if op(node) != "ReduceMean" or not node.attributes.get_int("keepdims", 1):
        return False
    given = array_of(walk.operand(node, 1))
    axes = list(node.attributes.get_ints("axes") or ()) if given is None else given.tolist()
    shape = inputs_of(node)[0].shape
    return axes == [-1] or (shape is not None and axes == [len(shape) - 1])


def _centring(value: ir.Value) -> list[ir.Node]:
    """Return the ReduceMean and the Sub if the value is x - mean(x), and otherwise no nodes."""
    subtraction = value.producer()
    if subtraction is None or op(subtraction) != "Sub":
        return []
    mean = inputs_of(subtraction)[1].producer()
    if mean is None or not _is_mean_of_rows(mean) or mean.inputs[0] is not subtraction.inputs[0]:
        return []
    return [mean, subtraction]


def _before_centring(value: ir.Value) -> ir.Value | None:
    nodes = _centring(value)
    return nodes[0].inputs[0] if nodes else None


def _division_by_root(radicand: ir.Value) -> list[ir.Node]:
    """Return the nodes that divide some other tensor by the value's square root, or no nodes."""
    nodes, value, power = [], radicand, 1.0
    while (reader := sole_reader(value)) is not None:
        nodes.append(reader)
        if (exponent := _exponent(reader, value)) is None:
            divides = op(reader) == "Div" and reader.inputs[1] is value and power == 0.5
            return nodes if divides or (op(reader) == "Mul" and power == -0.5) else []
        value, power = reader.outputs[0], power * exponent
    return []


def _exponent(node: ir.Node, base: ir.Value) -> float | None:
    """The power to which the node raises `base`, if that is all it does."""
    if not _is_elementwise(node):
        return None
    if op(node) == "Pow" and node.inputs[0] is base:
        return _scalar(node.inputs[1])
    if op(node) == "Div" and _scalar(node.inputs[0]) == 1:
        return -1.0
    return {"Sqrt": 0.5, "Reciprocal": -1.0}.get(op(node))


def _with_gain_and_bias(norm: Pattern) -> Pattern | None:
    """Take in the Mul and the Add that follow. A norm without a gain gets ones, if the length of its rows is known."""
    shape = norm.source.shape
    width = shape[-1] if shape and isinstance(shape[-1], int) else None
    nodes, vectors = list(norm.nodes), {}
    for op_type in ("Mul", "Add") if norm.op_type == "LayerNormalization" else ("Mul",):
        result = nodes[-1].outputs[0]
        reader = sole_reader(result)
        if reader is None or op(reader) != op_type or any(op(use.node) in SHAPE_ONLY for use in result.uses()):
            continue
        vector = _constant_operand(reader)
        if vector is None or not 1 <= vector.ndim <= _least_rank(reader):
            continue
        if vector.size == vector.shape[-1] > 1 and width in (None, vector.size):
            nodes.append(reader)
            vectors[op_type], width = vector.ravel(), vector.size
    if width is None:
        return None
    constants = [vectors.get("Mul", np.ones(width, np.float32))]
    if "Add" in vectors:
        constants.append(vectors["Add"])
    return replace(norm, nodes=tuple(nodes), constants=tuple(constants))


def _constant_operand(node: ir.Node) -> Array | None:
    return next((array for value in node.inputs if (array := array_of(value)) is not None), None)


def _scalar(value: ir.Value | None) -> float | None:
    array = array_of(value)
    return float(array.item()) if array is not None and array.size == 1 else None
