"""Find the nodes that 16 bits put at risk whatever the samples show.

Samples seldom hold the row of zeros that an epsilon is there for, or the ten-thousandth position. Each rule recognises
one such risk from the graph's structure, and yields the nodes concerned, each with its reason.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from lowcast.formats.floats import FloatFormat, peak, spell
from lowcast.graph import walk
from lowcast.graph.ops import DECISIONS, SELECTS, SHAPE_ONLY, is_exact, is_heavy, is_square, only_moves, op
from lowcast.graph.schemas import is_float32
from lowcast.graph.skeleton import is_weight
from lowcast.graph.walk import Flow, array_of, name_of
from lowcast.runtime.profile import Profile

Risks = Iterator[tuple[ir.Node, str]]

_MEANS = {"ReduceMean", "ReduceSum", "GlobalAveragePool", "AveragePool"}
_SUMS = {"ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceMean", "GlobalAveragePool"}
_WAVES = {"Sin", "Cos", "Tan"}
_COORDINATE_INPUT = {"GridSample": 1, "RoiAlign": 1, "MaxRoiPool": 1, "AffineGrid": 0, "Range": 0}
_SIZE_INPUTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Loop": (0,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}
_LARGEST_CONSTANT = 1 << 20  # elements; a larger one is a weight, whose range the overflow rules see to


def structural_risks(flow: Flow, profile: Profile, half: FloatFormat) -> Risks:
    yield from _epsilons(flow, half)
    if half.has_short_range:
        yield from _sums_of_squares(flow)
    yield from _huge_constants(flow, profile, half)
    yield from _long_sums(flow, profile, half)
    yield from _positions(flow, profile)
    yield from _phases(flow)
    yield from _steps(flow, profile)


def lost_magnitude(node: ir.Node, constant: ir.Value, half: FloatFormat) -> float:
    """The size of a constant that matters to the node and is too small for the format, or else 0."""
    array = array_of(constant)
    if array is None or not array.size or op(node) in SHAPE_ONLY or is_heavy(node):
        return 0.0
    if op(node) == "Div" and node.inputs[1] is constant:
        smallest = float(np.abs(array).min(where=array != 0, initial=np.inf))
    elif op(node) not in ("Mul", "Div") and (array != array.flat[0]).any():
        return 0.0  # a bias that training left near zero
    else:
        smallest = peak(array)
    return smallest if smallest < half.smallest_normal else 0.0


def _epsilons(flow: Flow, half: FloatFormat) -> Risks:
    """A constant that would round to zero, as the one that keeps a norm from dividing by zero."""
    for value in filter(is_float32, walk.constants(flow.graph)):
        for reader in flow.readers[value]:
            if tiny := lost_magnitude(reader, value, half):
                for node in _until_scale_is_ordinary(flow, reader):
                    yield node, f"depends on the constant {spell(tiny)}, too small for {half.name}"


def _sums_of_squares(flow: Flow) -> Risks:
    """Squaring doubles the exponent, so a norm's sum of squares leaves the range long before its input does."""
    for start in flow.nodes:
        if is_square(start) or op(start) == "ReduceSumSquare":
            chain = _until_scale_is_ordinary(flow, start)
            if any(op(node) in _MEANS or op(node) == "ReduceSumSquare" for node in chain):
                yield from ((node, "part of a sum of squares") for node in chain)


def _huge_constants(flow: Flow, profile: Profile, half: FloatFormat) -> Risks:
    """Where nothing was measured, what is computed from a constant that is out of range may be so too."""

    def passes_it_on(node: ir.Node) -> bool:
        measured = any(name_of(value) in profile.peaks for value in node.outputs)
        return not measured and (only_moves(node) or op(node) in ("Add", "Sub", "Mul", "Neg", "Cast"))

    for value in filter(is_float32, walk.constants(flow.graph)):
        array = array_of(value)
        if array is None or array.size >= _LARGEST_CONSTANT or peak(array) <= half.largest:
            continue
        for node in flow.downstream([value], passes_it_on):
            if not (is_heavy(node) and value in node.inputs):  # which may be rescaled instead
                yield node, f"'{value.name}' reaches it, and holds {spell(peak(array))}"


def _long_sums(flow: Flow, profile: Profile, half: FloatFormat) -> Risks:
    """The emulator sums in float32. Hardware may not, and then a sum stalls once it dwarfs its terms."""
    for node in flow.nodes:
        if op(node) == "CumSum":
            yield node, "a running sum"
        elif op(node) in _SUMS and (terms := _terms_summed(node, profile)) > 2**half.significant_bits:
            yield node, f"sums {spell(terms)} terms"
        elif op(node) in ("Loop", "Scan"):
            yield from ((each, f"adds up over '{node.name}'") for each in _accumulating_nodes(flow, node))


def _terms_summed(node: ir.Node, profile: Profile) -> float:
    def elements(value: ir.Value) -> float:
        if profile.calls:
            return profile.sizes.get(name_of(value), 0.0)
        return math.prod(size for size in value.shape or () if isinstance(size, int))

    results = elements(node.outputs[0])
    return elements(walk.inputs_of(node)[0]) / results if results else 0.0


def _accumulating_nodes(flow: Flow, loop: ir.Node) -> Iterator[ir.Node]:
    """The nodes that add to a loop's state and hand the sum to the next iteration, with the loop itself."""
    states = walk.subgraphs(loop)[0].inputs
    adders = [use.node for state in states for use in state.uses() if op(use.node) in ("Add", "Sub")]
    for adder in adders:
        reached = flow.downstream(adder.outputs, lambda node: op(node) == "Identity")
        if is_float32(adder.outputs[0]) and loop in reached:
            yield adder
            yield from (node for node in reached if op(node) == "Identity")
            yield loop


def _positions(flow: Flow, profile: Profile) -> Risks:
    """Arithmetic on indices and sizes alone. Neighbours above 2^11 (float16) or 2^8 (bfloat16) would merge."""
    positions: set[ir.Value] = set()
    fixed = set(walk.constants(flow.graph))  # and what is computed from small constants alone

    def gives_fixed_floats(node: ir.Node) -> bool:
        return node.outputs[0] in fixed and is_float32(node.outputs[0])

    for node in flow.nodes:
        if op(node) in _COORDINATE_INPUT and is_float32(walk.operand(node, _COORDINATE_INPUT[op(node)])):
            yield node, "computes with coordinates"
        if _gives_positions(flow, profile, node):
            positions.add(node.outputs[0])
            continue
        floats = [value for value in walk.inputs_of(node) if is_float32(value)]
        reads_data = any(value not in positions and value not in fixed for value in floats)
        if reads_data or walk.subgraphs(node) or op(node) in SHAPE_ONLY:
            continue
        if positions.isdisjoint(floats):
            if floats and not any(is_weight(value.const_value) for value in floats):
                fixed.update(node.outputs)
        elif not is_heavy(node) or _feeds_wave(flow, node):
            feeders = [each for each in flow.upstream(floats, gives_fixed_floats) if is_float32(each.outputs[0])]
            yield from ((each, "computes with positions or sizes") for each in (node, *feeders))
            if op(node) not in _WAVES:
                positions.update(node.outputs)


def _gives_positions(flow: Flow, profile: Profile, node: ir.Node) -> bool:
    """Whether the node turns a count into floats. A Cast of integers that were only ever 0 or 1 gives flags instead."""
    if op(node) not in ("Cast", "Range") or not is_float32(node.outputs[0]):
        return False
    if op(node) == "Range":
        return True
    source = walk.inputs_of(node)[0]
    if source.dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        return False
    writer = flow.writer.get(source)
    is_size = writer is not None and (op(writer) in SHAPE_ONLY or op(writer) == "Range")
    return is_size or profile.peaks.get(name_of(node.outputs[0]), math.inf) > 1


def _feeds_wave(flow: Flow, node: ir.Node) -> bool:
    return any(op(each) in _WAVES for each in flow.downstream(node.outputs, _keeps_scale))


def _phases(flow: Flow) -> Risks:
    """A wave's argument, if no layer made it, is a time or a position, and may run to thousands of radians."""
    for wave in flow.nodes:
        if op(wave) in _WAVES:
            feeders = flow.upstream(walk.inputs_of(wave), lambda node: is_float32(node.outputs[0]))
            if feeders and not any(map(is_heavy, feeders)):
                yield from ((node, "computes the phase of a wave") for node in (wave, *feeders))


def _steps(flow: Flow, profile: Profile) -> Risks:
    """A rounding error before a step function comes out as a whole step.

    All that feeds the step is kept. If that is most of the model and the step sets no size, only the light nodes
    just before it are.
    """

    def work(nodes: list[ir.Node]) -> float:
        heavy = [node for node in nodes if is_heavy(node)]
        return sum(profile.macs.get(name_of(node), 0.0) for node in heavy) if profile.macs else len(heavy)

    for step in filter(_is_step, flow.nodes):
        inputs = walk.inputs_of(step)
        feeders = flow.upstream(inputs, lambda node: op(node) not in SHAPE_ONLY)
        if work(feeders) > work(flow.nodes) / 2 and not _sets_size(flow, step):
            nearest = flow.upstream(inputs, lambda node: op(node) not in SHAPE_ONLY and not is_heavy(node))
            feeders = [node for node in nearest if not is_heavy(node)]
        yield step, "a step function"
        yield from ((node, f"feeds the {step.op_type} '{step.name}'") for node in feeders)


def _is_step(node: ir.Node) -> bool:
    result = node.outputs[0].dtype if node.outputs else None
    to_integer = op(node) == "Cast" and result is not None and result.is_integer()
    return (to_integer or op(node) in ("Ceil", "Floor", "Round", "Mod")) and is_float32(walk.operand(node, 0))


def _sets_size(flow: Flow, step: ir.Node) -> bool:
    """Whether the step's result reaches an input that decides a shape or a number of iterations."""

    def passes_it_on(node: ir.Node) -> bool:
        return not is_heavy(node) and op(node) not in SHAPE_ONLY | DECISIONS

    reached = flow.downstream(step.outputs, passes_it_on)
    carried = {value for node in (step, *filter(passes_it_on, reached)) for value in node.outputs}
    return any(walk.operand(node, index) in carried for node in reached for index in _SIZE_INPUTS.get(op(node), ()))


def _until_scale_is_ordinary(flow: Flow, start: ir.Node) -> list[ir.Node]:
    """The node, and those after it up to the one that takes its result back to an ordinary scale."""
    if op(start) in ("Mul", "Div") and not is_square(start):
        return [start]
    return [start, *(node for node in flow.downstream(start.outputs, _keeps_scale) if not is_heavy(node))]


def _keeps_scale(node: ir.Node) -> bool:
    """Whether a tiny or a huge input leaves the node's result tiny or huge too."""
    if op(node) in ("Add", "Sub", "Mul", "Div"):
        return any(value.const_value is not None for value in walk.inputs_of(node))
    passes_values = is_exact(node) and (only_moves(node) or op(node) in SELECTS)
    return passes_values or op(node) in _MEANS or op(node) in ("Sqrt", "Pow", "Reciprocal", "Cast")
