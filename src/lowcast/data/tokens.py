"""Text as token ids and back, by the model's own tokenizer.json."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from lowcast.data.folders import Configs
from lowcast.formats.arrays import Array, Tensors
from lowcast.support.errors import InputError, one_line
from lowcast.support.files import read_text

_NO_LIMIT = 1 << 20  # transformers writes 1e30 for "none"


@dataclass(frozen=True)
class Tokenizer:
    """It holds only its definition, so that it can be hashed and sent to a worker."""

    definition: str
    longest: int
    """How many tokens the model takes."""

    @classmethod
    def of(cls, configs: Configs) -> "Tokenizer":
        path = configs.required("tokenizer.json", "turn text into tokens")
        settings = configs.settings
        limits = [
            configs.read("tokenizer_config.json").get("model_max_length"),
            settings.get("max_position_embeddings"),
            settings.get("n_positions"),
        ]
        longest = min(int(limit) for limit in (*limits, _NO_LIMIT) if isinstance(limit, int | float))
        tokenizer = cls(read_text(path, "tokenizer"), longest)
        try:
            _parsed(tokenizer.definition, None)
        except ImportError as error:
            raise InputError("Reading text needs tokenizers. Run: pip install 'lowcast[text]'") from error
        except Exception as error:  # the library raises plain Exceptions
            raise InputError(f"{path} is not a tokenizer: {one_line(error)}. Download it again.") from error
        return tokenizer

    def inputs_for(self, texts: Sequence[str]) -> Tensors:
        """Encode one text or a pair as a batch of one, cut to what the model takes."""
        encoding = _parsed(self.definition, self.longest).encode(*texts)
        rows = {
            "input_ids": encoding.ids,
            "attention_mask": encoding.attention_mask,
            "token_type_ids": encoding.type_ids,
            "position_ids": range(len(encoding.ids)),
        }
        return {name: np.array([row], np.int64) for name, row in rows.items()}

    def ids_of(self, text: str) -> Array:
        """Encode a running text whole, without special tokens."""
        return np.array(_parsed(self.definition, None).encode(text, add_special_tokens=False).ids, np.int64)

    @property
    def opening(self) -> list[int]:
        """The special tokens that it puts before a text."""
        encoding = _parsed(self.definition, None).encode("a")
        mask: list[int] = encoding.special_tokens_mask
        return list(encoding.ids[: mask.index(0)]) if 0 in mask else []

    @property
    def vocabulary(self) -> dict[int, str]:
        return {index: token for token, index in _parsed(self.definition, None).get_vocab().items()}

    def text_of(self, ids: Iterable[int]) -> str:
        return str(_parsed(self.definition, None).decode(list(map(int, ids))))


@lru_cache(maxsize=4)
def _parsed(definition: str, longest: int | None) -> Any:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(definition)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if longest is not None:
        tokenizer.enable_truncation(longest)
    return tokenizer
