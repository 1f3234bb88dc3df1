"""Save a live paddle.nn.Layer as a float32 program, leaving the caller's object as it was."""

import copy
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol
from unittest import mock

import numpy as np

from lowcast.extensions.paddle.interpreter import gist
from lowcast.extensions.paddle.saved import Saved, locate
from lowcast.support.errors import InputError

HALVES = ("float16", "bfloat16")


class PaddleLayer(Protocol):
    """A paddle.nn.Layer, for type checkers where Paddle is not installed."""

    def sublayers(self) -> Any: ...


@dataclass(frozen=True)
class Traced:
    """The saved copy, and the types that it no longer shows."""

    saved: Saved
    inputs: list[tuple[str | None, str]]
    """The name, where one was given, and the type of each."""
    outputs: str
    """The type of those that are floats."""
    widened: bool

    def types(self, inputs: list[str], outputs: list[str]) -> dict[str, str]:
        """By the program's names. Paddle makes up the names that specs lack, and keeps their order."""
        named = {name: dtype for name, dtype in self.inputs if name in inputs}
        others = (dtype for name, dtype in self.inputs if name not in named)
        return {name: named.get(name) or next(others, "") for name in inputs} | dict.fromkeys(outputs, self.outputs)


def is_layer(source: object) -> bool:
    """Whoever holds a layer has imported Paddle, so nobody else has to pay for that."""
    layer_type = getattr(getattr(sys.modules.get("paddle"), "nn", None), "Layer", None)
    return layer_type is not None and isinstance(source, layer_type)


def trace(layer: Any, input_spec: object, prefix: Path) -> Traced:
    """Paddle's CPU builds cannot trace float16, and float32 is what the result is measured against."""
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
    inputs: list[tuple[str | None, str]] = []

    def widen(spec: Any) -> Any:
        if not isinstance(spec, paddle.static.InputSpec | paddle.Tensor | np.ndarray):
            return spec  # a constant argument
        name, dtype = spec.name if isinstance(spec, paddle.static.InputSpec) else None, _type_name(spec)
        inputs.append((name, dtype))
        return paddle.static.InputSpec(list(spec.shape), "float32" if dtype in HALVES else dtype, name)

    weights = Counter[str]()
    for tensor in (*layer.parameters(), *layer.buffers()):
        weights[_type_name(tensor)] += int(np.prod(tensor.shape))
    half = max(HALVES, key=weights.__getitem__)
    try:
        specs = paddle.utils.map_structure(
            widen, [*input_spec] if isinstance(input_spec, list | tuple) else [input_spec]
        )
        with _no_halves(paddle):
            wide = _copy(paddle, layer)
            paddle.jit.save(wide.float() if weights[half] else wide, str(prefix), specs)
    except Exception as error:  # the user's code runs here
        raise InputError(
            f"Paddle cannot save {type(layer).__name__} with this input_spec: {gist(str(error))}"
        ) from error
    taken = {dtype for _, dtype in inputs}
    narrow = weights[half] > weights["float32"] and "float32" not in taken
    return Traced(locate(prefix), inputs, half if narrow else "float32", bool(weights[half] or taken & {*HALVES}))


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
    """Meanwhile the default type is float32, and so is the result of a cast to 16 bits written into `forward`."""
    default, cast = paddle.get_default_dtype(), paddle._C_ops.cast

    def wide_cast(value: Any, dtype: Any) -> Any:
        return cast(value, paddle.float32 if dtype in (paddle.float16, paddle.bfloat16) else dtype)

    paddle.set_default_dtype("float32")
    try:
        with mock.patch.object(paddle._C_ops, "cast", wide_cast):
            yield
    finally:
        paddle.set_default_dtype(default)
