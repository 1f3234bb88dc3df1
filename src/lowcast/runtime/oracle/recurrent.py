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
    """Run the op, and return every step's hidden state, the last hidden state and the last cell state."""
    x, weights, recurrences, biases, lengths, *initial, peepholes = inputs + [None] * (8 - len(inputs))
    batch_first = attributes.get("layout", 0)
    if batch_first:
        x = x.swapaxes(0, 1)
        initial = [None if each is None else each.swapaxes(0, 1) for each in initial]
    steps, batch, _ = x.shape
    directions, gates, size = recurrences.shape
    lengths = np.full(batch, steps) if lengths is None else lengths
    hidden, cell = (np.zeros((directions, batch, size), x.dtype) if each is None else each.copy() for each in initial)
    sequence = np.zeros((steps, directions, batch, size), x.dtype)
    activations = _activations(op_type, attributes, directions)

    for direction in range(directions):
        bias = np.zeros(2 * gates, x.dtype) if biases is None else biases[direction]
        peephole = np.zeros(3 * size, x.dtype) if peepholes is None else peepholes[direction]
        functions = [next(activations) for _ in _DEFAULTS[op_type]]
        cells = _Cells(attributes, recurrences[direction], bias[gates:], peephole, functions)
        step = {"RNN": cells.rnn, "GRU": cells.gru, "LSTM": cells.lstm}[op_type]
        fed = x @ weights[direction].T + bias[:gates]
        backwards = direction == 1 or attributes.get("direction") == "reverse"
        for time in reversed(range(steps)) if backwards else range(steps):
            live = time < lengths
            new_hidden, new_cell = step(fed[time], hidden[direction], cell[direction])
            hidden[direction, live] = new_hidden[live]
            cell[direction, live] = new_cell[live]
            sequence[time, direction, live] = new_hidden[live]
    if batch_first:
        return [sequence.transpose(2, 0, 1, 3), hidden.swapaxes(0, 1), cell.swapaxes(0, 1)]
    return [sequence, hidden, cell]


def _activations(op_type: str, attributes: Mapping[str, Any], directions: int) -> Iterator[Activation]:
    """The activations in order, each with as many of the listed alphas and betas as it takes."""
    given = [iter(attributes.get(name, ())) for name in ("activation_alpha", "activation_beta")]
    for name in attributes.get("activations") or _DEFAULTS[op_type] * directions:
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(source, default) for source, default in zip(given, defaults, strict=False)]
        yield lambda x, function=function, parameters=parameters: function(x, *parameters)  # type: ignore[misc]


class _Cells:
    """One step of each op in one direction: from the weighted input and the two states to the new states."""

    def __init__(
        self,
        attributes: Mapping[str, Any],
        recurrence: Array,
        bias: Array,
        peephole: Array,
        functions: list[Activation],
    ) -> None:
        self._attributes = attributes
        self._recurrence = recurrence
        self._bias = bias
        self._peephole = np.split(peephole, 3)
        self._functions = functions

    def _gate(self, which: int, x: Array) -> Array:
        limit = self._attributes.get("clip", np.inf)
        return self._functions[which](np.clip(x, -limit, limit))

    def rnn(self, fed: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
        return self._gate(0, fed + hidden @ self._recurrence.T + self._bias), cell

    def gru(self, fed: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
        size = hidden.shape[1]
        own = hidden @ self._recurrence.T + self._bias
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
