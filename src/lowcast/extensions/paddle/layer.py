"""Save a live paddle.nn.Layer as a float32 program, leaving the caller's object as it was.

Paddle's CPU builds cannot trace float16, and float32 is what the result is measured against. So a copy of the layer is
widened and traced, and the types that its inputs and outputs had are noted, to be restored on the lowered model.
"""

import copy
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from lowcast.extensions.paddle.interpreter import gist
from lowcast.extensions.paddle.saved import Saved, locate
from lowcast.support.errors import InputError

HALVES = ("float16", "bfloat16")


class PaddleLayer(Protocol):
    """A paddle.nn.Layer, for type checkers where Paddle is not installed."""

    def sublayers(self) -> Any: ...


class TracedInput(NamedTuple):
    name: str | None
    """None unless its spec gave one."""
    dtype: str


@dataclass(frozen=True)
class Traced:
    """The saved copy, and the types that it no longer shows."""

    saved: Saved
    inputs: list[TracedInput]
    outputs: str
    """The type of the outputs that are floats."""
    widened: bool
    """Whether the layer had any 16-bit weight or input."""

    def types(self, inputs: list[str], outputs: list[str]) -> dict[str, str]:
        """Return the layer's type for each of the saved program's inputs and outputs, which are given by name."""
        named = {each.name: each.dtype for each in self.inputs if each.name in inputs}
        # Paddle makes up the names that specs lack, and keeps their order.
        unnamed = (each.dtype for each in self.inputs if each.name not in named)
        input_types = {name: named.get(name) or next(unnamed, "") for name in inputs}
        return input_types | dict.fromkeys(outputs, self.outputs)


def is_layer(source: object) -> bool:
    """Whether the object is a Paddle layer. Whoever holds one has imported Paddle, so this never has to."""
    layer_type = getattr(getattr(sys.modules.get("paddle"), "nn", None), "Layer", None)
    return layer_type is not None and isinstance(source, layer_type)


def trace(layer: Any, input_spec: object, prefix: Path) -> Traced:
    """Save a float32 copy of the layer, traced with `input_spec`, to files whose paths start with `prefix`."""
    paddle = sys.modules["paddle"]
    if isinstance(layer, paddle.jit.TranslatedLayer):
        raise InputError("This layer was loaded from a saved model. Give lowcast the path that paddle.jit.load took.")
    if not paddle.in_dynamic_mode():
        raise InputError("Paddle is in static mode, where a layer cannot be saved. Call paddle.disable_static() first.")
    if input_spec is None:  # paddle.jit.to_static may have been given it
        input_spec = getattr(getattr(layer.forward, "_function_spec", None), "input_spec", None)
    if input_spec is None:
        raise InputError(
            "A Paddle layer needs input_spec, such as [paddle.static.InputSpec([None, 3, 224, 224], 'float32', 'x')]."
        )
    inputs: list[TracedInput] = []

    def widen(spec: Any) -> Any:
        if not isinstance(spec, paddle.static.InputSpec | paddle.Tensor | np.ndarray):
            return spec  # a constant argument
        name = spec.name if isinstance(spec, paddle.static.InputSpec) else None
        dtype = _type_name(spec)
        inputs.append(TracedInput(name, dtype))
        return paddle.static.InputSpec(list(spec.shape), "float32" if dtype in HALVES else dtype, name)

    weights = Counter[str]()  # elements, by type
    for tensor in (*layer.parameters(), *layer.buffers()):
        weights[_type_name(tensor)] += int(np.prod(tensor.shape))
    half = max(HALVES, key=weights.__getitem__)
    given_specs = list(input_spec) if isinstance(input_spec, list | tuple) else [input_spec]
    try:
        specs = paddle.utils.map_structure(widen, given_specs)
        with _no_halves(paddle):
            wide = _copy(paddle, layer)
            paddle.jit.save(wide.float() if weights[half] else wide, str(prefix), specs)
    except Exception as error:  # the user's code runs here
        raise InputError(
            f"Paddle cannot save {type(layer).__name__} with this input_spec: {gist(str(error))}"
        ) from error
    input_types = {each.dtype for each in inputs}
    runs_in_half = weights[half] > weights["float32"] and "float32" not in input_types
    had_halves = weights[half] > 0 or not input_types.isdisjoint(HALVES)
    return Traced(locate(prefix), inputs, outputs=half if runs_in_half else "float32", widened=had_halves)


def _type_name(holder: Any) -> str:
    name = str(holder.dtype.name).lower()
    return {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}.get(name, name)


def _copy(paddle: Any, layer: Any) -> Any:
    # deepcopy refuses computed tensors, such as the weight under weight_norm.
    held = [value for part in layer.sublayers(include_self=True) for value in vars(part).values()]
    computed = [value for value in (*held, *layer.buffers()) if isinstance(value, paddle.Tensor) and not value.is_leaf]
    twin = copy.deepcopy(layer, {id(tensor): tensor.clone().detach() for tensor in computed})
    # Paddle numbers the names of copies, so a second lowering would give other bytes.
    for name, tensor in (*twin.named_parameters(), *twin.named_buffers()):
        tensor.name = name
    twin.eval()
    return twin


@contextmanager
def _no_halves(paddle: Any) -> Iterator[None]:
    """Within the block, make float32 the default type, and the result of any cast to 16 bits in `forward`."""
    default = paddle.get_default_dtype()
    cast = paddle._C_ops.cast

    def wide_cast(value: Any, dtype: Any) -> Any:
        return cast(value, paddle.float32 if dtype in (paddle.float16, paddle.bfloat16) else dtype)

    paddle.set_default_dtype("float32")
    paddle._C_ops.cast = wide_cast
    try:
        yield
    finally:
        paddle._C_ops.cast = cast
        paddle.set_default_dtype(default)
