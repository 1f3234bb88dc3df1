"""Scripts: how one sample drives a model's graphs through many steps. `Stepped` makes a workload of one.

Generative models are judged by teacher forcing: the candidate is fed the same tokens as the source, so that their
logits can be compared at every position. It also generates freely, which shows what its errors lead to.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np

from lowcast.data.folders import ENCODER, MAIN
from lowcast.data.samples import Samples
from lowcast.formats.arrays import Array, Tensors
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.decoder import Decoder, Prefix
from lowcast.runtime.workload import GENERATED

Graphs = Mapping[str, Runner]
"""By role."""

PROMPT_TOKENS = 16
_CACHED_STEPS = 6
_GENERATIONS = 8
_GENERATED_TOKENS = 32
_SPARE_TOKENS = 16
_TIMED_SAMPLES = 2


class Script(Protocol):
    calls_kept: ClassVar[int]
    """How many of a sample's calls calibration sees: the first, the last, and some between."""

    @property
    def labels(self) -> Sequence[str]: ...

    def play(self, graphs: Graphs, index: int) -> Tensors:
        """Drive the graphs through one sample, and return what is to be judged."""
        ...

    def use(self, graphs: Graphs) -> None:
        """Do what the model's users wait for, in the same steps whatever the graphs give, so that it can be timed."""
        ...


@dataclass(frozen=True)
class Greedy:
    """Greedy decoding, within the limits that a model's generation config sets."""

    ends: tuple[int, ...]
    suppressed: tuple[int, ...] = ()

    def choose(self, logits: Array) -> int:
        allowed = logits.copy()
        allowed[[token for token in self.suppressed if token < len(allowed)]] = -np.inf
        return int(allowed.argmax())

    def continued(self, decoder: Decoder, run: Runner, prefix: Prefix, longest: int) -> list[Prefix]:
        """Return the prefix and each one after it. The last one's choice ends the text, or makes it `longest`."""
        steps = [prefix]
        while (token := self.choose(prefix.logits[-1])) not in self.ends and len(prefix.tokens) + 1 < longest:
            prefix = decoder.step(run, prefix, [token])
            steps[-1] = replace(steps[-1], state={})  # only the last cache is still needed
            steps.append(prefix)
        return steps

    def text_after(self, last: Prefix) -> Array:
        return np.array([*last.tokens, self.choose(last.logits[-1])])


@dataclass(frozen=True)
class Continuation:
    """A decoder reads a chunk of text, and the second half of its predictions is the answer, as in llama.cpp.

    The last few tokens are fed one by one, so that the answer also shows a fault in the cache.
    """

    calls_kept: ClassVar[int] = 2
    decoder: Decoder
    greedy: Greedy
    chunks: Array
    labels: Sequence[str]

    def play(self, graphs: Graphs, index: int) -> Tensors:
        run = graphs[MAIN]
        chunk = self.chunks[index]
        read_at_once = len(chunk) - 1 - self.cached_steps
        prefix = self.decoder.step(run, self.decoder.start(), chunk[:read_at_once])
        logits = [prefix.logits[len(chunk) // 2 :]]
        for token in chunk[read_at_once:-1]:
            prefix = self.decoder.step(run, prefix, [token])
            logits.append(prefix.logits)
        answer = {"logits": np.concatenate(logits)}
        if index < _GENERATIONS:
            prompt = self.decoder.step(run, self.decoder.start(), chunk[:PROMPT_TOKENS])
            longest = min(PROMPT_TOKENS + _GENERATED_TOKENS, len(chunk))
            answer[GENERATED] = self.greedy.text_after(self.greedy.continued(self.decoder, run, prompt, longest)[-1])
        return answer

    def use(self, graphs: Graphs) -> None:
        prefix = self.decoder.start()
        for token in self.chunks[0, :_GENERATED_TOKENS]:
            prefix = self.decoder.step(graphs[MAIN], prefix, [token])

    @property
    def cached_steps(self) -> int:
        """How many of an answer's last rows came through the cache."""
        return _CACHED_STEPS if self.decoder.continued_by else 0

    @property
    def next_tokens(self) -> Array:
        """For each chunk, the token that truly follows each row of its answer."""
        return self.chunks[:, self.chunks.shape[1] // 2 + 1 :]


@dataclass(frozen=True)
class Translation:
    """An encoder reads a sample, such as audio, and a decoder writes its text.

    The answer holds the decoder's own text, and its logits along the source's text. The two share their steps up to
    the first token in which they differ.
    """

    calls_kept: ClassVar[int] = 5
    decoder: Decoder
    greedy: Greedy
    samples: Samples
    prompt: tuple[tuple[int, ...], ...]
    """For each place in the prompt, its token. Where there are several, such as languages, the model chooses."""
    longest: int
    taught: Sequence[Array] = ()
    """The source's text for each sample, with its prompt. It is empty while the source itself runs."""

    @property
    def labels(self) -> Sequence[str]:
        return self.samples.labels

    def play(self, graphs: Graphs, index: int) -> Tensors:
        run = graphs[MAIN]
        start = self._encoded(graphs[ENCODER], index)
        if self.taught:
            return self._follow(run, start, self.taught[index])
        prefix = self.decoder.step(run, start, self._own_prompt(run, start))
        steps = self.greedy.continued(self.decoder, run, prefix, self.longest)
        return {"logits": np.array([step.logits[-1] for step in steps]), GENERATED: self.greedy.text_after(steps[-1])}

    def use(self, graphs: Graphs) -> None:
        for index, text in enumerate(self.taught[:_TIMED_SAMPLES]):
            prefix = self.decoder.step(graphs[MAIN], self._encoded(graphs[ENCODER], index), text[: len(self.prompt)])
            for token in text[len(self.prompt) : -1]:
                prefix = self.decoder.step(graphs[MAIN], prefix, [token])

    def _encoded(self, encode: Runner, index: int) -> Prefix:
        inputs = self.samples[index]
        outputs = encode(inputs)
        context = {"encoder_hidden_states": outputs.get("last_hidden_state", next(iter(outputs.values())))}
        if "attention_mask" in inputs:
            context["encoder_attention_mask"] = inputs["attention_mask"]
        return self.decoder.start(context)

    def _own_prompt(self, run: Runner, start: Prefix) -> list[int]:
        prompt: list[int] = []
        for choices in self.prompt:
            best = 0 if len(choices) == 1 else self.decoder.step(run, start, prompt).logits[-1, list(choices)].argmax()
            prompt.append(choices[best])
        return prompt

    def _follow(self, run: Runner, start: Prefix, text: Array) -> Tensors:
        prefix = self.decoder.step(run, start, text[: len(self.prompt)])
        logits: list[Array] = []
        own_text = None
        for place in range(len(self.prompt), len(text)):
            if logits:
                prefix = self.decoder.step(run, prefix, [text[place - 1]])
            logits.append(prefix.logits[-1])
            if own_text is None and self.greedy.choose(logits[-1]) != text[place]:
                longest = min(self.longest, 2 * len(text) + _SPARE_TOKENS)  # by then, it has lost its way
                own_text = self.greedy.text_after(self.greedy.continued(self.decoder, run, prefix, longest)[-1])
        return {"logits": np.array(logits), GENERATED: text if own_text is None else own_text}


@dataclass(frozen=True)
class Recurrence:
    """Any graph with state reads a run of consecutive samples, and the answer is its other outputs at every step."""

    calls_kept: ClassVar[int] = 8
    continued_by: Mapping[str, str]
    first_state: Tensors
    samples: Samples
    runs: Sequence[range]

    @property
    def labels(self) -> Sequence[str]:
        return [f"the {len(run)} steps from {self.samples.labels[run[0]]}" for run in self.runs]

    def play(self, graphs: Graphs, index: int) -> Tensors:
        state = self.first_state
        steps = []
        for sample in self.runs[index]:
            steps.append(graphs[MAIN](self.samples[sample] | state))
            state = {name: steps[-1][output] for name, output in self.continued_by.items()}
        judged = [name for name in steps[0] if name not in self.continued_by.values()] or list(steps[0])
        return {name: _stacked([step[name] for step in steps]) for name in judged}

    def use(self, graphs: Graphs) -> None:
        self.play(graphs, 0)


def _stacked(arrays: Sequence[Array]) -> Array:
    if len({array.shape for array in arrays}) == 1:
        return np.stack(arrays)
    return np.concatenate([array.ravel() for array in arrays])
