"""Call a language model's graph step by step, feeding its cache back.

What each input means follows from the names that Optimum, onnxruntime-genai and transformers.js agree on. The state
is every input that an output continues, such as `past_key_values.0.key` and `present.0.key`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.data.signature import Input, inputs_of
from lowcast.formats.arrays import Array, Tensors
from lowcast.graph.walk import name_of
from lowcast.runtime.backends.base import Runner
from lowcast.support.errors import InputError, did_you_mean

_STATE_PREFIXES = (("past_key_values", "present"), ("past", "present"), ("in_", "out_"))
_STEP_INPUTS = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "cache_position",
    "use_cache_branch",
    "num_logits_to_keep",
)
_CONTEXT_INPUTS = ("encoder_hidden_states", "encoder_attention_mask")


@dataclass(frozen=True)
class Prefix:
    """A sequence so far. It never changes, so that two continuations can start from it."""

    state: Tensors
    tokens: tuple[int, ...] = ()
    logits: Array = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    """For each token of the last step, the scores of the token after it."""


@dataclass(frozen=True)
class Decoder:
    """One graph's signature, as far as decoding needs it."""

    inputs: tuple[Input, ...]
    continued_by: Mapping[str, str]
    """For each input that is state, the output that gives its next value."""
    logits: str
    head_size: int

    @classmethod
    def of(cls, model: ir.Model, label: str, settings: Mapping[str, Any], named: Mapping[str, str]) -> "Decoder":
        """`named` is the state that the user has named, and `settings` is the model's config."""
        inputs = inputs_of(model)
        outputs = [name_of(value) for value in model.graph.outputs]
        state = _state_by_names(inputs, outputs) | checked_state(named, model)
        for wanted in inputs:
            if wanted.name not in (*_STEP_INPUTS, *_CONTEXT_INPUTS, *state):
                raise InputError(
                    f"{label} takes '{wanted.name}' ({wanted}), which is no usual input of a language model. If an "
                    f"output feeds it, give --state {wanted.name}=OUTPUT. Otherwise give arrays as data."
                )
        heads = settings.get("num_attention_heads") or settings.get("n_head") or 1
        head_size = settings.get("head_dim") or (settings.get("hidden_size") or settings.get("n_embd") or 0) // heads
        return cls(tuple(inputs), state, "logits" if "logits" in outputs else outputs[0], head_size)

    @property
    def needs_encoder(self) -> bool:
        return any(each.name in _CONTEXT_INPUTS for each in self.inputs)

    def start(self, context: Tensors | None = None) -> Prefix:
        """An empty sequence. `context` holds what an encoder gives, which every step reads."""
        empty = {each.name: self._empty(each) for each in self.inputs if each.name in self.continued_by}
        return Prefix(empty | (context or {}))

    def step(self, run: Runner, prefix: Prefix, new: Sequence[int] | Array) -> Prefix:
        """Feed more tokens. A graph without a cache is given the whole sequence again."""
        tokens = (*prefix.tokens, *map(int, new))
        cached = len(prefix.tokens) if self.continued_by else 0
        positions = np.arange(cached, len(tokens))
        offered: dict[str, Any] = {
            "input_ids": [tokens[cached:]],
            "attention_mask": np.ones((1, len(tokens))),
            "position_ids": [positions],
            "cache_position": positions,
            "use_cache_branch": [cached > 0],
            "num_logits_to_keep": len(new),
            **prefix.state,
        }
        outputs = run({each.name: np.asarray(offered[each.name], each.dtype) for each in self.inputs})
        # A merged decoder's later steps give empty placeholders for the encoder's cache, which stays as it was.
        state = {name: outputs[output] for name, output in self.continued_by.items() if outputs[output].size}
        return Prefix(prefix.state | state, tokens, outputs[self.logits][0, -len(new) :].astype(np.float32, copy=False))

    def _empty(self, wanted: Input) -> Array:
        """The batch is 1 and the past is 0 long. onnxruntime-genai leaves the size of a head open too."""
        shape = [size if isinstance(size, int) else 0 for size in wanted.shape or (0,)]
        shape[0] = shape[0] or 1
        if shape.count(0) > 1:
            shape[-1] = shape[-1] or self.head_size
        return np.zeros(shape, wanted.dtype)


def checked_state(named: Mapping[str, str], model: ir.Model) -> dict[str, str]:
    """Refuse a pair of --state that is not an input and an output of the model."""
    ports = {"input": model.graph.inputs, "output": model.graph.outputs}
    for pair in named.items():
        for name, (kind, values) in zip(pair, ports.items(), strict=True):
            known = [name_of(value) for value in values]
            if name not in known:
                hint = did_you_mean(name, known) or " Give it as INPUT=OUTPUT."
                raise InputError(f"--state names '{name}', but the model has no such {kind}.{hint}")
    return dict(named)


def _state_by_names(inputs: Sequence[Input], outputs: Sequence[str]) -> dict[str, str]:
    state = {}
    for wanted in inputs:
        for before, after in _STATE_PREFIXES:
            output = after + wanted.name.removeprefix(before)
            if wanted.name.startswith(before) and output in outputs:
                state[wanted.name] = output
    return state
