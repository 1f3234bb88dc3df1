"""Inputs on which to try a plugin, each with the range in which the oracle says that every result must lie.

The inputs are the real ones, and others drawn from them: at other batch sizes, with short open axes, and with values
that kernels often get wrong.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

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
_HARD = (0, 0.5, 1, 1.5, 2.5, 1e-3, 30, 100)
"""Ties, and where exponentials overflow."""


@dataclass(frozen=True)
class Trial:
    label: str
    batch: int | None
    arrays: Tensors
    """The arrays that check.py reads."""

    @property
    def elements(self) -> int:
        return sum(array.size for name, array in self.arrays.items() if name.startswith(("input", "low")))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


@dataclass(frozen=True)
class _Case:
    """Inputs, which become one trial for each float type."""

    label: str
    inputs: list[Array]
    batch: int | None = None
    may_refuse: bool = False
    """Whether the plugin may answer that it cannot run at these sizes. A wrong result never passes."""


def trials_for(spec: Spec, shapes: Shapes) -> list[Trial]:
    """The trials of a plugin, of which the first is the first sample's real values."""
    oracle = Oracle(spec.model)
    trials = list[Trial]()
    for case in _cases(spec, shapes):
        for half in (False, True) if spec.has_real else (False,):
            try:
                trial = _trial(spec, oracle, case, half=half)
            except RunError as error:
                if not trials:
                    raise UnsupportedError(f"it cannot be verified. {error}") from error
                break  # the ops do not take such inputs
            if trial is not None:
                trials.append(trial)
    return trials


def _trial(spec: Spec, oracle: Oracle, case: _Case, *, half: bool) -> Trial | None:
    """Returns None if the case's values are too large for float16."""
    with np.errstate(over="ignore"):
        stored = [x.astype(port.stored(half)) for x, port in zip(case.inputs, spec.inputs, strict=True)]
    if half and any(np.isinf(x).sum() > np.isinf(y).sum() for x, y in zip(stored, case.inputs, strict=True)):
        return None
    ports = zip(spec.model.graph.inputs, stored, spec.inputs, strict=True)
    estimates = oracle.estimate({name_of(value): x.astype(port.computed) for value, x, port in ports}, _DRAWS)
    label = f"{case.label} in float16" if half else case.label
    arrays = {"label": np.array(label), "half": np.array(half), "may_refuse": np.array(case.may_refuse)}
    arrays |= {f"input{index}": x for index, x in enumerate(stored)}
    for index, (estimate, port) in enumerate(zip(estimates.values(), spec.outputs, strict=True)):
        arrays[f"low{index}"], arrays[f"high{index}"] = _bounds(estimate, port.stored(half))
    return Trial(label, case.batch, arrays)


def _bounds(estimate: Estimate, dtype: np.dtype[np.generic]) -> tuple[Array, Array]:
    """The lowest and highest results of float32 arithmetic, rounded once to the type in which they are stored."""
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


def _cases(spec: Spec, shapes: Shapes) -> Iterator[_Case]:
    of_each_shape: dict[tuple[int, ...], list[Array]] = {}
    for seen in shapes.seen:
        of_each_shape.setdefault(seen.sizes, seen.inputs)
    for number, inputs in enumerate(of_each_shape.values(), start=1):
        yield _Case(f"real values {number}", inputs)
    sizes, real = shapes.seen[0].sizes, shapes.seen[0].inputs
    random = np.random.default_rng(0)

    def made_up(case: _Case, sizes: Sequence[int], *, hard: bool = False) -> Iterator[_Case]:
        """The case with inputs of these sizes, unless they would be too large."""
        wanted = [tuple(sizes[~size] if size < 0 else size for size in port.shape) for port in spec.inputs]
        if sum(map(math.prod, wanted)) <= max(_MOST_ELEMENTS, 2 * sum(x.size for x in real)):
            known = dict(zip(spec.model.graph.inputs, wanted, strict=True))
            inputs = [_drawn(value, x, known, random, hard=hard) for value, x in zip(known, real, strict=True)]
            yield replace(case, inputs=inputs)

    def at_batch(batch: int) -> list[int]:
        return [shapes.per_row[index] * batch if index in shapes.per_row else size for index, size in enumerate(sizes)]

    if shapes.per_row:
        for batch in BATCHES:
            yield from made_up(_Case(f"batch {batch}", [], batch), at_batch(batch))
    for _ in range(min(math.ceil(_ENOUGH / max(real[0].size, 1)), _MOST_ROUNDS)):
        yield from made_up(_Case("hard values", []), at_batch(2), hard=True)
    if len(sizes) > len(shapes.per_row):
        for short in (1, 2, 3):
            shortened = [size if index in shapes.per_row else short for index, size in enumerate(at_batch(2))]
            yield from made_up(_Case(f"open axes of {short}", [], may_refuse=True), shortened)
    if not sizes:
        yield from made_up(_Case("shuffled values", []), sizes)


def _drawn(
    value: ir.Value, real: Array, shapes: dict[ir.Value, tuple[int, ...]], random: np.random.Generator, *, hard: bool
) -> Array:
    """Draw an input from among its real values, which keeps within the op's domain. Indices cover their whole range."""
    shape, kind = shapes[value], real.dtype.kind
    if (limit := _index_limit(value, shapes)) is not None:
        return np.asarray(random.integers(0 if kind == "u" else -limit, limit, shape)).astype(real.dtype)
    pool = real.ravel() if real.size else np.ones(1, real.dtype)
    if kind == "b":
        pool = np.array([False, True])
    drawn = np.asarray(random.choice(pool, shape))
    if hard and is_float(real.dtype):
        special = _hard_values(value)
        signed = np.resize(random.permutation([*special, *np.negative(special)]), shape)
        return np.where(random.random(shape) < 0.75, signed, drawn).astype(real.dtype)
    if hard and kind in "iu" and pool.min() == pool.max():  # as when inputs are made up
        return np.asarray(random.integers(1, 8, shape) * random.choice([1, -1] if kind == "i" else [1], shape))
    return drawn


def _hard_values(value: ir.Value) -> list[float]:
    """Infinity and NaN are among them only where ONNX says what the ops make of those."""
    special = list(_HARD)
    if all(is_exact(node) or op(node) in DECISIONS for node in value.graph or ()):
        special.append(np.inf)
    if all(op(use.node) == "IsNaN" for use in value.uses()):
        special.append(np.nan)
    return special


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
