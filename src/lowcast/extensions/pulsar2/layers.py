"""Turn `layer_configs` into pins, and say what became of each entry.

Each layer goes to one of the entries that select it. A name beats an op type, which beats a range, and a range beats
one that contains it. Among the rest, the last entry wins.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.extensions.pulsar2.fused import FULLY_CONNECTED, FusedLayer
from lowcast.extensions.pulsar2.schema import LayerConfig
from lowcast.extensions.pulsar2.selectors import Match, Rank, Selector
from lowcast.formats.precisions import FULL
from lowcast.lowering.pins import Pins
from lowcast.support.errors import some_of

_PRECISIONS = {"U8": "int8", "S8": "int8", "U16": "int16", "S16": "int16", "FP32": FULL}
_BITS = {"U8": 8, "S8": 8, "U16": 16, "S16": 16, "FP32": 32}


@dataclass(frozen=True)
class Selection:
    """What one entry of `layer_configs` selected."""

    selector: str
    """Its names, op types or range."""
    data_type: str
    nodes: tuple[str, ...]
    """The nodes that it gives that type, including all that spell out a fused layer."""
    overruled: tuple[str, ...]
    """The nodes that it selects too, but loses to another entry."""


@dataclass(frozen=True)
class LayerTypes:
    pins: Pins
    selections: tuple[Selection, ...]
    """One for each entry, in the config's order."""


def layer_types(model: ir.Model, layers: Sequence[FusedLayer], entries: Sequence[LayerConfig]) -> LayerTypes:
    """Pin the nodes of the layers that the entries select. The pins' notes name all that has no effect."""
    selector = Selector(model, layers)
    matches = [selector.match(entry, _where(index)) for index, entry in enumerate(entries)]
    winners = {layer: _winner(layer, matches) for layer in layers}
    precisions: dict[str, str] = {}
    results: dict[str, str] = {}
    selections = []
    notes = []
    for index, (entry, match) in enumerate(zip(entries, matches, strict=True)):
        won = [layer for layer in layers if winners[layer] == index]
        lost = {layer: winners[layer] for layer in layers if layer in match.layers and winners[layer] != index}
        typed = [layer for layer in won if not (layer.came_quantised and _has_other_width(layer, entry))]
        for layer in typed:
            precisions |= dict.fromkeys(layer.nodes, _precision(layer, entry))
            if _has_own_result(layer, entry):
                results |= dict.fromkeys(layer.nodes, _PRECISIONS[entry.output_data_type])
        selections.append(Selection(match.selector, entry.data_type, _nodes_of(typed), _nodes_of(list(lost))))

        remarks = [*match.misses, *_on_own_scales(won, entry)]
        if typed:
            notes += [f"{_where(index)}: {remark}." for remark in (*remarks, *_on_types(typed, entry))]
        else:
            notes.append(f"{_where(index)} has no effect: {'; '.join([*remarks, *_on_losses(lost)])}.")
    results |= _wide_products(layers, precisions)
    return LayerTypes(Pins(precisions, notes=tuple(notes), results=results), tuple(selections))


def _wide_products(layers: Sequence[FusedLayer], precisions: Mapping[str, str]) -> dict[str, str]:
    """Widen the product inside each 8-bit FullyConnected that a 16-bit layer reads.

    Pulsar2 rounds once, after the bias and to its reader's type. Here the product is rounded before the bias too.
    """
    narrow, wide = _PRECISIONS["U8"], _PRECISIONS["U16"]
    products = {}
    for layer in layers:
        has_bias = layer.op_type == FULLY_CONNECTED and len(layer.nodes) > 1
        is_narrow = precisions.get(layer.nodes[0], narrow) == narrow and not layer.came_quantised
        if has_bias and is_narrow and wide in map(precisions.get, layer.readers):
            products[layer.nodes[0]] = wide
    return products


def _where(index: int | None) -> str:
    return f"quant.layer_configs[{index}]"


def _winner(layer: FusedLayer, matches: Sequence[Match]) -> int | None:
    """Return the index of the entry that sets the layer's type, if any selects it."""
    rivals = {index: match for index, match in enumerate(matches) if layer in match.layers}
    if not rivals:
        return None
    rank = max(match.rank for match in rivals.values())
    reach = {index: match.layers for index, match in rivals.items() if match.rank == rank}
    if rank != Rank.RANGE:
        return max(reach)
    return max(index for index, own in reach.items() if not any(other < own for other in reach.values()))


def _nodes_of(layers: Sequence[FusedLayer]) -> tuple[str, ...]:
    return tuple(name for layer in layers for name in layer.nodes)


def _precision(layer: FusedLayer, entry: LayerConfig) -> str:
    if layer.has_type("Conv") and entry.weight_data_type == "FP32":
        return FULL
    return _PRECISIONS[entry.data_type]


def _asks_for_another_result(entry: LayerConfig) -> bool:
    return bool(entry.output_data_type) and _BITS[entry.output_data_type] != _BITS[entry.data_type]


def _has_own_result(layer: FusedLayer, entry: LayerConfig) -> bool:
    return layer.has_type("Conv") and _asks_for_another_result(entry) and _precision(layer, entry) != FULL


def _has_other_width(layer: FusedLayer, entry: LayerConfig) -> bool:
    return layer.stored_bits not in (None, _BITS[entry.data_type])


def _on_own_scales(layers: Sequence[FusedLayer], entry: LayerConfig) -> Iterator[str]:
    if settled := [f"'{layer.nodes[0]}'" for layer in layers if _has_other_width(layer, entry)]:
        yield f"the model's own Q/DQ nodes give {some_of(settled)} another type than {entry.data_type}, and are kept"


def _on_losses(lost: Mapping[FusedLayer, int | None]) -> Iterator[str]:
    if lost:
        yield f"what it selects goes to {' and '.join(map(_where, dict.fromkeys(lost.values())))}"


def _on_types(layers: Sequence[FusedLayer], entry: LayerConfig) -> Iterator[str]:
    """Yield a clause for each of the entry's three types that these layers do not get just as it is written."""
    convolutions = [layer for layer in layers if layer.has_type("Conv")]
    only_convolutions = len(convolutions) == len(layers)
    has_new_scales = any(layer.stored_bits is None for layer in layers)
    for signed in dict.fromkeys((entry.data_type, entry.output_data_type)):
        if signed.startswith("S") and has_new_scales:
            yield f"activations are unsigned with a zero point, so {signed} is written as U{_BITS[signed]}"

    if entry.weight_data_type not in ("S8", "FP32"):
        yield f"weight_data_type {entry.weight_data_type} has no effect, since Pulsar2's weights are S8 or FP32"
    elif entry.weight_data_type == "FP32" and entry.data_type != "FP32":
        if convolutions:
            yield "a Conv with FP32 weights computes wholly in float32"
        if not only_convolutions:
            yield "as in Pulsar2, weight_data_type has no effect but on Conv"
    elif entry.data_type == "FP32" and convolutions:
        yield "a Conv computes in float32 here, though Pulsar2's manual allows FP32 only as its output_data_type"

    if _asks_for_another_result(entry):
        if not only_convolutions:
            yield "as in Pulsar2, output_data_type has no effect but on Conv"
        if convolutions and not _has_own_result(convolutions[0], entry):
            yield "output_data_type has no effect on a Conv that computes in float32"
