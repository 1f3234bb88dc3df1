"""Choose where to cut a vocabulary, so that a budget can give frequent tokens more bits than rare ones."""

import onnx_ir as ir

from lowcast.graph.matrices import matrices_of
from lowcast.graph.ops import op
from lowcast.graph.walk import name_of
from lowcast.lowering.request import Request
from lowcast.passes.vocabulary import cuttable_nodes
from lowcast.plan import Cut

_PLACES = (4096, 16384)
"""In English text, about 70% of the tokens lie before the first, and 90% before the second."""
_LEAST_BEYOND = 0.5  # of the rows before a cut; a shorter last range would save too few bytes


def choose_cuts(model: ir.Model, request: Request) -> dict[str, Cut]:
    """Cut each large table, and each layer with one output for each of its rows. `model` has its views folded."""
    has_widths_to_choose = request.max_megabytes is not None and request.widen and request.precision.weights.bits < 8
    if not (has_widths_to_choose and request.scheme.blocks.cut_vocabularies and request.recipe.uses("vocabulary-cut")):
        return {}
    lengths = cuttable_nodes(model)
    vocabularies = {length for node, length in lengths.items() if op(node) == "Gather"}
    unpinned = [node for node in lengths if node.name not in request.pins.precisions]
    cuts: dict[str, Cut] = {}
    # A matrix is left out if any other node reads it whole, since it would then be stored twice.
    for matrix in matrices_of(model.graph, [node for node in unpinned if lengths[node] in vocabularies]):
        if places := tuple(place for place in _PLACES if (1 + _LEAST_BEYOND) * place <= lengths[matrix.leader]):
            cut = Cut(places, "frequent tokens may need more bits than rare ones")
            cuts |= dict.fromkeys(map(name_of, matrix.readers), cut)
    return cuts
