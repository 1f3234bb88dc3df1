"""Nodes that 16 bits put at risk whatever the samples show. Each rule yields nodes, each with its reason."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from lowcast.formats.floats import FloatFormat, peak, spell
from lowcast.graph import walk
from lowcast.graph.ops import DECISIONS, SELECTS, SHAPE_ONLY, is_exact, is_heavy, is_square, only_moves, op
from lowcast.graph.schemas import is_float32
from lowcast.graph.skeleton import is_weight
from lowcast.graph.walk import array_of, name_of
from lowcast.runtime.profile import Profile

Findings = Iterator[tuple[ir.Node, str]]

_MEANS = {"ReduceMean", "ReduceSum", "GlobalAveragePool", "AveragePool"}
_SUMS = {"ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceMean", "GlobalAveragePool"}
_COORDINATE_OPS = {"GridSample": 1, "RoiAlign": 1, "MaxRoiPool": 1, "AffineGrid": 0, "Range": 0}
_SIZE_INPUTS = {"Range": (0, 1, 2), "ConstantOfShape": (0,), "Reshape": (1,), "Expand": (1,), "Tile": (1,)}
_SIZE_INPUTS |= {"Slice": (1, 2), "Pad": (1,), "Resize": (2, 3), "Loop": (0,), "TopK": (1,), "Split": (1,)}
_WAVES = {"Sin", "Cos", "Tan"}


class Structure:
    def __init__(self, flow: walk.Flow, profile: Profile, number_format: FloatFormat) -> None:
        self._flow, self._profile, self._format = flow, profile, number_format

    def at_risk(self) -> Findings:
        yield from self._epsilons()
        yield from self._squares()
        yield from self._huge_constants()
        yield from self._long_sums()
        yield from self._positions()
        yield from self._phases()
        yield from self._discontinuities()

    def _epsilons(self) -> Findings:
        for value in filter(is_float32, walk.constants(self._flow.graph)):
            for node in self._flow.readers[value]:
                if tiny := lost_magnitude(node, value, self._format):
                    reason = f"depends on the constant {spell(tiny)}, too small for {self._format.name}"
                    yield from ((each, reason) for each in self._until_absorbed(node))

    def _squares(self) -> Findings:
        """Squaring doubles the exponent, so a norm's sum of squares leaves the range long before its input does."""
        if self._format.largest > 1e30:
            return
        for node in self._flow.nodes:
            if is_square(node) or op(node) == "ReduceSumSquare":
                chain = self._until_absorbed(node)
                if any(op(each) in _MEANS | {"ReduceSumSquare"} for each in chain):
                    yield from ((each, "part of a sum of squares") for each in chain)

    def _huge_constants(self) -> Findings:
        """Where nothing was measured, what is computed from a constant that is out of range may be so too."""

        def spreads(node: ir.Node) -> bool:
            unmeasured = not any(name_of(value) in self._profile.peaks for value in node.outputs)
            return unmeasured and (only_moves(node) or op(node) in ("Add", "Sub", "Mul", "Neg", "Cast"))

        for value in filter(is_float32, walk.constants(self._flow.graph)):
            array = array_of(value)
            if array is not None and array.size < 1 << 20 and peak(array) > self._format.largest:
                reason = f"'{value.name}' reaches it, and holds {spell(peak(array))}"
                # A matrix op that reads it directly may be rescaled instead.
                reached = self._flow.downstream([value], spreads)
                yield from ((node, reason) for node in reached if not (is_heavy(node) and value in node.inputs))

    def _long_sums(self) -> Findings:
        """The emulator sums in float32. Hardware may not, and then a sum stalls once it dwarfs its terms."""
        limit = 2**self._format.significant_bits
        for node in self._flow.nodes:
            if op(node) == "CumSum":
                yield node, "a running sum"
            elif op(node) in _SUMS and (terms := self._terms(node)) > limit:
                yield node, f"sums {spell(terms)} terms"
            elif op(node) in ("Loop", "Scan"):
                body = walk.subgraphs(node)[0]
                adders = (use.node for state in body.inputs for use in state.uses() if op(use.node) in ("Add", "Sub"))
                for adder in adders:
                    after = self._flow.downstream(adder.outputs, lambda each: op(each) == "Identity")
                    copies = [each for each in after if op(each) == "Identity"]
                    if is_float32(adder.outputs[0]) and node in after:
                        yield from ((each, f"adds up over '{node.name}'") for each in (adder, *copies, node))

    def _terms(self, node: ir.Node) -> float:
        source, result = (self._elements(value) for value in (walk.inputs_of(node)[0], node.outputs[0]))
        return source / result if source and result else 0.0

    def _elements(self, value: ir.Value) -> float:
        if self._profile.calls:
            return self._profile.sizes.get(name_of(value), 0.0)
        return float(np.prod([size for size in value.shape or () if isinstance(size, int)]))

    def _positions(self) -> Findings:
        """Arithmetic on indices and sizes alone: neighbours above 2^11 (float16) or 2^8 (bfloat16) would merge."""
        positions: set[ir.Value] = set()
        fixed = set(walk.constants(self._flow.graph))
        for node in self._flow.nodes:
            floats = [value for value in walk.inputs_of(node) if is_float32(value)]
            if op(node) in _COORDINATE_OPS and is_float32(walk.operand(node, _COORDINATE_OPS[op(node)])):
                yield node, "computes with coordinates"
            if self._counts(node):
                positions.add(node.outputs[0])
            elif (
                walk.subgraphs(node)
                or op(node) in SHAPE_ONLY
                or any(v not in positions and v not in fixed for v in floats)
            ):
                continue
            elif positions.isdisjoint(floats):
                fixed.update(node.outputs if floats and not any(is_weight(v.const_value) for v in floats) else ())
            elif not is_heavy(node) or self._feeds_wave(node):
                feeders = self._flow.upstream(
                    floats, lambda each: each.outputs[0] in fixed and is_float32(each.outputs[0])
                )
                for each in (node, *filter(lambda feeder: is_float32(feeder.outputs[0]), feeders)):
                    yield each, "computes with positions or sizes"
                if op(node) not in _WAVES:
                    positions.update(node.outputs)

    def _phases(self) -> Findings:
        """A wave's argument, if no layer made it, is a time or a position, and may run to thousands of radians."""
        for node in self._flow.nodes:
            feeders = (
                self._flow.upstream(walk.inputs_of(node), lambda each: is_float32(each.outputs[0]))
                if op(node) in _WAVES
                else []
            )
            if feeders and not any(map(is_heavy, feeders)):
                yield from ((each, "computes the phase of a wave") for each in (node, *feeders))

    def _counts(self, node: ir.Node) -> bool:
        if op(node) not in ("Cast", "Range") or not is_float32(node.outputs[0]):
            return False
        from_integers = op(node) == "Range" or walk.inputs_of(node)[0].dtype in (ir.DataType.INT32, ir.DataType.INT64)
        only_flags = self._profile.peaks.get(name_of(node.outputs[0]), 2.0) <= 1 and not self._from_shape(node)
        return from_integers and not only_flags

    def _from_shape(self, node: ir.Node) -> bool:
        feeders = self._flow.upstream(walk.inputs_of(node), lambda each: False)
        return op(node) == "Range" or any(op(each) in SHAPE_ONLY | {"Range"} for each in feeders)

    def _feeds_wave(self, node: ir.Node) -> bool:
        return any(op(each) in _WAVES for each in self._flow.downstream(node.outputs, _keeps_scale))

    def _discontinuities(self) -> Findings:
        """A rounding error before a step function comes out as a whole step."""
        total = sum(self._profile.macs.values()) or sum(map(is_heavy, self._flow.nodes))
        for node in filter(_is_step, self._flow.nodes):
            feeders = self._flow.upstream(walk.inputs_of(node), lambda each: op(each) not in SHAPE_ONLY)
            heavy = [each for each in feeders if is_heavy(each)]
            cost = (
                sum(self._profile.macs.get(name_of(each), 0.0) for each in heavy) if self._profile.macs else len(heavy)
            )
            if cost > total / 2 and not self._sets_size(node):
                feeders = self._flow.upstream(
                    walk.inputs_of(node), lambda n: op(n) not in SHAPE_ONLY and not is_heavy(n)
                )
                feeders = [each for each in feeders if not is_heavy(each)]
            yield node, "a step function"
            yield from ((each, f"feeds the {node.op_type} '{node.name}'") for each in feeders)

    def _sets_size(self, step: ir.Node) -> bool:
        def passes(node: ir.Node) -> bool:
            return not is_heavy(node) and op(node) not in SHAPE_ONLY | DECISIONS

        reached = self._flow.downstream(step.outputs, passes)
        carried = {value for node in (step, *filter(passes, reached)) for value in node.outputs}
        return any(walk.operand(node, i) in carried for node in reached for i in _SIZE_INPUTS.get(op(node), ()))

    def _until_absorbed(self, start: ir.Node) -> list[ir.Node]:
        """The node, and those after it up to the one that takes its result back to an ordinary scale."""
        if op(start) in ("Mul", "Div") and not is_square(start):
            return [start]
        return [start, *(node for node in self._flow.downstream(start.outputs, _keeps_scale) if not is_heavy(node))]


def lost_magnitude(node: ir.Node, constant: ir.Value, number_format: FloatFormat) -> float:
    """The size of a constant that matters to the node and is too small for the format; otherwise 0."""
    array = array_of(constant)
    if array is None or not array.size or op(node) in SHAPE_ONLY or is_heavy(node):
        return 0.0
    if op(node) == "Div" and node.inputs[1] is constant:
        smallest = float(np.abs(array).min(where=array != 0, initial=np.inf))
    elif op(node) not in ("Mul", "Div") and (array != array.flat[0]).any():
        return 0.0  # a bias that training left near zero
    else:
        smallest = peak(array)
    return smallest if smallest < number_format.smallest_normal else 0.0


def _keeps_scale(node: ir.Node) -> bool:
    if op(node) in ("Add", "Sub", "Mul", "Div"):
        return any(value.const_value is not None for value in walk.inputs_of(node))
    moves = is_exact(node) and (only_moves(node) or op(node) in SELECTS)
    return moves or op(node) in _MEANS | {"Sqrt", "Pow", "Reciprocal", "Cast"}


def _is_step(node: ir.Node) -> bool:
    result = node.outputs[0].dtype if node.outputs else None
    to_integer = op(node) == "Cast" and result is not None and result.is_integer()
    return (to_integer or op(node) in ("Ceil", "Floor", "Round", "Mod")) and is_float32(walk.operand(node, 0))
