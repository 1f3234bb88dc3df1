"""Record in a matrix op's metadata how it multiplies and sums, for the emulator and for `inspect` to read."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

import onnx_ir as ir

from lowcast.graph import walk
from lowcast.graph.ops import BILINEAR, INTEGER_MATRIX, op
from lowcast.graph.walk import name_of
from lowcast.support.errors import InputError, did_you_mean

COMPUTE_TYPE_KEY = "lowcast.compute_type"
_FIRST_IR_VERSION_WITH_NODE_METADATA = 10


def set_compute_types(model: ir.Model, settings: Mapping[str, str]) -> list[str]:
    """Give each named matrix op a compute type. Names may be globs, and a later entry wins over an earlier one.

    Return a note for each entry that later ones leave without effect.
    """
    nodes = {name_of(node): node for node in walk.nodes(model.graph) if op(node) in BILINEAR | INTEGER_MATRIX}
    decided_by = {}
    for pattern, compute_type in settings.items():
        names = [pattern] if pattern in nodes else [name for name in nodes if fnmatchcase(name, pattern)]
        if not names:
            raise InputError(f"No matrix op is named '{pattern}'.{did_you_mean(pattern, nodes)}")
        for name in names:
            nodes[name].metadata_props[COMPUTE_TYPE_KEY] = compute_type
            decided_by[name] = pattern
        model.ir_version = max(model.ir_version, _FIRST_IR_VERSION_WITH_NODE_METADATA)
    effective = set(decided_by.values())
    return [
        f"The compute type for '{pattern}' has no effect, since later entries cover all of its nodes."
        for pattern in settings
        if pattern not in effective
    ]
