"""RNN, GRU and LSTM. `onnx.reference` ignores their sequence lengths, clipping and choice of activations."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from lowcast.formats.arrays import Array

Activation = Callable[[Array], Array]

_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# Each with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
    "leakyrelu": (lambda x, a: np.where(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, a: np.where(x > a, x, 0), (1.0,)),
    "elu": (lambda x, a: np.where(x < 0, a * np.expm1(x), x), (1.0,)),
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "scaledtanh": (lambda x, a, b: a * np.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, a, b: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
}


def recur(op_type: str, attributes: Mapping[str, Any], inputs: list[Any]) -> list[Array]:
    inputs = inputs + [None] * (8 - len(inputs))
    x, weights, recurrences, biases, lengths, *starts, peepholes = inputs
    if batch_first := attributes.get("layout", 0):
        x, starts = x.swapaxes(0, 1), [None if each is None else each.swapaxes(0, 1) for each in starts]
    (steps, batch, _), (directions, gates, size) = x.shape, recurrences.shape
    lengths = np.full(batch, steps) if lengths is None else lengths
    hidden, cell = (np.zeros((directions, batch, size), x.dtype) if each is None else each.copy() for each in starts)
    sequence, functions = (
        np.zeros((steps, directions, batch, size), x.dtype),
        _activations(op_type, attributes, directions),
    )
    for side in range(directions):
        bias = np.zeros(2 * gates, x.dtype) if biases is None else biases[side]
        peephole = np.zeros(3 * size, x.dtype) if peepholes is None else peepholes[side]
        step = _Step(
            attributes, recurrences[side], bias[gates:], peephole, [next(functions) for _ in _DEFAULTS[op_type]]
        )
        fed = x @ weights[side].T + bias[:gates]
        for time in reversed(range(steps)) if side or attributes.get("direction") == "reverse" else range(steps):
            live = time < lengths
            new = getattr(step, op_type.lower())(fed[time], hidden[side], cell[side])
            hidden[side, live], cell[side, live] = new[0][live], new[1][live]
            sequence[time, side, live] = hidden[side, live]
    if batch_first:
        return [sequence.transpose(2, 0, 1, 3), hidden.swapaxes(0, 1), cell.swapaxes(0, 1)]
    return [sequence, hidden, cell]


def _activations(op_type: str, attributes: Mapping[str, Any], directions: int) -> Iterator[Activation]:
    given = [iter(attributes.get(name, ())) for name in ("activation_alpha", "activation_beta")]
    for name in attributes.get("activations") or _DEFAULTS[op_type] * directions:
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(source, default) for source, default in zip(given, defaults, strict=False)]
        yield lambda x, function=function, parameters=parameters: function(x, *parameters)  # type: ignore[misc]


class _Step:
    def __init__(
        self,
        attributes: Mapping[str, Any],
        recurrence: Array,
        bias: Array,
        peephole: Array,
        functions: list[Activation],
    ) -> None:
        self._attributes, self._recurrence, self._bias = attributes, recurrence, bias
        self._peephole, self._functions = np.split(peephole, 3), functions

    def _gate(self, which: int, x: Array) -> Array:
        limit = self._attributes.get("clip", np.inf)
        return self._functions[which](np.clip(x, -limit, limit))

    def rnn(self, fed: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
        return self._gate(0, fed + hidden @ self._recurrence.T + self._bias), cell

    def gru(self, fed: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
        size, own = hidden.shape[1], hidden @ self._recurrence.T + self._bias
        update, reset = np.split(self._gate(0, (fed + own)[:, : 2 * size]), 2, axis=1)
        if self._attributes.get("linear_before_reset"):
            recalled = reset * own[:, 2 * size :]
        else:
            recalled = (reset * hidden) @ self._recurrence[2 * size :].T + self._bias[2 * size :]
        return (1 - update) * self._gate(1, fed[:, 2 * size :] + recalled) + update * hidden, cell

    def lstm(self, fed: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
        admit, emit, keep, new = np.split(fed + hidden @ self._recurrence.T + self._bias, 4, axis=1)
        admit = self._gate(0, admit + self._peephole[0] * cell)
        keep = 1 - admit if self._attributes.get("input_forget") else self._gate(0, keep + self._peephole[2] * cell)
        cell = keep * cell + admit * self._gate(1, new)
        return self._gate(0, emit + self._peephole[1] * cell) * self._functions[2](cell), cell
