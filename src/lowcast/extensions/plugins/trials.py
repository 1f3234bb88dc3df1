"""Inputs on which to try a plugin, each with the range in which the oracle says that every result must lie."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.extensions.plugins.observe import Shapes
from lowcast.extensions.plugins.spec import Spec, UnsupportedError
from lowcast.formats.arrays import Array, Tensors, is_float
from lowcast.graph import walk
from lowcast.graph.ops import DECISIONS, is_exact, op
from lowcast.graph.walk import name_of
from lowcast.runtime.oracle.estimate import Estimate
from lowcast.runtime.oracle.interpreter import Oracle
from lowcast.support.errors import RunError

BATCHES = (1, 5, 33)
_MOST_ELEMENTS = 1 << 25  # in the inputs of a trial that is made up
_DRAWS = 3
_ENOUGH, _MOST_ROUNDS = 200, 12  # elements, for a small input to meet every hard value
_SHORT = "open axes of"  # at which an error will do, but a wrong result will not
_HARD = (0, 0.5, 1, 1.5, 2.5, 1e-3, 30, 100)
"""Ties, and where exponentials overflow."""


@dataclass(frozen=True)
class Trial:
    label: str
    batch: int | None
    arrays: Tensors
    """As check.py reads them."""


def trials_for(spec: Spec, shapes: Shapes) -> list[Trial]:
    oracle, found = Oracle(spec.model), list[Trial]()
    names = [name_of(value) for value in spec.model.graph.inputs]
    for label, batch, inputs in _inputs(spec, shapes):
        for half in (False, True)[: 1 + spec.has_real]:
            with np.errstate(over="ignore"):
                stored = [x.astype(port.stored(half)) for x, port in zip(inputs, spec.inputs, strict=True)]
            wide = {name: x.astype(port.computed) for name, x, port in zip(names, stored, spec.inputs, strict=True)}
            if half and any(np.isinf(x).sum() > np.isinf(y).sum() for x, y in zip(stored, inputs, strict=True)):
                continue  # these values are not for float16
            try:
                estimates = oracle.estimate(wide, _DRAWS).values()
            except RunError as error:
                if not found:
                    raise UnsupportedError(f"it cannot be verified. {error}") from error
                break  # the ops do not take such inputs
            arrays = {"label": np.array(f"{label}{' in float16' * half}"), "half": np.array(half)}
            arrays["may_refuse"] = np.array(label.startswith(_SHORT))
            arrays |= {f"input{index}": x for index, x in enumerate(stored)}
            for index, (estimate, port) in enumerate(zip(estimates, spec.outputs, strict=True)):
                arrays[f"low{index}"], arrays[f"high{index}"] = _bounds(estimate, port.stored(half))
            found.append(Trial(str(arrays["label"]), batch, arrays))
    return found


def _bounds(estimate: Estimate, dtype: np.dtype[np.generic]) -> tuple[Array, Array]:
    """Those of float32 arithmetic, rounded once to the type in which the result is stored."""
    if estimate.draws is None:
        raise UnsupportedError("rounding can change the shape of its result")
    exact, slack = np.asarray(estimate.exact), estimate.tolerance
    if not is_float(dtype) and not slack.any():
        return exact.astype(dtype), exact.astype(dtype)
    with np.errstate(all="ignore"):
        ends = [np.where(np.isinf(slack), np.nan, exact + sign * slack) for sign in (-1, 1)]
        if is_float(dtype):
            return ends[0].astype(dtype), ends[1].astype(dtype)
        first, last = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype.name).min, min(np.iinfo(dtype.name).max, 2**62))
        low, high = np.nan_to_num(np.ceil(ends[0]), nan=first), np.nan_to_num(np.floor(ends[1]), nan=last)
        low, high = (np.where(slack == 0, exact.astype(dtype), x.clip(first, last).astype(dtype)) for x in (low, high))
        return low, high


def _inputs(spec: Spec, shapes: Shapes) -> Iterator[tuple[str, int | None, list[Array]]]:
    sizes, real = shapes.seen[0]
    for index, (_, arrays) in enumerate(dict(shapes.seen[::-1]).items()):
        yield f"real values {index + 1}", None, arrays
    random = np.random.default_rng(0)

    def made_up(sizes: Sequence[int], *, hard: bool = False) -> list[Array] | None:
        wanted = [tuple(sizes[~size] if size < 0 else size for size in port.shape) for port in spec.inputs]
        if sum(np.prod(shape) for shape in wanted) > max(_MOST_ELEMENTS, 2 * sum(x.size for x in real)):
            return None
        known = dict(zip(spec.model.graph.inputs, wanted, strict=True))
        return [_drawn(value, x, known, random, hard=hard) for value, x in zip(known, real, strict=True)]

    def at_batch(batch: int) -> list[int]:
        return [shapes.per_row[index] * batch if index in shapes.per_row else size for index, size in enumerate(sizes)]

    planned: list[tuple[str, int | None, list[Array] | None]]
    planned = [(f"batch {batch}", batch, made_up(at_batch(batch))) for batch in BATCHES if shapes.per_row]
    rounds = min(math.ceil(_ENOUGH / max(real[0].size, 1)), _MOST_ROUNDS)
    planned += [("hard values", None, made_up(at_batch(2), hard=True)) for _ in range(rounds)]
    for short in (1, 2, 3) if len(sizes) > len(shapes.per_row) else ():
        shortened = [size if index in shapes.per_row else short for index, size in enumerate(at_batch(2))]
        planned.append((f"{_SHORT} {short}", None, made_up(shortened)))
    planned += [] if sizes else [("shuffled values", None, made_up(sizes))]
    yield from ((label, batch, arrays) for label, batch, arrays in planned if arrays is not None)


def _drawn(
    value: ir.Value, real: Array, shapes: dict[ir.Value, tuple[int, ...]], random: np.random.Generator, *, hard: bool
) -> Array:
    """From among the real values, which keeps within the op's domain. Indices cover their whole range."""
    shape, nodes = shapes[value], [use.node for use in value.uses()]
    if (limit := _index_limit(value, shapes)) is not None:
        return np.asarray(random.integers(0 if real.dtype.kind == "u" else -limit, limit, shape)).astype(real.dtype)
    pool = np.array([False, True]) if real.dtype == bool else real.ravel() if real.size else np.ones(1, real.dtype)
    drawn = np.asarray(random.choice(pool, shape))
    if hard and is_float(real.dtype):
        special = [*_HARD, *[np.inf] * all(is_exact(node) or op(node) in DECISIONS for node in value.graph or ())]
        special += [np.nan] * all(op(node) == "IsNaN" for node in nodes)
        signed = np.resize(random.permutation([*special, *np.negative(special)]), shape)
        return np.where(random.random(shape) < 0.75, signed, drawn).astype(real.dtype)
    if hard and real.dtype.kind in "iu" and pool.min() == pool.max():  # as when inputs are made up
        return np.asarray(random.integers(1, 8, shape) * random.choice([1, -1][: 1 + (real.dtype.kind == "i")], shape))
    return drawn


def _index_limit(value: ir.Value, shapes: dict[ir.Value, tuple[int, ...]]) -> Array | None:
    """The sizes that an input indexes into, if that is all that it does and they are known."""
    if len(uses := list(value.uses())) != 1:
        return None
    node, position = uses[0]
    if op(node) == "OneHot" and position == 0 and (depth := walk.array_of(node.inputs[1])) is not None:
        return np.array(int(depth.item()) + 1)  # beyond the depth, a row is all off
    data = walk.inputs_of(node)[0]
    shape = shapes.get(data) if data.const_value is None else data.const_value.shape.numpy()
    if position != 1 or shape is None or 0 in shape:
        return None
    if op(node) in ("Gather", "GatherElements", "Scatter", "ScatterElements"):
        return np.array(shape[node.attributes.get_int("axis") or 0])
    if op(node) in ("GatherND", "ScatterND"):
        return np.array(shape[node.attributes.get_int("batch_dims") or 0 :][: shapes[value][-1]])
    return None
