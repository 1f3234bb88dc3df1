"""What a target says about particular ops. generic.toml explains each key."""

from dataclasses import dataclass
from typing import Annotated

import onnx

from lowcast.formats.precisions import LADDERS
from lowcast.support.documents import AnyCase, Document, WholeNumber
from lowcast.support.errors import did_you_mean

FUSED_SINCE = {"HardSwish": 14, "LayerNormalization": 17, "Gelu": 20, "RMSNormalization": 23, "Swish": 24}
"""The ops that a target may ask to have fused, each with the opset that introduced it."""
WITH_CONSTANT = " constant"
"""Ends an entry of `Limit.after` whose op must have a constant operand."""


@dataclass(frozen=True)
class Limit(Document):
    """Nodes of these ops cannot take these precisions, where every condition that is given holds."""

    ops: tuple[str, ...]
    reason: str
    precisions: tuple[Annotated[str, AnyCase], ...] = ()
    """If there are none, the target cannot run such a node at all."""
    after: tuple[str, ...] = ()
    """The ops that lead up to the node, in order, not counting those that only move or round values."""
    shape: tuple[WholeNumber, ...] = ()
    """Of its first input, without leading ones. A size of -1 stands for any."""
    rank_above: WholeNumber = 0
    inner_axis: bool = False
    """Whether its `axis` is another than the last."""
    scales_by_channel: bool = False
    """Whether its weights have a scale for each channel."""
    grouped: bool = False
    """Whether it is a convolution with several groups."""
    channels_below: WholeNumber = 0
    """Of a convolution: the fewer of its weights' input and output channels."""
    taps_above: WholeNumber = 0
    """Of a convolution: the number of positions in its kernel."""

    def __post_init__(self) -> None:
        _check_ops((*self.ops, *(step.removesuffix(WITH_CONSTANT) for step in self.after)))
        for name in self.precisions:
            if name not in LADDERS:
                raise ValueError(f"it has an unknown precision '{name}'.{did_you_mean(name, LADDERS)}")

    def rules_out(self, precision: str) -> bool:
        return not self.precisions or precision in self.precisions


def _check_ops(names: tuple[str, ...]) -> None:
    """A vendor's op is named with its domain, and cannot be checked."""
    for name in names:
        if "." not in name and not onnx.defs.has(name):
            standard = {schema.name for schema in onnx.defs.get_all_schemas()}
            raise ValueError(f"ONNX has no op '{name}'.{did_you_mean(name, standard)}")
