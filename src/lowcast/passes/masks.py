"""Find and soften attention masks: huge constants whose only job is to make a Softmax give zero.

A mask such as -1e9 overflows float16 and ruins an integer scale, yet a far smaller one silences a score just as well.
A constant counts as a mask only if its way through the graph proves it: it is moved and scaled, joined to other
values so as to lower them, and ends in nothing but a Softmax.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from lowcast.formats.arrays import is_float
from lowcast.formats.floats import peak
from lowcast.graph import edit, walk
from lowcast.graph.ops import SHAPE_ONLY, is_exact, is_heavy, op
from lowcast.graph.schemas import is_float32
from lowcast.graph.vendor import FUSED, MICROSOFT
from lowcast.plan import Mask

MASK_THRESHOLD = 1e3
"""Beyond this magnitude, all values of a mask mean the same to a Softmax."""

_MASK_INPUTS = {"Attention": 3} | {f"{MICROSOFT}.{name}": each.mask for name, each in FUSED.items() if each.mask}
"""For each op that holds a whole attention, the input that it adds to the scores."""
_SINKS = {"Softmax", *_MASK_INPUTS} | SHAPE_ONLY  # where a mask's way may end
_JOINS = {"Add", "Sub", "Where", "Gemm", *_MASK_INPUTS}  # where it may meet the scores
_MILD = 0.01  # a mask that is scaled by no less than this still silences a score


def find_masks(flow: walk.Flow, beyond: float, *, infinite: bool = False) -> dict[ir.Value, list[ir.Node]]:
    """Return the masks whose magnitude exceeds `beyond`, each with the nodes that carry it to its Softmax.

    Infinities do not count towards a constant's magnitude, unless `infinite` is set.
    """
    found = {}
    for value in walk.constants(flow.graph):
        array = walk.array_of(value)
        if array is None or not is_float(array.dtype):
            continue
        if not all(_carries(node) or op(node) in _SINKS for node in flow.readers[value]):
            continue  # checked first, so that no weight is scanned
        if peak(array) <= beyond and not (infinite and np.isinf(array).any()):
            continue
        path = _path_of_mask(flow, value, is_negative=bool(array.min() < -beyond))
        if path is not None:
            found[value] = path
    return found


def soften_masks(model: ir.Model, masks: Mapping[str, Mask], *, infinite: bool) -> None:
    """Clip each mask of a plan, given by the name of its constant, to its magnitude, in place.

    It needs constants that `find_masks` found. It leaves every node and name, and infinities unless `infinite` is set.
    """
    for value in walk.constants(model.graph):
        if (mask := masks.get(walk.name_of(value))) and (array := walk.array_of(value)) is not None:
            softened = np.where(
                np.isinf(array) & (not infinite), array, np.clip(array, -mask.magnitude, mask.magnitude)
            )
            edit.set_contents(value, ir.Tensor(np.asarray(softened, array.dtype)))


def _path_of_mask(flow: walk.Flow, constant: ir.Value, *, is_negative: bool) -> list[ir.Node] | None:
    """Return the nodes that carry a huge constant to a Softmax, or None if it may have any other effect."""
    reached = flow.downstream([constant], _carries)
    ends = {op(node) for node in reached if not _carries(node)}
    if not ends <= _SINKS or ends <= SHAPE_ONLY:
        return None
    ops = set(map(op, reached))
    lowers_scores = is_negative or "Sub" in ops or _times_a_difference(constant)
    if not lowers_scores or ops.isdisjoint(_JOINS):
        return None
    path = [node for node in reached if _carries(node)]
    results = [result for node in path for result in node.outputs]
    if any(result in flow.graph.outputs for result in results):
        return None
    carried = {constant, *results}
    for node in reached:
        places = {index for index, value in enumerate(node.inputs) if value in carried}
        if op(node) in _MASK_INPUTS and places != {_MASK_INPUTS[op(node)]}:
            return None
    return path if all(_keeps_a_mask(flow, node, carried) for node in path) else None


def _times_a_difference(constant: ir.Value) -> bool:
    """Whether the constant multiplies what may be negative, as in (keep - 1) * 1e9."""
    feeders = (each for use in constant.uses() if op(use.node) == "Mul" for each in use.node.predecessors())
    return any(op(each) in ("Sub", "Add", "Neg") for each in feeders)


def _keeps_a_mask(flow: walk.Flow, node: ir.Node, carried: set[ir.Value]) -> bool:
    """Whether what the node is given in `carried` is still a mask after it.

    A mask may be a Gemm's bias, and may be multiplied by flags or by a mild scale. A constant that multiplies the
    scores themselves is a temperature.
    """
    if op(node) == "Gemm":
        return carried.isdisjoint(node.inputs[:2])
    if op(node) != "Mul":
        return True
    return all(_is_flags_or_mild(flow, value) for value in walk.inputs_of(node) if value not in carried)


def _is_flags_or_mild(flow: walk.Flow, factor: ir.Value) -> bool:
    """Whether a factor is a constant that is not tiny, or is computed without any matrix op's float result."""
    if (scale := walk.array_of(factor)) is not None:
        return peak(scale) >= _MILD
    return not any(map(is_heavy, flow.upstream([factor], lambda node: is_float32(node.outputs[0]))))


def _carries(node: ir.Node) -> bool:
    """Whether the node can hand a mask on to its result."""
    to_float = op(node) == "Cast" and node.outputs[0].dtype is not None and node.outputs[0].dtype.is_floating_point()
    return is_exact(node) or op(node) in ("Add", "Sub", "Mul", "Gemm") or to_float
