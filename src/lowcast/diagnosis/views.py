"""Views: the sets of inner tensors that a backend is asked to show, one set for each launch.

Showing a tensor stops a backend from fusing the nodes on either side of it, which hides any fault of that fusion. So
the first view shows every tensor, and checks each kernel alone. Later ones show fewer, in places that fusions seldom
cross, and check the regions between them.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.diagnosis.case import Case
from lowcast.graph import walk
from lowcast.graph.ops import INTEGER_MATRIX, QUANTISERS, is_heavy, op
from lowcast.graph.qdq import is_dequantiser, is_quantiser
from lowcast.runtime.observer import observable_results

_SPARSEST_STRIDE = 7


@dataclass(frozen=True)
class View:
    tensors: frozenset[str]
    in_loops: frozenset[str] = frozenset()
    """Further tensors, inside Loop and Scan bodies. Not every backend can hand those out."""
    shows_all: bool = False


def is_quantised(model: ir.Model) -> bool:
    return any(node.op_type in QUANTISERS | INTEGER_MATRIX for node in walk.nodes(model.graph))


def views_of(case: Case) -> Iterator[View]:
    """The views to try, in order.

    A quantised model never shows every tensor, since that would switch off the integer kernels that it really runs.
    """
    results = {name: value for name, value in case.values.items() if name in case.truth and value.dtype}
    before_layers, after_layers = _boundaries(case, results)
    if is_quantised(case.model):
        yield View(frozenset(before_layers), _tensors_in_loops(case.model))
        yield View(frozenset(name for name, value in results.items() if _ends_quantisation(case, value)))
    else:
        yield View(frozenset(results), _tensors_in_loops(case.model), shows_all=True)
        yield View(frozenset(before_layers))
        if after_layers:
            yield View(frozenset(after_layers))
    if len(before_layers) > _SPARSEST_STRIDE + 1:
        yield View(frozenset(before_layers[::_SPARSEST_STRIDE]))
        yield View(frozenset(before_layers[_SPARSEST_STRIDE // 2 :: _SPARSEST_STRIDE]))


def _boundaries(case: Case, results: dict[str, ir.Value]) -> tuple[list[str], list[str]]:
    """Two lists of tensors: where fusions usually begin, and for a fusion that ends in a heavy op, where it ends."""
    heavy_so_far = dict(zip(case.nodes, itertools.accumulate(map(is_heavy, case.nodes)), strict=True))
    before_layers, after_layers = [], []
    for name, value in results.items():
        writer = value.producer()
        readers = [use.node for use in value.uses() if use.node in heavy_so_far]
        if writer is None or case.is_fixed(writer) or is_dequantiser(writer) or not readers:
            continue
        # A Transpose or a Pad is often folded into the heavy op that reads it.
        feeds_heavy = any(map(is_heavy, readers)) and op(writer) not in ("Transpose", "Pad")
        is_residual = len(readers) > 1 and max(heavy_so_far[reader] for reader in readers) > heavy_so_far[writer]
        if feeds_heavy or is_residual or is_quantiser(writer):
            before_layers.append(name)
        if is_heavy(writer) or (is_residual and not feeds_heavy):
            after_layers.append(name)
    return before_layers, after_layers


def _ends_quantisation(case: Case, value: ir.Value) -> bool:
    """Whether an activation leaves a run of Q/DQ nodes here. Showing only these lets a backend merge within a run."""
    writer = value.producer()
    if writer is None or not is_dequantiser(writer) or case.is_fixed(writer):
        return False
    return not any(is_quantiser(use.node) for use in value.uses())


def _tensors_in_loops(model: ir.Model) -> frozenset[str]:
    nesting = walk.Nesting(model.graph)
    return frozenset(name for name, value in observable_results(model).items() if nesting.in_loop(value))
